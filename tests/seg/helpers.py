from pathlib import Path

import torch
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

import mmloss_ext.seg

ROOT = Path(__file__).parents[2]
PRINT_LOG = 'mmloss_ext.integration.patching.print_log'
LOSS_NAMES = [name for name in mmloss_ext.seg.__all__ if name.endswith('Loss')]
SHAPE_LOSSES = ['BoundaryDistanceLoss', 'CentrelineDiceLoss', 'HausdorffDTLoss']
LOCAL_LOSSES = [name for name in LOSS_NAMES if name not in SHAPE_LOSSES]


def build_module(**config):
    with DefaultScope.overwrite_default_scope('mmseg'):
        return MODELS.build(config)


def build_head(*losses, type='FCNHead', **options):
    losses = [{'type': loss} if isinstance(loss, str) else loss for loss in losses]
    defaults = {'in_channels': 8, 'channels': 4, 'num_classes': 3, 'dropout_ratio': 0}
    return build_module(type=type, loss_decode=losses, **defaults | options)


def make_data_samples(labels):
    return [
        SegDataSample(
            gt_sem_seg=PixelData(data=image[None]),
            gt_edge_map=PixelData(data=(image[None] == 1).long()),
        )
        for image in labels
    ]


def sum_losses(results):
    return sum(value for name, value in results.items() if 'loss' in name)


def run_step(decode_head, logits, labels):
    """Return a head's results and their gradient. `logits` is a tensor or a tuple of them."""
    is_tuple = isinstance(logits, tuple)
    leaves = [x.detach().requires_grad_() for x in (logits if is_tuple else [logits])]
    results = decode_head.loss_by_feat(
        tuple(leaves) if is_tuple else leaves[0], make_data_samples(labels)
    )
    return results, torch.autograd.grad(sum_losses(results), leaves)


def assert_same_step(actual, expected, rtol=1e-4, atol=1e-6):
    assert actual[0].keys() == expected[0].keys()
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)
