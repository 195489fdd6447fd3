"""The base class of the primitives: one definition for eager calls and for `torch.compile`.

Each subclass is also the operator `torch.ops.mmloss_ext.<name>`, with the arguments

    tensors        the tensor inputs
    fields         the dataclass fields as JSON, formulas included
    scalars        the scalar inputs
    scalar_tensor  replaces `scalars` where any is computed at run time: float64, on the CPU

An operator's result depends on these alone. An eager call bypasses the dispatcher, whose overhead
exceeds the run time of a small kernel.
"""

import dataclasses
import json
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels import expr
from .gradients import Context, Gradients, run_first_order

Scalar: TypeAlias = 'float | Tensor'  # during tracing, a run-time scalar is a 0-d CPU tensor
Scalars: TypeAlias = 'Sequence[Scalar] | Tensor'
Floats = Sequence[float]
Tensors = Sequence[Tensor]

HAS_OPERATORS = hasattr(getattr(torch.library, 'CustomOpDef', None), 'register_effect')


def is_tracing() -> bool:
    """Whether fake tensor mode is active, in which a primitive must run as its operator."""
    return HAS_OPERATORS and _get_dispatch_mode(_FAKE_MODE) is not None


if HAS_OPERATORS:
    _get_dispatch_mode = torch._C._get_dispatch_mode
    _FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def is_scalar(value: object) -> bool:
    """Whether `value` is a number, or the 0-d CPU tensor that represents one during tracing."""
    if not isinstance(value, Tensor):
        return isinstance(value, int | float | torch.SymInt | torch.SymFloat)
    is_host_scalar = value.dtype is torch.float64 and value.ndim == 0 and value.is_cpu
    return is_host_scalar and not value.requires_grad and is_tracing()


class TensorSpec(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


def get_result_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


class Primitive:
    """A function of tensors and scalars. A subclass is a dataclass of its static parameters."""

    operator: ClassVar['torch.library.CustomOpDef']
    is_differentiable: ClassVar[bool] = False
    has_second_derivative: ClassVar[bool] = False
    has_side_effect: ClassVar[bool] = False  # the compiler must not remove or reorder the call
    constant_outputs: ClassVar[tuple[int, ...]] = ()  # indices of the non-differentiable outputs

    def __init_subclass__(cls, name: str) -> None:
        cls.is_differentiable = cls.differentiate is not Primitive.differentiate
        if HAS_OPERATORS:
            cls.operator = _register_operator(cls, name)

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        raise NotImplementedError

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        """By default there is one output, with the shape and dtype of the first input."""
        return [TensorSpec(tensors[0].shape, tensors[0].dtype)]

    def select_saved(self, tensors: Tensors, outputs: Tensors) -> Tensors:
        """Return the tensors to save for `differentiate`."""
        return tensors

    def differentiate(
        self, saved: Tensors, scalars: Scalars, upstream: Tensors, needs_grad: tuple[bool, ...]
    ) -> Gradients:
        """Return the gradients of the leading inputs. `upstream` holds None for an unused output.

        Autograd sums them over broadcast dimensions, and casts them to the inputs' dtypes.
        """
        raise NotImplementedError

    def __call__(self, *tensors: Tensor, scalars: Scalars = ()) -> Tensors:
        if is_tracing():
            return self._call_operator(list(tensors), scalars)
        floats: Any = scalars.tolist() if isinstance(scalars, Tensor) else scalars
        if self.is_differentiable and torch.is_grad_enabled():
            for tensor in tensors:  # an autograd node costs as much as a small kernel
                if tensor.requires_grad:
                    return _EagerFunction.apply((self, floats), *tensors)
        return self.compute(tensors, floats)

    def _call_operator(self, tensors: list[Tensor], scalars: Scalars) -> Tensors:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        fields = json.dumps(values, default=_encode_field, separators=(',', ':'))
        if isinstance(scalars, Tensor):
            return self.operator(tensors, fields, [], scalars)
        if all(isinstance(x, int | float) for x in scalars):
            return self.operator(tensors, fields, [float(x) for x in scalars], None)
        return self.operator(tensors, fields, [], stack_scalars(scalars, torch.float64))


def cast_scalar(value: Scalar, dtype: torch.dtype) -> Scalar:
    """Cast a run-time scalar, which would otherwise promote another 0-d tensor to float64."""
    return value.to(dtype) if isinstance(value, Tensor) else value


def stack_scalars(scalars: Sequence[Scalar], dtype: torch.dtype) -> Tensor:
    """Stack `scalars` into a CPU vector. A symbolic size stays symbolic."""
    wrap = partial(torch.full, (), dtype=dtype, device='cpu')
    return torch.stack([x.to(dtype) if isinstance(x, Tensor) else wrap(x) for x in scalars])


def _encode_field(value: 'expr.Expr | torch.SymInt') -> object:
    if isinstance(value, expr.Expr):
        return {'formula': expr.serialize(value)}
    return int(value)


def _decode_field(value: object) -> object:
    if isinstance(value, dict):
        return expr.deserialize(value['formula'])
    return tuple(map(_decode_field, value)) if isinstance(value, list) else value


class _Context(Context):
    primitive: Primitive
    scalars: Scalars
    needs_grad: tuple[bool, ...]
    scalar_gradients: list | None


def _save_for_backward(ctx: _Context, tensors: Tensors, outputs: Tensors) -> None:
    ctx.needs_grad = tuple([x.requires_grad for x in tensors])
    ctx.save_for_backward(*ctx.primitive.select_saved(tensors, outputs))
    ctx.set_materialize_grads(False)
    if ctx.primitive.constant_outputs:
        ctx.mark_non_differentiable(*(outputs[index] for index in ctx.primitive.constant_outputs))


def _compute_gradients(ctx: _Context, saved: Tensors, *upstream: Tensor) -> Gradients:
    gradients: Gradients = ()
    if any(x is not None for x in upstream):
        gradients = ctx.primitive.differentiate(saved, ctx.scalars, upstream, ctx.needs_grad)
    return *gradients, *[None] * (len(ctx.needs_grad) - len(gradients))


def _run_backward(ctx: _Context, upstream: Tensors) -> Gradients:
    """Each caller disables Dynamo, because a compiled training step includes `backward()`."""
    if ctx.primitive.has_second_derivative:
        return _compute_gradients(ctx, ctx.saved_tensors, *upstream)
    return run_first_order(_compute_gradients, ctx, *upstream)


class _EagerFunction(torch.autograd.Function):
    """Detaches the outputs: autograd forbids in-place writes to a view, and some heads do write."""

    @staticmethod
    def forward(ctx: _Context, call: tuple[Primitive, Floats], *tensors: Tensor) -> Tensors:
        ctx.primitive, ctx.scalars = call
        outputs = tuple([x.detach() for x in ctx.primitive.compute(tensors, ctx.scalars)])
        _save_for_backward(ctx, tensors, outputs)
        return outputs

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: _Context, *upstream: Tensor) -> Gradients:
        return None, *_run_backward(ctx, upstream)


def _conform_outputs(outputs: Tensors, specs: list[TensorSpec], inputs: Tensors) -> list[Tensor]:
    """Make an operator's outputs contiguous, of the declared dtype, and free of aliasing."""
    storages = {x.untyped_storage().data_ptr() for x in inputs}
    conforming = []
    for output, (shape, dtype) in zip(outputs, specs, strict=True):
        output = output.detach().reshape(shape).to(dtype).contiguous()
        if output.storage_offset() or output.untyped_storage().data_ptr() in storages:
            output = output.clone()
        storages.add(output.untyped_storage().data_ptr())
        conforming.append(output.detach())
    return conforming


def _register_operator(cls: type[Primitive], name: str) -> 'torch.library.CustomOpDef':
    """Register `cls` as `torch.ops.mmloss_ext.<name>`.

    The operator is tagged `cudagraph_unsafe`. Inductor warms up its CUDA graphs in a private memory
    pool, in which the cached lookup tables and the pending label checks must not be allocated.
    """

    @cache
    def load_primitive(fields: str) -> Primitive:
        return cls(*map(_decode_field, json.loads(fields)))

    def run_forward(
        tensors: list[Tensor], fields: str, scalars: list[float], scalar_tensor: Tensor | None
    ) -> list[Tensor]:
        primitive = load_primitive(fields)
        floats = scalars if scalar_tensor is None else scalar_tensor.tolist()
        outputs = primitive.compute(tensors, floats)
        return _conform_outputs(outputs, primitive.describe_outputs(tensors), tensors)

    def allocate_outputs(tensors: list[Tensor], fields: str, *_: object) -> list[Tensor]:
        device = tensors[0].device if tensors else torch.device('cpu')
        specs = load_primitive(fields).describe_outputs(tensors)
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in specs]

    def set_up_context(ctx: _Context, inputs: tuple, output: list[Tensor]) -> None:
        tensors, fields, scalars, scalar_tensor = inputs
        ctx.scalars = scalars if scalar_tensor is None else scalar_tensor
        ctx.scalar_gradients = None if scalars else []  # torch treats [] as a list of tensors
        ctx.primitive = load_primitive(fields)
        _save_for_backward(ctx, tensors, output)

    @torch.compiler.disable
    def run_backward(ctx: _Context, upstream: list[Tensor]) -> tuple:
        return list(_run_backward(ctx, upstream)), None, ctx.scalar_gradients, None

    qualified_name = f'mmloss_ext::{name}'
    tags = [torch.Tag.cudagraph_unsafe]
    operator = torch.library.custom_op(qualified_name, run_forward, mutates_args=(), tags=tags)
    operator.register_fake(allocate_outputs)
    if cls.is_differentiable:
        operator.register_autograd(run_backward, setup_context=set_up_context)
    if cls.has_side_effect:
        operator.register_effect(torch.library.EffectType.ORDERED)
    return operator
