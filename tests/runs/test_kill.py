"""A run that is killed at any file operation of a save resumes, and ends as if uninterrupted."""

import os
import re
import shutil
import signal
import socket
import sys
import traceback
from datetime import timedelta
from itertools import count
from pathlib import Path

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.runner import CheckpointLoader, IterBasedTrainLoop

from mmloss_ext.runs.work_directory import find_latest_checkpoint, is_truncated
from tests.runs.toy import prefix_checkpoint_options, train

pytestmark = [
    pytest.mark.usefixtures('fast_runner'),
    pytest.mark.skipif(sys.platform != 'linux', reason='needs fork'),
]
FILE_EVENTS = {'open', 'os.rename', 'os.remove', 'os.mkdir', 'os.rmdir'}
ONE_CHECKPOINT = prefix_checkpoint_options(max_keep_ckpts=1, save_best='acc')


def install_kill(point_index, steps):
    """Send SIGKILL at the given kill point of `steps`: before a file operation, or in a write."""
    points, loops = count(), []

    def reach_point():
        if loops and loops[0].iter in steps and next(points) == point_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if event not in FILE_EVENTS or not re.search('exp|saved', str(arguments[0])):
            return
        if event == 'open' and not arguments[2] & os.O_TRUNC:
            return
        if event == 'os.mkdir' and os.path.isdir(arguments[0]):
            return
        reach_point()
        if event == 'open':  # the state after the truncation and before the write
            os.close(os.open(arguments[0], os.O_CREAT | os.O_WRONLY, 0o644))
            os.truncate(arguments[0], 0)
            reach_point()

    def put_in_halves(self, content, path):
        with open(path, 'wb', buffering=0) as file:
            file.write(content[: len(content) // 2])
            reach_point()
            file.write(content[len(content) // 2 :])

    def run_loop(self):
        loops.append(self)
        return original_run(self)

    original_run, IterBasedTrainLoop.run = IterBasedTrainLoop.run, run_loop
    LocalBackend.put = put_in_halves
    sys.addaudithook(audit)


def start_process(function, *arguments):
    if not (pid := os.fork()):
        try:
            function(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return pid


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def is_training_killed(options, point_index, steps):
    def train_until_killed():
        install_kill(point_index, steps)
        train(options)

    status = wait_for_exit_code(start_process(train_until_killed))
    assert status in (0, -signal.SIGKILL)
    return status != 0


def list_files():
    """All but the logs. A published name has no hash, which differs between equal checkpoints."""
    paths = (str(path) for root in ('exp', 'saved') for path in Path(root).rglob('*'))
    names = {re.sub(r'-\w{8}\.pth', '-published.pth', path) for path in paths}
    return {name for name in names if not re.search(r'\d{8}_\d{6}|run\.lock', name)}


def remove_outputs():
    for directory in 'exp', 'saved':
        shutil.rmtree(directory, ignore_errors=True)


@pytest.mark.parametrize(
    ('options', 'steps'),
    [
        ({}, (3, 4)),
        (
            prefix_checkpoint_options(
                type='ToyCheckpointHook',
                out_dir='saved',
                filename_tmpl='model-{:02}.pth',
                published_keys=['meta', 'state_dict'],
            ),
            (5, 6),
        ),
    ],
    ids=['best', 'subclass_out_dir_published'],
)
def test_kill_during_save_loses_nothing(options, steps):
    options = ONE_CHECKPOINT | options
    expected_weight = train(options).model.weight.item()
    expected_files = list_files()
    for point_index in count():
        remove_outputs()
        if not is_training_killed(options, point_index, steps):
            break
        paths = [path for path in Path().rglob('*.pth') if 'staging' not in str(path)]
        assert not any(map(is_truncated, paths))
        assert any(path.name.startswith('best') for path in paths)
        periodic = filter(None, (re.fullmatch(r'(iter_|model-)(\d+)', x.stem) for x in paths))
        last_step = max(int(match[2]) for match in periodic)
        assert last_step >= steps[0] - 1

        model = train(options, 'auto').model
        assert len(model.batches) == 6 - last_step, point_index
        assert model.weight.item() == expected_weight
        assert list_files() == expected_files, point_index
    assert point_index > 15


def test_kill_during_archiving_keeps_each_run_whole():
    first = ONE_CHECKPOINT | {'optim_wrapper.optimizer.lr': 0.5, 'train_cfg.max_iters': 2}
    train(first)
    shutil.copytree('exp', 'first')
    expected = {path.name: path.read_bytes() for path in Path('first').glob('*.p*')}
    archived_count = 0
    for point_index in count():
        remove_outputs()
        shutil.copytree('first', 'exp')
        if not is_training_killed(ONE_CHECKPOINT, point_index, (1,)):
            break
        try:
            assert len(train(ONE_CHECKPOINT, 'auto').model.batches) == 4
            directory = Path('exp/earlier/1')
            archived_count += 1
        except SystemExit as error:  # killed before the second run had a complete checkpoint
            assert 'lr: 0.5 -> 0.1' in str(error)
            directory = Path('exp')
        assert {path.name: path.read_bytes() for path in directory.glob('*.p*')} == expected
        assert os.path.samefile(find_latest_checkpoint(directory), directory / 'iter_2.pth')
        assert not list(Path('exp').rglob('.*'))
    assert 5 < archived_count < point_index


def test_failed_write_keeps_previous_checkpoint(monkeypatch):
    train(ONE_CHECKPOINT | {'train_cfg.max_iters': 2})

    def raise_disk_full(*_):
        raise OSError('No space left on device')

    monkeypatch.setattr(LocalBackend, 'put', raise_disk_full)
    with pytest.raises(OSError, match='No space'):
        train(ONE_CHECKPOINT, 'auto')
    assert CheckpointLoader.load_checkpoint('exp/iter_2.pth', 'cpu')['meta']['iter'] == 2


def test_constant_filename_is_not_deleted_after_its_replacement():
    options = ONE_CHECKPOINT | prefix_checkpoint_options(filename_tmpl='latest.pth')
    train(options)
    assert {path.name for path in Path('exp').glob('*.pth')} == {
        'latest.pth',
        'best_acc_latest.pth',
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason='the ranks run on the CPU')
def test_two_ranks_save_and_resume():
    def train_rank(rank, port):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE='2')
        os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port))
        torch.distributed.init_process_group('gloo', timeout=timedelta(seconds=60))
        options = prefix_checkpoint_options(save_best='acc', max_keep_ckpts=3)
        options |= {'launcher': 'slurm', 'randomness.seed': None}  # a group exists already
        options['model_wrapper_cfg'] = dict(type='MMDistributedDataParallel', device_ids=None)
        expected = train(options).model.module
        resumed = train(options, 'exp/iter_2.pth').model.module
        assert resumed.batches == expected.batches[2:]
        assert torch.equal(resumed.weight, expected.weight)

    with socket.create_server(('127.0.0.1', 0)) as server:
        port = server.getsockname()[1]
    pids = [start_process(train_rank, rank, port) for rank in range(2)]
    assert list(map(wait_for_exit_code, pids)) == [0, 0]
    assert {path.name for path in Path('exp/earlier/1').glob('iter*')} == {
        'iter_4.pth',
        'iter_6.pth',
    }
