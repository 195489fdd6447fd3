"""Upsampling, softmax and argmax in one pass."""

import numpy as np

from . import simd
from .cells import interpolate_x, load_corners, load_edges, stage_rows, unstage_rows
from .simd import WIDTH


@simd.subroutine
def _add_by_label(
    sums: np.ndarray, labels: np.ndarray, target_probs: np.ndarray, weights: np.ndarray
) -> None:
    for row in range(labels.shape[0]):
        for position in range(labels.shape[1]):
            if labels[row, position] >= 0 and weights[row, position] != 0:
                label = np.uint32(labels[row, position])
                shard = position & 3  # four accumulators let the additions overlap
                sums[shard, label, 1] += target_probs[row, position]
                sums[shard, label, 2] += weights[row, position]


@simd.kernel
def compute_softmax(
    start: int, stop: int, pixels: tuple, weight: np.ndarray, outputs: tuple, scratch: tuple
) -> int:
    """Process the bands from `start` to `stop`, and return the count of correct pixels.

    An empty `weight` or `band_sums` is unused.
    """
    logits, classes, cells = pixels
    nll, log_sum, band_sums = outputs
    staged, vectors = scratch
    _, num_classes, height, _ = logits.shape
    labels, weights, target_probs = staged[0], staged[1], staged[2]
    nlls, log_sums = staged[3], staged[4]
    scores, sums, edges, corners = vectors[0], vectors[1], vectors[2:], vectors[4:]
    correct_count = 0.0
    for band in range(start, stop):
        n, source_row = divmod(band, height)
        top, bottom = cells.band_starts[source_row], cells.band_starts[source_row + 1]
        stage_rows(labels, classes[n, top:bottom], cells)
        if weight.size:
            stage_rows(weights, weight[n, top:bottom], cells)
        hits = simd.broadcast(0.0)
        for block in range(len(cells.block_starts) - 1):
            load_corners(corners, logits[n], source_row, block, cells)
            positions = range(cells.block_starts[block], cells.block_starts[block + 1], WIDTH)
            for row in range(bottom - top):
                load_edges(edges, corners, num_classes, cells.y_fractions[top + row])
                for position in positions:
                    offset = row * labels.shape[1] + position
                    label, x = simd.load(labels, offset), simd.load(cells.x_fractions, position)
                    valid = label >= 0.0
                    maximum = simd.broadcast(-np.inf)
                    predicted = target = total = simd.broadcast(0.0)
                    if simd.reduce_any(valid):
                        class_id = simd.broadcast(0.0)
                        for c in range(num_classes):
                            score = interpolate_x(edges, c, x)
                            simd.store(scores, c * WIDTH, score)
                            target = simd.where(label == class_id, score, target)
                            predicted = simd.where(score > maximum, class_id, predicted)
                            maximum = simd.where(score > maximum, score, maximum)
                            class_id += 1.0
                        for c in range(num_classes):
                            term = simd.exp_nonpositive(simd.load(scores, c * WIDTH) - maximum)
                            simd.store(scores, c * WIDTH, term)
                            total += term
                        if band_sums.size:
                            active = valid & (simd.load(weights, offset) != 0.0)
                            scale = simd.load(weights, offset) / total
                            term = simd.exp_nonpositive(target - maximum)
                            simd.store(target_probs, offset, term * scale)
                            for c in range(num_classes):
                                term = simd.where(active, simd.load(scores, c * WIDTH) * scale, 0.0)
                                simd.store(sums, c * WIDTH, simd.load(sums, c * WIDTH) + term)
                        hits += simd.where(predicted == label, 1.0, 0.0)
                    log_total = simd.log(total)
                    simd.store(nlls, offset, simd.where(valid, log_total + (maximum - target), 0.0))
                    simd.store(log_sums, offset, simd.where(valid, log_total + maximum, 0.0))
        unstage_rows(nll[n, top:bottom], nlls, cells)
        unstage_rows(log_sum[n, top:bottom], log_sums, cells)
        correct_count += simd.reduce_sum(hits)
        if band_sums.size:
            for c in range(num_classes):
                band_sums[band, 0, c, 0] = simd.reduce_sum(simd.load(sums, c * WIDTH))
                simd.store(sums, c * WIDTH, 0.0)
            _add_by_label(band_sums[band], labels[: bottom - top], target_probs, weights)
    return int(correct_count)
