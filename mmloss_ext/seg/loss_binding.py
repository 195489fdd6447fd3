"""Binds a loss to a loss attribute of an mmseg decode head."""

from torch import nn

from ..integration.loss_spec import format_incompatibility, get_loss_family
from ..nn.base import Loss
from .head_specs import LOSS_SPECS, get_head_spec, is_decode_head
from .patching import fuse_on_first_step


def bind_loss(head: nn.Module, name: str, loss: Loss) -> None:
    """Applies the head's conventions to `loss`, or raises `ValueError` if it is incompatible."""
    if name not in LOSS_SPECS or not is_decode_head(head):
        return
    spec = get_head_spec(head)
    LOSS_SPECS[name].apply_defaults(loss)
    reason = next(LOSS_SPECS[name].find_violations(name, loss, get_loss_family(loss)), None)
    if reason := reason or (spec.find_incompatibility(loss) if spec.is_known else None):
        raise ValueError(format_incompatibility(loss, head, reason))
    if loss.use_sigmoid and spec.is_fusable and spec.is_known and name == 'loss_decode':
        fuse_on_first_step(head, always=False)
