"""Distribution focal loss."""

from torch import Tensor

from .. import ops
from ..core.reduction import Reduction, align_weight
from ..kernels.expr import Expr
from .base import Loss, create_shape_error
from .classification import reduce_row_terms


def compute_bin_term(logit: Expr, normalizers: tuple, target: Expr, bin_index: Expr) -> Expr:
    return ops.compute_cross_entropy_term(logit, normalizers, 1 - abs(target - bin_index))


class BoxDistributionFocalLoss(Loss):
    """Distribution focal loss: cross-entropy with the two bins adjacent to a target distance.

        loss = (i + 1 - y) CE(pred, i) + (y - i) CE(pred, i + 1),  i = floor(y)

    Shape:
        - pred: (N, bins) logits.
        - target: (N,) distances y in [0, bins - 1].
        - output: a scalar, or (N,) if unreduced.

    Reference:
        Li et al. 2020, arXiv 2006.04388.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import BoxDistributionFocalLoss
        >>> pred = torch.tensor([[0.0, 2.0, 1.0, -1.0]])
        >>> BoxDistributionFocalLoss()(pred, torch.tensor([1.25]))
        tensor(0.6902)
    """

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        if pred.ndim != 2 or target.shape != pred.shape[:1]:
            raise create_shape_error(pred, target, '(N, bins) logits and (N,) distances')
        weight = align_weight(weight, target.shape)
        last_bin = int(pred.shape[1]) - 1
        invalid = target.clamp(0, last_bin) != target
        if weight is not None and not weight.requires_grad:
            invalid.logical_and_(weight)
        if invalid.numel():
            message = f'Found the distance {{}} in target, expected 0 to {last_bin}. Clamp target.'
            ops.defer_check(invalid.any(), message, lambda: ops.find_masked_max(target, invalid))
        return reduce_row_terms(compute_bin_term, pred, target, weight, reduction, pred.shape[0])
