"""Cached constant tensors that are safe to read on any CUDA stream and in a CUDA graph."""

import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar('T')

GENERATION_SIZE = 1024

_devices_in_use: set[torch.device] = set()


def is_capturing() -> bool:
    """Whether the current CUDA stream is being captured in a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def require_warm_up(resource: str) -> None:
    """Raise during a capture, in which `resource` cannot be created."""
    if is_capturing():
        raise RuntimeError(
            f'mmloss_ext cannot create {resource} during CUDA graph capture. Before the capture, '
            'run a warm-up step with the same shapes, dtypes and options.'
        )


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    _devices_in_use.add(device)
    return torch.cuda.Stream(device, priority=-1)


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device`. The copy is complete on return, for every stream.

    It runs on a dedicated stream, so the host does not wait for the caller's queued kernels.
    """
    if device.type != 'cuda':
        return tensor.to(device)
    require_warm_up('a lookup table')
    stream = _get_upload_stream(device)
    with torch.cuda.stream(stream):
        uploaded = tensor.to(device, non_blocking=True)
    stream.record_event().synchronize()
    return uploaded


def cache_constants(build: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of positional arguments whose tensors come from `upload_tensor`.

    An evicted entry is freed one generation later, after a synchronization, as a queued kernel may
    still read it. An entry that a CUDA graph has captured is never freed.
    """
    current: dict[Hashable, T] = {}
    previous: dict[Hashable, T] = {}
    captured: dict[int, T] = {}
    lock = threading.Lock()

    @wraps(build)
    def get_cached(*key: Hashable) -> T:
        nonlocal current, previous
        value = current.get(key)
        if value is None:
            with lock, torch.inference_mode(False):
                if len(current) >= GENERATION_SIZE and not is_capturing():
                    for device in tuple(_devices_in_use):
                        torch.cuda.synchronize(device)
                    current, previous = {}, current
                value = current.setdefault(key, previous[key] if key in previous else build(*key))
        if _devices_in_use and is_capturing():
            captured[id(value)] = value
        return value

    return get_cached


@cache_constants
def get_constant(
    values: float | tuple[float, ...] | range, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A cached scalar or vector. Callers share the result, so it must not be modified."""
    return upload_tensor(torch.tensor(values, dtype=dtype, device='cpu'), device)
