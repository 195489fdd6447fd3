"""Fuses decode heads, one instance at a time. It imports mmseg's models only for a head."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..framework_bases import SegSampler
from ..integration import patching
from ..integration.source_verification import verify_code
from ..integration.stock import is_stock_instance
from ..nn.pixel.base import PixelLoss
from .head_specs import get_head_spec, get_losses, has_plugin_components, is_decode_head

if TYPE_CHECKING:
    from mmseg.models.decode_heads.decode_head import BaseDecodeHead


def get_fused_losses(head: BaseDecodeHead) -> list[PixelLoss | str]:
    """Return `resolve_loss` of each of its losses, on the device of its parameters."""
    from .shared_pass import create_call_context, resolve_loss

    parameter = next(head.parameters(), torch.empty(0))
    context = create_call_context(head, head.out_channels, parameter)
    edge_context = create_call_context(head, 1, parameter)
    edge_index = get_head_spec(head).edge_loss_index
    return [
        resolve_loss(loss, edge_context if index == edge_index else context)
        for index, loss in enumerate(get_losses(head))
    ]


def _fuse_head(head: BaseDecodeHead, replace_stock_losses: bool) -> str:
    """Return the outcome, for the log."""
    from .replacements.heads import SPECS
    from .shared_pass import resolve_sampler

    head.__class__ = patching.get_unpatched_class(head)
    if getattr(vars(head).get('loss_by_feat'), 'func', None) is _run_first_step:
        del head.loss_by_feat  # verification would report it as a user's instance attribute
    if replace_stock_losses:
        head.replaces_stock_losses = True
    head_spec = get_head_spec(head)
    has_plugin = has_plugin_components(head)
    if not head_spec.is_fusable:
        return 'is not fused: it has its own loss computation'
    if not (has_plugin or hasattr(head, 'replaces_stock_losses')):
        return 'is not fused: it has no mmloss_ext loss or sampler'
    spec = next(SPECS[cls] for cls in type(head).__mro__ if cls in SPECS)
    override = spec.create_replacement(head)
    if isinstance(override, str):
        return f'is not fused: {override}'
    fused_losses = get_fused_losses(head)
    pairs: list[tuple[object, object]] = list(zip(get_losses(head), fused_losses, strict=True))
    calls_sampler = has_plugin or head_spec.calls_sampler
    if calls_sampler and not isinstance(head.sampler, SegSampler | None):
        pairs.append((head.sampler, resolve_sampler(head, fused_losses)))
    replaced, skipped = [], []
    for component, replacement in pairs:
        if isinstance(replacement, str):
            skipped.append(patching.format_component(type(component).__name__, replacement))
        elif replacement is not component:
            replaced.append(type(component).__name__)
    if not (has_plugin or replaced):
        return f'is not fused: nothing can replace {", ".join(skipped)}'
    patching.patch_instance(head, override)
    outcome = f'is fused, and replaces {", ".join(replaced)}' if replaced else 'is fused'
    return f'{outcome}, with one shared upsample for {", ".join(skipped)}' if skipped else outcome


def fuse_decode_heads(model: nn.Module, replace_stock_losses: bool = False) -> nn.Module:
    """Fuse, in place, the heads that have an mmloss_ext loss or sampler. Return the model.

    With `replace_stock_losses`, stock losses and samplers are fused too, as by
    `mmloss_ext.accelerate`. The log gets one line for each head.
    """
    verify_code.cache_clear()  # the frameworks may have been patched since the last call
    for name, head in model.named_modules():
        if not is_decode_head(head) or get_head_spec(head).inner_head:
            continue
        if is_stock_instance(head, 'mmdet.models.MaskFormerHead'):  # mmdet's replacements apply
            continue
        outcome = _fuse_head(head, replace_stock_losses)
        if not patching.record_outcome(head, 'mmseg', outcome):
            continue
        title = patching.format_head(name, head)
        if hasattr(head, 'is_fused') and not get_head_spec(head).is_known:
            vars(head)['pending_log_line'] = f'{title} {outcome}'
            outcome = 'overrides a loss method. A later line will say if that calls the fused one'
        patching.log_line(f'{title} {outcome}')
    return model


def _run_first_step(head: BaseDecodeHead, always: bool, logits: Tensor, samples: list) -> dict:
    del head.loss_by_feat
    if always or len(samples[0].gt_sem_seg.data) > 1:
        fuse_decode_heads(head)
    return head.loss_by_feat(logits, samples)


def fuse_on_first_step(head: BaseDecodeHead, always: bool = True) -> None:
    """Without `always`, fuse only for labels with several channels, on which a stock head fails."""
    if always or 'loss_by_feat' not in vars(head):
        head.loss_by_feat = partial(_run_first_step, head, always)
