"""`save_best`, early stopping and plateau schedulers beside ValidationLossHook."""

from pathlib import Path

import pytest
from mmengine.evaluator import Evaluator

from mmloss_ext.monitor import ValidationLossHook
from tests.monitor.tiny_configs import build_tiny_runner, make_seg_config, read_log

pytestmark = pytest.mark.usefixtures('tiny_workspace')


@pytest.fixture
def train_with_scores(monkeypatch):
    """Validates after each step. A score of None means no detections, a loss of None a failure."""

    def train(scores, losses, overrides):
        def evaluate(*_):
            score = scores[runner.iter - 1]
            return {} if score is None else {'coco/bbox_mAP': score}

        def compute_losses(*_):
            if (loss := losses[runner.iter - 1]) is None:
                raise RuntimeError('out of memory')
            return {0: {'loss': loss, 'loss_iou': loss}}

        monkeypatch.setattr(Evaluator, 'evaluate', evaluate)
        monkeypatch.setattr(ValidationLossHook, '_compute_rank_losses', compute_losses)
        options = {'train_cfg.max_iters': len(scores), 'default_hooks.mining': None}
        runner = build_tiny_runner(make_seg_config(), options | overrides)
        runner.train()
        return runner

    return train


@pytest.mark.parametrize(
    ('checkpoint', 'expected'),
    [
        (dict(save_best='auto'), ['coco_bbox_mAP_iter_3']),
        (dict(save_best='auto', rule='greater'), ['coco_bbox_mAP_iter_3']),
        (dict(save_best='coco/bbox_mAP'), ['coco_bbox_mAP_iter_3']),
        (dict(save_best='val_loss'), ['val_loss_iter_4']),
        (dict(save_best='val_loss_iou'), ['val_loss_iou_iter_4']),
        (
            dict(save_best=['coco/bbox_mAP', 'val_loss'], rule='greater'),
            ['coco_bbox_mAP_iter_3', 'val_loss_iter_4'],
        ),
    ],
)
def test_save_best_keeps_best_model(checkpoint, expected, train_with_scores):
    options = {'default_hooks.checkpoint': checkpoint}
    runner = train_with_scores([None, 0.1, 0.5, None, 0.3], [2, 3, None, 1, 4], options)
    paths = sorted(Path(runner.work_dir).glob('best_*'))
    assert [path.stem.removeprefix('best_') for path in paths] == expected


@pytest.mark.parametrize('key', ['val_loss', 'val_loss_iou'])
def test_early_stopping_skips_failed_validation(key, train_with_scores):
    hook = dict(type='EarlyStoppingHook', monitor=key, patience=1, min_delta=0, strict=True)
    runner = train_with_scores([None] * 5, [3, None, 2, 4, 1], {'custom_hooks': [hook]})
    assert runner.iter == 4
    assert read_log(runner).count('val_loss: 3') == 1, 'a failed validation repeated the loss'


def test_plateau_scheduler_skips_failed_validation(train_with_scores):
    scheduler = dict(type='ReduceOnPlateauLR', monitor='val_loss', patience=0, factor=0.5)
    runner = train_with_scores([None] * 4, [3, None, 2, 4], {'param_scheduler': [scheduler]})
    assert runner.optim_wrapper.get_lr()['lr'] == [pytest.approx(0.005)]
