"""The functions on SIMD vectors, and the decorators of CPU kernels.

The functions can be called only from compiled code. The parameters of a `builtin` are those of the
lambda in its decorator.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import njit, types

from .disk_cache import DiskCache
from .vector_type import F32_VECTOR, FLOATS, I32, I32_VECTOR, MASK, WIDTH, Call, Vector, builtin

# Kernels allocate nothing, so they need no reference counting and compile faster.
_OPTIONS = dict(error_model='numpy', no_cfunc_wrapper=True, _nrt=False)
subroutine = njit(no_cpython_wrapper=True, **_OPTIONS)
inline = njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)

_MIN_EXPONENT = -86.0
_LOG2_E = 1.4426950408889634
# Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
_ROUNDING_OFFSET = 1.5 * 2**23 + 127


def kernel(function: Callable) -> Callable:
    """Decorates an entry point, which Python calls. Its machine code is cached on disk."""
    compiled = njit(nogil=True, **_OPTIONS)(function)
    compiled._cache = DiskCache(function)
    return compiled


@builtin(lambda scalar: FLOATS)
def broadcast(call: Call) -> ir.Value:
    return call.get_vector(0)


@builtin(lambda count: MASK)
def mask_first(call: Call) -> ir.Value:
    return call.get_prefix_mask(0)


@builtin(lambda mask, if_true, if_false: FLOATS)
def where(call: Call) -> ir.Value:
    return call.builder.select(call.values[0], call.get_vector(1), call.get_vector(2))


@builtin(lambda mask: types.boolean)
def reduce_any(call: Call) -> ir.Value:
    bits = call.builder.bitcast(call.values[0], ir.IntType(WIDTH))
    return call.builder.icmp_unsigned('!=', bits, bits.type(0))


@builtin(lambda x: types.float64)
def reduce_sum(call: Call) -> ir.Value:
    double = ir.DoubleType()
    doubles = call.builder.fpext(call.values[0], ir.VectorType(double, WIDTH))
    result = call.emit_intrinsic(f'vector.reduce.fadd.v{WIDTH}f64', double, double(0), doubles)
    result.fastmath.add('reassoc')
    return result


@builtin(lambda x: FLOATS)
def abs(call: Call) -> ir.Value:
    return call.emit_intrinsic(f'fabs.v{WIDTH}f32', F32_VECTOR, call.get_vector(0))


@builtin(lambda x: FLOATS)
def sqrt(call: Call) -> ir.Value:
    return call.emit_intrinsic(f'sqrt.v{WIDTH}f32', F32_VECTOR, call.get_vector(0))


@builtin(lambda x: FLOATS)
def _shift_to_exponent(call: Call) -> ir.Value:
    """The float whose exponent field holds the low bits of x."""
    bits = call.builder.bitcast(call.values[0], I32_VECTOR)
    return call.builder.bitcast(call.builder.shl(bits, I32_VECTOR(23)), F32_VECTOR)


@builtin(lambda x: FLOATS)
def _extract_exponent(call: Call) -> ir.Value:
    """The biased exponent of a positive x: floor(log2 x) + 127."""
    bits = call.builder.bitcast(call.values[0], I32_VECTOR)
    return call.builder.sitofp(call.builder.lshr(bits, I32_VECTOR(23)), F32_VECTOR)


@builtin(lambda address, scalar_type: types.CPointer(scalar_type.dtype))
def cast_pointer(call: Call) -> ir.Value:
    pointer_type = call.context.get_value_type(types.CPointer(call.types[1].dtype))
    return call.builder.inttoptr(call.values[0], pointer_type)


@builtin(lambda source, offset: FLOATS)
def load(call: Call) -> ir.Value:
    """Load 16 elements of any numeric type as float32, starting at a flat offset."""
    return call.convert_to_floats(call.builder.load(call.get_vector_address(), align=1))


@builtin(lambda source, offset, count: FLOATS)
def _load_masked(call: Call) -> ir.Value:
    mask, zeros = call.get_prefix_mask(2), call.memory_type(None)
    arguments = call.get_vector_address(), I32(1), mask, zeros
    return call.convert_to_floats(call.emit_masked_access('load', zeros.type, *arguments))


@builtin(lambda source, offset, count, stride: FLOATS)
def load_strided(call: Call) -> ir.Value:
    """Uses scalar loads, which are faster than the gather instruction on many processors."""
    loaded = call.memory_type(None)
    for lane, address in call.get_lane_addresses(count_index=2):
        loaded = call.builder.insert_element(loaded, call.builder.load(address), lane)
    return call.convert_to_floats(loaded)


@builtin(lambda target, offset, value: types.void)
def store(call: Call) -> None:
    call.builder.store(call.get_vector(2), call.get_vector_address(), align=1)


@builtin(lambda target, offset, value, count: types.void)
def _store_masked(call: Call) -> None:
    address, mask = call.get_vector_address(), call.get_prefix_mask(3)
    call.emit_masked_access('store', ir.VoidType(), call.get_vector(2), address, I32(1), mask)


@builtin(lambda target, offset, value, count, stride: types.void)
def store_strided(call: Call) -> None:
    """Stores the last lane first, so that a valid lane overwrites those clamped to its address."""
    for lane, address in reversed(call.get_lane_addresses(count_index=3)):
        call.builder.store(call.builder.extract_element(call.get_vector(2), lane), address)


@inline
def load_first(source: np.ndarray, offset: int, count: int) -> Vector:
    """Load up to `count` elements. The other lanes are 0.

    It branches because, without AVX-512, a masked access is many times slower than a plain one.
    """
    return load(source, offset) if count >= WIDTH else _load_masked(source, offset, count)


@inline
def store_first(target: np.ndarray, offset: int, value: Vector, count: int) -> None:
    if count >= WIDTH:
        store(target, offset, value)
    else:
        _store_masked(target, offset, value, count)


@inline
def _approximate_exp(x: Vector) -> Vector:
    """The relative error is (3 + |x|) * 1e-7, like that from rounding x. Infinite from 88.4 to 89.

    Estrin's scheme shortens the dependency chain of the polynomial.
    """
    rounded = x * _LOG2_E + _ROUNDING_OFFSET
    r = x * _LOG2_E - (rounded - _ROUNDING_OFFSET)
    r2 = r * r
    series = (0.240222421 + r * 0.0555073374) + r2 * (0.00967151281 + r * 0.00132647272)
    return ((1.0 + r * 0.693146978) + r2 * series) * _shift_to_exponent(rounded)


@inline
def exp_nonpositive(x: Vector) -> Vector:
    """exp(x) for x <= 0. The result is clamped at about 1e-37, because denormals are slow."""
    return _approximate_exp(where(x < _MIN_EXPONENT, _MIN_EXPONENT, x))


@inline
def exp(x: Vector) -> Vector:
    return where(x < _MIN_EXPONENT, 0.0, _approximate_exp(where(x > 89.0, 89.0, x)))


@inline
def log(x: Vector) -> Vector:
    """Accurate to 2 ULP for x from 1e-37 to 1e38."""
    n = _extract_exponent(x * 0.70710678) - 126.0
    r = x * _shift_to_exponent(_ROUNDING_OFFSET - n) - 1.0  # x / 2^n - 1, within [-0.3, 0.42]
    r2 = r * r
    low = (-0.499999976 + r * 0.3333333) + r2 * (-0.250007812 + r * 0.200012345)
    high = (-0.166266456 + r * 0.14204856) + r2 * (-0.131275557 + r * 0.127226728 - r2 * 0.07673641)
    result = n * 0.6931471805599453 + (r + r2 * (low + r2 * r2 * high))
    special = where(x == 0.0, -np.inf, where(x < 0.0, np.nan, x))
    return where((x > 0.0) & (x < np.inf), result, special)
