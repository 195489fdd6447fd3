"""The fused pixel passes in Triton."""

import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ..bilinear import get_axis_tables
from ..constants import cache_constants
from ..layout import PixelInputs, has_large_cells, is_resized
from ..module_loader import format_function, import_template
from ..program import Program
from . import pixel_kernels
from .runtime import cast_to_supported_dtype, count_blocks, launch_kernel, require_int32
from .vectors import VECTOR_SIZE, are_aligned

PIXEL_CONFIG = {'BLOCK': 256, 'num_warps': 2}
CELL_CONFIG = {'CLASSES': 4, 'BLOCK': 64, 'num_warps': 2}
MIN_CELL_LANES = 1 << 17  # with fewer, `sum_cells` leaves a large GPU partly idle
MIN_LANE_PIXELS = 4  # with fewer, the four corner sums of a lane take more memory than its terms
_MAX_SERIAL_SPLITS = 16  # a lane of `add_corners` sums the splits one by one
_MAX_MAP_COUNT = 5  # old versions of Triton accept no tuple of pointers


@cache_constants
def _get_resize_tables(
    sizes: tuple[int, int, int, int], align_corners: bool, by_cell: bool, device: torch.device
) -> tuple[Tensor, ...]:
    """`sizes` holds the height and the width of the logits, and then those of the labels."""
    if sizes[:2] == sizes[2:]:
        sizes = 1, 1, 1, 1  # no kernel reads these placeholders
    tables: list[Tensor] = []
    for source, output in zip(sizes[:2], sizes[2:], strict=True):
        axis = get_axis_tables(source, output, align_corners, torch.float32, device)
        tables += [axis.starts if by_cell else axis.lower, axis.fraction]
    return tuple(tables)


def _get_geometry_arguments(pixels: PixelInputs, by_cell: bool = False) -> list:
    logits, classes, align_corners = pixels
    (_, num_classes, height, width), (_, full_height, full_width) = logits.shape, classes.shape
    sizes, strides = (height, width, full_height, full_width), logits.stride()
    extent = height * strides[2] + width * strides[3]
    require_int32(max(full_height * full_width, extent), 'elements per plane')
    tables = _get_resize_tables(sizes, align_corners, by_cell, logits.device)
    return [logits, classes.contiguous(), *tables, *strides, num_classes, *sizes]


def _get_formula_arguments(maps: Sequence[Tensor], table: Tensor, placeholder: Tensor) -> list:
    """`placeholder` is passed for the pointers that the formula does not read."""
    stride = table.shape[1] * table.shape[2]
    pointers = [cast_to_supported_dtype(values).contiguous() for values in maps]
    pointers += [placeholder] * (_MAX_MAP_COUNT - len(maps))
    return [*pointers, table.float().contiguous() if stride else placeholder, stride]


def _get_vector_size(logits: Tensor, classes: Tensor, maps: Sequence[Tensor]) -> int:
    """The pixel count of a plane if all its vectors are aligned, and otherwise 0."""
    _, height, width = classes.shape
    tensors = [classes, *maps]
    if not is_resized(logits, classes):
        image_stride, class_stride, *plane_strides = logits.stride()
        if plane_strides != [width, 1] or image_stride % VECTOR_SIZE or class_stride % VECTOR_SIZE:
            return 0
        tensors.append(logits)
    return height * width if height * width % VECTOR_SIZE == 0 and are_aligned(tensors) else 0


def _get_grid_size(planes: Tensor) -> int:
    """The number of pixel blocks in all planes, which are the last two dimensions."""
    *leading_sizes, height, width = planes.shape
    return math.prod(leading_sizes) * count_blocks(height * width, PIXEL_CONFIG['BLOCK'])


def compute_softmax(
    logits: Tensor, classes: Tensor, align_corners: bool, with_sums: bool, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    num_images, num_classes, _, _ = logits.shape
    grid_size = _get_grid_size(classes)
    nll = logits.new_empty(classes.shape, dtype=torch.float32)
    log_sum = torch.empty_like(nll)
    sums = nll.new_empty(num_images, grid_size // num_images, num_classes, 3) if with_sums else nll
    correct = nll.new_empty(grid_size)
    logits = cast_to_supported_dtype(logits)
    weights = nll if weight is None else cast_to_supported_dtype(weight).contiguous()
    arguments = _get_geometry_arguments((logits, classes, align_corners))
    arguments += weights, nll, log_sum, sums, correct, _get_vector_size(logits, classes, [weights])
    flags = dict(WITH_SUMS=with_sums, WEIGHTED=weight is not None)
    constants = dict(RESIZED=is_resized(logits, classes), **flags, **PIXEL_CONFIG)
    launch_kernel(pixel_kernels.compute_softmax, grid_size, *arguments, **constants)
    return nll, log_sum, sums.sum(1) if with_sums else None, correct.sum()


@cache
def _generate_kernels(
    program: Program, map_count: int, row_count: int, gate_count: int
) -> ModuleType:
    statements, (output,) = program.generate_source('tl')
    body = ['valid = label >= 0', 'x1 = tl.where(label == c, 1.0, 0.0)']
    for k in range(map_count):
        body.append(f'x{2 + k} = load_block(m{k}, index, IS_VECTOR).to(tl.float32)')
    for k in range(row_count):
        body.append(f'x{2 + map_count + k} = tl.load(entries + {k} * num_classes)')
    if gate_count:
        body += [f'valid = valid & ({" | ".join(f"(x{2 + k} != 0)" for k in range(gate_count))})']
    body += [*statements, f'return tl.where(valid, {output}, tl.zeros_like(x0))']
    maps = ', '.join(f'm{k}' for k in range(_MAX_MAP_COUNT))
    parameters = f'x0, label, c, {maps}, index, entries, num_classes, IS_VECTOR: tl.constexpr'
    signature = f'compute_term({parameters})'
    source = format_function('device_function', signature, body)
    return import_template('gpu', 'pixel_kernels', source)


def _compute_class_terms(
    kernels: ModuleType, result: Tensor, pixels: PixelInputs, maps: Sequence[Tensor], table: Tensor
) -> Tensor:
    """Fill `result` with the terms or, if it has no class dimension, with their per-pixel sums."""
    inputs = *_get_geometry_arguments(pixels), *_get_formula_arguments(maps, table, result)
    inputs += result, _get_vector_size(*pixels[:2], maps)
    constants = {'SUMMED': result.ndim == 3, 'RESIZED': is_resized(*pixels[:2]), **PIXEL_CONFIG}
    launch_kernel(kernels.compute_class_terms, _get_grid_size(pixels[1]), *inputs, **constants)
    return result


def sum_over_classes(
    program: Program,
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    maps: Sequence[Tensor],
    table: Tensor,
) -> Tensor:
    pixels = cast_to_supported_dtype(logits), classes, align_corners
    result = logits.new_empty(classes.shape, dtype=torch.float32)
    kernels = _generate_kernels(program, len(maps), table.shape[1], 0)
    return _compute_class_terms(kernels, result, pixels, maps, table)


def sum_onto_source(
    program: Program,
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    maps: Sequence[Tensor],
    table: Tensor,
    gate_count: int,
) -> Tensor:
    logits = cast_to_supported_dtype(logits)
    pixels = logits, classes, align_corners
    result = logits.new_empty(logits.shape)
    kernels = _generate_kernels(program, len(maps), table.shape[1], gate_count)
    if not is_resized(logits, classes):
        return _compute_class_terms(kernels, result, pixels, maps, table)
    if has_large_cells(logits, classes):
        return _sum_by_cell(kernels, result, pixels, maps, table)
    # The full-size terms need less memory than four sums for each cell.
    terms = logits.new_empty(*logits.shape[:2], *classes.shape[1:], dtype=torch.float32)
    _compute_class_terms(kernels, terms, pixels, maps, table)
    sizes = *logits.shape[2:], *classes.shape[1:]
    arguments = (
        terms,
        result,
        *_get_resize_tables(sizes, align_corners, True, logits.device),
        *sizes,
    )
    launch_kernel(pixel_kernels.gather_terms, _get_grid_size(result), *arguments, **PIXEL_CONFIG)
    return result


def _count_splits(logits: Tensor, classes: Tensor, group_count: int) -> tuple[int, int]:
    """The numbers of lanes that share the rows and the columns of a cell.

    Wide cells are always split, so that the lanes of a warp read nearby pixels.
    """
    num_images, _, height, width = logits.shape
    cell_height, cell_width = classes.shape[1] // height, classes.shape[2] // width
    requested = count_blocks(MIN_CELL_LANES, num_images * group_count * height * width)
    limit = max(cell_height * cell_width // MIN_LANE_PIXELS, 1)
    column_splits = max(min(max(requested, cell_width // 8), cell_width // 4, limit), 1)
    row_splits = min(count_blocks(requested, column_splits), cell_height, limit // column_splits)
    return max(row_splits, 1), column_splits


def _sum_by_cell(
    kernels: ModuleType, result: Tensor, pixels: PixelInputs, maps: Sequence[Tensor], table: Tensor
) -> Tensor:
    logits, classes, _ = pixels
    num_images, num_classes, height, width = logits.shape
    group_count = count_blocks(num_classes, CELL_CONFIG['CLASSES'])
    row_splits, column_splits = _count_splits(logits, classes, group_count)
    block_count = count_blocks(height * width * column_splits, CELL_CONFIG['BLOCK'])
    grid_size = num_images * block_count * group_count * row_splits
    corners = logits.new_empty(row_splits * column_splits, 4, *logits.shape, dtype=torch.float32)
    arguments = _get_geometry_arguments(pixels, by_cell=True)
    arguments += _get_formula_arguments(maps, table, corners)
    arguments += corners, result.numel(), row_splits, column_splits
    launch_kernel(kernels.sum_cells, grid_size, *arguments, **CELL_CONFIG)
    if row_splits * column_splits > _MAX_SERIAL_SPLITS:
        corners = corners.sum(0, keepdim=True)
    arguments = [corners, result.numel(), corners.shape[0], result, height, width]
    launch_kernel(pixel_kernels.add_corners, _get_grid_size(result), *arguments, **PIXEL_CONFIG)
    return result
