"""The losses of `mmloss_ext.nn` with the `loss_name` that an mmseg head reads."""

from .. import nn
from ..core.options import option
from ..framework_bases import LOSS_NAME_DOC


class PixelCrossEntropyLoss(nn.PixelCrossEntropyLoss):
    loss_name: str = option('loss_ce', LOSS_NAME_DOC)


class OhemCELoss(nn.OhemCELoss):
    loss_name: str = option('loss_ohem', LOSS_NAME_DOC)


class EdgeOhemCELoss(OhemCELoss, nn.EdgeOhemCELoss):
    loss_name = 'loss_edge_ohem'


class PixelFocalLoss(nn.PixelFocalLoss):
    loss_name: str = option('loss_focal', LOSS_NAME_DOC)


class SoftDiceLoss(nn.SoftDiceLoss):
    loss_name: str = option('loss_dice', LOSS_NAME_DOC)


class SelfAdjustingDiceLoss(nn.SelfAdjustingDiceLoss):
    loss_name: str = option('loss_dsc', LOSS_NAME_DOC)


class LovaszIoULoss(nn.LovaszIoULoss):
    loss_name: str = option('loss_lovasz', LOSS_NAME_DOC)


class PixelGHMLoss(nn.PixelGHMLoss):
    loss_name: str = option('loss_ghm', LOSS_NAME_DOC)


class BoundaryDistanceLoss(nn.BoundaryDistanceLoss):
    loss_name: str = option('loss_distance', LOSS_NAME_DOC)


class HausdorffDTLoss(nn.HausdorffDTLoss):
    loss_name: str = option('loss_hausdorff', LOSS_NAME_DOC)


class CentrelineDiceLoss(nn.CentrelineDiceLoss):
    loss_name: str = option('loss_cldice', LOSS_NAME_DOC)
