"""The operands of an element-wise kernel, as strided views of one index space.

The index space is a matrix, or a batch of matrices if the operands broadcast along three axes.

An `OperandLayout` depends only on shapes, strides and dtypes. It is cached by them, and so are the
launch parameters that a backend derives from it. A repeated call passes only tensors and scalars.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

import torch

from .program import Program

LAYOUT_CACHE_SIZE = 4096  # the box count of a RoI head changes at every step
# The CPU backend runs one kernel call per matrix, so a copy is faster for many small matrices.
_MAX_SMALL_MATRIX_COUNT, _MIN_MATRIX_SIZE = 64, 4096

# A Python scalar; a 0-d tensor; one stride for the flat index; or one stride per axis.
Access = Literal['scalar', 'single', 'linear', 'strided']
# What one vector load reads: adjacent elements of an input, or the four coordinates of a box.
VectorAxis = Literal['elements', 'coordinates']
TensorSpec = tuple[torch.Size, tuple[int, ...], torch.dtype]  # shape, strides and dtype
SCALAR_WIDTH, TENSOR_WIDTH = -1, 0  # a width of n > 0 splits the last dimension into n inputs


class InputView(NamedTuple):
    """One input of a formula. `source` is the index of its tensor, or of its scalar.

    Element (row, column) is at `offset + row * row_stride + column * column_stride` in the tensor.
    """

    source: int
    access: Access
    dtype: torch.dtype | None = None
    offset: int = 0
    row_stride: int = 0
    column_stride: int = 0


@dataclass(eq=False)
class OperandLayout:
    program: Program
    views: Sequence[InputView]
    row_count: int
    column_count: int
    is_summed: bool  # the first output is summed, not stored
    shape: tuple[int, ...]  # of the stored outputs, which are stacked if there are several
    contiguous_copies: Sequence[tuple[int, tuple]] = ()  # index and shape of each tensor to copy
    matrix_count: int = 1
    matrix_strides: Sequence[int] = ()  # of each view
    vector_axis: VectorAxis | None = None
    vector_sources: tuple[int, ...] = ()  # the tensors that permit vector loads along that axis

    @cached_property
    def size(self) -> int:
        return self.matrix_count * self.row_count * self.column_count

    @property
    def stored_count(self) -> int:
        return len(self.program.outputs) - self.is_summed

    @cached_property
    def kernel_key(self) -> tuple:
        """All properties that a compiled kernel depends on."""
        accesses = tuple(view[:3] for view in self.views)
        vectors = self.vector_axis, self.vector_sources
        return self.program, accesses, self.is_summed, self.matrix_count > 1, *vectors

    @cached_property
    def matrix_layouts(self) -> list['OperandLayout']:
        """One layout for each matrix of the batch."""
        shape, layouts = (self.stored_count, self.row_count, self.column_count), []
        for index in range(self.matrix_count):
            pairs = zip(self.views, self.matrix_strides, strict=True)
            views = [view._replace(offset=view.offset + index * stride) for view, stride in pairs]
            layouts.append(replace(self, views=views, shape=shape, matrix_count=1))
        return layouts


def broadcast_shapes(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Equivalent to `torch.broadcast_shapes`, and ten times faster."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise ValueError(
                    f'The operand shapes {[tuple(x) for x in shapes]} do not broadcast: expected '
                    f'size 1 or {result[dim]} in dimension {dim}, got {size}. Reshape an operand.'
                )
    return tuple(result)


def _expand_strides(spec: TensorSpec, width: int, shape: Sequence[int]) -> list[int]:
    """The strides of an operand after broadcasting to `shape`."""
    sizes, strides = (x[:-1] if width else x for x in spec[:2])
    expanded = [0] * (len(shape) - len(sizes))
    dims = zip(sizes, strides, shape[len(expanded) :], strict=True)
    return expanded + [stride if size == full_size else 0 for size, stride, full_size in dims]


def _merge_strides(
    shape: Sequence[int], strides: Sequence[int], axes: Sequence[slice]
) -> list[int] | None:
    """One stride for each axis, which is a range of dimensions; None if an axis needs several."""
    merged = []
    for axis in axes:
        dims = list(zip(shape[axis], strides[axis], strict=True))
        dims = [(size, stride) for size, stride in dims if size != 1] or dims[-1:]
        if any(outer != size * stride for (_, outer), (size, stride) in pairwise(dims)):
            return None
        merged.append(dims[-1][1] if dims else 0)
    return merged


def _select_axes(shape: Sequence[int], operand_strides: Sequence[Sequence[int]]) -> list[slice]:
    """Divide the dimensions into matrices, rows and columns, with the fewest operands to copy.

    A tie is resolved in favor of a single matrix, and then of short rows.
    """
    rank = len(shape)
    bounds = [(i, j) for i in range(rank) for j in range(rank - 1, i, -1)] or [(0, rank)]
    candidates = [
        [slice(i), slice(i, j), slice(j, rank)]
        for i, j in bounds
        if math.prod(shape[:i]) <= _MAX_SMALL_MATRIX_COUNT
        or math.prod(shape[i:]) >= _MIN_MATRIX_SIZE
    ]

    def count_copies(axes: list[slice]) -> int:
        return sum(_merge_strides(shape, strides, axes) is None for strides in operand_strides)

    return min(candidates, key=count_copies) if rank > 2 else candidates[0]


@lru_cache(maxsize=LAYOUT_CACHE_SIZE)
def get_operand_layout(
    program: Program, is_summed: bool, widths: tuple[int, ...], *specs: TensorSpec
) -> OperandLayout:
    """`widths` has one entry per operand, and `specs` one per tensor operand."""
    tensors = list(zip(specs, (width for width in widths if width != SCALAR_WIDTH), strict=True))
    shape = broadcast_shapes([spec[0][:-1] if width else spec[0] for spec, width in tensors])
    operand_strides = [_expand_strides(spec, width, shape) for spec, width in tensors]
    axes = _select_axes(shape, operand_strides)
    matrix_count, row_count, column_count = (math.prod(shape[axis]) for axis in axes)
    views, matrix_strides, copies = [], [], []
    box_sources, contiguous_sources, has_gaps = [], [], False
    for index, width in enumerate(widths):
        scalar_index = widths[:index].count(SCALAR_WIDTH)
        if width == SCALAR_WIDTH:
            views.append(InputView(scalar_index, 'scalar'))
            matrix_strides.append(0)
            continue
        source, input_count = index - scalar_index, width or 1
        sizes, tensor_strides, dtype = specs[source]
        spacing = tensor_strides[-1] if width else 0
        if (strides := _merge_strides(shape, operand_strides[source], axes)) is None:
            copies.append((source, (*shape, width) if width else shape))
            strides = [input_count * x for x in (row_count * column_count, column_count, 1)]
            spacing = 1
        matrix_stride, row_stride, column_stride = strides
        is_linear = column_count == 1 or row_stride == column_count * column_stride
        is_linear &= matrix_count == 1 or matrix_stride == row_count * row_stride
        access: Access = 'single' if not sizes else 'linear' if is_linear else 'strided'
        element_stride = column_stride if column_count > 1 else row_stride
        has_gaps |= element_stride > 1
        if width == 4 and spacing == 1 and element_stride and not any(x % 4 for x in strides):
            box_sources.append(source)
        elif access == 'linear' and element_stride == input_count == 1:
            contiguous_sources.append(source)
        for k in range(input_count):
            views.append(InputView(source, access, dtype, k * spacing, row_stride, column_stride))
            matrix_strides.append(matrix_stride)
    stored_count = len(program.outputs) - is_summed
    output_shape = shape if stored_count == 1 else (stored_count, *shape)
    # Giving adjacent elements to one thread would scatter the loads of an operand with gaps.
    vector_axis: VectorAxis | None = None if has_gaps else 'elements'
    vector_sources = [] if has_gaps else contiguous_sources
    if box_sources:
        vector_axis, vector_sources = 'coordinates', box_sources
    return OperandLayout(
        program, views, row_count, column_count, is_summed, output_shape, copies,
        matrix_count, matrix_strides, vector_axis, tuple(vector_sources),
    )  # fmt: skip
