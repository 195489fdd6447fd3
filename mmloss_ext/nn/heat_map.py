"""Focal loss of heat maps."""

import torch
from torch import Tensor

from .. import ops
from ..core.class_table import ClassWeights, get_class_table
from ..core.focal import compute_log_probability
from ..core.options import Scheduled, option
from ..core.reduction import Divisor, Reduction, align_weight
from ..core.soft_targets import check_probabilities
from ..kernels.expr import Expr, Value, where
from .base import Loss, create_shape_error


def _compute_peak_loss(pred: Expr, weight: Value = 1, *, options: 'ClsGaussianFocalLoss') -> Expr:
    loss = -options.pos_weight * (1 - pred) ** options.alpha * options.compute_log(pred)
    return loss * weight


def _compute_negative_loss(pred: Expr, target: Expr, *, options: 'ClsGaussianFocalLoss') -> Expr:
    weight = options.neg_weight * (1 - target) ** options.gamma
    return -weight * pred**options.alpha * options.compute_log(1 - pred)


def _compute_total_loss(
    pred: Expr, target: Expr, class_weight: Value = 1, *, options: 'ClsGaussianFocalLoss'
) -> Expr:
    peak_loss = where(target == 1, _compute_peak_loss(pred, class_weight, options=options), 0)
    return peak_loss + _compute_negative_loss(pred, target, options=options)


class ClsGaussianFocalLoss(Loss):
    """Focal loss of a heat map of probabilities, as in CornerNet and CenterNet.

        loss = -pos_weight [y = 1] (1 - p)^alpha ln p - neg_weight (1 - y)^gamma p^alpha ln(1 - p)

    Shape:
        - pred: (N, C, ...) probabilities p.
        - target: (N, C, ...) heat map y, which is 1 at the peaks.
        - output: a scalar, or (N, C, ...) if unreduced.

    Reference:
        Law and Deng 2018, arXiv 1808.01244.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsGaussianFocalLoss
        >>> pred = torch.tensor([[[0.2, 0.6, 0.3]]])
        >>> ClsGaussianFocalLoss()(pred, torch.tensor([[[0.5, 1.0, 0.0]]]))
        tensor(0.0381)
    """

    alpha: Scheduled[float] = option(2.0, 'Exponent of the prediction error.', at_least=0)
    gamma: Scheduled[float] = option(4.0, 'Exponent of 1 - y for the negatives.', at_least=0)
    pos_weight: Scheduled[float] = option(1.0, 'Weight of the peaks.', at_least=0)
    neg_weight: Scheduled[float] = option(1.0, 'Weight of the negatives.', at_least=0)
    class_weight: ClassWeights = option(None, 'Per-class weight of the peaks.', at_least=0)

    compute_log = staticmethod(compute_log_probability)

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction_override: str | None = None,
        pos_inds: Tensor | None = None,
        pos_labels: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss of `(N, C, ...)` probabilities. The peaks are where `target` is 1.

        pos_inds, pos_labels: For `(N, C)` inputs, the rows and columns of the peaks instead.
        """
        arguments = pred, target, weight, avg_factor, reduction_override
        return self.dispatch_loss(*arguments, rows=pos_inds, columns=pos_labels)

    def check_target(self, target: Tensor) -> None:
        check_probabilities('target', target, 'Pass a heat map.')

    def compute_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: Reduction,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Tensor:
        if pred.shape != target.shape or pred.ndim < 2:
            raise create_shape_error(pred, target, 'heat maps of one shape (N, C, ...)')
        check_probabilities('pred', pred, 'Pass the sigmoid of the logits.')
        self.check_target(target)
        weight = align_weight(weight, pred.shape)
        tables = []
        if self.class_weight is not None:
            dtype = torch.promote_types(pred.dtype, torch.float32)
            tables = [get_class_table(self.class_weight, pred.device, dtype)]
            if len(tables[0]) != pred.shape[1]:
                raise ValueError(
                    f'class_weight has {len(tables[0])} values, expected {pred.shape[1]}. '
                    'Pass one per channel of pred.'
                )
        kwargs: dict = self.get_formula_kwargs() | {'weight': weight, 'count': pred.numel()}
        if rows is None:
            tables = [table.view(-1, *[1] * (pred.ndim - 2)) for table in tables]
            return reduction.reduce_formula(_compute_total_loss, pred, target, *tables, **kwargs)
        if columns is None or pred.ndim != 2 or reduction.kind == 'none':
            raise ValueError(
                "pos_inds requires pos_labels, a pred of shape (N, C) and reduction 'mean' or "
                f"'sum', got pos_labels={columns}, {tuple(pred.shape)} and {reduction.kind!r}."
            )
        peak_weight = None if weight is None else weight.expand_as(pred)[rows, columns]
        peaks = pred[rows, columns], *(ops.gather_by_group(table, columns) for table in tables)
        peak_kwargs: dict = kwargs | {'weight': peak_weight, 'count': rows.shape[0]}
        peak_loss = reduction.reduce_formula(_compute_peak_loss, *peaks, **peak_kwargs)
        return peak_loss + reduction.reduce_formula(_compute_negative_loss, pred, target, **kwargs)
