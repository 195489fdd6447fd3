"""Element-wise formulas as a sequence of torch operations."""

from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from ..constants import get_constant
from ..operand_layout import InputView, OperandLayout
from ..program import Program
from .plan import Plan

_SHORT_ROW_LENGTH = 16  # broadcasting along many shorter rows is slow on a CPU


_get_plan = cache(Plan)


@lru_cache(maxsize=1024)
def _get_mask(shape: torch.Size) -> int:
    """The broadcast mask: one bit per dimension of size greater than 1."""
    return sum(1 << k for k, size in enumerate(shape) if size > 1)


def interpret_program(
    program: Program, inputs: Sequence[Tensor | float], shape: tuple, first_writable: int = 0
) -> list[Tensor]:
    """Compute the outputs, expanded to `shape`. Each input is 0-d or has the rank of `shape`.

    The outputs from index `first_writable` on are new tensors, which the caller may modify.
    """
    device = next(x.device for x in inputs if not isinstance(x, float))
    specs = [(0, None) if isinstance(x, float) else (_get_mask(x.shape), x.dtype) for x in inputs]
    plan = _get_plan(program, device, *specs)
    outputs = plan.run(
        *[get_constant(x, plan.dtype, device) if isinstance(x, float) else x for x in inputs]
    )
    for k, output in enumerate(outputs):
        if not (plan.is_new[k] and output.shape == shape):
            expanded = output.expand(shape)
            outputs[k] = expanded.clone() if k >= first_writable else expanded
    return outputs


def _create_view(
    tensor: Tensor, view: InputView, matrix_stride: int, shape: tuple[int, ...]
) -> Tensor:
    strides = (matrix_stride, view.row_stride, view.column_stride)[-len(shape) :]
    sizes = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + view.offset)


def _transpose_operand(operand: Tensor | float) -> Tensor | float:
    """A third dimension avoids torch's blocked transpose, which is slow on short rows."""
    return operand.mT[None].contiguous()[0] if isinstance(operand, Tensor) else operand


def evaluate_formula(
    layout: OperandLayout, tensors: Sequence[Tensor], scalars: tuple[float, ...]
) -> tuple[Tensor | None, Tensor | None]:
    row_count, column_count = layout.row_count, layout.column_count
    is_batched = layout.matrix_count > 1
    shape = (layout.matrix_count,) * is_batched + (row_count, column_count)
    operands = [
        scalars[view.source]
        if view.access == 'scalar'
        else _create_view(tensors[view.source], view, matrix_stride, shape)
        for view, matrix_stride in zip(layout.views, layout.matrix_strides, strict=True)
    ]
    has_short_rows = tensors[0].is_cpu and column_count < _SHORT_ROW_LENGTH < row_count // 256
    is_transposed = has_short_rows and any(view.access == 'strided' for view in layout.views)
    if is_transposed:
        operands, shape = (
            list(map(_transpose_operand, operands)),
            (*shape[:-2], column_count, row_count),
        )
    is_stacked = layout.stored_count > 1  # stacking copies the outputs
    first_writable = len(layout.program.outputs) if is_stacked else int(layout.is_summed)
    outputs = interpret_program(layout.program, operands, shape, first_writable)
    total = outputs.pop(0).sum() if layout.is_summed else None
    if not outputs:
        return total, None
    planes = torch.stack(outputs) if is_stacked else outputs[0]
    return total, (planes.mT if is_transposed else planes).reshape(layout.shape)
