"""End-to-end runs of mmengine's Runner on the demo's synthetic data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmengine.runner import Runner
from torch.testing import assert_close

from mmloss_ext.runs.launch import load_config

pytestmark = pytest.mark.usefixtures('torch_backend')
CONFIG = Path(__file__).parents[2] / 'configs/det/demo/faster-rcnn_ohem_shapes.py'
BALANCE_KEY = 'roi_mining/stage0/mean_losses'


def load_stateful_config(shapes, work_dir):
    """A config with every stateful component, and no randomness after initialization."""
    head = 'model.roi_head.bbox_head'
    return load_config(
        str(CONFIG),
        {
            'data_root': str(shapes),
            'work_dir': str(work_dir),
            'log_level': 'WARNING',
            'model.train_cfg.rcnn.sampler.type': 'StratifiedHardRoISampler',
            'model.train_cfg.rpn.sampler.type': 'PseudoSampler',
            'model.rpn_head.loss_cls.type': 'ClsOhemLoss',
            'model.rpn_head.loss_bbox': dict(type='BoxCoordLoss', kind='ghm', momentum=0.5),
            f'{head}.loss_cls': dict(type='ClsGHMLoss', momentum=0.5),
            f'{head}.loss_bbox': dict(type='BoxIoULoss', kind='wiou', momentum=0.2),
            f'{head}.reg_decoded_bbox': True,
            'train_dataloader.batch_size': 2,
            'train_dataloader.sampler.shuffle': False,
            'train_dataloader.dataset.indices': 2,
            'train_dataloader.dataset.pipeline.2.prob': 0.0,
            'train_cfg.max_iters': 4,
            'param_scheduler': None,
            'default_hooks.checkpoint': dict(interval=2, max_keep_ckpts=-1),
            **dict.fromkeys(['val_cfg', 'val_dataloader', 'val_evaluator']),
        },
    )


def run_training(cfg):
    runner = Runner.from_cfg(cfg)
    model = runner.train()
    balance = torch.tensor(runner.message_hub.get_info(BALANCE_KEY))
    runner.message_hub.runtime_info.clear()
    return dict(getattr(model, 'module', model).state_dict(), balance=balance)


def test_resumed_run_matches_uninterrupted_run(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    uninterrupted = run_training(load_stateful_config(shapes, tmp_path / 'uninterrupted'))
    cfg = load_stateful_config(shapes, tmp_path / 'resumed')
    cfg.update(dict(resume=True, load_from=str(tmp_path / 'uninterrupted' / 'iter_2.pth')))
    cfg.experiment_name = 'resumed'
    assert uninterrupted['roi_head.bbox_head.loss_bbox.running_mean'] < 0.9
    assert_close(run_training(cfg), uninterrupted)


@pytest.mark.slow
def test_ranks_stay_in_sync_when_one_has_no_gt_boxes(shapes, tmp_path):
    launcher = ['-m', 'torch.distributed.run', '--standalone', '--nproc_per_node=2']
    command = [sys.executable, *launcher, __file__, shapes, tmp_path]
    subprocess.run(command, check=True, timeout=300, env=os.environ | dict(CUDA_VISIBLE_DEVICES=''))
    first, second = (torch.load(tmp_path / f'rank{rank}.pt') for rank in (0, 1))
    shared = [name for name in first if not name.startswith('backbone')]  # BatchNorm is per rank
    assert first['roi_head.bbox_head.loss_bbox.running_mean'] < 0.95
    assert first['rpn_head.loss_bbox.running.counts'].any()
    for name in shared:
        assert first[name].isfinite().all() and torch.equal(first[name], second[name]), name


def run_rank(shapes, output_directory):
    rank = int(os.environ['RANK'])
    cfg = load_stateful_config(shapes, output_directory)
    cfg.launcher = 'pytorch'
    torch.distributed.init_process_group('gloo')  # mmengine would require a GPU
    cfg.model_wrapper_cfg = dict(
        type='MMDistributedDataParallel', device_ids=None, broadcast_buffers=False
    )
    if rank == 1:
        drop_all = dict(type='FilterAnnotations', min_gt_bbox_wh=(999, 999), keep_empty=False)
        cfg.train_dataloader.dataset.pipeline.insert(2, drop_all)
    torch.save(run_training(cfg), output_directory / f'rank{rank}.pt')


if __name__ == '__main__':
    run_rank(*map(Path, sys.argv[1:]))
