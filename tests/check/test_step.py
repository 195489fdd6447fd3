"""Findings that need a training step, on complete configs of the model zoos."""

import re

import pytest
import torch
from mmdet.models import FocalLoss
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.registry import DATASETS, MODELS, PARAM_SCHEDULERS, TASK_UTILS, TRANSFORMS
from mmseg.models import MaskFormerHead

from mmloss_ext import formula, stock_config
from mmloss_ext.check import check_config
from mmloss_ext.check.config_tree import resolve_class, walk_config
from mmloss_ext.check.head_builder import use_scope
from mmloss_ext.check.scale import get_default_config

PSP = 'mmseg::pspnet_r18-d8_4xb2-80k_cityscapes-512x1024'
STDC = 'mmseg::stdc1_4xb12-80k_cityscapes-512x1024'
PID = 'mmseg::pidnet-s_2xb6-120k_1024x1024-cityscapes'
MASK2FORMER = 'mmseg::mask2former_r50_8xb2-90k_cityscapes-512x1024'
DET_MASK2FORMER = 'mmdet::mask2former_r50_8xb2-lsj-50e_coco'
RETINANET, TOOD = 'mmdet::retinanet_r18_fpn_1x_coco', 'mmdet::tood_r50_fpn_1x_coco'
YOLOX, MASK_RCNN = 'mmdet::yolox_nano_8xb8-300e_coco', 'mmdet::mask-rcnn_r50_fpn_1x_coco'
HEAD, DENSE = 'model.decode_head', 'model.bbox_head'
LOSS = f'{HEAD}.loss_decode'
REGISTRIES = MODELS, TASK_UTILS, TRANSFORMS, DATASETS, PARAM_SCHEDULERS
HOOK = {'default_hooks.fused_loss': dict(type='FusedLossHook')}


def make_override(name, **options):
    return dict(_delete_=True, type=name, **options)


def check_modified_config(name, changes):
    cfg = Config.fromfile(stock_config(name))
    cfg.merge_from_dict(changes)
    return check_config(cfg)


class ShiftedLogLoss(formula.PixelLoss):
    shift: float = 0.0

    def formula(self, nll):
        return formula.log(nll - self.shift)


FINDING_CASES = [
    (
        PSP,
        {LOSS: make_override('OhemCrossEntropy')},
        LOSS,
        True,
        'Use OhemCELoss, or enable FusedLossHook',
    ),
    (
        PSP,
        {LOSS: make_override('PixelFocalLoss', reduction='none')},
        f'{LOSS}.reduction',
        True,
        'shape',
    ),
    (
        PSP,
        HOOK | {LOSS: make_override('OhemCELoss', reduction='sum')},
        LOSS,
        False,
        'times the value',
    ),
    (
        PSP,
        {LOSS: make_override(ShiftedLogLoss, shift=dict(first=0, last=99))},
        'model',
        True,
        'is nan',
    ),
    (
        PSP,
        {'model.auxiliary_head.num_classes': 2},
        'model.auxiliary_head.loss_decode',
        True,
        'crashes',
    ),
    (STDC, HOOK | {LOSS: make_override('OhemCELoss')}, f'{HEAD}.sampler', False, 'mines again'),
    (PID, HOOK | {LOSS: make_override('OhemCELoss')}, HEAD, True, 'list of 4 losses'),
    (
        PID,
        HOOK | {'train_dataloader.dataset.pipeline': [dict(type='LoadAnnotations')]},
        HEAD,
        True,
        'gt_edge_map',
    ),
    (MASK2FORMER, {LOSS: dict(type='OhemCELoss')}, LOSS, True, 'never builds it'),
    (
        TOOD,
        {f'{DENSE}.loss_cls': make_override('FocalLoss', use_sigmoid=True)},
        f'{DENSE}.loss_cls',
        True,
        'late in training',
    ),
    (YOLOX, {f'{DENSE}.loss_obj.reduction': 'mean'}, f'{DENSE}.loss_obj', False, 'times the value'),
    (
        YOLOX,
        {f'{DENSE}.loss_l1': make_override('MarginL2Loss', reduction='sum', neg_pos_ub='x')},
        f'{DENSE}.loss_l1',
        True,
        'late in training',
    ),
    (
        RETINANET,
        {f'{DENSE}.loss_cls': make_override('ClsCrossEntropyLoss', use_sigmoid=True)},
        f'{DENSE}.loss_cls',
        False,
        'value of FocalLoss',
    ),
    (
        'mmdet::ssd300_coco',
        {f'{DENSE}.loss_cls': dict(type='ClsOhemLoss')},
        f'{DENSE}.loss_cls',
        True,
        'no such option',
    ),
    (
        MASK_RCNN,
        {'train_dataloader.dataset.pipeline.1.with_mask': False},
        'model.roi_head.mask_head',
        True,
        'masks',
    ),
    (
        MASK_RCNN,
        {
            'model.train_cfg.rcnn.sampler': make_override('HardRoISampler'),
            'model.roi_head.bbox_head.loss_cls': make_override('ClsOhemLoss'),
        },
        'model.train_cfg.rcnn.sampler',
        False,
        'mines again',
    ),
]


@pytest.mark.parametrize(
    ('name', 'changes', 'key', 'is_fault', 'message'), FINDING_CASES, ids=range(len(FINDING_CASES))
)
def test_reports_finding_from_training_step(name, changes, key, is_fault, message):
    (finding,) = check_modified_config(name, changes)
    assert (finding.key, finding.is_fault) == (key, is_fault) and message in finding.message


@pytest.mark.parametrize(
    ('name', 'changes'),
    [
        (PSP, HOOK | {LOSS: make_override('OhemCrossEntropy')}),
        (PSP, HOOK | {LOSS: make_override('LovaszIoULoss', loss_weight=dict(first=0, last=1))}),
        (STDC, HOOK | {LOSS: make_override('OhemCELoss'), f'{HEAD}.sampler': None}),
        (PID, HOOK),
        (YOLOX, {f'{DENSE}.loss_obj': make_override('ClsCrossEntropyLoss')}),
        (TOOD, {f'{DENSE}.initial_loss_cls': make_override('ClsFocalLoss')}),
        (MASK_RCNN, {'model.roi_head.mask_head.loss_mask.type': 'ClsFocalLoss'}),
    ],
    ids=range(7),
)
def test_accepts_valid_config_without_side_effects(name, changes):
    hub = MessageHub.get_current_instance()
    rng_state = torch.get_rng_state()
    assert check_modified_config(name, changes) == []
    assert MessageHub.get_current_instance() is hub and hub.get_info('iter') is None
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize(
    'name',
    [
        *(STDC, MASK2FORMER, YOLOX, TOOD, MASK_RCNN),
        'mmseg::ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024',
        'mmseg::pointrend_r50_4xb2-80k_cityscapes-512x1024',
        'mmseg::knet-s3_r50-d8_fcn_8xb2-adamw-80k_ade20k-512x512',
        'mmdet::htc_r50_fpn_1x_coco',
        'mmdet::reppoints-moment_r50_fpn_1x_coco',
        'mmdet::ssd300_pisa_coco',
        'mmdet::detr_r18_8xb2-500e_coco',
        'mmdet::rtmdet-ins_tiny_8xb32-300e_coco',
        'mmdet::yolov3_mobilenetv2_8xb24-320-300e_coco',
    ],
)
def test_accepts_stock_config(name):
    assert check_modified_config(name, {}) == []


@pytest.mark.slow
def test_reports_only_ignored_runner_key_of_stock_lraspp():
    name = 'mmseg::mobilenet-v3-d8-s_lraspp_4xb4-320k_cityscapes-512x1024'
    assert [(x.key, x.is_fault) for x in check_modified_config(name, {})] == [('runner', False)]


@pytest.mark.parametrize(
    ('name', 'key', 'sampler', 'remedy'),
    [
        (MASK2FORMER, f'{HEAD}.sampler', 'HardPixelSampler', None),
        (MASK2FORMER, f'{HEAD}.train_cfg.sampler', 'HardPixelSampler', 'mmdet.MaskPseudoSampler'),
        (DET_MASK2FORMER, 'model.train_cfg.sampler', 'HardRoISampler', 'mmdet.MaskPseudoSampler'),
    ],
)
def test_advice_for_sampler_in_mask2former_works(name, key, sampler, remedy):
    (finding,) = check_modified_config(name, {key: dict(type=sampler)})
    assert (finding.key, finding.is_fault) == (key, True)
    assert (remedy or 'Remove it') in finding.message
    assert "loss_mask.type='mmdet.ClsFocalLoss'" in finding.message
    head = HEAD if name == MASK2FORMER else 'model.panoptic_head'
    changes = {
        key: remedy and dict(type=remedy),
        f'{head}.loss_mask.type': 'mmdet.ClsFocalLoss',
        f'{head}.pixel_decoder.encoder.num_layers': 1,
        f'{head}.transformer_decoder.num_layers': 1,
    }
    assert check_modified_config(name, changes) == []


@pytest.mark.parametrize('loss', ['mmdet.CrossEntropyLoss', 'mmdet.ClsCrossEntropyLoss'])
def test_reports_weight_file_in_mask2former(tmp_path, loss):
    path = tmp_path / 'weights.json'
    path.write_text(str([1.0] * 20))
    changes = {f'{HEAD}.loss_cls': dict(type=loss, class_weight=str(path))}
    (finding,) = check_modified_config(MASK2FORMER, changes)
    assert (finding.key, finding.is_fault) == (f'{HEAD}.loss_cls.class_weight', True)
    assert 'as a list' in finding.message


def test_compares_scale_with_loss_of_framework_that_defines_default():
    """mmseg's FocalLoss would broadcast the masks to gigabytes."""
    head = object.__new__(MaskFormerHead)
    with use_scope('mmseg'):
        assert type(MODELS.build(get_default_config(head, 'loss_mask'))) is FocalLoss


def replace_names_with_classes(cfg):
    """Convert `cfg` to the form of a pure-Python config, which has classes and no scope."""
    with use_scope(cfg.default_scope):
        for name in 'model', 'train_dataloader', 'param_scheduler':
            for key, node in walk_config(name, cfg[name]):
                if not key.endswith('_cfg'):
                    classes = (resolve_class(node, registry) for registry in REGISTRIES)
                    if cls := next(filter(None, classes), None):
                        node['type'] = cls
    cfg.default_scope = None


@pytest.mark.parametrize('index', [0, 4, 10, 15])
def test_pure_python_config_gets_same_finding(index, tmp_path):
    name, changes, key, is_fault, message = FINDING_CASES[index]
    cfg = Config.fromfile(stock_config(name))
    cfg.merge_from_dict(changes)
    replace_names_with_classes(cfg)
    settings = {x: cfg.to_dict()[x] for x in ('model', 'train_dataloader', 'param_scheduler')}
    settings |= {x: cfg.to_dict().get(x) for x in ('custom_hooks', 'default_hooks', 'train_cfg')}
    text = '\n'.join(f'{name} = {value!r}' for name, value in settings.items())
    class_pattern = r"<class '([\w.]+)\.(\w+)'>"
    imports = [f'from {module} import {cls}' for module, cls in re.findall(class_pattern, text)]
    path = tmp_path / 'config.py'
    path.write_text('\n'.join([*sorted(set(imports)), re.sub(class_pattern, r'\2', text)]))
    (finding,) = check_config(Config.fromfile(path))
    assert (finding.key, finding.is_fault) == (key, is_fault) and message in finding.message
