"""Kernels for the argmax of resized logits, and for the pixel counts of each class.

A vector holds 16 classes of one pixel, so that no interpolation needs a gather. A line is a part
of an image row, with `depth` floats for each pixel: the class count, rounded up to whole vectors.
The padding repeats the last class, so it never wins a tie.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from . import simd
from .vector_type import F32_VECTOR, FLOATS, WIDTH, Call, Vector, builtin


class AxisTaps(NamedTuple):
    """For each output index, the two source indices and their weights. Both are `(size, 2)`."""

    indices: np.ndarray
    weights: np.ndarray


@builtin(lambda a, b, c: FLOATS)
def _multiply_add(call: Call) -> ir.Value:
    operands = map(call.get_vector, range(3))
    return call.emit_intrinsic(f'fmuladd.v{WIDTH}f32', F32_VECTOR, *operands)


@builtin(lambda x: types.float32)
def _reduce_max(call: Call) -> ir.Value:
    """No lane may be NaN."""
    name = f'vector.reduce.fmax.v{WIDTH}f32'
    result = call.emit_intrinsic(name, ir.FloatType(), call.values[0])
    result.fastmath.add('nnan')
    return result


@builtin(lambda: FLOATS)
def _get_lane_indices(call: Call) -> ir.Value:
    return F32_VECTOR([float(lane) for lane in range(WIDTH)])


@simd.inline
def _blend_vectors(
    lines: np.ndarray, first: int, second: int, first_weight: float, second_weight: float
) -> Vector:
    """Interpolate the vectors at two offsets, with the order of roundings of torch's kernel."""
    product = simd.load(lines, second) * second_weight
    return _multiply_add(simd.load(lines, first), first_weight, product)


@simd.subroutine
def _load_line(
    logits: np.ndarray, row: int, begin: int, end: int, depth: int, lines: np.ndarray
) -> None:
    """Copy the columns from `begin` to `end` to line 0."""
    class_count, height, width = logits.shape
    for c in range(0, depth, WIDTH):
        for x in range(begin, end):
            offset = (c * height + row) * width + x
            vector = simd.load_strided(logits, offset, class_count - c, height * width)
            simd.store(lines, (x - begin) * depth + c, vector)


@simd.subroutine
def _resize_line(
    columns: AxisTaps, begin: int, end: int, origin: int, depth: int, lines: np.ndarray, index: int
) -> None:
    """Interpolate line 0, which starts at the column `origin`, into line `index`."""
    for x in range(begin, end):
        left = (columns.indices[x, 0] - origin) * depth
        right = (columns.indices[x, 1] - origin) * depth
        left_weight, right_weight = columns.weights[x, 0], columns.weights[x, 1]
        target = index * lines.shape[1] + (x - begin) * depth
        for c in range(0, depth, WIDTH):
            vector = _blend_vectors(lines, left + c, right + c, left_weight, right_weight)
            simd.store(lines, target + c, vector)


@simd.inline
def _get_source_range(columns: AxisTaps, begin: int, end: int) -> tuple[int, int]:
    """The indices are monotonic: ascending, or descending after a flip."""
    first, last = columns.indices[begin], columns.indices[end - 1]
    return min(first[0], first[1], last[0], last[1]), max(first[0], first[1], last[0], last[1]) + 1


@simd.inline
def _get_row_taps(rows: AxisTaps, y: int, first_line: int, lines: np.ndarray) -> tuple:
    """The offsets of the lines that hold the two source rows of `y`, and their weights."""
    top = (first_line + rows.indices[y, 0] % 2) * lines.shape[1]
    bottom = (first_line + rows.indices[y, 1] % 2) * lines.shape[1]
    return top, bottom, rows.weights[y, 0], rows.weights[y, 1]


@simd.subroutine
def _store_argmax(
    rows: AxisTaps, y: int, depth: int, lines: np.ndarray, classes: np.ndarray
) -> None:
    """Indices are negated, so that the maximum among tied lanes is the lowest class."""
    top, bottom, top_weight, bottom_weight = _get_row_taps(rows, y, 3, lines)
    for x in range(len(classes)):
        first, second = top + x * depth, bottom + x * depth
        maxima = _blend_vectors(lines, first, second, top_weight, bottom_weight)
        indices = winners = -_get_lane_indices()
        for c in range(WIDTH, depth, WIDTH):
            values = _blend_vectors(lines, first + c, second + c, top_weight, bottom_weight)
            indices = indices - WIDTH
            winners = simd.where(values > maxima, indices, winners)
            maxima = simd.where(values > maxima, values, maxima)
        classes[x] = -_reduce_max(simd.where(maxima == _reduce_max(maxima), winners, -depth))


@simd.kernel
def predict_tile(
    logits: np.ndarray, is_resized_twice: bool, inner_rows: AxisTaps, inner_columns: AxisTaps,
    rows: AxisTaps, columns: AxisTaps, begin: int, end: int, depth: int,
    lines: np.ndarray, cached_rows: np.ndarray, classes: np.ndarray,
) -> None:  # fmt: skip
    """Predict the columns from `begin` to `end`, from finite logits.

    `rows` and `columns` describe the last resize, and the inner taps the one before it, if any.
    Lines 1 and 2 cache an even and an odd row after the inner horizontal interpolation, and lines
    3 and 4 after the last one. `cached_rows` holds the row index of each line, initially -1.
    """
    inner_begin, inner_end = _get_source_range(columns, begin, end)
    for y in range(len(classes)):
        for tap in range(2):
            row = rows.indices[y, tap]
            if cached_rows[3 + row % 2] == row:
                continue
            if is_resized_twice:
                origin, stop = _get_source_range(inner_columns, inner_begin, inner_end)
                for inner_tap in range(2):
                    source_row = inner_rows.indices[row, inner_tap]
                    line = 1 + source_row % 2
                    if cached_rows[line] != source_row:
                        _load_line(logits, source_row, origin, stop, depth, lines)
                        _resize_line(
                            inner_columns, inner_begin, inner_end, origin, depth, lines, line
                        )
                        cached_rows[line] = source_row
                top, bottom, top_weight, bottom_weight = _get_row_taps(inner_rows, row, 1, lines)
                for i in range(0, (inner_end - inner_begin) * depth, WIDTH):
                    vector = _blend_vectors(lines, top + i, bottom + i, top_weight, bottom_weight)
                    simd.store(lines, i, vector)
            else:
                _load_line(logits, row, inner_begin, inner_end, depth, lines)
            _resize_line(columns, begin, end, inner_begin, depth, lines, 3 + row % 2)
            cached_rows[3 + row % 2] = row
        _store_argmax(rows, y, depth, lines, classes[y, begin:end])


@simd.kernel
def count_class_pixels(
    predictions: np.ndarray, labels: np.ndarray, ignore_index: int, counts: np.ndarray
) -> None:
    """`counts` is `(4, 3, classes + 1)`. Its last column is for out-of-range classes.

    Adjacent pixels mostly share a class. Four accumulators let their additions overlap.
    """
    out_of_range = np.uint64(counts.shape[2] - 1)
    for i in range(len(labels)):
        if labels[i] != ignore_index:
            label = min(np.uint64(labels[i]), out_of_range)
            prediction = min(np.uint64(predictions[i]), out_of_range)
            counts[i & 3, 0, label] += label == prediction
            counts[i & 3, 1, prediction] += 1
            counts[i & 3, 2, label] += 1
