"""Configs under the scope of a project that is built on mmseg or mmdet, such as mmyolo."""

import numpy as np
import pytest
import torch
from mmdet.models import DetDataPreprocessor, FCOSHead, SingleStageDetector
from mmdet.structures.bbox import HorizontalBoxes, box_type
from mmengine import Config
from mmengine.registry import DATASETS, FUNCTIONS, MODELS, Registry
from mmseg.models import EncoderDecoder
from PIL import Image

from mmloss_ext.check import check_config, check_labels, require_data

SCOPE = 'example_project'
DECODE_HEAD = dict(type='FCNHead', in_channels=4, channels=4, num_classes=3)


class ProjectSegmentor(EncoderDecoder):
    pass


class ProjectDetector(SingleStageDetector):
    pass


class ProjectBoxes(HorizontalBoxes):
    pass


class ProjectHead(FCOSHead):
    """Requires the project's box type, as the heads of mmrotate do."""

    def _init_layers(self):
        super()._init_layers()
        self.loss_mask = torch.nn.Identity()

    def loss(self, features, samples):
        for sample in samples:
            assert type(sample.gt_instances.bboxes) is ProjectBoxes
            sample.gt_instances.bboxes = sample.gt_instances.bboxes.tensor
        return super().loss(features, samples)


class ProjectPreprocessor(DetDataPreprocessor):
    """Requires the project's `collate_fn` and `batch_augments`, as those of mmyolo do."""

    def forward(self, data, training=False):
        assert self.batch_augments
        return {'inputs': data['images'].float(), 'data_samples': data['samples']}


def collate_images(items, dtype):
    images = torch.stack([item['inputs'] for item in items]).to(getattr(torch, dtype))
    samples = [item['data_samples'] for item in items]
    masks = torch.cat([sample.gt_instances.masks for sample in samples])
    return {'images': images, 'samples': samples, 'masks': masks}


@pytest.fixture(autouse=True)
def _register_project(monkeypatch):
    for parent in MODELS, DATASETS:
        monkeypatch.setattr(parent, '_children', dict(parent.children))
        Registry(parent.name, parent=parent, scope=SCOPE)
    for cls in ProjectSegmentor, ProjectDetector, ProjectHead, ProjectPreprocessor:
        MODELS.children[SCOPE].register_module(module=cls)
    monkeypatch.setitem(FUNCTIONS.module_dict, 'collate_images', collate_images)
    monkeypatch.setitem(box_type.box_types, 'project_box', ProjectBoxes)
    monkeypatch.setitem(box_type.box_converters, 'hbox2project_box', torch.clone)


def make_segmentor_config(**loss):
    head = dict(DECODE_HEAD, type='mmseg.FCNHead', loss_decode=loss)
    model = dict(type='ProjectSegmentor', backbone=dict(type='Unbuilt'), decode_head=head)
    return Config(dict(default_scope=SCOPE, model=model))


def make_detector_config(**loss_bbox):
    head = dict(
        type='ProjectHead',
        num_classes=2,
        in_channels=4,
        feat_channels=4,
        stacked_convs=1,
        norm_cfg=None,
        loss_cls=dict(type='mmdet.FocalLoss', use_sigmoid=True),
        loss_bbox=loss_bbox,
        loss_centerness=dict(type='mmdet.CrossEntropyLoss', use_sigmoid=True),
        bbox_coder=dict(type='mmdet.DistancePointBBoxCoder'),
    )
    model = dict(
        type='ProjectDetector',
        data_preprocessor=dict(
            type='ProjectPreprocessor', batch_augments=[dict(type=torch.nn.Identity)]
        ),
        backbone=dict(type='Unbuilt'),
        neck=dict(type='mmdet.FPN', in_channels=[4, 4], out_channels=4, num_outs=5),
        bbox_head=head,
    )
    convert = dict(type='ConvertBoxType', box_type_mapping=dict(gt_bboxes='project_box'))
    loader = dict(
        collate_fn=dict(type='collate_images', dtype='uint8'),
        dataset=dict(pipeline=[dict(type='mmdet.LoadAnnotations', box_type='hbox'), convert]),
    )
    return Config(dict(default_scope=SCOPE, model=model, train_dataloader=loader))


class GpuOnlyLoss(torch.nn.Module):
    def forward(self, *args, **kwargs):
        raise RuntimeError('convex_iou_impl: implementation for device cpu not found.')


def list_findings(cfg):
    return [(finding.key, finding.is_fault) for finding in check_config(cfg)]


def test_checks_project_segmentor():
    key = 'model.decode_head.loss_decode'
    assert check_config(make_segmentor_config(type='mmseg.OhemCELoss')) == []
    wrong_length = make_segmentor_config(type='mmseg.OhemCELoss', class_weight=[1, 2])
    assert list_findings(wrong_length) == [(f'{key}.class_weight', True)]
    unreduced = make_segmentor_config(type='mmseg.PixelFocalLoss', reduction='none')
    assert list_findings(unreduced) == [(f'{key}.reduction', True)]


def test_steps_project_detector_with_its_collate_fn_and_box_type():
    assert check_config(make_detector_config(type='mmdet.BoxIoULoss')) == []
    unreduced = make_detector_config(type='mmdet.BoxIoULoss', reduction='none')
    assert list_findings(unreduced) == [('model.bbox_head.loss_bbox.reduction', True)]


def test_skips_loss_without_cpu_implementation():
    (finding,) = check_config(make_detector_config(type=GpuOnlyLoss))
    assert not finding.is_fault and finding.message.startswith('not checked')


def test_applies_scope_key_to_nested_heads():
    head = dict(DECODE_HEAD, loss_decode=dict(type='PixelFocalLoss', reduction='none'))
    model = dict(type='EncoderDecoder', _scope_='mmseg', backbone={}, decode_head=head)
    cfg = Config(dict(default_scope=SCOPE, model=model))
    assert list_findings(cfg) == [('model.decode_head.loss_decode.reduction', True)]


def test_warns_about_model_of_no_framework():
    cfg = Config(dict(default_scope=SCOPE, model=dict(type=torch.nn.Identity)))
    assert list_findings(cfg) == [('default_scope', False)]


def test_checks_data_of_stock_dataset(tmp_path):
    cfg = make_segmentor_config(type='mmseg.OhemCELoss')
    dataset = dict(
        type='BaseSegDataset',
        _scope_='mmseg',
        data_prefix=dict(img_path=str(tmp_path), seg_map_path=str(tmp_path)),
        pipeline=[dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')],
    )
    cfg.train_dataloader = dict(dataset=dataset)
    with pytest.raises(SystemExit, match='are missing'):
        require_data(cfg, ['train'])
    for name in '0.jpg', '0.png':
        Image.fromarray(np.full((4, 4), 7, np.uint8)).save(tmp_path / name)
    require_data(cfg, ['train'])
    (finding,) = check_labels(cfg, ['train'])
    assert 'contains label 7, expected 0 to 2' in finding.message
