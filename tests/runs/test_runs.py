"""What `mmloss train` and `mmloss test` do to the files of a work directory."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from mmengine import Config, Registry
from mmengine.registry import HOOKS
from mmengine.runner import CheckpointLoader, IterBasedTrainLoop, Runner
from mmseg.visualization import SegLocalVisualizer

from mmloss_ext.monitor import MiningHook
from mmloss_ext.runs import launch, work_directory
from mmloss_ext.runs.launch import load_config
from tests.seg.helpers import ROOT

pytestmark = pytest.mark.usefixtures('torch_backend')
CONFIG = f"""
_base_ = {str(ROOT / 'configs/seg/demo/fpn_ohem_streets.py')!r}
work_dir = 'exp'
log_level = 'WARNING'
train_cfg = dict(max_iters=2, val_interval=1)
train_dataloader = dict(batch_size=1, dataset=dict(indices=2))
val_dataloader = test_dataloader = dict(dataset=dict(indices=1))
default_hooks = dict(checkpoint=dict(interval=1))
"""
OTHER_LR = 'optim_wrapper.optimizer.lr=0.5'


@pytest.fixture(autouse=True)
def _create_project(streets, fast_runner):
    Path('data').symlink_to(streets.parent)
    Path('my.py').write_text(CONFIG)


@pytest.fixture
def train(mmloss):
    def run_training(*options, config='my.py', flags=()):
        SegLocalVisualizer._instance_dict.clear()  # it refers to the previous log directory
        overrides = ['--cfg-options', *options] if options else []
        mmloss('train', config, '--no-check', *flags, *overrides)

    return run_training


def read_run_files(directory):
    """The bytes of the checkpoints and configs in `directory`, by file name."""
    files = (file for file in Path(directory).iterdir() if file.suffix in ('.pth', '.py'))
    return {file.name: file.read_bytes() for file in files}


def load_checkpoint(path):
    return CheckpointLoader.load_checkpoint(str(path), 'cpu')


def interrupt_before_checkpoint(train, monkeypatch, *options):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(IterBasedTrainLoop, 'run_iter', raise_interrupt)
        train(*options)


@pytest.mark.parametrize('config_path', ['exp/my.py', 'my.py'])
def test_preserves_user_files_in_work_directory(config_path, train):
    Path('exp').mkdir()
    for name in 'my.py', 'pretrained.pth':
        Path('exp', name).write_text(CONFIG)
    train('train_cfg.max_iters=1', config=config_path)
    train('train_cfg.max_iters=1', config=config_path)
    assert Path('exp/my.py').read_text() == Path('exp/pretrained.pth').read_text() == CONFIG


def test_second_run_archives_first_and_rejects_changed_resume(train, mmloss, monkeypatch):
    train('default_hooks.checkpoint.save_best=mIoU')
    first = read_run_files('exp')
    assert len(first) == 4
    mmloss('test', 'my.py', 'exp/iter_2.pth')
    other = OTHER_LR, 'model.decode_head.loss_decode.thresh=0.9'
    interrupt_before_checkpoint(train, monkeypatch, *other)
    with pytest.raises(SystemExit, match=r'thresh: unset -> 0.9\n.*lr: 0.01 -> 0.5\n.*load_from'):
        train(*other, flags=['--resume'])
    with pytest.raises(SystemExit, match=r'settings:\n.*lr: 0.01 -> 0.5\nRevert'):
        train(*other, flags=['--resume', '--allow-changes'])
    with pytest.raises(SystemExit, match=r'randomness\.seed: 0 -> 1'):
        train('randomness.seed=1', flags=['--resume', 'exp/iter_1.pth'])
    assert read_run_files('exp') == first

    train(*other, 'load_from=exp/iter_2.pth', 'train_cfg.max_iters=1')
    assert read_run_files('exp/earlier/1') == first and read_run_files('exp').keys() == {
        'iter_1.pth',
        'my.py',
    }
    assert load_config('exp/my.py', {}).optim_wrapper.optimizer.lr == 0.5
    train('train_cfg.max_iters=3', flags=['--resume', '--work-dir', 'exp/earlier/1'])
    assert read_run_files('exp/earlier/1').keys() == {*first, 'iter_3.pth'}


def test_shared_out_dir_archives_earlier_checkpoints(train):
    options = 'default_hooks.checkpoint.out_dir=saved', 'train_cfg.max_iters=1'
    train(*options, flags=['--work-dir', 'a/exp'])
    first = read_run_files('saved/exp')
    train(*options, OTHER_LR, flags=['--work-dir', 'b/exp'])
    assert read_run_files('saved/exp/earlier/1') == first != read_run_files('saved/exp')
    with pytest.raises(SystemExit, match=r'lr: 0\.5 -> 0\.01'):
        train(*options, flags=['--work-dir', 'a/exp', '--resume'])


def test_resume_from_older_checkpoint_archives_later_ones(train):
    train()
    first = read_run_files('exp')
    train('train_dataloader.batch_size=2', flags=['--resume', 'exp/iter_1.pth', '--allow-changes'])
    assert read_run_files('exp')['iter_1.pth'] == first.pop('iter_1.pth')
    assert read_run_files('exp/earlier/1') == first


def test_resume_in_copied_directory_preserves_original(train, monkeypatch):
    monkeypatch.setattr('mmengine.hooks.CheckpointHook.rule_map', {'greater': lambda *_: True})
    options = [f'default_hooks.checkpoint.{x}' for x in ('save_best=mIoU', 'max_keep_ckpts=1')]
    train(*options)
    first = read_run_files('exp')
    shutil.copytree('exp', 'copy')
    train(*options, 'train_cfg.max_iters=3', flags=['--resume', '--work-dir', 'copy'])
    assert read_run_files('exp') == first
    assert 'best_mIoU_iter_3.pth' in read_run_files('copy') and 'iter_2.pth' not in read_run_files(
        'copy'
    )


def test_resume_with_no_checkpoint_starts_from_load_from(train):
    train('train_cfg.max_iters=1')
    frozen = 'optim_wrapper.optimizer.lr=0', 'load_from=exp/iter_1.pth', 'randomness.seed=1'
    train(*frozen, 'train_cfg.max_iters=1', flags=['--resume', '--work-dir', 'tuned'])
    before, after = (
        load_checkpoint(f'{directory}/iter_1.pth')['state_dict'] for directory in ('exp', 'tuned')
    )
    assert torch.equal(before['backbone.conv1.weight'], after['backbone.conv1.weight'])


def test_extended_resume_of_stock_run_replays_schedulers(train):
    """In release 0.2 mmengine managed the work directory, as in this first run."""
    options = {'param_scheduler.end': 2, 'auto_scale_lr.enable': True, 'tip': float('inf')}
    Runner.from_cfg(load_config('my.py', options)).train()
    first = read_run_files('exp')
    with pytest.raises(SystemExit, match=r'lr: 0\.01 -> 0\.5'):
        train('param_scheduler.end=2', OTHER_LR, flags=['--resume'])
    train('param_scheduler.end=5', 'train_cfg.max_iters=5', flags=['--resume'])
    assert read_run_files('exp')['iter_2.pth'] == first['iter_2.pth']
    assert read_run_files('exp/earlier/1') == {'my.py': first['my.py']}
    rate = load_checkpoint('exp/iter_3.pth')['optimizer']['param_groups'][0]['lr']
    assert rate == pytest.approx(0.01 / 2 * (1 - 3 / 4) ** 0.9)


def test_extended_resume_replays_epoch_schedulers(train):
    Path('epochs.py').write_text("""
_base_ = 'my.py'
train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=1, val_interval=9)
train_dataloader = dict(sampler=dict(type='DefaultSampler'))
default_hooks = dict(checkpoint=dict(by_epoch=True, filename_tmpl='model-{:03}.pt'))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.5, by_epoch=False, end=3),
    dict(type='CosineAnnealingLR'),
]
""")
    train(config='epochs.py')
    train('train_cfg.max_epochs=3', config='epochs.py', flags=['--resume'])
    resumed = load_checkpoint('exp/model-002.pt')['optimizer']['param_groups'][0]['lr']
    train('train_cfg.max_epochs=3', config='epochs.py')
    assert resumed == pytest.approx(
        load_checkpoint('exp/model-002.pt')['optimizer']['param_groups'][0]['lr']
    )
    assert resumed > 0 and len(list(Path('exp').glob('earlier/*/model-00?.pt'))) == 3


def test_rejects_concurrent_run_in_work_directory(train, monkeypatch):
    monkeypatch.setattr(work_directory, '_LOCK_TIMEOUT', 0)
    Path('exp').mkdir()
    with FileLock('exp/run.lock'), pytest.raises(SystemExit, match='Another run is training'):
        train()


@pytest.fixture
def stock_cfg():
    """The project's config with no reference to the plugin."""
    cfg = load_config('my.py', {})
    cfg.model.decode_head.loss_decode = dict(type='CrossEntropyLoss')
    cfg.pop('custom_imports')
    cfg.default_hooks.pop('fused_loss')
    return cfg


@pytest.fixture
def runners(monkeypatch):
    """Every Runner that has started training."""
    started = []
    original_train = Runner.train
    monkeypatch.setattr(Runner, 'train', lambda self: started.append(self) or original_train(self))
    return started


def get_plugin_state(runner):
    """Whether the model is accelerated, and `draw_images` of each MiningHook."""
    image_counts = [hook.draw_images for hook in runner.hooks if isinstance(hook, MiningHook)]
    return hasattr(runner.model.decode_head, 'is_fused'), image_counts


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        ([], (True, [2])),
        (['fused_loss.enabled=False', 'mining.draw_images=1'], (False, [1])),
        (['fused_loss=None', 'mining=None'], (False, [])),
    ],
)
def test_saved_stock_config_trains_with_and_without_plugin(
    options, expected, stock_cfg, train, runners
):
    stock_cfg.dump('stock.py')
    train('train_cfg.max_iters=1', *[f'default_hooks.{x}' for x in options], config='stock.py')
    texts = [path.read_text() for path in Path('exp').rglob('*.py')]
    texts.append(load_checkpoint('exp/iter_1.pth')['meta']['cfg'])
    assert len(texts) == 4 and not any('mmloss_ext' in text for text in texts)

    train('train_cfg.max_iters=2', config='exp/stock.py', flags=['--resume'])
    cfg = Config.fromfile('exp/stock.py')
    cfg.work_dir = 'without_plugin'
    Runner.from_cfg(cfg).train()
    assert list(map(get_plugin_state, runners)) == [expected, expected, (False, [])]


def test_resumes_saved_config_that_lists_hook_paths(stock_cfg, train, runners, monkeypatch):
    """Releases up to 0.3 saved the added hooks in the config and in the checkpoint's settings."""
    stock_cfg.dump('stock.py')
    with monkeypatch.context() as patch:
        patch.setattr(launch, '_extract_plugin_hooks', lambda cfg: {})
        train('default_hooks.fused_loss.enabled=True', 'train_cfg.max_iters=1', config='stock.py')
    assert 'mmloss_ext.hooks.FusedLossHook' in Path('exp/stock.py').read_text()
    train('train_cfg.max_iters=2', config='exp/stock.py', flags=['--resume'])
    assert get_plugin_state(runners[1]) == (True, [2]) and Path('exp/iter_2.pth').exists()


def test_accelerates_and_monitors_under_project_scope(stock_cfg, train, runners, monkeypatch):
    """Like mmyolo or open-cd, the project has its own scope, and child registries of mmengine's."""
    monkeypatch.setattr(HOOKS, '_children', dict(HOOKS.children))
    registries = SimpleNamespace(HOOKS=Registry('hook', parent=HOOKS, scope='project'))
    monkeypatch.setitem(sys.modules, 'project.registry', registries)
    stock_cfg.default_scope = 'project'
    stock_cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    for component in stock_cfg.model, stock_cfg.train_dataloader.dataset, stock_cfg.visualizer:
        component['_scope_'] = 'mmseg'
    stock_cfg.dump('project.py')
    train(config='project.py')
    assert get_plugin_state(runners[0]) == (True, [2])
