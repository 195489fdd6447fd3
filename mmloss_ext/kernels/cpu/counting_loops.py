"""Single-pass kernels over labels and scores."""

import numpy as np

from . import simd


@simd.kernel
def encode_labels(
    labels: np.ndarray, num_classes: int, ignore_index: int,
    classes: np.ndarray, mask: np.ndarray, counts: np.ndarray,
) -> None:  # fmt: skip
    """`counts` receives the number of valid labels and the number of out-of-range labels."""
    valid_count = unignored_count = 0
    for i in range(len(labels)):
        label = np.int64(labels[i])
        is_valid = (label != ignore_index) & (label >= 0) & (label < num_classes)
        classes[i], mask[i] = label if is_valid else -1, is_valid
        valid_count += is_valid
        unignored_count += label != ignore_index
    counts[0], counts[1] = valid_count, unignored_count - valid_count


@simd.kernel
def select_above(scores: np.ndarray, valid: np.ndarray, threshold: float, mask: np.ndarray) -> int:
    selected_count = 0
    for i in range(len(scores)):
        mask[i] = valid[i] & (not scores[i] <= threshold)
        selected_count += mask[i]
    return selected_count


@simd.kernel
def collect_candidates(
    scores: np.ndarray, valid: np.ndarray, mask: np.ndarray, threshold: float, output: np.ndarray
) -> int:
    """Copy the valid, unselected scores from `threshold` up. `output` has one extra element."""
    count = 0
    for i in range(len(scores)):
        output[np.uint64(count)] = scores[i]
        count += valid[i] & (not mask[i]) & (scores[i] >= threshold)
    return count


@simd.kernel
def select_ties(
    scores: np.ndarray, valid: np.ndarray, threshold: float, tie_count: int, mask: np.ndarray
) -> None:
    for i in range(len(scores)):
        if scores[i] == threshold and valid[i]:
            if tie_count <= 0:
                return
            mask[i] = True
            tie_count -= 1


@simd.inline
def _clamp_group(group: float, count: int) -> np.uint64:
    """Map any group outside the lookup table to `count`."""
    return min(np.uint64(np.int64(group)), np.uint64(count))


@simd.kernel
def sum_by_group(values: np.ndarray, groups: np.ndarray, sums: np.ndarray) -> None:
    """Adjacent elements mostly share a group. Four accumulators let their additions overlap."""
    for row in range(groups.shape[0]):
        for i in range(groups.shape[1]):
            sums[row, i & 3, _clamp_group(groups[row, i], sums.shape[2] - 1)] += values[row, i]


@simd.kernel
def gather_by_group(tables: np.ndarray, groups: np.ndarray, values: np.ndarray) -> None:
    """The last entry of each table is the value for out-of-range groups."""
    for row in range(groups.shape[0]):
        for i in range(groups.shape[1]):
            values[row, i] = tables[row, _clamp_group(groups[row, i], tables.shape[1] - 1)]


RADIX = 2**11


@simd.inline
def _get_digit(key: int, digit_index: int) -> np.uint64:
    return np.uint64((((key >> 32) + 2**31) >> (11 * digit_index)) & (RADIX - 1))


@simd.inline
def _to_ordered_int(bits: int) -> np.int32:
    """Map the bits of a float to an integer with the same ordering."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@simd.kernel
def pack_sort_keys(
    bits: np.ndarray, flags: np.ndarray, weights: np.ndarray, keys: np.ndarray
) -> tuple[int, float]:
    """Pack each element's score, index and flag into a key, from the high bits to the low bits.

    Elements of weight 0, and those that rank after the last flagged one, are omitted. Returns the
    key count and the total flagged weight.
    """
    lowest, flagged = np.int32(2**31 - 1), 0.0
    for i in range(len(bits)):
        if flags[i] and weights[i] != 0:
            lowest = min(lowest, _to_ordered_int(bits[i]))
            flagged += weights[i]
    lowest = lowest if flagged else np.int32(-(2**31))
    count = 0
    for i in range(len(bits)):
        ordered = _to_ordered_int(bits[i])
        keys[np.uint64(count)] = (~np.int64(ordered) << 32) | (i << 1) | flags[i]
        count += (weights[i] != 0) & (ordered >= lowest)
    return count, flagged


@simd.kernel
def sort_by_score(keys: np.ndarray, output: np.ndarray, starts: np.ndarray) -> None:
    """A stable radix sort by the upper 32 bits of `keys`, into `output`. It overwrites `keys`.

    NumPy's sort is as fast only with AVX-512, and otherwise takes four times as long.
    """
    for key in keys:
        for digit_index in range(3):
            starts[digit_index, _get_digit(key, digit_index)] += 1
    for digit_index in range(3):
        total = 0
        for digit in range(RADIX):
            starts[digit_index, digit], total = total, total + starts[digit_index, digit]
    for digit_index in range(3):
        for key in keys:
            digit = _get_digit(key, digit_index)
            output[starts[digit_index, digit]] = key
            starts[digit_index, digit] += 1
        keys, output = output, keys


@simd.kernel
def accumulate_in_order(keys: np.ndarray, weights: np.ndarray, cumulative: np.ndarray) -> None:
    flagged = others = 0.0
    for key in keys:
        i = np.uint64((key & 0xFFFFFFFF) >> 1)
        cumulative[i, 0], cumulative[i, 1] = flagged, others
        flagged_weight = weights[i] * (key & 1)
        flagged += flagged_weight
        others += weights[i] - flagged_weight
