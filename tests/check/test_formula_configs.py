"""The configs of docs/formulas.md, which use a custom loss in mmseg and in mmdet."""

import pytest
from mmengine.config import Config

from mmloss_ext import set_step, stock_config
from mmloss_ext.check import check_config
from mmloss_ext.seg import fuse_decode_heads
from tests.det import helpers
from tests.nn.references import generate_inputs
from tests.nn.test_formula import DET_CONFIG, SEG_CONFIG
from tests.nn.test_formula import user_losses as user_losses
from tests.seg import helpers as seg_helpers


def _load_valid_config(base, code, directory):
    (directory / 'config.py').write_text(f'_base_ = {stock_config(base)!r}\n{code}')
    cfg = Config.fromfile(directory / 'config.py')
    assert not check_config(cfg)
    return cfg


def test_fuses_custom_segmentation_loss(user_losses, tmp_path, torch_backend):
    cfg = _load_valid_config('mmseg::fcn_r50-d8_4xb2-40k_cityscapes-512x1024', SEG_CONFIG, tmp_path)
    head = seg_helpers.build_module(
        **cfg.model.decode_head | dict(in_channels=4, channels=4, num_classes=3)
    )
    set_step(1, 2)
    expected = seg_helpers.run_step(head, *generate_inputs('OhemCELoss'))
    actual = seg_helpers.run_step(fuse_decode_heads(head), *generate_inputs('OhemCELoss'))
    assert head.is_fused and 'loss_poly' in actual[0] and head.loss_decode.epsilon == 1
    seg_helpers.assert_same_step(actual, expected)


def test_custom_iou_loss_trains_and_requires_decoded_boxes(user_losses, tmp_path, torch_backend):
    cfg = _load_valid_config('mmdet::faster-rcnn_r50_fpn_1x_coco', DET_CONFIG, tmp_path)
    model = helpers.build_module(helpers.shrink_model_config(cfg.model))
    helpers.assert_trains(model.roi_head, helpers.run_detector_step(model))
    with pytest.raises(ValueError, match=r'CentredIoULoss is incompatible with.*reg_decoded_bbox'):
        helpers.build_roi_head(loss_bbox=dict(type=user_losses.CentredIoULoss))
