"""Element-wise formulas in Triton.

Arithmetic is rounded as in torch, because the assigners compare the results for equality: an IoU
of exactly 0.5 must reach a threshold of 0.5, and equal IoUs must tie.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor
from triton import JITFunction

from ..module_loader import format_function, import_template
from ..operand_layout import LAYOUT_CACHE_SIZE, Access, InputView, OperandLayout, VectorAxis
from ..program import Program
from .runtime import TRITON_VERSION, count_blocks, launch_kernel
from .vectors import VECTOR_SIZE, are_aligned

BLOCK = 1024
_WARP_COUNT = BLOCK // (32 * VECTOR_SIZE)
MIN_INT64_EXTENT = 2**31 - BLOCK  # 64-bit division is slow, so smaller extents use 32-bit indices

# Triton's `/` and `sqrt` are approximations. The factor casts an operand to a float32 block.
_CORRECTLY_ROUNDED = {
    '/': 'tl.math.div_rn(ones * {}, ones * {})',
    'sqrt': 'tl.math.sqrt_rn(ones * {})',
}

# For each kind of access: the fields of `InputView` that it needs, and the offset of an element.
_OFFSETS = {
    'scalar': ((), ''),
    'single': ((), '0'),
    'linear': (('offset', 'column_stride'), 'offset{0} + index * column_stride{0}'),
    'strided': (
        ('matrix_stride', *InputView._fields[3:]),
        'offset{0} + matrix * matrix_stride{0} + row * row_stride{0} + column * column_stride{0}',
    ),
}


def create_formula_kernel(parameters: list[str], body: list[str]) -> JITFunction:
    source = format_function('kernel', f'run_formula({", ".join(parameters)})', body)
    return import_template('gpu', 'formula_kernel', source).run_formula


def format_both_paths(end: str, format_path: Callable[[bool], list[str]]) -> list[str]:
    """The vector and the scalar path of a block that ends at `end`. They share no variable."""
    lines = []
    for is_vector, comparison in (True, '<='), (False, '>'):
        lines.append(f'if {end} {comparison} vector_size:')
        lines += [f'    {line}' for line in format_path(is_vector)]
    return lines


def _format_load(k: int, source: int, access: Access) -> str:
    if access == 'scalar':
        return f'x{k} = zeros + scalar{source}'
    offset = _OFFSETS[access][1].format(k)
    mask = '' if access == 'single' else ', mask=active, other=0'
    return f'x{k} = zeros + tl.load(tensor{source} + ({offset}){mask}).to(tl.float32)'


def _format_vector_load(k: int, inputs: tuple[tuple, ...], vector_axis: VectorAxis) -> str:
    source, access, dtype = inputs[k]
    if vector_axis == 'elements':
        return f'x{k} = tl.load(get_pointers(tensor{source}, index, True)).to(tl.float32)'
    first = inputs.index(inputs[k])
    line = f'x{k} = get_coordinate(boxes{source}, {k - first})'
    if k > first:
        return line
    offset, alignment = _OFFSETS[access][1].format(k), min(VECTOR_SIZE * dtype.itemsize, 16)
    return f'boxes{source} = load_boxes(tensor{source}, {offset}, active, {alignment}); {line}'


@cache
def _generate_kernel(
    program: Program,
    inputs: tuple[tuple, ...],
    is_summed: bool,
    is_batched: bool,
    vector_axis: VectorAxis | None,
    vector_sources: tuple[int, ...],
    needs_int64: bool,
) -> JITFunction:
    """`inputs` holds the `source`, the `access` and the `dtype` of each input."""
    if vector_axis == 'coordinates' and TRITON_VERSION < (3, 0):
        vector_axis = None  # it would move each coordinate through shared memory
    statements, outputs = program.generate_source('tl', _CORRECTLY_ROUNDED)
    tensors = dict.fromkeys(f'tensor{k}' for k, access, _ in inputs if access != 'scalar')
    scalars = [f'scalar{k}' for k, access, _ in inputs if access == 'scalar']
    parameters = ['planes', 'sums', *tensors, *scalars]
    parameters += ['vector_size', 'size', 'row_count', 'column_count']
    for k, (_, access, _) in enumerate(inputs):
        parameters += [f'{field}{k}' for field in _OFFSETS[access][0]]

    def format_path(is_vector: bool) -> list[str]:
        loads = [_format_load(k, source, access) for k, (source, access, _) in enumerate(inputs)]
        for k, (source, access, _) in enumerate(inputs):
            if is_vector and vector_axis and access != 'scalar' and source in vector_sources:
                loads[k] = _format_vector_load(k, inputs, vector_axis)
        if (gate := program.gate_index) is not None:
            loads = [loads.pop(gate), f'active = mask & (x{gate} != 0)', *loads]
        lines = [
            f'index = start + tl.arange(0, {BLOCK})',
            f'mask = get_bounds_mask(index, size, {is_vector})',
            'active = mask',
            'row = index // column_count',
            'column = index - row * column_count',
            f'matrix = {"row // row_count" if is_batched else 0}',
            'row -= matrix * row_count',
            f'zeros = tl.zeros([{BLOCK}], tl.float32)',
            'ones = zeros + 1',
            *loads,
            *statements,
        ]
        if is_summed:
            block_sum = f'tl.sum(tl.where(mask, {outputs[0]}, zeros), 0)'
            lines.append(f'tl.store(sums + tl.program_id(0), {block_sum})')
        has_vector_stores = is_vector and vector_axis == 'elements'
        for k, output in enumerate(outputs[is_summed:]):
            pointers = f'get_pointers(planes + {k} * size.to(tl.int64), index, {has_vector_stores})'
            lines.append(f'tl.store({pointers}, zeros + {output}, mask=mask)')
        return lines

    block_index = 'tl.program_id(0).to(tl.int64)' if needs_int64 else 'tl.program_id(0)'
    body = format_both_paths(f'start + {BLOCK}', format_path) if vector_axis else format_path(False)
    return create_formula_kernel(parameters, [f'start = {block_index} * {BLOCK}', *body])


@lru_cache(maxsize=LAYOUT_CACHE_SIZE)
def _prepare_launch(layout: OperandLayout) -> tuple[JITFunction, int, int, list[int]]:
    """The kernel, its grid size, its `vector_size` for aligned tensors, and its last arguments."""
    row_count, column_count = layout.row_count, layout.column_count
    size = extent = layout.size
    integers = [size, row_count, column_count]
    for view, matrix_stride in zip(layout.views, layout.matrix_strides, strict=True):
        end = view.offset + row_count * view.row_stride + column_count * view.column_stride
        extent = max(extent, end + (layout.matrix_count - 1) * matrix_stride)
        view = view if column_count > 1 else view._replace(column_stride=view.row_stride)
        fields = view._asdict() | {'matrix_stride': matrix_stride}
        integers += [fields[field] for field in _OFFSETS[view.access][0]]
    kernel = _generate_kernel(*layout.kernel_key, extent >= MIN_INT64_EXTENT)
    are_planes_aligned = layout.stored_count < 2 or size % VECTOR_SIZE == 0
    vector_size = size if are_planes_aligned or layout.vector_axis == 'coordinates' else 0
    return kernel, count_blocks(size, BLOCK), vector_size, integers


def evaluate_formula(
    layout: OperandLayout, tensors: Sequence[Tensor], scalars: tuple[float, ...]
) -> tuple[Tensor | None, Tensor | None]:
    kernel, grid_size, vector_size, integers = _prepare_launch(layout)
    if vector_size >= BLOCK and not are_aligned([tensors[k] for k in layout.vector_sources]):
        vector_size = 0
    allocate, sums_shape = tensors[0].new_empty, (grid_size,) if grid_size > 1 else ()
    planes = allocate(layout.shape, dtype=torch.float32) if layout.stored_count else None
    sums = allocate(sums_shape, dtype=torch.float32) if layout.is_summed else None
    outputs = sums if planes is None else planes, planes if sums is None else sums
    arguments = *outputs, *tensors, *scalars, vector_size, *integers
    launch_kernel(kernel, grid_size, *arguments, num_warps=_WARP_COUNT, enable_fp_fusion=False)
    return sums.sum() if sums is not None and grid_size > 1 else sums, planes
