"""One head's logits and labels, with the fused passes that all its losses share."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..kernels import expr
from ..kernels.expr import Expr, where
from ..kernels.layout import get_class_dtype
from ..ops.channels import ReducedAxes
from ..ops.primitive import get_result_dtype
from . import pixel_inputs
from .checks import check_no_gradient
from .class_table import ClassWeights, get_class_table
from .elements import Element, call_with_element
from .soft_targets import TOLERANCE, check_single_label


def _cache_shared(compute: Callable[['PixelBatch'], Tensor]) -> property:
    """Make a cached property whose value a batch shares with its reweighted copies."""

    def get_value(self: 'PixelBatch') -> Tensor:
        if compute not in self._cache:
            with torch.set_grad_enabled(self._is_grad_enabled):
                self._cache[compute] = compute(self)
        return self._cache[compute]

    return property(get_value, doc=compute.__doc__)


def _compute_binary_nll(element: Element, factor: Expr | float = 1) -> Expr:
    return expr.softplus(element.get_error_logit()) * factor


def _is_correct(element: Element, threshold: Expr) -> Expr:
    is_positive, p = element.target > 0.5, element.score.p
    return where((is_positive & (p > threshold)) | (~is_positive & (p <= threshold)), 1, 0)


def _interpolate_by_target(element: Element, positive: Expr, negative: Expr) -> Expr:
    return element.target * positive + (1 - element.target) * negative


def _is_soft_target(element: Element) -> Expr:
    return where(abs(element.target - 0.5) < 0.5 - TOLERANCE, 1, 0)


class PixelBatch:
    """Validates any supported input, and offers two ways to compute a loss of it.

    Class indices use `softmax`, one pass that never materializes the full-size logits. There a
    single channel z becomes the two logits (0, z), whose softmax is its sigmoid. All other inputs
    use `map_elements`, a formula of each full-size logit and its target.

    Attributes:
        shape: The shape of a per-pixel result in the caller's layout.
        spatial_size: The size of one image or volume of the labels.
        targets: `(N, C, P)` per-channel targets, or None if the labels are class indices.
        valid: The `(M, H, W)` mask of the non-ignored pixels. Every per-pixel map has this shape.
        weight: The pixel weights, 0 where ignored. A mask unless the caller passed numeric weights.
        active: The mask of the pixels whose weight is not 0.

    An empty batch is replaced by one ignored pixel that is attached to the autograd graph.
    """

    def __init__(
        self, logits: Tensor, labels: Tensor, ignore_index: int = 255, align_corners: bool = False
    ) -> None:
        labels, has_targets = pixel_inputs.parse_labels(logits, labels)
        self.shape = labels.shape[:1] + labels.shape[2:]
        self.ignore_index, self.align_corners = ignore_index, align_corners
        self.num_channels = int(logits.shape[1])
        self.dtype = get_result_dtype(logits)
        self.is_binary = self.is_sigmoid = self.num_channels == 1
        self.num_classes = max(self.num_channels, 2)
        if labels.numel() == 0:
            logits = logits.flatten()[:0].sum().expand(1, self.num_channels, 1, 1)
            labels = torch.full((1, 1, 1, 1), ignore_index, device=labels.device)
            has_targets = False
        self.spatial_size = size = labels.shape[2:]
        self.num_images = logits.shape[0] if size else 1
        self.is_resized = logits.shape[2:] != size
        self._logits, map_shape = pixel_inputs.to_image_layout(logits, size, align_corners)
        self._cache: dict[Callable, Tensor] = {}
        self._is_grad_enabled = torch.is_grad_enabled()
        self.targets: Tensor | None = None
        self._is_all_valid = False  # True only if it is known without a synchronization
        if has_targets:
            self.targets = labels.flatten(2) if size else labels.T[None]
            self._is_all_valid = pixel_inputs.are_known_valid(self.targets)
            if self._is_all_valid:
                self.valid = labels.new_ones(map_shape, dtype=torch.bool)
                self.valid_count = torch.tensor(self.valid.numel(), device=labels.device)
            else:
                self.valid = pixel_inputs.get_valid_mask(self.targets, self._codes).view(map_shape)
                self.valid_count = self.valid.count_nonzero()
        else:
            encoded = ops.read_labels(labels.reshape(map_shape), self.num_classes, ignore_index)
            self._classes, self.valid_count, self.valid = encoded
        self.weight = self.active = self.valid
        self._softmax: ops.Softmax | None = None
        self._has_class_sums = False

    def with_activation(self, use_sigmoid: bool) -> 'PixelBatch':
        """Return this batch under a sigmoid or a softmax. One channel always uses a sigmoid."""
        if self.is_binary:
            return self
        if not use_sigmoid and self.targets is not None:
            check_single_label(self._codes.amax(), self.num_channels)
        if use_sigmoid == self.is_sigmoid:
            return self
        batch = copy.copy(self)
        batch.is_sigmoid = use_sigmoid
        return batch

    def with_weight(self, weight: Tensor | None) -> 'PixelBatch':
        """Return this batch with per-pixel weights, such as those of a sampler."""
        if weight is None or weight.numel() == math.prod(self.shape) == 0:
            return self
        if weight.shape not in (self.shape, (self.shape[0], 1, *self.shape[1:])):
            raise ValueError(
                f'weight has shape {tuple(weight.shape)}, expected the shape of the labels, '
                f'{tuple(self.shape)}.'
            )
        weight = weight.reshape(self.valid.shape)
        batch = copy.copy(self)
        batch._has_class_sums = False
        if weight.dtype == torch.bool:
            batch.weight = batch.active = weight & self.valid
        else:
            batch.weight = torch.where(self.valid, weight.to(self.dtype), 0)
            batch.active = self.valid if weight.requires_grad else batch.weight != 0
        return batch

    @property
    def is_multi_label(self) -> bool:
        """Whether each of several channels is an independent binary problem."""
        return self.is_sigmoid and not self.is_binary

    @property
    def uses_softmax_pass(self) -> bool:
        """Full-size binary logits do not, because `map_elements` reads half as many channels."""
        return self.targets is None and (self.is_resized if self.is_binary else not self.is_sigmoid)

    @_cache_shared
    def logits(self) -> Tensor:
        """The `(M, C, h, w)` logits, with two channels for a binary head."""
        return F.pad(self._logits, (0, 0, 0, 0, 1, 0)) if self.is_binary else self._logits

    @_cache_shared
    def classes(self) -> Tensor:
        """Each pixel's label or the argmax of its targets, and -1 where it is ignored."""
        if self.targets is None:
            return self._classes
        targets = self.targets.detach()
        classes = targets > 0.5 if self.is_binary else targets.max(1).indices
        classes = classes.view_as(self.valid).to(get_class_dtype(self.num_classes))
        return torch.where(self.valid, classes, -1)

    @_cache_shared
    def _full_size_logits(self) -> Tensor:
        logits = self._logits
        if self.is_resized:
            logits = ops.upsample_channels(logits, self.valid, self.align_corners)
        slices = logits.flatten(2).unflatten(0, (self.num_images, -1))
        return slices.transpose(1, 2).flatten(2).contiguous()

    @_cache_shared
    def _codes(self) -> Tensor:
        assert self.targets is not None
        return pixel_inputs.compute_target_codes(self.targets, self.ignore_index)

    @_cache_shared
    def _log_sum(self) -> Tensor:
        return ops.compute_log_sum(self._full_size_logits)

    def flatten_pixels(self, values: Tensor) -> Tensor:
        """Reshape a per-pixel map to `(N, 1, P)`, as an operand of `map_elements`."""
        return values.reshape(self.num_images, 1, -1)

    def map_elements(
        self,
        formula: Callable,
        *operands: Tensor | float,
        over: ReducedAxes = 'nothing',
        weight: Tensor | None = None,
        constant: bool = False,
        **constants: Any,
    ) -> Tensor:
        """Run `formula(element, *operands)` with `ops.map_channels`.

        `weight` defaults to `active`. A 1-D operand has one value per channel. With `constant`, the
        logits are detached. A sum over the channels is a per-pixel map.
        """
        constants |= {'function': formula, 'is_sigmoid': self.is_sigmoid, 'encoding': 'mask'}
        if over == 'channels' and self.has_class_sum(*operands) and not constant:
            inputs = self.logits, self.classes, self.align_corners
            return ops.sum_over_classes(call_with_element, *inputs, *operands, **constants)  # type: ignore[arg-type]
        target = self.flatten_pixels(self._classes) if self.targets is None else self.targets
        if target.is_floating_point():
            constants['encoding'] = 'soft'
        elif self.targets is None and not self.is_binary:
            constants['encoding'] = 'index'
            operands = self.get_class_weights(range(self.num_channels)), *operands
        weight = self.active if weight is None else weight
        is_unweighted = self._is_all_valid and weight is self.valid
        result = ops.map_channels(
            call_with_element,
            self._full_size_logits.detach() if constant else self._full_size_logits,
            target,
            *(x[None, :, None] if isinstance(x, Tensor) and x.ndim == 1 else x for x in operands),
            over=over,
            weight=None if is_unweighted else self.flatten_pixels(weight),
            log_sum=None if self.is_sigmoid else self._log_sum,
            **constants,
        )
        return result.view_as(self.valid) if over == 'channels' else result

    def has_class_sum(self, *operands: Tensor | float) -> bool:
        """Whether `map_elements` can sum over the channels without the full-size logits."""
        are_tables = all(isinstance(x, Tensor) and x.ndim == 1 for x in operands)
        return self.is_multi_label and self.is_resized and self.targets is None and are_tables

    def _run_softmax(self, with_sums: bool = False, weight: Tensor | None = None) -> ops.Softmax:
        pixels = self.logits, self.classes, self.active, self.align_corners
        return ops.run_softmax_pass(*pixels, with_sums, weight)

    @property
    def softmax(self) -> ops.Softmax:
        if self._softmax is None:
            self._softmax = self._run_softmax()
        return self._softmax

    def is_nll(self, values: Tensor) -> bool:
        """Whether `values` is the tensor `softmax.nll`. This does not run the softmax pass."""
        return self._softmax is not None and values is self._softmax.nll

    def compute_class_sums(self) -> Tensor:
        """Return `(N, C, 3)`: each class's predicted, intersection and ground-truth weight.

        Call it before reading `softmax`, to save a pass.
        """
        if not self._has_class_sums:
            self._has_class_sums = True
            check_no_gradient('weight', self.weight, 'Dice')
            weight = None if self.weight is self.valid else self.weight
            self._softmax = self._run_softmax(True, weight)
        return self.sum_by_image(self.softmax.class_sums)

    def sum_by_image(self, sums: Tensor) -> Tensor:
        """Sum the rows that belong to the slices of one volume."""
        is_volume = sums.shape[0] != self.num_images
        return sums.unflatten(0, (self.num_images, -1)).sum(1) if is_volume else sums

    @torch.no_grad()
    def compute_nll(self) -> Tensor:
        """Compute -ln p of `classes`, or its maximum over the channels if multi-label, detached."""
        if self.is_multi_label:
            logit = self.map_elements(Element.get_error_logit, constant=True).amax(1)
            return ops.map_formula(expr.softplus, logit.view_as(self.valid), weight=self.active)
        if self.is_binary and not self.uses_softmax_pass:
            return self.map_elements(_compute_binary_nll, over='channels', constant=True)
        with torch.set_grad_enabled(self._is_grad_enabled):  # a loss may reuse this pass
            return self.softmax.nll.detach()

    def compute_weighted_nll(self, class_weight: ClassWeights) -> Tensor:
        """Compute the class-weighted cross-entropy of the most probable label, detached."""
        if self.is_multi_label:
            with torch.no_grad():
                table = self.get_class_weights(class_weight)
                return self.map_elements(_compute_binary_nll, table, over='channels')
        if class_weight is None:
            return self.compute_nll()
        return self.compute_nll() * self.gather_by_label(self.get_class_weights(class_weight))

    def require_hard_targets(self, loss: str) -> None:
        if self.targets is not None and self.targets.is_floating_point():
            ops.defer_check(
                self.map_elements(_is_soft_target, over='all', constant=True).detach(),
                f'{loss} supports no soft targets, but target has values strictly between 0 and 1. '
                'Pass class indices, or masks of 0 and 1.',
            )

    def get_class_table(self, name: str, values: ClassWeights) -> Tensor:
        """Convert the option `name`, which has one value per class, to a tensor."""
        table = get_class_table(values, self.valid.device, self.dtype)
        if table.shape != (self.num_classes,):
            layout = 'background, foreground' if self.is_binary else 'one per class'
            raise ValueError(
                f'{name} has {table.numel()} values, expected {self.num_classes}: {layout}.'
            )
        return table

    def get_channel_table(self, name: str, values: object) -> Tensor:
        """Convert the option `name`, a scalar or one value per channel, to a tensor."""
        count = self.num_channels
        values = (values,) * count if ops.is_scalar(values) else values
        table = get_class_table(values, self.valid.device, self.dtype)
        if table.shape != (count,):
            raise ValueError(f'{name} has {table.numel()} values, expected a scalar or {count}.')
        return table

    def get_class_weights(self, class_weight: ClassWeights) -> Tensor:
        values = (1.0,) * self.num_classes if class_weight is None else class_weight
        return self.get_class_table('class_weight', values)

    def get_scored_class_weights(
        self, class_weight: ClassWeights, background: bool = True
    ) -> Tensor:
        """Return the weights of a mean over the classes, with 0 for the excluded ones.

        The class `ignore_index` is excluded, and class 0 is if `background` is False.
        """
        table = self.get_class_weights(class_weight)
        mask = [(background or c > 0) and c != self.ignore_index for c in range(self.num_classes)]
        return table if all(mask) else table * self.get_class_weights(mask)

    def gather_by_label(self, table: Tensor) -> Tensor:
        """Return each pixel's entry of a per-class table, or its expectation under soft targets."""
        if self.targets is None:
            return ops.gather_by_group(table, self.classes)
        weights = (table[1:], table[:1]) if self.is_binary else (table, 0.0)
        return self.map_elements(
            _interpolate_by_target, *weights, over='channels', weight=self.valid, constant=True
        )

    def reshape_as_labels(self, values: Tensor) -> Tensor:
        return values.flatten()[: math.prod(self.shape)].view(self.shape)

    def compute_accuracy(self, threshold: float | None = None) -> Tensor:
        """Compute the percentage of correct valid pixels. `threshold` applies to a sigmoid."""
        if self.is_sigmoid and not self.uses_softmax_pass:
            threshold = 0.5 if threshold is None else threshold
            correct = self.map_elements(
                _is_correct, threshold, over='all', weight=self.valid, constant=True
            )
            return self.to_percentage(correct / self.num_channels)
        correct = self.softmax.correct
        if self.is_binary and threshold is not None:
            p_true = self.softmax.nll.detach().neg().exp_()
            is_correct = torch.where(self.classes == 1, p_true > threshold, p_true >= 1 - threshold)
            correct = (is_correct & self.valid).sum(dtype=p_true.dtype)
        return self.to_percentage(correct)

    def to_percentage(self, correct: Tensor) -> Tensor:
        """Divide by `valid_count`. As in mmseg, a batch without valid pixels scores 100."""
        zero = get_class_table((0.0,), correct.device, self.dtype)
        return zero.addcdiv(correct, self.valid_count, value=100).nan_to_num_(100)
