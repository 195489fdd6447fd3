"""Label encoding, selection, histograms and cumulative sums on the CPU."""

import numpy as np
import torch
from torch import Tensor

from ..layout import get_class_dtype
from . import counting_loops as loops

_NUMPY_DTYPES = {torch.int16: np.int16, torch.int32: np.int32}
_SAMPLE_STRIDE = 101  # a prime, so that the sample does not follow the columns of an image


def to_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().float() if tensor.is_floating_point() else tensor
    return np.ascontiguousarray(tensor.numpy())


def encode_labels(
    labels: Tensor, num_classes: int, ignore_index: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    classes = np.empty(labels.shape, _NUMPY_DTYPES[get_class_dtype(num_classes)])
    valid, counts = np.empty(classes.shape, bool), np.empty(2, np.int64)
    outputs = classes.ravel(), valid.ravel(), counts
    loops.encode_labels(to_array(labels).ravel(), num_classes, ignore_index, *outputs)
    return torch.from_numpy(classes), torch.from_numpy(valid), torch.from_numpy(counts)


def _estimate_lower_bound(
    values: np.ndarray, is_valid: np.ndarray, selected: np.ndarray, deficit: int
) -> np.float32:
    """Estimate, from a sample, a score slightly below the k-th. Lower scores need no partition."""
    sampled = slice(None, None, _SAMPLE_STRIDE)
    sample = values[sampled][is_valid[sampled] & ~selected[sampled]]
    rank = len(sample) - int(1.25 * deficit / _SAMPLE_STRIDE) - 16
    return np.partition(sample, rank)[rank] if rank > 0 else np.float32(-np.inf)


def select_hardest(
    scores: Tensor, valid: Tensor, count: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    mask = torch.empty(scores.shape, dtype=torch.bool)
    values, is_valid, selected = (to_array(x).ravel() for x in (scores, valid, mask))
    deficit = int(count) - loops.select_above(values, is_valid, np.float32(threshold), selected)
    if deficit <= 0:
        return mask, count - deficit
    scratch = np.empty(len(values) + 1, np.float32)
    estimate = _estimate_lower_bound(values, is_valid, selected, deficit)
    for lower_bound in estimate, np.float32(-np.inf):
        size = loops.collect_candidates(values, is_valid, selected, lower_bound, scratch)
        if deficit < size:
            break
    else:
        return valid.clone(), valid.count_nonzero()
    scratch[:size].partition(size - deficit)
    kth_score = scratch[size - deficit]
    tie_count = int(count) - loops.select_above(values, is_valid, kth_score, selected)
    loops.select_ties(values, is_valid, kth_score, tie_count, selected)
    return mask, count


def sum_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = np.zeros((groups.shape[0], 4, count + 1))
    loops.sum_by_group(to_array(values), to_array(groups), sums)
    return torch.from_numpy(np.add.reduce(sums[..., :count], 1).astype(np.float32))


def gather_by_group(tables: Tensor, groups: Tensor) -> Tensor:
    values = np.empty(groups.shape, np.float32)
    padded = np.zeros((len(tables), tables.shape[1] + 1), np.float32)
    padded[:, :-1] = to_array(tables)
    loops.gather_by_group(padded, to_array(groups), values)
    return torch.from_numpy(values)


def compute_cumulative_weights(
    scores: Tensor, flags: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    keys, ranked = np.empty((2, scores.shape[1] + 1), np.int64)
    cumulative = np.empty((*scores.shape, 2), np.float32)
    flagged = np.empty((len(scores), 1), np.float32)
    for row, row_weights in enumerate(map(to_array, weights.expand_as(scores))):
        bits = to_array(scores[row]).view(np.int32)
        count, flagged[row] = loops.pack_sort_keys(bits, to_array(flags[row]), row_weights, keys)
        loops.sort_by_score(keys[:count], ranked[:count], np.zeros((3, loops.RADIX), np.uint32))
        cumulative[row].fill(flagged[row, 0])
        loops.accumulate_in_order(ranked[:count], row_weights, cumulative[row])
    return torch.from_numpy(cumulative), torch.from_numpy(flagged)
