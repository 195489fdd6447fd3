"""Inputs on which mmseg's losses crash or return a wrong value, with the expected results."""

import math

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext.seg import HardPixelSampler, fuse_decode_heads
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import (
    LOCAL_LOSSES,
    LOSS_NAMES,
    build_head,
    build_module,
    run_step,
    sum_losses,
)


def make_two_class_batch(*probabilities):
    """Two-class logits whose class 0, the label everywhere, has these probabilities."""
    p = torch.tensor(probabilities).view(1, 1, 1, -1)
    return torch.cat([p, 1 - p], 1).log(), torch.zeros(1, 1, len(probabilities), dtype=torch.long)


@pytest.mark.parametrize('smoothing', [0, 0.1])
def test_class_weights_and_ignored_pixels_match_torch(smoothing):
    logits, labels = create_pixel_inputs(0, classes=3, source=(4, 4), output=(4, 4))
    labels[:, 1:] = 255
    loss = dict(type='PixelCrossEntropyLoss', class_weight=[1, 2, 3], label_smoothing=smoothing)
    weights = torch.tensor([1.0, 2, 3]).double()
    expected = F.cross_entropy(
        logits.double(), labels, weights, ignore_index=255, label_smoothing=smoothing
    )
    assert sum_losses(run_step(build_head(loss), logits, labels)[0]).item() == pytest.approx(
        expected.item()
    )


@pytest.mark.parametrize('num_classes', [1, 2])
@pytest.mark.parametrize('loss', ['PixelCrossEntropyLoss', dict(type='OhemCELoss', thresh=1.0)])
def test_single_channel_computes_binary_cross_entropy(loss, num_classes):
    logits, labels = create_pixel_inputs(1, classes=1, source=(4, 4), output=(4, 4))
    valid = labels != 255
    expected = F.binary_cross_entropy_with_logits(
        logits[:, 0][valid].double(), labels[valid].double()
    )
    results, _ = run_step(build_head(loss, num_classes=num_classes, out_channels=1), logits, labels)
    assert sum_losses(results).item() == pytest.approx(expected.item())


def test_sampler_applies_sigmoid_to_single_channel():
    logits, labels = torch.tensor([-3.0, 3, -3, 3]), torch.tensor([0, 0, 1, 1])
    weight = HardPixelSampler().sample(logits.view(1, 1, 1, 4), labels.view(1, 1, 1, 4))
    assert weight.tolist() == [[[0, 1, 1, 0]]]


@pytest.mark.parametrize('kind', ['dice', 'jaccard', 'tversky'])
def test_binary_overlap_and_accuracy_are_not_inverted(kind):
    loss = dict(type='SoftDiceLoss', kind=kind, smooth=0)
    binary = fuse_decode_heads(build_head(loss, num_classes=2, out_channels=1))
    labels, perfect = torch.tensor([[[1, 1, 0, 0]]]), torch.tensor([[[[20.0, 20, -20, -20]]]])
    for logits, value, accuracy in (perfect, 0, 100), (-perfect, 1, 0):
        results, _ = run_step(binary, logits, labels)
        assert results['loss_dice'].item() == pytest.approx(value, abs=1e-6)
        assert results['acc_seg'].item() == accuracy


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
def test_keeps_exactly_min_kept_on_ties(dtype):
    logits, labels = torch.zeros(1, 2, 4, 4, dtype=dtype), torch.zeros(1, 4, 4, dtype=torch.long)
    logits[:, 0] = 2
    assert build_module(type='OhemCELoss', min_kept=4)(logits, labels).item() == pytest.approx(
        0.1269, abs=1e-4
    )
    assert HardPixelSampler(min_kept=4).sample(50 * logits, labels).sum() == 4


@pytest.mark.parametrize(
    ('options', 'kept_count'),
    [
        ({}, 4),
        ({'min_kept': 4}, 16),
        ({'min_kept': 4, 'min_kept_per': 'batch'}, 4),
        ({'min_kept': 1000}, 60),
        ({'min_kept': 0.1}, 6),
        ({'min_kept': 1.0, 'thresh': None}, 60),
    ],
)
def test_min_kept_is_count_or_fraction_of_valid_pixels(options, kept_count):
    logits, labels = torch.rand(4, 2, 4, 4), torch.zeros(4, 1, 4, 4, dtype=torch.long)
    logits[:, 0] += 5
    labels[0, 0, 0] = 255
    assert HardPixelSampler(**options).sample(logits, labels).sum() == kept_count


def test_ohem_averages_over_hard_pixels():
    logits, labels = make_two_class_batch(0.05, 0.12, 0.88, 0.95)
    assert HardPixelSampler().sample(logits, labels).tolist() == [[[1, 1, 0, 0]]]
    hard = -math.log(0.05) - math.log(0.12)
    assert build_module(type='OhemCELoss')(logits, labels).item() == pytest.approx(hard / 2)
    assert build_module(type='OhemCELoss', divisor='all')(logits, labels).item() == pytest.approx(
        hard / 4
    )


@pytest.mark.parametrize('name', LOCAL_LOSSES)
def test_loss_applies_sampler_weights_and_head_ignore_index(name):
    logits, labels = create_pixel_inputs(2, classes=3, source=(4, 4), output=(4, 4))
    mining_head = build_head(name, sampler=dict(type='HardPixelSampler', thresh=None, min_kept=3))
    dropped = mining_head.sampler.sample(logits, labels)[:, None].expand_as(logits) == 0
    (gradient,) = run_step(mining_head, logits, labels)[1]
    assert gradient.any() and not gradient[dropped].any()

    labels[labels == 255] = 0
    options = dict(class_weight=[0, 1, 1]) if name == 'SoftDiceLoss' else {}
    expected = build_module(type=name, **options)(logits, labels.masked_fill(labels == 0, 255))
    torch.testing.assert_close(
        sum_losses(run_step(build_head(name, ignore_index=0), logits, labels)[0]), expected
    )
    torch.testing.assert_close(build_module(type=name, ignore_index=0)(logits, labels), expected)


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_unreduced_loss_sums_to_reduced_loss(name):
    logits, labels = create_pixel_inputs(3, classes=3)
    loss = build_module(type=name)
    loss_map = loss(logits, labels, reduction_override='none')
    assert loss_map.shape == labels.shape and not loss_map[labels == 255].any()
    torch.testing.assert_close(loss_map.sum(), loss(logits, labels, reduction_override='sum'))
    torch.testing.assert_close(loss_map.sum() / 7, loss(logits, labels, avg_factor=7))


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_empty_batch_returns_differentiable_zero(name):
    logits = torch.zeros(0, 3, 4, 4, requires_grad=True)
    value = build_module(type=name)(logits, torch.zeros(0, 8, 8, dtype=torch.long))
    value.backward()
    assert value == 0 and logits.grad is not None


def test_sigmoid_class_weights_broadcast_along_class_axis():
    logits, labels = create_pixel_inputs(4, classes=3, source=(3, 3), output=(3, 3))
    labels = labels.clamp(max=2)
    weights = torch.tensor([1.0, 2, 3])
    targets = F.one_hot(labels).movedim(-1, 1).float()
    expected = F.binary_cross_entropy_with_logits(logits, targets, weights[:, None, None])
    loss = build_module(type='PixelCrossEntropyLoss', use_sigmoid=True, class_weight=weights)
    torch.testing.assert_close(loss(logits, labels), expected)


def test_soft_targets_match_torch():
    logits, targets = torch.randn(2, 3, 4, 4), torch.rand(2, 3, 4, 4).softmax(1)
    loss = build_module(type='PixelCrossEntropyLoss', label_smoothing=0.1)
    expected = F.cross_entropy(logits, targets, label_smoothing=0.1)
    torch.testing.assert_close(loss(logits, targets), expected)
    p = logits.double().softmax(1)
    expected = (
        -(targets * (1 - p) ** 2 * p.log() * torch.tensor([1, 2, 3])[:, None, None]).sum(1).mean()
    )
    focal = build_module(type='PixelFocalLoss', alpha=[1, 2, 3])
    assert focal(logits, targets).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize('classes', [3, 150])
def test_false_negative_loss_is_independent_of_class_count(classes):
    logits, labels = torch.full((1, classes, 1, 2), -20.0), torch.tensor([[[0, 255]]])
    loss = build_module(type='PixelFocalLoss', use_sigmoid=True, gamma=2)
    assert loss(logits, labels).item() == pytest.approx(20)


def test_half_precision_sums_do_not_overflow():
    logits, labels = torch.zeros(1, 2, 300, 300).half(), torch.zeros(1, 300, 300, dtype=torch.long)
    weighted = build_module(type='PixelCrossEntropyLoss', class_weight=[1, 2])
    assert weighted(logits, labels).item() == pytest.approx(math.log(2), rel=1e-5)
    logits[:, 0] = 30
    assert build_module(type='SoftDiceLoss')(logits, labels).item() == pytest.approx(0, abs=1e-6)


def test_lovasz_of_hard_predictions_is_one_minus_iou():
    labels, predicted = torch.tensor([[[0, 0, 0, 1, 1, 1]]]), torch.tensor([[[0, 0, 1, 1, 1, 1]]])
    logits = 100.0 * F.one_hot(predicted).movedim(-1, 1)
    assert build_module(type='LovaszIoULoss')(logits, labels).item() == pytest.approx(
        (1 / 3 + 1 / 4) / 2
    )


def test_hinge_uses_difference_of_two_channels():
    logits, labels = create_pixel_inputs(5, classes=2)
    hinge = build_module(type='LovaszIoULoss', hinge=True)
    torch.testing.assert_close(hinge(logits, labels), hinge(logits.diff(dim=1), labels))


def test_self_adjusting_dice_increases_target_logit():
    logits, labels = make_two_class_batch(0.01, 0.5, 0.9, 0.999)
    build_module(type='SelfAdjustingDiceLoss')(logits.requires_grad_(), labels).backward()
    assert (logits.grad[:, 0] < 0).all()


def test_edge_ohem_with_zero_radius_equals_ohem():
    logits, labels = create_pixel_inputs(6)
    edge_ohem, ohem = (
        build_module(type='EdgeOhemCELoss', edge_radius=0),
        build_module(type='OhemCELoss'),
    )
    assert edge_ohem(logits, labels) == ohem(logits, labels)
