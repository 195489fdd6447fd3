"""Every pixel loss on every backend, against the float64 reference."""

import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import functional
from mmloss_ext.core.pixel_batch import PixelBatch
from tests.backends import pixel_reference as reference
from tests.backends.pixel_reference import IGNORE, create_pixel_inputs

VARIANTS = [
    ('pixel_cross_entropy', {}),
    ('pixel_cross_entropy', {'label_smoothing': 0.1, 'divisor': 'kept'}),
    ('pixel_cross_entropy', {'use_sigmoid': True, 'label_smoothing': 0.2}),
    ('ohem_cross_entropy', {'thresh': 0.3}),
    ('ohem_cross_entropy', {'thresh': 0.01, 'min_kept': 9, 'divisor': 'all'}),
    ('ohem_cross_entropy', {'thresh': None, 'min_kept': 0.25, 'progress': 0.5}),
    ('edge_ohem_cross_entropy', {'thresh': 0.1, 'edge_radius': 1, 'edge_weight': 2.0}),
    ('pixel_focal_loss', {'gamma': 1.5, 'alpha': 0.25}),
    ('pixel_focal_loss', {'use_sigmoid': True, 'alpha': 0.25}),
    ('self_adjusting_dice_loss', {}),
    ('self_adjusting_dice_loss', {'gamma': 1, 'detach': False}),
    ('pixel_ghm_loss', {}),
    ('soft_dice_loss', {}),
    ('soft_dice_loss', {'kind': 'jaccard', 'per_image': True}),
    ('soft_dice_loss', {'kind': 'tversky', 'classes': 'present', 'smooth': 0}),
    ('lovasz_iou_loss', {}),
    ('lovasz_iou_loss', {'per_image': True, 'classes': 'all'}),
]
LOSSES = sorted({name for name, _ in VARIANTS})


def compute_value_and_gradient(compute_loss, logits):
    logits = logits.detach().requires_grad_()
    value = compute_loss(logits)
    return value.detach().cpu(), torch.autograd.grad(value, logits)[0].cpu()


def assert_matches_reference(name, options, logits, labels, device, weight=None, align=False):
    device_weight = None if weight is None else weight.to(device)
    loss = getattr(functional, name)
    value, gradient = compute_value_and_gradient(
        lambda z: loss(z, labels.to(device), device_weight, align_corners=align, **options),
        logits.to(device),
    )
    expected, expected_gradient = compute_value_and_gradient(
        lambda z: getattr(reference, name)(reference.Pixels(z, labels, weight, align), **options),
        logits.double(),
    )
    assert value.dtype == torch.float32 and gradient.dtype == logits.dtype
    torch.testing.assert_close(value.double(), expected, rtol=2e-5, atol=1e-6)
    tolerance = max(1e-4, 2 * torch.finfo(logits.dtype).eps) * expected_gradient.abs().max()
    torch.testing.assert_close(gradient.double(), expected_gradient, rtol=0, atol=tolerance + 1e-7)


@pytest.mark.parametrize(('name', 'options'), VARIANTS)
def test_matches_reference_for_pixel_weights_class_weights_and_channels(
    name, options, backend_device
):
    cases = list(itertools.product((1, 3), ('none', 'mined', 'soft'), (False, True)))
    rng = random.Random(str((name, options)))
    if os.environ['MMLOSS_BACKEND'] == 'triton' and backend_device.type == 'cpu':
        cases = [rng.choice(cases[:6]), rng.choice(cases[6:])]  # the interpreter is slow
    for channels, weighting, has_class_weights in cases:
        source = rng.randint(2, 3), rng.randint(2, 6)
        output = rng.randint(3, 6), rng.randint(5, 14)
        logits, labels = create_pixel_inputs(rng.getrandbits(30), 2, channels, source, output)
        labels[0, :3, :4] = 1  # a patch without edges
        weight = {
            'none': None,
            'mined': functional.hard_pixel_mask(logits.double(), labels, thresh=0.6),
            'soft': torch.linspace(-0.5, 2, labels.numel()).relu().view(labels.shape),
        }[weighting]
        weights = {'class_weight': [0.5, 2.0, 1.3][: max(channels, 2)]} if has_class_weights else {}
        # align_corners=True repeats no pixel, so no losses tie and the selection is unique.
        assert_matches_reference(
            name, options | weights, logits, labels, backend_device, weight, True
        )


@pytest.mark.parametrize('align', [False, True])
@pytest.mark.parametrize(
    ('source', 'output'),
    [
        ((2, 18), (5, 70)),
        ((5, 37), (3, 11)),
        ((3, 17), (3, 17)),
        ((1, 1), (4, 19)),
        ((4, 5), (1, 1)),
        ((3, 5), (3, 40)),
        ((2, 17), (5, 17)),
        ((1, 35), (2, 290)),
        ((14, 21), (17, 23)),
        ((3, 2), (29, 17)),
    ],
)
def test_matches_reference_for_any_scale_factor(source, output, align, backend_device):
    logits, labels = create_pixel_inputs(0, 1, 5, source, output)
    labels[:, 0, 0] = 1
    assert_matches_reference('pixel_cross_entropy', {}, logits, labels, backend_device, align=align)
    assert_matches_reference('soft_dice_loss', {}, logits, labels, backend_device, align=align)
    pixels = PixelBatch(logits.to(backend_device), labels.to(backend_device), align_corners=align)
    expected = reference.Pixels(logits.double(), labels, align_corners=align)
    accuracy = 100 * (expected.z.argmax(1) == expected.y).double().mean().item()
    assert pixels.compute_accuracy().item() == pytest.approx(accuracy, rel=1e-6)


@pytest.mark.parametrize(
    'convert',
    [
        lambda z: z.half(),
        lambda z: z.bfloat16(),
        lambda z: z.contiguous(memory_format=torch.channels_last),
        lambda z: z.transpose(2, 3).contiguous().transpose(2, 3),
        lambda z: z[:1].expand_as(z),
    ],
    ids=['half', 'bfloat16', 'channels-last', 'transposed', 'expanded'],
)
@pytest.mark.parametrize('output', [(3, 4), (7, 9)])
def test_matches_reference_for_any_dtype_and_strides(convert, output, backend_device):
    logits, labels = create_pixel_inputs(1, 2, 3, (3, 4), output)
    labels = labels.transpose(1, 2).contiguous().transpose(1, 2)
    for name in 'pixel_focal_loss', 'soft_dice_loss':
        assert_matches_reference(name, {}, convert(logits), labels, backend_device)


@pytest.mark.parametrize('name', LOSSES)
def test_handles_ignored_pixels_nan_and_single_valid_pixel(name, backend_device):
    logits, labels = (x.to(backend_device) for x in create_pixel_inputs(2, 2, 3, (2, 5), (2, 5)))
    labels[0, 0, 0], labels[0, 0, 1] = 1, IGNORE
    loss, original = getattr(functional, name), logits.clone()
    value, gradient = compute_value_and_gradient(lambda z: loss(z, labels), logits)
    assert torch.equal(logits, original)

    ignored = (labels == IGNORE)[:, None].expand_as(logits)
    with_nan = compute_value_and_gradient(
        lambda z: loss(z, labels), logits.masked_fill(ignored, torch.nan)
    )
    assert torch.equal(with_nan[0], value) and torch.equal(with_nan[1], gradient)
    assert not gradient[ignored.cpu()].any()

    ignored_labels = torch.full_like(labels, IGNORE)
    value, gradient = compute_value_and_gradient(lambda z: loss(z, ignored_labels), logits)
    assert value == 0 and not gradient.any()

    ignored_labels[1, 1, 1] = 0
    assert all(
        x.isfinite().all()
        for x in compute_value_and_gradient(lambda z: loss(z, ignored_labels), 50 * logits)
    )

    logits[0, 2, 0, 0] = torch.nan
    value, gradient = compute_value_and_gradient(lambda z: loss(z, labels), logits)
    assert value.isnan() and gradient.isnan().any()


def test_handles_extreme_logits(backend_device):
    logits, labels = create_pixel_inputs(3, 1, 3, (2, 6), (2, 6), scale=3000)
    assert_matches_reference('pixel_cross_entropy', {}, logits, labels, backend_device)
    logits[:, 0], labels[labels == 0] = -torch.inf, 1  # a class that the model masks out
    expected = F.cross_entropy(logits.double(), labels, ignore_index=IGNORE)
    value = functional.pixel_cross_entropy(logits.to(backend_device), labels.to(backend_device))
    assert value.item() == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize('options', [{}, {'use_sigmoid': True}])
@pytest.mark.parametrize('name', ['pixel_cross_entropy', 'pixel_focal_loss'])
def test_one_hot_soft_targets_equal_labels(name, options, backend_device):
    logits, labels = (x.to(backend_device) for x in create_pixel_inputs(4, 1, 3, (2, 3), (4, 5)))
    targets = F.one_hot(labels.clamp(max=2), 3).movedim(-1, 1).float()
    targets[(labels == IGNORE)[:, None].expand_as(targets)] = IGNORE
    loss, options = getattr(functional, name), options | {'class_weight': [1.0, 2.0, 0.5]}
    torch.testing.assert_close(
        compute_value_and_gradient(lambda z: loss(z, targets, **options), logits),
        compute_value_and_gradient(lambda z: loss(z, labels, **options), logits),
    )


def test_gradient_is_reproducible(backend_device):
    logits, labels = (x.to(backend_device) for x in create_pixel_inputs(5, 1, 3, (2, 3), (8, 12)))

    def compute_total(z):
        return sum(getattr(functional, name)(z, labels) for name in LOSSES)

    torch.use_deterministic_algorithms(True)
    try:
        first, second = (compute_value_and_gradient(compute_total, logits)[1] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert first.isfinite().all() and torch.equal(first, second)
