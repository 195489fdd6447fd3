"""Template: the fused pixel kernels. Logits may have any strides.

The leading parameters of a kernel come from `pixels._get_geometry_arguments`. A program processes
one block of the pixels or cells of one image. Lanes past the end of the image repeat its last
element, so that no load needs a mask. Offsets are 32-bit within a plane, and 64-bit between planes.

`compute_term` is generated. It loads its per-pixel and per-class inputs and evaluates the formula.
"""

from collections.abc import Callable

import triton.language as tl
from triton.language import tensor

from mmloss_ext.kernels.gpu.runtime import device_function, kernel
from mmloss_ext.kernels.gpu.vectors import get_bounds_mask, load_block, store_block

compute_term: Callable = NotImplemented


@device_function
def _is_vector_block(
    block: tensor, plane_size: tensor, vector_size: tensor, BLOCK: tl.constexpr
) -> tensor:
    blocks_per_plane = (plane_size + BLOCK - 1) // BLOCK
    return (block % blocks_per_plane + 1) * BLOCK <= vector_size


@device_function
def _locate_block(
    block: tensor, height: tensor, width: tensor, BLOCK: tl.constexpr, IS_VECTOR: tl.constexpr
) -> tuple:
    """The plane, rows, columns and bounds mask of block `block` in a stack of planes."""
    size = height * width
    blocks_per_plane = (size + BLOCK - 1) // BLOCK
    requested = block % blocks_per_plane * BLOCK + tl.arange(0, BLOCK)
    mask = get_bounds_mask(requested, size, IS_VECTOR)
    offset = tl.where(mask, requested, size - 1)
    y = offset // width
    return (block // blocks_per_plane).to(tl.int64), y, offset - y * width, mask


@device_function
def _get_neighbor_step(lower: tensor, size: tensor, full_size: tensor, stride: tensor) -> tensor:
    """The offset from source `lower` to the next source; 0 on an axis that is not resized."""
    return tl.where((size != full_size) & (lower + 1 < size), stride, 0)


@device_function
def _load_sources(
    lowers: tensor, fractions: tensor, index: tensor, size: tensor, full_size: tensor,
    stride: tensor, RESIZED: tl.constexpr,
) -> tuple:  # fmt: skip
    """For output indices on one axis: the first source's offset, the step and the fraction."""
    lower, fraction = index, index * 0.0
    if RESIZED:
        lower, fraction = tl.load(lowers + index), tl.load(fractions + index)
    return lower * stride, _get_neighbor_step(lower, size, full_size, stride), fraction


@device_function
def _interpolate_pair(plane: tensor, left: tensor, step: tensor, fraction: tensor) -> tensor:
    first = tl.load(plane + left).to(tl.float32)
    return first + fraction * (tl.load(plane + (left + step)).to(tl.float32) - first)


@device_function
def _load_score(
    plane: tensor, corner: tensor, down: tensor, right: tensor, fraction_y: tensor,
    fraction_x: tensor, RESIZED: tl.constexpr, IS_VECTOR: tl.constexpr,
) -> tensor:  # fmt: skip
    if RESIZED:
        score = _interpolate_pair(plane, corner, right, fraction_x)
        score += fraction_y * (_interpolate_pair(plane, corner + down, right, fraction_x) - score)
    else:
        score = load_block(plane, corner, IS_VECTOR).to(tl.float32)
    return score


@kernel
def compute_softmax(
    logits: tensor, classes: tensor, y_table: tensor, y_fractions: tensor, x_table: tensor,
    x_fractions: tensor, stride_n: tensor, stride_c: tensor, stride_y: tensor, stride_x: tensor,
    num_classes: tensor, height: tensor, width: tensor, full_height: tensor, full_width: tensor,
    weight: tensor, nll: tensor, log_sum: tensor, sums: tensor, correct: tensor,
    vector_size: tensor, WITH_SUMS: tl.constexpr, WEIGHTED: tl.constexpr, RESIZED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0)
    for IS_VECTOR in tl.static_range(2):
        if _is_vector_block(block, full_height * full_width, vector_size, BLOCK) == IS_VECTOR:
            n, y, x, mask = _locate_block(block, full_height, full_width, BLOCK, IS_VECTOR)
            top, down, dy = _load_sources(
                y_table, y_fractions, y, height, full_height, stride_y, RESIZED
            )
            left, right, dx = _load_sources(
                x_table, x_fractions, x, width, full_width, stride_x, RESIZED
            )
            index = (n * full_height + y) * full_width + x
            label = tl.where(mask, load_block(classes, index, IS_VECTOR).to(tl.int32), -1)
            valid = label >= 0
            maximum = tl.full([BLOCK], -3.4e38, tl.float32)
            total, target = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            predicted = tl.zeros([BLOCK], tl.int32)
            plane = logits + n * stride_n
            for c in range(num_classes):
                score = _load_score(plane, top + left, down, right, dy, dx, RESIZED, IS_VECTOR)
                is_maximum = score > maximum
                ratio = tl.exp(-tl.abs(score - maximum))  # one exp serves both cases
                total = tl.where(is_maximum, total * ratio + 1, total + ratio)
                maximum = tl.where(is_maximum, score, maximum)
                predicted = tl.where(is_maximum, c, predicted)
                target = tl.where(label == c, score, target)
                plane += stride_c
            log_total = tl.log(total) + (maximum - maximum)  # NaN for an infinite logit
            pixel_nll = tl.where(valid, log_total + (maximum - target), 0.0)
            store_block(nll, index, pixel_nll, mask, IS_VECTOR)
            store_block(log_sum, index, tl.where(valid, log_total + maximum, 0.0), mask, IS_VECTOR)
            tl.store(correct + block, tl.sum(tl.where(predicted == label, 1.0, 0.0), 0))
            if WITH_SUMS:
                pixel_weight = tl.where(valid, 1.0, 0.0)
                if WEIGHTED:
                    weights = load_block(weight, index, IS_VECTOR).to(tl.float32)
                    pixel_weight = tl.where(valid, weights, 0.0)
                scale = pixel_weight / total
                lowest, highest = tl.min(tl.where(valid, label, num_classes), 0), tl.max(label, 0)
                plane = logits + n * stride_n
                for k in range(num_classes):
                    logit = _load_score(plane, top + left, down, right, dy, dx, RESIZED, IS_VECTOR)
                    probability = tl.where(pixel_weight != 0, tl.exp(logit - maximum) * scale, 0.0)
                    target_sum, weight_sum = k * 0.0, k * 0.0
                    if (k >= lowest) & (k <= highest):  # a block of pixels has few classes
                        target_sum = tl.sum(tl.where(label == k, probability, 0.0), 0)
                        weight_sum = tl.sum(tl.where(label == k, pixel_weight, 0.0), 0)
                    entry = sums + 3 * (block.to(tl.int64) * num_classes + k)
                    tl.store(entry, tl.sum(probability, 0))
                    tl.store(entry + 1, target_sum)
                    tl.store(entry + 2, weight_sum)
                    plane += stride_c


@kernel
def compute_class_terms(
    logits: tensor, classes: tensor, y_table: tensor, y_fractions: tensor, x_table: tensor,
    x_fractions: tensor, stride_n: tensor, stride_c: tensor, stride_y: tensor, stride_x: tensor,
    num_classes: tensor, height: tensor, width: tensor, full_height: tensor, full_width: tensor,
    m0: tensor, m1: tensor, m2: tensor, m3: tensor, m4: tensor, table: tensor, table_stride: tensor,
    result: tensor, vector_size: tensor, SUMMED: tl.constexpr, RESIZED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store each pixel's sum over the classes if `SUMMED`, and otherwise every term."""
    block = tl.program_id(0)
    for IS_VECTOR in tl.static_range(2):
        if _is_vector_block(block, full_height * full_width, vector_size, BLOCK) == IS_VECTOR:
            n, y, x, mask = _locate_block(block, full_height, full_width, BLOCK, IS_VECTOR)
            top, down, dy = _load_sources(
                y_table, y_fractions, y, height, full_height, stride_y, RESIZED
            )
            left, right, dx = _load_sources(
                x_table, x_fractions, x, width, full_width, stride_x, RESIZED
            )
            index = (n * full_height + y) * full_width + x
            label = load_block(classes, index, IS_VECTOR).to(tl.int32)
            total = tl.zeros([BLOCK], tl.float32)
            plane, entries = logits + n * stride_n, table + n * table_stride
            for c in range(num_classes):
                score = _load_score(plane, top + left, down, right, dy, dx, RESIZED, IS_VECTOR)
                value = compute_term(
                    score, label, c, m0, m1, m2, m3, m4, index, entries + c, num_classes, IS_VECTOR
                )
                if SUMMED:
                    total += value
                else:
                    planes_before = n * (num_classes - 1) + c  # `index` already adds one per image
                    terms = result + planes_before * full_height * full_width
                    store_block(terms, index, value, mask, IS_VECTOR)
                plane += stride_c
            if SUMMED:
                store_block(result, index, total, mask, IS_VECTOR)


@kernel
def sum_cells(
    logits: tensor, classes: tensor, y_table: tensor, y_fractions: tensor, x_table: tensor,
    x_fractions: tensor, stride_n: tensor, stride_c: tensor, stride_y: tensor, stride_x: tensor,
    num_classes: tensor, height: tensor, width: tensor, full_height: tensor, full_width: tensor,
    m0: tensor, m1: tensor, m2: tensor, m3: tensor, m4: tensor, table: tensor, table_stride: tensor,
    corners: tensor, corner_stride: tensor, row_splits: tensor, column_splits: tensor,
    CLASSES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane computes one class's terms in a part of a cell, and stores their corner sums.

    An interpolation cell is the area between four source pixels. The tables hold the first output
    pixel of each cell. `row_splits` programs share the rows of a cell, and `column_splits`
    adjacent lanes its columns.
    """
    group_count = (num_classes + CLASSES - 1) // CLASSES
    block, row_split = tl.program_id(0) // row_splits, tl.program_id(0) % row_splits
    n, cell_rows, lane_columns, cell_mask = _locate_block(
        block // group_count, height, width * column_splits, BLOCK, False
    )
    cell_y, cell_x = cell_rows[None, :], (lane_columns // column_splits)[None, :]
    column_split = (lane_columns % column_splits)[None, :]
    requested_c = (block % group_count * CLASSES + tl.arange(0, CLASSES))[:, None]
    c = tl.where(requested_c < num_classes, requested_c, num_classes - 1)
    first_y, first_x = tl.load(y_table + cell_y), tl.load(x_table + cell_x) + column_split
    rows, columns = tl.load(y_table + cell_y + 1) - first_y, tl.load(x_table + cell_x + 1) - first_x
    max_rows, max_columns = tl.max(tl.max(rows, 1), 0), tl.max(tl.max(columns, 1), 0)

    offset = cell_y * stride_y + cell_x * stride_x
    corner = logits + n * stride_n + (c.to(tl.int64) * stride_c + offset)
    down = _get_neighbor_step(cell_y, height, full_height, stride_y)
    right = _get_neighbor_step(cell_x, width, full_width, stride_x)
    top_left, top_right = tl.load(corner).to(tl.float32), tl.load(corner + right).to(tl.float32)
    left_slope = tl.load(corner + down).to(tl.float32) - top_left
    right_slope = tl.load(corner + down + right).to(tl.float32) - top_right

    entries = table + n * table_stride + c
    zeros = tl.zeros([CLASSES, BLOCK], tl.float32)
    total, sum_x, sum_y, sum_xy = zeros, zeros, zeros, zeros
    for row in range(row_split, max_rows, row_splits):
        y = tl.where(row < rows, first_y + row, 0)
        dy = tl.load(y_fractions + y)
        start = top_left + dy * left_slope
        slope = top_right + dy * right_slope - start
        row_total, row_sum_x = zeros, zeros
        for column in range(0, max_columns, column_splits):
            x = tl.where(column < columns, first_x + column, 0)
            dx = tl.load(x_fractions + x)
            index = (n * full_height + y) * full_width + x
            inside = (row < rows) & (column < columns)
            label = tl.where(inside, tl.load(classes + index).to(tl.int32), -1)
            score = start + dx * slope
            value = compute_term(
                score, label, c, m0, m1, m2, m3, m4, index, entries, num_classes, False
            )
            row_total += value
            row_sum_x += value * dx
        total += row_total
        sum_x += row_sum_x
        sum_y += row_total * dy
        sum_xy += row_sum_x * dy
    next_corner = corner_stride.to(tl.int64)
    split_corners = corners + 4 * (row_split * column_splits + column_split) * next_corner
    target = split_corners + (((n * num_classes + c) * height + cell_y) * width + cell_x)
    mask = cell_mask[None, :] & (requested_c < num_classes)
    tl.store(target, (total - sum_x) - (sum_y - sum_xy), mask=mask)
    tl.store(target + next_corner, sum_x - sum_xy, mask=mask)
    tl.store(target + 2 * next_corner, sum_y - sum_xy, mask=mask)
    tl.store(target + 3 * next_corner, sum_xy, mask=mask)


@kernel
def add_corners(
    corners: tensor, corner_stride: tensor, split_count: tensor, result: tensor, height: tensor,
    width: tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each source pixel gathers the sums of its four adjacent cells, which needs no atomics."""
    plane, y, x, mask = _locate_block(tl.program_id(0), height, width, BLOCK, False)
    index, next_corner = (plane * height + y) * width + x, corner_stride.to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(split_count):
        cell = corners + (4 * split * next_corner + index)
        total += tl.load(cell)
        total += tl.load(cell + (next_corner - 1), mask=x > 0, other=0)
        total += tl.load(cell + (2 * next_corner - width), mask=y > 0, other=0)
        total += tl.load(cell + (3 * next_corner - width - 1), mask=(x > 0) & (y > 0), other=0)
    tl.store(result + index, total, mask=mask)


@device_function
def _load_bands(starts: tensor, source: tensor) -> tuple:
    """The outputs that read `source`: the first, the first of its own band, and the end."""
    first = tl.load(starts + tl.where(source > 0, source - 1, 0))
    return first, tl.load(starts + source), tl.load(starts + source + 1)


@device_function
def _load_weight(fractions: tensor, output: tensor, band_start: tensor, end: tensor) -> tensor:
    fraction = tl.load(fractions + output, mask=output < end, other=0.0)
    return tl.where(output < band_start, fraction, 1 - fraction)


@kernel
def gather_terms(
    terms: tensor, result: tensor, y_table: tensor, y_fractions: tensor, x_table: tensor,
    x_fractions: tensor, height: tensor, width: tensor, full_height: tensor, full_width: tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The transpose of the resize: each source pixel sums the terms of the outputs that read it.

    The tables hold the first output pixel of each cell.
    """
    plane, y, x, mask = _locate_block(tl.program_id(0), height, width, BLOCK, False)
    first_y, band_y, end_y = _load_bands(y_table, y)
    first_x, band_x, end_x = _load_bands(x_table, x)
    row_count, column_count = tl.max(end_y - first_y, 0), tl.max(end_x - first_x, 0)
    plane_terms = terms + plane * full_height * full_width
    total = tl.zeros([BLOCK], tl.float32)
    for row in range(row_count):
        full_y = first_y + row
        row_total = tl.zeros([BLOCK], tl.float32)
        for column in range(column_count):
            full_x = first_x + column
            inside = (full_y < end_y) & (full_x < end_x)
            value = tl.load(plane_terms + (full_y * full_width + full_x), mask=inside, other=0.0)
            row_total += value * _load_weight(x_fractions, full_x, band_x, end_x)
        total += row_total * _load_weight(y_fractions, full_y, band_y, end_y)
    tl.store(result + ((plane * height + y) * width + x), total, mask=mask)
