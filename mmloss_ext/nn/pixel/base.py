"""Base classes of the pixel losses: the common options and the reduction."""

from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...core.class_table import ClassWeights
from ...core.elements import Element
from ...core.options import Options, option
from ...core.pixel_batch import PixelBatch
from ...core.reduction import Divisor, Reduction, divide_sum
from ...kernels.expr import Expr, Value
from ..base import Loss, call_formula_method

DivisorKind = Literal['valid', 'kept', 'all']
# A per-pixel map, or a deferred call of `PixelBatch.map_elements` that the reduction can fuse.
PixelLosses = Tensor | Callable[..., Tensor]

IGNORE_INDEX_OPTION = option(255, 'Label of the pixels to ignore. A head passes its own.')
ALIGN_CORNERS_OPTION = option(False, 'For resizing the logits. A head passes its own.')
USE_SIGMOID_OPTION = option(
    False, 'Apply a sigmoid to each channel, so that classes may overlap. Implied by one channel.'
)
DIVISOR_DOC = "Divisor of the mean: 'valid' pixels by class weight, 'kept' weight, or 'all' pixels."


class PixelTerms(NamedTuple):
    """The terms of the loss `sum(losses * factor * weight) / divisor` over the pixels."""

    losses: Any  # `PixelLosses`, and a tensor after `evaluate_losses`
    weight: Tensor
    divisor: Tensor | int
    factor: Tensor | None = None

    def evaluate_losses(self) -> 'PixelTerms':
        """Return equivalent terms whose `losses` is a per-pixel map that includes `factor`."""
        losses = self.losses(over='channels') if callable(self.losses) else self.losses
        losses = losses if self.factor is None else losses * self.factor
        return PixelTerms(losses, self.weight, self.divisor)


def sum_over_channels(
    pixels: PixelBatch, formula: Callable, *operands: Tensor | float, **constants: Any
) -> PixelLosses:
    """Return each pixel's sum of an element-wise formula, as a tensor or a deferred call."""
    compute_sum = partial(pixels.map_elements, formula, *operands, **constants)
    return compute_sum(over='channels') if pixels.has_class_sum(*operands) else compute_sum


def split_class_weights(pixels: PixelBatch, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights of each channel's positives and negatives, for a mean of the channels."""
    if pixels.is_binary:
        return weights[1:], weights[:1]
    weights = weights / pixels.num_channels if pixels.is_sigmoid else weights
    return weights, weights


def create_mean_terms(
    pixels: PixelBatch,
    losses: PixelLosses,
    weight: Tensor | ops.Selection,
    divisor: DivisorKind,
    class_weight: ClassWeights = None,
    unweighted: bool = False,
) -> PixelTerms:
    """Return the terms of a mean. Under 'valid', a pixel counts at its class weight, as in torch.

    `unweighted` means that `losses` do not yet include `class_weight`.
    """
    weight, kept_count = weight if isinstance(weight, ops.Selection) else (weight, None)
    label_weights = None
    has_label_weights = class_weight is not None and not pixels.is_multi_label
    if has_label_weights and (unweighted or divisor == 'valid'):
        label_weights = pixels.gather_by_label(pixels.get_class_weights(class_weight))
    count: Tensor | int = weight.numel()
    if divisor == 'kept':
        count = ops.sum_formula(_multiply_factors, weight) if kept_count is None else kept_count
    elif divisor == 'valid':
        count = pixels.valid_count if label_weights is None else label_weights.sum()
    return PixelTerms(losses, weight, count, label_weights if unweighted else None)


def _multiply_factors(*factors: Expr) -> Expr:
    return reduce(mul, factors)


def _reduce_terms(pixels: PixelBatch, terms: PixelTerms, reduction: Reduction) -> Tensor:
    if reduction.kind == 'none':
        losses = terms.evaluate_losses().losses
        losses = ops.map_formula(_multiply_factors, losses, weight=terms.weight)
        return pixels.reshape_as_labels(reduction.reduce_losses(losses, 1))
    if callable(terms.losses) and not terms.weight.requires_grad:
        return reduction.reduce_losses(terms.losses(over='all', weight=terms.weight), terms.divisor)
    losses, weight, count, factor = terms.evaluate_losses() if callable(terms.losses) else terms
    is_masked = weight is pixels.valid and pixels.is_nll(losses)
    if is_masked and factor is None and not ops.get_backend(losses).IS_FUSED:
        return reduction.reduce_losses(losses, count)
    factors = (losses,) if factor is None else (losses, factor)
    return reduction.reduce_formula(_multiply_factors, *factors, weight=weight, count=count)


def _to_pixel_terms(pixels: PixelBatch, loss: PixelTerms | Tensor) -> PixelTerms:
    """Distribute a scalar loss over the pixels in proportion to 1 - p, for samplers to rank."""
    if isinstance(loss, PixelTerms):
        return loss
    errors = torch.where(pixels.active, -torch.expm1(-pixels.compute_nll()) + 1e-12, 0)
    fractions = divide_sum(errors * pixels.valid_count, (errors * pixels.weight).sum())
    return PixelTerms(loss * fractions, pixels.weight, pixels.valid_count)


def check_head_options(options: Options, ignore_index: int, align_corners: bool) -> None:
    """Raise `ValueError` if a head's values contradict explicit options of a loss or sampler."""
    for name, passed in ('ignore_index', ignore_index), ('align_corners', align_corners):
        if (explicit := options.explicit_options.get(name, passed)) != passed:
            raise ValueError(
                f'{type(options).__name__} has {name}={explicit}, but its head or caller passes '
                f'{passed}. Set {name} only on the head. To exclude a class from one loss, set '
                'its class_weight to 0.'
            )


class PixelLoss(Loss):
    """Base of the segmentation losses."""

    class_weight: ClassWeights = option(None, 'Weight of each class, or their file.', at_least=0)
    use_sigmoid: bool = USE_SIGMOID_OPTION
    ignore_index: int = IGNORE_INDEX_OPTION
    align_corners: bool = ALIGN_CORNERS_OPTION

    check_head_options = check_head_options

    def check(self) -> None:
        """Validate `loss_name`, which the subclasses for mmseg heads declare."""
        super().check()
        if 'loss_name' in self.OPTIONS and 'loss' not in (name := vars(self)['loss_name']):
            raise ValueError(
                f"loss_name={name!r} lacks the lower-case word 'loss', so mmengine would "
                f'leave it out of the total. Use a name like {self.OPTIONS["loss_name"].default!r}.'
            )

    def uses_class_sums(self, pixels: PixelBatch) -> bool:
        """Whether it calls `pixels.compute_class_sums`, which saves a pass if called first."""
        return False

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction_override: str | None = None,
        ignore_index: int | None = None,
        align_corners: bool | None = None,
    ) -> Tensor:
        """Logits of shape `(N, C, h, w)` or `(N, C, d, h, w)` are resized to the labels.

        logits: Other shapes `(N, C, ...)` must have the labels' size. One channel is a binary head.
        labels: `(N, ...)` or `(N, 1, ...)` class indices, or `(N, C, ...)` targets from 0 to 1.
        weight: One factor for each label.
        avg_factor: Replaces the divisor of the mean.
        """
        ignore_index = self.ignore_index if ignore_index is None else ignore_index
        align_corners = self.align_corners if align_corners is None else align_corners
        arguments = logits, labels, weight, avg_factor, reduction_override
        return self.dispatch_loss(*arguments, batch_options=(ignore_index, align_corners))

    def compute_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: Reduction,
        batch_options: tuple = (),
    ) -> Tensor:
        pixels = PixelBatch(pred, target, *batch_options).with_weight(weight)
        return self.forward_batch(pixels, reduction, self.observer)

    def forward_batch(
        self, pixels: PixelBatch, reduction: Reduction, observer: Callable | None = None
    ) -> Tensor:
        """Compute the loss of a batch that several losses may share, along with its passes."""
        self.check_head_options(pixels.ignore_index, pixels.align_corners)
        pixels = pixels.with_activation(self.use_sigmoid)
        terms = self.compute_terms(pixels)
        if observer is not None:
            observer(pixels, _to_pixel_terms(pixels, terms).evaluate_losses())
        if isinstance(terms, Tensor) and reduction.kind == 'mean' and reduction.avg_factor is None:
            return divide_sum(terms, 1, reduction.factor)
        return _reduce_terms(pixels, _to_pixel_terms(pixels, terms), reduction)

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms | Tensor:
        """Return the per-pixel terms, or one scalar loss of the whole batch."""
        raise NotImplementedError


class PixelMeanLoss(PixelLoss):
    """Base of the losses that are a mean over the pixels."""

    divisor: DivisorKind = option('valid', DIVISOR_DOC)


def _compute_expected_formula(
    element: Element, positive: Expr, negative: Expr, *, options: 'PixelFormulaLoss'
) -> Expr:
    return element.compute_expected_loss(
        lambda nll, _: call_formula_method(nll, options=options), positive, negative
    )


class PixelFormulaLoss(PixelMeanLoss):
    """Base of the losses that are a formula of each pixel's cross-entropy."""

    def formula(self, nll: Expr) -> Value:
        """Return one pixel's loss. `nll` is -ln p, where p is the probability of its true class."""
        raise NotImplementedError(f'{type(self).__name__} must define formula(self, nll).')

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        kwargs = self.get_formula_kwargs()
        losses: PixelLosses
        if unweighted := pixels.uses_softmax_pass:
            losses = ops.map_formula(call_formula_method, pixels.softmax.nll, **kwargs)
        else:
            weights = split_class_weights(pixels, pixels.get_class_weights(self.class_weight))
            losses = sum_over_channels(pixels, _compute_expected_formula, *weights, **kwargs)
        return create_mean_terms(
            pixels, losses, pixels.weight, self.divisor, self.class_weight, unweighted
        )
