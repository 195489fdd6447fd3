"""The hooks, `show` and `audit` on every dataset wrapper, sampler and data preprocessor."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.model import BaseDataPreprocessor
from PIL import Image

from mmloss_ext.config_lookup import get_config_directory
from mmloss_ext.integration.scopes import FRAMEWORKS
from mmloss_ext.monitor import pipelines
from tests.monitor.sweep_cases import MULTI_IMAGE_CASES, SINGLE_IMAGE_CASES
from tests.monitor.tiny_configs import IMAGE_COUNT, build_tiny_runner, read_log

CASES = SINGLE_IMAGE_CASES | MULTI_IMAGE_CASES
QUICK_CASES = 'seg-four-bands', 'det-differing-metainfo', 'det-soft-teacher'
# The module or class that a case needs, and that only the default stack has.
OPTIONAL_DEPENDENCIES = {
    'det-boxinst': ('skimage', '__name__'),
    'seg-four-bands-tifffile': ('tifffile', '__name__'),
    'seg-five-bands': ('mmseg.datasets.transforms.loading', 'LoadImageFromNpyFile'),
    'det-lines': ('mmdet.datasets.transforms', 'LineDetDataProcessor'),
}
PURE_PYTHON_IMPORTS = {
    'mmdet.datasets': 'CocoDataset ConcatDataset GroupMultiSourceSampler',
    'mmdet.datasets.transforms': 'LoadAnnotations LoadEmptyAnnotations MultiBranch PackDetInputs',
    'mmdet.models': 'FasterRCNN MultiBranchDataPreprocessor SoftTeacher',
    'mmcv.transforms': 'LoadImageFromFile',
}


def write_config(config, is_pure_python=False):
    text = ''.join(f'{key} = {value!r}\n' for key, value in config.items())
    for module, names in PURE_PYTHON_IMPORTS.items() if is_pure_python else ():
        for name in names.split():
            text = f'from {module} import {name}\n' + text.replace(repr(name), name)
    Path('config.py').write_text(text)


def assert_background_is_red(path):
    """Samples the first panel, below and to the right of the green square."""
    grid = np.array(Image.open(path).convert('RGB'), float)
    red, green, blue = np.median(grid[324:364, 300:340], (0, 1))
    assert red > 3 * max(green, blue)


def assert_tools_work(name, mmloss):
    runner = build_tiny_runner(Config.fromfile('config.py'))
    runner.train()
    log = read_log(runner)
    assert 'could not' not in log
    assert re.search(r'(ohem\.kept|roi\.foreground): ', log)
    checkpoint = f'{runner.work_dir}/iter_1.pth'

    mmloss('show', 'config.py', checkpoint, '--top', 1, '--out-dir', 'show')
    losses = [entry['loss'] for entry in json.loads(Path('show/ranking.json').read_bytes())]
    val_loss = runner.message_hub.get_scalar('val/val_loss').current()
    assert len(losses) == IMAGE_COUNT and val_loss == pytest.approx(np.mean(losses), rel=1e-4)
    if name != 'seg-gray':
        assert_background_is_red(next(Path('show').glob('01_*.png')))
        assert_background_is_red(Path(runner.log_dir, 'vis_data/vis_image/mining_0_1.png'))

    mmloss('audit', 'config.py', checkpoint, '--top', 0, '--out-dir', 'audit')
    paths = {entry['path'] for entry in json.loads(Path('audit/audit.json').read_bytes())['images']}
    assert len(paths) == IMAGE_COUNT


@pytest.mark.usefixtures('tiny_workspace')
@pytest.mark.parametrize(
    'name',
    [
        x if x in QUICK_CASES else pytest.param(x, marks=pytest.mark.sweep)
        for x in SINGLE_IMAGE_CASES
    ],
)
def test_hooks_and_commands_support_case(name, mmloss):
    module, attribute = OPTIONAL_DEPENDENCIES.get(name, ('mmengine', '__name__'))
    if not hasattr(pytest.importorskip(module), attribute):
        pytest.skip(f'needs {module}.{attribute}')
    write_config(CASES[name])
    assert_tools_work(name, mmloss)


@pytest.mark.sweep
@pytest.mark.usefixtures('tiny_workspace')
def test_hooks_and_commands_support_pure_python_config(mmloss):
    write_config(CASES['det-soft-teacher'], is_pure_python=True)
    assert_tools_work('det-soft-teacher', mmloss)


@pytest.mark.usefixtures('tiny_workspace')
@pytest.mark.parametrize('name', MULTI_IMAGE_CASES)
def test_multi_image_model_trains_and_tools_explain_in_one_line(name, mmloss):
    write_config(CASES[name])
    runner = build_tiny_runner(CASES[name], {'train_cfg.val_begin': 2})
    runner.train()
    if name == 'tracker':
        assert 'could not' not in read_log(runner) and 'roi.foreground: ' in read_log(runner)
        assert_background_is_red(Path(runner.log_dir, 'vis_data/vis_image/mining_0_1.png'))
    else:
        assert read_log(runner).count('could not') == 1
        assert 'got gt_label. Remove draw_interval' in read_log(runner)

    message = f'Expected a model of single images, got a {name}'
    metrics = {}
    runner.hooks[0].after_val_epoch(runner, metrics)
    assert not metrics and message in read_log(runner)
    for command in 'show', 'audit':
        with pytest.raises(SystemExit, match=rf'^{message}.*$'):
            mmloss(command, 'config.py', f'{runner.work_dir}/iter_1.pth')


def list_type_names(node):
    if isinstance(node, dict):
        return [*([node['type']] if 'type' in node else []), *list_type_names([*node.values()])]
    if isinstance(node, list | tuple):
        return [name for child in node for name in list_type_names(child)]
    return []


def is_swept_kind(cls):
    """Whether `cls` wraps a dataset or a sampler, preprocesses batches, or is semi-supervised."""
    if not isinstance(cls, type) or cls is BaseDataPreprocessor:  # it does not stack the images
        return False
    if issubclass(cls, BaseDataPreprocessor) or 'data_preprocessor' in cls.__module__:
        return True
    if re.match(r'\w+\.datasets?\.', cls.__module__):
        return bool({'dataset', 'datasets', 'sampler'} & {*inspect.signature(cls).parameters})
    return any(base.__name__ == 'SemiBaseDetector' for base in cls.__mro__)


def list_registries(framework):
    import_module(f'{framework}.utils').register_all_modules(init_default_scope=False)
    registries = import_module(f'{framework}.registry')
    return registries.DATASETS, registries.DATA_SAMPLERS, registries.MODELS


def find_swept_classes(framework, type_names):
    registries = list_registries(framework)
    names = {name for name in type_names if '.' not in name}
    return {cls for name in names for x in registries if is_swept_kind(cls := x.get(name))}


def find_covered_classes():
    return {
        cls
        for config in CASES.values()
        for cls in find_swept_classes(config['default_scope'], list_type_names(config))
    }


@pytest.mark.parametrize('framework', FRAMEWORKS)
def test_cases_cover_registries(framework):
    registered = {
        cls
        for registry in list_registries(framework)
        for cls in [*registry.module_dict.values(), *registry.root.module_dict.values()]
        if is_swept_kind(cls) and cls.__module__.startswith((framework, 'mmengine'))
    }
    assert len(registered) >= 8 and not registered - find_covered_classes()


@pytest.mark.parametrize('framework', FRAMEWORKS)
def test_cases_cover_zoo(framework):
    """Searches the text of the configs, as loading them all takes minutes."""
    text = ''.join(x.read_text('utf-8') for x in get_config_directory(framework).rglob('*.py'))
    zoo_classes = find_swept_classes(framework, re.findall(r"type ?= ?'(\w+)'", text))
    assert len(zoo_classes) >= 5 and not zoo_classes - find_covered_classes()


@pytest.mark.sweep
@pytest.mark.parametrize('framework', FRAMEWORKS)
def test_zoo_datasets_load_labels_after_image(framework):
    paths = sorted(get_config_directory(framework).glob('_base_/datasets/*.py'))
    assert len(paths) > 20
    for path in paths:
        cfg = Config.fromfile(path)
        if not (cfg.get('train_dataloader') and cfg.get('val_dataloader')):
            continue
        if {'PackTrackInputs', 'PackReIDInputs'} & set(list_type_names(cfg.val_dataloader)):
            with pytest.raises(ValueError, match='Expected a model of single images'):
                pipelines.check_single_image_model(cfg)
            continue
        for split in 'train', 'val':
            for dataset in pipelines.list_dataset_configs(cfg, split, as_evaluated=False):
                types = ' '.join(transform['type'] for transform in dataset['pipeline'])
                pattern = r'Load\w*Image\w* Load(Panoptic|Depth)?Annotations? (\w+ )*Pack\w+Inputs'
                assert re.fullmatch(pattern, types) and 'Filter' not in types, path
