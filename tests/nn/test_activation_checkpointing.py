"""Losses with running statistics under `torch.utils.checkpoint`."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.nn.references import generate_inputs
from tests.nn.variants import create_loss

pytestmark = pytest.mark.usefixtures('torch_backend')

NOISY_LABELS = dict(noisy_labels=True, warm_up=(0, 0))
STATEFUL_LOSSES = [
    ('OhemCELoss', NOISY_LABELS),
    ('OhemCELoss', dict(thresh=None, min_kept=0.3, **NOISY_LABELS)),
    ('PixelGHMLoss', dict(momentum=0.5)),
    ('ClsGHMLoss', dict(momentum=0.5)),
    ('BoxCoordLoss', dict(kind='ghm', mu=3.0, momentum=0.5)),
    ('BoxIoULoss', dict(kind='wiou', momentum=0.5)),
]


def run_steps(name, options, call, call_count):
    """Return the values, the gradients and the final state of three steps."""
    loss = create_loss(name, **options)
    pred, target = generate_inputs(name)

    def compute_loss(scaled_pred):
        return loss(scaled_pred, target).square()  # its gradient depends on the recomputed value

    results = []
    for step in range(3):
        leaf = pred.detach().requires_grad_()
        scales = [1 + step / 8 + index / 3 for index in range(call_count)]
        total = sum(call(compute_loss, scale * leaf) for scale in scales)
        total.backward()
        results.append((total.detach(), leaf.grad))
    return results, loss.state_dict()


@pytest.mark.parametrize('call_count', [1, 3])
@pytest.mark.parametrize('use_reentrant', [False, True])
@pytest.mark.parametrize(('name', 'options'), STATEFUL_LOSSES, ids=str)
def test_checkpoint_preserves_value_gradient_and_state(name, options, use_reentrant, call_count):
    actual = run_steps(name, options, partial(checkpoint, use_reentrant=use_reentrant), call_count)
    assert_close(actual, run_steps(name, options, lambda function, x: function(x), call_count))


@pytest.mark.parametrize('mode', [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(('name', 'options'), STATEFUL_LOSSES, ids=str)
def test_call_without_gradients_leaves_state_unchanged(name, options, mode):
    loss = create_loss(name, **options)
    with mode():
        loss(*generate_inputs(name))
    assert_close(loss.state_dict(), create_loss(name, **options).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize('use_reentrant', [False, True])
@pytest.mark.parametrize(('name', 'options'), STATEFUL_LOSSES, ids=str)
def test_checkpoint_in_evaluation_mode_leaves_state_unchanged(name, options, use_reentrant):
    loss = create_loss(name, **options).eval()
    pred, target = generate_inputs(name)
    checkpoint(loss, pred.requires_grad_(), target, use_reentrant=use_reentrant).backward()
    assert_close(loss.state_dict(), create_loss(name, **options).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(('name', 'options'), STATEFUL_LOSSES, ids=str)
def test_no_grad_call_in_non_reentrant_checkpoint_equals_plain_call(name, options):
    def call_with_sampler_pass(compute_loss, pred):
        with torch.no_grad():
            score = compute_loss(2 * pred)
        return score * compute_loss(pred)

    call_in_checkpoint = partial(checkpoint, call_with_sampler_pass, use_reentrant=False)
    actual = run_steps(name, options, call_in_checkpoint, call_count=1)
    assert_close(actual, run_steps(name, options, call_with_sampler_pass, call_count=1))
