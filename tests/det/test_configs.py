from pathlib import Path

import pytest
from mmengine import Config
from mmengine.model import revert_sync_batchnorm

from mmloss_ext import accelerate, set_step
from tests.det import helpers

CONFIGS = Path(__file__).parents[2] / 'configs' / 'det'
# test_embedding_training.py trains the ReID configs.
PATHS = sorted(p for p in CONFIGS.glob('*/*.py') if p.parent.name not in ('_base_', 'reid'))


@pytest.mark.usefixtures('torch_backend')
@pytest.mark.parametrize('path', PATHS, ids=lambda path: path.stem)
def test_config_runs_training_step(path):
    cfg = Config.fromfile(path)
    assert cfg.custom_imports.imports == ['mmloss_ext']
    assert cfg.data_root
    model = accelerate(
        revert_sync_batchnorm(helpers.build_module(helpers.shrink_model_config(cfg.model)))
    )
    set_step(50, 100)
    helpers.assert_trains(model, helpers.run_detector_step(model))
