"""The labels, predictions and images of models whose formats differ from the usual ones."""

from pathlib import Path

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.model import BaseDataPreprocessor
from mmengine.structures import InstanceData
from torch import nn

from mmloss_ext.monitor import hook, inference, pipelines
from mmloss_ext.monitor.class_names import merge_class_names
from mmloss_ext.monitor.recording import Recording
from mmloss_ext.monitor.renderer import PANEL_WIDTH
from mmloss_ext.monitor.visualization import draw_step
from mmloss_ext.seg import OhemCELoss
from tests.monitor import tiny_configs as tiny
from tests.monitor.sweep_cases import SINGLE_IMAGE_CASES, concatenate
from tests.monitor.test_sweep import write_config

pytestmark = pytest.mark.usefixtures('tiny_workspace')


def test_merges_class_names_of_parts():
    parts = [{'classes': ('nut', 'bolt')}, {}, {'classes': ['nut', 'screw', 'washer']}]
    assert merge_class_names(parts) == ['nut', 'bolt | screw', 'washer']


def test_each_part_keeps_its_label_loader_and_duplicates_count_once():
    loader = tiny.LOAD_LABELS | dict(reduce_zero_label=True)
    shifted = tiny.SEG_DATASET | dict(pipeline=[tiny.LOAD_IMAGE, loader, tiny.PACK_MAPS])
    cfg = Config(tiny.make_seg_config(concatenate(tiny.SEG_DATASET, shifted, shifted)))
    configs = pipelines.list_dataset_configs(cfg, 'train', as_evaluated=True)
    assert [config['pipeline'][1] for config in configs] == [tiny.LOAD_LABELS, loader]


def test_lists_image_paths_of_each_branch():
    runner = tiny.build_tiny_runner(SINGLE_IMAGE_CASES['det-soft-teacher'])
    paths = hook._list_image_paths(next(iter(runner.train_dataloader)))
    assert len(paths) == 3 and all(Path(path).is_file() for path in paths)


def test_boxes_follow_centered_padding():
    padding = dict(type='RandomCenterCropPad', ratios=None, border=None, test_mode=True)
    padding |= dict(mean=[0] * 3, std=[1] * 3, to_rgb=True, test_pad_mode=['size_divisor', 96])
    load_image = tiny.LOAD_IMAGE | dict(to_float32=True)
    pipeline = [load_image, padding, tiny.PACK_BOXES | dict(meta_keys=['border'])]
    config = tiny.make_det_config(val_dataset=tiny.DET_DATASET | dict(pipeline=pipeline))
    runner = tiny.build_tiny_runner(config)
    item = inference.build_dataset(runner.cfg, 'val')[0]
    batch = inference.record_image(runner.model, item, runner.cfg).batch
    rows, columns = (batch['inputs'][0, 1] > 0).nonzero().T  # of the green square
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert batch['data_samples'][0].gt_instances.bboxes.tolist() == [expected] != [list(tiny.BOX)]


def test_derives_boxes_from_masks_if_model_predicts_none(monkeypatch):
    model = tiny.build_tiny_runner(tiny.make_det_config()).model
    masks = torch.zeros(1, 8, 8, dtype=torch.bool)
    masks[:, 2:5, 1:7] = True
    sample = DetDataSample(pred_instances=InstanceData(masks=masks, bboxes=torch.zeros(1, 4)))
    monkeypatch.setattr(model, 'test_step', lambda _: [sample])
    assert inference.predict_item(model, {}).pred_instances.bboxes.tolist() == [[1, 2, 7, 5]]


def test_audit_rejects_class_agnostic_proposals(mmloss):
    model = {key: value for key, value in tiny.DETECTOR.items() if key != 'roi_head'}
    config = tiny.make_det_config(model=model | dict(type='RPN', neck=None))
    write_config(config)
    torch.save(tiny.build_tiny_runner(config).model.state_dict(), 'rpn.pth')
    with pytest.raises(SystemExit, match=r'^The audit requires .* got a RPN that predicts neither'):
        mmloss('audit', 'config.py', 'rpn.pth')


def test_draws_central_slice_of_volume():
    head = nn.ModuleDict({'loss_decode': OhemCELoss()})
    model = nn.ModuleDict({'data_preprocessor': BaseDataPreprocessor(), 'decode_head': head})
    volumes = torch.zeros(1, 1, 5, 8, 8)
    volumes[:, :, 2, :, 4:] = 1
    recording = Recording(model, for_drawing=True)
    model.data_preprocessor({'inputs': volumes, 'data_samples': [DetDataSample()]})
    head.loss_decode(torch.randn(1, 2, 5, 8, 8), volumes[:, 0].long())
    recording.close()
    recording.raise_observer_error()
    grid = draw_step(recording, 0)
    assert grid.shape[1] // PANEL_WIDTH == 3 and grid[-1, [0, 400], 0].tolist() == [0, 255]
