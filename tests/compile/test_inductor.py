"""Inductor, which reuses and reorders buffers, gives the eager values and gradients."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mmloss_ext import Schedule, finish_checks, nn, set_step
from tests.compile.helpers import (
    DEVICE,
    UNWEIGHTED,
    assert_matches_eager,
    assert_steps_close,
    compile_fullgraph,
    create_inputs,
    requires_operators,
    resize_batch,
)
from tests.nn.references import PIXEL_FUNCTION_NAMES
from tests.nn.variants import VARIANTS, compute_value_and_gradient, create_loss


def compute_two_stages(name, losses, pred, target):
    """As in a cascade head, the second call's inputs are computed from the first call's result.

    All inputs are intermediates, whose buffers Inductor may reuse once it considers them dead.
    """

    def compute_stage(loss, pred, shift, weight):
        stage_target = tree_map_only(torch.Tensor, lambda x: x.roll(shift, 0), target)
        return loss(pred, stage_target, *([] if name in UNWEIGHTED else [weight]))

    labels = target[0] if isinstance(target, tuple) else target
    weight_shape = labels.shape if name in PIXEL_FUNCTION_NAMES else labels.shape[:1]
    weight = torch.arange(weight_shape.numel(), device=DEVICE).view(weight_shape) % 3 / 2
    first = compute_stage(losses[0], 0.9 * pred, 1, weight)
    scale = first.detach().mean().sigmoid()
    return first.square().mean() + compute_stage(losses[1], scale * pred, 2, scale + weight)


@pytest.mark.sweep
@pytest.mark.parametrize('name', VARIANTS)
def test_two_calls_on_computed_targets_and_weights_equal_eager(name):
    losses = [create_loss(name, reduction=reduction).to(DEVICE) for reduction in ('none', 'mean')]

    def compute_total(pred, target):
        return compute_two_stages(name, losses, pred, target)

    inputs, compiled = create_inputs(name), compile_fullgraph(compute_total, 'inductor')
    assert_matches_eager(compiled, compute_total, inputs)


def test_saved_target_is_not_overwritten():
    loss = nn.BoxIoULoss(reduction='none')

    def compute_total(pred, encoded_target):
        first = loss(pred, 2 * encoded_target)
        second_target = pred.detach() + 3 * first.detach()[:, None] + 1
        return first.mean() + loss(pred, second_target).mean()

    pred, target = create_inputs('BoxIoULoss')
    actual = compute_value_and_gradient(
        compile_fullgraph(compute_total, 'inductor'), pred, target / 2
    )
    assert_steps_close(actual, compute_value_and_gradient(compute_total, pred, target / 2))


@pytest.mark.sweep
@pytest.mark.parametrize(
    'options',
    [
        dict(dynamic=True),
        pytest.param(
            dict(mode='reduce-overhead'),
            marks=pytest.mark.skipif(DEVICE.type != 'cuda', reason='requires a GPU'),
        ),
    ],
    ids=str,
)
def test_network_trains_with_schedules_and_statistics(options):
    def run_training(wrap):
        torch.manual_seed(0)
        network = torch.nn.Conv2d(3, 3, 1).to(DEVICE)
        losses = torch.nn.ModuleList(
            [
                nn.OhemCELoss(thresh=Schedule(0.9, 0.5), noisy_labels=True),
                nn.PixelGHMLoss(momentum=0.5, loss_weight=Schedule(0.5, 2)),
                nn.AMSoftmaxLoss(8, 3, sample_rate=0.5),
            ]
        ).to(DEVICE)
        optimizer = torch.optim.SGD([*network.parameters(), *losses.parameters()], 0.01)

        @wrap
        def compute_total(images, labels):
            logits = network(images).tanh()
            identities = torch.arange(images.shape[0], device=DEVICE)
            total = losses[0](logits, labels) + losses[1](logits, labels)
            return total + losses[2](logits.mean((2, 3)), identities)

        for step_index in range(5):
            set_step(step_index, 5)
            optimizer.zero_grad()
            size = 5 + step_index % 3 if options.get('dynamic') else 2
            compute_total(*resize_batch(create_inputs('OhemCELoss'), size)).backward()
            optimizer.step()
        return network.state_dict(), losses.state_dict()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = run_training(lambda function: compile_fullgraph(function, 'inductor', **options))
        assert_steps_close(actual, run_training(lambda function: function))


@pytest.mark.sweep
@requires_operators
def test_invalid_inputs_are_reported():
    """A check has no result, and must still stay in the graph."""
    pixel_loss, focal_loss = nn.PixelCrossEntropyLoss(), nn.ClsFocalLoss()
    compiled = compile_fullgraph(
        lambda x, labels, targets: pixel_loss(x, labels + 0) + focal_loss(x, 2 * targets),
        'inductor',
    )
    logits, labels = create_inputs('PixelCrossEntropyLoss')
    targets = torch.zeros_like(logits)
    for arguments, message in (
        ((labels.clamp(max=7), targets), 'Found label 7,'),
        ((labels, targets + 1), 'target ranges from 2 to 2'),
    ):
        with pytest.raises(ValueError, match=message):
            compute_value_and_gradient(compiled, logits, *arguments)
            finish_checks()
    assert compute_value_and_gradient(compiled, logits, labels, targets)[1].isfinite().all()
    finish_checks()
