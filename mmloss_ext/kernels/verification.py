"""Verifies each kernel against the torch backend before its first use on a device."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from . import PRIMITIVES, eager
from .constants import is_capturing, require_warm_up
from .failures import describe_error, is_out_of_memory, is_transient
from .layout import get_per_pixel_flags, has_large_cells, is_resized
from .verification_inputs import INPUT_FACTORIES

MAX_ATTEMPTS = 3  # consecutive transient failures of one kernel that disable the backend


def _get_type_key(values: Sequence) -> tuple:
    """Replace each tensor by its dtype, and each number by None."""
    key: list[Hashable] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is float:
            key.append(None)
        elif isinstance(value, (list, tuple)):
            key.append(_get_type_key(value))
        else:
            key.append(getattr(value, 'dtype', value))
    return tuple(key)


def _get_kernel_key(name: str, arguments: tuple) -> Hashable:
    """Calls of the primitive `name` with equal keys run the same compiled kernels."""
    if name == 'evaluate_formula':
        return arguments[0].kernel_key
    if name == 'predict_classes':
        return arguments[0].dtype, arguments[1].get_resize_flags(arguments[0])
    variant: Hashable = None
    if name == 'evaluate_channels':
        variant = get_per_pixel_flags(arguments[1]), arguments[2]
    elif name == 'encode_labels':
        variant = arguments[1:]
    elif name in ('compute_softmax', 'sum_over_classes', 'sum_onto_source'):
        pixels = arguments[:2] if name == 'compute_softmax' else arguments[1:3]
        variant = is_resized(*pixels), name == 'sum_onto_source' and has_large_cells(*pixels)
    return _get_type_key(arguments), variant


def _assert_close(name: str, actual: Tensor, expected: Tensor) -> None:
    epsilon = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    tolerance = max(2e-4, 2 * epsilon) if epsilon else 0
    actual, expected = actual.cpu().double().reshape(expected.shape), expected.double()
    atol = tolerance * (0.05 + expected.nan_to_num(0, 0, 0).abs().mean().item())
    differs = ~actual.isclose(expected, tolerance, atol, equal_nan=True)
    if differs.any():
        raise ArithmeticError(
            f'{name} returned {actual[differs][0]:.6g}, expected {expected[differs][0]:.6g}; '
            f'{differs.sum()} of {differs.numel()} test values differ from the torch backend'
        )


@torch.no_grad()
def verify_kernel(backend: ModuleType, name: str, arguments: tuple, device: torch.device) -> None:
    """Raise unless the kernels that `arguments` select match torch on a small input.

    A backward pass is a separate primitive call, and is verified in the same way.
    """
    with torch.device('cpu'):
        inputs = INPUT_FACTORIES[name](torch.Generator().manual_seed(0), *arguments)
        expected = getattr(eager, name)(*inputs)
    actual = getattr(backend, name)(*tree_map_only(Tensor, lambda x: x.to(device), inputs))
    if name == 'encode_labels':  # the torch backend returns None for the mask
        expected = expected[0], expected[0] >= 0, expected[2]
    for result, reference in zip(tree_flatten(actual)[0], tree_flatten(expected)[0], strict=True):
        if result is not None:
            _assert_close(name, result, reference)


class VerifyingBackend:
    """A thread-safe proxy of `backend` that verifies each kernel before its first use.

    If a kernel fails, torch computes that call. Unless the failure is transient, `on_failure` is
    called once, and torch computes all later calls too.
    """

    def __init__(
        self, backend: ModuleType, device: torch.device, on_failure: Callable[[Exception], None]
    ) -> None:
        vars(self).update(vars(backend))
        for name in PRIMITIVES:
            if getattr(backend, name) is not getattr(eager, name):
                setattr(self, name, partial(self._call_primitive, name))
        self._backend = backend
        self._device = device
        self._on_failure = on_failure
        self._verified_keys: set[Hashable] = set()
        self._failure_counts: Counter[Hashable] = Counter()
        self._has_failed = False
        self._lock = threading.RLock()

    def _call_primitive(self, name: str, *arguments: object) -> object:
        if self._has_failed:
            return getattr(eager, name)(*arguments)
        key = name, _get_kernel_key(name, arguments)
        try:
            if key not in self._verified_keys:
                self._verify_once(key, name, arguments)
            result = getattr(self._backend, name)(*arguments)
        except torch.cuda.OutOfMemoryError:
            raise  # torch would need more memory, and the caller may retry with a smaller batch
        except Exception as error:  # a compiler, a driver and a linker may raise anything
            if is_out_of_memory(error):  # use the message that retry handlers, e.g. mmdet's, match
                message = f'CUDA out of memory. {describe_error(error)}'
                raise torch.cuda.OutOfMemoryError(message) from error
            if is_capturing():
                raise  # the graph may already hold some of this call's launches
            # If torch raises too, the arguments or the CUDA context are invalid, not the kernel.
            result = getattr(eager, name)(*arguments)
            self._record_failure(key, error)
        else:
            if self._failure_counts:
                self._failure_counts.pop(key, None)
        return result

    def _verify_once(self, key: Hashable, name: str, arguments: tuple) -> None:
        require_warm_up(f'a verified {name} kernel')
        with self._lock:
            if key not in self._verified_keys:
                verify_kernel(self._backend, name, arguments, self._device)
                self._verified_keys.add(key)

    def _record_failure(self, key: Hashable, error: Exception) -> None:
        with self._lock:
            if self._has_failed:
                return
            should_retry = isinstance(error, OverflowError)  # only this input is too large
            if is_transient(error):
                self._failure_counts[key] += 1
                should_retry = self._failure_counts[key] < MAX_ATTEMPTS
            if should_retry:
                warnings.warn(
                    f'mmloss_ext ran one call on its torch backend on {self._device} '
                    f'({describe_error(error)}). Later calls try {self._backend.NAME} again.',
                    RuntimeWarning,
                    stacklevel=2,
                )
            else:
                self._has_failed = True
                self._on_failure(error)
