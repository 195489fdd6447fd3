"""Runs a formula of full-size `(N, C, P)` tensors as one kernel, with an optional reduction.

An operand is a scalar, or a broadcastable 3-D tensor. Keyword arguments are as in `formula.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import compress
from operator import add
from typing import Any, Literal

import torch
from torch import Tensor

from ..kernels import eager, expr
from ..kernels.autodiff import compute_gradients
from ..kernels.expr import Expr, where
from ..kernels.operand_layout import broadcast_shapes
from ..kernels.program import Program
from ..kernels.scalars import hoist_shared_scalars
from . import primitive
from .backend import get_backend
from .formula import MAX_STORED_GRADIENT_SIZE
from .gradients import Gradients, SumWithGradient
from .primitive import Floats, Primitive, Scalars, Tensors, TensorSpec, get_result_dtype

ReducedAxes = Literal['nothing', 'channels', 'pixels', 'all']


class _TracedFormula:
    """The expressions of a formula, and the order of its kernel inputs.

    The inputs are the operands, the optional log-sum-exp, the optional weight, the hoisted scalars
    and, in a backward program, the upstream gradients. `is_tensor` has an entry for each input
    before the hoisted scalars.
    """

    def __init__(
        self, outputs: tuple[Expr, ...], is_tensor: tuple[bool, ...], log_sum_index: int | None
    ) -> None:
        self.is_tensor = is_tensor
        count = len(is_tensor)
        self.inputs = [expr.create_input(k) for k in range(count)]
        self.log_sum = None if log_sum_index is None else self.inputs[log_sum_index]
        self.outputs, hoisted_count, self._compute_hoisted = hoist_shared_scalars([*outputs], count)
        self.upstream_index = count + hoisted_count
        self.forward_program = Program(self.outputs)

    def arrange_inputs(self, tensors: Tensors, scalars: Floats) -> list[Tensor | float]:
        """`scalars` holds the scalar operands, followed by the formula's `numbers`."""
        remaining_tensors, remaining_scalars = iter(tensors), iter(scalars)
        inputs: list[Tensor | float] = [
            next(remaining_tensors) if is_tensor else float(next(remaining_scalars))
            for is_tensor in self.is_tensor
        ]
        return [*inputs, *self._compute_hoisted(tuple(remaining_scalars))]

    def derive_gradients(self, variables: list[Expr]) -> list[Expr]:
        """An element whose upstream gradient is 0 propagates no NaN."""
        upstream = [expr.create_input(self.upstream_index + k) for k in range(len(self.outputs))]
        terms = (where(g != 0, g * x, 0) for g, x in zip(upstream, self.outputs, strict=True))
        return compute_gradients(reduce(add, terms), variables)


_get_traced_formula = cache(_TracedFormula)


@cache
def _create_single_pass_program(traced: _TracedFormula) -> Program:
    """The outputs are the value and its derivative with respect to the first operand."""
    return Program([*traced.outputs, *compute_gradients(traced.outputs[0], traced.inputs[:1])])


@cache
def _create_log_sum_program(traced: _TracedFormula, log_sum: Expr) -> Program:
    """The output is the gradient of the log-sum-exp."""
    return Program(traced.derive_gradients([log_sum]))


@cache
def _create_backward_program(traced: _TracedFormula, needs_grad: tuple[bool, ...]) -> Program:
    """Under a softmax, the last input is the log-sum-exp's gradient. A logit gets p times that."""
    tensor_inputs = compress(traced.inputs, traced.is_tensor)
    gradients = traced.derive_gradients(list(compress(tensor_inputs, needs_grad)))
    if traced.log_sum is not None and needs_grad[0]:
        d_log_sum = expr.create_input(traced.upstream_index + len(traced.outputs))
        probability = expr.exp(traced.inputs[0] - traced.log_sum)
        gradients[0] += where(d_log_sum != 0, d_log_sum * probability, 0)
    return Program(gradients)


def _run_program(
    program: Program, values: Sequence[Tensor | float], sum_count: int = 0, by_pixel: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the sums over the pixels of the first `sum_count` outputs, and the other outputs.

    With `by_pixel`, the other outputs are summed over the channels.
    """
    tensors = [x for x in values if isinstance(x, Tensor)]
    backend = get_backend(*tensors) if tensors[0].numel() else eager
    convert = backend.cast_to_supported_dtype
    inputs = [convert(x).contiguous() if isinstance(x, Tensor) else x for x in values]
    return backend.evaluate_channels(program, inputs, sum_count, by_pixel)


@dataclass(eq=False)
class _ChannelMap(Primitive, name='channel_map'):
    outputs: tuple[Expr, ...]
    is_tensor: tuple[bool, ...]
    log_sum_index: int | None
    over: ReducedAxes

    @cached_property
    def traced(self) -> _TracedFormula:
        return _get_traced_formula(self.outputs, self.is_tensor, self.log_sum_index)

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        program = self.traced.forward_program
        inputs = self.traced.arrange_inputs(tensors, scalars)
        if self.over in ('nothing', 'channels'):
            return [_run_program(program, inputs, by_pixel=self.over == 'channels')[1][0]]
        sums = _run_program(program, inputs, len(self.outputs))[0]
        return [sums.sum() if self.over == 'all' else sums]

    def compute_with_gradient(self, tensors: Tensors, scalars: Floats) -> Tensors:
        """Return the sum over all axes, and its gradient with respect to the first operand."""
        inputs = self.traced.arrange_inputs(tensors, scalars)
        sums, planes = _run_program(_create_single_pass_program(self.traced), inputs, 1)
        return sums.sum(), planes[0]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        image_count, channel_count, pixel_count = broadcast_shapes([x.shape for x in tensors])
        shapes = {
            'nothing': (image_count, channel_count, pixel_count),
            'channels': (image_count, 1, pixel_count),
            'pixels': (image_count, channel_count, len(self.outputs)),
            'all': (),
        }
        return [TensorSpec(shapes[self.over], get_result_dtype(*tensors))]

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        if self.over == 'pixels':
            upstream = upstream[0].movedim(2, 0).contiguous()[..., None].unbind()
        elif self.over == 'all':
            upstream = [upstream[0].view(1, 1, 1)]
        backward = _ChannelMapBackward(self.outputs, self.is_tensor, self.log_sum_index, needs_grad)
        planes = iter(backward(*saved, *upstream, scalars=scalars)[0].unbind())
        return tuple(next(planes) if flag else None for flag in needs_grad)


@dataclass(eq=False)
class _ChannelMapBackward(Primitive, name='channel_map_backward'):
    """Returns the stacked gradients. The last inputs are the upstream gradients of the outputs."""

    outputs: tuple[Expr, ...]
    is_tensor: tuple[bool, ...]
    log_sum_index: int | None
    needs_grad: tuple[bool, ...]

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        traced = _get_traced_formula(self.outputs, self.is_tensor, self.log_sum_index)
        inputs = [*traced.arrange_inputs(tensors, scalars), *tensors[len(self.needs_grad) :]]
        if traced.log_sum is not None and self.needs_grad[0]:
            program = _create_log_sum_program(traced, traced.log_sum)
            inputs.append(_run_program(program, inputs, by_pixel=True)[1][0])
        return [_run_program(_create_backward_program(traced, self.needs_grad), inputs)[1]]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        shape = sum(self.needs_grad), *broadcast_shapes([x.shape for x in tensors])
        return [TensorSpec(shape, get_result_dtype(*tensors))]


@cache
def _trace_formula(
    formula: Callable,
    constants: tuple,
    is_tensor: tuple[bool, ...],
    has_log_sum: bool,
    has_weight: bool,
    over: ReducedAxes,
) -> _ChannelMap:
    inputs = [expr.create_input(k) for k in range(len(is_tensor))]
    operand_count = len(inputs) - has_log_sum - has_weight
    logit = inputs[0] - inputs[operand_count] if has_log_sum else inputs[0]
    result = formula(logit, *inputs[1:operand_count], **dict(constants))
    outputs = [expr.as_expr(x) for x in (result if isinstance(result, tuple) else [result])]
    if has_weight:
        outputs = [where(inputs[-1] != 0, expr.scale_masked(x, inputs[-1]), 0) for x in outputs]
    return _ChannelMap(tuple(outputs), is_tensor, operand_count if has_log_sum else None, over)


def map_channels(
    formula: Callable,
    *operands: Tensor | float,
    over: ReducedAxes = 'nothing',
    weight: Tensor | None = None,
    log_sum: Tensor | None = None,
    **constants: Any,
) -> Tensor:
    """Compute `weight * formula(*operands)`, summed over the axes that `over` names.

    The result is `(N, C, P)` for 'nothing', `(N, 1, P)` for 'channels', `(N, C, k)` for 'pixels'
    and a scalar for 'all'. Only for 'pixels' may the formula return a tuple of k values. An element
    of weight 0 is 0, and gets no gradient. If `log_sum` is `compute_log_sum` of the first operand,
    the formula receives that operand's log-softmax.
    """
    inputs = [*operands, *(x.detach() for x in (log_sum, weight) if x is not None)]
    is_tensor = tuple([isinstance(x, Tensor) and not primitive.is_scalar(x) for x in inputs])
    tensors: list[Any] = list(compress(inputs, is_tensor))
    scalars: list[Any] = [x for x, flag in zip(inputs, is_tensor, strict=True) if not flag]
    scalars += constants.pop('numbers', ())
    signature = is_tensor, log_sum is not None, weight is not None, over
    operation = _trace_formula(formula, tuple(constants.items()), *signature)
    if over == 'all' and log_sum is None and _should_store_gradient(tensors):
        compute = partial(operation.compute_with_gradient, tensors, scalars)
        return SumWithGradient.apply(tensors[0], compute)
    return operation(*tensors, scalars=scalars)[0]


def _should_store_gradient(tensors: Tensors) -> bool:
    """Whether an eager sum stores its gradient in the forward pass, to save a backward launch."""
    first, *others = tensors
    if primitive.is_tracing() or not (first.requires_grad and torch.is_grad_enabled()):
        return False
    return first.numel() <= MAX_STORED_GRADIENT_SIZE and not any(x.requires_grad for x in others)


def _compute_shifted_exp(logit: Expr, max_logit: Expr) -> Expr:
    return expr.exp(logit - max_logit)


@torch.no_grad()
def compute_log_sum(logits: Tensor) -> Tensor:
    """Compute `logits.logsumexp(1, keepdim=True)`, without a gradient."""
    maxima = logits.amax(1, keepdim=True)
    return map_channels(_compute_shifted_exp, logits, maxima, over='channels').log_().add_(maxima)
