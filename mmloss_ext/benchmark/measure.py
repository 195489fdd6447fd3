"""Time and peak memory of alternative implementations of one step."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

Step = Callable[[], object]
# Implementation names, which are also JSON keys.
FUSED, COMPILED, ZERO_COST = 'ours', 'torch.compile', 'zero-cost loss'


@dataclass(frozen=True)
class Case:
    """One row group of the benchmark.

    `build` makes the inputs on a device and returns each implementation's forward and backward
    step by name. This package's is named `FUSED`. `floor_bytes` is the minimum that any
    implementation must read and write.
    """

    name: str
    build: Callable[[torch.device], dict[str, Step]]
    floor_bytes: int = 0
    needs_gpu: bool = False


def make_case(name: str, build: Callable, floor_bytes: int = 0, **options: object) -> Case:
    """`options` fill the template `name` and are passed to `build`."""
    return Case(name.format(**options), partial(build, **options), floor_bytes)


def make_backward_step(loss: Callable, pred: Tensor, *args: object, **kwargs: object) -> Step:
    """`loss` returns the loss, or a tuple that starts with it."""

    def run_step() -> object:
        result = loss(pred, *args, **kwargs)
        return torch.autograd.grad(result[0] if isinstance(result, tuple) else result, pred)

    return run_step


def make_torch_steps(loss: Callable, pred: Tensor, *args: object) -> dict[str, Step]:
    """A baseline in plain torch, and on CUDA its compiled variant too."""
    variants = {'plain torch': loss}
    if pred.is_cuda:
        variants[COMPILED] = torch.compile(loss, dynamic=False)
    return {name: make_backward_step(variant, pred, *args) for name, variant in variants.items()}


@dataclass(frozen=True)
class Measurement:
    median_ms: float  # wall time, until the device has finished
    spread_ms: float  # interquartile range
    peak_mib: float | None
    host_ms: float | None = None  # until the step returns, with its waits at synchronizations
    device_ms: float | None = None  # the sum of its kernels and copies on a GPU


class _Times(NamedTuple):
    wall_ms: float
    host_ms: float


def _time_step(step: Step, device: torch.device) -> _Times:
    start = time.perf_counter()
    step()
    host_seconds = time.perf_counter() - start
    if device.type == 'cuda':
        torch.cuda.synchronize(device)
    return _Times(1e3 * (time.perf_counter() - start), 1e3 * host_seconds)


def _measure_device_ms(step: Step, device: torch.device) -> float | None:
    """In a call of its own, because the profiler slows the host."""
    if device.type != 'cuda':
        return None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _time_step(step, device)
    events = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.time_range.elapsed_us() for event in events) / 1e3


def _read_memory_kib(field: str) -> int:
    return int(re.findall(rf'{field}:\s+(\d+)', Path('/proc/self/status').read_text())[0])


def measure_once(step: Step, device: torch.device) -> Measurement:
    """Measure one call's time, and its peak memory beyond its inputs."""
    gc.collect()
    if device.type == 'cuda':
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        ms = _time_step(step, device).wall_ms
        return Measurement(ms, 0, (torch.cuda.max_memory_allocated(device) - before) / 2**20)
    if sys.platform != 'linux':
        return Measurement(_time_step(step, device).wall_ms, 0, None)
    # Resident memory counts NumPy's and Numba's buffers too, which torch's profiler misses.
    ctypes.CDLL(None).malloc_trim(0)
    Path('/proc/self/clear_refs').write_text('5')
    before = _read_memory_kib('VmRSS')
    ms = _time_step(step, device).wall_ms
    return Measurement(ms, 0, (_read_memory_kib('VmHWM') - before) / 2**10)


def measure_steps(
    steps: dict[str, Step], device: torch.device, rounds: int = 5, round_seconds: float = 0.2
) -> dict[str, Measurement]:
    """Interleave warmed-up steps, so that a change in machine load affects all of them."""
    times: dict[str, list[_Times]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            deadline = time.perf_counter() + round_seconds
            times[name].append(_time_step(step, device))
            while time.perf_counter() < deadline:
                times[name].append(_time_step(step, device))
    results = {}
    for name, samples in times.items():
        low, median, high = statistics.quantiles([x.wall_ms for x in samples], method='inclusive')
        host_ms = statistics.median(x.host_ms for x in samples)
        device_ms = _measure_device_ms(steps[name], device)
        peak_mib = measure_once(steps[name], device).peak_mib
        results[name] = Measurement(median, high - low, peak_mib, host_ms, device_ms)
    return results
