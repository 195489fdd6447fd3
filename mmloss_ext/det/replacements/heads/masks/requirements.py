"""What a chunked mask loss requires of a head. Each function raises `UnsupportedError`."""

import torch

from .....integration.specification import UnsupportedError
from .....integration.stock import inherits_method
from .....nn import MaskDiceLoss
from ..dense.requirements import get_loss


def require_inherited(head: torch.nn.Module, cls: type, *names: str) -> None:
    """`names` are methods of the stock class `cls` that the replacement does not call."""
    for name in names:
        if not inherits_method(head, cls, name):
            raise UnsupportedError(f'it overrides {name}')


def get_dice_loss(head: torch.nn.Module, reduction: str | None = None) -> MaskDiceLoss:
    """Return the loss that computes `loss_mask`. With `reduction=None`, it may have any."""
    loss = get_loss(head, 'loss_mask', reduction or getattr(head.loss_mask, 'reduction', 'mean'))
    if not isinstance(loss, MaskDiceLoss):
        raise UnsupportedError('its loss_mask is no Dice loss')
    return loss
