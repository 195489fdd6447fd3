"""Cached tables and deferred checks, from several CUDA streams and threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import finish_checks, nn
from mmloss_ext.kernels import constants
from tests.compile.helpers import DEVICE, assert_steps_close, create_inputs
from tests.nn.variants import compute_value_and_gradient


def compute_reference(logits, labels, class_weight):
    resized = F.interpolate(logits.double(), labels.shape[1:], mode='bilinear')
    weight = resized.new_tensor(class_weight)
    return F.cross_entropy(resized, labels, weight, ignore_index=255).float()


@pytest.mark.skipif(DEVICE.type != 'cuda', reason='requires a GPU')
@pytest.mark.parametrize(('backend', 'repeats'), [('auto', 5), ('torch', 6)])
def test_cached_tables_are_ready_on_a_second_stream(backend, repeats, monkeypatch):
    """A busy stream triggers the upload of new tables, and an idle stream then reads them."""
    monkeypatch.setenv('MMLOSS_BACKEND', backend)
    logits, labels = create_inputs('OhemCELoss')
    streams, class_weight = (torch.cuda.Stream(), torch.cuda.Stream()), [0.7, repeats, 1.1]
    for stream in streams:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            compute_value_and_gradient(
                nn.PixelCrossEntropyLoss(class_weight=[1, 2, 3]), logits, labels
            )
    loss, labels = nn.PixelCrossEntropyLoss(class_weight=class_weight), labels.repeat(1, repeats, 3)
    expected = compute_value_and_gradient(compute_reference, logits, labels, class_weight)
    torch.cuda.synchronize()
    results = []
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(2_000_000_000)
    for stream in streams:
        with torch.cuda.stream(stream):
            leaf = logits.detach().requires_grad_()
            value = loss(leaf, labels)
            results.append((value.detach(), torch.autograd.grad(value, leaf)[0]))
    assert not streams[0].query(), 'the upload of a table waited for the busy stream'
    torch.cuda.synchronize()
    assert_steps_close(results, [expected] * 2)


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_share_tables_and_checks(frequent_thread_switches, monkeypatch):
    monkeypatch.setattr(constants, 'GENERATION_SIZE', 8)
    logits, labels = create_inputs('OhemCELoss')

    def check_step(index):
        class_weight = [1, 1 + index % 40, 2]
        actual = compute_value_and_gradient(
            nn.PixelCrossEntropyLoss(class_weight=class_weight), logits, labels
        )
        assert_steps_close(
            actual, compute_value_and_gradient(compute_reference, logits, labels, class_weight)
        )

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(check_step, range(120)))
    finish_checks()


def test_invalid_label_on_one_thread_is_reported_once(frequent_thread_switches):
    loss, (logits, labels) = nn.OhemCELoss(), create_inputs('OhemCELoss')
    with ThreadPoolExecutor(4) as executor:
        steps = [
            executor.submit(
                compute_value_and_gradient,
                loss,
                logits,
                labels.clamp(max=7) if index == 30 else labels,
            )
            for index in range(100)
        ]
        errors = [future.exception() for future in steps]
        errors.append(executor.submit(finish_checks).exception())
    assert [str(error)[:14] for error in errors if error] == ['Found label 7,']


def test_cache_keeps_two_generations(monkeypatch):
    monkeypatch.setattr(constants, 'GENERATION_SIZE', 2)
    built = []
    get_value = constants.cache_constants(lambda key: built.append(key) or [key])
    for key in 0, 1, 2, 0, 3, 4, 5, 1:
        assert get_value(key) == [key]
    assert built == [0, 1, 2, 3, 4, 5, 1]
