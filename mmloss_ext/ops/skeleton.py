"""The soft skeleton (Shit et al. 2021), computed with formulas of shifted views.

All maps are flattened into one vector, with a border element after each row and slice, so that a
neighbour is a constant offset.
"""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.expr import Expr, Value, as_expr, where
from .formula import map_formula
from .gradients import Context, Gradients, forbid_double_backward

OUTSIDE = 2.0  # the value of border and ignored pixels, which neither erode nor dilate
_OUTSIDE_THRESHOLD = 1.5


def _compute_extremum(*values: Expr, is_erosion: bool) -> Expr:
    best = as_expr(OUTSIDE if is_erosion else 0)
    for value in values:
        is_better = value < best if is_erosion else (value > best) & (value < _OUTSIDE_THRESHOLD)
        best = where(is_better, value, best)
    return where(values[0] > _OUTSIDE_THRESHOLD, OUTSIDE, best)


def _find_source_index(extremum: Expr, *values: Expr) -> Value:
    """Return the index of the first value that equals `extremum`, or -1."""
    source_index: Value = -1
    for k, value in reversed(list(enumerate(values))):
        source_index = where(value == extremum, k, source_index)
    return source_index


def _sum_routed_gradients(*operands: Expr) -> Value:
    """`operands` holds the neighbours' source indices, followed by their upstream gradients."""
    pairs = zip(operands[: len(operands) // 2], operands[len(operands) // 2 :], strict=True)
    return sum(where(index == k, upstream, 0) for k, (index, upstream) in enumerate(pairs))


def _create_shifted_views(vector: Tensor, offsets: Sequence[int], fill: float) -> list[Tensor]:
    margin = max(offsets)
    padded = pad(vector, (margin, margin), value=fill)
    return [padded.narrow(0, margin + offset, vector.shape[0]) for offset in offsets]


class _FilterContext(Context):
    offsets: list[int]


class _ExtremumFilter(torch.autograd.Function):
    """The minimum (erosion) or maximum (dilation) over `offsets`, the first of which is 0."""

    @staticmethod
    def forward(ctx: _FilterContext, flat: Tensor, offsets: list[int], is_erosion: bool) -> Tensor:
        neighbours = _create_shifted_views(flat, offsets, OUTSIDE)
        result = map_formula(_compute_extremum, *neighbours, is_erosion=is_erosion).detach()
        ctx.save_for_backward(flat, result)
        ctx.offsets = offsets
        return result

    @staticmethod
    @forbid_double_backward
    def backward(ctx: _FilterContext, saved: Sequence[Tensor], upstream: Tensor) -> Gradients:
        flat, result = saved
        neighbours = _create_shifted_views(flat, ctx.offsets, OUTSIDE)
        source_indices = map_formula(_find_source_index, result, *neighbours)
        inverse_offsets = [-offset for offset in ctx.offsets]
        operands = _create_shifted_views(source_indices, inverse_offsets, -1)
        operands += _create_shifted_views(upstream, inverse_offsets, 0)
        return map_formula(_sum_routed_gradients, *operands), None, None


def _add_ridge(skeleton: Expr, eroded: Expr, opened: Expr) -> Expr:
    ridge = where(eroded > opened, eroded - opened, 0)
    return skeleton + ridge * (1 - skeleton)


def compute_soft_skeleton(values: Tensor, spatial_ndim: int, erosions: int) -> Tensor:
    """Compute the soft union of the residues of an opening after 0 to `erosions` erosions.

    `values` lie in [0, 1] or equal `OUTSIDE`. Their last `spatial_ndim` dimensions are spatial.
    """
    padded = pad(values, (0, 1) * spatial_ndim, value=OUTSIDE)
    strides = [math.prod(padded.shape[axis:][1:]) for axis in range(-spatial_ndim, 0)]
    cross_offsets = [0, *strides, *(-stride for stride in strides)]
    box_offsets = [sum(steps) for steps in product(*((0, -stride, stride) for stride in strides))]
    flat = padded.flatten()
    skeleton = flat.new_zeros(())
    for _ in range(erosions + 1):
        eroded = _ExtremumFilter.apply(flat, cross_offsets, True)
        opened = _ExtremumFilter.apply(eroded, box_offsets, False)
        skeleton = map_formula(_add_ridge, skeleton, flat, opened)
        flat = eroded
    return pad(skeleton.view(padded.shape), (0, -1) * spatial_ndim)
