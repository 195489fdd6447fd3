"""Every loss as a `torch.nn.Module`. This package depends only on torch."""

from ..core.schedules import Schedule
from .am_softmax import AMSoftmaxLoss
from .box_coord import BoxCoordLoss
from .box_distribution import BoxDistributionFocalLoss
from .box_iou import AlphaIoULoss, BoxIoULoss, EfficientIoULoss, FocalEIoULoss
from .classification import ClsCrossEntropyLoss, ClsFocalLoss, ClsGHMLoss, ClsOhemLoss
from .heat_map import ClsGaussianFocalLoss
from .mask_dice import MaskDiceLoss
from .pixel.lovasz import LovaszIoULoss
from .pixel.mining import EdgeOhemCELoss, OhemCELoss
from .pixel.pointwise import (
    PixelCrossEntropyLoss,
    PixelFocalLoss,
    PixelGHMLoss,
    SelfAdjustingDiceLoss,
)
from .pixel.region import SoftDiceLoss
from .pixel.shape import BoundaryDistanceLoss, CentrelineDiceLoss, HausdorffDTLoss
from .quality import ClsMALLoss, ClsQualityFocalLoss, ClsVarifocalLoss
from .triplet import BatchHardTripletLoss

__all__ = [
    'AMSoftmaxLoss',
    'AlphaIoULoss',
    'BatchHardTripletLoss',
    'BoundaryDistanceLoss',
    'BoxCoordLoss',
    'BoxDistributionFocalLoss',
    'BoxIoULoss',
    'CentrelineDiceLoss',
    'ClsCrossEntropyLoss',
    'ClsFocalLoss',
    'ClsGHMLoss',
    'ClsGaussianFocalLoss',
    'ClsMALLoss',
    'ClsOhemLoss',
    'ClsQualityFocalLoss',
    'ClsVarifocalLoss',
    'EdgeOhemCELoss',
    'EfficientIoULoss',
    'FocalEIoULoss',
    'HausdorffDTLoss',
    'LovaszIoULoss',
    'MaskDiceLoss',
    'OhemCELoss',
    'PixelCrossEntropyLoss',
    'PixelFocalLoss',
    'PixelGHMLoss',
    'Schedule',
    'SelfAdjustingDiceLoss',
    'SoftDiceLoss',
]
