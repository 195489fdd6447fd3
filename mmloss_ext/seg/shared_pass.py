"""Runs a head's losses and its sampler on one pass over its low-resolution logits."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property

import torch.nn.functional as F
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from ..core.pixel_batch import PixelBatch
from ..core.reduction import Reduction
from ..framework_bases import SegSampler
from ..integration.patching import log_line
from ..integration.stock import inherits_method
from ..nn.pixel.base import PixelLoss
from ..ops import get_backend
from .head_specs import has_plugin_components
from .replacements.components import LOSS_SPECS, SAMPLER_SPEC, UNWEIGHTED_LOSSES, CallContext

_CALL_HOOKS = 'forward_hooks', 'forward_pre_hooks', 'backward_hooks', 'backward_pre_hooks'
_NOT_REPLACED = ''  # the skip reason in a head that was not asked to replace stock components


def _has_call_hooks(loss: nn.Module) -> bool:
    """Whether calling `loss` runs more than its class's `forward`."""
    return (
        not inherits_method(loss, nn.Module, '__call__')
        or 'forward' in vars(loss)
        or any(getattr(loss, f'_{kind}') for kind in _CALL_HOOKS)
        or any(getattr(nn.modules.module, f'_global_{kind}') for kind in _CALL_HOOKS)
    )


def create_call_context(
    head: BaseDecodeHead, num_channels: int, like: Tensor
) -> CallContext | None:
    """Return None if the head's stock losses are to run their own code."""
    if not getattr(head, 'replaces_stock_losses', False):
        return None
    has_sampler = head.sampler is not None
    return CallContext(num_channels, head.ignore_index, get_backend(like).IS_FUSED, has_sampler)


def resolve_loss(loss: nn.Module, context: CallContext | None) -> PixelLoss | str:
    """Return the loss that computes `loss` from the shared pass, or the skip reason."""
    if _has_call_hooks(loss):
        return 'it has a hook'
    if isinstance(loss, PixelLoss):
        return loss if inherits_method(loss, PixelLoss, 'forward') else 'it overrides forward'
    if context is None:
        return _NOT_REPLACED
    if type(loss) not in LOSS_SPECS:
        return 'its class has no replacement'
    return LOSS_SPECS[type(loss)].create_replacement(loss, context)


def resolve_sampler(
    head: BaseDecodeHead, fused_losses: Sequence[PixelLoss | str]
) -> Callable[[PixelBatch], Tensor] | str:
    """Return the function that computes the sampler's weights, or the skip reason."""
    if inherits_method(head.sampler, SegSampler, 'sample'):
        return head.sampler.forward_batch
    if not getattr(head, 'replaces_stock_losses', False):
        return _NOT_REPLACED
    if type(head.sampler) is not SAMPLER_SPEC.code.cls:
        return 'its class has no replacement'
    return SAMPLER_SPEC.create_replacement(head.sampler, fused_losses)


class SharedPass:
    """One logit map of a head and one label map, shared by the losses that read them."""

    def __init__(
        self, head: BaseDecodeHead, logits: Tensor, labels: Tensor, losses: Sequence[nn.Module]
    ) -> None:
        if line := vars(head).pop('pending_log_line', None):
            log_line(line)
        self.head, self.logits, self.losses = head, logits, losses
        self.pixels = PixelBatch(logits, labels, head.ignore_index, head.align_corners)
        has_class_indices = self.pixels.targets is None
        context = create_call_context(head, logits.shape[1], logits) if has_class_indices else None
        self.fused_losses = [resolve_loss(loss, context) for loss in losses]
        self.sample = None if head.sampler is None else resolve_sampler(head, self.fused_losses)
        # int64 labels would be the fused path's largest tensor. Only skipped components need them.
        if str in map(type, [self.sample, *self.fused_losses]):
            self.labels = labels

    @cached_property
    def upsampled_logits(self) -> Tensor:
        size, align_corners = self.pixels.shape[1:], self.head.align_corners
        return F.interpolate(self.logits, size, mode='bilinear', align_corners=align_corners)

    def _compute_weight(self) -> Tensor | None:
        if isinstance(self.sample, str):
            return self.head.sampler.sample(self.upsampled_logits, self.labels)
        return None if self.sample is None else self.sample(self.pixels)

    def compute_losses(self, use_sampler: bool = True) -> list[Tensor]:
        weight = self._compute_weight() if use_sampler else None
        unweighted = self.pixels
        self.pixels = unweighted.with_weight(weight)
        batches = [
            unweighted if isinstance(fused, UNWEIGHTED_LOSSES) else self.pixels
            for fused in self.fused_losses
        ]
        for fused, pixels in zip(self.fused_losses, batches, strict=True):
            if not isinstance(fused, str) and fused.uses_class_sums(pixels):
                pixels.compute_class_sums()  # first, as that pass also serves the other losses
        values = []
        for loss, fused, pixels in zip(self.losses, self.fused_losses, batches, strict=True):
            if isinstance(fused, str):
                values.append(self._call_unfused(loss, weight))
            else:
                reduction = Reduction(fused.reduction, None, fused.loss_weight)
                values.append(fused.forward_batch(pixels, reduction, vars(loss).get('observer')))
        return values

    def _call_unfused(self, loss: nn.Module, weight: Tensor | None) -> Tensor:
        inputs = self.upsampled_logits, self.labels.squeeze(1)
        parameters = inspect.signature(loss.forward).parameters.values()
        if any(x.kind == x.VAR_KEYWORD or x.name == 'ignore_index' for x in parameters):
            weight = None if weight is None else weight.float()
            return loss(*inputs, weight=weight, ignore_index=self.head.ignore_index)
        if weight is not None:  # mmseg's OhemCrossEntropy and BoundaryLoss take neither keyword
            raise ValueError(
                f'{type(loss).__name__}.forward takes no weight, but the head has a '
                f'{type(self.head.sampler).__name__}. Use OhemCELoss or PixelCrossEntropyLoss as '
                'loss_decode, or set sampler=None.'
            )
        return loss(*inputs)

    def compute_accuracy(self) -> Tensor:
        pixels = self.pixels
        if pixels.is_binary and not has_plugin_components(self.head):
            # mmseg takes the argmax of the one channel, which is always 0.
            return pixels.to_percentage((pixels.classes == 0).sum().float())
        is_sigmoid = all(getattr(loss, 'use_sigmoid', False) for loss in self.losses)
        if pixels.targets is not None and is_sigmoid:
            pixels = pixels.with_activation(True)
        return pixels.compute_accuracy(self.head.threshold)
