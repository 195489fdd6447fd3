"""Bilinear upsampling for the pixel kernels, with no gather and no full-size buffer.

An interpolation cell is the area between four source pixels. A vector covers a block of 16 adjacent
cells, so the corners of a class are contiguous loads. The output pixels within the cells are
visited one column offset (phase) at a time. Per-pixel maps are therefore staged, one band of rows
at a time, in buffers whose column positions are ordered by block, phase and lane.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..bilinear import get_axis_tables
from . import simd
from .simd import WIDTH, Vector


class Cells(NamedTuple):
    band_starts: np.ndarray  # first output row of each source row
    y_fractions: np.ndarray
    block_starts: np.ndarray  # first buffer position of each block
    x_fractions: np.ndarray
    column_positions: np.ndarray
    max_band_size: int
    step_down: int  # 0 where the axis is not resized, so that no neighbor is read
    step_right: int


@lru_cache(maxsize=64)
def get_cells(source: tuple[int, int], output: tuple[int, int], align_corners: bool) -> Cells:
    options = align_corners, torch.float32, torch.device('cpu')
    rows = get_axis_tables(source[0], output[0], *options)
    columns = get_axis_tables(source[1], output[1], *options)
    cell, starts = columns.lower.numpy(), columns.starts.numpy()
    phases = np.maximum.reduceat(np.diff(starts), np.arange(0, source[1], WIDTH))
    block_starts = np.concatenate([[0], np.cumsum(phases)]) * WIDTH
    phase = np.arange(output[1]) - starts[cell]
    position = block_starts[cell // WIDTH] + phase * WIDTH + cell % WIDTH
    # One vector of padding keeps the rows of a staging buffer in different cache sets.
    x_fractions = np.zeros(block_starts[-1] + WIDTH, np.float32)
    x_fractions[position] = columns.fraction.numpy()
    row_tables = rows.starts.numpy(), rows.fraction.numpy()
    column_tables = block_starts, x_fractions, position.astype(np.uint32)
    steps = int(source[0] != output[0]), int(source[1] != output[1])
    return Cells(*row_tables, *column_tables, rows.max_band_size, *steps)


def allocate_aligned(*shape: int) -> np.ndarray:
    """A zeroed float32 array in which each vector is aligned to a cache line."""
    size = math.prod(shape)
    storage = np.zeros(size + WIDTH, np.float32)
    start = -storage.__array_interface__['data'][0] // 4 % WIDTH
    return storage[start : start + size].reshape(shape)


def allocate_band_buffers(cells: Cells, map_count: int) -> np.ndarray:
    """Buffer 0 holds the labels. A position that belongs to no pixel keeps the label -1."""
    buffers = allocate_aligned(1 + map_count, cells.max_band_size, len(cells.x_fractions))
    buffers[0] = -1
    return buffers


@simd.subroutine
def stage_rows(buffer: np.ndarray, rows: np.ndarray, cells: Cells) -> None:
    height, width = rows.shape
    for row in range(height):
        if cells.step_right:
            for column in range(width):
                buffer[row, cells.column_positions[column]] = rows[row, column]
        else:
            _copy_elements(buffer, row * buffer.shape[1], rows, row * width, width)


@simd.subroutine
def unstage_rows(rows: np.ndarray, buffer: np.ndarray, cells: Cells) -> None:
    height, width = rows.shape
    for row in range(height):
        if cells.step_right:
            for column in range(width):
                rows[row, column] = buffer[row, cells.column_positions[column]]
        else:
            _copy_elements(rows, row * width, buffer, row * buffer.shape[1], width)


@simd.inline
def _copy_elements(
    target: np.ndarray, offset: int, source: np.ndarray, start: int, size: int
) -> None:
    for k in range(0, size, WIDTH):
        simd.store_first(target, offset + k, simd.load_first(source, start + k, size - k), size - k)


@simd.inline
def get_next_row(cells: Cells, row: int, height: int) -> int:
    return min(row + cells.step_down, height - 1)


@simd.subroutine
def load_corners(
    corners: np.ndarray, image: np.ndarray, row: int, block: int, cells: Cells
) -> None:
    """Store, for each class, the four coefficients that `interpolate_y` needs."""
    num_classes, height, width = image.shape
    left, right = block * WIDTH, block * WIDTH + cells.step_right
    down = (get_next_row(cells, row, height) - row) * width
    for c in range(num_classes):
        top = (c * height + row) * width
        origin = simd.load_first(image, top + left, width - left)
        delta_y = delta_x = delta_xy = simd.broadcast(0.0)
        if cells.step_down or cells.step_right:
            below = simd.load_first(image, top + down + left, width - left)
            delta_y = below - origin
            delta_x = simd.load_first(image, top + right, width - right) - origin
            delta_xy = simd.load_first(image, top + down + right, width - right) - below - delta_x
        simd.store(corners, (4 * c) * WIDTH, origin)
        simd.store(corners, (4 * c + 1) * WIDTH, delta_y)
        simd.store(corners, (4 * c + 2) * WIDTH, delta_x)
        simd.store(corners, (4 * c + 3) * WIDTH, delta_xy)


@simd.inline
def interpolate_y(corners: np.ndarray, c: int, y: float) -> tuple[Vector, Vector]:
    """The logit of class `c` at the left edge of each cell, and its slope to the right edge."""
    offset = 4 * c * WIDTH
    left = simd.load(corners, offset) + y * simd.load(corners, offset + WIDTH)
    slope = simd.load(corners, offset + 2 * WIDTH) + y * simd.load(corners, offset + 3 * WIDTH)
    return left, slope


@simd.inline
def load_edges(edges: np.ndarray, corners: np.ndarray, num_classes: int, y: float) -> None:
    for c in range(num_classes):
        left, slope = interpolate_y(corners, c, y)
        simd.store(edges, 2 * c * WIDTH, left)
        simd.store(edges, (2 * c + 1) * WIDTH, slope)


@simd.inline
def interpolate_x(edges: np.ndarray, c: int, x: Vector) -> Vector:
    return simd.load(edges, 2 * c * WIDTH) + x * simd.load(edges, (2 * c + 1) * WIDTH)
