"""Losses of the overlap between each class's prediction and its label."""

from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...core.checks import check_no_gradient
from ...core.distributed import get_world_size, sum_across_ranks_with_gradient
from ...core.elements import Element
from ...core.options import Scheduled, option
from ...core.pixel_batch import PixelBatch
from ...core.reduction import Divisor, divide_formula_sum
from ...kernels import expr
from ...kernels.expr import Expr
from ..base import call_formula_method
from .base import PixelLoss


class ClassMeanLoss(PixelLoss):
    """Base of the losses that are a weighted mean over the classes."""

    include_background: bool | None = option(
        True, 'Whether to include class 0. None: unless it is one of two classes under a softmax.'
    )

    def get_class_weights(self, pixels: PixelBatch) -> Tensor:
        """Return each class's weight in the mean. A binary head has two classes."""
        background = self.include_background
        if background is None:
            background = pixels.is_multi_label or pixels.num_classes > 2
        return pixels.get_scored_class_weights(self.class_weight, background)


class ClassMean(NamedTuple):
    """The terms of a mean over the classes and then the rows. A row is an image or the batch."""

    weights: Tensor  # (rows, classes)
    weight_sums: Tensor  # (rows, 1)
    row_count: Divisor  # of the rows that have active pixels


class RegionLoss(ClassMeanLoss):
    """Base of the losses of per-class sums over an image or the batch."""

    classes: Literal['all', 'present'] = option('all', 'Average all classes, or the labelled ones.')
    per_image: bool = option(False, 'Compute the loss of each image, not of the whole batch.')

    def sum_by_row(self, sums: Tensor) -> Tensor:
        """Reduce per-image `sums` to one row for the batch, unless `per_image` is set."""
        return sums if self.per_image else sums.sum(0, keepdim=True)

    def create_class_mean(self, pixels: PixelBatch, areas: Tensor, weights: Tensor) -> ClassMean:
        """`areas` is the label weight of each row and class, and `weights` the class weights."""
        weights = weights.expand_as(areas) if self.classes == 'all' else weights * (areas > 0)
        weight_sums = weights.sum(1, keepdim=True)
        if weights.shape[0] == 1:
            return ClassMean(weights, weight_sums, 1)
        is_active = pixels.flatten_pixels(pixels.active).any(2)  # also true for an empty mask
        return ClassMean(weights, weight_sums, (weight_sums * is_active).count_nonzero())

    def average_formula(self, sums: Tensor, mean: ClassMean) -> Tensor:
        """Return the `mean` of `self.formula(sums, weight_sum)`."""
        kwargs = self.get_formula_kwargs()
        operands = ops.Columns(sums), mean.weight_sums
        return divide_formula_sum(
            call_formula_method, *operands, weight=mean.weights, divisor=mean.row_count, **kwargs
        )


def _compute_overlap(element: Element, *, swap: bool, options: 'SoftDiceLoss') -> tuple[Expr, ...]:
    element = element.swap_classes() if swap else element
    p, y = element.score.p, element.target
    if options.squared:
        return p * p, p * y, y * y
    return p, p * y if element.is_hard or not options.soft_labels else expr.where(y < p, y, p), y


def _pool_classes(sums: Tensor, weights: Tensor) -> Tensor:
    """Average the classes at `weights` / area^2. An area below 0.5 counts as the next smallest."""
    areas = sums[..., 2].detach()
    smallest = torch.where((areas >= 0.5) & (weights > 0), areas, torch.inf).amin(1, keepdim=True)
    weights = weights * (smallest / areas.maximum(smallest)).nan_to_num(1).square()
    weights = weights / torch.threshold(weights.sum(1, keepdim=True), 0, 1)
    return (sums * weights[..., None]).sum(1, keepdim=True)


class SoftDiceLoss(RegionLoss):
    """Dice, Jaccard or Tversky loss, from per-class sums over the valid pixels.

        loss = mean over the classes of (1 - (t TP + smooth) / (t TP + a FP + b FN + smooth))^power

    (t, a, b) is (2, 1, 1) for 'dice', (1, 1, 1) for 'jaccard', and (1, fp_weight, fn_weight) for
    'tversky'. Without class weights, a binary head scores only its foreground.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Generalised Dice: Sudre et al. 2017, as in MONAI's `GeneralizedDiceLoss`.
        Focal Tversky: the code in nabsabraham/focal-tversky-unet.
        Soft labels: the code in zifuwanggg/JDTLosses.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import SoftDiceLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> SoftDiceLoss(smooth=1)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.2263)
    """

    kind: Literal['dice', 'jaccard', 'tversky'] = option('dice', 'The overlap coefficient.')
    smooth: Scheduled[float] = option(1.0, 'Added to the numerator and denominator.', at_least=0)
    fp_weight: Scheduled[float] = option(0.3, "Tversky's weight of false positives.", at_least=0)
    fn_weight: Scheduled[float] = option(0.7, "Tversky's weight of false negatives.", at_least=0)
    power: Scheduled[float] = option(
        1, 'Exponent of each class loss. Focal Tversky: 0.75.', above=0
    )
    squared: bool = option(False, 'Sum the squares of p and y in the denominator, as V-Net does.')
    soft_labels: bool = option(
        True, 'TP sums min(p, y), which is optimal at p = y, not p y. Equal for hard labels.'
    )
    generalised: bool = option(False, 'One coefficient of all classes, weighted by 1 / area^2.')
    across_ranks: bool = option(False, 'In training, sum over the batches of all ranks.')

    def check(self) -> None:
        super().check()
        is_tversky = self.kind == 'tversky'
        self.reject_options_unless(is_tversky, "kind='tversky'", 'fp_weight', 'fn_weight')
        self.reject_options_unless(not is_tversky, "kind='dice' or 'jaccard'", 'squared')
        self.reject_options_unless(not self.squared, 'squared=False', 'soft_labels')
        self.reject_options_unless(not self.per_image, 'per_image=False', 'across_ranks')

    def formula(self, sums: tuple[Expr, Expr, Expr], weight_sum: Expr) -> Expr:
        predicted, overlap, labelled = sums
        a, b = (self.fp_weight, self.fn_weight) if self.kind == 'tversky' else (1, 1)
        error = a * (predicted - overlap) + b * (labelled - overlap)
        denominator = (2 if self.kind == 'dice' else 1) * overlap + error + self.smooth
        if not expr.as_expr(self.power).equals_constant(1):
            return expr.where(error <= 0, 0, (error / denominator) ** self.power / weight_sum)
        loss = error / (weight_sum * denominator)
        # The default `smooth` keeps the denominator positive, which saves the guard's launches.
        is_positive = expr.as_expr(self.smooth).equals_constant(1)
        return loss if is_positive else expr.where(denominator <= 0, 0, loss)

    def uses_class_sums(self, pixels: PixelBatch) -> bool:
        return pixels.with_activation(self.use_sigmoid).uses_softmax_pass and not self.squared

    def _compute_sums(self, pixels: PixelBatch) -> tuple[Tensor, Tensor]:
        """Return the predicted, overlapping and labelled areas (N, C, 3), and the class weights."""
        weights = self.get_class_weights(pixels)
        foreground_only = pixels.is_binary and self.class_weight is None
        if self.uses_class_sums(pixels):
            weights = pixels.get_class_weights((0, 1)) if foreground_only else weights
            return pixels.compute_class_sums(), weights
        check_no_gradient('weight', pixels.weight, 'Dice')
        sum_overlap = partial(
            pixels.map_elements, _compute_overlap, over='pixels', weight=pixels.weight
        )
        kwargs = self.get_formula_kwargs()
        sums = sum_overlap(swap=False, **kwargs)
        if pixels.is_binary and not foreground_only:
            sums = torch.cat([sum_overlap(swap=True, **kwargs), sums], 1)
        return sums, weights[1:] if foreground_only else weights

    def compute_terms(self, pixels: PixelBatch) -> Tensor:
        sums, class_weights = self._compute_sums(pixels)
        sums = self.sum_by_row(sums)
        if self.across_ranks and self.training and get_world_size() > 1:
            sums = sum_across_ranks_with_gradient(sums)
        mean = self.create_class_mean(pixels, sums[..., 2].detach(), class_weights)
        if self.generalised:
            sums = _pool_classes(sums, mean.weights)
            mean = mean._replace(weights=mean.weight_sums)
        return self.average_formula(sums, mean)
