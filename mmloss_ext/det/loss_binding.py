"""Binds a loss to a loss attribute of a detection head."""

from torch import nn

from ..framework_bases import DetLoss
from ..integration.loss_spec import get_loss_family
from ..nn.base import Loss
from ..nn.classification import ClsOhemLoss
from .buffer_sync import register_buffer_sync
from .head_specs import find_incompatibilities, get_head_spec


def bind_loss(head: nn.Module, name: str, loss: Loss) -> None:
    """Applies the head's conventions to `loss`, or raises `ValueError` if it is incompatible."""
    spec = get_head_spec(head)
    if name in spec.loss_specs:
        spec.loss_specs[name].apply_defaults(loss)
    if messages := find_incompatibilities(head, name, loss, get_loss_family(loss)):
        raise ValueError(messages[0])
    if not isinstance(loss, DetLoss) or '.' in name or vars(loss).get('holder') == id(head):
        return
    vars(loss).update(
        holder=id(head),
        selects_anchors_by_loss=spec.selects_anchors_by_loss,
        mean_includes_ignored=name == 'loss_seg' and name in spec.loss_specs,
        avg_factor_counts_masks=name == 'loss_mask' and spec.avg_factor_counts_masks,
    )
    if isinstance(loss, ClsOhemLoss) and loss.background is None and name == 'loss_cls':
        loss.background = {'first': 0, 'last': vars(head).get('num_classes')}.get(spec.background)
    if 'momentum' in loss.OPTIONS:
        register_buffer_sync(loss, head)
