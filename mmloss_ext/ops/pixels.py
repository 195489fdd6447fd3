"""Differentiable statistics of bilinearly upsampled logits, which are never materialized.

`logits` is `(N, C, h, w)`. `classes` is `(N, H, W)`, from `encode_labels`. Every per-pixel result
is 0 at an ignored pixel, which contributes no gradient to the logits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import expr
from ..kernels.autodiff import compute_gradients
from ..kernels.constants import get_constant
from ..kernels.eager.resize import backpropagate_upsample, upsample_logits
from ..kernels.expr import Expr
from ..kernels.program import Program
from ..kernels.scalars import hoist_scalars
from .backend import get_backend
from .gradients import Gradients
from .primitive import Floats, Primitive, Scalars, Tensors, TensorSpec, get_result_dtype, is_tracing


class Softmax(NamedTuple):
    """The results of `run_softmax_pass`.

    Attributes:
        nll: -ln p of each pixel's true class.
        log_sum: The log-sum-exp of each pixel's logits.
        correct: The number of pixels whose argmax is the true class.
        class_sums: `(N, C, 3)`, or None without `with_sums`. For each class: the weighted sum of
            its probability over all valid pixels, the same sum over its ground-truth pixels, and
            the total weight of those.
    """

    nll: Tensor
    log_sum: Tensor
    correct: Tensor
    class_sums: Any = None


def run_softmax_pass(
    logits: Tensor,
    classes: Tensor,
    active: Tensor,
    align_corners: bool,
    with_sums: bool = False,
    weight: Tensor | None = None,
) -> Softmax:
    """Upsample `logits` and compute their softmax statistics in one pass.

    `weight` is `(N, H, W)` and affects only the class sums. `active` masks the valid pixels of
    non-zero weight. At the other pixels, `log_sum` is undefined and the upstream gradient must be
    0. The torch backend stores the probabilities, which takes fewer launches than recomputing them.
    """
    weight = weight.detach() if with_sums and weight is not None else None
    backend = get_backend(logits, classes)
    if not backend.IS_FUSED and not is_tracing():
        return backend.Softmax(logits, classes, align_corners, with_sums, weight, active)
    inputs = (logits, classes) if weight is None else (logits, classes, weight)
    return Softmax(*_SoftmaxPass(align_corners, with_sums)(*inputs))


def sum_over_classes(
    formula: Callable[..., Expr],
    logits: Tensor,
    classes: Tensor,
    align_corners: bool,
    *tables: Tensor,
    numbers: Scalars = (),
    **constants: object,
) -> Tensor:
    """Sum `formula(logit, one_hot, *tables)` over the classes. A table has one value per class."""
    if torch.is_grad_enabled() and any(table.requires_grad for table in tables):
        raise ValueError('Per-class weights have requires_grad=True, but must be detached.')
    terms = _trace_terms(formula, len(tables), tuple(constants.items()))
    return _ClassSum(*terms, align_corners)(logits, classes, *tables, scalars=numbers)[0]


def upsample_plane(plane: Tensor, classes: Tensor, align_corners: bool) -> Tensor:
    """Upsample one `(N, h, w)` plane to the shape of `classes`."""
    return sum_over_classes(_get_logit, plane[:, None], classes, align_corners)


def compute_upsample_gradient(
    upstream: Tensor, plane: Tensor, classes: Tensor, align_corners: bool
) -> Tensor:
    """Run the backward pass of `upsample_plane`, without autograd."""
    backward = _ClassSumBackward(_trace_terms(_get_logit, 0, ())[1], align_corners)
    return backward(plane[:, None], classes, upstream)[0][:, 0]


def upsample_channels(logits: Tensor, valid: Tensor, align_corners: bool) -> Tensor:
    """Upsample all channels, with 0 where `valid` is False. Every backend uses torch for this."""
    return _Upsample(align_corners)(logits, valid)[0]


def _get_logit(logit: Expr, one_hot: Expr) -> Expr:
    return logit


def _create_inputs(count: int) -> list[Expr]:
    return [expr.create_input(index) for index in range(count)]


@dataclass
class _Upsample(Primitive, name='upsample'):
    align_corners: bool

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        logits, valid = tensors
        resized = upsample_logits(logits, valid.shape[1:], self.align_corners)
        return [torch.where(valid[:, None], resized, 0)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        logits, valid = tensors
        return [TensorSpec((*logits.shape[:2], *valid.shape[1:]), get_result_dtype(logits))]

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        return tuple(_UpsampleBackward(self.align_corners)(*upstream, *saved))


@dataclass
class _UpsampleBackward(Primitive, name='upsample_backward'):
    align_corners: bool

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        upstream, logits, valid = tensors
        terms = torch.where(valid[:, None], upstream, 0)
        return [backpropagate_upsample(terms, logits.shape, self.align_corners)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec(tensors[1].shape, tensors[0].dtype)]


@cache
def _trace_terms(formula: Callable, table_count: int, constants: tuple) -> tuple[Expr, Expr]:
    """Trace `formula` for the forward kernel and for the backward one, which has an extra input."""
    forward_term = formula(*_create_inputs(2 + table_count), **dict(constants))
    logit, one_hot, _upstream, *tables = _create_inputs(3 + table_count)
    return forward_term, formula(logit, one_hot, *tables, **dict(constants))


@cache
def _create_class_program(
    term: Expr, table_count: int, is_backward: bool
) -> tuple[Program, Callable[[tuple[float, ...]], Floats]]:
    """The second result computes the hoisted scalars, which the kernel reads as further tables."""
    value, _, compute_hoisted = hoist_scalars(term, table_count + (3 if is_backward else 2))
    logit, _, upstream = _create_inputs(3)
    outputs = compute_gradients(value, [logit], upstream) if is_backward else [value]
    return Program(outputs), compute_hoisted


def _stack_tables(logits: Tensor, tables: Tensors, hoisted_scalars: Floats) -> Tensor:
    """Build the `(N, rows, C)` lookup table of the kernels."""
    image_count, num_classes = logits.shape[:2]
    constants = [get_constant(x, get_result_dtype(logits), logits.device) for x in hoisted_scalars]
    rows = [row.expand(num_classes) for row in (*tables, *constants)]
    table = torch.stack(rows) if rows else logits.new_empty(0, num_classes)
    return table.expand(image_count, -1, -1)


@dataclass(eq=False)
class _ClassSum(Primitive, name='class_sum'):
    term: Expr
    backward_term: Expr
    align_corners: bool

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        logits, classes, *tables = tensors
        program, compute_hoisted = _create_class_program(self.term, len(tables), False)
        table = _stack_tables(logits, tables, compute_hoisted(tuple(scalars)))
        backend = get_backend(logits, classes, table)
        return [backend.sum_over_classes(program, logits, classes, self.align_corners, [], table)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec(tensors[1].shape, get_result_dtype(*tensors))]

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        backward = _ClassSumBackward(self.backward_term, self.align_corners)
        return tuple(backward(*saved, *upstream, scalars=scalars))


@dataclass(eq=False)
class _ClassSumBackward(Primitive, name='class_sum_backward'):
    term: Expr
    align_corners: bool

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        logits, classes, *tables, upstream = tensors
        program, compute_hoisted = _create_class_program(self.term, len(tables), True)
        table = _stack_tables(logits, tables, compute_hoisted(tuple(scalars)))
        pixels = logits, classes, self.align_corners
        return [get_backend(logits, table).sum_onto_source(program, *pixels, [upstream], table, 1)]


@cache
def _create_softmax_backward_program(*names: str) -> Program:
    """Create the program of the logits' gradient, which reads only the inputs in `names`.

    The prefix `d_` marks an upstream gradient. A probability is exp(logit - log_sum), so the
    gradient of the class sums also flows through `log_sum`, which gives the `expectation` term.
    """
    logit, one_hot, *values = _create_inputs(2 + len(names))
    inputs = dict(zip(names, values, strict=True))
    factors = [inputs[name] for name in ('d_nll', 'd_log_sum') if name in inputs]
    if 'd_predicted' in inputs:
        d_probability = inputs['d_predicted'] + one_hot * inputs['d_intersection']
        factors.append(inputs.get('weight', 1) * (d_probability - inputs['expectation']))
    gradient = reduce(add, factors) * expr.exp(logit - inputs['log_sum'])
    if 'd_nll' in inputs:
        gradient = gradient - expr.where(one_hot != 0, inputs['d_nll'], 0)
    return Program([gradient])


@cache
def _create_expectation_program() -> Program:
    """Summed over the classes, it gives the expectation of the probabilities' upstream gradient."""
    logit, one_hot, log_sum, d_predicted, d_intersection = _create_inputs(5)
    return Program([(d_predicted + one_hot * d_intersection) * expr.exp(logit - log_sum)])


@dataclass
class _SoftmaxPass(Primitive, name='softmax_pass'):
    """Saves only `log_sum` for each pixel, and recomputes the probabilities from it in backward.

    The inputs are the logits, the classes and an optional weight. The outputs are `nll`, `log_sum`,
    `correct` and, if `with_sums`, the class sums.
    """

    align_corners: bool
    with_sums: bool

    constant_outputs = (2,)

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        logits, classes, *weight = tensors
        nll, log_sum, class_sums, correct = get_backend(logits, classes).compute_softmax(
            logits, classes, self.align_corners, self.with_sums, weight[0] if weight else None
        )
        return (nll, log_sum, correct, class_sums) if self.with_sums else (nll, log_sum, correct)

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        logits, classes = tensors[:2]
        shapes = [classes.shape, classes.shape, ()]
        if self.with_sums:
            shapes.append((*logits.shape[:2], 3))
        return [TensorSpec(shape, get_result_dtype(logits)) for shape in shapes]

    def select_saved(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        return outputs[1], *tensors

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        log_sum, logits, classes, *weight = saved
        d_nll, d_log_sum, _, *d_sums = upstream
        inputs: dict[str, Tensor | None] = {'d_nll': d_nll, 'd_log_sum': d_log_sum}
        if d_sums and d_sums[0] is not None:
            inputs |= {'weight': weight[0] if weight else None, 'd_sums': d_sums[0]}
        present = {name: values for name, values in inputs.items() if values is not None}
        if not present:
            return ()
        backward = _SoftmaxPassBackward(self.align_corners, tuple(present))
        return tuple(backward(logits, classes, log_sum, *present.values()))


@dataclass
class _SoftmaxPassBackward(Primitive, name='softmax_pass_backward'):
    """The inputs are the logits, the classes, `log_sum`, and then the tensors in `names`.

    The kernel skips a pixel at which all of its first `gate_count` maps are 0.
    """

    align_corners: bool
    names: Sequence[str]

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        logits, classes, log_sum, *others = tensors
        backend = get_backend(logits)
        pixels = logits, classes, self.align_corners
        maps = dict(zip(self.names, others, strict=True))
        d_sums = maps.pop('d_sums', None)
        gate_count = len(maps) if d_sums is None or 'weight' in maps else 0
        if d_sums is None:
            table = log_sum.new_empty((logits.shape[0], 0, logits.shape[1]))
            program = _create_softmax_backward_program(*maps, 'log_sum')
        else:
            table = d_sums.transpose(1, 2)[:, :2].contiguous()
            program = _create_expectation_program()
            maps['expectation'] = backend.sum_over_classes(program, *pixels, [log_sum], table)
            names = *maps, 'log_sum', 'd_predicted', 'd_intersection'
            program = _create_softmax_backward_program(*names)
        inputs = [*maps.values(), log_sum]
        return [backend.sum_onto_source(program, *pixels, inputs, table, gate_count)]
