"""A warm step can be captured in a CUDA graph, and replayed on new data.

Without a GPU, the torch backend's operators are recorded and replayed instead. As in a CUDA graph,
reading a value during the capture raises, and no Python code of the loss runs in a replay.
"""

import copy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only

from mmloss_ext import Schedule, finish_checks, nn, set_step
from mmloss_ext.kernels import constants
from mmloss_ext.ops import deferred_checks
from tests.compile.helpers import DEVICE, assert_steps_close, create_inputs
from tests.gpu.helpers import requires_cuda
from tests.nn.variants import VARIANTS, create_loss

CAPTURABLE = [name for name in VARIANTS if name != 'LovaszIoULoss']
STATEFUL = [
    ('OhemCELoss', dict(noisy_labels=True)),
    ('PixelGHMLoss', dict(momentum=0.5)),
    ('ClsGHMLoss', dict(momentum=0.5)),
    ('ClsOhemLoss', dict(noisy_labels=True)),
    ('BoxIoULoss', dict(kind='wiou', momentum=0.3)),
]


def run_step(loss, pred, target):
    leaf = pred.detach().requires_grad_()
    value = loss(leaf, target)
    return value.detach(), torch.autograd.grad(value, leaf)[0]


@pytest.fixture(autouse=True)
def _emulate_cuda(monkeypatch):
    if DEVICE.type != 'cuda':
        monkeypatch.setenv('MMLOSS_BACKEND', 'torch')
        monkeypatch.setattr(torch.Tensor, 'pin_memory', torch.Tensor.clone)
        monkeypatch.setattr(torch.cuda, 'synchronize', lambda device=None: None)
        records = {DEVICE: deferred_checks._GraphRecords(DEVICE)}
        monkeypatch.setattr(deferred_checks, '_graph_records', records)


def record_step(loss, inputs):
    results = run_step(loss, *inputs)
    state = copy.deepcopy(loss.state_dict())
    capture_check = deferred_checks._graph_records[DEVICE].capture_check
    with patch.object(deferred_checks, '_start_check', capture_check):
        recording = make_fx(lambda: run_step(loss, *inputs))()
    loss.load_state_dict(state)  # a capture executes nothing

    @torch.no_grad()
    def replay():
        for result, value in zip(results, recording(), strict=True):
            result.copy_(value)

    results = tuple(x.clone() for x in results)
    return SimpleNamespace(replay=replay), results


def capture_step(loss, inputs):
    """Warm up on a side stream and then capture, as torch recommends."""
    if DEVICE.type != 'cuda':
        return record_step(loss, inputs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(loss, *inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = run_step(loss, *inputs)
    return graph, results


def check_replays(name, options):
    set_step(10, 10)
    loss, inputs = create_loss(name, **options).to(DEVICE), create_inputs(name, options)
    graph, results = capture_step(loss, inputs)
    eager = copy.deepcopy(loss)
    for _ in range(3):
        pred, *targets = tree_flatten(inputs)[0]
        pred.mul_(0.9)
        for target in targets:
            target.copy_(target.roll(1, 0))
        graph.replay()
        assert_steps_close(results, run_step(eager, *inputs), options)
    assert_steps_close(loss.state_dict(), eager.state_dict())
    finish_checks()


@pytest.mark.parametrize('name', CAPTURABLE)
def test_no_option_reads_device_values(name, monkeypatch):
    """This needs no GPU: a meta tensor has no values, so a read raises, as it does in a capture."""
    monkeypatch.setattr(deferred_checks, '_start_check', lambda *_: None)
    set_step(10, 10)
    for options in [{}, *VARIANTS[name], *(x for key, x in STATEFUL if key == name)]:
        inputs = tree_map_only(torch.Tensor, lambda x: x.to('meta'), create_inputs(name, options))
        assert run_step(create_loss(name, **options).to('meta'), *inputs)[1].is_meta


@pytest.mark.parametrize('name', CAPTURABLE)
def test_replays_equal_eager_steps(name):
    check_replays(name, {})


@requires_cuda
@pytest.mark.parametrize('backend', ['auto', 'torch'])
@pytest.mark.parametrize('name', CAPTURABLE)
def test_replays_equal_eager_steps_under_every_option(name, backend, monkeypatch):
    monkeypatch.setenv('MMLOSS_BACKEND', backend)
    for options in VARIANTS[name]:
        check_replays(name, options)


@pytest.mark.skipif(
    DEVICE.type != 'cuda' and torch.__version__ < '2.2', reason='make_fx cannot record buffers'
)
@pytest.mark.parametrize(('name', 'options'), STATEFUL)
def test_replays_update_running_statistics(name, options):
    check_replays(name, options)


@pytest.mark.parametrize(
    ('name', 'invalid', 'message'),
    [
        ('OhemCELoss', 77, 'Found label 77,'),
        ('ClsFocalLoss', -3, 'Found label -3,'),
        ('MaskDiceLoss', 255, 'target ranges from 0 to 255,'),
        ('BoxDistributionFocalLoss', 9.5, 'Found the distance 9.5'),
    ],
)
@pytest.mark.parametrize('wait', [True, False])
def test_invalid_target_in_a_replay_is_reported_once(name, invalid, message, wait):
    pred, target = create_inputs(name)
    graph, results = capture_step(create_loss(name), (pred, target))
    valid_target = target.clone()
    target.view(-1)[5] = invalid
    graph.replay()
    target.copy_(valid_target)
    graph.replay()  # a valid step must not erase the failure
    with pytest.raises(ValueError, match=message):
        if not wait:
            torch.cuda.synchronize()
        finish_checks(wait)
    graph.replay()
    finish_checks()
    assert_steps_close(results, run_step(create_loss(name), pred, target))


def test_soft_targets_are_captured_and_checked():
    logits, loss = create_inputs('OhemCELoss')[0], nn.PixelCrossEntropyLoss()
    targets = logits.flip(0).softmax(1)
    graph, results = capture_step(loss, (logits, targets))
    targets.copy_(logits.softmax(1))
    graph.replay()
    assert_steps_close(results, run_step(loss, logits, targets))
    targets[1, 2, 1, 1] = 1.5
    graph.replay()
    with pytest.raises(ValueError, match=r'soft target 1\.5'):
        finish_checks()


@requires_cuda
def test_captured_tables_outlive_their_eviction(monkeypatch):
    loss, inputs = nn.OhemCELoss(class_weight=[0.25, 3, 1.5]), create_inputs('OhemCELoss')
    graph, results = capture_step(loss, inputs)
    expected = run_step(loss, *inputs)
    monkeypatch.setattr(constants, 'GENERATION_SIZE', 2)
    for index in range(20):
        constants.get_constant((float(index),) * 3, torch.float32, inputs[0].device)
    graph.replay()
    assert_steps_close(results, expected)


@requires_cuda
def test_capture_without_warm_up_raises_with_hint():
    loss, (logits, labels) = nn.OhemCELoss(), create_inputs('OhemCELoss')
    run_step(loss, logits, labels)
    with (
        pytest.raises(RuntimeError, match='warm-up step'),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        run_step(loss, logits, labels.repeat(1, 7, 11))


@requires_cuda
def test_documented_example_matches_eager_step():
    page = (Path(__file__).parents[2] / 'docs/pytorch.md').read_text('utf-8')
    code = page.partition('## CUDA graphs')[2].partition('```python')[2].partition('```')[0]
    logits, labels = create_inputs('OhemCELoss')
    namespace = dict(logits=logits.requires_grad_(), labels=labels, next_labels=labels.flip(0))
    exec(code, namespace)
    expected = run_step(nn.OhemCELoss(), logits, namespace['next_labels'])
    assert_steps_close((namespace['loss'], namespace['gradient']), expected)


def test_capture_rejects_a_schedule_that_has_not_ended(monkeypatch):
    monkeypatch.setattr('mmloss_ext.core.schedules.is_capturing', lambda: True)
    loss = nn.BoxIoULoss(loss_weight=Schedule(0, 2, end=10))
    set_step(9)
    with pytest.raises(RuntimeError, match=r'loss_weight=.* would freeze it'):
        loss(*create_inputs('BoxIoULoss'))
    set_step(10)
    assert loss.loss_weight == 2
