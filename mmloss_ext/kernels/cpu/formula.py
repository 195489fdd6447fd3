"""Element-wise formulas on the CPU.

A vector runs along a row of the operand layout, or along a column if the rows are too short to
fill its lanes. That row or column is called a line.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from ..module_loader import format_function, import_template
from ..operand_layout import LAYOUT_CACHE_SIZE, OperandLayout
from ..program import Program
from .threads import run_in_parallel

_MIN_ROW_LENGTH = 6

# The index of a tensor or a scalar, its dtype, and its stride: 0, 1, or 2 for any other.
Access = tuple[int, torch.dtype | None, int]


def format_pointer(address: str, dtype: torch.dtype) -> str:
    scalar_type = str(dtype).removeprefix('torch.').replace('bool', 'uint8')
    return f'simd.cast_pointer({address}, np.{scalar_type})'


def _format_address(k: int, source: int, dtype: torch.dtype) -> str:
    """`geometry` holds an offset, a line stride and an element stride for each input and output."""
    offset = f'geometry[{3 * k}] + line * geometry[{3 * k + 1}] + index * geometry[{3 * k + 2}]'
    return f'{format_pointer(f"addresses[{source}]", dtype)}, {offset}'


def _format_load(k: int, source: int, dtype: torch.dtype | None, stride: int) -> str:
    if dtype is None:
        return f'x{k} = simd.broadcast(scalars[{source}])'
    address = _format_address(k, source, dtype)
    if stride == 0:
        return f'x{k} = simd.load_strided({address}, 1, 0)'
    if stride == 1:
        return f'x{k} = simd.load_first({address}, count)'
    # A constant count lets the compiler remove the bounds checks of a full block.
    load = f'simd.load_strided({address}, {{}}, geometry[{3 * k + 2}])'.format
    return f'x{k} = {load("simd.WIDTH")} if count == simd.WIDTH else {load("count")}'


@cache
def _generate_kernel(
    program: Program, accesses: tuple[Access, ...], is_strided: bool, is_summed: bool
) -> Callable:
    def format_epilogue(values: list[str]) -> list[str]:
        stores = []
        for k, value in enumerate(values[is_summed:], len(accesses)):
            arguments = f'{_format_address(k, -1, torch.float32)}, {value}, count'
            strided = f'simd.store_strided({arguments}, geometry[{3 * k + 2}])'
            stores.append(strided if is_strided else f'simd.store_first({arguments})')
        return [*stores, f'return simd.broadcast({values[0] if is_summed else 0.0})']

    statements, outputs = program.generate_source('simd')
    loads = [_format_load(k, *access) for k, access in enumerate(accesses)]
    early_exit = []
    if (gate := program.gate_index) is not None:
        early_exit = [loads.pop(gate), f'if not simd.reduce_any(x{gate} != 0.0):']
        early_exit += [f'    {line}' for line in format_epilogue(['0.0'] * len(outputs))]
    body = [*early_exit, *loads, *statements, *format_epilogue(outputs)]
    signature = 'evaluate_block(line, index, count, geometry, addresses, scalars)'
    source = format_function('simd.inline', signature, body)
    return import_template('cpu', 'formula_loop', source).run_formula


@lru_cache(maxsize=LAYOUT_CACHE_SIZE)
def _prepare_launch(layout: OperandLayout) -> tuple[Callable, int, tuple[int, ...]]:
    """The kernel, the size of the range that the threads divide, and the kernel's `geometry`."""
    views, line_count, length = layout.views, layout.row_count, layout.column_count
    size = line_count * length
    offsets = [view.offset for view in views] + [k * size for k in range(layout.stored_count)]
    strides = [view[4:] for view in views] + [(length, 1)] * layout.stored_count
    if length > 1 and all(view.access != 'strided' for view in views):
        line_count, length, strides = 1, size, [(0, stride) for _, stride in strides]
    is_strided = 1 < length < _MIN_ROW_LENGTH and line_count > 1 and layout.stored_count > 0
    if length < _MIN_ROW_LENGTH and (line_count > 1 or length == 1):
        line_count, length, strides = length, line_count, [pair[::-1] for pair in strides]
    geometry = [x for offset, pair in zip(offsets, strides, strict=True) for x in (offset, *pair)]
    accesses = tuple((x.source, x.dtype, min(strides[k][1], 2)) for k, x in enumerate(views))
    kernel = _generate_kernel(layout.program, accesses, is_strided, layout.is_summed)
    return kernel, max(line_count, length), (*geometry, line_count, length)


def evaluate_formula(
    layout: OperandLayout, tensors: Sequence[Tensor], scalars: tuple[float, ...]
) -> tuple[Tensor | None, Tensor]:
    kernel, task_count, geometry = _prepare_launch(layout)
    # NumPy requests huge pages, so a large result is faster to write than in torch's memory.
    result = torch.from_numpy(np.empty(layout.shape, np.float32))
    addresses = (*map(Tensor.data_ptr, tensors), result.data_ptr())
    size = layout.row_count * layout.column_count
    sums = run_in_parallel(kernel, task_count, size, geometry, addresses, scalars)
    return torch.from_numpy(np.array(sum(sums), np.float32)) if layout.is_summed else None, result
