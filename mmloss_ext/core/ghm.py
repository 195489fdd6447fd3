"""The gradient harmonising mechanism (Li et al. 2019), shared by the pixel and detection losses."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import ops
from ..kernels import expr
from ..kernels.expr import Expr, Value, where
from .checks import check_no_gradient

CountSmoother = Callable[[Tensor], Tensor]
NO_BIN = -1  # the bin position of an ignored element


def compute_bin_position(difficulty: Expr, *, bins: int) -> Expr:
    """Map `difficulty` in [0, 1] to a value whose integer part is its bin. NaN gets the last."""
    return where(difficulty * bins < bins - 1, difficulty * bins, bins - 1)


def compute_nll_bin_position(nll: Expr, label: Value = 0, *, bins: int) -> Expr:
    position = compute_bin_position(1 - expr.exp(-nll), bins=bins)
    return where(expr.as_expr(label) < 0, NO_BIN, position)


def _compute_bin_factor(count: Expr, smoothed_count: Expr, nonempty_bin_count: Expr) -> Expr:
    return where(count <= 0, 0, 1 / (smoothed_count * nonempty_bin_count))


def compute_ghm_weights(
    positions: Tensor, weight: Tensor | None, bins: int, smooth: CountSmoother | None = None
) -> tuple[Tensor, Tensor]:
    """Return a factor for each element, and the bin counts of this batch.

    With these factors, the weighted losses sum to the mean over the non-empty bins of each bin's
    mean. `weight` is an element's multiplicity. `smooth` replaces the counts by running ones.
    """
    check_no_gradient('weight', weight, 'GHM')
    weight = torch.ones_like(positions, dtype=torch.bool) if weight is None else weight.detach()
    counts = ops.sum_by_group(weight.expand_as(positions), positions, bins)
    smoothed_counts = counts if smooth is None else smooth(counts)
    factors = ops.map_formula(_compute_bin_factor, counts, smoothed_counts, counts.count_nonzero())
    return ops.gather_by_group(factors, positions), counts
