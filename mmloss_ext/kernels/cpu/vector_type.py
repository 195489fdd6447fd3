"""A SIMD vector type of 16 lanes for Numba kernels, with its operators.

LLVM maps it to AVX-512, AVX2 or NEON registers. Unlike the auto-vectorizer, it never falls back to
scalar code silently, and it keeps per-pixel state in registers across the loop over classes.
A scalar operand is broadcast to all lanes. `simd.py` defines the functions on vectors.
"""

import operator
from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16
I32, I64 = ir.IntType(32), ir.IntType(64)
I32_VECTOR, F32_VECTOR = ir.VectorType(I32, WIDTH), ir.VectorType(ir.FloatType(), WIDTH)


class Vector(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f'Vector({element})')


FLOATS, MASK = Vector(types.float32), Vector(types.boolean)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, WIDTH))


class Call:
    """One call that is being lowered to LLVM IR. An `index` is that of one of its arguments.

    In a memory access, argument 0 is a contiguous array or a pointer, and argument 1 a flat offset.
    """

    def __init__(
        self, context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list
    ) -> None:
        self.context, self.builder = context, builder
        self.types, self.values = signature.args, values

    @property
    def memory_type(self) -> ir.VectorType:
        return ir.VectorType(self.context.get_data_type(self.types[0].dtype), WIDTH)

    def get_scalar(self, index: int, dtype: types.Type = types.int64) -> ir.Value:
        return self.context.cast(self.builder, self.values[index], self.types[index], dtype)

    def get_vector(self, index: int) -> ir.Value:
        if isinstance(self.types[index], Vector):
            return self.values[index]
        return self._broadcast_scalar(self.get_scalar(index, types.float32))

    def get_prefix_mask(self, index: int) -> ir.Value:
        count = self._broadcast_scalar(self.builder.trunc(self.get_scalar(index), I32))
        return self.builder.icmp_signed('<', I32_VECTOR(list(range(WIDTH))), count)

    def get_vector_address(self) -> ir.Value:
        return self.builder.bitcast(self._get_element_address(), self.memory_type.as_pointer())

    def get_lane_addresses(self, count_index: int) -> list[tuple[ir.Value, ir.Value]]:
        """Each lane with its address. The stride is the argument after the count.

        The lanes from the count on repeat the last valid address.
        """
        builder, address = self.builder, self._get_element_address()
        count, stride = self.get_scalar(count_index), self.get_scalar(count_index + 1)
        addresses = [(I32(0), address)]
        for lane in range(1, WIDTH):
            step = builder.select(builder.icmp_signed('<', I64(lane), count), stride, I64(0))
            address = builder.gep(address, [step])
            addresses.append((I32(lane), address))
        return addresses

    def emit_intrinsic(self, name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(return_type, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f'llvm.{name}')
        return self.builder.call(function, args)

    def emit_masked_access(self, op: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
        suffix = 'f32' if self.memory_type == F32_VECTOR else str(self.memory_type.element)
        return self.emit_intrinsic(f'masked.{op}.v{WIDTH}{suffix}.p0', return_type, *args)

    def convert_to_floats(self, loaded: ir.Value) -> ir.Value:
        dtype = self.types[0].dtype
        if dtype == types.float32:
            return loaded
        convert = self.builder.sitofp if getattr(dtype, 'signed', False) else self.builder.uitofp
        return convert(loaded, F32_VECTOR)

    def _broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        zeros = ir.VectorType(scalar.type, WIDTH)(None)
        vector = self.builder.insert_element(zeros, scalar, I32(0))
        return self.builder.shuffle_vector(vector, vector, I32_VECTOR(None))

    def _get_element_address(self) -> ir.Value:
        base = self.values[0]
        if not isinstance(self.types[0], types.CPointer):
            base = self.context.make_array(self.types[0])(self.context, self.builder, base).data
        return self.builder.gep(base, [self.get_scalar(1)])


def _register_function(
    function: Callable, infer_type: Callable, emit: Callable, *overloads: tuple
) -> None:
    """Register `function` with Numba, for each tuple of argument types in `overloads`.

    `infer_type` maps the argument types to the result type or None, and `emit` lowers a `Call`.
    """

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list
    ) -> ir.Value:
        value = emit(Call(context, builder, signature, values))
        return context.get_dummy_value() if signature.return_type == types.void else value

    type_callable(function)(lambda context: infer_type)
    for argument_types in overloads:
        lower_builtin(function, *argument_types)(lower_call)


def builtin(infer_type: Callable) -> Callable[[Callable], Callable]:
    """Decorates an emitter. Compiled code calls it with the parameters of `infer_type`."""

    def register_emitter(emit: Callable) -> Callable:
        _register_function(emit, infer_type, emit, (types.VarArg(types.Any),))
        return emit

    return register_emitter


_BINARY_OVERLOADS = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)
_COMPARISONS = {'lt': '<', 'le': '<=', 'gt': '>', 'ge': '>=', 'eq': '==', 'ne': '!='}


def _infer_vector_type(a: types.Type, b: types.Type) -> Vector | None:
    vector_types = {operand for operand in (a, b) if isinstance(operand, Vector)}
    return vector_types.pop() if len(vector_types) == 1 else None


def _infer_mask_type(a: types.Type, b: types.Type) -> Vector | None:
    return MASK if _infer_vector_type(a, b) else None


def _register_arithmetic(name: str, opcode: str, *flags: str) -> None:
    def emit(call: Call) -> ir.Value:
        return getattr(call.builder, opcode)(call.get_vector(0), call.get_vector(1), flags=flags)

    for function in getattr(operator, f'__{name}__'), getattr(operator, f'__i{name}__'):
        _register_function(function, _infer_vector_type, emit, *_BINARY_OVERLOADS)


def _emit_comparison(symbol: str, call: Call) -> ir.Value:
    compare = call.builder.fcmp_unordered if symbol == '!=' else call.builder.fcmp_ordered
    return compare(symbol, call.get_vector(0), call.get_vector(1))


def _emit_negation(call: Call) -> ir.Value:
    return call.builder.fneg(call.values[0])


# 'contract' allows fused multiply-add. No other fast-math flag is set, so NaN propagates.
_register_arithmetic('add', 'fadd', 'contract')
_register_arithmetic('sub', 'fsub', 'contract')
_register_arithmetic('mul', 'fmul', 'contract')
_register_arithmetic('truediv', 'fdiv')
_register_arithmetic('and', 'and_')
_register_arithmetic('or', 'or_')
_register_function(operator.neg, lambda x: _infer_vector_type(x, x), _emit_negation, (Vector,))
for name, symbol in _COMPARISONS.items():
    emitter = partial(_emit_comparison, symbol)
    _register_function(getattr(operator, name), _infer_mask_type, emitter, *_BINARY_OVERLOADS)
