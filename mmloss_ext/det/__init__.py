"""The losses, assigners, samplers and hooks for MMDetection."""

from ..hooks import FusedLossHook
from ..integration.loss_spec import LOSS_BINDERS
from .assigners.dynamic_k import FusedDynamicSoftLabelAssigner, FusedSimOTAAssigner
from .assigners.max_iou import FusedMaxIoUAssigner
from .assigners.top_k import FusedATSSAssigner, FusedTaskAlignedAssigner
from .ignore_regions import LoadIgnoreRegions
from .loss_binding import bind_loss
from .losses import (
    AlphaIoULoss,
    AMSoftmaxLoss,
    BatchHardTripletLoss,
    BoxCoordLoss,
    BoxDistributionFocalLoss,
    BoxIoULoss,
    ClsCrossEntropyLoss,
    ClsFocalLoss,
    ClsGaussianFocalLoss,
    ClsGHMLoss,
    ClsMALLoss,
    ClsOhemLoss,
    ClsQualityFocalLoss,
    ClsVarifocalLoss,
    EfficientIoULoss,
    FocalEIoULoss,
    MaskDiceLoss,
)
from .matching import BoxIoUCost, BoxOverlaps
from .reid_head import EmbeddingReIDHead
from .samplers import HardRoISampler
from .sharding import ShardCentresHook
from .stratified_sampler import StratifiedHardRoISampler

__all__ = [
    'AMSoftmaxLoss',
    'AlphaIoULoss',
    'BatchHardTripletLoss',
    'BoxCoordLoss',
    'BoxDistributionFocalLoss',
    'BoxIoUCost',
    'BoxIoULoss',
    'BoxOverlaps',
    'ClsCrossEntropyLoss',
    'ClsFocalLoss',
    'ClsGHMLoss',
    'ClsGaussianFocalLoss',
    'ClsMALLoss',
    'ClsOhemLoss',
    'ClsQualityFocalLoss',
    'ClsVarifocalLoss',
    'EfficientIoULoss',
    'EmbeddingReIDHead',
    'FocalEIoULoss',
    'FusedATSSAssigner',
    'FusedDynamicSoftLabelAssigner',
    'FusedLossHook',
    'FusedMaxIoUAssigner',
    'FusedSimOTAAssigner',
    'FusedTaskAlignedAssigner',
    'HardRoISampler',
    'LoadIgnoreRegions',
    'MaskDiceLoss',
    'ShardCentresHook',
    'StratifiedHardRoISampler',
]

LOSS_BINDERS.append(bind_loss)
