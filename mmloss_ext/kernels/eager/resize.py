"""Bilinear upsampling in torch, and its transpose."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bilinear import get_axis_tables
from ..constants import cache_constants, get_constant, upload_tensor


def upsample_logits(logits: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.shape[2:] == size:
        return logits
    return F.interpolate(logits, size, mode='bilinear', align_corners=align_corners)


@cache_constants
def _get_filter_taps(
    source: int, output: int, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each source index, the outputs that it may contribute to, and its weight in each."""
    cpu = torch.device('cpu')
    lower, fraction, starts, band_size = get_axis_tables(source, output, align_corners, dtype, cpu)
    sources = torch.arange(source, device=cpu)[:, None]
    outputs = starts[(sources - 1).clamp(min=0)] + torch.arange(2 * band_size, device=cpu)
    taps = outputs.clamp(max=output - 1)
    distance, fraction = sources - lower[taps], fraction[taps]
    weights = ((distance == 0) * (1 - fraction) + (distance == 1) * fraction) * (outputs < output)
    return upload_tensor(taps, device), upload_tensor(weights, device)


def backpropagate_upsample(terms: Tensor, shape: Sequence[int], align_corners: bool) -> Tensor:
    """The gradient of `upsample_logits` with respect to logits of `shape`."""
    if terms.shape == shape:
        return terms
    if not torch.are_deterministic_algorithms_enabled():
        backward = torch.ops.aten.upsample_bilinear2d_backward
        return backward(terms, terms.shape[2:], shape, align_corners)
    # On CUDA, torch's kernel uses atomics, and a matmul would need CUBLAS_WORKSPACE_CONFIG.
    options = align_corners, terms.dtype, terms.device
    for source in shape[2:]:
        taps, weights = _get_filter_taps(source, terms.shape[2], *options)
        terms = terms[:, :, taps].mul_(weights[..., None]).sum(3).transpose(2, 3)
    return terms


class Upsampled(torch.autograd.Function):
    """Upsamples to the size of `valid`. Invalid pixels propagate no gradient, not even a NaN.

    The backward pass overwrites its upstream gradient, so the result must be consumed only by
    operations whose gradient is a new tensor.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, valid: Tensor, align_corners: bool) -> Tensor:
        ctx.save_for_backward(valid)
        ctx.resize_arguments = logits.shape, align_corners
        return upsample_logits(logits, valid.shape[1:], align_corners).detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (valid,) = ctx.saved_tensors
        zero = get_constant(0, upstream.dtype, upstream.device)
        out = None if torch.is_grad_enabled() else upstream
        terms = torch.where(valid[:, None], upstream, zero, out=out)
        return backpropagate_upsample(terms, *ctx.resize_arguments), None, None
