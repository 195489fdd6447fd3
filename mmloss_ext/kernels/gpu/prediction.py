"""The argmax of resized logits, and the pixel counts of each class, in Triton.

The source positions are computed in the kernel, so a new image size needs no lookup table.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..resize_plan import ResizePlan
from .counting import count_true, get_block_indices
from .runtime import (
    cast_to_supported_dtype,
    count_blocks,
    device_function,
    kernel,
    launch_kernel,
    require_int32,
)

PREDICTION_BLOCK, COUNT_BLOCK = 256, 1024


@device_function
def _compute_taps(
    index: tensor, scale: tensor, offset: tensor, size: tensor, IS_RESIZED: tl.constexpr
) -> tuple:
    """The two source indices of an output index, and the weight of the second."""
    position = index.to(tl.float32)
    lower = index
    if IS_RESIZED:
        zeros = position * 0.0
        position = tl.math.fma(zeros + scale, position + offset, zeros - offset)
        position = tl.where(position > zeros, position, zeros)
        lower = tl.minimum(position.to(tl.int32), size - 1)
    return lower, tl.minimum(lower + 1, size - 1), position - lower.to(tl.float32)


@device_function
def _blend_values(first: tensor, second: tensor, fraction: tensor) -> tensor:
    return tl.math.fma(1.0 - fraction, first, fraction * second)


@device_function
def _interpolate_corners(
    top_left: tensor, top_right: tensor, bottom_left: tensor, bottom_right: tensor,
    y_fraction: tensor, x_fraction: tensor,
) -> tensor:  # fmt: skip
    """Computes in float32 and rounds to the dtype of the corners, as torch's kernel does."""
    top = _blend_values(top_left.to(tl.float32), top_right.to(tl.float32), x_fraction)
    bottom = _blend_values(bottom_left.to(tl.float32), bottom_right.to(tl.float32), x_fraction)
    return _blend_values(top, bottom, y_fraction).to(top_left.dtype)


@device_function
def _sample_plane(
    plane: tensor, width: tensor, y0: tensor, y1: tensor, y_fraction: tensor,
    x0: tensor, x1: tensor, x_fraction: tensor, IS_RESIZED: tl.constexpr,
) -> tensor:  # fmt: skip
    value = tl.load(plane + (y0 * width + x0))
    if IS_RESIZED:
        top_right = tl.load(plane + (y0 * width + x1))
        bottom_left = tl.load(plane + (y1 * width + x0))
        bottom_right = tl.load(plane + (y1 * width + x1))
        value = _interpolate_corners(
            value, top_right, bottom_left, bottom_right, y_fraction, x_fraction
        )
    return value


@kernel
def _predict_classes(
    logits: tensor, classes: tensor, class_count: tensor, pixel_count: tensor, output_width: tensor,
    height: tensor, y_scale: tensor, y_offset: tensor, y_start: tensor, y_step: tensor,
    crop_height: tensor, crop_y_scale: tensor, crop_y_offset: tensor,
    width: tensor, x_scale: tensor, x_offset: tensor, x_start: tensor, x_step: tensor,
    crop_width: tensor, crop_x_scale: tensor, crop_x_offset: tensor,
    HAS_FIRST: tl.constexpr, HAS_SECOND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`HAS_FIRST` and `HAS_SECOND` say which resizes change the size. torch copies in the others.

    An output pixel has four corners in the crop, on the rows `t` and `b` and the columns `l` and
    `r`. Each of those has two source indices and a fraction.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pixel = tl.minimum(index, pixel_count - 1)  # so that no load needs a mask
    y, x = pixel // output_width, pixel % output_width
    top, bottom, yf = _compute_taps(y, crop_y_scale, crop_y_offset, crop_height, HAS_SECOND)
    left, right, xf = _compute_taps(x, crop_x_scale, crop_x_offset, crop_width, HAS_SECOND)
    t0, t1, tf = _compute_taps(y_start + y_step * top, y_scale, y_offset, height, HAS_FIRST)
    b0, b1, bf = _compute_taps(y_start + y_step * bottom, y_scale, y_offset, height, HAS_FIRST)
    l0, l1, lf = _compute_taps(x_start + x_step * left, x_scale, x_offset, width, HAS_FIRST)
    r0, r1, rf = _compute_taps(x_start + x_step * right, x_scale, x_offset, width, HAS_FIRST)
    maximum = tl.full([BLOCK], float('-inf'), tl.float32)
    winner = tl.zeros([BLOCK], tl.int32)
    for c in range(class_count):
        plane = logits + c * height * width
        sample = _sample_plane(plane, width, t0, t1, tf, l0, l1, lf, HAS_FIRST)
        if HAS_SECOND:
            top_right = _sample_plane(plane, width, t0, t1, tf, r0, r1, rf, HAS_FIRST)
            bottom_left = _sample_plane(plane, width, b0, b1, bf, l0, l1, lf, HAS_FIRST)
            bottom_right = _sample_plane(plane, width, b0, b1, bf, r0, r1, rf, HAS_FIRST)
            sample = _interpolate_corners(sample, top_right, bottom_left, bottom_right, yf, xf)
        value = sample.to(tl.float32)
        is_nan = tl.where(maximum == maximum, 0, 1) == 1  # in Triton 2.1, NaN != NaN is false
        is_kept = is_nan | (maximum >= value)
        winner = tl.where(is_kept, winner, c)
        maximum = tl.where(is_kept, maximum, value)
    tl.store(classes + index, winner.to(tl.int64), mask=index < pixel_count)


def predict_classes(logits: Tensor, plan: ResizePlan) -> Tensor:
    require_int32(logits.numel(), 'logits')
    classes = logits.new_empty(plan.second.size, dtype=torch.int64)
    pixel_count = require_int32(classes.numel(), 'pixels')
    source = cast_to_supported_dtype(logits).contiguous()
    arguments = [source, classes, len(logits), pixel_count, classes.shape[1]]
    for axis, crop in enumerate((plan.rows, plan.columns)):
        size = logits.shape[1 + axis]
        arguments += size, *plan.first.compute_mapping(axis, size), crop.start, crop.step
        arguments += len(crop), *plan.second.compute_mapping(axis, len(crop))
    has_first, has_second = plan.get_resize_flags(logits)
    launch_kernel(
        _predict_classes, count_blocks(pixel_count, PREDICTION_BLOCK), *arguments,
        HAS_FIRST=has_first, HAS_SECOND=has_second, BLOCK=PREDICTION_BLOCK, enable_fp_fusion=False,
    )  # fmt: skip
    return classes


@device_function
def _add_class_counts(counts: tensor, classes: tensor, mask: tensor, class_count: tensor) -> None:
    """A block of an image has few classes, so the loop visits only those that are present."""
    is_counted = mask & (classes >= 0) & (classes < class_count)
    pending = tl.where(is_counted, classes.to(tl.int32), class_count)
    current = tl.min(pending, 0)
    while current < class_count:
        tl.atomic_add(counts + current, count_true(pending == current), sem='relaxed')
        pending = tl.where(pending == current, class_count, pending)
        current = tl.min(pending, 0)


@kernel
def _count_class_pixels(
    predictions: tensor, labels: tensor, counts: tensor, size: tensor, class_count: tensor,
    ignore_index: tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, in_bounds = get_block_indices(tl.program_id(0), size, BLOCK)
    prediction = tl.load(predictions + index, mask=in_bounds, other=0)
    label = tl.load(labels + index, mask=in_bounds, other=0)
    is_valid = in_bounds & (label != ignore_index)
    _add_class_counts(counts, label, is_valid & (prediction == label), class_count)
    _add_class_counts(counts + class_count, prediction, is_valid, class_count)
    _add_class_counts(counts + 2 * class_count, label, is_valid, class_count)


def count_class_pixels(
    predictions: Tensor, labels: Tensor, class_count: int, ignore_index: int
) -> Tensor:
    size = require_int32(len(labels), 'pixels')
    counts = labels.new_zeros(3, class_count, dtype=torch.int32)
    maps = predictions.contiguous(), labels.contiguous()
    arguments = *maps, counts, size, class_count, ignore_index
    grid_size = count_blocks(size, COUNT_BLOCK)
    launch_kernel(_count_class_pixels, grid_size, *arguments, BLOCK=COUNT_BLOCK)
    return counts
