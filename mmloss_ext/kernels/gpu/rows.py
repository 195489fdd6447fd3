"""The softmax normalizers of the rows of a matrix, in Triton."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .runtime import count_blocks, kernel, launch_kernel

ROWS, COLUMNS = 8, 128


@kernel
def _compute_row_normalizers(
    logits: tensor, normalizers: tensor, row_count: tensor, num_classes: tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    pointers = logits + tl.minimum(row, row_count - 1)[:, None] * num_classes + column
    zeros = tl.zeros([ROWS, COLUMNS], tl.float32)
    maxima = zeros - float('inf')
    for start in range(0, num_classes, COLUMNS):
        mask = start + column < num_classes
        score = tl.load(pointers + start, mask=mask, other=0).to(tl.float32)
        maxima = tl.where(mask & (score > maxima), score, maxima)
    maximum = tl.max(maxima, 1)
    totals = zeros
    for start in range(0, num_classes, COLUMNS):
        mask = start + column < num_classes
        score = tl.load(pointers + start, mask=mask, other=0).to(tl.float32)
        totals += tl.where(mask, tl.exp(score - maximum[:, None]), zeros)
    tl.store(normalizers + 2 * row, maximum, mask=row < row_count)
    tl.store(normalizers + 2 * row + 1, tl.log(tl.sum(totals, 1)), mask=row < row_count)


def compute_row_normalizers(logits: Tensor) -> Tensor:
    row_count, num_classes = logits.shape
    normalizers = logits.new_empty((row_count, 1, 2), dtype=torch.float32)
    grid_size = count_blocks(row_count, ROWS)
    arguments = logits, normalizers, row_count, num_classes
    launch_kernel(_compute_row_normalizers, grid_size, *arguments, ROWS=ROWS, COLUMNS=COLUMNS)
    return normalizers
