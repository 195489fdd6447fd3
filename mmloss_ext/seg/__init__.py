"""The losses, sampler and hook for MMSegmentation."""

from ..hooks import FusedLossHook
from ..integration.loss_spec import LOSS_BINDERS
from .loss_binding import bind_loss
from .losses import (
    BoundaryDistanceLoss,
    CentrelineDiceLoss,
    EdgeOhemCELoss,
    HausdorffDTLoss,
    LovaszIoULoss,
    OhemCELoss,
    PixelCrossEntropyLoss,
    PixelFocalLoss,
    PixelGHMLoss,
    SelfAdjustingDiceLoss,
    SoftDiceLoss,
)
from .multi_label import LabelsToChannels, MultiLabelIoUMetric
from .patching import fuse_decode_heads
from .sampler import HardPixelSampler

__all__ = [
    'BoundaryDistanceLoss',
    'CentrelineDiceLoss',
    'EdgeOhemCELoss',
    'FusedLossHook',
    'HardPixelSampler',
    'HausdorffDTLoss',
    'LabelsToChannels',
    'LovaszIoULoss',
    'MultiLabelIoUMetric',
    'OhemCELoss',
    'PixelCrossEntropyLoss',
    'PixelFocalLoss',
    'PixelGHMLoss',
    'SelfAdjustingDiceLoss',
    'SoftDiceLoss',
    'fuse_decode_heads',
]

LOSS_BINDERS.append(bind_loss)
