"""`train` and `test` take the flags of the stock scripts, and bundled configs serve inference."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import MODELS, init_default_scope
from mmseg.apis import inference_model, init_model
from PIL import Image

from mmloss_ext import stock_config
from mmloss_ext.commands.train import _enable_amp
from mmloss_ext.config_lookup import get_config_directory

pytestmark = pytest.mark.usefixtures('torch_backend')
SEG_CONFIG = stock_config('mmloss_ext::fpn_ohem_streets')
DET_CONFIG = stock_config('mmloss_ext::faster-rcnn_ohem_shapes')


@pytest.fixture
def run_test(mmloss, tmp_path, monkeypatch):
    """Evaluates an untrained model on two images."""
    monkeypatch.chdir(tmp_path)

    def run_command(config, data_root, *flags):
        cfg = Config.fromfile(config)
        init_default_scope(cfg.default_scope)
        torch.manual_seed(0)
        torch.save({'state_dict': MODELS.build(cfg.model).state_dict()}, 'model.pth')
        options = f'data_root={data_root}', 'test_dataloader.dataset.indices=2'
        mmloss('test', config, 'model.pth', '--work-dir', 'run', *flags, '--cfg-options', *options)

    return run_command


@pytest.mark.parametrize('command', ['train', 'test'])
@pytest.mark.parametrize('framework', ['mmseg', 'mmdet'])
def test_takes_every_flag_of_the_stock_script(framework, command, mmloss, capsys):
    script = get_config_directory(framework).parent / f'tools/{command}.py'
    stock_flags = set(re.findall(r"'(--[\w-]+)'", script.read_text()))
    with pytest.raises(SystemExit):
        mmloss(command, '--help')
    flags = set(re.findall(r'--[\w-]+', capsys.readouterr().out))
    assert stock_flags - flags == {'--local_rank', '--local-rank'}  # accepted, but not listed


def test_segmentor_saves_masks_and_images_with_and_without_tta(run_test, streets):
    run_test(SEG_CONFIG, streets, '--out', 'plain', '--show-dir', 'images')
    run_test(SEG_CONFIG, streets, '--out', 'augmented', '--tta')
    plain, augmented = (
        np.stack([Image.open(path) for path in sorted(Path(name).glob('*.png'))])
        for name in ('plain', 'augmented')
    )
    assert len(plain) == 2 and plain.shape == augmented.shape and (plain != augmented).any()
    assert len(list(Path('images').rglob('*.png'))) == 2


def test_detector_saves_predictions_and_images_with_and_without_tta(run_test, shapes):
    with pytest.raises(SystemExit, match=r'--out must be a \.pkl file'):
        run_test(DET_CONFIG, shapes, '--out', 'results')
    run_test(DET_CONFIG, shapes, '--out', 'plain.pkl', '--show-dir', 'images')
    run_test(DET_CONFIG, shapes, '--out', 'augmented.pkl', '--tta')
    plain, augmented = (pickle.loads(Path(f'{x}.pkl').read_bytes()) for x in ('plain', 'augmented'))
    assert len(plain) == len(augmented) == len(list(Path('run').rglob('images/*'))) == 2
    assert not torch.equal(*(x[0]['pred_instances']['bboxes'] for x in (plain, augmented)))


@pytest.mark.parametrize('wrapper', [OptimWrapper, AmpOptimWrapper, 'mmengine.OptimWrapper'])
def test_amp_accepts_a_class_or_a_scoped_name(wrapper):
    cfg = Config({'optim_wrapper': {'type': wrapper}})
    _enable_amp(cfg)
    assert cfg.optim_wrapper == {'type': 'AmpOptimWrapper', 'loss_scale': 'dynamic'}


@pytest.mark.parametrize('name', ['fpn_ohem_streets', 'fpn_r18_ce_camvid', 'fpn_r18_binary_camvid'])
def test_bundled_segmentor_predicts_through_the_stock_api(name):
    model = init_model(stock_config(f'mmloss_ext::{name}'), device='cpu')
    result = inference_model(model, np.zeros((48, 64, 3), np.uint8))
    assert result.pred_sem_seg.shape == (48, 64)
