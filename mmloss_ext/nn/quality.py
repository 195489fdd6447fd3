"""Sigmoid losses whose target at the matched class is the box quality, such as the IoU."""

from typing import ClassVar, Literal

from torch import Tensor

from ..core.class_table import ClassWeights
from ..core.focal import Score
from ..core.options import Scheduled, option
from ..core.reduction import Divisor, Reduction
from ..core.soft_targets import check_probabilities
from ..kernels import expr
from ..kernels.expr import Expr, where
from .classification import ClassificationLoss, create_score


def _compute_quality_loss(
    pred: Expr,
    target: Expr,
    column: Expr,
    quality: Expr,
    *class_weight: Expr,
    has_labels: bool,
    options: 'QualityLoss',
) -> Expr:
    score = create_score(pred, options.activated)
    is_match = target == column if has_labels else target > 0
    loss = options.formula(score, is_match, quality if has_labels else target)
    loss = loss * where(is_match, class_weight[0], 1) if class_weight else loss
    return where(target < 0, 0, loss) if has_labels else loss


class QualityLoss(ClassificationLoss):
    """Base class of the losses whose target is a quality at the matched class, and 0 elsewhere."""

    use_sigmoid: Literal[True] = option(True, "mmdet's dense heads read it from the config.")
    activated: bool = option(False, 'pred holds probabilities instead of logits.')
    class_weight: ClassWeights = option(None, 'Per-class weight of the matches.', at_least=0)

    sums_over_classes: ClassVar[bool] = False

    def forward(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction_override: str | None = None,
        ignore_index: int | None = None,
    ) -> Tensor:
        """Compute the loss of `(..., C)` scores.

        target: A pair (labels, qualities), where the label C is the background; or qualities with
            the shape of `pred`; or labels alone, whose quality is 1.
        """
        labels, quality = target if isinstance(target, tuple | list) else (target, None)
        arguments = pred, labels, weight, avg_factor, reduction_override
        return self.dispatch_loss(*arguments, ignore_index=ignore_index, quality=quality)

    def formula(self, score: Score, is_match: Expr, quality: Expr) -> Expr:
        """Return the loss of one element. `quality` is defined only where `is_match` holds."""
        raise NotImplementedError

    def compute_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: Reduction,
        ignore_index: int | None = None,
        quality: Tensor | None = None,
    ) -> Tensor:
        targets = self.parse_targets(pred, target, weight, ignore_index)
        if quality is not None:
            if targets.soft or quality.shape != target.shape:
                raise ValueError(
                    f'The labels and qualities in target have shapes {tuple(target.shape)} and '
                    f'{tuple(quality.shape)}, expected {tuple(pred.shape[:-1])}: one per pred row.'
                )
            check_probabilities('quality', quality, 'Pass a quality such as the IoU.')
        if self.activated:
            check_probabilities('pred', pred, 'For logits, set activated=False.')
        args: list[Tensor | float] = [1.0 if quality is None else quality[..., None]]
        if (class_weight := self.expand_class_option('class_weight', pred)) is not None:
            args.append(class_weight)
        if self.sums_over_classes:
            count = targets.divisor
            class_count = max(pred.shape[-1], 1)
            targets = targets._replace(divisor=lambda: reduction.get_divisor(count) / class_count)
        losses = self.reduce_sigmoid_formula(_compute_quality_loss, pred, targets, reduction, *args)
        return losses.sum(-1) if self.sums_over_classes and reduction.kind == 'none' else losses


class ClsQualityFocalLoss(QualityLoss):
    """Quality focal loss: |y - p|^beta BCE(p, y), summed over the classes.

        loss = sum_c |y_c - p_c|^beta BCE(p_c, y_c)

    Here p is the sigmoid of the logit, and y is the quality at the matched class and 0 elsewhere.

    Shape:
        - pred: (..., C).
        - target: a pair of (...) labels and (...) qualities, (..., C) qualities, or (...) labels.
        - output: a scalar, or (...) if unreduced.

    Reference:
        Li et al. 2020, arXiv 2006.04388.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsQualityFocalLoss
        >>> pred = torch.tensor([[2.0, -1.0], [0.5, -2.0]])
        >>> labels, qualities = torch.tensor([0, 2]), torch.tensor([0.6, 0.0])
        >>> ClsQualityFocalLoss()(pred, (labels, qualities))
        tensor(0.2375)
    """

    beta: Scheduled[float] = option(2.0, 'Exponent of |y - p|.', at_least=0)

    sums_over_classes = True

    def formula(self, score: Score, is_match: Expr, quality: Expr) -> Expr:
        target = where(is_match, quality, 0)
        return abs(target - score.p) ** self.beta * score.compute_cross_entropy(target)


class ClsVarifocalLoss(QualityLoss):
    """Varifocal loss: BCE(p, y), weighted by y where y > 0 and by alpha p^gamma elsewhere.

        loss = y BCE(p, y)               if y > 0
        loss = alpha p^gamma BCE(p, 0)   otherwise

    Here p is the sigmoid of the logit, and y is the quality at the matched class and 0 elsewhere.

    Shape:
        - pred: (..., C).
        - target: a pair of (...) labels and (...) qualities, (..., C) qualities, or (...) labels.
        - output: a scalar, or (..., C) if unreduced.

    Reference:
        Zhang et al. 2021, arXiv 2008.13367.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsVarifocalLoss
        >>> pred = torch.tensor([[2.0, -1.0], [0.5, -2.0]])
        >>> ClsVarifocalLoss()(pred, torch.tensor([[0.6, 0.0], [0.0, 0.0]]))
        tensor(0.2144)
    """

    alpha: Scheduled[float] = option(0.75, 'Weight of the negatives.', at_least=0)
    gamma: Scheduled[float] = option(2.0, 'Exponent of p for the negatives.', at_least=0)
    iou_weighted: bool = option(True, 'If False, the positives have weight 1 instead of y.')
    detach: bool = option(False, 'Exclude the weights from the gradient, as DEIM does.')

    def formula(self, score: Score, is_match: Expr, quality: Expr) -> Expr:
        target = where(is_match, quality, 0)
        positive_weight = target if self.iou_weighted else 1
        weight = where(target > 0, positive_weight, self.alpha * score.p**self.gamma)
        weight = expr.detach(weight) if self.detach else weight
        return weight * score.compute_cross_entropy(target)


class ClsMALLoss(QualityLoss):
    """Matchability-aware loss of DEIM: BCE(p, y^gamma) at a match, else p^gamma BCE(p, 0).

        loss = BCE(p, y^gamma)     at the matched class, whose quality is y
        loss = p^gamma BCE(p, 0)   otherwise

    Both powers are detached. A label with quality 0 is still a match.

    Shape:
        - pred: (..., C).
        - target: a pair of (...) labels and (...) qualities, (..., C) qualities, or (...) labels.
        - output: a scalar, or (..., C) if unreduced.

    Reference:
        DEIM: `deim_criterion.py` in the repository Intellindust-AI-Lab/DEIM.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import ClsMALLoss
        >>> pred = torch.tensor([[2.0, -1.0], [0.5, -2.0]])
        >>> labels, qualities = torch.tensor([0, 2]), torch.tensor([0.6, 0.0])
        >>> ClsMALLoss()(pred, (labels, qualities))
        tensor(0.4312)
    """

    gamma: Scheduled[float] = option(1.5, 'Exponent of the quality and of p.', at_least=0)

    def formula(self, score: Score, is_match: Expr, quality: Expr) -> Expr:
        target = where(is_match, expr.detach(quality**self.gamma), 0)
        weight = where(is_match, 1, expr.detach(score.p**self.gamma))
        return weight * score.compute_cross_entropy(target)
