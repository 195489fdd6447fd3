import copy
import itertools
import warnings

import pytest
import torch
from mmengine import Config, DefaultScope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmloss_ext.check import check_config

HEAD = 'model.decode_head'
LOSS = f'{HEAD}.loss_decode'
SAMPLER = f'{HEAD}.sampler'
CE = dict(type='CrossEntropyLoss')
BCE = dict(type='CrossEntropyLoss', use_sigmoid=True)
LOVASZ = dict(type='LovaszLoss', reduction='none')
OHEM = dict(type='OHEMPixelSampler', thresh=0.7, min_kept=4)
TOP_K = dict(type='OHEMPixelSampler', min_kept=4)
CROP = dict(type='RandomCrop', crop_size=(64, 32))


def make_config(pipeline=(CROP,), **head):
    head = dict(type='FCNHead', in_channels=4, channels=4, num_classes=3) | head
    return Config(
        dict(
            default_scope='mmseg',
            model=dict(type='EncoderDecoder', backbone=dict(type='Unbuilt'), decode_head=head),
            train_dataloader=dict(batch_size=2, dataset=dict(pipeline=list(pipeline))),
        )
    )


def list_severities(cfg):
    return [(f.key, 'fault' if f.is_fault else 'warning') for f in check_config(cfg)]


BINARY = dict(num_classes=2, out_channels=1)
POINT = dict(type='PointHead', in_channels=[4], in_index=[0])
ERROR_CASES = [
    (
        dict(loss_decode=[CE, dict(type='DiceLoss', loss_name='dice')]),
        f'{LOSS}.1.loss_name',
        "'loss_dice'",
    ),
    (dict(loss_decode=dict(CE, loss_name='Loss_ce')), f'{LOSS}.loss_name', "'loss_ce'"),
    (dict(loss_decode=dict(type='SoftDiceLoss', loss_name='dice')), LOSS, 'out of the total'),
    (dict(POINT, loss_decode=[CE, CE]), f'{LOSS}.1.loss_name', 'only the last'),
    (dict(loss_decode=dict(CE, class_weight=[1, 2])), f'{LOSS}.class_weight', 'expects 3'),
    (dict(loss_decode=dict(LOVASZ, class_weight=[1] * 4)), f'{LOSS}.class_weight', 'has 4 values'),
    (dict(loss_decode=dict(BCE, class_weight=[1, 2, 3])), f'{LOSS}.class_weight', 'width'),
    (dict(loss_decode=dict(type='PixelFocalLoss', alpha=[0.5])), f'{LOSS}.alpha', 'expects 3'),
    (
        dict(BINARY, loss_decode=dict(type='OhemCELoss', class_weight=[2])),
        f'{LOSS}.class_weight',
        'expects 2',
    ),
    (dict(loss_decode=dict(type='OhemCELoss', class_weight='nope.json')), LOSS, 'not a file'),
    (
        dict(sampler=dict(type='HardPixelSampler', thresh=None, class_weight=[1])),
        f'{SAMPLER}.class_weight',
        'expects 3',
    ),
    (dict(sampler=dict(type='OHEMPixelSampler')), f'{SAMPLER}.min_kept', 'has 2048 pixels'),
    (dict(sampler=dict(type='HardPixelSampler', min_kept=2048)), f'{SAMPLER}.min_kept', 'be 128'),
    (
        dict(loss_decode=dict(type='OhemCELoss', min_kept=4096, min_kept_per='batch')),
        f'{LOSS}.min_kept',
        'batch has 4096',
    ),
    (dict(sampler=OHEM, loss_decode=LOVASZ), LOSS, 'LovaszIoULoss'),
    (
        dict(
            type='DDRHead',
            sampler=OHEM,
            loss_decode=[dict(type='OhemCrossEntropy', min_kept=9)] * 2,
        ),
        SAMPLER,
        'never calls',
    ),
    (dict(POINT, sampler=OHEM), SAMPLER, 'never calls'),
    (dict(POINT, sampler=dict(type='HardPixelSampler')), SAMPLER, 'never calls'),
    (BINARY, f'{LOSS}.use_sigmoid', 'always 1'),
    (dict(BINARY, loss_decode=[BCE, dict(type='DiceLoss')]), f'{LOSS}.1', 'SoftDiceLoss'),
    (dict(loss_decode=dict(type='OhemCeLoss')), f'{LOSS}.type', 'Did you mean OhemCELoss'),
    (dict(sampler=dict(type='OhemPixelSampler')), f'{SAMPLER}.type', 'OHEMPixelSampler'),
    (dict(loss_decode=dict(LOVASZ, use_sigmoid=False)), LOSS, '_delete_=True'),
    (dict(loss_decode=[dict(CE, _delete_=True)]), f'{LOSS}.0', 'Remove _delete_'),
    (dict(loss_decode=dict(type='LovaszLoss')), LOSS, "should be 'none' when per_image"),
    (dict(loss_decode=[CE, dict(loss_weight=2)]), f'{LOSS}.1', "no 'type' key"),
    (dict(loss_decode=dict(type='mmdet.FocalLoss')), LOSS, 'loss_name'),
]


@pytest.mark.parametrize(('head', 'key', 'message'), ERROR_CASES)
def test_reports_error_with_key_and_hint(head, key, message):
    first, *others = check_config(make_config(**head))
    assert (first.key, first.is_fault) == (key, True) and message in first.message
    assert all(other.key == key for other in others)


@pytest.mark.parametrize(
    ('head', 'key'),
    [
        (dict(sampler=OHEM, loss_decode=[CE, LOVASZ]), f'{LOSS}.1'),
        (dict(loss_decode=dict(type='OhemCELoss', min_kept=1.0)), f'{LOSS}.min_kept'),
        (dict(ignore_index=0, loss_decode=dict(type='TverskyLoss')), f'{LOSS}.ignore_index'),
        (dict(ignore_index=0, loss_decode=dict(type='DiceLoss')), LOSS),
        (dict(type='NoSuchHead'), HEAD),
    ],
)
def test_reports_warning_with_key(head, key):
    assert list_severities(make_config(**head)) == [(key, 'warning')]


@pytest.mark.parametrize(
    'head',
    [
        dict(loss_decode=dict(CE, loss_name='my_loss')),
        dict(sampler=dict(type='HardPixelSampler', min_kept=2047)),
        dict(loss_decode=dict(type='OhemCELoss', min_kept=4095, min_kept_per='batch')),
        dict(loss_decode=dict(type='EdgeOhemCELoss', min_kept=1.0)),
        dict(BINARY, loss_decode=dict(BCE, class_weight=[3.0])),
        dict(BINARY, loss_decode=dict(type='SoftDiceLoss', class_weight=[1, 2])),
        dict(type='DDRHead', sampler=dict(type='HardPixelSampler'), loss_decode=[CE, CE]),
        dict(sampler=dict(OHEM, min_kept=9999), pipeline=[CROP, dict(type='RandomResize')]),
        dict(sampler=dict(OHEM, min_kept=9999), pipeline=[]),
    ],
)
def test_accepts_valid_config(head):
    assert list_severities(make_config(**head)) == []


def raises_in_loss(head_config, labels):
    sample = SegDataSample(gt_sem_seg=PixelData(data=labels))
    with DefaultScope.overwrite_default_scope('mmseg'), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        head = MODELS.build(copy.deepcopy(head_config))
        try:
            head.loss_by_feat(torch.randn(2, head.out_channels, 4, 6), [sample] * 2)
        except Exception:
            return True
    return False


def test_rules_match_installed_mmseg():
    """Every crash is reported, and every other error describes a silently wrong value."""
    losses = [CE, BCE, LOVASZ, dict(LOVASZ, loss_type='binary')]
    losses += [dict(type=name) for name in ('DiceLoss', 'TverskyLoss')]
    losses += [dict(type='OhemCrossEntropy', min_kept=4)]
    labels = torch.arange(24).view(1, 4, 6) % 2
    for loss, sampler, channels in itertools.product(losses, [None, OHEM, TOP_K], [1, 2]):
        cfg = make_config(num_classes=2, out_channels=channels, loss_decode=loss, sampler=sampler)
        errors = [finding.message for finding in check_config(cfg) if finding.is_fault]
        if raises_in_loss(cfg.model.decode_head, labels):
            assert errors, cfg.model.decode_head
        else:
            assert all('out_channels=1' in text or 'ignores' in text for text in errors), errors


def test_warns_about_class_weight_only_if_mmseg_crashes():
    cfg = make_config(loss_decode=dict(CE, class_weight=[1, 2, 3]))
    crashes_on_ignored = raises_in_loss(cfg.model.decode_head, torch.full((1, 4, 6), 255))
    assert list_severities(cfg) == ([(LOSS, 'warning')] if crashes_on_ignored else [])


def test_reports_unused_config_entries():
    cfg = make_config()
    cfg.models = dict(decode_head=dict(sampler=OHEM))
    cfg.model2 = dict(decode_head=dict(num_classes=3))  # a helper variable that the model includes
    cfg.model.train_cfg = dict(sampler=OHEM)
    assert list_severities(cfg) == [('models', 'warning'), ('model.train_cfg.sampler', 'fault')]


def test_reports_every_head_without_side_effects():
    cfg = make_config(loss_decode=dict(type='UnknownLoss'))
    cfg.model.auxiliary_head = [
        make_config().model.decode_head,
        make_config(**BINARY).model.decode_head,
    ]
    original, state = copy.deepcopy(cfg.to_dict()), torch.get_rng_state()
    scope = DefaultScope.get_current_instance()
    keys = [key for key, _ in list_severities(cfg)]
    assert keys == [f'{LOSS}.type', 'model.auxiliary_head.1.loss_decode.use_sigmoid']
    assert cfg.to_dict() == original and torch.equal(state, torch.get_rng_state())
    assert getattr(DefaultScope.get_current_instance(), 'scope_name', None) == getattr(
        scope, 'scope_name', None
    )


def test_reports_ignore_index_that_conflicts_with_head():
    cfg = make_config(loss_decode=dict(type='OhemCELoss', ignore_index=0))
    assert list_severities(cfg) == [(f'{LOSS}.ignore_index', 'fault')]
