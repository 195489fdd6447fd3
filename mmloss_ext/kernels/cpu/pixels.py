"""The fused pixel passes on the CPU."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ..layout import is_resized
from ..module_loader import format_function, import_template
from ..program import Program
from . import softmax_loop
from .cells import Cells, allocate_aligned, allocate_band_buffers, get_cells
from .counting import to_array
from .simd import WIDTH
from .threads import run_in_parallel

_UNUSED = np.empty((0, 0, 0), np.float32)

PixelArrays = tuple[np.ndarray, np.ndarray, Cells]  # logits, classes and their geometry


def _convert_pixel_inputs(logits: Tensor, classes: Tensor, align_corners: bool) -> PixelArrays:
    cells = get_cells(logits.shape[2:], classes.shape[1:], align_corners)
    return _to_floats(logits), to_array(classes), cells


def _to_floats(tensor: Tensor) -> np.ndarray:
    return to_array(tensor.float())


def _run_bands(
    kernel: Callable, pixels: PixelArrays, arguments: tuple, allocate_scratch: Callable[[], tuple]
) -> list:
    """Run `kernel` on all bands. Each thread allocates its own scratch buffers."""

    def process_bands(start: int, stop: int) -> object:
        return kernel(start, stop, pixels, *arguments, allocate_scratch())

    num_images, num_classes, height, _ = pixels[0].shape
    return run_in_parallel(process_bands, num_images * height, pixels[1].size * (num_classes + 2))


def compute_softmax(
    logits: Tensor, classes: Tensor, align_corners: bool, with_sums: bool, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    num_images, num_classes, height, _ = logits.shape
    nll, log_sum = np.empty(classes.shape, np.float32), np.empty(classes.shape, np.float32)
    band_sums = np.zeros((num_images * height, 4, num_classes if with_sums else 0, 3))
    pixels = _convert_pixel_inputs(logits, classes, align_corners)
    arguments = _UNUSED if weight is None else _to_floats(weight), (nll, log_sum, band_sums)

    def allocate_scratch() -> tuple:
        buffers = allocate_band_buffers(pixels[2], 4)
        buffers[1] = 1  # the default weight
        return buffers, allocate_aligned(8, num_classes * WIDTH)

    counts = _run_bands(softmax_loop.compute_softmax, pixels, arguments, allocate_scratch)
    correct_count = torch.tensor(sum(counts), dtype=torch.float32)
    sums = None
    if with_sums:
        sums = torch.from_numpy(band_sums.reshape(num_images, -1, num_classes, 3).sum(1)).float()
    return torch.from_numpy(nll), torch.from_numpy(log_sum), sums, correct_count


@cache
def _generate_kernels(program: Program, map_count: int, row_count: int) -> ModuleType:
    statements, (output,) = program.generate_source('simd')
    plane_size = 'staged.shape[1] * staged.shape[2]'
    body = ['x1 = simd.where(label == np.int32(c), 1.0, 0.0)']
    body += [f'x{2 + k} = simd.load(staged, {k} * {plane_size} + offset)' for k in range(map_count)]
    body += [f'x{2 + map_count + k} = simd.broadcast(table[n, {k}, c])' for k in range(row_count)]
    body += [*statements, f'return simd.broadcast({output})']
    signature = 'compute_term(x0, label, n, c, staged, offset, table)'
    return import_template('cpu', 'class_loops', format_function('simd.inline', signature, body))


def sum_over_classes(
    program: Program,
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    maps: Sequence[Tensor],
    table: Tensor,
) -> Tensor:
    result = np.empty(classes.shape, np.float32)
    pixels = _convert_pixel_inputs(logits, classes, align_corners)
    operands = (*map(_to_floats, maps), _UNUSED), _to_floats(table)

    def allocate_scratch() -> tuple:
        buffers = allocate_band_buffers(pixels[2], len(maps) + 1)
        return buffers, allocate_aligned(6, logits.shape[1] * WIDTH)

    kernel = _generate_kernels(program, len(maps), table.shape[1]).sum_over_classes
    _run_bands(kernel, pixels, (operands, result), allocate_scratch)
    return torch.from_numpy(result)


def sum_onto_source(
    program: Program,
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    maps: Sequence[Tensor],
    table: Tensor,
    gate_count: int,
) -> Tensor:
    result = np.empty(logits.shape, np.float32)
    if is_resized(logits, classes):  # otherwise each element is assigned, not accumulated
        result.fill(0)
    pixels = _convert_pixel_inputs(logits, classes, align_corners)
    operands = (*map(_to_floats, maps), _UNUSED), _to_floats(table)

    def allocate_scratch() -> tuple:
        cells, num_classes = pixels[2], logits.shape[1]
        buffers = allocate_band_buffers(cells, len(maps))
        corners = allocate_aligned(6, num_classes * WIDTH)
        corner_sums = allocate_aligned(2, num_classes, 2, len(cells.block_starts) * WIDTH)
        return buffers, corners, corner_sums, np.empty(cells.max_band_size, np.int64)

    kernel = _generate_kernels(program, len(maps), table.shape[1]).sum_onto_source
    for parity in 0, 1:
        _run_bands(kernel, pixels, ((*operands, gate_count, parity), result), allocate_scratch)
    return torch.from_numpy(result)
