"""Runs an element-wise formula as one kernel, and its gradient as another.

    def compute_squared_error(pred: Expr, target: Expr, *, scale: float) -> Expr:
        return scale * (pred - target) ** 2

    loss = sum_formula(compute_squared_error, pred, target, weight=mask, scale=0.5)

Operands broadcast, and integers and booleans are converted to floats. Keyword arguments are
compile-time constants, except `numbers`, which holds the values of the formula's
`expr.create_scalar` nodes. The formula must be a long-lived function, because kernels are cached
by its identity. The result is float32, or float64 if an operand is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import expr, operand_layout
from ..kernels.autodiff import compute_gradients
from ..kernels.operand_layout import SCALAR_WIDTH, TENSOR_WIDTH
from ..kernels.program import Program
from ..kernels.scalars import ScalarValues, hoist_scalars
from . import primitive
from .backend import get_backend
from .gradients import Gradients, SumWithGradient
from .primitive import Floats, Primitive, Scalars, Tensors, TensorSpec, get_result_dtype


class Columns(NamedTuple):
    """An operand whose last dimension the formula receives as a tuple, such as box coordinates."""

    tensor: Tensor


Operand = Tensor | Columns | float
Formula = Callable[..., expr.Value]

MAX_STORED_GRADIENT_SIZE = 1 << 22
_MAX_LAUNCH_BOUND_SIZE = 1 << 17
_MIN_EXPENSIVE_COST = 30


def _create_input_groups(widths: Sequence[int]) -> list[list[expr.Expr]]:
    """Create one symbolic input for each column of each operand."""
    indices = count()
    return [[expr.create_input(next(indices)) for _ in range(max(width, 1))] for width in widths]


class _TracedFormula:
    """All that determines the generated code, except the memory layout.

    `widths` holds each operand's column count, or `TENSOR_WIDTH` or `SCALAR_WIDTH`. With a weight,
    that is the last operand. The kernel inputs are the operands, then the hoisted scalars.
    """

    def __init__(self, value: expr.Expr, widths: tuple, has_weight: bool, is_sum: bool) -> None:
        self.groups = _create_input_groups(widths)
        self.weight = self.groups[-1][0] if has_weight else None
        self.is_sum = is_sum
        input_count = sum(map(len, self.groups))
        self.value, hoisted_count, self._compute_hoisted = hoist_scalars(value, input_count)
        self.widths = widths + (SCALAR_WIDTH,) * hoisted_count
        self.tensor_indices = [k for k, width in enumerate(widths) if width != SCALAR_WIDTH]
        self.upstream = expr.create_input(input_count + hoisted_count)
        self._scalar_count = widths.count(SCALAR_WIDTH)

    def expand_scalars(self, scalars: Floats) -> ScalarValues:
        """Compute the kernel's scalars from the scalar operands, followed by the `numbers`."""
        operands, numbers = scalars[: self._scalar_count], scalars[self._scalar_count :]
        return *map(float, operands), *self._compute_hoisted(tuple(numbers))


_get_traced_formula = cache(_TracedFormula)


@dataclass(eq=False)
class _Formula(Primitive, name='formula'):
    """Saves only its inputs. Recomputation in backward is cheaper than storing derivatives."""

    value: expr.Expr
    widths: tuple[int, ...]
    has_weight: bool
    is_sum: bool

    @cached_property
    def traced(self) -> _TracedFormula:
        return _get_traced_formula(self.value, self.widths, self.has_weight, self.is_sum)

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        program = _create_program(self.traced)
        scalars = self.traced.expand_scalars(scalars)
        total, planes = _run_program(program, self.is_sum, self.traced.widths, tensors, scalars)
        return [total if self.is_sum else planes]

    def compute_with_gradient(self, index: int, tensors: Tensors, scalars: Floats) -> Tensors:
        """Return the sum, and its gradient with respect to `tensors[index]`, from one launch."""
        traced = self.traced
        operand_index = traced.tensor_indices[index]
        program = _create_program(traced, (operand_index,), with_value=True)
        scalars = traced.expand_scalars(scalars)
        total, planes = _run_program(program, True, traced.widths, tensors, scalars)
        return total, _to_operand_shape(planes, traced.widths[operand_index])

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        shape = () if self.is_sum else _get_element_shape(self.widths, tensors)
        return [TensorSpec(shape, get_result_dtype(*tensors))]

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        indices = tuple(compress(self.traced.tensor_indices, needs_grad))
        backward = _FormulaBackward(self.value, self.widths, self.has_weight, self.is_sum, indices)
        planes = backward(*saved, *upstream, scalars=scalars)
        widths = [self.widths[k] for k in indices]
        if len(indices) > 1:
            planes = [x.squeeze(0) for x in planes[0].split([max(width, 1) for width in widths])]
        gradients = map(_to_operand_shape, planes, widths)
        return tuple([next(gradients) if flag else None for flag in needs_grad])


@dataclass(eq=False)
class _FormulaBackward(Primitive, name='formula_backward'):
    """Returns one plane for each column of the operands at `operand_indices`.

    The last input is the upstream gradient.
    """

    value: expr.Expr
    widths: tuple[int, ...]
    has_weight: bool
    is_sum: bool
    operand_indices: tuple[int, ...]

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        traced = _get_traced_formula(self.value, self.widths, self.has_weight, self.is_sum)
        program = _create_program(traced, self.operand_indices)
        widths = *traced.widths, TENSOR_WIDTH
        return [_run_program(program, False, widths, tensors, traced.expand_scalars(scalars))[1]]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        shape = _get_element_shape((*self.widths, TENSOR_WIDTH), tensors)
        plane_count = sum(max(self.widths[k], 1) for k in self.operand_indices)
        shape = shape if plane_count == 1 else (plane_count, *shape)
        return [TensorSpec(shape, get_result_dtype(*tensors))]


def _get_element_shape(widths: Sequence[int], tensors: Tensors) -> tuple[int, ...]:
    pairs = zip(tensors, (width for width in widths if width != SCALAR_WIDTH), strict=True)
    shapes = [x.shape[:-1] if width else x.shape for x, width in pairs]
    return operand_layout.broadcast_shapes(shapes)


@cache
def _trace_formula(
    formula: Formula, constants: tuple, widths: tuple[int, ...], has_weight: bool, is_sum: bool
) -> _Formula:
    groups = zip(_create_input_groups(widths), widths, strict=True)
    arguments = [tuple(group) if width > 0 else group[0] for group, width in groups]
    value = formula(*(arguments[:-1] if has_weight else arguments), **dict(constants))
    return _Formula(expr.as_expr(value), widths, has_weight, is_sum)


def map_formula(
    formula: Formula, *operands: Operand, weight: Tensor | None = None, **constants: object
) -> Tensor:
    """Compute `weight * formula(*operands)` element-wise. Weight 0 gives 0 for any operands."""
    operation, tensors, scalars = _prepare_call(formula, operands, weight, constants, is_sum=False)
    return operation(*tensors, scalars=scalars)[0]


def sum_formula(
    formula: Formula, *operands: Operand, weight: Tensor | None = None, **constants: object
) -> Tensor:
    """Compute the sum of `map_formula` without materializing the map."""
    operation, tensors, scalars = _prepare_call(formula, operands, weight, constants, is_sum=True)
    needs_grad = [x.requires_grad for x in tensors]
    if needs_grad.count(True) == 1 and torch.is_grad_enabled() and not primitive.is_tracing():
        index = needs_grad.index(True)
        if _should_store_gradient(operation.traced, tensors[index]):
            compute = partial(operation.compute_with_gradient, index, tensors, scalars)
            return SumWithGradient.apply(tensors[index], compute)
    return operation(*tensors, scalars=scalars)[0]


def sum_formula_with_gradient(
    formula: Formula, *operands: Operand, weight: Tensor | None = None
) -> Tensors:
    """Return `sum_formula` and its gradient with respect to the first operand, without autograd.

    The first operand must be a tensor.
    """
    operation, tensors, scalars = _prepare_call(formula, operands, weight, {}, is_sum=True)
    return operation.compute_with_gradient(0, tensors, scalars)


def _prepare_call(
    formula: Formula, operands: tuple, weight: Tensor | None, constants: dict, is_sum: bool
) -> tuple[_Formula, list[Tensor], list[Any]]:
    """Return the primitive of a call, its tensor inputs and its scalar inputs."""
    tensors, scalars, widths = [], [], []
    for operand in operands:
        if isinstance(operand, Columns):
            tensors.append(operand.tensor)
            widths.append(int(operand.tensor.shape[-1]))
        elif isinstance(operand, Tensor) and (operand.ndim or not primitive.is_scalar(operand)):
            tensors.append(operand)
            widths.append(TENSOR_WIDTH)
        else:
            scalars.append(operand)
            widths.append(SCALAR_WIDTH)
    if weight is not None:
        tensors.append(weight)
        widths.append(TENSOR_WIDTH)
    scalars += constants.pop('numbers', ())
    signature = tuple(widths), weight is not None, is_sum
    return _trace_formula(formula, tuple(constants.items()), *signature), tensors, scalars


def _should_store_gradient(traced: _TracedFormula, operand: Tensor) -> bool:
    """Whether storing the gradient in the forward pass is faster than a backward launch.

    Up to `_MAX_LAUNCH_BOUND_SIZE` elements, a launch costs more than its computation. Up to
    `MAX_STORED_GRADIENT_SIZE`, storing is still faster than recomputing an expensive formula.
    """
    size = operand.numel()
    if size <= _MAX_LAUNCH_BOUND_SIZE or not get_backend(operand).IS_FUSED:
        return True
    return size <= MAX_STORED_GRADIENT_SIZE and _create_program(traced).cost >= _MIN_EXPENSIVE_COST


@cache
def _create_program(
    traced: _TracedFormula, operand_indices: tuple[int, ...] = (), with_value: bool = False
) -> Program:
    """Create the program of the value, or of the gradients of the operands at `operand_indices`.

    A gradient program takes the upstream gradient as an extra input. With `with_value` it does not,
    and returns the value followed by the partial derivatives. An element of weight 0 is skipped,
    unless the weight is differentiated, because a weight of 0 has a gradient too.
    """
    value, weight, groups = traced.value, traced.weight, traced.groups
    gate_index = None
    if weight is not None:
        value = expr.scale_masked(value, weight)
        if len(groups) - 1 not in operand_indices:
            value = expr.where(weight != 0, value, 0)
            gate_index = int(weight.value)
    xy_pairs = [(x.value, y.value) for g in groups for x, y in zip(g[::2], g[1::2], strict=False)]
    variables = [x for k in operand_indices for x in groups[k]]
    if not variables:
        return Program([value], gate_index, xy_pairs)
    if with_value:
        return Program([value, *compute_gradients(value, variables)], gate_index, xy_pairs)
    if not traced.is_sum:  # an element whose upstream gradient is 0 must propagate no NaN
        value = expr.where(traced.upstream != 0, value, 0)
    return Program(compute_gradients(value, variables, traced.upstream), gate_index, xy_pairs)


def _run_program(
    program: Program, is_sum: bool, widths: tuple, tensors: Tensors, scalars: Floats
) -> tuple[Tensor, Tensor]:
    """Return the sum of the first output if `is_sum`, and the other outputs, stacked if several."""
    backend = get_backend(*tensors)
    tensors = list(map(backend.cast_to_supported_dtype, tensors))
    specs = [(x.shape, x.stride(), x.dtype) for x in tensors]
    layout = operand_layout.get_operand_layout(program, is_sum, widths, *specs)
    if not layout.size:
        planes = tensors[0].new_empty(layout.shape, dtype=get_result_dtype(tensors[0]))
        return planes.sum(), planes
    for index, shape in layout.contiguous_copies:
        tensors[index] = tensors[index].expand(shape).contiguous()
    if layout.matrix_count > 1 and backend.NAME == 'numba':
        return _evaluate_each_matrix(backend, layout, tensors, scalars)
    return backend.evaluate_formula(layout, tensors, scalars)


def _evaluate_each_matrix(
    backend: Any, layout: operand_layout.OperandLayout, tensors: Tensors, scalars: Floats
) -> tuple[Tensor, Tensor]:
    planes = tensors[0].new_empty(layout.shape, dtype=torch.float32)
    matrices = planes.view(
        layout.stored_count, layout.matrix_count, *layout.matrix_layouts[0].shape[1:]
    )
    total = planes.new_zeros(())
    for index, matrix_layout in enumerate(layout.matrix_layouts):
        matrix_sum, matrices[:, index] = backend.evaluate_formula(matrix_layout, tensors, scalars)
        total = total + matrix_sum if layout.is_summed else total
    return total, planes


def _to_operand_shape(planes: Tensor, width: int) -> Tensor:
    """Convert the gradient planes of one operand to the shape of that operand."""
    if width > 1:
        return planes.movedim(0, -1)
    return planes[..., None] if width else planes
