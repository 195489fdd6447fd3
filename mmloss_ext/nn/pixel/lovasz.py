"""The Lovasz extension of 1 - IoU (Berman et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...core.checks import check_no_gradient
from ...core.class_table import ClassWeights
from ...core.elements import Element
from ...core.options import option
from ...core.pixel_batch import PixelBatch
from ...core.reduction import divide_sum
from ...kernels import expr
from ...kernels.expr import Expr, where
from ...ops.gradients import Gradients
from ...ops.primitive import Floats, Primitive, Scalars, Tensors, TensorSpec
from .region import RegionLoss


def _compute_softmax_error(logit: Expr, log_sum: Expr, positive: Expr) -> Expr:
    probability = expr.exp(logit - log_sum)
    return where(positive != 0, 1 - probability, probability)


def _compute_hinge_error(margin: Expr, positive: Expr) -> Expr:
    return expr.maximum(1 - where(positive != 0, margin, -margin), 0)


def _compute_term(error: Expr, positive: Expr, weight: Expr, preceding: tuple, area: Expr) -> Expr:
    """Return `error` times the increase of 1 - IoU when the pixel joins those of larger error.

    `preceding` is the exclusive cumulative weight of the positives and of the negatives, and
    `area` is the total weight of the positives.
    """
    overlap, union = area - preceding[0], area + preceding[1]
    negative_increase = where(union <= 0, 1, overlap / union * weight / (union + weight))
    return where(weight != 0, error * where(positive != 0, weight / union, negative_increase), 0)


def _compute_softmax_term(
    logit: Expr, log_sum: Expr, positive: Expr, weight: Expr, preceding: tuple, area: Expr
) -> Expr:
    error = _compute_softmax_error(logit, log_sum, positive)
    return _compute_term(error, positive, weight, preceding, area)


def _sum_lovasz_extensions(
    errors: Tensor, positive: Tensor, weight: Tensor, row_weights: Tensor | None = None
) -> Tensor:
    """Return the weighted sum of the Lovasz extension of each row of `errors`."""
    preceding, area = ops.compute_cumulative_weights(errors, positive, weight)
    operands = errors, positive, weight, ops.Columns(preceding), area
    return ops.sum_formula(_compute_term, *operands, weight=row_weights)


def lovasz_hinge(pixels: PixelBatch, class_weight: ClassWeights, per_image: bool) -> Tensor:
    """Return the sum of the losses of the images, or the loss of the whole batch."""
    if pixels.num_classes != 2:
        raise ValueError(
            f'hinge=True needs two classes, not {pixels.num_classes}. Set hinge=False.'
        )
    logits = pixels.logits.to(pixels.dtype)
    margin = ops.upsample_plane(logits[:, 1] - logits[:, 0], pixels.classes, pixels.align_corners)
    positive = pixels.classes == 1
    weight = pixels.weight.detach()
    if class_weight is not None:
        weight = weight * pixels.gather_by_label(pixels.get_class_weights(class_weight))
    errors = ops.map_formula(_compute_hinge_error, margin, positive)
    row_count = pixels.num_images if per_image else 1
    return _sum_lovasz_extensions(*(x.reshape(row_count, -1) for x in (errors, positive, weight)))


@dataclass
class _LovaszSoftmax(Primitive, name='lovasz_softmax'):
    """Differentiates a chunk of classes at a time, so that only their maps are in memory.

    The inputs are the logits, their log-sum-exp, the labels, the pixel weights, and the class
    weights of each image or of the batch. The outputs are the loss and its gradients with respect
    to the first two inputs.
    """

    align_corners: bool
    needs_gradient: bool

    constant_outputs = (1, 2)

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        *pixel_inputs, class_weights = (x.detach() for x in tensors)
        logits, log_sum = pixel_inputs[:2]
        outputs = logits.new_zeros(()), torch.zeros_like(logits), torch.zeros_like(log_sum)
        depth = len(logits) // len(class_weights)
        # The only synchronization. It saves a sort for every absent class.
        for index, row_weights in enumerate(class_weights.tolist()):
            rows = slice(index * depth, (index + 1) * depth)
            row_outputs = outputs[0], outputs[1][rows], outputs[2][rows]
            self._accumulate_row(row_outputs, [x[rows] for x in pixel_inputs], row_weights)
        return outputs

    def _accumulate_row(self, outputs: Tensors, inputs: Tensors, row_weights: list[float]) -> None:
        total, logits_grad, log_sum_grad = outputs
        logits, log_sum, classes, weight = inputs
        present = [index for index, class_weight in enumerate(row_weights) if class_weight != 0]
        chunk_size = max(ops.get_backend(logits).SORT_CHUNK_SIZE // log_sum.numel(), 1)
        tables = [
            torch.tensor(values, dtype=dtype, device='cpu').to(logits.device, non_blocking=True)
            for values, dtype in (
                (present, torch.int64),
                (present, classes.dtype),
                ([[row_weights[index]] for index in present], logits.dtype),
            )
        ]
        log_sum, weight = log_sum.reshape(1, -1), weight.reshape(1, -1)
        for start in range(0, len(present), chunk_size):
            indices, ids, factors = (table[start : start + chunk_size] for table in tables)
            planes = logits.transpose(0, 1)[indices].flatten(0, 1)
            labels = classes.expand(len(ids), *classes.shape).flatten(0, 1)
            positive = classes.reshape(1, -1) == ids[:, None]
            scores = ops.upsample_plane(planes, labels, self.align_corners).reshape(positive.shape)
            errors = ops.map_formula(_compute_softmax_error, scores, log_sum, positive)
            preceding, area = ops.compute_cumulative_weights(errors, positive, weight)
            del errors
            operands = scores, log_sum, positive, weight, ops.Columns(preceding), area
            if not self.needs_gradient:
                total += ops.sum_formula(_compute_softmax_term, *operands, weight=factors)
                continue
            term, scores_grad = ops.sum_formula_with_gradient(
                _compute_softmax_term, *operands, weight=factors
            )
            total += term
            log_sum_grad -= scores_grad.sum(0).view_as(log_sum_grad)
            planes_grad = ops.compute_upsample_gradient(
                scores_grad.view(labels.shape), planes, labels, self.align_corners
            )
            logits_grad.transpose(0, 1)[indices] = planes_grad.unflatten(0, (len(ids), -1))

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        logits, log_sum = tensors[:2]
        return [TensorSpec(shape, logits.dtype) for shape in ((), logits.shape, log_sum.shape)]

    def select_saved(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return *outputs[1:], *tensors[:2]

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        return saved[0] * upstream[0], saved[1] * upstream[0]


def lovasz_softmax(pixels: PixelBatch, class_weights: Tensor) -> Tensor:
    """Return the weighted sum of the class losses. `class_weights` has a row per image, or one."""
    logits, log_sum = pixels.logits.to(pixels.dtype), pixels.softmax.log_sum
    primitive = _LovaszSoftmax(pixels.align_corners, log_sum.requires_grad)
    total = primitive(logits, log_sum, pixels.classes, pixels.weight.detach(), class_weights)[0]
    return total + (log_sum.detach() * 0).where(pixels.active, 0).sum()  # propagates any NaN


def _compute_channel_error(element: Element, *, hinge: bool) -> Expr:
    logit = element.get_error_logit()
    return expr.maximum(1 + logit, 0) if hinge else expr.sigmoid(logit)


def _is_positive(element: Element) -> Expr:
    return where(element.target > 0.5, 1, 0)


class LovaszIoULoss(RegionLoss):
    """Lovasz-softmax, or the Lovasz hinge on a binary head.

        loss = mean over the classes of sum_k e_k (J_k - J_(k-1))

    e holds the errors of a class in descending order: |y - p|, or max(0, 1 - z (2 y - 1)) of the
    logit z for the hinge. J_k is 1 - IoU if the first k pixels are mispredicted. This is the exact
    Lovasz extension of 1 - IoU. A pixel of weight w counts as w pixels.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) masks of 0 and 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Berman et al. 2018; the authors' code is bermanmaxim/LovaszSoftmax.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import LovaszIoULoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> LovaszIoULoss()(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.3833)
    """

    hinge: bool | None = option(
        None,
        'Compute the errors from the foreground margin, and apply class weights as pixel weights. '
        'None: only under a sigmoid.',
    )
    classes = option('present')

    def compute_terms(self, pixels: PixelBatch) -> Tensor:
        check_no_gradient('weight', pixels.weight, 'the Lovasz loss')
        class_weights = pixels.get_class_weights(self.class_weight)
        check_no_gradient('class_weight', class_weights, 'the Lovasz loss')
        pixels.require_hard_targets(type(self).__name__)
        if pixels.is_multi_label:
            return self._compute_multi_label_loss(pixels)
        if pixels.is_binary if self.hinge is None else self.hinge:
            count = pixels.flatten_pixels(pixels.weight).any(2).sum() if self.per_image else 1
            return divide_sum(lovasz_hinge(pixels, self.class_weight, self.per_image), count)
        areas = ops.sum_by_group(pixels.weight.detach(), pixels.classes, pixels.num_classes, True)
        return lovasz_softmax(pixels, self._normalize_weights(pixels, pixels.sum_by_image(areas)))

    def _normalize_weights(self, pixels: PixelBatch, areas: Tensor) -> Tensor:
        """Return class weights that sum to 1 over all rows, from each image's label `areas`."""
        class_weights = self.get_class_weights(pixels)
        mean = self.create_class_mean(pixels, self.sum_by_row(areas), class_weights)
        return divide_sum(mean.weights / torch.threshold(mean.weight_sums, 0, 1), mean.row_count)

    def _compute_multi_label_loss(self, pixels: PixelBatch) -> Tensor:
        errors = pixels.map_elements(_compute_channel_error, hinge=self.hinge is not False)
        positive = pixels.map_elements(_is_positive, constant=True).detach().bool()
        weight = pixels.flatten_pixels(pixels.weight.detach()).expand_as(errors)
        areas = pixels.map_elements(
            _is_positive, over='pixels', weight=pixels.weight, constant=True
        )
        row_weights = self._normalize_weights(pixels, areas.detach()[..., 0]).view(-1, 1)
        rows = (x if self.per_image else x.transpose(0, 1) for x in (errors, positive, weight))
        errors, positive, weight = (x.reshape(row_weights.shape[0], -1) for x in rows)
        total = _sum_lovasz_extensions(errors, positive, weight, row_weights)
        return total + 0 * errors.detach().amax()  # propagates any NaN
