"""Collectives over the batches of all torch.distributed ranks. Every rank must make each call."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ..ops.gradients import Context
from ..ops.primitive import Floats, Primitive, Tensors


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


@cache
def _get_gloo_group(world: 'dist.ProcessGroup') -> Any:
    """Batch sizes determine shapes on the host. Reading them from NCCL would synchronize."""
    return world if dist.get_backend(world) == 'gloo' else dist.new_group(backend='gloo')


def get_local_span(count: int) -> tuple[slice, int]:
    """Return the slice of this rank's `count` rows in all ranks' concatenation, and its length."""
    rank = dist.get_rank()
    counts = torch.zeros(get_world_size(), dtype=torch.int64, device='cpu')
    counts[rank] = count
    dist.all_reduce(counts, group=_get_gloo_group(dist.group.WORLD))
    start = int(counts[:rank].sum())
    return slice(start, start + count), int(counts.sum())


@dataclass
class _AllReduce(Primitive, name='all_reduce'):
    has_side_effect = True  # all ranks must issue their collectives in the same order

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        total = tensors[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return [total]


def sum_across_ranks(values: Tensor) -> Tensor:
    return _AllReduce()(values.detach())[0]


def sum_across_ranks_with_gradient(values: Tensor) -> Tensor:
    """Sum for a loss that is identical on all ranks. After DDP's mean, its gradient is exact."""
    return sum_across_ranks(values) + get_world_size() * (values - values.detach())


class _DifferentiableSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, values: Tensor) -> Tensor:
        return sum_across_ranks(values)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, upstream: Tensor) -> Tensor:
        return sum_across_ranks(upstream)


def gather_batch(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, slice]:
    """Return all ranks' embeddings and labels, and this rank's rows. Batch sizes may differ.

    An embedding's gradient is the sum over all ranks' losses, which DDP turns into their mean.
    """
    local_rows, total = get_local_span(len(labels))
    padding = local_rows.start, total - local_rows.stop
    embeddings = _DifferentiableSum.apply(pad(embeddings, (0, 0, *padding)))
    return embeddings, sum_across_ranks(pad(labels, padding)), local_rows
