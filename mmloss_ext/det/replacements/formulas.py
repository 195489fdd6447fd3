"""mmdet's formulas, for the losses and costs whose edge cases differ from `mmloss_ext.nn`."""

import math
from functools import cache
from typing import Literal

from torch import Tensor

from ... import nn
from ...core.class_targets import Targets, get_column_indices
from ...core.options import Scheduled, option
from ...core.reduction import Reduction, align_weight
from ...kernels import expr
from ...kernels.expr import Expr, where
from ...nn.box_iou import Box, BoxFormulaLoss
from ...ops.formula import Formula, Operand
from ..assigners.pairwise import compute_centre, compute_intersection_and_union


def _compute_similarity(a: Box, b: Box, kind: str, eps: expr.Value = 1e-6) -> Expr:
    """mmdet's IoU variants. Swapped corners, as RTMDet and TOOD predict early, stay swapped."""
    intersection, union = compute_intersection_and_union(a, b)
    union = union + eps if kind in ('diou', 'ciou') else expr.maximum(union, eps)
    iou = intersection / union
    sides = (expr.maximum(a[k + 2], b[k + 2]) - expr.minimum(a[k], b[k]) for k in (0, 1))
    width, height = (expr.maximum(side, 0) for side in sides)
    hull_area = expr.maximum(width * height, eps)
    if kind in ('iou', 'giou'):
        return iou if kind == 'iou' else iou - (hull_area - union) / hull_area
    (a_x, a_y), (b_x, b_y) = compute_centre(a), compute_centre(b)
    diou = iou - ((a_x - b_x) ** 2 + (a_y - b_y) ** 2) / (width**2 + height**2 + eps)
    if kind == 'diou':
        return diou
    a_angle, b_angle = (expr.atan((box[2] - box[0]) / (box[3] - box[1] + eps)) for box in (a, b))
    aspect = 4 / math.pi**2 * (a_angle - b_angle) ** 2
    trade_off = expr.detach(where(iou > 0.5, aspect / (1 - iou + aspect), 0))
    return expr.minimum(expr.maximum(diou - trade_off * aspect, -1), 1)


class StockIoULoss(BoxFormulaLoss):
    kind: Literal['iou', 'giou', 'diou', 'ciou'] = 'iou'
    mode: Literal['linear', 'square', 'log'] = 'linear'
    eps: Scheduled[float] = option(1e-6, at_least=0)

    def formula(self, pred: Box, target: Box) -> Expr:
        if self.kind != 'iou':
            return 1 - _compute_similarity(pred, target, self.kind, self.eps)
        iou = expr.maximum(_compute_similarity(pred, target, 'iou'), self.eps)
        return {'linear': 1 - iou, 'square': 1 - iou**2, 'log': -expr.log(iou)}[self.mode]


class StockGaussianFocalLoss(nn.ClsGaussianFocalLoss):
    @staticmethod
    def compute_log(p: Expr) -> Expr:
        return expr.log(p + 1e-12)

    def check_target(self, target: Tensor) -> None:
        """For an image without boxes, `CenterNetUpdateHead` fills the target with `num_classes`."""


@cache
def _ignore_negative_targets(formula: Formula) -> Formula:
    def compute_masked_loss(logit: Expr, target: Expr, *args: Expr, **constants: object) -> Expr:
        return where(target < 0, 0, formula(logit, target, *args, **constants))

    return compute_masked_loss


class StockBinaryCrossEntropyLoss(nn.ClsCrossEntropyLoss):
    """A negative target is ignored but counts in a mean. A label >= C is the background."""

    use_sigmoid = option(True)

    def parse_targets(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int | None
    ) -> Targets:
        weight = align_weight(weight, pred.shape)
        if target.ndim >= pred.ndim:
            return Targets(target, weight, pred.numel(), soft=True)
        return Targets(target[..., None], weight, pred.numel(), columns=get_column_indices(pred))

    def reduce_sigmoid_formula(
        self, formula: Formula, pred: Tensor, targets: Targets, reduction: Reduction, *args: Operand
    ) -> Tensor:
        formula = _ignore_negative_targets(formula) if targets.soft else formula
        return super().reduce_sigmoid_formula(formula, pred, targets, reduction, *args)


def compute_focal_cost(logit: Expr, weight: Expr, alpha: Expr, *, gamma: float, eps: float) -> Expr:
    p = expr.sigmoid(logit)
    negative_term = (1 - alpha) * p**gamma * expr.log(1 - p + eps)
    return weight * (negative_term - alpha * (1 - p) ** gamma * expr.log(p + eps))


def compute_l1_cost(a: Box, b: Box, x_weight: Expr, y_weight: Expr, *, by_centre: bool) -> Expr:
    if by_centre:
        a, b = ((*compute_centre(box), box[2] - box[0], box[3] - box[1]) for box in (a, b))
    x1, y1, x2, y2 = (abs(first - second) for first, second in zip(a, b, strict=True))
    return x_weight * (x1 + x2) + y_weight * (y1 + y2)


def compute_iou_cost(a: Box, b: Box, weight: Expr, *, kind: str) -> Expr:
    return -weight * _compute_similarity(a, b, kind)
