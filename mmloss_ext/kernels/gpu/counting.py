"""Label encoding, histograms and table lookups in Triton."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..layout import get_class_dtype
from .runtime import cast_to_supported_dtype, count_blocks, device_function, kernel, launch_kernel
from .vectors import VECTOR_SIZE, are_aligned, get_bounds_mask, get_pointers, store_block

BLOCK = 1024


@device_function
def get_block_indices(block: tensor, size: tensor, BLOCK: tl.constexpr) -> tuple:
    index = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index, index < size


@device_function
def count_true(mask: tensor) -> tensor:
    return tl.sum(mask.to(tl.int32), 0)


@kernel
def _encode_labels(
    labels: tensor, classes: tensor, valid: tensor, counts: tensor, size: tensor,
    vector_size: tensor, num_classes: tensor, ignore_index: tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * BLOCK
    for IS_VECTOR in tl.static_range(2):
        if (start + BLOCK <= vector_size) == IS_VECTOR:
            index = start + tl.arange(0, BLOCK)
            mask = get_bounds_mask(index, size, IS_VECTOR)
            label = tl.load(get_pointers(labels, index, IS_VECTOR), mask=mask, other=0).to(tl.int64)
            unignored = mask & (label != ignore_index)
            is_valid = unignored & (label >= 0) & (label < num_classes)
            store_block(classes, index, tl.where(is_valid, label, -1), mask, IS_VECTOR)
            store_block(valid, index, is_valid, mask, IS_VECTOR)
            block_counts = counts + tl.program_id(0)
            tl.store(block_counts, count_true(is_valid))
            tl.store(block_counts + tl.num_programs(0), count_true(unignored != is_valid))


def encode_labels(
    labels: Tensor, num_classes: int, ignore_index: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    size = labels.numel()
    grid_size = count_blocks(size, BLOCK)
    labels = labels.contiguous()
    classes = torch.empty_like(labels, dtype=get_class_dtype(num_classes))
    valid = torch.empty_like(labels, dtype=torch.bool)
    counts = labels.new_empty((2, grid_size) if grid_size > 1 else (2,), dtype=torch.int64)
    vector_size = size if are_aligned([labels]) else 0
    arguments = labels, classes, valid, counts, size, vector_size, num_classes, ignore_index
    warp_count = BLOCK // (32 * VECTOR_SIZE)
    launch_kernel(_encode_labels, grid_size, *arguments, BLOCK=BLOCK, num_warps=warp_count)
    return classes, valid, counts.sum(1) if grid_size > 1 else counts


@device_function
def _load_groups(groups: tensor, length: tensor, count: tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's row, flat indices, bounds mask, groups, and mask of the groups in range."""
    blocks_per_row = ((length + BLOCK - 1) // BLOCK).to(tl.int32)
    row = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    column, in_bounds = get_block_indices(tl.program_id(0) % blocks_per_row, length, BLOCK)
    index = row * length + column
    group = tl.load(groups + index, mask=in_bounds, other=0).to(tl.int32)
    return row, index, in_bounds, group, in_bounds & (group >= 0) & (group < count)


@kernel
def _sum_by_group(
    values: tensor, groups: tensor, sums: tensor, length: tensor, count: tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _row, index, in_bounds, group, in_range = _load_groups(groups, length, count, BLOCK)
    value = tl.load(values + index, mask=in_bounds, other=0).to(tl.float32)
    block_sums = sums + tl.program_id(0).to(tl.int64) * count
    # A block of an image has few classes, so the loop covers only their range.
    lowest = tl.min(tl.where(in_range, group, count), 0)
    for g in range(lowest, tl.max(tl.where(in_range, group, -1), 0) + 1):
        tl.store(block_sums + g, tl.sum(tl.where(group == g, value, 0.0), 0))


def sum_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    row_count, length = groups.shape
    sums = values.new_zeros(row_count, count_blocks(length, BLOCK), count, dtype=torch.float32)
    values = cast_to_supported_dtype(values).contiguous()
    arguments = values, groups.contiguous(), sums, length, count
    launch_kernel(_sum_by_group, row_count * sums.shape[1], *arguments, BLOCK=BLOCK)
    return sums.sum(1)


@kernel
def _gather_by_group(
    tables: tensor, groups: tensor, values: tensor, length: tensor, count: tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, index, in_bounds, group, in_range = _load_groups(groups, length, count, BLOCK)
    value = tl.load(tables + row * count + group, mask=in_range, other=0)
    tl.store(values + index, value, mask=in_bounds)


def gather_by_group(tables: Tensor, groups: Tensor) -> Tensor:
    row_count, length = groups.shape
    values = tables.new_empty(groups.shape, dtype=torch.float32)
    arguments = tables.float().contiguous(), groups.contiguous(), values, length, tables.shape[1]
    grid_size = row_count * count_blocks(length, BLOCK)
    launch_kernel(_gather_by_group, grid_size, *arguments, BLOCK=BLOCK)
    return values
