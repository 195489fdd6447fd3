"""The bundled segmentation configs build, train, and equal the zoo recipes that they replace."""

import pytest
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm

from mmloss_ext import set_step, stock_config
from mmloss_ext.seg import fuse_decode_heads
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import (
    ROOT,
    assert_same_step,
    build_module,
    make_data_samples,
    run_step,
    sum_losses,
)

CONFIG_DIRECTORY = ROOT / 'configs/seg'
CONFIGS = sorted(path for path in CONFIG_DIRECTORY.glob('*/*.py') if path.parent.name != '_base_')


@pytest.mark.parametrize('path', CONFIGS, ids=lambda path: path.stem)
def test_config_trains_one_step(path):
    cfg = Config.fromfile(path)
    assert cfg.default_hooks.fused_loss.type == 'FusedLossHook'
    cfg.model.pretrained = None
    set_step(0, 1)
    if cfg.model.backbone.get('depth') == 50:  # a sixteenth of the width
        cfg.model.backbone.update(stem_channels=4, base_channels=4)
        cfg.model.decode_head.update(in_channels=128, channels=8)
        cfg.model.auxiliary_head.update(in_channels=64, channels=8)
        if 'c1_in_channels' in cfg.model.decode_head:
            cfg.model.decode_head.c1_in_channels = 16
    model = fuse_decode_heads(revert_sync_batchnorm(build_module(**cfg.model)))
    assert model.decode_head.is_fused
    labels = create_pixel_inputs(0, classes=model.num_classes, output=(64, 64))[1]
    loss = sum_losses(model.loss(torch.randn(2, 3, 64, 64), make_data_samples(labels)))
    loss.backward()
    assert loss.isfinite() and model.decode_head.conv_seg.weight.grad.any()


ZOO = {
    'bisenetv2': 'bisenetv2/bisenetv2_fcn_4xb4-ohem-160k_cityscapes-1024x1024.py',
    'stdc1': 'stdc/stdc1_in1k-pre_4xb12-80k_cityscapes-512x1024.py',
    'ddrnet': 'ddrnet/ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024.py',
    'pidnet': 'pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes.py',
}


@pytest.mark.parametrize('confidence', [2, 12], ids=['threshold', 'min_kept'])
@pytest.mark.parametrize('name', ZOO)
def test_equivalent_config_matches_stock_loss_and_gradient(name, confidence):
    stock = Config.fromfile(stock_config(f'mmseg::{ZOO[name]}'))
    if 'models' in stock:  # the misspelt key that holds BiSeNetV2's samplers
        stock.merge_from_dict({'model': stock.models})
    fused = Config.fromfile(next(CONFIG_DIRECTORY.glob(f'realtime/{name}*.py')))
    for key in 'optim_wrapper', 'param_scheduler', 'train_dataloader', 'train_cfg':
        assert fused[key] == stock[key]

    # Large enough for min_kept to set the threshold, with logits that mostly agree with the labels.
    torch.manual_seed(0)
    patches = torch.tensor([1.0, 4, 18, 0, 7, 1, 12, 3]).view(2, 1, 2, 2)
    labels = torch.nn.functional.interpolate(patches, (288, 288)).long()[:, 0]
    one_hot = torch.nn.functional.one_hot(labels[:, ::8, ::8], 19).movedim(-1, 1)
    logits = torch.randn(one_hot.shape) + confidence * one_hot
    if name != 'pidnet':  # its class-weighted stock loss crashes on an ignored label
        labels[:, :9] = 255
    heads = (
        [cfg.model.decode_head, *cfg.model.get('auxiliary_head', [])] for cfg in (fused, stock)
    )
    for fused_head, stock_head in zip(*heads, strict=True):
        inputs = {
            'DDRHead': (logits, logits * 0.9),
            'PIDHead': (logits, logits * 0.9, torch.randn(2, 1, 36, 36) * 2),
            'STDCHead': logits[:, :2],
        }.get(stock_head.type, logits)
        actual = run_step(fuse_decode_heads(build_module(**fused_head)), inputs, labels)
        expected = run_step(build_module(**stock_head), inputs, labels)
        # Stock ranks rounded probabilities and drops all ties, so a few threshold pixels differ.
        assert_same_step((actual[0],), (expected[0],), rtol=1e-3)
        for fused_gradient, stock_gradient in zip(actual[1], expected[1], strict=True):
            assert (fused_gradient - stock_gradient).norm() < 1e-3 * stock_gradient.norm()
