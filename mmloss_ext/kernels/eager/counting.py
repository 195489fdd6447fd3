"""Label encoding, selection, histograms and cumulative sums in torch, without synchronization."""

import math

import torch
from torch import Tensor

from ..constants import cache_constants, get_constant, upload_tensor

_MAX_IGNORE_DISTANCE = 1 << 16  # an ignore_index further from the classes is remapped to -2
_CHUNK_SIZE = 1024


@cache_constants
def _get_label_table(
    num_classes: int, ignore_index: int, device: torch.device
) -> tuple[Tensor, int, int]:
    """A lookup table of labels, and its lowest and highest label, which are both out of range.

    The rows hold the class index, whether the label is valid, and whether it is out of range.
    """
    low, high = min(ignore_index, 0) - 1, max(ignore_index, num_classes) + 1
    labels = torch.arange(low, high + 1, device='cpu').roll(low)  # a negative index wraps around
    not_ignored = labels != ignore_index
    valid = not_ignored & (labels >= 0) & (labels < num_classes)
    table = torch.stack([torch.where(valid, labels, -1), valid, not_ignored & ~valid])
    return upload_tensor(table, device), low, high


def encode_labels(
    labels: Tensor, num_classes: int, ignore_index: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """One table lookup replaces five comparisons and masks."""
    labels = labels.long()
    if not -_MAX_IGNORE_DISTANCE < ignore_index < num_classes + _MAX_IGNORE_DISTANCE:
        labels = labels.clamp(-1, num_classes).masked_fill_(labels == ignore_index, -2)
        ignore_index = -2
    table, low, high = _get_label_table(num_classes, ignore_index, labels.device)
    entries = table[:, labels.clamp(low, high).flatten()]
    return entries[0].view(labels.shape), None, entries[1:].sum(1)


def select_hardest(
    scores: Tensor, valid: Tensor, count: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Sorts the scores, because `topk` would need `count` on the host. NaN sorts first."""
    ranked = torch.where(valid, scores, get_constant(-math.inf, scores.dtype, scores.device))
    order = ranked.flatten().argsort(stable=True, descending=True)
    in_top_k = torch.arange(len(order), device=order.device) < count
    in_top_k = torch.empty_like(in_top_k).scatter_(0, order, in_top_k).view(scores.shape)
    keep = (scores <= threshold).logical_not_().logical_or_(in_top_k).logical_and_(valid)
    return keep, keep.sum()


def sum_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Sums in chunks, because one long float32 accumulation would lose the small terms."""
    row_count, length = groups.shape
    chunk_count = min(1 << (length // _CHUNK_SIZE).bit_length(), _CHUNK_SIZE)
    chunk_starts = range(1, chunk_count * (count + 2), count + 2)
    offsets = get_constant(chunk_starts, torch.int64, groups.device)
    offsets = offsets.repeat(-(-length // chunk_count))
    groups = groups if groups.dtype in (torch.int16, torch.int32) else groups.long()
    bins = groups.clamp(-1, count) + offsets[:length]
    dtype = torch.promote_types(values.dtype, torch.float32)
    sums = values.new_zeros(row_count, chunk_count * (count + 2), dtype=dtype)
    sums.scatter_add_(1, bins, values.to(dtype))
    return sums.view(row_count, chunk_count, count + 2)[..., 1:-1].sum(1)


def gather_by_group(tables: Tensor, groups: Tensor) -> Tensor:
    count = tables.shape[1]
    padded = torch.nn.functional.pad(tables, (1, 1))
    return padded.gather(1, groups.long().clamp(-1, count).add_(1))


def compute_cumulative_weights(
    scores: Tensor, flags: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Sums in fixed point: float32 sums would drift, and be nondeterministic on CUDA."""
    quantum = None
    if weights.dtype != torch.bool:
        weights = weights.to(scores.dtype)
        bound = weights.abs().max() * 2.0 ** (2 * scores.numel()).bit_length()
        quantum = bound.clamp(min=1e-18) / 2**62
        weights = (weights / quantum).long()
    split_weights = torch.stack([flags, ~flags]) * weights
    order = scores.argsort(dim=1, stable=True, descending=True).expand_as(split_weights)
    ranked = split_weights.gather(2, order)
    # On CUDA, one cumulative sum of all rows is much faster than one per row.
    sum_dtype = torch.int32 if quantum is None and split_weights.numel() < 2**31 else torch.int64
    sums = ranked.flatten().cumsum(0, dtype=sum_dtype).view_as(ranked).add_(ranked, alpha=-1)
    cumulative = torch.empty_like(sums).scatter_(2, order, sums - sums[..., :1]).movedim(0, -1)
    flagged_total = split_weights[0].sum(1, keepdim=True)
    if quantum is None:
        return cumulative, flagged_total
    return cumulative * quantum, flagged_total * quantum
