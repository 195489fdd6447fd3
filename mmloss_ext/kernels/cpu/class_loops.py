"""Template: a formula of each upsampled logit, summed over the classes or onto the source pixels.

`compute_term` is generated. It loads its per-pixel and per-class inputs and evaluates the formula.
`maps` ends with one unused array, because Numba cannot index an empty tuple.
"""

from collections.abc import Callable

import numpy as np

from mmloss_ext.kernels.cpu import cells as interpolation
from mmloss_ext.kernels.cpu import simd
from mmloss_ext.kernels.cpu.cells import interpolate_x, interpolate_y, stage_rows
from mmloss_ext.kernels.cpu.simd import WIDTH

compute_term: Callable = NotImplemented


@simd.kernel
def sum_over_classes(
    start: int, stop: int, pixels: tuple, operands: tuple, result: np.ndarray, scratch: tuple
) -> None:
    logits, classes, cells = pixels
    maps, table = operands
    buffers, corners = scratch
    _, num_classes, height, _ = logits.shape
    labels, totals, staged = buffers[0], buffers[1], buffers[2:]
    edges = corners[4:]
    for band in range(start, stop):
        n, source_row = divmod(band, height)
        top, bottom = cells.band_starts[source_row], cells.band_starts[source_row + 1]
        stage_rows(labels, classes[n, top:bottom], cells)
        for k in range(len(maps) - 1):
            stage_rows(staged[k], maps[k][n, top:bottom], cells)
        for block in range(len(cells.block_starts) - 1):
            interpolation.load_corners(corners, logits[n], source_row, block, cells)
            positions = range(cells.block_starts[block], cells.block_starts[block + 1], WIDTH)
            for row in range(bottom - top):
                interpolation.load_edges(edges, corners, num_classes, cells.y_fractions[top + row])
                for position in positions:
                    offset = row * labels.shape[1] + position
                    label, x = simd.load(labels, offset), simd.load(cells.x_fractions, position)
                    total = simd.broadcast(0.0)
                    for c in range(num_classes):
                        score = interpolate_x(edges, c, x)
                        total += compute_term(score, label, n, c, staged, offset, table)
                    simd.store(totals, offset, simd.where(label >= 0.0, total, 0.0))
        interpolation.unstage_rows(result[n, top:bottom], totals, cells)


@simd.subroutine
def _apply_gates(labels: np.ndarray, staged: np.ndarray, gate_count: int, row_count: int) -> None:
    """Set the label to -1 where the first `gate_count` maps are all 0."""
    for offset in range(0, row_count * labels.shape[1], WIDTH):
        magnitude = simd.broadcast(0.0)
        for k in range(gate_count):
            magnitude += simd.abs(simd.load(staged, k * labels.size + offset))
        simd.store(labels, offset, simd.where(magnitude != 0.0, simd.load(labels, offset), -1.0))


@simd.subroutine
def _accumulate_row(image: np.ndarray, row: int, sums: np.ndarray) -> None:
    """`sums`, of shape `(C, 2, WIDTH + cells)`, is for the left and right pixel of each cell."""
    num_classes, height, width = image.shape
    length = sums.shape[2]
    for c in range(num_classes):
        for left in range(0, width, WIDTH):
            target, source = (c * height + row) * width + left, 2 * c * length + WIDTH + left
            increment = simd.load(sums, source) + simd.load(sums, source + length - 1)
            total = simd.load_first(image, target, width - left) + increment
            simd.store_first(image, target, total, width - left)


@simd.kernel
def sum_onto_source(
    start: int, stop: int, pixels: tuple, operands: tuple, result: np.ndarray, scratch: tuple
) -> None:
    """A band adds to two source rows, so one call processes only the bands of one `parity`.

    The sums are buffered in `corner_sums`, as adding each block to `result` would stall on memory.
    """
    logits, classes, cells = pixels
    maps, table, gate_count, parity = operands
    buffers, corners, corner_sums, active_rows = scratch
    _, num_classes, height, width = logits.shape
    labels, staged, length = buffers[0], buffers[1:], corner_sums.shape[3]
    for band in range(start, stop):
        n, source_row = divmod(band, height)
        if source_row % 2 != parity:
            continue
        top, bottom = cells.band_starts[source_row], cells.band_starts[source_row + 1]
        stage_rows(labels, classes[n, top:bottom], cells)
        for k in range(len(maps) - 1):
            stage_rows(staged[k], maps[k][n, top:bottom], cells)
        if gate_count:
            _apply_gates(labels, staged, gate_count, bottom - top)
        if not (cells.step_down or cells.step_right):
            # No interpolation. Iterating class by class reads large logits sequentially.
            for c in range(num_classes):
                offset = ((n * num_classes + c) * height + source_row) * width
                for left in range(0, width, WIDTH):
                    label = simd.load(labels, left)
                    score = simd.load_first(logits, offset + left, width - left)
                    value = compute_term(score, label, n, c, staged, left, table)
                    value = simd.where(label >= 0.0, value, 0.0)
                    simd.store_first(result, offset + left, value, width - left)
            continue
        for block in range(len(cells.block_starts) - 1):
            positions = range(cells.block_starts[block], cells.block_starts[block + 1], WIDTH)
            active_count = 0
            for row in range(bottom - top):
                for position in positions:
                    if simd.reduce_any(simd.load(labels, row * labels.shape[1] + position) >= 0.0):
                        active_rows[active_count] = row
                        active_count += 1
                        break
            if active_count:
                interpolation.load_corners(corners, logits[n], source_row, block, cells)
            for c in range(num_classes):
                # The sums of the terms, weighted by 1, x, y and x * y.
                total = sum_x = sum_y = sum_xy = simd.broadcast(0.0)
                for k in range(active_count):
                    y = cells.y_fractions[top + active_rows[k]]
                    row_total = row_sum_x = simd.broadcast(0.0)
                    for position in positions:
                        offset = active_rows[k] * labels.shape[1] + position
                        label, x = simd.load(labels, offset), simd.load(cells.x_fractions, position)
                        origin, slope = interpolate_y(corners, c, y)
                        value = compute_term(origin + x * slope, label, n, c, staged, offset, table)
                        value = simd.where(label >= 0.0, value, 0.0)
                        row_total += value
                        row_sum_x += value * x
                    total += row_total
                    sum_x += row_sum_x
                    sum_y += row_total * y
                    sum_xy += row_sum_x * y
                offset, below = 2 * c * length + (block + 1) * WIDTH, corner_sums.size // 2
                simd.store(corner_sums, offset, (total - sum_x) - (sum_y - sum_xy))
                simd.store(corner_sums, offset + length, sum_x - sum_xy)
                simd.store(corner_sums, offset + below, sum_y - sum_xy)
                simd.store(corner_sums, offset + below + length, sum_xy)
        _accumulate_row(result[n], source_row, corner_sums[0])
        if interpolation.get_next_row(cells, source_row, height) != source_row:
            _accumulate_row(result[n], source_row + 1, corner_sums[1])
