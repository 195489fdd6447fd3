"""Dice loss of instance masks."""

from torch import Tensor

from .. import ops
from ..core.options import Scheduled, option
from ..core.reduction import Reduction, align_weight
from ..core.soft_targets import check_probabilities
from ..kernels import expr
from ..kernels.expr import Expr
from .base import Loss, call_formula_method, create_shape_error


def _compute_dice_terms(pred: Expr, target: Expr, *, options: 'MaskDiceLoss') -> tuple[Expr, Expr]:
    score = pred if options.activated else expr.sigmoid(pred)
    return score * target, score + target if options.naive_dice else score**2 + target**2


class MaskDiceLoss(Loss):
    """Dice loss of each instance mask, from logits, as mmdet defines it.

        loss = 1 - 2 sum(p y) / (sum(p^2) + sum(y^2) + 2 eps)

    Shape:
        - pred: (M, ...), one mask per row.
        - target: (M, ...) values in [0, 1], with as many elements per mask as pred.
        - weight: (M,).
        - output: a scalar, or (M,) if unreduced.

    Reference:
        V-Net: Fully Convolutional Neural Networks for Volumetric Medical Image Segmentation,
        arXiv 1606.04797.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import MaskDiceLoss
        >>> pred = torch.tensor([[[2.0, -1.0], [0.5, -2.0]]])
        >>> MaskDiceLoss()(pred, torch.tensor([[[1.0, 0.0], [1.0, 0.0]]]))
        tensor(0.0754)
    """

    naive_dice: bool = option(False, 'Use 1 - (2 sum(p y) + eps) / (sum(p + y) + eps).')
    eps: Scheduled[float] = option(1e-3, 'Keeps the loss of an empty mask finite.', above=0)
    activated: bool = option(False, 'pred holds probabilities instead of logits.')

    def formula(self, sums: tuple[Expr, Expr]) -> Expr:
        intersection, size = sums
        if self.naive_dice:
            return 1 - (2 * intersection + self.eps) / (size + self.eps)
        return 1 - 2 * intersection / (size + 2 * self.eps)

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        if min(pred.ndim, target.ndim) < 2 or pred.flatten(1).shape != target.flatten(1).shape:
            raise create_shape_error(pred, target, '(M, ...) with equal mask counts and sizes')
        check_probabilities('target', target, 'Pass masks with values 0 and 1.')
        weight = align_weight(weight, pred.shape[:1])
        kwargs = self.get_formula_kwargs()
        masks = (tensor.flatten(1).unsqueeze(1) for tensor in (pred, target))
        sums = ops.map_channels(_compute_dice_terms, *masks, over='pixels', **kwargs)
        arguments = call_formula_method, ops.Columns(sums.squeeze(1))
        return reduction.reduce_formula(*arguments, weight=weight, count=pred.shape[0], **kwargs)
