"""End-to-end runs, through the Runner, the scripts, a resume and two ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import mmseg
import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmloss_ext import set_step
from mmloss_ext.commands import class_weights, evaluate
from mmloss_ext.commands import train as train_command
from mmloss_ext.runs import launch
from mmloss_ext.seg import HardPixelSampler
from tests.seg.helpers import ROOT

CONFIG = ROOT / 'configs/seg/demo/fpn_ohem_streets.py'
STATEFUL_LOSSES = [
    dict(type='OhemCELoss', thresh=None, min_kept=0.1, anneal_iters=6),
    dict(type='PixelGHMLoss', momentum=0.75, loss_weight=dict(first=1, last=0, shape='cosine')),
]
SHORT_RUN = {
    'train_cfg.max_iters': 2,
    'train_cfg.val_interval': 2,
    'val_dataloader.dataset.indices': 4,
}
SHORT_RUN_OPTIONS = [f'{key}={value}' for key, value in SHORT_RUN.items()]


class LossRecorder(Hook):
    def __init__(self):
        self.steps = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.steps.append({name: value.item() for name, value in outputs.items()})


def run_training(streets, work_dir, overrides):
    """Six steps on one fixed image, so that a resumed run sees the same batches."""
    fixed = {
        'data_root': str(streets),
        'work_dir': str(work_dir),
        'experiment_name': uuid4().hex,  # runs started in one second would share a MessageHub
        'train_cfg.max_iters': 6,
        'default_hooks.checkpoint.interval': 3,
        'train_dataloader.dataset.indices': 1,
        'optim_wrapper.optimizer': dict(_delete_=True, type='SGD', lr=0.01, momentum=0.9),
        'val_cfg': None,
        'val_dataloader': None,
        'val_evaluator': None,
    }
    cfg = launch.load_config(str(CONFIG), fixed | overrides)
    del cfg.train_dataloader.dataset.pipeline[2]  # the random flip
    runner, recorder = Runner.from_cfg(cfg), LossRecorder()
    runner.register_hook(recorder)
    return runner.train(), recorder.steps


def test_fused_and_unfused_runs_agree_step_by_step(streets, tmp_path):
    losses = {'model.decode_head.loss_decode': [dict(type='OhemCELoss'), dict(type='SoftDiceLoss')]}
    fused, fused_steps = run_training(streets, tmp_path, losses)
    unfused, steps = run_training(
        streets, tmp_path, losses | {'default_hooks.fused_loss.enabled': False}
    )
    assert fused.decode_head.is_fused and not hasattr(unfused.decode_head, 'is_fused')
    assert len(steps) == 6 and steps[-1]['loss'] < steps[0]['loss']
    torch.testing.assert_close(fused_steps, steps, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict(), rtol=1e-3, atol=1e-4)


def test_stock_config_matches_unfused_run_and_logs_mining(streets, tmp_path, monkeypatch):
    stock = {
        'model.decode_head.loss_decode': [dict(type='CrossEntropyLoss'), dict(type='TverskyLoss')],
        'model.decode_head.sampler': dict(type='OHEMPixelSampler', thresh=0.05, min_kept=2000),
        'default_hooks.mining': dict(type='MiningHook'),
        'default_hooks.logger.interval': 2,
    }
    unfused, steps = run_training(
        streets, tmp_path / 'a', stock | {'default_hooks.fused_loss.enabled': False}
    )
    monkeypatch.setattr('mmloss_ext.seg.shared_pass.SharedPass.upsampled_logits', None)
    fused, fused_steps = run_training(streets, tmp_path / 'b', stock)
    torch.testing.assert_close(fused_steps, steps, rtol=2e-3, atol=1e-4)
    assert fused.state_dict().keys() == unfused.state_dict().keys()
    log = next(tmp_path.glob('b/*/*.log')).read_text()
    assert (
        'replaces CrossEntropyLoss, TverskyLoss, OHEMPixelSampler' in log and 'decode.kept' in log
    )


def test_resume_restores_annealing_and_bin_counts(streets, tmp_path):
    losses = {'model.decode_head.loss_decode': STATEFUL_LOSSES}
    _, full_run = run_training(streets, tmp_path, losses)
    resume = {'resume': True, 'load_from': str(tmp_path / 'iter_3.pth')}
    _, resumed_run = run_training(streets, tmp_path / 'again', losses | resume)
    torch.testing.assert_close(resumed_run, full_run[3:])
    _, unmined = run_training(streets, tmp_path, {'model.decode_head.loss_decode.thresh': 1.0})
    assert full_run[0]['decode.loss_ohem'] == pytest.approx(unmined[0]['loss'])


@pytest.mark.parametrize(('step', 'kept'), [(0, 100), (5, 60), (10, 20), (99, 20)])
def test_annealing_follows_set_step(step, kept):
    sampler = HardPixelSampler(thresh=None, min_kept=0.2, anneal_iters=10)
    batch = torch.randn(1, 2, 10, 10), torch.ones(1, 1, 10, 10).long()
    with pytest.raises(ValueError, match=r'anneal_iters=10 needs.*set_step'):
        sampler.sample(*batch)
    with torch.no_grad():
        assert sampler.sample(*batch).sum() == 20
    set_step(step)
    assert sampler.sample(*batch).sum() == kept


def test_scripts_train_resume_and_test(streets, tmp_path, tmp_path_factory, monkeypatch):
    stock_cfg = launch.load_config(str(CONFIG), {})
    stock_cfg.default_hooks.pop('fused_loss')
    stock_cfg.pop('custom_imports')
    config = tmp_path_factory.mktemp('configs') / 'config.py'
    stock_cfg.dump(config)
    common_arguments = [
        '--work-dir',
        str(tmp_path),
        '--cfg-options',
        f'data_root={streets}',
        *SHORT_RUN_OPTIONS,
    ]

    def run_script(script, *arguments):
        monkeypatch.setattr(sys, 'argv', ['script', str(config), *arguments])
        monkeypatch.setenv('LOCAL_RANK', '0')
        script()
        return ''.join(log.read_text() for log in tmp_path.glob('*/*.log'))

    log = run_script(train_command.run_training, '--auto-scale-lr', *common_arguments)
    assert 'decode_head (FPNHead) is fused' in log and 'Scaling the original LR by 2.0' in log
    assert 'resumed epoch: 0, iter: 2' in run_script(
        train_command.run_training, '--resume', *common_arguments, 'train_cfg.max_iters=3'
    )
    assert 'Iter(test) [8/8]' in run_script(
        evaluate.main, str(tmp_path / 'iter_3.pth'), *common_arguments
    )


@pytest.mark.slow
def test_stock_script_trains_plugin_config(streets, tmp_path):
    script = Path(mmseg.__file__).parent / '.mim/tools/train.py'
    command = [
        sys.executable,
        script,
        CONFIG,
        '--work-dir',
        tmp_path,
        '--cfg-options',
        *SHORT_RUN_OPTIONS,
    ]
    process = subprocess.run(command, cwd=streets.parents[1], capture_output=True, text=True)
    assert 'is fused' in process.stdout and 'mIoU' in process.stdout, process.stderr[-3000:]


def test_two_ranks_agree_when_one_has_only_ignored_pixels(streets, tmp_path, tmp_path_factory):
    cfg = launch.load_config(str(CONFIG), SHORT_RUN | {'data_root': str(streets)})
    cfg.model.decode_head.loss_decode = [*STATEFUL_LOSSES, dict(type='LovaszIoULoss')]
    cfg.model.decode_head.sampler = dict(type='HardPixelSampler')
    cfg.custom_hooks = [dict(type='tests.seg.rank_probe.RankProbe')]
    config = tmp_path_factory.mktemp('configs') / 'config.py'
    cfg.dump(config)
    with socket.socket() as listener:
        listener.bind(('127.0.0.1', 0))
        port = listener.getsockname()[1]
    environment = os.environ | {
        'PYTHON': sys.executable,
        'PORT': str(port),
        'PYTHONPATH': str(ROOT),
    }
    command = [ROOT / 'tools/dist_train.sh', config, '2', '--work-dir', tmp_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert process.returncode == 0, process.stderr[-3000:]
    first, second = (torch.load(tmp_path / f'rank{rank}.pth') for rank in range(2))
    assert first.pop('loss') > 0 and second.pop('loss') == 0
    assert first['counts'].any() and first['weight'].isfinite().all()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize('scheme', class_weights.SCHEMES)
def test_class_weight_schemes_match_formulas(scheme):
    counts = np.array([[90, 10, 0], [100, 0, 0]])
    raw = {
        'enet': 1 / np.log([1.97, 1.07]),
        'median': 1 / np.array([0.95, 0.1]),
        'inverse': 1 / np.array([0.95, 0.05]),
    }[scheme]
    assert class_weights.compute_class_weights(counts, scheme) == pytest.approx(
        [*raw / raw.mean(), 1]
    )


def test_class_weights_command_writes_weights(streets, tmp_path, monkeypatch):
    arguments = ['tool', str(CONFIG), '--out', str(tmp_path / 'w.json'), '--cfg-options']
    monkeypatch.setattr(sys, 'argv', [*arguments, f'data_root={streets}'])
    class_weights.main()
    weights = json.loads((tmp_path / 'w.json').read_text())
    road, sidewalk, person = 0, 1, 11
    assert len(weights) == 19 and weights[road] < weights[sidewalk] == 1 < weights[person]
    monkeypatch.setattr(sys, 'argv', [*arguments, f'data_root={tmp_path}'])
    with pytest.raises(SystemExit, match='are missing'):
        class_weights.main()
