"""Every pixel loss with every form of target, on images and volumes, resized or not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mmloss_ext import functional, nn
from tests.nn import dense_reference
from tests.nn.dense_reference import IGNORE, compute_reference_loss
from tests.nn.variants import compute_value_and_gradient

assert_float32_close = partial(
    assert_close, rtol=3e-4, atol=3e-6, check_dtype=False, check_device=False
)
WEIGHTS = [0.5, 2.0, 1.3]
SIZES = {
    'image': ((9, 21), (9, 21)),
    'small image': ((4, 6), (9, 21)),
    'volume': ((5, 6, 7), (5, 6, 7)),
    'small volume': ((2, 3, 4), (5, 6, 7)),
}
# The channel count, use_sigmoid, and the encoding of the target.
FORMS = {
    'indices': (3, False, 'indices'),
    'one-hot': (3, False, 'one-hot'),
    'soft': (3, False, 'soft'),
    'binary': (1, False, 'indices'),
    'binary floats': (1, False, 'floats'),
    'binary soft': (1, False, 'soft'),
    'sigmoid of indices': (3, True, 'indices'),
    'multi-label': (3, True, 'bytes'),
    'multi-label floats': (3, True, 'floats'),
    'multi-label soft': (3, True, 'soft'),
}
OPTIONS = {
    'PixelCrossEntropyLoss': [dict(label_smoothing=0.2), dict(pos_weight=[3, 1, 0.5])],
    'OhemCELoss': [
        dict(thresh=0.1),
        dict(thresh=None, min_kept=20),
        dict(thresh=0.1, edge_radius=1),
    ],
    'PixelFocalLoss': [dict(gamma=1.5)],
    'SelfAdjustingDiceLoss': [dict(gamma=1)],
    'PixelGHMLoss': [dict(bins=4)],
    'SoftDiceLoss': [
        dict(kind='tversky', power=0.75, per_image=True),
        dict(squared=True, include_background=False),
        dict(generalised=True, per_image=True, soft_labels=False),
    ],
    'LovaszIoULoss': [dict(per_image=True, include_background=False)],
    'BoundaryDistanceLoss': [dict(spacing=(2.5, 0.5, 1), include_background=False)],
    'HausdorffDTLoss': [dict(spacing=(2.5, 0.5, 1), alpha=1.5)],
    'CentrelineDiceLoss': [dict(erosions=1, smooth=0.1, per_image=True)],
}
SHAPE_LOSSES = 'BoundaryDistanceLoss', 'HausdorffDTLoss', 'CentrelineDiceLoss'


def generate_batch(form, size='image', seed=0, ignored=True):
    """Return logits, a target of smooth regions, and options. Image 1 lacks the last class."""
    (channels, sigmoid, encoding), (source, output) = FORMS[form], SIZES[size]
    generator = torch.Generator().manual_seed(seed)
    mode = 'bilinear' if len(output) == 2 else 'trilinear'
    field = F.interpolate(
        torch.randn(2, channels, *[3] * len(output), generator=generator), output, mode=mode
    )
    field[1, 2:] = -9
    logits = 2 * torch.randn(2, channels, *source, generator=generator)
    if encoding == 'soft':
        target = (4 * field).sigmoid() if sigmoid or channels == 1 else (4 * field).softmax(1)
        target[target < 1e-9] = 0
    elif encoding == 'one-hot':
        target = (field == field.amax(1, keepdim=True)).long()
    elif encoding == 'indices':
        target = field.argmax(1, keepdim=True) if channels > 1 else (field > 0).long()
    else:
        target = (field > 0).to(torch.uint8 if encoding == 'bytes' else torch.float32)
    target[:, -1][torch.rand(2, *output, generator=generator) < 0.15 * ignored] = IGNORE
    return logits, target, {'use_sigmoid': sigmoid}


def adapt_options(options, name, logits, use_sigmoid):
    options = dict(options)
    is_binary = logits.shape[1] == 1
    if 'spacing' in options:
        options['spacing'] = options['spacing'][: logits.ndim - 2]
    if 'pos_weight' in options and (is_binary or not use_sigmoid):
        options = {'pos_weight': 3} if is_binary else {}
    if 'class_weight' in options and is_binary:
        options['class_weight'] = None if name in (*SHAPE_LOSSES, 'LovaszIoULoss') else WEIGHTS[:2]
    return options


def assert_matches_reference(
    name, options, form, size, device='cpu', seed=0, weighted=False, ignored=True
):
    logits, target, activation = generate_batch(form, size, seed, ignored)
    options = adapt_options(options, name, logits, **activation) | activation
    weight = torch.rand(target[:, 0].shape).mul(3).floor() / 2 if weighted else None
    loss = getattr(nn, name)(**options)
    arguments = [x.to(device) for x in (target, weight) if x is not None]
    if name == 'LovaszIoULoss' and 'soft' in form:
        with pytest.raises(ValueError, match='no soft targets'):
            loss(logits, target)
        return
    expected = compute_value_and_gradient(
        partial(compute_reference_loss, name, **options), logits.double(), target, weight
    )
    # In float32, rounding may reorder two nearly equal neighbours in a skeleton.
    dtype = torch.float64 if name == 'CentrelineDiceLoss' and seed else torch.float32
    assert_float32_close(
        compute_value_and_gradient(loss, logits.to(device, dtype), *arguments), expected
    )
    if device == 'cpu':
        per_pixel = loss(logits, *arguments, reduction_override='none')
        assert (
            per_pixel.shape == target[:, 0].shape and not per_pixel[target[:, -1] == IGNORE].any()
        )


@pytest.mark.parametrize('form', FORMS)
@pytest.mark.parametrize('name', OPTIONS)
def test_loss_matches_float64_reference(name, form, torch_backend):
    torch.manual_seed(0)
    for seed, size in enumerate(SIZES):
        assert_matches_reference(name, {}, form, size, seed=seed)
        for options in OPTIONS[name]:
            options = options | dict(class_weight=WEIGHTS) if seed % 3 else options
            assert_matches_reference(
                name, options | dict(align_corners=seed > 2), form, size, 'cpu', seed, seed < 2
            )


@pytest.mark.parametrize(('index', 'name'), list(enumerate(OPTIONS)))
def test_every_backend_matches_float64_reference(index, name, backend_device):
    torch.manual_seed(0)
    for k, form in enumerate(['one-hot' if name == 'LovaszIoULoss' else 'soft', 'multi-label']):
        size = list(SIZES)[(index + 2 * k) % 4]
        assert_matches_reference(name, OPTIONS[name][0], form, size, backend_device, ignored=k == 1)


@pytest.mark.parametrize('name', OPTIONS)
@pytest.mark.parametrize('form', ['one-hot', 'binary floats', 'multi-label', 'indices'])
def test_empty_full_and_ignored_images_stay_finite(name, form, torch_backend):
    logits, target, activation = generate_batch(form, 'small volume')
    loss = getattr(nn, name)(**activation)
    all_ignored = compute_value_and_gradient(
        loss, logits * torch.nan, torch.full_like(target, IGNORE)
    )
    assert all_ignored[0] == 0 and not all_ignored[1].any()
    for value in [0] if form == 'one-hot' else [0, 1]:
        for scale in 1, 100:
            actual = compute_value_and_gradient(
                loss, scale * logits, torch.full_like(target, value)
            )
            assert actual[0].isfinite() and actual[1].isfinite().all()
    logits[0, 0, 1, 1, 1] = torch.nan
    assert loss(logits, target).isnan()


@pytest.mark.parametrize('form', ['multi-label', 'sigmoid of indices'])
def test_mining_ranks_by_the_sigmoid(form, torch_backend):
    _, target, activation = generate_batch(form)
    perfect = 20 * dense_reference.DenseBatch(torch.zeros(2, 3, 9, 21), target).y.float() - 10
    mask = partial(functional.hard_pixel_mask, min_kept=0, **activation)
    assert not mask(perfect, target).any()
    assert torch.equal(mask(-perfect, target), target[:, -1] != IGNORE)
    assert torch.equal(mask(perfect + 20, target), (perfect < 0).any(1) & (target[:, -1] != IGNORE))


def test_soft_target_and_weight_receive_gradients(torch_backend):
    logits, target, _ = generate_batch('soft', ignored=False)
    leaves = [x.double().requires_grad_() for x in (logits, target, torch.rand(2, 9, 21).round())]
    for name in 'PixelCrossEntropyLoss', 'PixelFocalLoss':
        losses = getattr(nn, name)(), partial(compute_reference_loss, name)
        assert_float32_close(*(torch.autograd.grad(loss(*leaves), leaves) for loss in losses))


def test_soft_dice_is_minimal_where_prediction_equals_target():
    target = generate_batch('soft', ignored=False)[1].double()
    target = target.clamp(min=1e-9)
    assert nn.SoftDiceLoss()(target.log(), target) < 1e-6
    assert nn.SoftDiceLoss(soft_labels=False)(target.log(), target) > 0.05


@pytest.mark.parametrize(
    ('loss', 'form', 'message'),
    [
        (nn.SoftDiceLoss(), 'multi-label', 'set use_sigmoid=True'),
        (nn.OhemCELoss(pos_weight=2), 'indices', 'pos_weight=2 requires use_sigmoid'),
        (
            nn.OhemCELoss(pos_weight=[1, 2], use_sigmoid=True),
            'indices',
            'pos_weight has 2 values.* or 3',
        ),
        (nn.HausdorffDTLoss(spacing=(1, 1, 1)), 'indices', 'must have 2 values'),
        (nn.CentrelineDiceLoss(class_weight=[1, 2]), 'binary', 'Set class_weight=None'),
    ],
)
def test_rejects_options_incompatible_with_target(loss, form, message, torch_backend):
    with pytest.raises(ValueError, match=message):
        loss(*generate_batch(form)[:2])


@pytest.mark.parametrize(
    ('spacing', 'z_face', 'x_face'), [((1, 1, 1), 0, 0), ((2.5, 0.8, 0.8), -1.7, 0)]
)
def test_boundary_distance_on_faces_matches_docstring(spacing, z_face, x_face, torch_backend):
    labels = F.pad(torch.ones(1, 3, 9, 9, dtype=torch.long), [1] * 6)
    logits = torch.full((1, 1, *labels.shape[1:]), 30.0)
    distances = nn.BoundaryDistanceLoss(spacing=spacing, reduction='none')(logits, labels)[0]
    assert [distances[1, 5, 5], distances[2, 5, 1]] == pytest.approx([z_face, x_face], abs=1e-5)
    assert distances[labels[0] == 1].max() <= 1e-6
