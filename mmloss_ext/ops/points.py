"""Point sampling for mask losses. Only the CPU has kernels of its own; a GPU runs torch's.

Points are `(N, P, 2)` pairs of x and y in [-1, 1], as in `grid_sample` without `align_corners`.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from .backend import get_backend
from .gradients import Context
from .primitive import get_result_dtype

_CHANNEL_GROUP_SIZE = 4  # `grid_sample` loops over the channels of a point, in one thread


def _get_cpu_kernels(tensor: Tensor) -> ModuleType | None:
    is_numba = get_backend(tensor).NAME == 'numba' and tensor.numel() > 0
    return import_module('mmloss_ext.kernels.cpu.points') if is_numba else None


def order_points(points: Tensor) -> Tensor:
    """Permute the points of each row, if that makes `sample_points` faster."""
    kernels = _get_cpu_kernels(points)
    return kernels.order_points(points) if kernels else points


def sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """Sample `(N, C, h, w)` maps bilinearly, with zero padding. Return a detached `(N, C, P)`."""
    maps = maps.detach().to(get_result_dtype(maps))
    points = points.to(maps.dtype)
    row_count, channel_count, height, width = maps.shape
    if min(height, width) > 1 and (kernels := _get_cpu_kernels(maps)):
        return kernels.sample_points(maps, points)
    group_size = math.gcd(channel_count, _CHANNEL_GROUP_SIZE)
    groups = maps.reshape(-1, group_size, height, width)
    grid = points[:, None, None].expand(-1, channel_count // group_size, -1, -1, -1).flatten(0, 1)
    return grid_sample(groups, grid, align_corners=False).view(row_count, channel_count, -1)


def find_largest(values: Tensor, count: int) -> Tensor:
    """Return the indices that `values.topk(count)` selects in each row, in any order."""
    values = values.detach()
    if count and (kernels := _get_cpu_kernels(values)):
        return kernels.find_largest(values, count)
    return values.topk(count, sorted=False).indices


def create_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU, NumPy gets zeroed huge pages from the system, which is faster than a fill."""
    if device.type == 'cpu' and dtype == torch.float32:
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, dtype=dtype, device=device)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, values: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        vars(ctx)['shape'] = values.shape
        return values.index_select(0, rows)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        gradient = create_zeros(vars(ctx)['shape'], upstream.dtype, upstream.device)
        return gradient.index_copy_(0, ctx.saved_tensors[0], upstream), None


def select_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]`. The rows must be distinct, so the backward pass needs no sum."""
    return _SelectRows.apply(values, rows)
