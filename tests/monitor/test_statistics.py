"""Compares the recorded mining statistics with float64 references."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmloss_ext.det import ClsOhemLoss
from mmloss_ext.monitor.recording import Recording
from mmloss_ext.monitor.statistics import compute_mining_statistics
from mmloss_ext.seg import OhemCELoss, fuse_decode_heads
from tests.det import helpers as det
from tests.seg import helpers as seg

pytestmark = pytest.mark.usefixtures('torch_backend')


def record_step(step, **heads):
    model = nn.ModuleDict(heads)
    model.data_preprocessor = None
    recording = Recording(model)
    result = step()
    recording.close()
    return result, recording


def make_pixel_inputs():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(2, 3, 5, 6, generator=generator)
    labels = torch.randint(2, (2, 20, 24), generator=generator) * 2  # class 1 never occurs
    labels[:, :3] = 255
    return logits, labels


@pytest.mark.parametrize('fused', [True, False])
@pytest.mark.parametrize(('thresh', 'min_kept'), [(0.4, 2), (0.01, 300)])
@pytest.mark.parametrize(
    ('miner', 'key'),
    [
        ('OhemCELoss', 'decode.ohem'),
        ('HardPixelSampler', 'decode'),
        ('OHEMPixelSampler', 'decode'),
    ],
)
def test_pixel_statistics_match_reference(miner, key, thresh, min_kept, fused):
    mining = dict(type=miner, thresh=thresh, min_kept=min_kept)
    if miner == 'OhemCELoss':
        head = seg.build_head(mining, 'SoftDiceLoss')
    else:
        plugin_losses = ['PixelFocalLoss', 'SoftDiceLoss']
        head = seg.build_head(
            *plugin_losses if 'Hard' in miner else ['CrossEntropyLoss'], sampler=mining
        )
    head = fuse_decode_heads(head) if fused else head
    logits, labels = make_pixel_inputs()
    recorded_step, recording = record_step(
        lambda: seg.run_step(head, logits, labels), decode_head=head
    )
    statistics, by_class = compute_mining_statistics(recording)
    recording.pixel_selections.clear()
    seg.assert_same_step(recorded_step, seg.run_step(head, logits, labels), rtol=0, atol=0)
    assert not recording.pixel_selections, 'a step after close() was recorded'

    upsampled = F.interpolate(logits.double(), labels.shape[1:], mode='bilinear')
    p = (
        F.cross_entropy(upsampled, labels, ignore_index=255, reduction='none')
        .neg()
        .exp()[labels != 255]
    )
    threshold = max(thresh, p.sort()[0][2 * min_kept].item())
    kept = (p < threshold).double()
    classes = labels[labels != 255]
    expected = {f'{key}.kept': kept.mean().item(), f'{key}.thresh': p[p >= threshold].min().item()}
    assert statistics == pytest.approx(expected, rel=1e-4)
    assert by_class == {key: pytest.approx({c: kept[classes == c].mean().item() for c in (0, 2)})}


def test_handles_ignored_labels_and_heads_without_mining():
    logits, labels = make_pixel_inputs()
    mining = seg.build_head('OhemCELoss')
    plain = seg.build_head('PixelFocalLoss', 'CrossEntropyLoss')
    _, recording = record_step(
        lambda: [
            seg.run_step(mining, logits, labels * 0 + 255),
            seg.run_step(plain, logits, labels),
        ],
        decode_head=mining,
        auxiliary_head=plain,
    )
    assert compute_mining_statistics(recording)[0] == {
        'decode.ohem.kept': 0,
        'decode.ohem.thresh': 1,
    }


@pytest.mark.parametrize('nms_thr', [None, 0.3])
def test_roi_statistics_match_sampling_result(nms_thr):
    num = 1000  # so that NMS standalone_loss removes RoIs
    head = det.build_roi_head(sampler=dict(type='HardRoISampler', num=num, nms_thr=nms_thr))
    _, recording = record_step(lambda: det.run_roi_step(head), roi_head=head)
    [result] = recording.rois['roi']
    candidates = len(det.make_proposals()) + len(det.GT_BOXES)
    kept = len(result.priors)
    assert (kept < candidates) == bool(nms_thr) and 'sample' not in vars(head.bbox_sampler)
    assert compute_mining_statistics(recording)[0] == pytest.approx(
        {
            'roi.foreground': len(result.pos_inds) / kept,
            'roi.kept': kept / candidates,
            'roi.nms_removed': 1 - kept / candidates,
        }
    )


def test_sums_cls_ohem_counts_over_calls():
    head = nn.ModuleDict({'loss_cls': ClsOhemLoss(use_sigmoid=True, num=5)})
    labels = torch.tensor([0] + [1] * 19 + [-100] * 10)
    calls = (torch.randn(30, 1), labels), (torch.randn(3, 1), labels[:3])
    recording = record_step(lambda: [head.loss_cls(*call) for call in calls], rpn_head=head)[1]
    assert compute_mining_statistics(recording)[0] == {'rpn.kept': 8 / 23}


def test_stratum_fractions_match_quotas():
    fractions = (0.25, 0.25, 0.125, 0.375)
    sampler = dict(
        type='StratifiedHardRoISampler', num=8, nms_thr=None, strata=(fractions, fractions)
    )
    head = det.build_roi_head(sampler=sampler)
    statistics = compute_mining_statistics(
        record_step(lambda: det.run_roi_step(head), roi_head=head)[1]
    )[0]
    names = 'both', 'cls', 'box', 'neither'
    assert tuple(statistics[f'roi.stratum_{name}'] for name in names) == fractions


def test_logs_foreground_of_each_cascade_stage():
    head = det.build_roi_head('_base_/models/cascade-rcnn_r50_fpn.py')
    statistics = compute_mining_statistics(
        record_step(lambda: det.run_roi_step(head), roi_head=head)[1]
    )[0]
    assert list(statistics) == [f'roi.s{stage}.foreground' for stage in range(3)]
    assert all(0 < fraction < 1 for fraction in statistics.values())


@pytest.mark.parametrize('fused', [True, False])
@pytest.mark.parametrize('in_sampler', [True, False])
def test_counts_suppressed_pixels_and_saves_their_state(in_sampler, fused):
    noise_options = dict(noisy_labels=True, warm_up=(0, 0))
    if in_sampler:
        mean = dict(type='PixelCrossEntropyLoss', divisor='kept')
        head = seg.build_head(mean, sampler=dict(type='HardPixelSampler', **noise_options))
    else:
        head = seg.build_head(dict(type='OhemCELoss', **noise_options))
    head = (fuse_decode_heads(head) if fused else head).train()
    logits, labels = make_pixel_inputs()
    _, recording = record_step(lambda: seg.run_step(head, logits, labels), decode_head=head)
    upsampled = F.interpolate(logits.double(), labels.shape[1:], mode='bilinear')
    p = (
        F.cross_entropy(upsampled, labels, ignore_index=255, reduction='none')
        .neg()
        .exp()[labels != 255]
    )
    key = 'decode.doubted' if in_sampler else 'decode.ohem.doubted'
    assert compute_mining_statistics(recording)[0][key] == pytest.approx((p < 0.05).double().mean())
    standalone_loss = OhemCELoss(**noise_options)
    standalone_loss(logits, labels)
    [sums] = (x for name, x in head.state_dict().items() if 'trust' in name)
    torch.testing.assert_close(sums, standalone_loss.trust.sums)
    samples = seg.make_data_samples(labels)
    [actual] = (x for name, x in head.loss_by_feat(logits, samples).items() if 'loss' in name)
    torch.testing.assert_close(actual, standalone_loss(logits, labels))


@pytest.mark.parametrize('main_loss', ['PixelCrossEntropyLoss', 'OhemCELoss', 'CrossEntropyLoss'])
@pytest.mark.parametrize('head_type', ['PIDHead', 'DDRHead'])
def test_logs_sampler_statistics_of_main_branch(head_type, main_loss):
    logits, labels = make_pixel_inputs()
    other_loss = 'PixelCrossEntropyLoss'
    other_logits = 0.1 * logits  # near-uniform probabilities, so that no label is suppressed
    if head_type == 'PIDHead':
        losses = other_loss, main_loss, 'PixelFocalLoss', other_loss
        outputs = other_logits, logits, logits[:, :1]
    else:
        losses = main_loss, other_loss
        outputs = logits, other_logits
    sampler = dict(type='HardPixelSampler', thresh=0.4, noisy_labels=True, warm_up=(0, 0))
    # In eval mode, the branches do not update the sampler's running statistics.
    head = fuse_decode_heads(seg.build_head(*losses, type=head_type, sampler=sampler)).eval()
    _, recording = record_step(lambda: seg.run_step(head, outputs, labels), decode_head=head)
    statistics = compute_mining_statistics(recording)[0]
    upsampled = F.interpolate(logits.double(), labels.shape[1:], mode='bilinear')
    p = (
        F.cross_entropy(upsampled, labels, ignore_index=255, reduction='none')
        .neg()
        .exp()[labels != 255]
    )
    assert statistics['decode.doubted'] == pytest.approx((p < 0.05).double().mean().item())
    assert statistics['decode.kept'] == pytest.approx((p < 0.4).double().mean().item())


def test_counts_suppressed_rois():
    noise_options = dict(noisy_labels=True, warm_up=(0, 0))
    head = det.build_roi_head(
        sampler=dict(type='HardRoISampler', num=1000, nms_thr=None, **noise_options)
    )
    head.bbox_head.fc_cls.bias.data[0] = 9
    statistics = compute_mining_statistics(
        record_step(lambda: det.run_roi_step(head), roi_head=head)[1]
    )[0]
    assert 0 < statistics['roi.doubted'] == pytest.approx(1 - statistics['roi.kept'])
    assert statistics['roi.nms_removed'] == 0
