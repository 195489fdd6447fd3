"""Keeps the running statistics of a head's loss equal on all ranks.

Such a loss must not communicate in its call: a head skips its box loss on a rank without
foreground, and the other ranks would deadlock. Every rank runs the head's forward and backward
pass, so the statistics are averaged at the end of that backward pass, after DDP's collectives.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ..core.distributed import get_world_size, sum_across_ranks
from ..nn.running_statistics import StatefulModule

_pending_losses: dict[nn.Module, None] = {}  # an ordered set: all ranks must use the same order


def _average_buffers(loss: nn.Module) -> None:
    """A buffer element of 0 is uninitialized, and is excluded from the mean across ranks."""
    for buffer in loss.buffers():
        sums = sum_across_ranks(torch.stack([buffer.float(), (buffer != 0).float()]))
        buffer.copy_(sums[0] / sums[1].clamp(min=1))


@torch.compiler.disable
def _average_pending_losses() -> None:
    for loss in _pending_losses:
        _average_buffers(loss)
    _pending_losses.clear()


@torch.compiler.disable
def _queue_backward_callback(gradient: Tensor) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(_average_pending_losses)


def _is_sync_required(loss: StatefulModule) -> bool:
    return get_world_size() > 1 and loss.is_training() and next(loss.buffers(), None) is not None


@torch.compiler.disable
def _disable_loss_sync(loss: StatefulModule, head: nn.Module, inputs: tuple) -> None:
    if _is_sync_required(loss):
        for module in loss.modules():
            vars(module)['sync_across_ranks'] = False


@torch.compiler.disable
def _schedule_sync(loss: StatefulModule, head: nn.Module, inputs: tuple, outputs: object) -> None:
    if not _is_sync_required(loss):
        return
    # A rank's backward pass may never reach a head that has no trainable parameters.
    if not any(parameter.requires_grad for parameter in head.parameters()):
        return _average_buffers(loss)
    _pending_losses[loss] = None
    for output in tree_flatten(outputs)[0]:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(_queue_backward_callback)


def register_buffer_sync(loss: StatefulModule, head: nn.Module) -> None:
    head.register_forward_pre_hook(partial(_disable_loss_sync, loss))
    head.register_forward_hook(partial(_schedule_sync, loss))
