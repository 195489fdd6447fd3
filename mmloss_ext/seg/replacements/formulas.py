"""The formulas and divisors of mmseg's losses, where they differ from those of `mmloss_ext.nn`."""

from typing import Literal

import torch
from torch import Tensor

from ... import nn, ops
from ...core.pixel_batch import PixelBatch
from ...core.reduction import divide_sum
from ...kernels import expr
from ...kernels.expr import Expr
from ...nn.base import call_formula_method
from ...nn.pixel.base import PixelLoss, PixelTerms
from ...nn.pixel.lovasz import lovasz_hinge, lovasz_softmax
from ...nn.pixel.mining import to_nll_threshold
from ...nn.pixel.pointwise import compute_cross_entropy_terms


def select_stock_hard_pixels(pixels: PixelBatch, thresh: float, count: int) -> ops.Selection:
    """mmseg keeps the pixels that are harder than the one at index `count`: never the easiest."""
    counts = (pixels.valid_count - 1).clamp_(0, min(count, pixels.classes.numel()))
    nll = pixels.softmax.nll.detach()
    return ops.select_hardest(nll, counts, pixels.active, to_nll_threshold(thresh))


class BinaryCrossEntropy(nn.PixelCrossEntropyLoss):
    """Binary cross-entropy whose divisor excludes the weight of the positives."""

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        terms = super().compute_terms(pixels)
        return terms._replace(divisor=pixels.valid_count) if self.divisor == 'valid' else terms


class OhemCrossEntropy(nn.PixelCrossEntropyLoss):
    """Cross-entropy of the pixels that mmseg's OHEM selects."""

    thresh: float = 0.7
    min_kept: int = 1

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        selection = select_stock_hard_pixels(pixels, self.thresh, self.min_kept)
        return compute_cross_entropy_terms(self, pixels, selection)


class Boundary(PixelLoss):
    """Binary cross-entropy in which a class's weight is the pixel fraction of the other class."""

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        counts = ops.sum_by_group(pixels.valid, pixels.classes, 2)
        class_weights = divide_sum(counts.flip(0), pixels.valid_count).to(pixels.dtype)
        factors = pixels.gather_by_label(class_weights)
        return PixelTerms(pixels.softmax.nll, pixels.weight, pixels.classes.numel(), factors)


def _compute_label_score(log_sum: Expr, nll: Expr, *, options: 'Dice') -> Expr:
    if options.activation == 'softmax':
        return expr.exp(-nll)
    return options.apply_activation(log_sum - nll)


def _compute_score_power(logit: Expr, is_label: Expr, *, options: 'Dice') -> Expr:
    return options.apply_activation(logit) ** (1 if options.naive else 2)


class Dice(PixelLoss):
    """One Dice coefficient for each image, over all its classes. An ignored pixel has no class."""

    activation: Literal['sigmoid', 'softmax', 'none'] = 'sigmoid'
    naive: bool = False
    eps: float = 1e-3
    summed: bool = False

    def apply_activation(self, logit: Expr) -> Expr:
        return expr.sigmoid(logit) if self.activation == 'sigmoid' else logit

    def formula(self, overlap: Expr, predicted: Expr, labelled: Expr) -> Expr:
        if self.naive:
            return 1 - (2 * overlap + self.eps) / (predicted + labelled + self.eps)
        return 1 - 2 * overlap / (predicted + labelled + 2 * self.eps)

    def _sum_scores(self, pixels: PixelBatch) -> Tensor:
        """Return each pixel's sum of the scores, or of their squares."""
        mask, classes = pixels.active, pixels.classes
        if pixels.weight is pixels.valid:
            mask, classes = torch.ones_like(mask), torch.zeros_like(classes)
        logits, align = pixels.logits, pixels.align_corners
        if self.activation != 'softmax':
            kwargs = self.get_formula_kwargs()
            sums = ops.sum_over_classes(_compute_score_power, logits, classes, align, **kwargs)
        elif self.naive:
            return mask
        else:  # sum(p^2) = sum(exp(2 z)) / sum(exp(z))^2
            log_sum, doubled_log_sum = (
                ops.run_softmax_pass(scale * logits.to(pixels.dtype), classes, mask, align).log_sum
                for scale in (1, 2)
            )
            sums = doubled_log_sum.sub(log_sum, alpha=2).exp()
        return sums if pixels.weight is pixels.valid else torch.where(mask, sums, 0)

    def compute_terms(self, pixels: PixelBatch) -> Tensor:
        kwargs = self.get_formula_kwargs()
        operands = pixels.softmax.log_sum, pixels.softmax.nll
        overlap = ops.map_formula(_compute_label_score, *operands, weight=pixels.active, **kwargs)
        maps = overlap, self._sum_scores(pixels), pixels.active
        sums = [values.sum((1, 2), dtype=pixels.dtype) for values in maps]
        total = ops.sum_formula(call_formula_method, *sums, **kwargs)
        return divide_sum(total, 1 if self.summed else len(overlap))


class Tversky(nn.SoftDiceLoss):
    """The mean over the images and the classes, whose divisor excludes the class weights."""

    def compute_terms(self, pixels: PixelBatch) -> Tensor:
        sums = pixels.compute_class_sums()
        weights = pixels.get_scored_class_weights(self.class_weight)
        operands = ops.Columns(sums), float(sums.shape[:2].numel())
        kwargs = self.get_formula_kwargs()
        return ops.sum_formula(call_formula_method, *operands, weight=weights, **kwargs)


class Lovasz(nn.LovaszIoULoss):
    """The mean over the classes and then all images, whose divisor excludes the class weights."""

    scored: tuple[int, ...] | None = None
    summed: bool = False

    def compute_terms(self, pixels: PixelBatch) -> Tensor:
        image_count = len(pixels.classes) if self.per_image and not self.summed else 1
        if self.hinge:
            return divide_sum(lovasz_hinge(pixels, None, self.per_image), image_count)
        count = pixels.num_classes
        areas = self.sum_by_row(ops.sum_by_group(pixels.valid, pixels.classes, count, batched=True))
        used = areas > 0 if self.classes == 'present' else areas.any(1, True).expand_as(areas)
        if self.scored is not None:
            used = used * pixels.get_class_weights([self.scored.count(c) for c in range(count)])
        divisors = used.sum(1, keepdim=True).clamp(min=1) * image_count
        return lovasz_softmax(pixels, used * pixels.get_class_weights(self.class_weight) / divisors)
