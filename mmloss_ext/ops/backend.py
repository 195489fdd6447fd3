"""Selects the backend of a call, and logs each selection once.

A backend is a package of `kernels`, or a `VerifyingBackend` proxy of one.
"""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..kernels import eager
from ..kernels.failures import describe_error, get_installation_hint
from ..kernels.verification import VerifyingBackend

LOG = logging.getLogger('mmloss_ext')
_VARIABLE = 'MMLOSS_BACKEND'
_PACKAGES = {'torch': 'eager', 'numba': 'cpu', 'triton': 'gpu'}
_BACKEND_BY_DEVICE_TYPE = {'cpu': 'numba', 'cuda': 'triton'}

# `os.environ.get` encodes its key and catches a KeyError, which takes several microseconds.
_ENCODED_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_ENCODED_VARIABLE = os.environ.encodekey(_VARIABLE)

_selected_backends: dict[tuple[str, torch.device], object] = {}
_SELECTION_LOCK = threading.RLock()  # guards every write to `_selected_backends`


def get_backend(*tensors: Tensor) -> Any:
    """Return the backend for `tensors`. Only the torch backend computes in float64."""
    device = tensors[0].device
    has_float64 = tensors[0].dtype is torch.float64
    for tensor in tensors[1:]:
        if tensor.device != device:
            raise ValueError(f'Expected inputs on one device, got {device} and {tensor.device}.')
        has_float64 |= tensor.dtype is torch.float64
    name = _ENCODED_ENVIRONMENT.get(_ENCODED_VARIABLE)
    backend = _select_backend(os.environ.decodevalue(name) if name else 'auto', device)
    return eager if has_float64 else backend


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Override MMLOSS_BACKEND in all threads.

    Selections made in the block are discarded on exit, so they do not suppress later log lines.
    """
    previous_name = os.environ.get(_VARIABLE, '')
    previous_keys = set(_selected_backends)
    os.environ[_VARIABLE] = name
    try:
        yield
    finally:
        os.environ[_VARIABLE] = previous_name
        with _SELECTION_LOCK:
            for key in _selected_backends.keys() - previous_keys:
                del _selected_backends[key]


def _select_backend(name: str, device: torch.device) -> object:
    if (backend := _selected_backends.get((name, device))) is not None:
        return backend
    with _SELECTION_LOCK:
        if (name, device) not in _selected_backends:  # another thread may have selected it
            if name == 'auto':
                _select_auto_backend(device)
            else:
                _select_named_backend(name, device)
        return _selected_backends[name, device]


def _store_selection(backend: Any, name: str, device: torch.device, reason: str) -> None:
    with _SELECTION_LOCK:
        _selected_backends[name, device] = backend
    LOG.info('mmloss_ext uses the %s backend on %s: %s.', backend.NAME, device, reason)


def _import_backend(name: str) -> ModuleType:
    return import_module(f'mmloss_ext.kernels.{_PACKAGES[name]}')


def _select_named_backend(name: str, device: torch.device) -> None:
    """Raise if the backend is unavailable. Only `auto` falls back to torch."""
    if name not in _PACKAGES:
        raise ValueError(f'{_VARIABLE}={name!r} is unknown, expected auto, {", ".join(_PACKAGES)}.')
    try:
        backend = _import_backend(name)
    except Exception as error:
        raise ImportError(
            f'{_VARIABLE}={name} failed to import ({describe_error(error)}). Install {name}, or '
            f'unset {_VARIABLE}.'
        ) from error
    if reason := backend.get_unsupported_reason(device):
        raise NotImplementedError(
            f'{_VARIABLE}={name} does not support the device {device}: {reason}. Unset {_VARIABLE}.'
        )
    _store_selection(backend, name, device, f'it is set by {_VARIABLE}')


def _select_auto_backend(device: torch.device) -> None:
    name = _BACKEND_BY_DEVICE_TYPE.get(device.type)
    if name is None or (name == 'triton' and torch.version.hip is not None):
        return _store_selection(eager, 'auto', device, 'this device type has no fused kernels')
    try:
        package = _import_backend(name)
    except Exception as error:  # a broken installation can raise any exception
        return _fall_back_to_torch(name, device, error)
    if reason := package.get_unsupported_reason(device):
        return _store_selection(eager, 'auto', device, reason)
    backend: object = package
    reason = f'{name} {sys.modules[name].__version__} supports this device'
    if name == 'triton':  # it compiles for a GPU model that may be untested
        backend = VerifyingBackend(package, device, partial(_fall_back_to_torch, name, device))
        reason += ', and each kernel is verified against torch before its first use'
    _store_selection(backend, 'auto', device, reason)


def _fall_back_to_torch(name: str, device: torch.device, error: Exception) -> None:
    reason = f'{name} failed ({describe_error(error)})'
    _store_selection(eager, 'auto', device, reason)
    hint = get_installation_hint(error) or f'Set {_VARIABLE}={name} for the full traceback'
    warnings.warn(
        f'mmloss_ext falls back to the slower torch backend on {device}, because {reason}. '
        f'{hint}. Set {_VARIABLE}=torch to suppress this warning.',
        RuntimeWarning,
        stacklevel=2,
    )
