"""`accelerate` over mmseg's model zoo."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmseg.models.losses import CrossEntropyLoss

from mmloss_ext import accelerate
from mmloss_ext.check.config_tree import get_type_name
from mmloss_ext.config_lookup import get_config_directory
from mmloss_ext.seg.head_specs import get_head_spec, is_decode_head
from mmloss_ext.seg.patching import get_fused_losses
from tests import zoo
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import assert_same_step, build_head, build_module, run_step

OUTPUTS = {
    'DAHead': lambda z: (z, z.flip(1), z.flip(2)),
    'DDRHead': lambda z: (z, z.flip(1)),
    'EncHead': lambda z: (z, z.mean((2, 3))),
    'IterativeDecodeHead': lambda z: (z, z.flip(1)),
    'PIDHead': lambda z: (z, z.flip(1), z[:, :1] + 1),
}


def get_configuration_key(node):
    """Return all that a head's loss depends on. Channel counts of 3 and more are equivalent."""
    node = {**node.get('kernel_generate_head', node), 'type': node['type']}
    keys = 'type', 'loss_decode', 'loss_se_decode', 'sampler', 'ignore_index', 'align_corners'
    channels = node.get('out_channels') or node.get('num_classes', 3)
    return str([node.get(key) for key in keys]), min(channels, 3)


def is_fused_and_equal(node):
    if get_type_name(node) in (
        'VPDDepthHead',
        'SideAdapterCLIPHead',
        'MaskFormerHead',
        'Mask2FormerHead',
    ):
        return False
    stock_head = revert_sync_batchnorm(build_module(**node))
    for module in stock_head.modules():  # so that it is a real cut in a small batch
        for miner in module, getattr(module, 'sampler', None):
            if hasattr(miner, 'min_kept'):
                miner.min_kept = 100
    fused_head = accelerate(copy.deepcopy(stock_head))
    heads = [
        x for x in fused_head.modules() if is_decode_head(x) and not get_head_spec(x).inner_head
    ]
    if not all(hasattr(x, 'is_fused') and str not in map(type, get_fused_losses(x)) for x in heads):
        return False
    # The sizes share no factor and the corners are kept apart, so that no two pixels tie.
    logits, labels = create_pixel_inputs(0, 2, stock_head.out_channels, (9, 11), (16, 19))
    labels = labels.masked_fill(labels == 255, node.get('ignore_index', 255))
    losses = [x for x in stock_head.modules() if isinstance(x, CrossEntropyLoss)]
    if any(loss.class_weight for loss in losses):  # mmseg 1.2.2 would crash
        labels = labels % 255
    inputs = OUTPUTS.get(get_type_name(node), lambda z: z)(logits), labels
    assert_same_step(run_step(fused_head, *inputs), run_step(stock_head, *inputs))
    return True


@pytest.mark.sweep
def test_zoo_recipes_are_fused_and_equal_stock():
    outcomes, fused, skipped = {}, 0, Counter()
    for name, cfg in zoo.load_zoo_configs('mmseg').items():
        nodes = [node for key, node in zoo.list_heads(cfg.model) if 'kernel_' not in key]
        for node in nodes:
            if get_configuration_key(node) not in outcomes:
                with warnings.catch_warnings():
                    warnings.simplefilter('ignore')
                    outcomes[get_configuration_key(node)] = is_fused_and_equal(node)
        is_fully_fused = all(outcomes[get_configuration_key(node)] for node in nodes)
        fused += is_fully_fused
        skipped[name.partition('/')[0]] += not is_fully_fused
    recipe_count = len(zoo.load_zoo_configs('mmseg'))
    print(f'{fused} of {recipe_count} recipes, {len(outcomes)} configurations; not {+skipped}')
    assert fused >= 0.95 * recipe_count
    assert set(+skipped) == {'mask2former', 'maskformer', 'point_rend', 'san', 'vpd'}


POINTS = dict(type='PointHead', in_channels=[8], in_index=[0])
ENCODING = dict(type='EncHead', in_channels=[8, 8], in_index=[0, 1])


@pytest.mark.parametrize(
    ('loss', 'options', 'message'),
    [
        ('mmdet.ClsFocalLoss', {}, 'gets pixels'),
        ('EdgeOhemCELoss', POINTS, 'no edges'),
        ('HausdorffDTLoss', POINTS, 'no shapes'),
        (
            'OhemCELoss',
            ENCODING | dict(loss_se_decode=dict(type='SoftDiceLoss', use_sigmoid=False)),
            'use_sigmoid=True',
        ),
    ],
)
def test_rejects_incompatible_loss(loss, options, message):
    with pytest.raises(ValueError, match=message):
        build_head(loss, **options)


def test_encoding_head_sets_use_sigmoid():
    built = build_head('OhemCELoss', **ENCODING, loss_se_decode=dict(type='PixelCrossEntropyLoss'))
    logits, present = torch.randn(4, 3), torch.rand(4, 3).round().long()
    expected = CrossEntropyLoss(use_sigmoid=True, avg_non_ignore=True)(logits, present)
    torch.testing.assert_close(built.loss_se_decode(logits, present), expected)


def load_decode_head_config(name):
    return Config.fromfile(get_config_directory('mmseg') / name).model.decode_head


def test_side_adapter_accepts_plugin_loss_only_for_classes():
    node = load_decode_head_config('san/san-vit-b16_coco-stuff164k-640x640.py')
    for index, stock in enumerate(node.loss_decode):
        kept = {key: stock[key] for key in stock.keys() & {'loss_name', 'class_weight'}}
        losses = list(node.loss_decode)
        losses[index] = dict(type='PixelCrossEntropyLoss', **kept)
        if index:
            with pytest.raises(ValueError, match="named 'loss_cls_ce'"):
                build_module(**{**node, 'loss_decode': losses})
            continue
        scores, labels = torch.randn(9, len(stock.class_weight)), torch.arange(9) * 21
        actual = build_module(**{**node, 'loss_decode': losses}).loss_decode[0](scores, labels)
        torch.testing.assert_close(
            actual, build_module(**stock)(scores, labels) / stock.loss_weight
        )


def test_depth_head_rejects_plugin_loss():
    node = load_decode_head_config('vpd/vpd_sd_4xb8-25k_nyu-480x480.py')
    with pytest.raises(ValueError, match='predicts depth'):
        build_module(**{**node, 'loss_decode': dict(type='OhemCELoss')})
