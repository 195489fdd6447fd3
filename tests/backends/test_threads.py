"""Concurrent first calls, as under `DataParallel`: each one-time step must run exactly once."""

import logging
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
import torch

from mmloss_ext import ops
from mmloss_ext.kernels import module_loader, verification
from mmloss_ext.ops import backend

THREAD_COUNT = 4


def run_concurrently(function):
    barrier = threading.Barrier(THREAD_COUNT, timeout=60)

    def run_after_barrier(_):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(executor.map(run_after_barrier, range(THREAD_COUNT)))


def record_delayed_calls(monkeypatch, module, name):
    """The delay lets the other threads reach the same point, unless a lock stops them."""
    function, calls = getattr(module, name), []

    def call_with_delay(*arguments):
        calls.append(arguments)
        time.sleep(0.05)
        return function(*arguments)

    monkeypatch.setattr(module, name, call_with_delay)
    return calls


def multiply_by_three(x):
    return 3 * x


def test_backend_is_selected_once(triton_device, monkeypatch, caplog):
    record_delayed_calls(monkeypatch, backend, '_import_backend')
    with caplog.at_level(logging.INFO, 'mmloss_ext'):
        backends = run_concurrently(lambda: ops.get_backend(torch.empty(0, device=triton_device)))
    assert len(set(map(id, backends))) == len(caplog.messages) == 1


def test_kernel_is_verified_once(triton_device, monkeypatch):
    values = torch.arange(3000.0, device=triton_device)
    # Trace the formula, whose program is the verification key.
    ops.map_formula(multiply_by_three, values)
    backend._selected_backends.clear()
    calls = record_delayed_calls(monkeypatch, verification, 'verify_kernel')
    results = run_concurrently(lambda: ops.map_formula(multiply_by_three, values))
    assert len(calls) == 1 and ops.get_backend(values).NAME == 'triton'
    assert all(torch.equal(result, 3 * values) for result in results)


def test_fallback_is_reported_once(triton_device, monkeypatch):
    def raise_compiler_error(*_):
        raise RuntimeError('Cannot find ptxas')

    values = torch.arange(5.0, device=triton_device)
    monkeypatch.setattr(verification, 'verify_kernel', raise_compiler_error)
    record_delayed_calls(monkeypatch, verification, 'verify_kernel')
    calls = record_delayed_calls(monkeypatch, backend, '_fall_back_to_torch')
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', 'mmloss_ext falls back')
        results = run_concurrently(lambda: ops.map_formula(multiply_by_three, values))
    assert len(calls) == 1 and all(torch.equal(result, 3 * values) for result in results)


def test_generated_module_is_executed_once():
    pytest.importorskip('triton')
    source = f'import time\ntime.sleep(0.05)\ntoken = {uuid4().hex!r}\n'

    def import_module():
        module = module_loader.import_template('gpu', 'formula_kernel', source)
        return id(module), module.token

    assert len(set(run_concurrently(import_module))) == 1


def test_failed_import_leaves_no_partial_module():
    pytest.importorskip('triton')
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            module_loader.import_template('gpu', 'formula_kernel', '1 / 0')
