"""Findings outside the model: schedulers, and keys that mmengine never reads."""

import pytest
from mmengine import Config
from mmengine.optim import LinearLR

from mmloss_ext.check import check_config

ITERATIONS = dict(type='IterBasedTrainLoop', max_iters=60)
EPOCHS = dict(by_epoch=True, max_epochs=6)
POLY = dict(type='PolyLR', by_epoch=False)
COSINE = dict(type='CosineAnnealingLR', by_epoch=False)


class CustomLR(LinearLR):
    def __init__(self, optimizer, **options):
        super().__init__(optimizer, **options)
        self.backbone_group = optimizer.param_groups[1]


def check_settings(**settings):
    return check_config(Config(dict(default_scope='mmseg', model={}, **settings)))


@pytest.mark.parametrize(
    ('loop', 'scheduler', 'is_fault', 'message'),
    [
        (ITERATIONS, dict(COSINE, begin=75), True, 'defaults to train_cfg.max_iters=60'),
        (ITERATIONS, dict(POLY, begin=50, end=50), True, 'end should be larger than begin'),
        (ITERATIONS, dict(POLY, powr=1), True, 'powr'),
        (ITERATIONS, dict(type='PloyLR'), True, "'PloyLR' is unregistered"),
        (ITERATIONS, dict(POLY, convert_to_iter_based=True), True, 'Only epoch-based'),
        (EPOCHS, dict(type='PolyLR', begin=6, convert_to_iter_based=True), True, 'max_epochs=6'),
        (ITERATIONS, dict(POLY, begin=75, end=100), False, 'never starts'),
        (ITERATIONS, dict(POLY, end=80000), False, 'stops before it completes'),
        (ITERATIONS, dict(COSINE, T_max=200), False, 'stops before it completes'),
        (ITERATIONS, dict(POLY, end=30), False, 'uses its final value'),
        (ITERATIONS, dict(type='PolyLR'), False, 'Set by_epoch=False'),
        (EPOCHS, dict(type='MultiStepLR', end=12, milestones=[8, 11]), False, 'reaches none'),
    ],
)
def test_reports_scheduler(loop, scheduler, is_fault, message):
    (finding,) = check_settings(train_cfg=loop, param_scheduler=[scheduler])
    assert (finding.key, finding.is_fault) == ('param_scheduler.0', is_fault)
    assert message in finding.message


@pytest.mark.parametrize(
    ('loop', 'schedulers'),
    [
        (ITERATIONS, None),
        (ITERATIONS, [dict(POLY, end=30), dict(type='ConstantLR', by_epoch=False, begin=30)]),
        (ITERATIONS, dict(generator=POLY, discriminator=[dict(COSINE, begin=10)])),
        (ITERATIONS, dict(type=CustomLR, by_epoch=False)),
        (ITERATIONS, dict(type='OneCycleLR', by_epoch=False, eta_max=[0.1, 0.01])),
        (ITERATIONS, dict(POLY, type='PolyParamScheduler', param_name='weight_decay')),
        (EPOCHS, dict(COSINE, begin=1000)),
        (EPOCHS, dict(type='LinearLR', end=0.5, convert_to_iter_based=True)),
        (EPOCHS, dict(type='ReduceOnPlateauLR')),
        (dict(type='CustomLoop', max_iters=60), dict(COSINE, begin=75)),
    ],
)
def test_accepts_scheduler(loop, schedulers):
    assert check_settings(train_cfg=loop, param_scheduler=schedulers) == []


@pytest.mark.parametrize(
    ('name', 'value', 'successor'),
    [
        ('optimizer_config', dict(cumulative_iters=4), 'optim_wrapper.accumulative_counts'),
        ('fp16', dict(loss_scale=512.0), 'AmpOptimWrapper'),
        ('fp16', {}, 'AmpOptimWrapper'),
        ('lr_config', dict(policy='step', step=[8]), 'param_scheduler'),
        ('runner', dict(type='IterBasedRunner', max_iters=60), 'train_cfg'),
        ('evaluation', dict(interval=60), 'train_cfg.val_interval'),
        ('data', dict(samples_per_gpu=4), 'train_dataloader'),
        ('total_iters', 80, 'train_cfg.max_iters'),
    ],
)
def test_warns_about_key_of_old_format(name, value, successor):
    (finding,) = check_settings(train_cfg=ITERATIONS, **{name: value})
    assert (finding.key, finding.is_fault) == (name, False) and successor in finding.message


def test_accepts_variable_with_name_of_old_key():
    dataset = dict(type='BaseSegDataset')
    assert check_settings(data=dataset, resume_from=None) == []
    assert check_settings(data=dict(train=dataset), train_dataloader=dict(dataset=dataset)) == []
    assert check_settings(total_iters=60, train_cfg=ITERATIONS) == []
    assert check_settings(seed=3, randomness=dict(seed=3)) == []
