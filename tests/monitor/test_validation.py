"""The validation loss is logged, equals that of `mmloss show`, and does not affect training."""

import json

import pytest
import torch

from tests.monitor.test_commands import DET_CONFIG, SEG_CONFIG

pytestmark = pytest.mark.usefixtures('torch_backend')
STATEFUL_LOSS_OPTIONS = {
    SEG_CONFIG: ['model.decode_head.loss_decode.noisy_labels=True'],
    DET_CONFIG: [
        f'model.rpn_head.loss_bbox.{x}' for x in ('type=BoxCoordLoss', 'kind=ghm', 'momentum=0.5')
    ],
}


@pytest.mark.parametrize(('config', 'data'), [(SEG_CONFIG, 'streets'), (DET_CONFIG, 'shapes')])
def test_validation_loss_matches_show_and_preserves_training(
    config, data, mmloss, request, tmp_path
):
    options = [f'data_root={request.getfixturevalue(data)}', *STATEFUL_LOSS_OPTIONS[config]]
    options += ['val_dataloader.dataset.indices=3', 'train_cfg.max_iters=4']
    options += ['train_cfg.val_interval=2', 'param_scheduler=None']
    weights = []
    for name, hook in ('hooked', ['default_hooks.val_loss.type=ValidationLossHook']), ('plain', []):
        mmloss('train', config, '--work-dir', tmp_path / name, '--cfg-options', *options, *hook)
        weights.append(torch.load(tmp_path / name / 'iter_4.pth', weights_only=False)['state_dict'])
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    lines = next(tmp_path.glob('hooked/*/vis_data/scalars.json')).read_text().splitlines()
    first, last = (record['val_loss'] for record in map(json.loads, lines) if 'val_loss' in record)
    assert f'val_loss: {first:.4f}' in next(tmp_path.glob('hooked/*/*.log')).read_text()
    arguments = tmp_path / 'hooked/iter_4.pth', '--out-dir', tmp_path
    mmloss('show', config, *arguments, '--top', 1, '--cfg-options', *options)
    losses = [entry['loss'] for entry in json.loads((tmp_path / 'ranking.json').read_bytes())]
    assert last == pytest.approx(sum(losses) / 3, rel=1e-4) != first
