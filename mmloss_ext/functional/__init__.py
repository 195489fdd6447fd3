"""Losses and mining as plain functions. This package depends only on torch.

A loss takes the options of its class in `mmloss_ext.nn`, but keeps no running statistics.
"""

from .. import nn
from ..nn.am_softmax import FunctionalAMSoftmaxLoss
from ..nn.pixel.mining import PixelMask
from .derive import wrap_centres_loss, wrap_det_loss, wrap_label_loss, wrap_pixel_loss
from .distance import distance_transform
from .nms import diou_nms
from .roi_mining import select_rois

pixel_cross_entropy = wrap_pixel_loss(nn.PixelCrossEntropyLoss, 'pixel_cross_entropy')
ohem_cross_entropy = wrap_pixel_loss(nn.OhemCELoss, 'ohem_cross_entropy')
edge_ohem_cross_entropy = wrap_pixel_loss(nn.EdgeOhemCELoss, 'edge_ohem_cross_entropy')
pixel_focal_loss = wrap_pixel_loss(nn.PixelFocalLoss, 'pixel_focal_loss')
self_adjusting_dice_loss = wrap_pixel_loss(nn.SelfAdjustingDiceLoss, 'self_adjusting_dice_loss')
pixel_ghm_loss = wrap_pixel_loss(nn.PixelGHMLoss, 'pixel_ghm_loss')
soft_dice_loss = wrap_pixel_loss(nn.SoftDiceLoss, 'soft_dice_loss')
lovasz_iou_loss = wrap_pixel_loss(nn.LovaszIoULoss, 'lovasz_iou_loss')
boundary_distance_loss = wrap_pixel_loss(nn.BoundaryDistanceLoss, 'boundary_distance_loss')
hausdorff_dt_loss = wrap_pixel_loss(nn.HausdorffDTLoss, 'hausdorff_dt_loss')
centreline_dice_loss = wrap_pixel_loss(nn.CentrelineDiceLoss, 'centreline_dice_loss')
hard_pixel_mask = wrap_label_loss(PixelMask, 'hard_pixel_mask')

box_iou_loss = wrap_det_loss(nn.BoxIoULoss, 'box_iou_loss')
box_coord_loss = wrap_det_loss(nn.BoxCoordLoss, 'box_coord_loss')
cls_cross_entropy = wrap_det_loss(nn.ClsCrossEntropyLoss, 'cls_cross_entropy')
cls_focal_loss = wrap_det_loss(nn.ClsFocalLoss, 'cls_focal_loss')
cls_ohem_loss = wrap_det_loss(nn.ClsOhemLoss, 'cls_ohem_loss')
cls_ghm_loss = wrap_det_loss(nn.ClsGHMLoss, 'cls_ghm_loss')
cls_quality_focal_loss = wrap_det_loss(nn.ClsQualityFocalLoss, 'cls_quality_focal_loss')
cls_varifocal_loss = wrap_det_loss(nn.ClsVarifocalLoss, 'cls_varifocal_loss')
cls_mal_loss = wrap_det_loss(nn.ClsMALLoss, 'cls_mal_loss')
cls_gaussian_focal_loss = wrap_det_loss(nn.ClsGaussianFocalLoss, 'cls_gaussian_focal_loss')
box_distribution_focal_loss = wrap_det_loss(
    nn.BoxDistributionFocalLoss, 'box_distribution_focal_loss'
)
mask_dice_loss = wrap_det_loss(nn.MaskDiceLoss, 'mask_dice_loss')

batch_hard_triplet_loss = wrap_label_loss(nn.BatchHardTripletLoss, 'batch_hard_triplet_loss')
am_softmax_loss = wrap_centres_loss(FunctionalAMSoftmaxLoss, 'am_softmax_loss')

__all__ = [
    'am_softmax_loss',
    'batch_hard_triplet_loss',
    'boundary_distance_loss',
    'box_coord_loss',
    'box_distribution_focal_loss',
    'box_iou_loss',
    'centreline_dice_loss',
    'cls_cross_entropy',
    'cls_focal_loss',
    'cls_gaussian_focal_loss',
    'cls_ghm_loss',
    'cls_mal_loss',
    'cls_ohem_loss',
    'cls_quality_focal_loss',
    'cls_varifocal_loss',
    'diou_nms',
    'distance_transform',
    'edge_ohem_cross_entropy',
    'hard_pixel_mask',
    'hausdorff_dt_loss',
    'lovasz_iou_loss',
    'mask_dice_loss',
    'ohem_cross_entropy',
    'pixel_cross_entropy',
    'pixel_focal_loss',
    'pixel_ghm_loss',
    'select_rois',
    'self_adjusting_dice_loss',
    'soft_dice_loss',
]
