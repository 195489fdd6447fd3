"""Selection, histograms and ranking, none of which synchronizes an accelerator."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import get_backend
from .gradients import Gradients
from .primitive import Floats, Primitive, Scalar, Scalars, Tensors, TensorSpec, get_result_dtype


def _require_shape(shape: torch.Size, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(f'{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}.')


class Selection(NamedTuple):
    mask: Tensor
    size: Tensor  # the number of selected elements


def select_hardest(
    scores: Tensor, count: int | Tensor, valid: Tensor | None = None, above: Scalar = math.inf
) -> Selection:
    """Select the valid scores greater than `above`, and at least the `count` highest valid ones.

    NaN is always selected. A tie at the threshold goes to the lower index, so the count is exact.
    """
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid.bool()
    _require_shape(scores.shape, valid=valid)
    if scores.numel() == 0:
        return Selection(valid, valid.sum())
    if not isinstance(count, Tensor):
        count = torch.full((), torch.sym_min(count, scores.numel()), device=scores.device)
    count = count.to(scores.device, torch.int64, non_blocking=True).reshape(())
    return Selection(*_SelectHardest()(scores.detach(), valid, count, scalars=[above]))


@dataclass
class _SelectHardest(Primitive, name='select_hardest'):
    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        return get_backend(*tensors).select_hardest(*tensors, *scalars)

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec(tensors[0].shape, torch.bool), TensorSpec((), torch.int64)]


def select_hardest_mask(
    scores: Tensor, count: int | Tensor, valid: Tensor | None = None, above: Scalar = math.inf
) -> Tensor:
    """Return only the mask of `select_hardest`."""
    return select_hardest(scores, count, valid, above).mask


def sum_by_group(values: Tensor, groups: Tensor, count: int, batched: bool = False) -> Tensor:
    """Sum the values of each of `count` groups. An out-of-range group index is skipped.

    Here and in `gather_by_group`, a floating-point group index is truncated.
    The result is `(count,)`, or `(len(values), count)` if `batched`.
    """
    _require_shape(values.shape, groups=groups)
    row_count = values.shape[0] if batched else 1
    shape = (row_count, values.numel() // max(row_count, 1))
    (sums,) = _SumByGroup(count)(values.reshape(shape), groups.reshape(shape))
    return sums if batched else sums[0]


def gather_by_group(table: Tensor, groups: Tensor) -> Tensor:
    """Return `table[groups]`, with 0 for an out-of-range group index."""
    return _GatherByGroup(len(table))(table[None], groups.reshape(1, -1))[0].view_as(groups)


@dataclass
class _GroupOperation:
    """A linear map of its first input, given the group indices. Its gradient is its transpose."""

    group_count: int

    has_second_derivative = True

    def select_saved(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return tensors[1:]

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        transpose = _GatherByGroup if isinstance(self, _SumByGroup) else _SumByGroup
        return tuple(transpose(self.group_count)(*upstream, *saved))


class _SumByGroup(_GroupOperation, Primitive, name='sum_by_group'):
    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        values, groups = tensors
        if values.numel() == 0:
            return [values.new_zeros(len(values), self.group_count, dtype=get_result_dtype(values))]
        return [get_backend(values, groups).sum_by_group(values, groups, self.group_count)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec((tensors[0].shape[0], self.group_count), get_result_dtype(tensors[0]))]


class _GatherByGroup(_GroupOperation, Primitive, name='gather_by_group'):
    """Takes one lookup table for each row of group indices."""

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        tables, groups = tensors
        if groups.numel() == 0:
            return [tables.new_empty(groups.shape)]
        return [get_backend(tables, groups).gather_by_group(tables, groups)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec(tensors[1].shape, get_result_dtype(tensors[0]))]


def compute_cumulative_weights(scores: Tensor, flags: Tensor, weights: Tensor) -> Tensors:
    """Compute each row's exclusive cumulative weights, in stable descending order of `scores`.

    All rows may share one row of `weights`.

    Returns:
        `(rows, length, 2)`: the flagged and the unflagged weight that ranks before each element.
        After the last flagged element only the flagged sum is defined, and neither is defined
        for an element of weight 0. Then `(rows, 1)`: the total flagged weight of each row.
    """
    _require_shape(scores.shape, flags=flags, weights=weights.expand(scores.shape[0], -1))
    return _CumulativeWeights()(scores.detach(), flags, weights.detach())


@dataclass
class _CumulativeWeights(Primitive, name='cumulative_weights'):
    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        return get_backend(*tensors).compute_cumulative_weights(*tensors)

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        shape, dtype = tensors[0].shape, get_result_dtype(tensors[0])
        return [TensorSpec((*shape, 2), dtype), TensorSpec((shape[0], 1), dtype)]
