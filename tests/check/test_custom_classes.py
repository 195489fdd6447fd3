"""A guess about a class of the user's never stops a training."""

import logging
import random
import sys

import numpy as np
import pytest
import torch
from mmcv.transforms import BaseTransform
from mmengine import Config, DefaultScope
from mmengine.hooks import Hook
from mmengine.logging import MessageHub, MMLogger
from mmseg.datasets import BaseSegDataset
from mmseg.models import CrossEntropyLoss, EncoderDecoder, FCNHead
from torch.nn.functional import cross_entropy, interpolate

from mmloss_ext import stock_config
from mmloss_ext.check import check_config, config, stop_on_faults
from mmloss_ext.commands import check
from tests.check.test_seg_config import CE, CROP, LOSS, OHEM, list_severities, make_config


class IdentityTransform(BaseTransform):
    def transform(self, results):
        return results


class CustomDataset(BaseSegDataset):
    pass


class CustomHook(Hook):
    pass


class HierarchicalHead(FCNHead):
    """As in HSSN, the channels after the 3 classes belong to their parent classes."""

    def loss_by_feat(self, logits, samples):
        labels = self._stack_batch_gt(samples)[:, 0]
        logits = interpolate(logits, labels.shape[1:])
        return {'loss_leaf': self.loss_decode(logits[:, :3], labels, ignore_index=255)}


class WeightingHead(FCNHead):
    def loss_by_feat(self, logits, samples):
        labels = self._stack_batch_gt(samples)[:, 0]
        logits = interpolate(logits, labels.shape[1:])
        return {'loss_weighted': self.loss_decode(logits, labels, ignore_index=255) * (labels > 0)}


class OccasionalHead(FCNHead):
    def loss_by_feat(self, logits, samples):
        if 'is_labelled' in samples[0]:
            return super().loss_by_feat(logits, samples)
        return {'loss_entropy': cross_entropy(logits, logits.softmax(1))}


class DistributedLoss(CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.rank = torch.distributed.get_rank()


class LogLoss(CrossEntropyLoss):
    """It is finite only if the labels exclude class 0."""

    def forward(self, logits, labels, **_):
        return logits.mean() * labels.float().log().mean()


class CompletingSegmentor(EncoderDecoder):
    def _init_decode_head(self, decode_head):
        loss = dict(decode_head.loss_decode, reduction='none')
        super()._init_decode_head(dict(decode_head, loss_decode=loss))


class NoisyHead(FCNHead):
    def __init__(self, **options):
        super().__init__(**options)
        random.random(), np.random.rand(), torch.rand(1)
        MMLogger.get_current_instance().info('during the check')
        MessageHub.get_current_instance().update_info('during_check', True)
        MMLogger.get_instance('created during the check')


def test_accepts_identity_transform_in_rtmdet():
    cfg = Config.fromfile(stock_config('mmdet::rtmdet_tiny_8xb32-300e_coco'))
    cfg.train_dataloader.dataset.pipeline.insert(2, dict(type=IdentityTransform))
    assert check_config(cfg) == []


@pytest.mark.parametrize(
    ('changes', 'severity'),
    [
        ({}, 'fault'),
        ({'train_dataloader.dataset.pipeline': [dict(type=IdentityTransform)]}, 'warning'),
        ({'train_dataloader.dataset.pipeline': [lambda results: results]}, 'warning'),
        ({'train_dataloader.dataset.type': CustomDataset}, 'warning'),
        ({'custom_hooks': [dict(type=CustomHook)]}, 'warning'),
    ],
)
def test_crash_is_error_only_with_stock_classes(changes, severity):
    cfg = make_config()
    cfg.model.auxiliary_head = make_config(num_classes=2, loss_decode=CE).model.decode_head
    cfg.merge_from_dict(changes)
    assert list_severities(cfg) == [('model.auxiliary_head.loss_decode', severity)]


@pytest.mark.parametrize('transform', [dict(type=IdentityTransform), lambda results: results])
def test_custom_transform_may_enlarge_crop(transform):
    sampler = dict(OHEM, min_kept=4000)
    assert check_config(make_config([CROP, transform], sampler=sampler)) == []
    findings = list_severities(make_config([transform, CROP], sampler=sampler))
    assert findings == [('model.decode_head.sampler.min_kept', 'fault')]


def test_accepts_head_with_more_channels_than_classes():
    assert check_config(make_config(type=HierarchicalHead, num_classes=5)) == []


@pytest.mark.parametrize(
    'head',
    [
        dict(type=WeightingHead, loss_decode=dict(type='CrossEntropyLoss', reduction='none')),
        dict(type=OccasionalHead, loss_decode=dict(type='OhemCELoss')),
        dict(loss_decode=dict(type=DistributedLoss)),
        dict(loss_decode=dict(type=LogLoss)),
    ],
)
def test_only_warns_about_custom_class(head, capsys):
    stop_on_faults(make_config(**head))
    assert capsys.readouterr().err.startswith('warning: model')


def test_accepts_head_config_that_custom_model_completes():
    cfg = make_config(loss_decode=dict(type='LovaszLoss'))
    cfg.model.type = CompletingSegmentor
    assert check_config(cfg) == []
    cfg.model.decode_head.loss_decode.type = 'LovasLoss'
    assert list_severities(cfg) == [(f'{LOSS}.type', 'fault')]


def raise_error(*args):
    raise RuntimeError('unexpected value')


def test_exception_in_rule_is_warning(monkeypatch):
    monkeypatch.setattr(config, 'check_pixel_mining', raise_error)
    (finding,) = check_config(make_config())
    assert finding == ('model.decode_head', 'not checked: RuntimeError: unexpected value.', False)


def test_exception_does_not_skip_later_configs(monkeypatch, tmp_path, capsys):
    path = tmp_path / 'config.py'
    path.write_text('model = dict()')
    monkeypatch.setattr(check, 'check_config', raise_error)
    monkeypatch.setattr(sys, 'argv', ['mmloss', str(path), str(path)])
    with pytest.raises(SystemExit, match='1'):
        check.main()
    expected = [f'{path}: the check failed: RuntimeError: unexpected value'] * 2
    assert capsys.readouterr().out.splitlines() == [*expected, '2 of 2 configs failed.']


def get_global_state():
    instances = [dict(cls._instance_dict) for cls in (DefaultScope, MessageHub, MMLogger)]
    generators = random.getstate(), str(np.random.get_state()[1:3]), torch.get_rng_state().tolist()
    runtime_info = dict(MessageHub.get_current_instance().runtime_info)
    return instances, generators, runtime_info, logging.root.manager.disable


@pytest.mark.parametrize('has_logged', [False, True])
def test_leaves_global_state_unchanged(monkeypatch, capsys, has_logged):
    for cls in DefaultScope, MessageHub, MMLogger:
        monkeypatch.setattr(cls, '_instance_dict', type(cls._instance_dict)())
    DefaultScope.get_instance('caller', scope_name='mmdet')
    MessageHub.get_instance('caller')
    logger = MMLogger.get_instance('caller')
    if has_logged:
        logger.info('before the check')
    expected = get_global_state()
    assert check_config(make_config(type=NoisyHead)) == []
    assert get_global_state() == expected
    logger.info('after the check')
    output = capsys.readouterr().out
    assert 'after the check' in output and 'during the check' not in output
