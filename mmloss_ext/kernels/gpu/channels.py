"""Formulas of `(N, C, P)` tensors in Triton. A program loops over the channels of one tile."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from triton import JITFunction

from ..layout import get_channel_shape, get_channel_strides, get_per_pixel_flags
from ..program import Program
from .formula import create_formula_kernel, format_both_paths
from .runtime import count_blocks, launch_kernel, require_int32
from .vectors import VECTOR_SIZE, are_aligned

BLOCK = 512


def _format_path(
    program: Program,
    per_pixel_flags: tuple[bool | None, ...],
    sum_count: int,
    sum_channels: bool,
    is_vector: bool,
) -> list[str]:
    def format_pointers(row: str) -> str:
        return f'get_pointers({row}, index, {is_vector})'

    statements, outputs = program.generate_source('tl')
    prologue, loads, stores, epilogue = [], [], [], []
    for k, is_per_pixel in enumerate(per_pixel_flags):
        if is_per_pixel is None:
            loads.append(f'x{k} = zeros + scalar{k}')
            continue
        address = f'tensor{k} + (image * image_stride{k} + channel * channel_stride{k})'
        if is_per_pixel:
            address = f'{format_pointers(address)}, mask=mask, other=0'
        loads.append(f'x{k} = zeros + tl.load({address}).to(tl.float32)')
    for k, output in enumerate(outputs[:sum_count]):
        address = f'sums + (tl.program_id(0).to(tl.int64) * num_channels + channel) * {sum_count}'
        stores.append(f'tl.store({address} + {k}, tl.sum(tl.where(mask, {output}, zeros), 0))')
    for k, output in enumerate(outputs[sum_count:]):
        image = f'(image + num_images * {k})'
        if sum_channels:
            prologue.append(f'total{k} = zeros')
            stores.append(f'total{k} += {output}')
            address = format_pointers(f'planes + {image} * length')
            epilogue.append(f'tl.store({address}, total{k}, mask=mask)')
        else:
            address = format_pointers(f'planes + ({image} * num_channels + channel) * length')
            stores.append(f'tl.store({address}, zeros + {output}, mask=mask)')
    return [
        f'index = start + tl.arange(0, {BLOCK})',
        f'mask = get_bounds_mask(index, length, {is_vector})',
        f'zeros = tl.zeros([{BLOCK}], tl.float32)',
        *prologue,
        'for channel in range(num_channels):',
        *(f'    {line}' for line in (*loads, *statements, *stores)),
        *epilogue,
    ]


@cache
def _generate_kernel(
    program: Program, per_pixel_flags: tuple[bool | None, ...], sum_count: int, sum_channels: bool
) -> JITFunction:
    parameters = ['planes', 'sums', 'num_channels', 'length', 'vector_size']
    parameters += ['tile_count', 'num_images']
    for k, is_per_pixel in enumerate(per_pixel_flags):
        names = ['scalar'] if is_per_pixel is None else ['tensor', 'image_stride', 'channel_stride']
        parameters += [f'{name}{k}' for name in names]
    format_path = partial(_format_path, program, per_pixel_flags, sum_count, sum_channels)
    body = [
        'image = (tl.program_id(0) // tile_count).to(tl.int64)',
        f'start = tl.program_id(0) % tile_count * {BLOCK}',
        *format_both_paths(f'start + {BLOCK}', format_path),
    ]
    return create_formula_kernel(parameters, body)


def evaluate_channels(
    program: Program, inputs: Sequence[Tensor | float], sum_count: int, sum_channels: bool
) -> tuple[Tensor | None, Tensor | None]:
    num_images, num_channels, length = get_channel_shape(inputs)
    require_int32(num_channels * length, 'logits per image')
    stored_count, tile_count = len(program.outputs) - sum_count, count_blocks(length, BLOCK)
    allocate = next(x for x in inputs if isinstance(x, Tensor)).new_empty
    shape = stored_count, num_images, 1 if sum_channels else num_channels, length
    planes = allocate(shape, dtype=torch.float32)
    sums = allocate(num_images, tile_count, num_channels, sum_count, dtype=torch.float32)
    maps = [x for x in inputs if isinstance(x, Tensor) and x.shape[2] > 1]
    vector_size = length if length % VECTOR_SIZE == 0 and are_aligned(maps) else 0
    arguments: list[Tensor | float] = [num_channels, length, vector_size, tile_count, num_images]
    for x in inputs:
        arguments += (x, *get_channel_strides(x)) if isinstance(x, Tensor) else (x,)
    outputs = planes if stored_count else sums, sums if sum_count else planes  # no null pointer
    kernel = _generate_kernel(program, get_per_pixel_flags(inputs), sum_count, sum_channels)
    launch_kernel(kernel, num_images * tile_count, *outputs, *arguments)
    return sums.sum(1) if sum_count else None, planes if stored_count else None
