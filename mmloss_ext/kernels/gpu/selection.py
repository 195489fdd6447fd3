"""Top-k selection without a sort: a radix select on the two 16-bit digits of a score.

Digits of this width distribute the atomic additions of the histograms over many addresses.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from . import runtime
from .counting import count_true, get_block_indices
from .runtime import count_blocks, device_function, kernel, launch_kernel

BITS = 10  # log2 of the block size
_SEARCH_CONFIG = {'BITS': 12, 'num_warps': 8}
BINS = 1 << 16


@device_function
def _compute_digits(
    scores: tensor, valid: tensor, size: tensor, threshold: tensor, BITS: tl.constexpr
) -> tuple:
    """The digits increase as the score decreases. Both are 0 for a score above `threshold`."""
    index, in_bounds = get_block_indices(tl.program_id(0), size, 1 << BITS)
    is_valid = in_bounds & (tl.load(valid + index, mask=in_bounds, other=0) != 0)
    score = tl.load(scores + index, mask=in_bounds, other=0).to(tl.float32)
    bits = tl.abs(score).to(tl.int32, bitcast=True)
    is_ranked = score <= threshold
    high = tl.where(score < 0, 32768 + (bits >> 16), 32767 - (bits >> 16))
    low = tl.where(score < 0, bits & 65535, 65535 - (bits & 65535))
    return index, is_valid, is_ranked, tl.where(is_ranked, high, 0), tl.where(is_ranked, low, 0)


@kernel
def _count_digit(
    scores: tensor, valid: tensor, size: tensor, threshold: tensor, counts: tensor, kth: tensor,
    IS_LOW: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    _index, active, _is_ranked, digit, low = _compute_digits(scores, valid, size, threshold, BITS)
    if IS_LOW:
        active = active & (digit == tl.load(kth))
        digit = low
    # The contended bins, of scores above the threshold and of zero losses, get one atomic each.
    last = tl.max(tl.where(active, digit, 0), 0)
    first_count = count_true(active & (digit == 0))
    last_count = count_true(active & (digit == last))
    if first_count > 0:
        tl.atomic_add(counts, first_count, sem='relaxed')
    if last > 0:
        tl.atomic_add(counts + last, last_count, sem='relaxed')
    others = active & (digit > 0) & (digit < last)
    tl.atomic_add(counts + digit, others.to(tl.int32), mask=others, sem='relaxed')


@device_function
def _search_prefix_sum(counts: tensor, target_count: tensor, BITS: tl.constexpr) -> tuple:
    """The bin in which the prefix sum reaches `target_count`, and the count needed from it."""
    indices = tl.arange(0, 1 << BITS)
    bin_index = target_count * 0
    step = bin_index + (1 << BITS)
    for _bit in range(BITS):
        step = step >> 1
        prefix_sum = tl.sum(tl.where(indices < bin_index + step, counts, 0), 0)
        bin_index = tl.where(prefix_sum < target_count, bin_index + step, bin_index)
    return bin_index, target_count - tl.sum(tl.where(indices < bin_index, counts, 0), 0)


@kernel
def _find_threshold(
    counts: tensor, target_count: tensor, kth: tensor, BINS: tl.constexpr, BITS: tl.constexpr
) -> None:
    """`_search_prefix_sum` over a whole histogram, one chunk at a time."""
    requested = tl.load(target_count)
    remaining = tl.where(requested < 2147483647, requested, 2147483647).to(tl.int32)
    chunk_start, chunk_target = remaining * 0, remaining
    for start in range(0, BINS, 1 << BITS):
        chunk_start = tl.where(remaining > 0, start, chunk_start)
        chunk_target = tl.where(remaining > 0, remaining, chunk_target)
        remaining -= tl.sum(tl.load(counts + start + tl.arange(0, 1 << BITS)), 0)
    chunk = tl.load(counts + chunk_start + tl.arange(0, 1 << BITS))
    bin_index, remainder = _search_prefix_sum(chunk, chunk_target, BITS)
    tl.store(kth, chunk_start + bin_index)
    tl.store(kth + 1, remainder)


@kernel
def _mark_selected(
    scores: tensor, valid: tensor, size: tensor, threshold: tensor, kth: tensor, ties: tensor,
    selected: tensor, selected_count: tensor, COUNTS_TIES: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Count each block's ties with the k-th score or, given those counts, store the mask."""
    index, is_valid, is_ranked, high, low = _compute_digits(scores, valid, size, threshold, BITS)
    kth_high, kth_low, target_count = tl.load(kth), tl.load(kth + 2), tl.load(kth + 3)
    is_tie = is_valid & is_ranked & (high == kth_high) & (low == kth_low)
    if COUNTS_TIES:
        tl.store(ties + tl.program_id(0), count_true(is_tie))
    else:
        indices, last_tie = tl.arange(0, 1 << BITS), target_count * 0 - 1
        if tl.load(ties + tl.program_id(0)) > 0:
            for start in range(0, tl.program_id(0), 1 << BITS):
                earlier = start + indices < tl.program_id(0)
                target_count -= tl.sum(tl.load(ties + start + indices, mask=earlier, other=0), 0)
            if target_count > 0:
                last_tie, _remainder = _search_prefix_sum(is_tie.to(tl.int32), target_count, BITS)
        ranks_higher = (high < kth_high) | ((high == kth_high) & (low < kth_low))
        is_selected = is_valid & (ranks_higher | (is_ranked == 0))
        is_selected = is_selected | (is_tie & (indices <= last_tie))
        tl.store(selected + index, is_selected, mask=index < size)
        tl.atomic_add(selected_count, count_true(is_selected), sem='relaxed')


def select_hardest(
    scores: Tensor, valid: Tensor, count: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    size = runtime.require_int32(scores.numel(), 'scores')
    grid_size = count_blocks(size, 1 << BITS)
    zeros = scores.new_zeros(2 * BINS + 5 + grid_size, dtype=torch.int32)
    high_bins, low_bins, kth, selected_count, ties = zeros.split([BINS, BINS, 4, 1, grid_size])
    scores = runtime.cast_to_supported_dtype(scores).contiguous()
    inputs = scores, valid.contiguous(), size, float(threshold)
    # `kth` holds each digit of the k-th score, and how many with that digit are selected.
    for is_low, counts, target in (False, high_bins, count), (True, low_bins, kth[1:]):
        launch_kernel(_count_digit, grid_size, *inputs, counts, kth, IS_LOW=is_low, BITS=BITS)
        digit = kth[2:] if is_low else kth
        launch_kernel(_find_threshold, 1, counts, target, digit, BINS=BINS, **_SEARCH_CONFIG)
    selected = valid.new_empty(scores.shape)
    arguments = *inputs, kth, ties, selected, selected_count
    for counts_ties in True, False:
        launch_kernel(_mark_selected, grid_size, *arguments, COUNTS_TIES=counts_ties, BITS=BITS)
    return selected, selected_count[0]
