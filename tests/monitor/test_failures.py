"""A failure of monitoring logs one warning, and neither ends nor changes the training."""

import errno
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from mmengine.visualization import LocalVisBackend

from mmloss_ext.monitor import MiningHook, hook, inference, recording, validation
from tests.monitor.tiny_configs import build_tiny_runner, make_seg_config, read_log

pytestmark = pytest.mark.usefixtures('tiny_workspace')
RANDOM_TRAINING = {
    'train_cfg.max_iters': 2,
    'train_dataloader.dataset.pipeline': [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='RandomCrop', crop_size=(32, 32)),
        dict(type='PackSegInputs'),
    ],
    'default_hooks.mining.draw_interval': None,
}
DRAWING = {'default_hooks.mining.draw_interval': 1}


def draw_random_numbers():
    return random.random(), np.random.rand(), torch.rand(1).item()


def raise_disk_full(*args, **kwargs):
    raise OSError(errno.ENOSPC, 'No space left on device')


def consume_randomness_and_raise(*args, **kwargs):
    draw_random_numbers()
    raise_disk_full()


def describe_training_state(runner):
    modules = list(runner.model.modules())
    return {
        'weights': {name: x.tolist() for name, x in runner.model.state_dict().items()},
        'modes': [module.training for module in modules],
        'observers': [(vars(x).get('observer'), len(x._forward_hooks)) for x in modules],
        'random numbers': draw_random_numbers(),
    }


@pytest.mark.parametrize(
    ('owner', 'name', 'failure', 'options', 'task'),
    [
        (recording, 'get_head_spec', raise_disk_full, DRAWING, 'record a step'),
        (recording.Recording, '_record_pixels', raise_disk_full, {}, 'record a step'),
        (hook, 'compute_mining_statistics', consume_randomness_and_raise, {}, 'log the mining'),
        (MiningHook, '_report_nan', raise_disk_full, {}, 'check the loss'),
        (LocalVisBackend, 'add_image', consume_randomness_and_raise, DRAWING, 'draw the mined'),
        (inference, '_compute_loss_terms', consume_randomness_and_raise, {}, 'compute the valid'),
    ],
)
def test_failure_warns_once_and_preserves_training(
    owner, name, failure, options, task, monkeypatch
):
    plain_config = make_seg_config()
    plain_config['default_hooks'] = dict(mining=None, logger=None, checkpoint=None)
    plain_options = {key: x for key, x in RANDOM_TRAINING.items() if 'hooks' not in key}
    plain_runner = build_tiny_runner(plain_config, plain_options)
    plain_runner.train()
    expected = describe_training_state(plain_runner)

    monkeypatch.setattr(owner, name, failure)
    runner = build_tiny_runner(make_seg_config(), RANDOM_TRAINING | options)
    runner.train()
    assert describe_training_state(runner) == expected
    [warning] = (line for line in read_log(runner).splitlines() if 'could not' in line)
    assert f'could not {task}' in warning and 'No space left on device' in warning


def test_error_of_training_step_propagates(monkeypatch):
    runner = build_tiny_runner(make_seg_config())
    monkeypatch.setattr(runner.model.backbone, 'forward', raise_disk_full)
    with pytest.raises(OSError, match='No space left'):
        runner.train()


def test_recording_restores_instance_attribute():
    model = build_tiny_runner(make_seg_config()).model
    model.decode_head.loss_decode.observer = print
    recording.Recording(model).close()
    assert model.decode_head.loss_decode.observer is print


def validate_on_rank(rank, runner):
    """Each loss call all-reduces, as in FCOS. Rank 1 fails in the first validation only."""
    from mmdet.utils import reduce_mean

    store = dist.FileStore('store', 2)
    dist.init_process_group('gloo', store=store, rank=rank, world_size=2)
    results = []
    for has_failure in True, False:

        def compute_losses(model, item, cfg, has_failure=has_failure):
            if has_failure and rank == 1:
                raise_disk_full()
            index = float(Path(item['data_samples'].img_path).stem)
            return {'loss': reduce_mean(torch.tensor(index**2)).item()}

        inference.compute_image_losses = compute_losses
        results.append({})
        validation.ValidationLossHook().after_val_epoch(runner, results[-1])
    assert results == [{}, {'val_loss': pytest.approx((0 + 1 + 4) / 3)}]
    dist.barrier()  # the process exits without destroy_process_group, which can block in torch 2.1


def test_failure_on_one_rank_does_not_block_the_other():
    runner = build_tiny_runner(make_seg_config())
    context = torch.multiprocessing.get_context('fork')
    processes = [context.Process(target=validate_on_rank, args=(rank, runner)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=60)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    assert 'No space left on device' in read_log(runner)
