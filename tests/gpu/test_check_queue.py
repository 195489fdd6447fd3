"""The checks of a step share one transfer. Without a GPU, its streams and events are mocks."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from mmloss_ext import finish_checks, ops
from mmloss_ext.ops import deferred_checks

DEVICE = torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')
VALID, INVALID = [0, 1, 2], [0, 7, 2]


def _start_check_on_mock_stream(rule, values, find_detail):
    deferred_checks._queue_check(deferred_checks._Check(rule, values, find_detail))


@pytest.fixture(autouse=True)
def state(monkeypatch):
    """Holds the time in seconds, and the length of each transferred batch."""
    state = SimpleNamespace(time=1.0, batch_lengths=[], stream=Mock(), handle=0)
    start_transfer = deferred_checks._Batch.start_transfer

    def record_transfer(batch):
        state.batch_lengths.append(len(batch.checks))
        start_transfer(batch)

    monkeypatch.setattr(deferred_checks, '_queue', deferred_checks._CheckQueue())
    monkeypatch.setattr(deferred_checks, 'time', SimpleNamespace(monotonic=lambda: state.time))
    monkeypatch.setattr(deferred_checks._Batch, 'start_transfer', record_transfer)
    if DEVICE.type != 'cuda':
        monkeypatch.setenv('MMLOSS_BACKEND', 'torch')
        monkeypatch.setattr(deferred_checks, '_start_check', _start_check_on_mock_stream)
        monkeypatch.setattr(torch.cuda, 'current_stream', lambda device: state.stream)
        monkeypatch.setattr(torch.cuda, 'stream', nullcontext)
        monkeypatch.setattr(
            torch._C, '_cuda_getCurrentRawStream', lambda index: state.handle, raising=False
        )
    return state


def run_step(state, *label_lists):
    state.time += 0.1
    for labels in label_lists:
        ops.encode_labels(torch.tensor(labels, device=DEVICE), 3, 255)
    if DEVICE.type == 'cuda':
        torch.cuda.synchronize()


def test_each_step_has_one_transfer(state):
    for _ in range(3):
        run_step(state, *[VALID] * 5)
    finish_checks()
    assert state.batch_lengths == [1, 5, 5, 4]


def test_queue_length_is_bounded(state):
    run_step(state, *[VALID] * 130)
    assert state.batch_lengths == [1, 64, 64]


@pytest.mark.parametrize('index', range(3))
def test_later_step_reports_each_call_once(index, state):
    with pytest.raises(ValueError, match='Found label 7, but there are 3 classes'):
        run_step(state, *[INVALID if k == index else VALID for k in range(3)])
        run_step(state, VALID)
        run_step(state, VALID)
    finish_checks()


@pytest.mark.parametrize('wait', [True, False])
def test_finish_checks_reports_a_queued_check(wait, state):
    run_step(state, VALID, VALID)
    ops.check_range(torch.tensor([0.5, 1.5], device=DEVICE), 0, 1, 'from {} to {}')
    run_step(state)
    with pytest.raises(ValueError, match=r'from 0\.5 to 1\.5'):
        finish_checks(wait)


@pytest.mark.skipif(DEVICE.type == 'cuda', reason='inspects the mock streams')
def test_busy_streams_transfer_their_own_checks_without_waiting(state):
    streams = [Mock(query=lambda: False) for _ in range(2)]
    for handle, stream in [*enumerate(streams)] * 2:
        stream.record_event.return_value.query = lambda: False
        state.handle, state.stream = handle, stream
        ops.encode_labels(torch.tensor(INVALID), 3, 255)
    finish_checks(wait=False)
    assert [stream.record_event.call_count for stream in streams] == [2, 1]
    assert not any(stream.record_event.return_value.synchronize.called for stream in streams)
