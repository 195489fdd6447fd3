"""mmengine's `compile` option trains with the eager losses, with every supported torch."""

import pytest
import torch

pytest.importorskip('mmengine')

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from mmseg.models import EncoderDecoder, FPNHead

from mmloss_ext import det, seg
from tests.compile.helpers import (
    assert_matches_eager,
    compile_fullgraph,
    create_inputs,
)
from tests.det.test_training import load_stateful_config
from tests.nn.variants import create_loss
from tests.seg.test_training import STATEFUL_LOSSES, LossRecorder, run_training

pytestmark = pytest.mark.usefixtures('torch_backend')


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ('package', 'name', 'options'),
    [
        (seg, 'OhemCELoss', {}),
        (det, 'ClsGHMLoss', {}),
        (det, 'ClsVarifocalLoss', {}),
        (det, 'BoxIoULoss', dict(reduction='none')),
    ],
)
def test_registered_loss_equals_eager(package, name, options):
    loss, inputs = create_loss(name, package, **options), create_inputs(name)
    assert_matches_eager(compile_fullgraph(loss), loss, inputs)


@pytest.mark.parametrize(
    'is_fused', [True, pytest.param(False, marks=pytest.mark.sweep)], ids=['fused', 'unfused']
)
def test_segmentor_losses_equal_eager(streets, tmp_path, is_fused, monkeypatch):
    # Inductor would take minutes for these two, which run no mmloss_ext code.
    eager_methods = [(EncoderDecoder, 'extract_feat'), (OptimWrapper, 'step')]
    if torch.__version__ < '2.2':  # its Inductor miscompiles this head's gradient, for any loss
        eager_methods.append((FPNHead, 'forward'))
    for owner, name in eager_methods:
        monkeypatch.setattr(owner, name, torch.compiler.disable(getattr(owner, name)))
    overrides = {
        'model.decode_head.loss_decode': [*STATEFUL_LOSSES, dict(type='TverskyLoss')],
        'default_hooks.fused_loss.enabled': is_fused,
        'default_hooks.mining': dict(type='MiningHook'),
        'default_hooks.logger.interval': 2,
        'train_cfg.max_iters': 3,
    }
    _, expected = run_training(streets, tmp_path / 'eager', overrides)
    _, actual = run_training(streets, tmp_path / 'compiled', overrides | {'compile': True})
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_detector_losses_equal_eager(shapes, tmp_path):
    def record_steps(name, **overrides):
        config = load_stateful_config(shapes, tmp_path / name)
        config.merge_from_dict(overrides | {'experiment_name': name, 'train_cfg.max_iters': 2})
        config.model.rpn_head.loss_bbox = dict(type='L1Loss')  # stock, and so accelerated
        runner, recorder = Runner.from_cfg(config), LossRecorder()
        runner.register_hook(recorder)
        runner.train()
        return recorder.steps

    # Dynamo 2.1 fails on functions of mmengine that every detector calls, stock ones too.
    with torch._dynamo.config.patch(suppress_errors=torch.__version__ < '2.2'):
        actual = record_steps('compiled', compile=dict(backend='aot_eager'))
    torch.testing.assert_close(actual, record_steps('eager'), rtol=2e-3, atol=1e-4)
