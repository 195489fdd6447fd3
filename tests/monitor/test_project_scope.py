"""The commands and hooks under the scope of a project that extends mmdet, as mmyolo does."""

import json
import sys
from types import ModuleType, SimpleNamespace

import mmdet.registry
import pytest
from mmdet.models import DetDataPreprocessor, FasterRCNN
from mmengine.dataset import pseudo_collate
from mmengine.registry import FUNCTIONS, Registry

from mmloss_ext.compare import training
from mmloss_ext.compare.study import load_study
from tests.monitor.test_commands import DET_CONFIG

pytestmark = pytest.mark.usefixtures('torch_backend')
SCOPE = 'example_project'
PROJECT_CONFIG = f"""
_base_ = {str(DET_CONFIG)!r}
default_scope = {SCOPE!r}
model = dict(
    _scope_=default_scope,
    type='ProjectDetector',
    data_preprocessor=dict(type='ProjectPreprocessor'),
)
train_dataloader = dict(collate_fn=dict(type='collate_into_dict'))
val_dataloader = dict(dataset=dict(indices=2))
train_cfg = dict(max_iters=1)
param_scheduler = None
default_hooks = dict(logger=dict(interval=1))
custom_hooks = [
    dict(type='mmloss_ext.monitor.MiningHook', draw_interval=1, draw_images=1),
    dict(type='mmloss_ext.monitor.ValidationLossHook'),
]
"""


def collate_into_dict(items):
    batch = pseudo_collate(items)
    return batch | {'data_samples': {'samples': batch['data_samples']}}


class ProjectPreprocessor(DetDataPreprocessor):
    """In training mode, it takes and returns only the format of `collate_into_dict`."""

    def forward(self, data, training=False):
        if not training:
            return super().forward(data)
        batch = super().forward(data | {'data_samples': data['data_samples']['samples']}, True)
        return batch | {'data_samples': {'samples': batch['data_samples']}}


class ProjectDetector(FasterRCNN):
    def loss(self, inputs, samples):
        return super().loss(inputs, samples['samples'] if isinstance(samples, dict) else samples)


@pytest.fixture
def project_config(monkeypatch, tmp_path):
    """Adds a child of each mmdet registry under `SCOPE`, for the duration of the test."""
    module = ModuleType(f'{SCOPE}.registry')
    for name, parent in vars(mmdet.registry).items():
        if isinstance(parent, Registry) and parent.scope == 'mmdet':
            monkeypatch.setattr(parent, '_children', dict(parent.children))
            child = Registry(parent.name, parent=parent, scope=SCOPE, locations=parent._locations)
            setattr(module, name, child)
    module.MODELS.register_module(module=ProjectDetector)
    module.MODELS.register_module(module=ProjectPreprocessor)
    monkeypatch.setitem(FUNCTIONS.module_dict, 'collate_into_dict', collate_into_dict)
    monkeypatch.setitem(sys.modules, SCOPE, ModuleType(SCOPE))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    (tmp_path / 'project.py').write_text(PROJECT_CONFIG)
    return tmp_path / 'project.py'


def test_commands_and_hooks_support_project_scope(
    project_config, mmloss, shapes, tmp_path, monkeypatch
):
    in_process = SimpleNamespace(run=lambda command, **_: mmloss(*command[3:]), DEVNULL=None)
    monkeypatch.setattr(training, 'subprocess', in_process)
    data_options = '--cfg-options', f'data_root={shapes}'
    mmloss('compare', project_config, '--work-dir', tmp_path, '--seeds', 0, *data_options)
    [run] = load_study(tmp_path / 'results.json')[0].runs
    assert list(run.class_scores) == ['disc', 'square', 'triangle'] and run.scores['val_loss'] > 0
    [run_directory] = tmp_path.glob('project-*/seed0')
    assert 'roi.kept: ' in next(run_directory.glob('*/*.log')).read_text()
    assert list(run_directory.glob('*/vis_data/vis_image/mining_0_1.png'))

    options = '--split', 'val', '--top', 1, '--out-dir', tmp_path, *data_options
    mmloss('show', project_config, run_directory / 'iter_1.pth', *options)
    losses = [entry['loss'] for entry in json.loads((tmp_path / 'ranking.json').read_bytes())]
    assert sum(losses) / 2 == pytest.approx(run.scores['val_loss'], rel=1e-4)

    mmloss('audit', project_config, run_directory / 'iter_1.pth', '--ignore-missing', 0.5, *options)
    images = json.loads((tmp_path / 'audit.json').read_bytes())['images']
    assert len(images) == 2 and images[0]['findings']
    assert (tmp_path / 'ignore_regions.json').exists()
