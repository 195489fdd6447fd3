"""`mmloss train` gives the default run's losses on the Triton backend, and after a fallback."""

import json
from pathlib import Path

import pytest
import torch

from mmloss_ext.ops import backend

pytest.importorskip('mmseg')
pytest.importorskip('mmdet')
pytestmark = pytest.mark.slow
CONFIGS = Path(__file__).parents[2] / 'configs'
TASKS = {
    'streets': [CONFIGS / 'seg/demo/fpn_ohem_streets.py'],
    'shapes': [
        CONFIGS / 'det/demo/faster-rcnn_ohem_shapes.py',
        'model.roi_head.bbox_head.loss_bbox.type=BoxCoordLoss',
        'model.roi_head.bbox_head.loss_cls.type=ClsFocalLoss',
    ],
}
SHORT_RUN_OPTIONS = [
    'train_cfg.max_iters=3',
    'train_dataloader.batch_size=1',
    'default_hooks.logger.interval=1',
    'randomness.seed=0',
    'param_scheduler=None',
    *(f'val_{part}=None' for part in ('cfg', 'dataloader', 'evaluator')),
]


@pytest.mark.parametrize('dataset', TASKS)
def test_triton_training_matches_default_backend(
    dataset, triton_device, mmloss, tmp_path, monkeypatch, request
):
    from mmloss_ext.kernels.gpu import runtime

    config, *options = TASKS[dataset]
    options += [f'data_root={request.getfixturevalue(dataset)}', *SHORT_RUN_OPTIONS]

    def run_training(name):
        backend._selected_backends.clear()
        visualizer = f'visualizer.name={name}'  # writes the scalars; outlives its Runner
        mmloss(
            'train', config, '--work-dir', tmp_path / name, '--cfg-options', visualizer, *options
        )
        (scalars,), (log,) = (tmp_path.glob(f'{name}/{p}') for p in ('*/*/scalars.json', '*/*.log'))
        records = map(json.loads, scalars.read_text().splitlines())
        return torch.tensor([x['loss'] for x in records if 'loss' in x]), log.read_text()

    with monkeypatch.context() as patch:
        patch.setenv('MMLOSS_BACKEND', 'numba' if triton_device.type == 'cpu' else 'torch')
        expected, _ = run_training('default')
    losses, log = run_training('triton')
    assert len(losses) == 3
    assert log.count('mmloss_ext uses the') == log.count('uses the triton backend') == 1
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)

    def raise_compiler_error(*_):
        raise RuntimeError('Failed to find C compiler')

    monkeypatch.setattr(runtime, 'run_kernel', raise_compiler_error)
    with pytest.warns(RuntimeWarning, match='C compiler'):
        losses, log = run_training('broken')
    assert 'uses the torch backend' in log
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
