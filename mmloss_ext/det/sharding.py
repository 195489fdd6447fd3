"""Shards the class centres of AMSoftmaxLoss across the ranks while a Runner trains.

The centres are unsharded until training starts, and are gathered on rank 0 for each checkpoint. So
mmengine initialises, loads, resumes and saves them like any parameter, with any number of ranks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..core.distributed import get_world_size, sum_across_ranks
from ..core.reduction import divide_sum
from ..integration.stock import is_stock_instance, unwrap_model
from .losses import AMSoftmaxLoss

if TYPE_CHECKING:
    from mmengine.runner import Runner

_INCOMPATIBLE_CLASSES = (
    'mmengine.model.MMSeparateDistributedDataParallel',
    'torch.distributed.optim.ZeroRedundancyOptimizer',
    'mmengine.hooks.EMAHook',
)


def _get_shard_slice(rank: int, num_classes: int) -> slice:
    world_size = get_world_size()
    return slice(num_classes * rank // world_size, num_classes * (rank + 1) // world_size)


def _map_rows(state: dict, rows: int, transform: Callable[[Tensor], Tensor]) -> dict:
    """An optimizer's state, with `transform` applied to each tensor with one row per centre."""
    return {
        name: transform(value) if getattr(value, 'ndim', 0) == 2 and len(value) == rows else value
        for name, value in state.items()
    }


def _shard_centres(loss: AMSoftmaxLoss, optimizer: Optimizer) -> None:
    local = loss.shard_slice = _get_shard_slice(dist.get_rank(), loss.num_classes)
    full = loss.centres
    # A new parameter, because autograd caches the shape of the old one.
    loss.centres = shard = nn.Parameter(full.detach()[local].clone(), full.requires_grad)
    for group in optimizer.param_groups:
        group['params'][:] = [shard if x is full else x for x in group['params']]
    if full in optimizer.state:
        state = optimizer.state.pop(full)
        optimizer.state[shard] = _map_rows(state, len(full), lambda rows: rows[local].clone())


def _gather_rows(shard: Tensor, num_classes: int) -> Tensor:
    """Returns all rows in CPU memory on rank 0, and an empty tensor on the other ranks."""
    is_main = dist.get_rank() == 0
    full = shard.new_empty(num_classes if is_main else 0, shard.shape[1], device='cpu')
    for rank in range(get_world_size()):
        rows = _get_shard_slice(rank, num_classes)
        part = shard.new_empty(rows.stop - rows.start, shard.shape[1])
        if rank == dist.get_rank():
            part.copy_(shard)
        dist.broadcast(part, rank)
        if is_main:
            full[rows] = part
    return full


@contextmanager
def _gather_centres(loss: AMSoftmaxLoss, optimizer: Optimizer) -> Iterator[None]:
    shard, states = loss.centres, optimizer.state
    gather = partial(_gather_rows, num_classes=loss.num_classes)
    local_state = states.get(shard)
    loss.centres = nn.Parameter(gather(shard.detach()))
    if local_state:
        states[shard] = _map_rows(local_state, len(shard), gather)
    try:
        yield
    finally:
        loss.centres = shard
        if local_state:
            states[shard] = local_state


def _clip_by_global_norm(
    clip: Callable, loss: AMSoftmaxLoss, parameters: list[Tensor], **options: float
) -> Tensor:
    """Includes all shards in the norm, so that all ranks scale the shared gradients equally."""
    gradient = loss.centres.grad
    if gradient is None:
        return clip(parameters, **options)
    rank = dist.get_rank()
    norms = gradient.new_zeros(get_world_size())
    norms[rank] = torch.linalg.vector_norm(gradient, float(options.get('norm_type', 2)))
    proxy = torch.zeros_like(norms, requires_grad=True)
    proxy.grad = clipped = sum_across_ranks(norms)
    total = clip([proxy if x is loss.centres else x for x in parameters], **options)
    gradient.mul_(divide_sum(clipped[rank], norms[rank]))
    return total


def _validate_runner(runner: 'Runner', losses: list[AMSoftmaxLoss]) -> None:
    optimizer = getattr(runner.optim_wrapper, 'optimizer', None)
    for component in runner.model, optimizer, *runner.hooks:
        if is_stock_instance(component, *_INCOMPATIBLE_CLASSES):
            name = type(component).__name__
            raise ValueError(f'ShardCentresHook does not work with {name}. Remove one of the two.')
    if not isinstance(runner.model, DistributedDataParallel):
        raise ValueError(
            'ShardCentresHook requires runner.model to be an MMDistributedDataParallel, got '
            f'{type(runner.model).__name__}. Change model_wrapper_cfg, or remove the hook.'
        )
    if (min_count := min(loss.num_classes for loss in losses)) < get_world_size():
        raise ValueError(
            f'ShardCentresHook requires num_classes >= {get_world_size()} (the world size), '
            f'got {min_count}. Remove the hook.'
        )


class ShardCentresHook(Hook):
    """Shards the class centres of AMSoftmaxLoss across the ranks, and saves them unsharded."""

    def __init__(self) -> None:
        self.losses: list[AMSoftmaxLoss] = []

    def before_run(self, runner: 'Runner') -> None:
        model = unwrap_model(runner.model)
        modules = model.named_modules()
        losses = {f'{name}.centres': x for name, x in modules if isinstance(x, AMSoftmaxLoss)}
        if not losses:
            raise ValueError(
                'ShardCentresHook found no AMSoftmaxLoss in the model. Remove the hook.'
            )
        if self.losses or get_world_size() == 1:
            return
        _validate_runner(runner, list(losses.values()))
        self.losses = list(losses.values())
        # DDP reads this list in its constructor, which ran before any hook, so it is rebuilt.
        ignored = [*runner.model.parameters_to_ignore, *losses]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        runner.model = model  # frees the old wrapper's buckets first
        runner.model = runner.wrap_model(runner.cfg.get('model_wrapper_cfg'), model)

    def before_train(self, runner: 'Runner') -> None:
        if not self.losses:
            return
        wrapper, save = runner.optim_wrapper, runner.save_checkpoint
        for loss in self.losses:
            _shard_centres(loss, wrapper.optimizer)
            if getattr(wrapper, 'grad_name', None) == 'grad_norm':
                wrapper.clip_func = partial(_clip_by_global_norm, wrapper.clip_func, loss)

        # Every rank calls this, whereas the `before_save_checkpoint` of a hook runs on rank 0 only.
        def save_unsharded(*args: object, **kwargs: object) -> None:
            with ExitStack() as stack:
                for loss in self.losses:
                    stack.enter_context(_gather_centres(loss, wrapper.optimizer))
                save(*args, **kwargs)

        runner.save_checkpoint = save_unsharded
