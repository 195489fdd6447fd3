"""`accelerate` on stock heads: the same losses, log keys, gradients and checkpoint keys."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from mmseg.models.losses import CrossEntropyLoss
from torch.testing import assert_close

from mmloss_ext import accelerate, functional
from mmloss_ext.benchmark.launch_counter import count_work
from tests.backends import pixel_reference as reference
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import (
    PRINT_LOG,
    assert_same_step,
    build_head,
    make_data_samples,
    run_step,
    sum_losses,
)
from tests.seg.test_heads import LargestTensor

WEIGHTS = [0.5, 2.0, 1.3]
CE, BCE = dict(type='CrossEntropyLoss'), dict(type='CrossEntropyLoss', use_sigmoid=True)
DICE, TVERSKY = dict(type='DiceLoss'), dict(type='TverskyLoss')
LOVASZ, HINGE = (dict(type='LovaszLoss', loss_type=x) for x in ('multi_class', 'binary'))
OHEM = dict(type='OhemCrossEntropy', thres=0.05, min_kept=90)
BY_THRESH = dict(type='OHEMPixelSampler', thresh=0.1, min_kept=70)
TOP_K = dict(type='OHEMPixelSampler', min_kept=70)
BINARY = dict(num_classes=2, out_channels=1)
CONFIGURATIONS = [
    ([CE], {}),
    ([dict(CE, avg_non_ignore=True, loss_weight=0.4)], dict(ignore_index=0)),
    ([dict(CE, reduction='sum')], {}),
    ([BCE], {}),
    ([dict(BCE, avg_non_ignore=True)], dict(sampler=BY_THRESH)),
    ([dict(BCE, reduction='sum')], {}),
    ([BCE], BINARY),
    ([dict(BCE, class_weight=3.0)], BINARY),
    ([dict(BCE, class_weight=[3.0], avg_non_ignore=True)], BINARY | dict(sampler=TOP_K)),
    ([CE], dict(sampler=BY_THRESH)),
    ([CE], dict(sampler=dict(BY_THRESH, thresh=0.7, min_kept=2))),
    ([CE], dict(sampler=dict(BY_THRESH, min_kept=10**5))),
    ([CE, dict(CE, loss_weight=2.0)], dict(sampler=TOP_K)),
    ([CE, dict(DICE, loss_weight=3.0)], {}),
    ([dict(DICE, naive_dice=True, eps=2.0, reduction='sum')], {}),
    ([dict(DICE, use_sigmoid=False, eps=5.0)], {}),
    ([dict(DICE, use_sigmoid=False, naive_dice=True, ignore_index=None)], {}),
    ([dict(DICE, activate=False)], {}),
    ([dict(TVERSKY, alpha=0.75, beta=0.25, smooth=9, class_weight=WEIGHTS)], {}),
    ([dict(TVERSKY, ignore_index=0)], dict(ignore_index=0)),
    ([CE, TVERSKY, dict(LOVASZ, reduction='none')], dict(sampler=TOP_K)),
    ([dict(LOVASZ, reduction='none', class_weight=WEIGHTS)], {}),
    ([dict(LOVASZ, per_image=True)], {}),
    ([dict(LOVASZ, per_image=True, classes='all', reduction='sum')], dict(ignore_index=0)),
    ([dict(LOVASZ, per_image=True, classes=[0, 2], class_weight=WEIGHTS)], {}),
    ([dict(HINGE, reduction='none')], BINARY),
    ([dict(HINGE, per_image=True)], BINARY),
]


def create_inputs(decode_head):
    logits, labels = create_pixel_inputs(0, classes=decode_head.out_channels)
    labels[0][labels[0] == 2] = 1  # a class that one image lacks
    return logits, labels.masked_fill(labels == 255, decode_head.ignore_index)


def accelerate_copy(stock_head):
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PRINT_LOG, lambda line, logger: lines.append(line))
        fused_head = accelerate(accelerate(copy.deepcopy(stock_head)))
    (line,) = lines
    assert fused_head.state_dict().keys() == stock_head.state_dict().keys()
    return fused_head, line


def run_on_device(device, decode_head, logits, labels):
    is_tuple = isinstance(logits, tuple)
    logits = tuple(x.to(device) for x in logits) if is_tuple else logits.to(device)
    results, gradients = run_step(decode_head, logits, labels.to(device))
    return {k: x.cpu() for k, x in results.items()}, tuple(x.cpu() for x in gradients)


@pytest.mark.parametrize(('losses', 'options'), CONFIGURATIONS, ids=str)
def test_equals_stock(losses, options, backend_device):
    stock_head = build_head(*losses, align_corners=True, **options)
    fused_head, line = accelerate_copy(copy.deepcopy(stock_head).to(backend_device))
    if os.environ['MMLOSS_BACKEND'] != 'torch':
        assert 'is fused, and replaces' in line and 'upsample' not in line
    assert_same_step(
        run_on_device(backend_device, fused_head, *create_inputs(stock_head)),
        run_step(stock_head, *create_inputs(stock_head)),
    )


@pytest.mark.parametrize('sampler', [None, BY_THRESH])
@pytest.mark.parametrize('kind', ['DDRHead', 'PIDHead'])
def test_real_time_heads_equal_stock(kind, sampler, backend_device):
    logits, labels = create_pixel_inputs(7, classes=3)
    ohem = dict(OHEM, class_weight=WEIGHTS)
    losses, outputs = [ohem, dict(ohem, thres=0.6, loss_weight=0.4)], (logits, logits.flip(1))
    if kind == 'PIDHead':
        losses, outputs = [CE, ohem, 'BoundaryLoss', ohem], (*outputs, logits[:, :1] + 1)
    stock_head = build_head(*losses, type=kind, align_corners=True, sampler=sampler)
    fused_head, line = accelerate_copy(copy.deepcopy(stock_head).to(backend_device))
    assert 'upsample' not in line and 'Sampler' not in line
    assert_same_step(
        run_on_device(backend_device, fused_head, outputs, labels),
        run_step(stock_head, outputs, labels),
    )


def compute_focal(px, alpha, weights):
    one_hot = px.hot[:, 1:] if px.binary else px.hot
    error = (one_hot - px.z.sigmoid()).abs()
    alpha, weights = torch.tensor(alpha).double(), torch.tensor(weights).double()
    losses = (
        -(one_hot * alpha + (1 - one_hot) * (1 - alpha)) * error**1.5 * (1 - error).log() * weights
    )
    return (losses.mean(1) * px.w).sum() / px.size


def compute_dice(px):
    losses = []
    for kept in px.get_group_masks(per_image=True):
        p, y = px.z[kept].sigmoid(), px.hot[kept]
        losses.append(1 - 2 * (p * y).sum() / (p.square().sum() + y.sum() + 2e-3))
    return sum(losses) / 2


FOCAL = dict(type='FocalLoss', gamma=1.5)
STOCK_CRASHES = [
    (dict(CE, class_weight=WEIGHTS), {}, lambda px: reference.pixel_cross_entropy(px, WEIGHTS)),
    (dict(FOCAL, alpha=[0.2, 0.4, 0.9]), {}, lambda px: compute_focal(px, [0.2, 0.4, 0.9], 1)),
    (
        dict(FOCAL, class_weight=WEIGHTS),
        dict(sampler=BY_THRESH),
        lambda px: compute_focal(px, 0.5, WEIGHTS),
    ),
    (dict(FOCAL, alpha=0.3, class_weight=[2.0]), BINARY, lambda px: compute_focal(px, 0.3, 2)),
    (OHEM, {}, lambda px: reference.ohem_cross_entropy(px, thresh=0.05, min_kept=45)),
    (DICE, dict(sampler=BY_THRESH), compute_dice),
    (BCE, BINARY | dict(sampler=BY_THRESH), lambda px: px.compute_mean(px.nll, px.w, 'all')),
    (
        BCE,
        dict(sampler=dict(TOP_K, min_kept=999)),
        lambda px: px.compute_mean(
            F.binary_cross_entropy_with_logits(px.z, px.hot, reduction='none').mean(1), px.w, 'all'
        ),
    ),
]


@pytest.mark.parametrize(
    ('loss', 'options', 'compute_expected'),
    STOCK_CRASHES,
    ids=lambda x: str(x)[:50] if isinstance(x, dict) else '',
)
def test_matches_reference_where_stock_crashes(loss, options, compute_expected, backend_device):
    fused_head = accelerate(build_head(loss, align_corners=True, **options).to(backend_device))
    logits, labels = create_inputs(fused_head)
    float64_logits, weight = logits.double().requires_grad_(), None
    if options.get('sampler') == BY_THRESH:
        mining = dict(thresh=0.1, min_kept=70, align_corners=True)
        weight = functional.hard_pixel_mask(float64_logits, labels, **mining)
    expected = compute_expected(reference.Pixels(float64_logits, labels, weight, True))
    results, gradients = run_on_device(backend_device, fused_head, logits, labels)
    expected = expected, *torch.autograd.grad(expected, float64_logits)
    assert_close(
        (sum_losses(results), *gradients), expected, rtol=1e-4, atol=1e-6, check_dtype=False
    )


@pytest.mark.parametrize(
    'loss', [CE, BCE, OHEM, FOCAL, TVERSKY, dict(LOVASZ, per_image=True)], ids=str
)
def test_a_batch_of_only_ignored_pixels_gives_zero(loss):
    logits, labels = create_pixel_inputs(0, classes=3)
    results, (gradient,) = run_step(
        accelerate(build_head(loss, sampler=BY_THRESH)), logits, labels * 0 + 255
    )
    assert sum_losses(results) == 0 and not gradient.any()


class DoubledLoss(CrossEntropyLoss):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


@pytest.mark.parametrize(
    ('loss', 'options', 'reason'),
    [
        (dict(type=DoubledLoss), {}, 'its class has no replacement'),
        (dict(CE, reduction='none'), {}, "its reduction is 'none'"),
        (dict(CE, loss_weight=-1.0), {}, 'loss_weight=-1.0'),
        (dict(CE, class_weight=WEIGHTS), dict(ignore_index=0), 'has a class weight'),
        (dict(BCE, class_weight=[2.0] * 19), {}, 'along the width'),
        (DICE, BINARY, 'one channel'),
        (dict(DICE, ignore_index=0), {}, 'drops a channel'),
        (DICE, dict(ignore_index=0), 'for a class'),
        (TVERSKY, dict(ignore_index=0), 'its ignore_index differs'),
    ],
)
def test_skips_loss_without_equal_replacement(loss, options, reason):
    skipped_head, line = accelerate_copy(build_head(loss, **options))
    assert 'is not fused' in line and reason in line and not hasattr(skipped_head, 'is_fused')
    mixed_head = build_head(loss, dict(BCE, loss_name='loss_other'), **options)
    fused_head, line = accelerate_copy(mixed_head)
    assert 'is fused' in line and reason in line
    logits, labels = create_inputs(mixed_head)
    actual, expected = (
        x.loss_by_feat(logits, make_data_samples(labels)) for x in (fused_head, mixed_head)
    )
    assert_close(actual, expected)


def test_follows_later_changes_to_stock_loss():
    stock_head, inputs = build_head(CE), create_pixel_inputs(0, classes=3)
    fused_head = accelerate_copy(stock_head)[0]
    for change in (
        lambda loss: setattr(loss, 'loss_weight', 0.3),
        lambda loss: loss.register_forward_hook(lambda module, inputs, value: value + 1),
    ):
        change(stock_head.loss_decode[0]), change(fused_head.loss_decode[0])
        assert_same_step(run_step(fused_head, *inputs), run_step(stock_head, *inputs))


@pytest.mark.parametrize('losses', [[CE, DICE], [BCE, FOCAL, TVERSKY, OHEM]], ids=str)
def test_full_size_logits_are_never_built(losses):
    logits, labels = create_pixel_inputs(2, classes=9, output=(40, 56))
    fused_head = accelerate(build_head(*losses, num_classes=9))
    with LargestTensor() as largest:
        run_step(fused_head, logits, labels)
    assert largest.size <= 2 * labels.numel()


@pytest.mark.parametrize(
    ('losses', 'sampler'),
    [([CE], None), ([CE], BY_THRESH), ([CE, DICE], None), ([BCE, DICE], None)],
)
def test_fewer_launches_than_stock_and_no_sync(losses, sampler):
    pytest.importorskip('triton')
    stock_head, inputs = build_head(*losses, sampler=sampler), create_pixel_inputs(0, classes=3)
    fused_head = accelerate_copy(stock_head)[0]
    fused, stock = (
        count_work(lambda x=x: run_step(x, *inputs), triton=True) for x in (fused_head, stock_head)
    )
    assert fused.launches < stock.launches and fused.syncs == 0 < stock.syncs


@pytest.mark.parametrize(
    'options', [dict(type='FCNHead'), dict(type='DDRHead', sampler=dict(type='HardPixelSampler'))]
)
def test_head_with_deferred_fusion_is_fused_at_once(options):
    loss = dict(type='PixelCrossEntropyLoss', use_sigmoid=True)
    decode_head = build_head(loss, loss, **options)
    assert 'loss_by_feat' in vars(decode_head)
    assert accelerate(decode_head).is_fused
