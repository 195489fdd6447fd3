"""Losses that are a function of each pixel's prediction and label."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from torch import Tensor

from ... import ops
from ...core.class_table import PerClass
from ...core.elements import Element
from ...core.focal import compute_soft_sigmoid_focal, compute_softmax_focal
from ...core.ghm import compute_bin_position, compute_ghm_weights, compute_nll_bin_position
from ...core.options import Scheduled, option
from ...core.pixel_batch import PixelBatch
from ...kernels import expr
from ...kernels.expr import Expr
from ..base import GHMLoss
from . import base
from .base import PixelLosses, PixelTerms, create_mean_terms, split_class_weights, sum_over_channels

if TYPE_CHECKING:
    from .mining import OhemCELoss

    CrossEntropyLoss: TypeAlias = 'PixelCrossEntropyLoss | OhemCELoss'


LABEL_SMOOTHING_OPTION = option(
    0.0, 'Fraction of the target that is uniform over the classes.', at_least=0, at_most=1
)
POS_WEIGHT_OPTION = option(
    None, 'Under a sigmoid, the weight of the positives, or one for each channel.', at_least=0
)


def _compute_cross_entropy(
    element: Element, positive: Expr, negative: Expr, *uniform: Expr, options: 'CrossEntropyLoss'
) -> Expr:
    if uniform:
        target = element.target * (1 - options.label_smoothing) + uniform[0]
        element = element._replace(target=target, is_hard=False)
    return element.compute_expected_loss(lambda nll, _: nll, positive, negative)


def compute_cross_entropy_terms(
    loss: 'CrossEntropyLoss', pixels: PixelBatch, weight: Tensor | ops.Selection
) -> PixelTerms:
    """Return the cross-entropy under the options of `loss`. A sigmoid averages the channels."""
    mean_arguments = weight, loss.divisor, loss.class_weight
    has_smoothing = loss.is_enabled('label_smoothing')
    needs_elements = not pixels.uses_softmax_pass or loss.pos_weight is not None
    if not (needs_elements or has_smoothing):
        return create_mean_terms(pixels, pixels.softmax.nll, *mean_arguments, unweighted=True)
    class_weights = pixels.get_class_weights(loss.class_weight)
    smoothing = loss.label_smoothing
    if not needs_elements:
        nll = pixels.softmax.nll
        nll = nll if loss.class_weight is None else nll * pixels.gather_by_label(class_weights)
        # The sum of -ln p over the classes is linear in the logits, so one plane is upsampled.
        plane = (pixels.logits * class_weights[:, None, None]).sum(1)
        logit_sum = ops.upsample_plane(plane, pixels.classes, pixels.align_corners)
        uniform = (class_weights.sum() * pixels.softmax.log_sum - logit_sum) / pixels.num_classes
        smoothed = (1 - smoothing) * nll + smoothing * uniform
        return create_mean_terms(pixels, smoothed, *mean_arguments)
    positive, negative = split_class_weights(pixels, class_weights)
    if loss.pos_weight is not None:
        if not pixels.is_sigmoid:
            raise ValueError(
                f'pos_weight={loss.pos_weight} requires use_sigmoid=True. Under a softmax, use '
                'class_weight.'
            )
        positive = positive * pixels.get_channel_table('pos_weight', loss.pos_weight)
    tables = [positive, negative]
    if has_smoothing:
        class_count = 2 if pixels.is_sigmoid else pixels.num_channels
        tables.append(pixels.get_channel_table('label_smoothing', smoothing / class_count))
    losses = sum_over_channels(pixels, _compute_cross_entropy, *tables, **loss.get_formula_kwargs())
    return create_mean_terms(pixels, losses, *mean_arguments)


class PixelCrossEntropyLoss(base.PixelMeanLoss):
    """Cross-entropy with class weights and label smoothing, averaged over the valid pixels.

        target = (1 - label_smoothing) y + label_smoothing / C
        loss = -sum over the classes of class_weight * target * ln p

    Under a sigmoid, it is the mean of the binary cross-entropies of the channels.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Label smoothing: Szegedy et al. 2016, arXiv 1512.00567.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import PixelCrossEntropyLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> PixelCrossEntropyLoss()(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.4149)
    """

    label_smoothing: Scheduled[float] = LABEL_SMOOTHING_OPTION
    pos_weight: Scheduled[float | PerClass | None] = POS_WEIGHT_OPTION

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        return compute_cross_entropy_terms(self, pixels, pixels.weight)


def _compute_element_focal(
    element: Element, positive: Expr, negative: Expr, multi_label: bool, options: 'PixelFocalLoss'
) -> Expr:
    gamma = expr.as_expr(options.gamma)
    if multi_label and not element.is_hard:  # mmdet's convention for soft targets
        return compute_soft_sigmoid_focal(element.score, element.target, positive, negative, gamma)
    return element.compute_expected_loss(lambda nll, error: error**gamma * nll, positive, negative)


def _compute_nll_focal(nll: Expr, *, options: 'PixelFocalLoss') -> Expr:
    return compute_softmax_focal(nll, expr.as_expr(options.gamma))


class PixelFocalLoss(base.PixelMeanLoss):
    """Focal loss under a softmax or a sigmoid.

        loss = -alpha (1 - p)^gamma ln p

    p is the probability of a pixel's true class. Under a sigmoid, it is the sum over the channels.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Lin et al. 2017, arXiv 1708.02002.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import PixelFocalLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> PixelFocalLoss(gamma=2)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.1133)
    """

    gamma: Scheduled[float] = option(2.0, 'Exponent of 1 - p.', at_least=0)
    alpha: Scheduled[float | PerClass | None] = option(
        None,
        'Weight of the true class, or one for each class. Under a sigmoid and on a binary head, '
        'negatives have the weight 1 - alpha.',
        at_least=0,
    )

    def check(self) -> None:
        super().check()
        if self.use_sigmoid or isinstance(self.alpha, int | float):
            self.require_at_most('alpha', 1)

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        balanced = class_weights = pixels.get_class_weights(self.class_weight)
        alpha: Any = self.alpha
        if ops.is_scalar(alpha):
            alpha = (1 - alpha, alpha) if pixels.is_binary else (alpha,) * pixels.num_classes
        if alpha is not None:
            balanced = class_weights * pixels.get_class_table('alpha', alpha)
        kwargs = self.get_formula_kwargs()
        losses: PixelLosses
        if pixels.uses_softmax_pass:
            losses = ops.map_formula(_compute_nll_focal, pixels.softmax.nll, **kwargs)
            if alpha is not None or self.class_weight is not None:
                losses = losses * pixels.gather_by_label(balanced)
        else:
            weights = split_class_weights(pixels, balanced)
            if pixels.is_multi_label:
                weights = balanced, class_weights if alpha is None else class_weights - balanced
            kwargs = kwargs | {'multi_label': pixels.is_multi_label}
            losses = sum_over_channels(pixels, _compute_element_focal, *weights, **kwargs)
        return create_mean_terms(pixels, losses, pixels.weight, self.divisor, self.class_weight)


class SelfAdjustingDiceLoss(base.PixelFormulaLoss):
    """The self-adjusting Dice coefficient (DSC) of each pixel.

        q = (1 - p)^gamma p
        loss = 1 - (2 q + smooth) / (q + 1 + smooth)

    p is the probability of a pixel's true class.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Li et al., ACL 2020; the authors' code is ShannonAI/dice_loss_for_NLP.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import SelfAdjustingDiceLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> SelfAdjustingDiceLoss(gamma=1)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.3879)
    """

    gamma: Scheduled[float] = option(0.01, 'Exponent of 1 - p.', at_least=0)
    smooth: Scheduled[float] = option(1.0, 'Added to the numerator and denominator.', at_least=0)
    detach: bool = option(
        True, 'Detach (1 - p)^gamma. Otherwise the loss has its minimum at p = 1 / (1 + gamma).'
    )

    def formula(self, nll: Expr) -> Expr:
        probability = expr.exp(-nll)
        # Without the lower bound, a pixel whose p rounds to 1 would get the highest loss.
        factor = expr.maximum(1 - probability, 1e-7) ** self.gamma
        adjusted = (expr.detach(factor) if self.detach else factor) * probability
        return 1 - (2 * adjusted + self.smooth) / (adjusted + 1 + self.smooth)


def _compute_difficulty(element: Element) -> Expr:
    """Under a softmax and a hard label, the sum over the classes is 1 - p."""
    return abs(element.score.p - element.target) * (1 if element.is_sigmoid else 0.5)


def _compute_ghm_term(element: Element, positive: Expr, negative: Expr, factor: Expr) -> Expr:
    return factor * element.compute_expected_loss(lambda nll, _: nll, positive, negative)


class PixelGHMLoss(GHMLoss, base.PixelLoss):
    """Cross-entropy in which every non-empty bin of the difficulty 1 - p has the same total weight.

        loss = sum(-ln p / count of the pixel's bin) / number of non-empty bins

    With momentum, the counts are moving averages. Under a sigmoid, each channel of a pixel is a
    separate example.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Li et al. 2019, arXiv 1811.05181.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import PixelGHMLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> PixelGHMLoss(bins=2)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.5403)
    """

    def _compute_factors(self, pixels: PixelBatch) -> Tensor:
        weight = pixels.weight
        if pixels.uses_softmax_pass:
            nll = pixels.compute_nll()
            positions = ops.map_formula(compute_nll_bin_position, nll, bins=self.bins)
        else:
            over: Literal['nothing', 'channels'] = 'nothing' if pixels.is_sigmoid else 'channels'
            difficulty = pixels.map_elements(_compute_difficulty, over=over, constant=True).detach()
            difficulty = difficulty if pixels.is_sigmoid else pixels.flatten_pixels(difficulty)
            positions = ops.map_formula(compute_bin_position, difficulty, bins=self.bins)
            weight = pixels.flatten_pixels(weight)
        factors, _ = compute_ghm_weights(positions, weight, self.bins, self.get_count_smoother())
        return factors.mul_(pixels.valid_count)

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        table = pixels.get_class_weights(self.class_weight)
        factors = self._compute_factors(pixels)
        if not pixels.uses_softmax_pass:
            weights = split_class_weights(pixels, table) if pixels.is_binary else (table, table)
            losses = sum_over_channels(pixels, _compute_ghm_term, *weights, factors)
        elif self.class_weight is None:
            losses = pixels.softmax.nll * factors
        else:
            losses = pixels.softmax.nll * pixels.gather_by_label(table) * factors
        return create_mean_terms(pixels, losses, pixels.weight, 'valid')
