"""The argmax of resized logits, and the pixel counts of each class, on the CPU."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..eager import prediction as eager
from ..resize_plan import Resize, ResizePlan
from . import prediction_loops as loops
from .counting import to_array
from .prediction_loops import AxisTaps
from .threads import run_in_parallel
from .vector_type import WIDTH

_TILE_SIZE = 4096  # floats in a line, so that the lines of a tile stay in the cache


def _compute_taps(resize: Resize, axis: int, source_size: int, uses_fma: bool) -> AxisTaps:
    scale, offset = resize.compute_mapping(axis, source_size)
    products = scale * (np.arange(resize.size[axis]) + offset)  # exact in float64
    positions = (products if uses_fma else products.astype(np.float32)) - offset
    positions = positions.astype(np.float32).clip(min=0)
    lower = positions.astype(np.int64).clip(max=source_size - 1)
    fractions = (positions - lower).astype(np.float32).clip(max=1)
    indices = np.stack([lower, (lower + 1).clip(max=source_size - 1)], 1)
    return AxisTaps(indices, np.stack([1 - fractions, fractions], 1))


@cache
def _has_fused_positions() -> bool:
    """Whether this build of torch computes source positions with a fused multiply-add."""
    resize, parities = Resize((1, 150), False), torch.arange(37, device='cpu') % 2
    indices, weights = _compute_taps(resize, 1, len(parities), uses_fma=True)
    resized = resize.apply(parities.float().view(1, 1, 1, -1))
    return np.array_equal(resized.numpy().ravel(), (indices % 2 * weights).sum(1))


def _plan_axis(
    plan: ResizePlan, axis: int, source_size: int, is_resized_twice: bool
) -> tuple[AxisTaps, AxisTaps]:
    """Return the taps of the cropped first resize, and those of the last resize."""
    crop, uses_fma = (plan.rows, plan.columns)[axis], _has_fused_positions()
    kept = np.arange(crop.start, crop.stop, crop.step)
    first = AxisTaps(*(x[kept] for x in _compute_taps(plan.first, axis, source_size, uses_fma)))
    last = _compute_taps(plan.second, axis, len(crop), uses_fma) if is_resized_twice else first
    return first, last


def predict_classes(logits: Tensor, plan: ResizePlan) -> Tensor:
    """torch computes the rare cases: it rounds to half precision, and turns infinity into NaN."""
    if logits.dtype != torch.float32 or not logits.sum().isfinite():
        return eager.predict_classes(logits, plan)
    source, (height, width) = to_array(logits), plan.second.size
    _, is_resized_twice = plan.get_resize_flags(logits)
    inner_rows, rows = _plan_axis(plan, 0, logits.shape[1], is_resized_twice)
    inner_columns, columns = _plan_axis(plan, 1, logits.shape[2], is_resized_twice)
    inputs = source, is_resized_twice, inner_rows, inner_columns, rows, columns
    depth = -(-len(logits) // WIDTH) * WIDTH
    tile_width = max(_TILE_SIZE // depth, WIDTH)
    line_size = depth * max(logits.shape[2], len(plan.columns), width)
    classes = torch.empty(height, width, dtype=torch.int64, device='cpu')

    def process_tiles(start: int, stop: int) -> None:
        lines = torch.empty(5, line_size, dtype=torch.float32, device='cpu').numpy()  # aligned
        for begin in range(start * tile_width, stop * tile_width, tile_width):
            end = min(begin + tile_width, width)
            loops.predict_tile(*inputs, begin, end, depth, lines, np.full(5, -1), classes.numpy())

    run_in_parallel(process_tiles, -(-width // tile_width), height * width * depth // WIDTH)
    return classes


def count_class_pixels(
    predictions: Tensor, labels: Tensor, class_count: int, ignore_index: int
) -> Tensor:
    arrays = to_array(predictions), to_array(labels)

    def count_range(start: int, stop: int) -> np.ndarray:
        counts = np.zeros((4, 3, class_count + 1), np.int64)
        loops.count_class_pixels(*(x[start:stop] for x in arrays), ignore_index, counts)
        return counts

    counts = np.concatenate(run_in_parallel(count_range, len(labels), len(labels)))
    return torch.from_numpy(counts.sum(0)[:, :-1])
