import copy
from functools import cache

import pytest
from mmdet.models import Shared2FCBBoxHead
from mmengine import Config

from mmloss_ext import stock_config
from mmloss_ext.check import check_config
from tests.det.helpers import FASTER_RCNN, RETINANET, shrink_model_config

BOX = 'model.roi_head.bbox_head'
DENSE = 'model.bbox_head'
RCNN = 'model.train_cfg.rcnn.sampler'
RPN = 'model.train_cfg.rpn.sampler'
CASCADE = '_base_/models/cascade-rcnn_r50_fpn.py'
FCOS = 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'


@cache
def load_model_config(name):
    return shrink_model_config(Config.fromfile(stock_config(f'mmdet::{name}')).model)


def check_modified_config(name, changes):
    cfg = Config(dict(default_scope='mmdet', model=copy.deepcopy(load_model_config(name))))
    cfg.merge_from_dict(changes)
    return check_config(cfg)


def make_override(name, **options):
    return dict(_delete_=True, type=name, **options)


OHEM = {f'{RCNN}.type': 'OHEMSampler'}
ERROR_CASES = [
    (
        FASTER_RCNN,
        {f'{BOX}.loss_bbox': make_override('GIoULoss')},
        BOX,
        'GIoULoss is incompatible with',
    ),
    (FASTER_RCNN, {f'{BOX}.loss_bbox': make_override('BoxIoULoss')}, BOX, 'reg_decoded_bbox=True'),
    (RETINANET, {f'{DENSE}.loss_bbox': make_override('IoULoss')}, DENSE, 'reg_decoded_bbox=True'),
    (
        CASCADE,
        {f'{BOX}.1.loss_bbox': make_override('CIoULoss')},
        f'{BOX}.1',
        'reg_decoded_bbox=True',
    ),
    (
        FCOS,
        {f'{DENSE}.loss_bbox': make_override('SIoULoss')},
        f'{DENSE}.loss_bbox.neg_gamma',
        'neg_gamma=True',
    ),
    (
        FASTER_RCNN,
        {f'{BOX}.loss_cls': make_override('FocalLoss')},
        f'{BOX}.loss_cls',
        'ClsFocalLoss',
    ),
    (FASTER_RCNN, {f'{BOX}.loss_cls.use_sigmoid': True}, f'{BOX}.loss_cls', 'by softmax'),
    (
        FASTER_RCNN,
        {f'{BOX}.loss_cls': make_override('FocalCustomLoss', num_classes=3)},
        f'{BOX}.loss_cls',
        'last class',
    ),
    (
        RETINANET,
        {f'{DENSE}.loss_cls': make_override('FocalLoss')},
        f'{DENSE}.loss_cls',
        'use_sigmoid=True',
    ),
    (RETINANET, {f'{DENSE}.loss_cls': make_override('ClsFocalLoss')}, DENSE, 'use_sigmoid=True'),
    (
        FASTER_RCNN,
        {f'{BOX}.loss_cls.class_weight': [1, 2, 3]},
        f'{BOX}.loss_cls.class_weight',
        'background last',
    ),
    (
        RETINANET,
        {f'{DENSE}.loss_cls': make_override('ClsFocalLoss', use_sigmoid=True, alpha=[0.2] * 4)},
        f'{DENSE}.loss_cls.alpha',
        'has 3 scores',
    ),
    (CASCADE, {f'{BOX}.0.loss_bbox.type': 'L1Loss'}, f'{BOX}.0.loss_bbox', '_delete_=True'),
    (
        FASTER_RCNN,
        {f'{BOX}.loss_bbox': make_override('BoxIoULoss', kind='GIoU')},
        f'{BOX}.loss_bbox',
        "'giou'",
    ),
    (FASTER_RCNN, {f'{RPN}.type': 'OHEMSampler'}, RPN, 'ClsOhemLoss'),
    (FASTER_RCNN, {RPN: make_override('HardRoISampler')}, RPN, 'ClsOhemLoss'),
    (
        FCOS,
        {'model.train_cfg.sampler': make_override('HardRoISampler')},
        'model.train_cfg.sampler',
        'needs a RoI head',
    ),
    (RETINANET, {RCNN: dict(type='HardRoISampler')}, RCNN, 'RetinaNet never calls it'),
    (
        FASTER_RCNN,
        {'model.train_cfg.sampler': dict(type='OHEMSampler')},
        'model.train_cfg.sampler',
        RCNN,
    ),
    (FASTER_RCNN, {RCNN: make_override('HardRoISampler', num=0)}, RCNN, 'num=0'),
    (
        CASCADE,
        {'model.train_cfg.rcnn.2.sampler.type': 'HardRoiSampler'},
        'model.train_cfg.rcnn.2.sampler.type',
        'HardRoISampler',
    ),
    (
        FASTER_RCNN,
        OHEM | {f'{BOX}.loss_cls': make_override('SeesawLoss', num_classes=3)},
        RCNN,
        'SeesawLoss',
    ),
    (
        FASTER_RCNN,
        OHEM
        | {
            f'{BOX}.loss_cls': make_override(
                'CrossEntropyCustomLoss', use_sigmoid=True, num_classes=3
            )
        },
        RCNN,
        'ranks classes',
    ),
    (FASTER_RCNN, OHEM | {'model.roi_head.type': 'PISARoIHead'}, RCNN, 'PISARoIHead'),
    (
        FASTER_RCNN,
        {
            'model.roi_head.type': 'PISARoIHead',
            'model.train_cfg.rcnn.carl': dict(k=1),
            f'{BOX}.reg_decoded_bbox': True,
            f'{BOX}.loss_bbox': make_override('GIoULoss'),
        },
        f'{BOX}.loss_bbox',
        'CARL',
    ),
    (
        'scnet/scnet_r50_fpn_1x_coco.py',
        {'model.train_cfg.rcnn.0.sampler.type': 'OHEMSampler'},
        'model.train_cfg.rcnn.0.sampler',
        'last stage',
    ),
    (
        'free_anchor/freeanchor_r50_fpn_1x_coco.py',
        {f'{DENSE}.loss_cls': dict(type='ClsGHMLoss', use_sigmoid=True)},
        DENSE,
        'never called',
    ),
]


@pytest.mark.parametrize(('name', 'changes', 'key', 'message'), ERROR_CASES)
def test_reports_error_with_key_and_hint(name, changes, key, message):
    (finding,) = check_modified_config(name, changes)
    assert (finding.key, finding.is_fault) == (key, True) and message in finding.message


@pytest.mark.parametrize(
    ('name', 'changes'),
    [
        (FASTER_RCNN, OHEM),
        (
            FASTER_RCNN,
            {f'{BOX}.loss_bbox': make_override('GIoULoss'), f'{BOX}.reg_decoded_bbox': True},
        ),
        (FASTER_RCNN, {f'{BOX}.loss_cls': make_override('ClsFocalLoss', alpha=[0.25] * 4)}),
        (FASTER_RCNN, {f'{BOX}.loss_cls.class_weight': [1, 2, 3, 1]}),
        (FCOS, {f'{DENSE}.loss_bbox': make_override('SIoULoss', neg_gamma=True)}),
        (CASCADE, {'model.train_cfg.rcnn.0.sampler.type': 'OHEMSampler'}),
        ('gfl/gfl_r50_fpn_1x_coco.py', {}),  # decodes although reg_decoded_bbox is False
        ('sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py', {}),  # a RoI head with sigmoid scores
    ],
)
def test_accepts_valid_config(name, changes):
    assert check_modified_config(name, changes) == []


def test_warns_about_unused_random_sampler():
    (finding,) = check_modified_config(
        FCOS, {'model.train_cfg.sampler': make_override('RandomSampler', num=8, pos_fraction=1)}
    )
    assert not finding.is_fault and 'FCOS never calls it' in finding.message


def test_warns_about_incompatible_loss_in_third_party_head():
    class ThirdPartyHead(Shared2FCBBoxHead):
        pass

    (finding,) = check_modified_config(
        FASTER_RCNN, {f'{BOX}.type': ThirdPartyHead, f'{BOX}.loss_bbox': make_override('GIoULoss')}
    )
    assert not finding.is_fault and 'reg_decoded_bbox' in finding.message
