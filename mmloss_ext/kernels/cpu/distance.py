"""One axis of the Euclidean distance transform on the CPU, in linear time.

It computes the lower envelope of parabolas along each line (Felzenszwalb and Huttenlocher 2012).
Lines run along the middle axis of the input. `scale` is the square of the voxel spacing.
"""

import numpy as np
import torch
from torch import Tensor

from . import simd
from .simd import WIDTH
from .threads import run_in_parallel


@simd.subroutine
def _compute_envelope(line: np.ndarray, scale: float, scratch: np.ndarray) -> None:
    """In place. No parabola extends past a 0, so the segments between zeros are independent."""
    vertices, heights, starts = scratch[0], scratch[1], scratch[2]
    length, begin = len(line), 0
    while begin < length:
        if line[begin] == 0:
            begin += 1
            continue
        top, end = -1, max(begin - 1, 0)
        while end < length:
            value = line[end]
            if value < np.inf:
                height, start = value + scale * end * end, -np.inf
                while top >= 0:
                    start = (height - heights[top]) / (2 * scale * (end - vertices[top]))
                    if start > starts[top]:
                        break
                    top -= 1
                top += 1
                vertices[top], heights[top], starts[top] = end, height, start if top else -np.inf
                if value == 0 and end > begin:
                    break
            end += 1
        k = 0
        for x in range(begin, end if top >= 0 else begin):
            while k < top and starts[k + 1] < x:
                k += 1
            line[x] = heights[k] + scale * x * (x - 2 * vertices[k])
        begin = end


@simd.kernel
def _transform_lines(
    start: int, stop: int, source: np.ndarray, target: np.ndarray, scale: float,
    lines: np.ndarray, scratch: np.ndarray,
) -> None:  # fmt: skip
    """Adjacent lines are copied to the buffer `lines` together."""
    _, length, width = source.shape
    group_count = -(-width // WIDTH)
    for group in range(start, stop):
        row, left = group // group_count, group % group_count * WIDTH
        count = min(WIDTH, width - left)
        if width == 1:
            for x in range(length):
                lines[0, x] = source[row, x, 0]
            _compute_envelope(lines[0, :length], scale, scratch)
            for x in range(length):
                target[row, x, 0] = lines[0, x]
            continue
        for x in range(length):
            for k in range(count):
                lines[k, x] = source[row, x, left + k]
        for k in range(count):
            _compute_envelope(lines[k, :length], scale, scratch)
        for x in range(length):
            for k in range(count):
                target[row, x, left + k] = lines[k, x]


@simd.kernel
def _transform_seeds(
    start: int, stop: int, source: np.ndarray, target: np.ndarray, scale: float, steps: np.ndarray
) -> None:
    """If all values are 0 or infinite, a forward and a backward scan of each line suffice."""
    _, length, width = source.shape
    one, factor = np.float32(1), np.float32(scale)
    for row in range(start, stop):
        for k in range(width):
            steps[k] = np.inf
        for x in range(length):
            for k in range(width):
                steps[k] = target[row, x, k] = min(source[row, x, k], steps[k] + one)
        for x in range(length - 1, -1, -1):
            for k in range(width):
                steps[k] = min(target[row, x, k], steps[k] + one)
                target[row, x, k] = steps[k] * steps[k] * factor


def compute_axis_distances(squares: Tensor, spacing: float, are_seeds: bool) -> Tensor:
    row_count, length, width = squares.shape
    result = np.empty(squares.shape, np.float32)
    arguments = squares.numpy(), result, spacing * spacing

    def process_range(start: int, stop: int) -> None:
        if are_seeds:
            _transform_seeds(start, stop, *arguments, np.empty(width, np.float32))
        else:
            lines = np.empty((WIDTH, length + 1), np.float32)
            _transform_lines(start, stop, *arguments, lines, np.empty((3, length)))

    task_count = row_count if are_seeds else row_count * -(-width // WIDTH)
    run_in_parallel(process_range, task_count, squares.numel())
    return torch.from_numpy(result)
