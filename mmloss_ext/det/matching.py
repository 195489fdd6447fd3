"""Each kind of `BoxIoULoss` as a pairwise similarity or cost, for assigners."""

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from .. import nn
from ..core.box_geometry import BoxPair
from ..core.options import Scheduled, option
from ..kernels import expr
from ..kernels.expr import Expr
from ..nn.box_iou import Box
from ..ops import Columns, map_formula

if TYPE_CHECKING:
    from mmdet.structures.bbox import BaseBoxes
    from mmengine.structures import InstanceData

_TRAINING_OPTIONS = 'reduction', 'loss_weight', 'focal_gamma', 'mode', 'version'


def _compute_similarity(pred: Box, target: Box, *, options: 'BoxOverlaps') -> Expr:
    return expr.maximum(1 - options.formula(pred, target), 0)


def _compute_cost(pred: Box, target: Box, *, options: 'BoxIoUCost') -> expr.Value:
    return options.weight * (options.formula(pred, target) - 1)


def _compute_iof(first: Box, second: Box) -> Expr:
    pair = BoxPair(first, second)
    x, y = pair.axes
    return pair.area_ratio(x.compute_overlap(1) * y.compute_overlap(1), x.size * y.size)


def get_box_corners(boxes: 'Tensor | BaseBoxes') -> Tensor:
    """The detached `(..., 4)` corners. A fifth column, which holds scores, is dropped."""
    values = getattr(boxes, 'tensor', boxes).detach()
    if values.shape[-1] not in (0, 4, 5):
        raise ValueError(f'boxes must be (..., 4) or (..., 5), got {tuple(values.shape)}.')
    return values[..., :4] if values.shape[-1] else values.new_empty(0, 4)


def _create_operands(first: Tensor, second: Tensor, is_aligned: bool = False) -> list[Columns]:
    first, second = get_box_corners(first), get_box_corners(second)
    if is_aligned:
        return [Columns(first), Columns(second)]
    return [Columns(first[..., None, :]), Columns(second[..., None, :, :])]


class _BoxMetric(nn.BoxIoULoss):
    version = option(1)

    def check(self) -> None:
        super().check()
        self.reject_options_unless(False, 'training, not for matching', *_TRAINING_OPTIONS)


class BoxOverlaps(_BoxMetric):
    """An `iou_calculator` that returns 1 minus a `BoxIoULoss` of any kind, such as NWD.

    The result is clamped at 0, because mmdet's assigners ignore a prior of negative overlap.
    """

    kind = option('iou')
    targets: Literal['first', 'second'] = option(
        'second', "The ground-truth argument, for kind='shape'. MaxIoUAssigner passes it first."
    )

    @torch.compiler.disable
    def forward(
        self, first: Tensor, second: Tensor, mode: str = 'iou', is_aligned: bool = False
    ) -> Tensor:  # type: ignore[override]
        """`(m, n)` for `(m, 4)` and `(n, 4)`. `mode='iof'` is the intersection over `first`."""
        operands = _create_operands(first, second, is_aligned)
        if mode == 'iof':
            return map_formula(_compute_iof, *operands)
        if mode != 'iou':
            raise ValueError(f"mode={mode!r} must be 'iou' or 'iof'. Select the metric by kind.")
        if self.targets == 'first':
            operands.reverse()
        return self.compute_similarity(operands[0], operands[1])

    def compute_similarity(
        self, pred: Columns, target: Columns, weight: Tensor | None = None
    ) -> Tensor:
        kwargs = self.get_formula_kwargs()
        return map_formula(_compute_similarity, pred, target, weight=weight, **kwargs)


class BoxIoUCost(_BoxMetric):
    """A match cost for `HungarianAssigner`: a `BoxIoULoss` of any kind minus 1, as in `IoUCost`."""

    weight: Scheduled[float] = option(1.0, 'Multiplies the cost.', at_least=0)

    @torch.compiler.disable
    def forward(
        self, pred_instances: 'InstanceData', gt_instances: 'InstanceData', img_meta: object = None
    ) -> Tensor:  # type: ignore[override]
        operands = _create_operands(pred_instances.bboxes, gt_instances.bboxes)
        return map_formula(_compute_cost, *operands, **self.get_formula_kwargs())
