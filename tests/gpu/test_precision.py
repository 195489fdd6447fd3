"""Values and gradients in float32, under autocast and with a gradient scaler."""

import copy

import pytest
import torch
import torch.nn.functional as F

from mmloss_ext import nn
from tests.gpu import helpers, references
from tests.gpu.helpers import DEVICE, LOSS_SCALE, assert_loss_matches, make_pixel_inputs


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    helpers.skip_unless_supported(request.param)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize('loss_name', helpers.PIXEL_LOSS_NAMES)
def test_pixel_loss_matches_reference(loss_name, dtype):
    assert_loss_matches(loss_name, *make_pixel_inputs(dtype=dtype))
    assert_loss_matches(loss_name, *make_pixel_inputs((2, 19, 61, 83), (61, 83), dtype))


@pytest.mark.parametrize('loss_name', ['sigmoid_focal', 'giou'])
def test_detection_loss_matches_reference(loss_name, dtype):
    assert_loss_matches(loss_name, *helpers.make_inputs(loss_name, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize('kind', ['iou', 'diou', 'ciou', 'eiou'])
def test_iou_kind_matches_reference(kind):
    assert_loss_matches('giou', *helpers.make_box_inputs(), kind=kind)


def test_upsampled_soft_target_loss_matches_reference(dtype):
    logits, labels = make_pixel_inputs(dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    targets = torch.randn(2, 19, *labels.shape[1:], generator=generator).softmax(1).to(DEVICE)
    helpers.assert_matches_reference(
        nn.PixelCrossEntropyLoss(),
        lambda x, y: F.cross_entropy(references.resize_logits(x, y[:, 0]), y.double()),
        logits,
        targets,
    )


@pytest.mark.slow
def test_grad_scaler_trains_and_detects_overflow():
    """Weights follow a float64 reference for 5 steps. Then an infinite logit halves the scale."""
    helpers.skip_unless_supported(torch.float16)
    torch.manual_seed(0)
    features, labels = make_pixel_inputs()
    features = features.movedim(1, -1) / 4
    model = torch.nn.Linear(19, 19).to(DEVICE)
    reference_model, initial_weight = copy.deepcopy(model).double(), model.weight.detach().clone()
    optimizer, reference_optimizer = (
        torch.optim.SGD(module.parameters(), 0.5) for module in (model, reference_model)
    )
    if hasattr(torch.amp, 'GradScaler'):
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=LOSS_SCALE)
    else:
        scaler = torch.cuda.amp.GradScaler(init_scale=LOSS_SCALE)
    cross_entropy, dice = nn.PixelCrossEntropyLoss(), nn.SoftDiceLoss()
    for logit_offset in 0, 0, 0, 0, 0, torch.inf:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.float16):
            logits = model(features).movedim(-1, 1) + logit_offset
            value = cross_entropy(logits, labels) + dice(logits, labels)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
    for _ in range(5):
        reference_optimizer.zero_grad()
        logits = reference_model(features.double()).movedim(-1, 1)
        value = references.compute_cross_entropy(logits, labels)
        (value + references.compute_dice(logits, labels)).backward()
        reference_optimizer.step()
    updates = [module.weight.detach() - initial_weight for module in (model, reference_model)]
    assert helpers.compute_relative_error(*updates) < 1e-2
    assert scaler.get_scale() == LOSS_SCALE / 2
