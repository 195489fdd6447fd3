"""Formulas of `(N, C, P)` tensors on the CPU, with sums along either of the last two axes."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..layout import get_channel_shape, get_channel_strides
from ..module_loader import format_function, import_template
from ..program import Program
from .formula import format_pointer
from .threads import run_in_parallel

_TILE_SIZE = 4096  # pixels whose channels are processed together, so that their maps stay cached

Access = tuple[torch.dtype, bool] | None  # the dtype and whether it is per pixel; None for a scalar


def _declare_array(k: int, dtype: torch.dtype) -> list[str]:
    """`arrays` holds an address, an image stride and a channel stride for each input and output."""
    return [
        f'p{k} = {format_pointer(f"arrays[{3 * k}]", dtype)}',
        f'offset{k} = image * arrays[{3 * k + 1}] + channel * arrays[{3 * k + 2}]',
    ]


@cache
def _generate_kernel(
    program: Program, accesses: tuple[Access, ...], sum_count: int, sum_channels: bool
) -> Callable:
    statements, outputs = program.generate_source('simd')
    prologue, loads, stores = [], [], []
    for k, access in enumerate(accesses):
        if access is None:
            prologue.append(f'x{k} = simd.broadcast(scalars[{k}])')
            continue
        prologue += _declare_array(k, access[0])
        if access[1]:
            loads.append(f'x{k} = simd.load_first(p{k}, offset{k} + index, count)')
        else:
            prologue.append(f'x{k} = simd.load_strided(p{k}, offset{k}, 1, 0)')
    for k, output in enumerate(outputs[:sum_count]):
        prologue.append(f's{k} = simd.broadcast(0.0)')
        stores.append(f's{k} += simd.where(simd.mask_first(count), {output}, 0.0)')
    for k, output in enumerate(outputs[sum_count:], len(accesses)):
        prologue += _declare_array(k, torch.float32)
        target, value = f'p{k}, offset{k} + index', f'simd.broadcast({output})'
        if sum_channels:
            value += f' + (simd.load_first({target}, count) if channel else simd.broadcast(0.0))'
        stores.append(f'simd.store_first({target}, {value}, count)')
    block = [f'    {line}' for line in (*loads, *statements, *stores)]
    body = [
        *prologue,
        'index = stop - (stop - start) % simd.WIDTH',
        'count = stop - index',
        'if count:',
        *block,
        'count = simd.WIDTH',  # a constant, so that the compiler removes the masks of full blocks
        'for index in range(start, stop - simd.WIDTH + 1, simd.WIDTH):',
        *block,
        *(f'sums[{k}] = simd.reduce_sum(s{k})' for k in range(sum_count)),
    ]
    signature = 'evaluate_tile(image, channel, start, stop, arrays, scalars, sums)'
    source = format_function('simd.inline', signature, body)
    return import_template('cpu', 'channel_loop', source).run_formula


def evaluate_channels(
    program: Program, inputs: Sequence[Tensor | float], sum_count: int, sum_channels: bool
) -> tuple[Tensor | None, Tensor | None]:
    num_images, num_channels, length = get_channel_shape(inputs)
    shape = num_images, 1 if sum_channels else num_channels, length
    planes = torch.from_numpy(np.empty((len(program.outputs) - sum_count, *shape), np.float32))
    arrays: list[int] = []
    for x in (*inputs, *planes):
        arrays += (x.data_ptr(), *get_channel_strides(x)) if isinstance(x, Tensor) else (0, 0, 0)
    accesses = tuple((x.dtype, x.shape[2] > 1) if isinstance(x, Tensor) else None for x in inputs)
    scalars = tuple(0.0 if isinstance(x, Tensor) else x for x in inputs)
    tile_count = -(-length // _TILE_SIZE)
    sums = np.empty((num_images, tile_count, num_channels, sum_count))
    kernel = _generate_kernel(program, accesses, sum_count, sum_channels)
    arguments = length, _TILE_SIZE, tuple(arrays), scalars, sums
    run_in_parallel(kernel, num_images * tile_count, num_images * num_channels * length, *arguments)
    totals = torch.from_numpy(sums.sum(1).astype(np.float32)) if sum_count else None
    return totals, planes if len(planes) else None
