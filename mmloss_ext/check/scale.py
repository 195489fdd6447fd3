"""Compares the magnitude of a loss with that of the head's stock loss, on the same inputs."""

import inspect
from collections.abc import Iterator

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from ..det.head_specs import get_head_spec
from ..integration.loss_spec import get_loss_family
from ..integration.stock import is_stock_class
from ..nn.pixel.shape import DistanceLoss
from .config_tree import get_option_name, get_package_name, get_type_name
from .det_losses import STOCK_IOU_LOSSES
from .dry_run import Call, DryRun
from .findings import Finding, make_warning

_MAX_SCALE_RATIO = 30  # all stock configs are within this factor


def get_default_config(head: object, attribute: str) -> dict:
    """The default value of a loss option in the constructors of `head`, or an empty dict."""
    for cls in type(head).__mro__:
        parameter = inspect.signature(cls.__init__).parameters.get(attribute)  # type: ignore[misc]
        if parameter and isinstance(parameter.default, dict):
            # mmseg's MaskFormerHead inherits defaults that name mmdet's losses.
            scope = {'_scope_': get_package_name(cls)} if is_stock_class(cls) else {}
            return {**parameter.default, **scope}
    return {}


def _list_reference_configs(head: nn.Module, attribute: str, loss: nn.Module) -> list[dict]:
    """The head's default loss, or the losses that stock configs use for this loss family."""
    reference = get_default_config(head, attribute)
    if not reference:
        return []
    head_spec = get_head_spec(head)
    is_iou = get_loss_family(loss) == 'iou' or type(loss).__name__ in STOCK_IOU_LOSSES
    if is_iou and get_type_name(reference) not in STOCK_IOU_LOSSES:
        reference = {'type': 'mmdet.GIoULoss'}
    if attribute == 'loss_cls' and head_spec.uses_focal_loss and getattr(loss, 'use_sigmoid', None):
        reference = {'type': 'mmdet.FocalLoss', 'use_sigmoid': True}
    references = [reference]
    if get_type_name(reference) == 'SmoothL1Loss':
        references.append({'type': 'mmdet.L1Loss'})
    if loss_spec := head_spec.loss_specs.get(attribute):
        return [{**node, **loss_spec.defaults, **loss_spec.required_options} for node in references]
    return references


def _sum_loss(loss: Tensor | dict) -> float:
    return sum(map(_sum_loss, loss.values())) if isinstance(loss, dict) else loss.sum().item()


@torch.no_grad()
def _compute_scale_ratio(calls: list[Call], reference_cfg: dict) -> float:
    """The summed results of `calls` over those of the reference loss. 1 if it is undefined."""
    try:
        reference = MODELS.build(reference_cfg)
        reference_sum = sum(_sum_loss(reference(*call.args, **call.kwargs)) for call in calls)
    except Exception:  # the reference loss rejects these arguments, which is no config error
        return 1
    loss_sum = sum(_sum_loss(call.result) for call in calls)
    return abs(loss_sum / reference_sum) if loss_sum and reference_sum else 1


def check_loss_scale(dry_run: DryRun, key: str, calls: list[Call]) -> Iterator[Finding]:
    """A distance loss is exempt: its magnitude depends on the shapes, which are synthetic."""
    head = dry_run.get_parent(key)
    loss = dry_run.modules.get(key)
    if not head or not loss or isinstance(loss, DistanceLoss):
        return
    references = _list_reference_configs(head, get_option_name(key), loss)
    ratios = [_compute_scale_ratio(calls, reference) for reference in references]
    if ratios and (min(ratios) > _MAX_SCALE_RATIO or max(ratios) < 1 / _MAX_SCALE_RATIO):
        yield make_warning(
            key,
            f'the loss is {ratios[0]:.2g} times the value of {get_type_name(references[0])}, the '
            'stock loss for this option, on the same inputs. Check loss_weight and reduction.',
        )
