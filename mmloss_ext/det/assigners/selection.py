"""Selection of the best rows and columns of a pairwise matrix."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ...kernels.constants import get_constant
from ...kernels.expr import Expr, where
from ...ops import get_backend, map_formula
from . import batch
from .batch import AssignerInputs, BatchAssignment
from .ground_truth import GroundTruthBatch, upload

UNASSIGNED_OVERLAP = -1e8  # mmdet's `max_overlaps` of an unassigned prior
_GROUP_SIZE = 32


def select_top_k(matrix: Tensor, k: int, match_ties: bool = False) -> tuple[Tensor, Tensor]:
    """The values and indices of `matrix.topk(k)`, with `k` limited to the number of columns.

    On the CPU `amax` is much faster than `topk`, so it first narrows each row to the best groups
    of columns. That changes the choice among values that tie for rank `k`. With `match_ties`,
    rows with such a tie are recomputed by `topk`, so that the choice is mmdet's.
    """
    *row_shape, column_count = matrix.shape
    group_count = column_count // _GROUP_SIZE
    if group_count < 4 * k or get_backend(matrix).NAME != 'numba':
        return matrix.topk(min(k, column_count))
    end = group_count * _GROUP_SIZE
    groups = matrix[..., :end].view(*row_shape, _GROUP_SIZE, -1).amax(-2).topk(k + 1).indices
    columns = (groups[..., None] + torch.arange(0, end, group_count)).flatten(-2)
    columns = torch.cat([columns, torch.arange(end, column_count).expand(*row_shape, -1)], -1)
    values, offsets = matrix.gather(-1, columns).topk(k + 1)
    indices = columns.gather(-1, offsets[..., :k])
    if match_ties:
        is_tied = values[..., k - 1] == values[..., k]
        indices[is_tied] = matrix[is_tied].topk(k).indices
    return values[..., :k], indices


def count_level_columns(priors: Tensor, level_sizes: Sequence[int]) -> int:
    """The column count of the largest matrix in `select_top_k_per_level`."""
    is_padded = batch.is_launch_bound(priors)
    return len(level_sizes) * max(level_sizes) if is_padded else sum(level_sizes)


def _select_top_k_in_windows(
    matrix: Tensor, level_sizes: Sequence[int], k: int
) -> tuple[Tensor, Tensor]:
    """Copies a window of equal width around each level, so that one `topk` serves all levels."""
    width = max(level_sizes)
    ends = np.cumsum(level_sizes)
    starts = ends - level_sizes
    window_starts = np.minimum(starts, ends[-1] - width)
    is_padding = np.ones((len(level_sizes), width), bool)
    for row, offset, size in zip(is_padding, starts - window_starts, level_sizes, strict=True):
        row[offset : offset + size] = False
    first_columns = get_constant(tuple(window_starts.tolist()), torch.long, matrix.device)
    # The width follows the image size, so a power of 2 limits the number of cached constants.
    columns = get_constant(range(1 << width.bit_length()), torch.long, matrix.device)[:width]
    windows = matrix[..., first_columns[:, None] + columns]
    windows.masked_fill_(upload(torch.from_numpy(is_padding), matrix.device), -torch.inf)
    values, offsets = select_top_k(windows, k)
    return values.flatten(2), (offsets + first_columns[:, None]).flatten(2)


def select_top_k_per_level(
    matrix: Tensor, level_sizes: Sequence[int], k: int
) -> tuple[Tensor, Tensor]:
    """The concatenated `select_top_k` of each level. A value of -inf is padding."""
    if batch.is_launch_bound(matrix):
        return _select_top_k_in_windows(matrix, level_sizes, k)
    top = [select_top_k(level, k, match_ties=True) for level in matrix.split(list(level_sizes), 2)]
    starts = accumulate(level_sizes, initial=0)
    columns = [offsets + start for (_, offsets), start in zip(top, starts, strict=False)]
    return torch.cat([values for values, _ in top], 2), torch.cat(columns, 2)


def _select_if_equal(value: Expr, target: Expr, key: Expr, default: Expr) -> Expr:
    return where(value == target, key, default)


class ColumnMax:
    """The maximum of each column and the first row that has it, accumulated over row slices."""

    values: Tensor
    gt_inds: Tensor  # 1-based; on the CPU it is a float, and a column of NaN gets the last row

    def __init__(self, gt: GroundTruthBatch) -> None:
        self._gt = gt

    def update_rows(self, rows: slice, matrix: Tensor) -> None:
        if batch.is_launch_bound(matrix):
            values, offsets = matrix.max(1)
            gt_inds = offsets + (rows.start + 1)
        else:  # on the CPU, `amax` is vectorized and `max` is not
            values = matrix.amax(1)
            keys = self._gt.inds[:, rows, None], self._gt.inds.shape[1]
            gt_inds = map_formula(_select_if_equal, matrix, values[:, None], *keys).amin(1)
        if rows.start:
            gt_inds = torch.where(values > self.values, gt_inds, self.gt_inds)
            values = torch.maximum(values, self.values)
        self.values, self.gt_inds = values, gt_inds


def _get_unassigned_overlap(has_boxes: Expr) -> Expr:
    return where(has_boxes != 0, UNASSIGNED_OVERLAP, 0)


def _compute_match_key(overlap: Expr, max_overlap: Expr, box_ind: Expr, key_limit: Expr) -> Expr:
    """The first box has the highest key."""
    return where((overlap == max_overlap) & (overlap > UNASSIGNED_OVERLAP), key_limit - box_ind, 0)


def _decode_match_key(key: Expr, key_limit: Expr) -> Expr:
    return where(key > 0, key_limit - key, 0)


def resolve_matches(
    inputs: AssignerInputs, candidates: Tensor, overlaps: Tensor
) -> BatchAssignment:
    """Assign each prior to the first box of highest overlap among those that match it.

    `candidates` holds `(images, boxes, k)` prior indices. Their `overlaps` are `UNASSIGNED_OVERLAP`
    where they do not match.
    """
    gt, indices, key_limit = inputs.gt, candidates.flatten(1), candidates.shape[1] + 1
    has_boxes = gt.is_valid[:, :1].expand(inputs.shape)
    max_overlaps = map_formula(_get_unassigned_overlap, has_boxes).to(overlaps.dtype)
    max_overlaps.scatter_reduce_(1, indices, overlaps.flatten(1), 'amax')
    best_overlaps = max_overlaps.gather(1, indices).view_as(overlaps)
    keys = map_formula(_compute_match_key, overlaps, best_overlaps, gt.inds[..., None], key_limit)
    max_keys = keys.new_zeros(inputs.shape).scatter_reduce_(1, indices, keys.flatten(1), 'amax')
    return BatchAssignment(map_formula(_decode_match_key, max_keys, key_limit).long(), max_overlaps)
