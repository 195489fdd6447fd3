"""A run of a one-weight model, which takes milliseconds."""

import copy
from pathlib import Path

import torch
from mmengine import Config
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.hooks import CheckpointHook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS

from mmloss_ext.runs import launch, run

CONFIG = """
work_dir, launcher, log_level = 'exp', 'none', 'WARNING'
env_cfg = dict(mp_cfg=dict(mp_start_method='fork'))
model = dict(type='ToyModel')
train_dataloader = dict(
    batch_size=2, dataset=dict(type='ToyDataset'), sampler=dict(type='InfiniteSampler')
)
val_dataloader = dict(
    batch_size=1, dataset=dict(type='ToyDataset', indices=1), sampler=dict(type='DefaultSampler')
)
val_cfg, val_evaluator = dict(), dict(type='ToyMetric')
train_cfg = dict(by_epoch=False, max_iters=6, val_interval=2)
optim_wrapper = dict(optimizer=dict(type='Adam', lr=0.1))
param_scheduler = [dict(type='PolyLR', by_epoch=False)]
randomness, log_processor = dict(seed=0), dict(by_epoch=False)
default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2))
"""


@MODELS.register_module(force=True)
class ToyModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.batches = []

    def forward(self, index, mode):
        if mode == 'predict':
            return index
        self.batches.append(list(index))
        return {'loss': (self.weight - index[0] - 2 * index[-1]).square()}


@DATASETS.register_module(force=True)
class ToyDataset(BaseDataset):
    load_count = 0

    def load_data_list(self):
        return [{'width': index % 3, 'height': 1} for index in range(7)]

    def __getitem__(self, index):
        self.load_count += 1
        return {'index': index}


@METRICS.register_module(force=True)
class ToyMetric(BaseMetric):
    """The score rises until step 4, and then falls to between those of steps 2 and 4."""

    default_prefix = ''

    def process(self, data_batch, data_samples):
        self.results.append(0)

    def compute_metrics(self, results):
        return {'acc': -abs(MessageHub.get_current_instance().get_info('iter') - 3.5)}


@HOOKS.register_module(force=True)
class ToyCheckpointHook(CheckpointHook):
    def _save_checkpoint(self, runner):
        super()._save_checkpoint(runner)


def build_runner(options=None):
    Path('toy.py').write_text(CONFIG)
    values = {}
    exec(CONFIG, {}, values)  # faster than Config.fromfile
    cfg = Config(values, filename='toy.py')
    cfg.merge_from_dict(copy.deepcopy(options or {}))
    return launch.build_runner(cfg)


def train(options=None, resume=None, allow_changes=False):
    runner = build_runner(options)
    run.train_runner(runner, resume, allow_changes)
    # Stops the workers now. The garbage collector would wait for a timeout of 5 seconds.
    runner.train_loop.dataloader_iterator = runner.train_dataloader._iterator = None
    return runner


def prefix_checkpoint_options(**options):
    return {f'default_hooks.checkpoint.{name}': value for name, value in options.items()}
