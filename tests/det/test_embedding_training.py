"""The ReID configs through the real Runner, on one, two and three gloo ranks."""

import os
import shutil
import subprocess
import sys
import weakref
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import mmcv
import numpy as np
import pytest
import torch
import torch.distributed as dist
from mmdet.registry import TRANSFORMS
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.runner import Runner
from torch.multiprocessing import start_processes
from torch.testing import assert_close

from mmloss_ext.det import ShardCentresHook
from mmloss_ext.functional import am_softmax_loss, batch_hard_triplet_loss
from mmloss_ext.runs.launch import load_config

pytestmark = pytest.mark.usefixtures('torch_backend')
ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / 'configs/det/reid'
IDENTITY_COUNT, IMAGE_COUNT = 11, 23  # neither divides by 2 or 3
CENTRES_KEY = 'head.loss_cls.centres'
assert_approx_equal = partial(assert_close, rtol=1e-3, atol=1e-5)


@pytest.fixture(scope='module')
def data_directory(tmp_path_factory):
    """A synthetic ReID dataset. Each identity is one colour plus noise."""
    root, random = tmp_path_factory.mktemp('reid'), np.random.default_rng(0)
    colours, lines = random.integers(0, 200, (IDENTITY_COUNT, 3)), []
    for index in range(IMAGE_COUNT):
        image = colours[index % IDENTITY_COUNT] + random.integers(0, 55, (32, 16, 3))
        mmcv.imwrite(image.astype(np.uint8), str(root / f'reid/imgs/{index}.png'))
        lines.append(f'{index}.png {index % IDENTITY_COUNT}')
    (root / 'reid/meta').mkdir()
    for name in 'train_80', 'val_20':
        (root / f'reid/meta/{name}.txt').write_text('\n'.join(lines))
    return root


@contextmanager
def suppress_runner_reports():
    """Formatting the config and collecting the environment info take longer than these runs."""
    with patch.object(Config, 'pretty_text', ''), patch.object(Runner, '_log_env'):
        yield


def load_small_config(path, data_directory, run):
    backbone = dict(depth=18, stem_channels=4, base_channels=4, num_stages=1, out_indices=(0,))
    head = dict(in_channels=4, fc_channels=16, out_channels=8, num_classes=IDENTITY_COUNT)
    loader = dict(num_workers=0, persistent_workers=False)
    cfg = load_config(
        str(path),
        {
            'data_root': str(data_directory),
            'model.backbone': dict(backbone, strides=(1,), dilations=(1,)),
            'model.neck.kernel_size': (8, 4),
            'model.head': head,
            'model.init_cfg': None,
            'train_dataloader': loader,
            'val_dataloader': loader,
            **dict.fromkeys(['test_cfg', 'test_dataloader', 'test_evaluator', 'param_scheduler']),
        },
    )
    cfg.train_dataloader.dataset.pipeline[0].transforms[1].scale = (16, 32)
    cfg.val_dataloader.dataset.pipeline[1].scale = (16, 32)
    cfg.update(work_dir=str(data_directory / run), experiment_name=run, log_level='WARNING')
    cfg.randomness = dict(seed=0)
    return cfg


@pytest.mark.parametrize('path', sorted(CONFIGS.glob('*.py')), ids=lambda path: path.stem)
@suppress_runner_reports()
def test_config_trains_every_parameter_and_validates(path, data_directory):
    cfg = load_small_config(path, data_directory, path.stem)
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2, val_interval=2)
    cfg.default_hooks.checkpoint, cfg.log_processor.by_epoch = None, False
    cfg.optim_wrapper.optimizer.weight_decay = 0
    runner = Runner.from_cfg(cfg)
    assert type(runner.model.head.loss_triplet).__name__ == 'BatchHardTripletLoss'
    runner.train()
    for name, parameter in runner.model.named_parameters():
        momentum = runner.optim_wrapper.optimizer.state[parameter]['momentum_buffer']
        assert momentum.isfinite().all() and (momentum.any() or name.endswith('bias')), name
    assert 0 < runner.message_hub.get_scalar('val/reid-metric/mAP').current() <= 1


def build_sharding_runner(data_directory, run, epochs, resume=None):
    """An epoch is one step on all images, for any world size."""
    cfg = load_small_config(CONFIGS / 'reid_r50_partial-fc_6e_mot17.py', data_directory, run)
    cfg.model.backbone.norm_eval, cfg.model.head.norm_cfg = True, None
    cfg.model.head.loss_cls.sample_rate = 1.0
    cfg.model.head.loss_triplet.across_ranks = True
    cfg.val_dataloader.batch_size = IMAGE_COUNT
    cfg.val_dataloader.dataset.pipeline.append(dict(type='SelectFirstFrame'))
    cfg.train_dataloader = cfg.val_dataloader.copy()
    cfg.train_dataloader.sampler = dict(type='DefaultSampler', shuffle=False, round_up=False)
    cfg.optim_wrapper.optimizer = dict(type='AdamW', lr=0.002, eps=1e-4)
    cfg.optim_wrapper.clip_grad = dict(max_norm=1)
    cfg.default_hooks.checkpoint.update(save_best='reid-metric/mAP', rule='greater')
    cfg.train_cfg.update(max_epochs=epochs, val_interval=2)
    if resume:
        cfg.update(resume=True, load_from=str(data_directory / resume))
    if dist.is_initialized():
        cfg.launcher = 'pytorch'
        cfg.model_wrapper_cfg = dict(type='MMDistributedDataParallel', device_ids=None)
    return Runner.from_cfg(cfg)


def create_batch():
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0, 10, 3, 3, -100, 0, 7, 10, 5])
    return torch.randn(9, 4, generator=generator), labels, torch.randn(11, 4, generator=generator)


def compute_functional_results(rows, classes, ranks):
    """Return each loss and its gradients, with row weights that differ between the ranks."""
    results = {}
    for name, loss in dict(
        am_softmax=partial(am_softmax_loss, sharded=True),
        sampled=partial(am_softmax_loss, sharded=True, sample_rate=0.01),
        triplet=lambda x, y, _, **options: batch_hard_triplet_loss(
            x, y, across_ranks=True, **options
        ),
    ).items():
        for reduction in 'mean', 'none':
            embeddings, labels, centres = create_batch()
            inputs = embeddings[rows].requires_grad_(), centres[classes].requires_grad_()
            value = loss(inputs[0], labels[rows], inputs[1], reduction=reduction)
            (value @ torch.arange(9.0)[rows] * ranks if value.ndim else value).backward()
            # DDP would divide the gradient of the model that made the embeddings.
            results[name, reduction] = value.detach(), inputs[0].grad / ranks, inputs[1].grad
    return results


SPLITS = {  # rows and classes; one rank has no rows
    2: [(slice(0, 2), slice(0, 8)), (slice(2, 9), slice(8, 11))],
    3: [(slice(0, 5), slice(0, 1)), (slice(5, 5), slice(1, 6)), (slice(5, 9), slice(6, 11))],
}


def run_rank(rank, ranks, data_directory):
    os.environ['LOCAL_RANK'] = str(rank)
    store = dist.FileStore(str(data_directory / f'store{ranks}'), ranks)
    dist.init_process_group('gloo', store=store, rank=rank, world_size=ranks)
    report = dict(functional=compute_functional_results(*SPLITS[ranks][rank], ranks))
    resume = 'ranks2/epoch_2.pth' if ranks == 3 else None
    runner = build_sharding_runner(data_directory, f'ranks{ranks}', ranks, resume)
    model = runner.model.module
    unsharded = weakref.ref(model.get_parameter(CENTRES_KEY))
    runner.train()
    assert unsharded() is None  # otherwise sharding saves no memory
    report['parameters'] = {name: x.detach().clone() for name, x in model.named_parameters()}
    report['loss'] = runner.message_hub.get_scalar('train/loss').current()
    with pytest.raises(RuntimeError, match='save_checkpoint on every rank'):
        model.state_dict()
    runner.load_checkpoint(str(data_directory / 'ranks2/epoch_1.pth'))
    report['reloaded'] = model.get_parameter(CENTRES_KEY).detach()
    torch.save(report, data_directory / f'rank{rank}of{ranks}.pt')
    runner.register_hook(dict(type='EMAHook'))
    with pytest.raises(ValueError, match='does not work with EMAHook'):
        ShardCentresHook().before_run(runner)
    dist.barrier()


def assert_functional_results_match(reports):
    expected = compute_functional_results(slice(None), slice(None), 1)
    for report, (rows, classes) in zip(reports, SPLITS[len(reports)], strict=True):
        for key, (value, embedding_gradient, centre_gradient) in expected.items():
            actual = report['functional'][key]
            assert_approx_equal(
                actual[:2], (value[rows] if value.ndim else value, embedding_gradient[rows])
            )
            assert_approx_equal(
                actual[2], None if centre_gradient is None else centre_gradient[classes]
            )


@pytest.mark.slow
def test_sharded_training_and_resume_match_single_process(data_directory, monkeypatch):
    """Epochs 1 and 2 run on two ranks, 3 on three, and 4 on one. The reference uses one rank."""
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    environment = os.environ | dict(CUDA_VISIBLE_DEVICES='')
    subprocess.run(
        [sys.executable, __file__, data_directory], check=True, timeout=600, env=environment
    )

    def load_output(name):
        return torch.load(data_directory / name, weights_only=False)

    for run, epoch in ('ranks2', 1), ('ranks2', 2), ('ranks3', 3), ('resumed', 4):
        actual, expected = (
            load_output(f'{name}/epoch_{epoch}.pth') for name in (run, 'uninterrupted')
        )
        assert_approx_equal(actual['state_dict'], expected['state_dict'])
        assert_approx_equal(actual['optimizer']['state'], expected['optimizer']['state'])
    first, second = (
        load_output(f'ranks2/epoch_{epoch}.pth')['state_dict'][CENTRES_KEY] for epoch in (1, 2)
    )
    assert ((first - second).norm(dim=1) > 1e-3).all()
    assert torch.equal(load_output('best.pth')['state_dict'][CENTRES_KEY], second)

    for ranks, sizes in (2, [5, 6]), (3, [3, 4, 4]):
        reports = [load_output(f'rank{rank}of{ranks}.pt') for rank in range(ranks)]
        assert_functional_results_match(reports)
        shards = [report['parameters'].pop(CENTRES_KEY) for report in reports]
        assert [len(shard) for shard in shards] == sizes
        saved = load_output(f'ranks{ranks}/epoch_{ranks}.pth')['state_dict'][CENTRES_KEY]
        assert torch.equal(torch.cat(shards), saved)
        assert torch.equal(torch.cat([report['reloaded'] for report in reports]), first)
        logged = load_output(f'uninterrupted/epoch_{ranks}.pth')['message_hub']['log_scalars']
        assert logged['train/grad_norm'].current() > 1  # so gradient clipping was active
        for report in reports:
            assert_close(report['parameters'], reports[0]['parameters'], rtol=0, atol=0)
            assert report['loss'] == pytest.approx(logged['train/loss'].current(), rel=1e-4)


def test_hook_requires_am_softmax_loss():
    with pytest.raises(ValueError, match='found no AMSoftmaxLoss'):
        ShardCentresHook().before_run(SimpleNamespace(model=torch.nn.Linear(1, 1)))


class SelectFirstFrame:
    """Lets the data loader collate the batches. In mmdet's ReID, the dataset does that."""

    def __call__(self, packed):
        return dict(packed, inputs=packed['inputs'][0])


def run_all_trainings(data_directory):
    TRANSFORMS.register_module(module=SelectFirstFrame)
    register_all_modules()  # before forking, so that the imports run only once
    start_processes(run_rank, (2, data_directory), 2, start_method='fork')
    # A better epoch would delete this checkpoint.
    shutil.copy(*data_directory.glob('ranks2/best*'), data_directory / 'best.pth')
    start_processes(run_rank, (3, data_directory), 3, start_method='fork')
    build_sharding_runner(data_directory, 'resumed', 4, 'ranks3/epoch_3.pth').train()
    build_sharding_runner(data_directory, 'uninterrupted', 4).train()


if __name__ == '__main__':
    with suppress_runner_reports():
        run_all_trainings(Path(sys.argv[1]))
