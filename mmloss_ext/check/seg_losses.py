"""Rules for the compatibility of a decode head and its losses."""

from collections.abc import Iterator, Mapping, Sized

from mmengine.model import BaseModule
from torch import nn

from ..nn.pixel.base import PixelLoss
from ..seg.head_specs import get_head_spec, get_losses
from .config_tree import is_stock, list_entries
from .findings import Finding, make_error

KeyedLosses = list[tuple[str, nn.Module]]


def list_keyed_losses(key: str, node: dict, head: BaseModule) -> KeyedLosses:
    """The losses of `head`, each with its config key."""
    keys = [loss_key for loss_key, _ in list_entries(f'{key}.loss_decode', node.get('loss_decode'))]
    return list(zip(keys or [f'{key}.loss_decode'], get_losses(head), strict=False))


def has_known_loss_arguments(head: BaseModule) -> bool:
    head_spec = get_head_spec(head)
    return head_spec.is_fusable and head_spec.is_known


def check_lengths(key: str, options: Mapping, head: object, class_count: int) -> Iterator[Finding]:
    for name in 'class_weight', 'alpha':
        values = options.get(name)
        if isinstance(values, Sized) and not isinstance(values, str) and len(values) != class_count:
            yield make_error(
                f'{key}.{name}',
                f'{name} has {len(values)} values, but {type(head).__name__} expects '
                f'{class_count}. Pass one value per class, in label order.',
            )


def _check_plugin_loss(key: str, loss: PixelLoss, head: BaseModule) -> Iterator[Finding]:
    yield from check_lengths(key, loss.explicit_options, head, max(head.out_channels, 2))
    try:
        loss.check_head_options(head.ignore_index, loss.align_corners)
    except ValueError as error:
        yield make_error(f'{key}.ignore_index', str(error))


def _check_stock_loss(key: str, loss: nn.Module, head: BaseModule) -> Iterator[Finding]:
    """Reports the defects that its specification lists. A subclass may have fixed them."""
    from ..seg.replacements.components import LOSS_SPECS, CallContext

    if type(loss) not in LOSS_SPECS:
        return
    if not (is_stock(loss, 'CrossEntropyLoss') and loss.use_sigmoid):
        yield from check_lengths(key, vars(loss), head, head.out_channels)
    context = CallContext(head.out_channels, head.ignore_index, True, head.sampler is not None)
    for condition in LOSS_SPECS[type(loss)].skip_conditions:
        if (defect := condition.defect) and condition.is_met(loss, context):
            option_key = f'{key}.{defect.option}' if defect.option else key
            yield Finding(option_key, defect.message.format(context=context), defect.is_error)


def _check_loss_names(losses: KeyedLosses, head: BaseModule) -> Iterator[Finding]:
    seen_names = set()
    for key, loss in losses:
        name = getattr(loss, 'loss_name', None)
        if not isinstance(name, str):
            problem = f'{type(loss).__name__} has no loss_name, which {type(head).__name__} reads.'
            yield make_error(key, f'{problem} Use a loss that is written for mmseg.')
        elif 'loss' not in name:
            yield make_error(
                f'{key}.loss_name',
                f"loss_name={name!r} does not contain 'loss', so mmengine logs the value but "
                f"excludes it from the total. Use 'loss_{name.lower().removeprefix('loss_')}'.",
            )
        elif name in seen_names and is_stock(head, 'PointHead'):
            problem = f'PointHead keeps only the last loss with loss_name={name!r}.'
            yield make_error(f'{key}.loss_name', f'{problem} Make each loss_name unique.')
        seen_names.add(name)


def check_decode_losses(key: str, node: dict, head: BaseModule) -> Iterator[Finding]:
    losses = list_keyed_losses(key, node, head)
    head_spec = get_head_spec(head)
    if (head_spec.calls_sampler and head_spec.is_known) or is_stock(head, 'PointHead'):
        yield from _check_loss_names(losses, head)  # other heads do not read loss_name
    elif not has_known_loss_arguments(head):
        return
    for index, (loss_key, loss) in enumerate(losses):
        if index == head_spec.edge_loss_index:
            continue  # that loss gets one channel of edge logits
        if isinstance(loss, PixelLoss):
            yield from _check_plugin_loss(loss_key, loss, head)
        else:
            yield from _check_stock_loss(loss_key, loss, head)
