"""Small CPU inputs that select the same compiled kernels as a given call of a primitive.

Each function of `INPUT_FACTORIES` takes a random generator and the arguments of that call. The
inputs are aligned and span several Triton blocks, the last of which is partial. So they run both
the vector path and the scalar path of a kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from .eager.formula import interpret_program
from .expr import sort_topologically
from .layout import get_per_pixel_flags, has_large_cells, is_resized
from .operand_layout import OperandLayout
from .program import Program
from .resize_plan import Resize, ResizePlan

_ROWS, _COLUMNS, _LENGTH = 40, 29, 2500
_IMAGES, _CLASSES, _OUTPUT_SIZE = 2, 5, (10, 26)
_LARGE_CELL_SOURCE, _SMALL_CELL_SOURCE = (2, 3), (11, 24)


def _sample_values(
    rng: Generator, shape: Sequence[int], dtype: torch.dtype, integer_fraction: float = 0
) -> Tensor:
    """Most values are in [0, 1], like probabilities and weights; a quarter are in [-2, 3]."""
    values, range_noise, type_noise = torch.rand(3, *shape, generator=rng, dtype=torch.float32)
    values = torch.where(range_noise < 0.25, 5 * values - 2, values)
    integers = torch.randint(-dtype.is_signed, 3, tuple(shape), generator=rng)
    is_integer = type_noise < (integer_fraction if dtype.is_floating_point else 1)
    return torch.where(is_integer, integers, values).to(dtype)


def _sample_groups(rng: Generator, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.randint(-dtype.is_signed, _CLASSES, tuple(shape), generator=rng).to(dtype)


def _sample_operand(rng: Generator, program: Program, index: int, dtype: torch.dtype) -> Tensor:
    """If the formula compares input `index` for equality, half of its values are integers."""
    equalities = [node for node in sort_topologically(program.outputs) if node.op in ('==', '!=')]
    is_compared = any(x.op == 'input' and x.value == index for y in equalities for x in y.args)
    return _sample_values(rng, (_ROWS, _COLUMNS), dtype, 0.5 if is_compared else 0)


def _sample_pixels(rng: Generator, logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    size = _OUTPUT_SIZE
    if is_resized(logits, classes):
        size = _LARGE_CELL_SOURCE if has_large_cells(logits, classes) else _SMALL_CELL_SOURCE
    logits = _sample_values(rng, (_IMAGES, _CLASSES, *size), logits.dtype)
    return logits, _sample_groups(rng, (_IMAGES, *_OUTPUT_SIZE), classes.dtype)


def _sample_pixel_map(rng: Generator, dtype: torch.dtype) -> Tensor:
    return _sample_values(rng, (_IMAGES, *_OUTPUT_SIZE), torch.float32, 0.3).relu_().to(dtype)


def _replace_unstable_elements(program: Program, inputs: Sequence[Tensor | float]) -> None:
    """Overwrite the elements outside the formula's domain or near a discontinuity, in place."""
    doubles = [x.double() if isinstance(x, Tensor) else x for x in inputs]
    single = torch.stack(interpret_program(program, inputs, (_ROWS, _COLUMNS)))
    double = torch.stack(interpret_program(program, doubles, (_ROWS, _COLUMNS)))
    is_stable = ((double.abs() < 100) & single.double().isclose(double, 2e-5, 2e-6)).all(0)
    for values in inputs:
        if isinstance(values, Tensor) and values.ndim and is_stable.any():
            values[~is_stable] = values[is_stable][0]


def _create_formula_inputs(
    rng: Generator, layout: OperandLayout, tensors: Sequence[Tensor], scalars: Sequence[float]
) -> tuple:
    stride = len(layout.views) + 1  # the inputs are interleaved, each at its own offset
    buffers = [torch.full((_ROWS * stride * (_COLUMNS + 1),), 1.5).to(x.dtype) for x in tensors]
    views = list(layout.views)
    inputs: list[Tensor | float] = [0.75] * len(views)
    for k, view in enumerate(layout.views):
        if view.access == 'single':
            inputs[k] = buffers[view.source][0]
        elif view.access != 'scalar':
            offset, step = k + 1, stride
            if view.source in layout.vector_sources:
                offset, step = view.offset, 1 if layout.vector_axis == 'elements' else 4
            strides = step * (_COLUMNS + (view.access == 'strided')), step
            views[k] = view._replace(offset=offset, row_stride=strides[0], column_stride=step)
            values = buffers[view.source].as_strided((_ROWS, _COLUMNS), strides, offset)
            inputs[k] = values.copy_(_sample_operand(rng, layout.program, k, values.dtype))
    _replace_unstable_elements(layout.program, inputs)
    matrix_count = 2 if layout.matrix_count > 1 else 1
    row_count = _ROWS // matrix_count
    layout = replace(
        layout,
        views=views,
        row_count=row_count,
        column_count=_COLUMNS,
        shape=(layout.stored_count, matrix_count, row_count, _COLUMNS),
        matrix_count=matrix_count,
        matrix_strides=[row_count * x.row_stride for x in views],
    )
    return layout, buffers, (0.75,) * len(scalars)


def _create_channel_inputs(
    rng: Generator, program: Program, operands: Sequence[Tensor | float], *options: int
) -> tuple:
    inputs: list[Tensor | float] = [0.75] * len(operands)
    for k, (x, per_pixel) in enumerate(zip(operands, get_per_pixel_flags(operands), strict=True)):
        if isinstance(x, Tensor):
            constant = torch.tensor(1.5).to(x.dtype)
            inputs[k] = _sample_operand(rng, program, k, x.dtype) if per_pixel else constant
    _replace_unstable_elements(program, inputs)

    def reshape_to_images(x: Tensor) -> Tensor:
        return x.reshape(2, 2, -1).repeat(1, 1, 2) if x.ndim else x.view(1, 1, 1)

    return program, [reshape_to_images(x) if isinstance(x, Tensor) else x for x in inputs], *options


def _create_softmax_inputs(rng: Generator, *arguments: Any) -> tuple:
    logits, classes, align_corners, with_sums, weight = arguments
    weight = None if weight is None else _sample_pixel_map(rng, weight.dtype)
    return *_sample_pixels(rng, logits, classes), align_corners, with_sums, weight


def _create_class_sum_inputs(rng: Generator, *arguments: Any) -> tuple:
    program, logits, classes, align_corners, maps, table, *options = arguments
    maps = [_sample_pixel_map(rng, values.dtype) for values in maps]
    table = _sample_values(rng, (_IMAGES, table.shape[1], _CLASSES), table.dtype)
    return program, *_sample_pixels(rng, logits, classes), align_corners, maps, table, *options


def _create_row_inputs(rng: Generator, logits: Tensor) -> tuple:
    return (4 * _sample_values(rng, (_ROWS, 5 * _COLUMNS), logits.dtype),)


def _create_label_inputs(rng: Generator, labels: Tensor, num_classes: int, ignored: int) -> tuple:
    candidates = torch.tensor([0, 1, num_classes - 1, num_classes, -1, ignored])
    indices = torch.randint(len(candidates), (_LENGTH,), generator=rng)
    return candidates[indices].to(labels.dtype), num_classes, ignored


def _create_selection_inputs(
    rng: Generator, scores: Tensor, valid: Tensor, count: Tensor, threshold: float
) -> tuple:
    coarse, fine, noise = torch.randint(16, (3, _LENGTH), generator=rng)
    tied_scores = (coarse / 4 - 1 + fine % 3 * 1e-4).to(scores.dtype)
    tied_scores[::97] = torch.nan
    return tied_scores, noise > 2, torch.tensor(_LENGTH // 2, dtype=count.dtype), 2.4


def _create_group_sum_inputs(rng: Generator, values: Tensor, groups: Tensor, count: int) -> tuple:
    values = _sample_values(rng, (2, _LENGTH), values.dtype)
    return values, _sample_groups(rng, values.shape, groups.dtype), _CLASSES - 1


def _create_gather_inputs(rng: Generator, tables: Tensor, groups: Tensor) -> tuple:
    tables = _sample_values(rng, (2, _CLASSES - 1), tables.dtype)
    return tables, _sample_groups(rng, (2, _LENGTH), groups.dtype)


def _create_distance_inputs(rng: Generator, _: Tensor, spacing: float, are_seeds: bool) -> tuple:
    values, noise = torch.rand(2, 3, _ROWS, _COLUMNS, generator=rng, dtype=torch.float32)
    squares = torch.zeros_like(values) if are_seeds else (40 * values - 20).relu()
    return torch.where(noise < 0.08, squares, torch.inf), 0.75, are_seeds


def _create_prediction_inputs(rng: Generator, logits: Tensor, plan: ResizePlan) -> tuple:
    """These logits and factors of 2 interpolate without rounding in any dtype, with many ties."""
    first, second = (1 + is_resized for is_resized in plan.get_resize_flags(logits))
    values = torch.randint(-1, 2, (_CLASSES, 24 // first, 30 // first), generator=rng)
    rows, columns = range(1, 22), range(27, 2, -1)
    size = second * len(rows), second * len(columns)
    plan = ResizePlan(Resize((24, 30), False), rows, columns, Resize(size, False))
    return values.to(logits.dtype), plan


def _create_pixel_count_inputs(rng: Generator, predictions: Tensor, *_: object) -> tuple:
    return *_sample_groups(rng, (2, _LENGTH), predictions.dtype), _CLASSES - 1, 2


INPUT_FACTORIES: dict[str, Callable[..., tuple]] = {
    'evaluate_formula': _create_formula_inputs,
    'evaluate_channels': _create_channel_inputs,
    'compute_softmax': _create_softmax_inputs,
    'sum_over_classes': _create_class_sum_inputs,
    'sum_onto_source': _create_class_sum_inputs,
    'compute_row_normalizers': _create_row_inputs,
    'encode_labels': _create_label_inputs,
    'select_hardest': _create_selection_inputs,
    'sum_by_group': _create_group_sum_inputs,
    'gather_by_group': _create_gather_inputs,
    'compute_axis_distances': _create_distance_inputs,
    'predict_classes': _create_prediction_inputs,
    'count_class_pixels': _create_pixel_count_inputs,
}
