"""Bilinear sampling at points, and an unordered top k, on the CPU."""

import numpy as np
import torch
from torch import Tensor

from . import simd
from .threads import run_in_parallel

_UNROLL_COUNT = 4  # planes that are interpolated with one load of the weights


@simd.inline
def _locate_on_axis(coordinate: float, size: int) -> tuple[int, np.float32, np.float32]:
    """Return the first of two adjacent pixels, and their weights. The padding has the value 0."""
    zero, one, half = np.float32(0), np.float32(1), np.float32(0.5)
    position = (coordinate + one) * (np.float32(size) * half) - half
    first = min(max(int(position), 0), size - 2)
    offset = position - np.float32(first)
    return first, max(one - abs(offset), zero), max(one - abs(offset - one), zero)


@simd.inline
def _interpolate_planes(
    planes: np.ndarray, result: np.ndarray, first_plane: int, plane_count: int,
    offsets: np.ndarray, weights: np.ndarray, width: int,
) -> None:  # fmt: skip
    one = np.uint64(1)  # an unsigned index needs no test of its sign
    for k in range(len(offsets)):
        upper = np.uint64(offsets[k])
        lower = upper + np.uint64(width)
        a, b, c, d = weights[0, k], weights[1, k], weights[2, k], weights[3, k]
        for step in range(plane_count):
            i = np.uint64(first_plane + step)
            upper_sum = a * planes[i, upper] + b * planes[i, upper + one]
            result[i, k] = upper_sum + (c * planes[i, lower] + d * planes[i, lower + one])


@simd.kernel
def _sample_planes(
    start: int, stop: int, planes: np.ndarray, height: int, width: int, points: np.ndarray,
    result: np.ndarray, offsets: np.ndarray, weights: np.ndarray,
) -> None:  # fmt: skip
    """The channels of one row of `points` share the scratch buffers `offsets` and `weights`."""
    channel_count = len(planes) // len(points)
    for row in range(start // channel_count, (stop - 1) // channel_count + 1):
        coordinates = points[row]
        for k in range(len(offsets)):
            x, left, right = _locate_on_axis(coordinates[k, 0], width)
            y, top, bottom = _locate_on_axis(coordinates[k, 1], height)
            offsets[k] = y * width + x
            weights[0, k], weights[1, k] = top * left, top * right
            weights[2, k], weights[3, k] = bottom * left, bottom * right
        first, end = max(start, row * channel_count), min(stop, (row + 1) * channel_count)
        remainder_start = end - (end - first) % _UNROLL_COUNT
        for index in range(first, remainder_start, _UNROLL_COUNT):
            _interpolate_planes(planes, result, index, _UNROLL_COUNT, offsets, weights, width)
        for index in range(remainder_start, end):
            _interpolate_planes(planes, result, index, 1, offsets, weights, width)


def sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """The maps must be at least 2 x 2."""
    planes = maps.contiguous().flatten(2).flatten(0, 1).numpy()
    point_count = points.shape[1]
    result = np.empty((len(planes), point_count), np.float32)
    arguments = planes, *maps.shape[2:], points.contiguous().numpy(), result

    def process_range(start: int, stop: int) -> None:
        scratch = np.empty(point_count, np.uint32), np.empty((4, point_count), np.float32)
        _sample_planes(start, stop, *arguments, *scratch)

    run_in_parallel(process_range, len(planes), result.size)
    return torch.from_numpy(result).unflatten(0, maps.shape[:2])


def order_points(points: Tensor) -> Tensor:
    """Sort into 256 horizontal bands, so that a map is read from top to bottom."""
    bands = ((points[..., 1] + 1) * 127.5).to(torch.uint8).numpy()
    order = torch.from_numpy(bands.argsort(1, kind='stable'))
    return points.gather(1, order[..., None].expand_as(points))


def find_largest(values: Tensor, count: int) -> Tensor:
    """NumPy's partition is vectorized. In a row with a tie at the threshold, torch decides."""
    indices = np.empty((len(values), count), np.int64)

    def process_range(start: int, stop: int) -> None:
        for index in range(start, stop):
            row = values[index].numpy()
            selected = np.flatnonzero(~(row < np.partition(row, -count)[-count]))
            if len(selected) == count:
                indices[index] = selected
            else:
                indices[index] = values[index].topk(count, sorted=False).indices.numpy()

    run_in_parallel(process_range, len(values), values.numel())
    return torch.from_numpy(indices)
