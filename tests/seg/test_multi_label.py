"""Overlapping classes in mmseg, from the label map to the metric."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from mmengine.config import Config
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch.testing import assert_close

from mmloss_ext import accelerate, stock_config
from mmloss_ext.seg import LabelsToChannels, MultiLabelIoUMetric
from tests.nn.dense_reference import DenseBatch, compute_reference_loss, select_hard_pixels
from tests.nn.test_targets import assert_float32_close, generate_batch
from tests.seg.helpers import ROOT, build_head, sum_losses

pytestmark = pytest.mark.usefixtures('torch_backend')
LOSSES = 'PixelCrossEntropyLoss', 'SoftDiceLoss', 'HausdorffDTLoss'


def make_sample(labels):
    return SegDataSample(gt_sem_seg=PixelData(data=labels))


@pytest.mark.parametrize('prepare', [copy.deepcopy, accelerate])
def test_head_mines_and_computes_accuracy_with_sigmoid(prepare):
    logits, masks, options = generate_batch('multi-label', 'small image')
    sampler = dict(type='HardPixelSampler', thresh=0.1)
    head = prepare(build_head(*(dict(type=name, **options) for name in LOSSES), sampler=sampler))
    actual = head.loss_by_feat(logits, list(map(make_sample, masks)))
    dense = DenseBatch(logits.double(), masks, **options)
    weight = select_hard_pixels(dense, thresh=0.1)[:, 0]
    assert_float32_close(
        sum_losses(actual),
        sum(compute_reference_loss(x, logits.double(), masks, weight, **options) for x in LOSSES),
    )
    is_correct = ((dense.z > 0) == dense.y)[dense.valid.expand_as(dense.y)]
    assert_float32_close(actual['acc_seg'], 100 * is_correct.float().mean()[None])


def test_converts_labels_to_channels():
    packed = {'data_samples': make_sample(torch.tensor([[[0, 1, 2, 255]]]))}
    actual = LabelsToChannels([[1, 2], [2]])(packed)['data_samples'].gt_sem_seg.data
    assert actual.tolist() == [[[0, 1, 1, 255]], [[0, 0, 1, 255]]]
    with pytest.raises(ValueError, match='after PackSegInputs'):
        LabelsToChannels([[1]])({'img': None})
    with pytest.raises(ValueError, match='channels must be a list of int labels'):
        LabelsToChannels([1, 2])


def test_metric_computes_iou_and_dice_per_channel():
    masks = torch.tensor([[[1, 1, 0, 255]], [[0, 1, 0, 255]], [[0, 0, 0, 255]]])
    logits = torch.tensor([[[0.2, -1, 3, 9]], [[-1, 1, -1, 9]], [[-1, -1, -1, 9]]])
    metric = MultiLabelIoUMetric(names='abc')
    metric.process(None, [{'seg_logits': {'data': logits}, 'gt_sem_seg': {'data': masks}}])
    expected = {
        'mIoU': 200 / 3,
        'mDice': 75.0,
        'IoU.a': 100 / 3,
        'IoU.b': 100.0,
        'IoU.c': torch.nan,
    }
    assert_close(metric.evaluate(1), expected, equal_nan=True)
    with pytest.raises(ValueError, match='LabelsToChannels'):
        metric.process(None, [{'seg_logits': {'data': logits}, 'gt_sem_seg': {'data': masks[:1]}}])


@pytest.mark.parametrize(
    ('task', 'fused'), [('binary', True), ('multi-label', True), ('multi-label', False)]
)
def test_bundled_config_trains_and_validates(task, fused, streets, mmloss, tmp_path):
    cfg = Config.fromfile(stock_config(f'mmloss_ext::fpn_r18_{task}_camvid'))
    demo = Config.fromfile(stock_config('mmloss_ext::fpn_ohem_streets'))
    for loader in 'train_dataloader', 'val_dataloader':
        pipeline = [*demo[loader].dataset.pipeline, cfg[loader].dataset.pipeline[-1]]
        pipeline[-1].channels = [[8, label] for label in range(cfg.model.decode_head.num_classes)]
        cfg[loader].dataset = dict(demo[loader].dataset, data_root=str(streets), pipeline=pipeline)
    cfg.train_dataloader.update(batch_size=2, num_workers=0, persistent_workers=False)
    cfg.val_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.val_dataloader.dataset.indices = 2
    cfg.model.backbone.init_cfg = None
    cfg.default_hooks.fused_loss.enabled = fused
    cfg.train_cfg.update(max_iters=2, val_interval=2)
    cfg.dump(tmp_path / 'config.py')
    mmloss('train', tmp_path / 'config.py', '--work-dir', tmp_path)
    assert re.search(r'mIoU: \d', next(tmp_path.glob('*/*.log')).read_text())
    with pytest.raises(SystemExit, match='LabelsToChannels creates'):
        options = [f'model.decode_head.{x}' for x in ('num_classes=3', 'out_channels=3')]
        options += [
            f'model.decode_head.loss_decode.0.{x}' for x in ('pos_weight=1', 'use_sigmoid=True')
        ]
        mmloss('train', tmp_path / 'config.py', '--work-dir', tmp_path, '--cfg-options', *options)


def test_unet_example_converges():
    command = [sys.executable, ROOT / 'examples/unet.py']
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    disc, rim = map(float, re.findall(r'\d\.\d+', output))
    assert disc > 0.9 and rim > 0.7
