"""Declares and launches kernels, with the same behavior on every Triton version."""

import random
import threading
from collections.abc import Callable
from functools import cache
from itertools import compress
from operator import attrgetter

import torch
import triton
import triton.language as tl
import triton.runtime.cache
from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel

TRITON_VERSION = tuple(map(int, triton.__version__.split('.')[:2]))

_MAX_COUNT = 2**31 - 2**16 - 1

# The calling convention of a compiled kernel differs between versions. Those whose source has not
# been checked launch through `JITFunction.run`, which binds the arguments again at every call.
_CACHES_LAUNCHES = TRITON_VERSION == (2, 1) or TRITON_VERSION >= (3, 6)

_COMPILATION_LOCK = threading.RLock()  # Triton's compiler and interpreter are not thread-safe


class _ThreadState(threading.local):
    """Each thread has a cache, because Triton 2.1 sets a thread's device in `JITFunction.run`."""

    def __init__(self) -> None:
        self.binaries: dict[tuple, tuple[CompiledKernel, tuple]] = {}


_thread_state = _ThreadState()
_get_dtype = attrgetter('dtype')

# Triton 2 names its temporary cache files with the global `random` generator, so a seeded run
# would depend on the contents of the cache. Restoring the state would rewind other threads too.
if getattr(triton.runtime.cache, 'random', None) is random:
    triton.runtime.cache.random = random.SystemRandom()


def device_function(function: Callable, **options: object) -> JITFunction:
    """`triton.jit`, without the annotations other than `constexpr`, which Triton 2.1 misreads."""
    annotations = function.__annotations__.items()
    function.__annotations__ = {name: hint for name, hint in annotations if hint is tl.constexpr}
    return triton.jit(function, **options)


def kernel(function: Callable) -> JITFunction:
    """Decorates a kernel. Its binary depends on dtypes and constants, not on sizes or addresses.

    So a new shape triggers no compilation, and a small input verifies the binary of a large one.
    """
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    runtime_names = [x for x in names if function.__annotations__.get(x) is not tl.constexpr]
    return device_function(function, do_not_specialize=runtime_names)


@cache
def get_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == 'cuda' else (9, 0)


def cast_to_supported_dtype(tensor: Tensor) -> Tensor:
    is_unsupported = tensor.dtype == torch.bfloat16 and get_capability(tensor.device) < (8, 0)
    return tensor.float() if is_unsupported else tensor


def count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)


def require_int32(count: int, unit: str) -> int:
    """Return `count`, or raise if it could overflow the 32-bit indices of a kernel."""
    if count > _MAX_COUNT:
        raise OverflowError(f'{count} {unit} exceed the Triton limit of {_MAX_COUNT}')
    return count


def _load_binary(
    function: JITFunction, arguments: tuple, constants: dict
) -> tuple[CompiledKernel, tuple]:
    """Return the binary on the current device, and the arguments that follow `arguments`."""
    if any(index < len(arguments) for index in function.constexprs):
        raise TypeError(f'{function.fn.__name__} got a constexpr by position, expected a keyword.')
    with _COMPILATION_LOCK:
        binary = function.run(*arguments, grid=(1,), warmup=True, **constants)
        binary[1, 1, 1]  # loads it onto the device
    names = [] if TRITON_VERSION == (2, 1) else function.arg_names[len(arguments) :]
    return binary, tuple(constants[name] for name in names)


@cache
def _locate_arguments(types: tuple[type, ...]) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    """The masks of the tensors and of the integers among arguments of `types`."""
    return tuple(issubclass(x, Tensor) for x in types), tuple(x is int for x in types)


def _get_signature(arguments: tuple) -> tuple:
    """Arguments with equal signatures have equal types in Triton."""
    types = tuple(map(type, arguments))
    tensor_mask, integer_mask = _locate_arguments(types)
    integers = [0, *compress(arguments, integer_mask)]
    ranges = None
    if min(integers) < -(2**31) or max(integers) >= 2**31:  # int32, int64 or uint64, by value
        ranges = tuple((-(2**31) <= x < 2**31, x < 2**63) for x in integers)
    return types, ranges, *map(_get_dtype, compress(arguments, tensor_mask))


def _run_on_current_device(
    function: JITFunction, grid_size: int, arguments: tuple, constants: dict, device_index: int
) -> None:
    if not (_CACHES_LAUNCHES and isinstance(function, JITFunction)):
        with _COMPILATION_LOCK:
            function[(grid_size,)](*arguments, **constants)
        return
    key = function.fn, device_index, _get_signature(arguments), *constants.items()
    binaries = _thread_state.binaries
    if (entry := binaries.get(key)) is None:
        entry = binaries[key] = _load_binary(function, arguments, constants)
    binary, constant_values = entry
    binary[grid_size, 1, 1](*arguments, *constant_values)  # on the current stream


def run_kernel(function: JITFunction, grid_size: int, arguments: tuple, constants: dict) -> None:
    """Launch a `kernel` on a 1-D grid, because only the first dimension may exceed 65535.

    This is the one function that launch counting and tests replace.
    """
    device_index = arguments[0].get_device()  # -1 in the interpreter
    if device_index < 0 or device_index == torch.cuda.current_device():
        _run_on_current_device(function, grid_size, arguments, constants, device_index)
    else:
        with torch.cuda.device(device_index):
            _run_on_current_device(function, grid_size, arguments, constants, device_index)


def launch_kernel(
    function: JITFunction, grid_size: int, *arguments: object, **constants: object
) -> None:
    """`enable_fp_fusion=False` prevents the compiler from contracting `a * b + c`."""
    constants.setdefault('enable_fp_fusion', True)  # Triton's default depends on its version
    if TRITON_VERSION == (2, 1):  # it has no such option, and always contracts
        del constants['enable_fp_fusion']
    run_kernel(function, grid_size, arguments, constants)
