"""Rules for the compatibility of a detection head and its losses."""

from collections.abc import Iterator

import torch
from mmengine.model import BaseModule

from ..det.head_specs import find_incompatibilities, get_head_spec
from ..integration.stock import is_stock_class
from ..nn.classification import ClassificationLoss
from .config_tree import is_stock
from .findings import Finding, make_error

STOCK_IOU_LOSSES = [f'{kind}IoULoss' for kind in ('', 'Bounded', 'G', 'D', 'C', 'E', 'S')]
_SIGMOID_ALTERNATIVES = {'FocalLoss': 'ClsFocalLoss', 'GHMC': 'ClsGHMLoss'}


def _find_activation_mismatch(loss: BaseModule, head: BaseModule) -> str | None:
    """Why the head would predict with another activation than a stock `loss_cls` trains."""
    name = type(loss).__name__
    uses_custom_activation = get_head_spec(head).uses_custom_activation
    if not is_stock_class(type(loss)) or not getattr(loss, 'use_sigmoid', False):
        return None
    if uses_custom_activation and is_stock(loss, 'FocalCustomLoss'):
        return f'with {name}, a RoI head never detects its last class. Use ClsFocalLoss.'
    if getattr(loss, 'custom_cls_channels', False):
        return None
    for problem in find_incompatibilities(head, 'loss_cls', loss, 'class'):
        if 'use_sigmoid' in problem:
            return problem
    if not uses_custom_activation:
        return None
    return (
        f'{name} has use_sigmoid=True, but {type(head).__name__} predicts by softmax. Use '
        f'{_SIGMOID_ALTERNATIVES.get(name, "ClsCrossEntropyLoss")} with use_sigmoid=True, which '
        'also switches the prediction to sigmoid.'
    )


def _get_score_count(head: BaseModule) -> int | None:
    if not get_head_spec(head).background:
        return getattr(head, 'cls_out_channels', None)
    return getattr(getattr(head, 'fc_cls', None), 'out_features', head.num_classes + 1)


def _check_weight_file(key: str, loss: BaseModule, head: BaseModule) -> Iterator[Finding]:
    """mmdet's losses read no file, and a MaskFormer head reads `class_weight` from the config."""
    for reader in head, loss:
        path = getattr(reader, 'class_weight', None)
        if isinstance(path, str) and is_stock_class(type(reader)):
            problem = f'{type(reader).__name__} cannot read class_weight={path!r} from a file.'
            yield make_error(f'{key}.class_weight', f'{problem} Write the weights as a list.')
            return


def _check_per_class_options(key: str, loss: BaseModule, head: BaseModule) -> Iterator[Finding]:
    if not isinstance(loss, ClassificationLoss) and not is_stock(loss, 'CrossEntropyLoss'):
        return
    score_count = _get_score_count(head)
    for name in 'class_weight', 'alpha':
        values = getattr(loss, name, None)
        shape = () if values is None or isinstance(values, str) else torch.as_tensor(values).shape
        broadcasts = shape == (1,) and loss.use_sigmoid and is_stock_class(type(loss))
        if score_count and len(shape) == 1 and shape[0] != score_count and not broadcasts:
            background = ', with the background last' if score_count > head.num_classes else ''
            message = (
                f'{name} has {shape[0]} values, but {type(head).__name__} has {score_count} '
                f'scores. Pass one value per class{background}.'
            )
            yield Finding(f'{key}.{name}', message, is_fault=is_stock_class(type(head)))


def find_iou_incompatibility(head: BaseModule, attribute: str, loss: object) -> str | None:
    """Why `loss`, if it is a stock IoU loss, cannot work as this attribute of `head`."""
    if not is_stock(loss, *STOCK_IOU_LOSSES):
        return None
    return next(iter(find_incompatibilities(head, attribute, loss, 'iou')), None)


def check_detection_losses(key: str, head: BaseModule) -> Iterator[Finding]:
    """A third-party head may decode or score differently, so an incompatibility only warns."""
    is_stock_head = is_stock_class(type(head))
    for name, loss in head.named_children():
        loss_key = f'{key}.{name}'
        loss_spec = get_head_spec(head).loss_specs.get(name)
        if loss_spec and not loss_spec.families:
            continue  # the head never calls this loss
        if is_stock(loss, 'SIoULoss') and not loss.neg_gamma:
            yield make_error(
                f'{loss_key}.neg_gamma',
                'with neg_gamma=False, the distance cost of SIoULoss has the wrong sign and repels '
                "distant boxes. Set neg_gamma=True, or use BoxIoULoss with kind='siou'.",
            )
        if problem := find_iou_incompatibility(head, name, loss):
            yield Finding(key, problem, is_fault=is_stock_head)
        if name == 'loss_cls':
            if problem := _find_activation_mismatch(loss, head):
                yield Finding(loss_key, problem, is_fault=is_stock_head)
            yield from _check_weight_file(loss_key, loss, head)
            yield from _check_per_class_options(loss_key, loss, head)
