"""The properties of a loss that decide whether one call may replace several."""

import torch

from ... import nn
from ...integration.patching import get_unpatched_class
from ...nn.classification import ClassificationLoss
from .formulas import StockIoULoss

_HOOK_KINDS = 'forward_pre', 'forward', 'backward_pre', 'backward'


def is_plugin_component(component: object) -> bool:
    """Whether its class is one of mmloss_ext's, and not a user's subclass."""
    return get_unpatched_class(component).__module__.startswith('mmloss_ext.')


def is_row_wise(loss: object) -> bool:
    """Whether the loss of a row is independent of the other rows of a call, and of other calls."""
    if isinstance(loss, nn.ClsOhemLoss | nn.ClsGHMLoss):
        return False
    if isinstance(loss, nn.BoxCoordLoss):
        return loss.kind != 'ghm'
    if isinstance(loss, nn.BoxIoULoss):
        is_normalized = loss.focal_normalize and loss.is_enabled('focal_gamma')
        return not (is_normalized or loss.has_outlier_gain())
    classes = ClassificationLoss, nn.BoxDistributionFocalLoss, StockIoULoss, nn.MaskDiceLoss
    return isinstance(loss, classes) and not vars(loss).get('use_mask')


def has_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module).get(f'_{kind}_hooks') for kind in _HOOK_KINDS)
