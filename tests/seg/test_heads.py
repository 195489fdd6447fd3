"""The plugin's losses in real mmseg heads, fused and unfused."""

import copy
import pickle
from functools import partialmethod

import pytest
import torch
from mmseg.models.decode_heads import DDRHead, FCNHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch.utils._python_dispatch import TorchDispatchMode

from mmloss_ext import functional, ops
from mmloss_ext.seg import fuse_decode_heads
from tests.backends import pixel_reference as reference
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import (
    LOCAL_LOSSES,
    LOSS_NAMES,
    PRINT_LOG,
    SHAPE_LOSSES,
    assert_same_step,
    build_head,
    build_module,
    make_data_samples,
    run_step,
    sum_losses,
)

PLUGIN_SAMPLER = {'type': 'HardPixelSampler', 'thresh': 0.2}
STOCK_SAMPLER = {'type': 'OHEMPixelSampler', 'min_kept': 40}


def fuse_copy(decode_head):
    return fuse_decode_heads(copy.deepcopy(decode_head))


@pytest.mark.parametrize(
    'sampler', [None, PLUGIN_SAMPLER, STOCK_SAMPLER], ids=['all', 'ours', 'stock']
)
@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize('name', LOSS_NAMES)
def test_fused_equals_unfused(name, channels, sampler):
    classes = max(channels, 2)
    loss = {'type': name, 'class_weight': [0.5, 2.0, 1.0][:classes], 'loss_weight': 0.4}
    loss |= {'class_weight': None} if channels == 1 and name in SHAPE_LOSSES else {}
    unfused_head = build_head(
        loss, num_classes=classes, out_channels=channels, sampler=sampler, align_corners=True
    )
    logits, labels = create_pixel_inputs(0, classes=channels)
    actual, expected = (
        run_step(fuse_copy(unfused_head), logits, labels),
        run_step(unfused_head, logits, labels),
    )
    if channels == 1:  # stock takes the argmax of the one channel
        expected[0]['acc_seg'] = actual[0]['acc_seg']
    assert_same_step(actual, expected)


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize('align', [False, True])
def test_fused_list_of_losses_matches_float64(align, dtype):
    logits, labels = create_pixel_inputs(1, classes=3)
    logits = logits.to(dtype)
    mixed = build_head(
        'PixelFocalLoss', 'SoftDiceLoss', sampler=PLUGIN_SAMPLER, align_corners=align
    )
    with torch.autocast('cpu'):
        results, (gradient,) = run_step(fuse_decode_heads(mixed), logits, labels)
    float64_logits = logits.double().requires_grad_()
    mask = functional.hard_pixel_mask(float64_logits, labels, thresh=0.2, align_corners=align)
    pixels = reference.Pixels(float64_logits, labels, mask, align)
    assert torch.equal(pixels.w.bool(), reference.select_hard_pixels(pixels, thresh=0.2))
    expected = reference.pixel_focal_loss(pixels) + reference.soft_dice_loss(pixels)
    expected.backward()
    assert sum_losses(results).item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradient, float64_logits.grad.to(dtype))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize('name', LOCAL_LOSSES)
def test_full_size_logits_are_never_built(name, monkeypatch):
    monkeypatch.setattr('mmloss_ext.kernels.cpu.SORT_CHUNK_SIZE', 1)  # as for a large image
    logits, labels = create_pixel_inputs(2, classes=9, output=(40, 56))
    decode_head = fuse_copy(build_head(name, num_classes=9, sampler=PLUGIN_SAMPLER))
    with LargestTensor() as largest:
        run_step(decode_head, logits, labels)
    assert labels.numel() <= largest.size <= 2 * labels.numel()


@pytest.mark.parametrize(
    'losses',
    [('PixelCrossEntropyLoss', 'SoftDiceLoss'), ('OhemCELoss', 'LovaszIoULoss', 'PixelGHMLoss')],
)
def test_losses_share_one_pass(losses, monkeypatch):
    passes, original = [], ops.run_softmax_pass
    monkeypatch.setattr(ops, 'run_softmax_pass', lambda *args: passes.append(1) or original(*args))
    run_step(fuse_copy(build_head(*losses)), *create_pixel_inputs(3, classes=3))
    assert len(passes) == 1


def test_stock_losses_share_one_upsample_and_names_add_up(monkeypatch):
    unfused_head = build_head('PixelCrossEntropyLoss', 'CrossEntropyLoss', 'DiceLoss')
    logits, labels = create_pixel_inputs(4, classes=3)
    expected = run_step(unfused_head, logits, labels)
    calls, original = [], torch.nn.functional.interpolate
    monkeypatch.setattr(
        torch.nn.functional, 'interpolate', lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    assert_same_step(run_step(fuse_copy(unfused_head), logits, labels), expected)
    assert len(calls) == 1


def test_plugin_sampler_equals_stock_sampler():
    logits, labels = create_pixel_inputs(5, classes=3)
    stock, fused_head = (
        build_head(
            'CrossEntropyLoss',
            align_corners=True,
            sampler=dict(type=name, thresh=0.01, min_kept=30),
        )
        for name in ('OHEMPixelSampler', 'HardPixelSampler')
    )
    for candidate in fused_head, fuse_copy(fused_head):
        assert_same_step(run_step(candidate, logits, labels), run_step(stock, logits, labels))


MULTI_LEVEL = {'in_channels': [8, 8], 'in_index': [0, 1]}
HEADS = {
    'PSPHead': {'pool_scales': (1, 2)},
    'DepthwiseSeparableASPPHead': {'c1_in_channels': 8, 'c1_channels': 4},
    'UPerHead': MULTI_LEVEL,
    'SegformerHead': MULTI_LEVEL,
    'DAHead': {'pam_channels': 2},
    'EncHead': MULTI_LEVEL
    | {'loss_se_decode': dict(type='PixelCrossEntropyLoss', use_sigmoid=True)},
    'STDCHead': {'num_classes': 2},
    'OCRHead': {'ocr_channels': 4},
}


@pytest.mark.parametrize('kind', HEADS)
def test_heads_keep_their_own_logic(kind):
    torch.manual_seed(0)
    unfused_head = build_head('OhemCELoss', 'SoftDiceLoss', type=kind, **HEADS[kind])
    inputs = [[torch.randn(2, 8, 6, 8), torch.randn(2, 8, 3, 4)]]
    if kind == 'OCRHead':
        inputs.append(torch.randn(2, 3, 3, 4))
    batch = make_data_samples(create_pixel_inputs(6, classes=3, output=(24, 32))[1])
    fused_head = fuse_copy(unfused_head)
    assert fused_head.is_fused and isinstance(fused_head, type(unfused_head))
    torch.testing.assert_close(
        fused_head.loss(*inputs, batch, {}), unfused_head.loss(*inputs, batch, {})
    )


def build_multi_output_case(kind, name, **options):
    logits, labels = create_pixel_inputs(7, classes=3)
    if kind == 'DDRHead':
        return build_head(name, name, type=kind, **options), (logits, logits.flip(1)), labels
    losses = name, name, 'PixelFocalLoss', name
    return (
        build_head(*losses, type=kind, **options),
        (logits, logits.flip(1), logits[:, :1]),
        labels,
    )


@pytest.mark.parametrize('name', LOSS_NAMES)
@pytest.mark.parametrize('kind', ['DDRHead', 'PIDHead'])
def test_ddr_and_pid_heads(kind, name):
    unfused_head, logits, labels = build_multi_output_case(kind, name, align_corners=True)
    assert_same_step(
        run_step(fuse_copy(unfused_head), logits, labels), run_step(unfused_head, logits, labels)
    )
    results, gradients = run_step(unfused_head, logits, torch.full_like(labels, 255))
    assert not gradients[0].any() and sum_losses(results).isfinite()


@pytest.mark.parametrize('kind', ['DDRHead', 'PIDHead'])
def test_ddr_and_pid_heads_call_our_sampler_without_the_hook(kind):
    mined, logits, labels = build_multi_output_case(
        kind, 'PixelCrossEntropyLoss', sampler=PLUGIN_SAMPLER
    )
    expected = functional.ohem_cross_entropy(logits[0], labels, thresh=0.2, divisor='valid')
    torch.testing.assert_close(next(iter(run_step(mined, logits, labels)[0].values())), expected)


@pytest.mark.parametrize('name', [name for name in LOCAL_LOSSES if name != 'EdgeOhemCELoss'])
def test_point_head_works_unfused(name):
    point_head = fuse_copy(build_head(name, type='PointHead', in_channels=[8], in_index=[0]))
    assert not hasattr(point_head, 'is_fused')
    logits, labels = create_pixel_inputs(8, classes=3, source=(6, 6), output=(6, 6))
    points = torch.cartesian_prod(*[(torch.arange(6) + 0.5) / 6] * 2).flip(1).expand(2, -1, -1)
    results = point_head.loss_by_feat(logits.flatten(2), points, make_data_samples(labels))
    torch.testing.assert_close(sum_losses(results), build_module(type=name)(logits, labels))


def test_multi_hot_targets_of_the_encoding_head():
    logits, targets = torch.randn(4, 5), (torch.rand(4, 5) < 0.4).long()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets.float())
    loss = build_module(type='PixelCrossEntropyLoss', use_sigmoid=True)
    torch.testing.assert_close(loss(logits, targets), expected)


def test_fusing_is_private_to_the_instance_and_can_be_copied():
    unfused_head, stock_method = build_head('OhemCELoss'), BaseDecodeHead.loss_by_feat
    fused_head = fuse_decode_heads(fuse_copy(unfused_head))
    assert BaseDecodeHead.loss_by_feat is stock_method and not hasattr(unfused_head, 'is_fused')
    build_head('CrossEntropyLoss').load_state_dict(fused_head.state_dict(), strict=True)
    inputs = create_pixel_inputs(9, classes=3)
    for duplicate in copy.deepcopy(fused_head), pickle.loads(pickle.dumps(fused_head)):
        assert type(duplicate) is type(fused_head)
        assert_same_step(run_step(duplicate, *inputs), run_step(fused_head, *inputs))


class Unrelated(FCNHead):
    def loss_by_feat(self, logits, batch):
        return {'loss': len(super().extra_repr()) * logits.sum()}


def wrap_method(method):
    return lambda *arguments: method(*arguments)


class Decorated(FCNHead):
    @wrap_method
    def loss_by_feat(self, logits, batch):
        return super().loss_by_feat(logits, batch)


class Partial(FCNHead):
    def compute_scaled_loss(self, logits, batch, scale):
        return super().loss_by_feat(scale * logits, batch)

    loss_by_feat = partialmethod(compute_scaled_loss, scale=2)


@pytest.mark.parametrize(('cls', 'is_reached'), [(Unrelated, 0), (Decorated, 1), (Partial, 1)])
def test_custom_head_is_logged_as_fused_once_it_calls_super(cls, is_reached, monkeypatch):
    lines, unfused_head = [], build_head('OhemCELoss', type=cls)
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    fused_head = fuse_copy(unfused_head)
    for _ in range(2):
        assert_same_step(
            run_step(fused_head, *create_pixel_inputs(0, classes=3)),
            run_step(unfused_head, *create_pixel_inputs(0, classes=3)),
        )
    assert ['is fused' in line for line in lines] == [False] + [True] * is_reached


def test_building_sampler_keeps_head_class():
    assert (
        type(build_multi_output_case('DDRHead', 'OhemCELoss', sampler=PLUGIN_SAMPLER)[0]) is DDRHead
    )


def test_logs_each_outcome_once(monkeypatch):
    lines = []
    model = torch.nn.ModuleDict(
        {
            'main': build_head('OhemCELoss', 'DiceLoss'),
            'stock': build_head('CrossEntropyLoss'),
            'points': build_head('OhemCELoss', type='PointHead', in_channels=[8], in_index=[0]),
        }
    )
    monkeypatch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
    fuse_decode_heads(fuse_decode_heads(model))
    assert lines == [
        'main (FCNHead) is fused, with one shared upsample for DiceLoss',
        'stock (FCNHead) is not fused: it has no mmloss_ext loss or sampler',
        'points (PointHead) is not fused: it has its own loss computation',
    ]
