"""Unusual calls, which must return the correct value or raise an error."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from mmloss_ext import functional, ops
from mmloss_ext.seg import HardPixelSampler, OhemCELoss, fuse_decode_heads
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import LOSS_NAMES, assert_same_step, build_head, build_module, run_step

LOGITS, LABELS = create_pixel_inputs(0, classes=3)
MASK = torch.rand(2, 16, 16, generator=torch.Generator().manual_seed(0)) < 0.4
MARGIN = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_binary_loss_requires_channel_axis_and_accepts_any_mask_dtype(name):
    loss = build_module(type=name)
    expected = loss(MARGIN[:, None], MASK.long())
    for mask in MASK, MASK.long(), MASK.float():
        with pytest.raises(ValueError, match=r'logits\[:, None\]'):
            loss(MARGIN, mask)
        assert_close(loss(MARGIN[:, None], mask), expected)
        assert_close(loss(MARGIN[:, None], mask[:, None]), expected)


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_accepts_one_hot_targets_with_rounding_error(name):
    labels = LABELS % 3
    targets = F.one_hot(labels, 3).movedim(-1, 1) * 1.0000001
    assert targets.max() > 1
    assert_close(build_module(type=name)(LOGITS, targets), build_module(type=name)(LOGITS, labels))


def test_softmax_rejects_overlapping_masks():
    with pytest.raises(ValueError, match='use_sigmoid=True'):
        functional.pixel_cross_entropy(LOGITS, torch.ones_like(LOGITS))


@pytest.mark.parametrize('fuse', [lambda x: x, fuse_decode_heads])
def test_rejects_conflicting_ignore_index_of_head_and_loss(fuse):
    with pytest.raises(ValueError, match='ignore_index=0, but its head or caller passes 255'):
        run_step(fuse(build_head(dict(type='OhemCELoss', ignore_index=0))), LOGITS, LABELS)
    consistent_head = build_head(dict(type='OhemCELoss', ignore_index=255))
    assert_same_step(
        run_step(fuse(consistent_head), LOGITS, LABELS),
        run_step(build_head('OhemCELoss'), LOGITS, LABELS),
    )


@pytest.mark.parametrize('loss', [functional.soft_dice_loss, functional.lovasz_iou_loss])
def test_excludes_channel_of_ignore_index(loss):
    labels = torch.arange(48).reshape(1, 6, 8) % 3
    logits = 12.0 * F.one_hot(labels.clamp(min=1), 3).movedim(-1, 1)
    logits[:, 0] = 5
    assert loss(logits, labels, ignore_index=0, classes='all') < 1e-3


@pytest.mark.parametrize('ignore_index', [-1, 70000, 2**40, -(2**40)])
def test_accepts_any_integer_ignore_index(ignore_index, backend_device):
    logits, labels = LOGITS.to(backend_device), LABELS.to(backend_device)
    relabelled = labels.masked_fill(labels == 255, ignore_index)
    actual = functional.pixel_cross_entropy(logits, relabelled, ignore_index=ignore_index)
    assert_close(actual, functional.pixel_cross_entropy(logits, labels))
    aliased_labels = labels.masked_fill(labels == 255, ignore_index + 2**16)
    with pytest.raises(ValueError, match=f'label {ignore_index + 2**16}'):
        functional.pixel_cross_entropy(logits, aliased_labels, ignore_index=ignore_index)
        ops.finish_checks()


class DoubledLoss(OhemCELoss):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


class InvertedSampler(HardPixelSampler):
    def sample(self, logits, labels):
        return 1 - super().sample(logits, labels)


def _build_head_with_hook():
    head = build_head('OhemCELoss')
    head.loss_decode[0].register_forward_hook(lambda module, inputs, loss: 3 * loss)
    return head


def _build_head_with_pre_hook():
    head = build_head('OhemCELoss')
    head.loss_decode[0].register_forward_pre_hook(lambda _, inputs: (-inputs[0], inputs[1]))
    return head


@pytest.mark.parametrize(
    'create_head',
    [
        lambda: build_head(dict(type=DoubledLoss)),
        lambda: build_head('OhemCELoss', sampler=dict(type=InvertedSampler)),
        _build_head_with_hook,
        _build_head_with_pre_hook,
    ],
)
def test_fused_head_runs_subclass_overrides_and_hooks(create_head):
    expected = run_step(create_head(), LOGITS, LABELS)
    assert (
        expected[0]['loss_ohem']
        != run_step(build_head('OhemCELoss'), LOGITS, LABELS)[0]['loss_ohem']
    )
    assert_same_step(run_step(fuse_decode_heads(create_head()), LOGITS, LABELS), expected)


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_gradient_checkpointing_preserves_gradient(name):
    loss, calls = build_module(type=name), []

    def run_block(logits):
        calls.append(None)
        return loss(logits.sin(), LABELS)

    logits = LOGITS.clone().requires_grad_()
    actual = torch.autograd.grad(checkpoint(run_block, logits, use_reentrant=False), logits)
    assert len(calls) == 2
    assert_close(actual, torch.autograd.grad(run_block(logits), logits))


@pytest.mark.parametrize('learned', ['weight', 'class_weight'])
@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('pixel_cross_entropy', {}),
        ('pixel_cross_entropy', dict(use_sigmoid=True)),
        ('pixel_cross_entropy', dict(label_smoothing=0.1, divisor='kept')),
        ('ohem_cross_entropy', {}),
        ('pixel_focal_loss', {}),
        ('self_adjusting_dice_loss', {}),
        ('soft_dice_loss', {}),
        ('lovasz_iou_loss', {}),
        ('pixel_ghm_loss', {}),
    ],
)
def test_learnable_weight_gets_gradient_or_raises(name, options, learned):
    shape = LABELS.shape if learned == 'weight' else 3
    weight = 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(0)).double()

    def compute_loss(weight):
        return getattr(functional, name)(LOGITS.double(), LABELS, **{learned: weight}, **options)

    try:
        assert torch.autograd.gradcheck(compute_loss, weight.requires_grad_(), fast_mode=True)
    except ValueError as error:
        assert 'detached' in str(error)
