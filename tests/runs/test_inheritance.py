"""A child's `data_root`, `classes` and run length take effect everywhere, or stop the command."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import PARAM_SCHEDULERS
from mmengine.runner import Runner

from mmloss_ext import stock_config
from mmloss_ext.config_lookup import get_config_directory
from mmloss_ext.runs.config_entries import iter_entries
from mmloss_ext.runs.launch import load_config

CAMVID, BCCD, CITYSCAPES, COCO, VOC = (
    stock_config(f'mmloss_ext::{name}')
    for name in (
        'fpn_r18_ohem_camvid',
        'faster-rcnn_r18_ohem_bccd',
        'pspnet_r50-d8_ohem_4xb2-40k_cityscapes-512x1024',
        'faster-rcnn_r50_fpn_ohem_1x_coco',
        'faster-rcnn_r50_fpn_ohem_1x_voc0712',
    )
)
ZOO = stock_config('mmdet::retinanet_r50_fpn_1x_coco')
TRAIN_ROOT = "data_root = 'mine'\ntrain_dataloader = dict(dataset=dict(data_root=data_root))\n"


@pytest.fixture
def load_child(tmp_path):
    def write_and_load(base, text, overrides=None, name='child.py', **options):
        (tmp_path / name).write_text(f'_base_ = {base!r}\n{text}')
        return load_config(tmp_path / name, overrides or {}, **options)

    return write_and_load


def list_values(node, name):
    return [entry.parent[name] for entry in iter_entries(node) if entry.name == name]


def list_learning_rates(cfg):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    defaults = {'optimizer': optimizer, 'end': cfg.train_cfg.max_iters}
    schedulers = [PARAM_SCHEDULERS.build(x, default_args=defaults) for x in cfg.param_scheduler]
    rates = []
    for _ in range(cfg.train_cfg.max_iters):
        rates.append(optimizer.param_groups[0]['lr'])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return rates


@pytest.mark.parametrize(
    'base', [CAMVID, BCCD, CITYSCAPES, COCO, VOC, ZOO], ids=lambda x: Path(x).stem
)
def test_data_root_and_classes_reach_every_split_and_head(base, load_child):
    cfg = load_child(base, "data_root = 'mine/'\nclasses = ['a', 'b']")
    for split in 'train', 'val', 'test':
        loader = cfg[f'{split}_dataloader']
        assert {Path(root) for root in list_values(loader, 'data_root')} == {Path('mine')}
        assert set(map(tuple, list_values(loader, 'classes'))) == {('a', 'b')}
        assert "'data/" not in str([loader, cfg.get(f'{split}_evaluator')])
    assert set(list_values(cfg.model, 'num_classes')) == {2}


@pytest.mark.parametrize('root', ['data/camvid/small', 'data', '/data/camvid'])
def test_data_root_may_contain_or_lie_in_the_inherited_one(root, load_child):
    load_child(CAMVID, f'data_root = {root!r}', name='parent.py')
    cfg = load_child('parent.py', "metainfo = dict(classes=('a',), palette=[(1, 2, 3)])")
    assert cfg.train_dataloader.dataset.data_root == cfg.test_dataloader.dataset.data_root == root
    assert cfg.val_dataloader.dataset.metainfo.palette == [(1, 2, 3)]


def test_child_may_lie_among_the_bundled_configs(load_child, tmp_path, monkeypatch):
    monkeypatch.setattr('mmloss_ext.runs.inheritance.get_config_directory', lambda _: tmp_path)
    cfg = load_child(CAMVID, "data_root = 'mine'\nmax_iters = 9")
    assert cfg.val_dataloader.dataset.data_root == 'mine' and cfg.train_cfg.max_iters == 9


def test_data_root_in_some_splits_stops_the_commands_that_read_the_others(load_child):
    with pytest.raises(SystemExit, match=r"inherits 'data/camvid' in val_dataloader\.dataset"):
        load_child(CAMVID, TRAIN_ROOT)
    both_splits = TRAIN_ROOT + 'val_dataloader = train_dataloader'
    assert load_child(CAMVID, both_splits).val_dataloader.dataset.data_root == 'mine'
    with pytest.raises(SystemExit, match='test_dataloader'):
        load_child(CAMVID, both_splits, splits=['test'])
    with pytest.raises(SystemExit, match=r'in val_evaluator\.ann_file'):
        load_child(COCO, both_splits)


@pytest.mark.parametrize(
    ('base', 'text'),
    [
        (CAMVID, TRAIN_ROOT.replace('data_root =', 'root =').replace('=data_', '=')),
        (ZOO, TRAIN_ROOT),
    ],
)
def test_training_and_validation_may_use_different_datasets(base, text, load_child):
    cfg = load_child(base, text)
    assert cfg.train_dataloader.dataset.data_root == 'mine'
    assert cfg.to_dict() == Config.fromfile(cfg.filename).to_dict()


@pytest.mark.parametrize(
    'text',
    [
        "data_root = 'mine/'\nload_from = data_root + 'weights.pth'",
        "classes = ['a', 'b']\ncustom_hooks = [dict(type='ReportHook', names=classes)]",
        "weights = __import__('numpy').ones(3)",
    ],
)
def test_zoo_child_may_use_variables_for_other_options(text, load_child):
    cfg = load_child(ZOO, text)
    assert cfg.train_dataloader == Config.fromfile(ZOO).train_dataloader
    assert cfg.model.bbox_head.num_classes == 80


@pytest.mark.parametrize('directory', ['{{ fileDirname }}', '{{$CONFIG_DIRECTORY:missing}}'])
def test_base_path_may_have_placeholders(directory, load_child, tmp_path, monkeypatch):
    monkeypatch.setenv('CONFIG_DIRECTORY', str(tmp_path))
    load_child(CAMVID, '', name='parent.py')
    cfg = load_child(f'{directory}/parent.py', "data_root = 'mine'")
    assert cfg.val_dataloader.dataset.data_root == 'mine'


def test_classes_must_not_be_string(load_child):
    with pytest.raises(SystemExit, match=r"needs a comma: \('polyp',\)"):
        load_child(BCCD, "classes = ('polyp')")


def test_length_may_be_computed_from_other_unit(load_child):
    text = 'max_epochs = 3\ntrain_cfg = dict(max_iters=max_epochs * 20)'
    assert load_child(BCCD, text).train_cfg.max_iters == 60


@pytest.mark.parametrize('name', ['weighted-ce', 'binary', 'multi-label'])
def test_classes_stop_on_options_that_index_the_inherited_classes(name, load_child):
    with pytest.raises(SystemExit, match='refers to the classes of its base'):
        load_child(stock_config(f'mmloss_ext::fpn_r18_{name}_camvid'), "classes = ('a', 'b')")


def test_classes_keep_the_two_classes_of_an_edge_head(load_child):
    base = stock_config('mmloss_ext::stdc1_in1k-pre_ohem_4xb12-80k_cityscapes-512x1024')
    cfg = load_child(base, "classes = ('road', 'car', 'sky')")
    assert list_values(cfg.model, 'num_classes') in ([3, 3, 3, 2], [3, 3, 2, 3])


@pytest.mark.parametrize('base', [BCCD, CITYSCAPES], ids=['bccd', 'cityscapes'])
@pytest.mark.parametrize('length', [60, 900])
def test_schedule_spans_the_new_length_however_it_is_set(base, length, load_child):
    load_child(base, 'train_cfg = dict(max_iters=7)', name='parent.py')
    configs = [
        load_child(base, f'max_iters = {length}'),
        load_child('parent.py', f'train_cfg = dict(max_iters={length})'),
        load_child('parent.py', '', {'max_iters': length}),
        load_config(base, {'train_cfg.max_iters': length}),
    ]
    rates, *other_rates = map(list_learning_rates, configs)
    assert len(rates) == length and all(other == rates for other in other_rates)
    assert max(rates) == pytest.approx(1) and rates[length // 2] > 0.5
    assert rates[-1] < rates[-2] < 0.06


def test_shortest_runs_have_a_valid_schedule():
    for length in 1, 2, 3:
        assert min(list_learning_rates(load_config(BCCD, {'train_cfg.max_iters': length}))) > 0


def test_epochs_scale_milestones_and_hooks_but_not_a_warm_up_in_iterations(load_child):
    warm_up, decay = load_child(COCO, 'max_epochs = 24').param_scheduler
    assert (warm_up.end, decay.end, decay.milestones) == (500, 24, [16, 22])
    cfg = load_child(stock_config('mmloss_ext::rtmdet_s_mal_300e_coco'), 'max_epochs = 30')
    decay = cfg.param_scheduler[1]
    assert (cfg.train_cfg.max_epochs, decay.begin, decay.T_max, decay.end) == (30, 15, 15, 30)
    assert list_values(cfg.custom_hooks, 'switch_epoch') == [28]


@pytest.mark.parametrize('text', ['max_iters = 60', 'train_cfg = dict(max_iters=60)'])
def test_max_iters_stops_on_an_epoch_based_loop(text, load_child):
    with pytest.raises(SystemExit, match='inherits a training loop with max_epochs=12'):
        load_child(COCO, text)
    loop = "train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=60)"
    assert load_child(COCO, f'max_iters = 60\n{loop}').train_cfg.max_iters == 60


def test_own_schedules_and_those_of_the_zoo_are_not_scaled(load_child):
    schedule = [dict(type='PolyLR', by_epoch=False, end=500)]
    assert (
        load_child(BCCD, f'max_iters = 60\nparam_scheduler = {schedule}').param_scheduler
        == schedule
    )
    assert load_child(ZOO, 'train_cfg = dict(max_epochs=2)').param_scheduler[1].end == 12


@pytest.mark.sweep
def test_bundled_configs_load_as_under_the_stock_scripts():
    for path in get_config_directory('mmloss_ext').rglob('*.py'):
        assert load_config(path, {}).to_dict() == Config.fromfile(path).to_dict(), path


@pytest.mark.usefixtures('torch_backend')
def test_run_with_an_unscaled_schedule_resumes(mmloss, shapes, tmp_path):
    """The stock scripts and earlier releases write such checkpoints."""
    config = tmp_path / 'child.py'
    base = stock_config('mmloss_ext::faster-rcnn_ohem_shapes')
    config.write_text(
        f'_base_ = {base!r}\nwork_dir = {str(tmp_path / "run")!r}\n'
        f'train_dataloader = dict(batch_size=1, dataset=dict(data_root={str(shapes)!r}))\n'
        'train_cfg = dict(max_iters=150)\nval_cfg = val_dataloader = val_evaluator = None'
    )
    runner = Runner.from_cfg(Config.fromfile(config))
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.param_schedulers = runner.build_param_scheduler(runner.param_schedulers)
    runner.train_loop._iter = 149
    runner.save_checkpoint(runner.work_dir, 'iter_149.pth')
    mmloss('train', config, '--resume', '--no-check')
    checkpoint = torch.load(tmp_path / 'run/iter_150.pth', weights_only=False)
    assert [scheduler['begin'] for scheduler in checkpoint['param_schedulers']] == [0, 100]
