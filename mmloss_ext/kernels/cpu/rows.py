"""The softmax normalizers of the rows of a matrix, on the CPU. Each SIMD lane takes one row."""

import numpy as np
import torch
from torch import Tensor

from . import simd
from .simd import WIDTH
from .threads import run_in_parallel


@simd.kernel
def _reduce_rows(
    start: int, stop: int, logits: np.ndarray, normalizers: np.ndarray, scratch: np.ndarray
) -> None:
    num_classes = logits.shape[1]
    for row in range(start, stop, WIDTH):
        count = min(WIDTH, stop - row)
        maximum, total = simd.broadcast(-np.inf), simd.broadcast(0.0)
        for c in range(num_classes):
            score = simd.load_strided(logits, row * num_classes + c, count, num_classes)
            simd.store(scratch, c * WIDTH, score)
            maximum = simd.where(score > maximum, score, maximum)
        for c in range(num_classes):
            total += simd.exp_nonpositive(simd.load(scratch, c * WIDTH) - maximum)
        simd.store_strided(normalizers, 2 * row, maximum, count, 2)
        simd.store_strided(normalizers, 2 * row + 1, simd.log(total), count, 2)


def compute_row_normalizers(logits: Tensor) -> Tensor:
    values = logits.numpy()
    normalizers = np.empty((len(values), 1, 2), np.float32)

    def process_rows(start: int, stop: int) -> None:
        scratch = np.empty(values.shape[1] * WIDTH, np.float32)
        _reduce_rows(start, stop, values, normalizers, scratch)

    run_in_parallel(process_rows, len(values), values.size)
    return torch.from_numpy(normalizers)
