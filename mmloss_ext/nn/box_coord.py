"""Element-wise losses of box coordinates or encoded deltas."""

import math
from typing import Literal

from torch import Tensor

from ..core.checks import check_number
from ..core.ghm import NO_BIN, compute_bin_position
from ..core.options import Scheduled, option
from ..core.reduction import Reduction, align_weight
from ..kernels import expr
from ..kernels.expr import Expr, Value, where
from ..ops.formula import map_formula
from .base import GHMLoss, call_formula_method, create_shape_error


def _compute_focal_l1(error: Expr, beta: Value) -> Expr:
    alpha = math.e * beta
    curved = where(error == 0, 0, alpha / 4 * error**2 * (1 - 2 * expr.log(beta * error)))
    return where(error > 1, alpha * (0.25 + expr.log(beta) * (0.5 - error)), curved)


def _compute_smooth_l1(error: Expr, beta: Expr) -> Expr:
    """Return error^2 / (2 beta) for error < beta, and error - beta / 2 otherwise."""
    clamped = expr.detach(expr.minimum(error, beta))
    slope = where(beta > 0, 0, 1) + where(beta > 0, 1 / beta, 0) * clamped
    return slope * (error - 0.5 * clamped)


def _compute_ghm_bin(pred: Expr, target: Expr, *, options: 'BoxCoordLoss') -> Expr:
    difficulty = abs(pred - target) / expr.sqrt((pred - target) ** 2 + options.mu * options.mu)
    position = compute_bin_position(difficulty, bins=options.bins)
    return where(abs(target) < math.inf, position, NO_BIN)


class BoxCoordLoss(GHMLoss):
    """L1, L2, smooth L1, FocalL1 or GHM-R on each box coordinate or delta.

    With d = |pred - target| and a = e beta:

        l1:        d
        l2:        d^2
        smooth_l1: d^2 / (2 beta) if d < beta, else d - beta / 2
        focal_l1:  a d^2 (1 - 2 ln(beta d)) / 4 if d <= 1, else a (1/4 + (1/2 - d) ln beta)
        ghm:       sqrt(d^2 + mu^2) - mu, weighted as in `ClsGHMLoss`

    A non-finite target, such as the delta from or to a box with zero area, has loss 0. A mean
    divides by `avg_factor`, or else by the element count. 'ghm' always uses its own divisor.

    Shape:
        - pred, target: the same shape, usually (N, 4).
        - weight: one value per element or per row.
        - output: a scalar, or the shape of pred if unreduced.

    Reference:
        FocalL1: Zhang et al. 2021, arXiv 2101.08158. GHM-R: Li et al. 2019, arXiv 1811.05181.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import BoxCoordLoss
        >>> pred = torch.tensor([[0.5, -0.5, 2.0, 0.0]])
        >>> BoxCoordLoss(kind='smooth_l1', reduction='none')(pred, torch.zeros(1, 4))
        tensor([[0.1250, 0.1250, 1.5000, 0.0000]])
    """

    kind: Literal['l1', 'l2', 'smooth_l1', 'focal_l1', 'ghm'] = option('smooth_l1', 'The formula.')
    beta: Scheduled[float | None] = option(
        None, "For 'smooth_l1' (default 1) and 'focal_l1' (default 0.8, 1/e to 1).", at_least=0
    )
    mu: Scheduled[float] = option(0.02, "For 'ghm': the loss is sqrt(d^2 + mu^2) - mu.", above=0)

    def check(self) -> None:
        super().check()
        self.reject_options_unless(self.kind == 'ghm', "kind='ghm'", 'mu', 'bins', 'momentum')
        has_beta = self.kind in ('smooth_l1', 'focal_l1')
        self.reject_options_unless(has_beta, "kind='smooth_l1' or 'focal_l1'", 'beta')
        if self.kind == 'focal_l1' and self.beta is not None:
            check_number('beta', self.beta, 1 / math.e, 1)

    def formula(self, pred: Expr, target: Expr) -> Expr:
        loss = error = abs(pred - target)
        if self.kind == 'l2':
            loss = error**2
        elif self.kind == 'smooth_l1':
            loss = _compute_smooth_l1(error, expr.as_expr(1 if self.beta is None else self.beta))
        elif self.kind == 'focal_l1':
            loss = _compute_focal_l1(error, 0.8 if self.beta is None else self.beta)
        elif self.kind == 'ghm':  # rearranged to avoid cancellation
            loss = error**2 / (expr.sqrt(error**2 + self.mu * self.mu) + self.mu)
        return where(abs(target) < math.inf, loss, 0)

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        if pred.shape != target.shape:
            raise create_shape_error(pred, target, 'one shape, with a target per coordinate')
        weight = align_weight(weight, pred.shape)
        kwargs = self.get_formula_kwargs()
        if self.kind == 'ghm':
            positions = map_formula(_compute_ghm_bin, pred.detach(), target.detach(), **kwargs)
            smooth = self.get_count_smoother()
            weight, reduction = reduction.apply_ghm(positions, weight, self.bins, smooth)
        arguments = call_formula_method, pred, target
        return reduction.reduce_formula(*arguments, weight=weight, count=pred.numel(), **kwargs)
