"""Greedy NMS in two steps, for scores that are on the host.

The device finds the overlapping pairs of all images, which do not depend on the scores. The host
then visits the boxes in order. mmcv's NMS would synchronize once for each image.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.expr import Expr, where
from ..nn.box_iou import Box
from ..ops import map_formula
from .assigners import pairwise
from .assigners.ground_truth import upload

_WORD_SIZE = 16  # in bits; float32 holds the sum of a word exactly


def _mark_overlap(first: Box, second: Box, bit: Expr, threshold: Expr) -> Expr:
    intersection, union = pairwise.compute_intersection_and_union(first, second)
    return where(intersection / union > threshold, bit, 0)


def compute_overlap_bits(boxes: Tensor, labels: Tensor | None, threshold: float) -> Tensor:
    """For each of the `(images, N, 4)` boxes, the set of those with an IoU above `threshold`.

    The result is `(images, N, words)`. Boxes of different `labels` do not overlap.
    """
    boxes = boxes.float()
    if labels is not None:  # each label gets its own range of coordinates, as in mmcv
        boxes = boxes + labels[..., None] * (boxes.amax((1, 2), keepdim=True) + 1)
    padded = pad(boxes, (0, 0, 0, -boxes.shape[1] % _WORD_SIZE))
    powers = 1 << np.arange(padded.shape[1]) % _WORD_SIZE
    bits = upload(torch.from_numpy(powers.astype(np.float32)), boxes.device)
    columns, words = pairwise.to_column_operand(padded), []
    for rows in pairwise.split_rows(boxes, padded.shape[1]):
        operands = pairwise.to_row_operand(boxes[:, rows]), columns, bits, threshold
        words.append(map_formula(_mark_overlap, *operands).unflatten(2, (-1, _WORD_SIZE)).sum(3))
    return words[0] if len(words) == 1 else torch.cat(words, 1)


def suppress_overlaps(overlap_bits: np.ndarray, rows: np.ndarray) -> list[int]:
    """The indices into `rows` that NMS keeps. `rows` are one image's boxes by descending score."""
    data, size = overlap_bits.astype('<u2').tobytes(), 2 * overlap_bits.shape[1]
    kept, suppressed = [], 0
    for index, row in enumerate(rows.tolist()):
        if not suppressed >> row & 1:
            kept.append(index)
            suppressed |= int.from_bytes(data[row * size : (row + 1) * size], 'little')
    return kept
