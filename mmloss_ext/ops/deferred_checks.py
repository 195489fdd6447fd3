"""Checks of tensor values that do not synchronize a GPU.

On the CPU a failed check raises immediately. On CUDA the checks are queued, the values of a queue
are copied to the host in one asynchronous transfer, and a later check or `finish_checks` raises.
"""

import atexit
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.constants import is_capturing, require_warm_up, upload_tensor
from .backend import LOG
from .primitive import Floats, Primitive, Tensors, TensorSpec, is_tracing

FindDetail = Callable[[], Tensor]

_RECORD_COUNT = 1024  # the maximum number of distinct rules in the CUDA graphs of one device

# The losses of a step run within milliseconds, so a rate limit gives about one transfer per step.
_MIN_TRANSFER_INTERVAL = 0.02  # in seconds
_MAX_QUEUE_LENGTH = 64  # a queued check keeps its labels in memory


@dataclass
class _Rule(Primitive, name='check_values'):
    """The range that some values must lie in. Calling it puts the check into a traced graph."""

    low: float
    high: float
    message: str  # a format string, with one {} for each detail value

    has_side_effect = True

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        """The inputs are cloned: the graph reuses their memory before a deferred check runs."""
        values, *details = (x.clone() for x in tensors)
        _start_check(self, values, details[0].detach if details else None)
        return [tensors[0].new_empty(0)]

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        return [TensorSpec((0,), tensors[0].dtype)]

    def create_error(self, details: list[float]) -> ValueError:
        texts = (f'{x:.0f}' if float(x).is_integer() else f'{x:g}' for x in details)
        return ValueError(self.message.format(*texts))

    def check_values(self, values: float | list[float], find_detail: FindDetail | None) -> None:
        """Raise unless the ascending `values` lie in [low, high].

        The message is formatted with the result of `find_detail`, or else with `values`.
        """
        numbers = values if isinstance(values, list) else [values]
        if numbers[0] < self.low or numbers[-1] > self.high:
            raise self.create_error(numbers if find_detail is None else [find_detail().item()])


class _GraphRecords:
    """Records the checks that fail in replays of CUDA graphs, during which no Python code runs.

    Each rule has a record: a failure flag and two detail values. A replay sets it if the check
    fails, and copies it to pinned host memory. It stays set until it is reported.
    """

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        require_warm_up('the buffers of its label checks')
        zeros = torch.zeros(_RECORD_COUNT, 3, dtype=torch.float64, device='cpu')
        self._records, self._host_records = upload_tensor(zeros, device), zeros.pin_memory()
        self._flags = self._host_records.numpy()[:, 0]
        self._rules: list[_Rule] = []

    @torch.no_grad()
    def capture_check(self, rule: _Rule, values: Tensor, find_detail: FindDetail | None) -> None:
        if rule not in self._rules:
            self._rules.append(rule)
        index = self._rules.index(rule)
        values = values.reshape(-1)
        failed = values[-1] > rule.high
        if rule.low > -math.inf:
            failed |= values[0] < rule.low
        details = values if find_detail is None else find_detail().reshape(1)
        record = self._records[index]
        record[1:].copy_(torch.where(failed, details, record[1:]))
        record[0].masked_fill_(failed, 1)
        self._host_records[index].copy_(record, non_blocking=True)

    def raise_failure(self, wait: bool) -> None:
        if not self._rules or not (wait or self._flags[: len(self._rules)].any()):
            return
        torch.cuda.synchronize(self._records.device)
        records = self._host_records[: len(self._rules)].tolist()
        for rule, (failed, *details) in zip(self._rules, records, strict=True):
            if failed:
                self._records.copy_(self._host_records.zero_())
                raise rule.create_error(details)


class _Check(NamedTuple):
    rule: _Rule
    values: Tensor
    find_detail: FindDetail | None


@dataclass
class _Batch:
    """Checks whose values have one shape and one dtype, and were computed on `stream`."""

    stream: 'torch.cuda.Stream'
    checks: list[_Check] = field(default_factory=list)

    def start_transfer(self) -> None:
        with torch.cuda.stream(self.stream):
            values = torch.stack([check.values for check in self.checks])
            self._host_values = values.to('cpu', non_blocking=True)  # into pinned memory
        self.copy_event = self.stream.record_event()

    def run_checks(self) -> None:
        for check, values in zip(self.checks, self._host_values.tolist(), strict=True):
            check.rule.check_values(values, check.find_detail)


class _CheckQueue:
    """The eager checks on all GPUs that have not run yet. Its caller must hold `_lock`."""

    def __init__(self) -> None:
        self._queued: dict[tuple, _Batch] = {}
        self._transferring: deque[_Batch] = deque()
        self._next_transfer_time = 0.0

    def add_check(self, check: _Check) -> None:
        device = check.values.device
        # `torch.cuda.current_stream` alone would take longer than this method.
        stream_handle = torch._C._cuda_getCurrentRawStream(device.index)
        key = device, stream_handle, check.values.dtype, check.values.shape
        if (batch := self._queued.get(key)) is None:
            batch = self._queued[key] = _Batch(torch.cuda.current_stream(device))
        batch.checks.append(check)
        now = time.monotonic()
        if now >= self._next_transfer_time or len(batch.checks) >= _MAX_QUEUE_LENGTH:
            self._start_transfers()
            self._next_transfer_time = now + _MIN_TRANSFER_INTERVAL

    def _start_transfers(self) -> None:
        for key in list(self._queued):
            self._queued[key].start_transfer()
            self._transferring.append(self._queued.pop(key))

    def flush(self, wait: bool) -> None:
        """Transfer all queued checks. Without `wait`, wait only if their steps have completed."""
        idle_batches = [batch for batch in self._queued.values() if batch.stream.query()]
        self._start_transfers()
        self._next_transfer_time = 0.0
        for batch in self._transferring if wait else idle_batches:
            batch.copy_event.synchronize()

    def run_transferred_checks(self) -> None:
        while self._transferring and self._transferring[0].copy_event.query():
            try:
                self._transferring.popleft().run_checks()
            except ValueError:
                self._queued.clear()  # the other losses of that step report the same labels
                self._transferring.clear()
                raise


_lock = threading.RLock()
_queue = _CheckQueue()
_graph_records: dict[torch.device, _GraphRecords] = {}


def defer_check(failed: Tensor, message: str, find_detail: FindDetail | None = None) -> None:
    """Raise `ValueError(message)` if the scalar `failed`, or its last element, is positive.

    `find_detail` computes the offending value, for a `{}` in `message`, without a synchronization.
    An eager check calls it only after a failure. The caller must not modify `failed` afterwards.
    """
    rule = _Rule(-math.inf, 0, message)
    if is_tracing():
        rule(failed, *([] if find_detail is None else [find_detail().detach()]))
    else:
        _start_check(rule, failed, find_detail)


def check_range(values: Tensor, low: float, high: float, message: str) -> None:
    """Raise unless `values` lie in [low, high]. `message` is formatted with min and max."""
    rule = _Rule(low, high, message)
    if is_tracing():
        rule(torch.stack(values.detach().aminmax()))
    else:
        extrema = values.new_empty(2)
        torch.aminmax(values.detach(), out=extrema.unbind())  # one launch
        _start_check(rule, extrema, None)


def _start_check(rule: _Rule, values: Tensor, find_detail: FindDetail | None) -> None:
    if not values.is_cuda:
        return rule.check_values(values.tolist() if values.ndim else values.item(), find_detail)
    with _lock:
        device = values.device
        if device not in _graph_records:
            _graph_records[device] = _GraphRecords(device)
        if is_capturing():
            return _graph_records[device].capture_check(rule, values, find_detail)
        _queue_check(_Check(rule, values, find_detail))


def _queue_check(check: _Check) -> None:
    _raise_failure(wait=False)
    _queue.add_check(check)


def _raise_failure(wait: bool) -> None:
    _queue.run_transferred_checks()
    for records in _graph_records.values():
        records.raise_failure(wait)


def finish_checks(wait: bool = True) -> None:
    """Raise the `ValueError` of any invalid label or target that a loss has received on a GPU.

    Args:
        wait: Whether to synchronize with the queued steps. If False,
            only completed steps are checked.
    """
    with _lock:
        _queue.flush(wait)
        _raise_failure(wait)


@atexit.register
def _log_unreported_failure() -> None:
    """Log a deferred error at exit. A loop that only replays a CUDA graph never polls for one."""
    try:
        finish_checks(wait=False)  # if another rank has failed, synchronizing could hang
    except ValueError as error:
        LOG.error('mmloss_ext ignored an invalid input during training. %s', error)
