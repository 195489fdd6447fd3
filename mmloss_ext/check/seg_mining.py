"""Rules that detect pixel mining without effect in a decode head."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mmengine.config import Config
from mmengine.model import BaseModule
from mmengine.registry import TRANSFORMS
from torch import nn

from ..integration.specification import UnsupportedError
from ..nn.pixel.mining import PixelMining
from ..seg.sampler import get_sampler_unsupported_reason
from .config_tree import (
    get_option_name,
    get_type_name,
    is_known_class,
    is_stock,
    resolve_class,
    walk_config,
)
from .findings import Finding, make_error, make_warning
from .seg_losses import KeyedLosses, check_lengths, has_known_loss_arguments, list_keyed_losses

_ENLARGING_TRANSFORM = re.compile('Resize|Scale|Mosaic|Albu|Affine')


def _get_pixel_count_after(transform: object, pixel_count: float) -> float:
    """The upper bound on the pixels of an image after `transform`, given that before it."""
    if not isinstance(transform, dict) or not is_known_class(resolve_class(transform, TRANSFORMS)):
        return math.inf
    name = get_type_name(transform)
    size = transform.get('crop_size' if name == 'RandomCrop' else 'scale')
    if name in ('RandomCrop', 'Resize') and size:
        return size**2 if isinstance(size, int) else math.prod(size)
    return math.inf if _ENLARGING_TRANSFORM.search(str(transform)) else pixel_count


def _get_max_pixel_count(cfg: Config) -> float:
    """The upper bound on the pixels of a training image. Infinite if the config implies none."""
    pixel_counts = []
    for key, node in walk_config('train_dataloader', cfg.get('train_dataloader')):
        if get_option_name(key) in ('dataset', 'datasets') and node.get('pipeline'):
            pixel_count = math.inf
            for transform in node['pipeline']:
                pixel_count = _get_pixel_count_after(transform, pixel_count)
            pixel_counts.append(pixel_count)
            if 'dataset' in node:  # a wrapper's pipeline runs last
                break
    return max(pixel_counts, default=math.inf)


def _check_min_kept(key: str, miner: Any, cfg: Config) -> Iterator[Finding]:
    """`miner` is a loss or a sampler, stock or not."""
    if is_stock(miner, 'OHEMPixelSampler', 'OhemCrossEntropy'):
        is_per_batch = is_stock(miner, 'OhemCrossEntropy')
    elif isinstance(miner, PixelMining) and not getattr(miner, 'edge_radius', 0):
        is_per_batch = miner.min_kept_per == 'batch'
        if isinstance(miner.min_kept, float) and miner.min_kept == 1:
            problem = 'min_kept=1.0 is a fraction, so every pixel is kept.'
            yield make_warning(f'{key}.min_kept', f'{problem} Use a smaller one, such as 0.0625.')
    else:
        return
    pixel_count = _get_max_pixel_count(cfg)
    if is_per_batch and pixel_count < math.inf:
        pixel_count *= cfg.train_dataloader.get('batch_size', 1)
    if miner.min_kept >= pixel_count:
        yield make_error(
            f'{key}.min_kept',
            f'min_kept={miner.min_kept}, but a training {"batch" if is_per_batch else "crop"} has '
            f'{pixel_count} pixels, so all are kept. Reduce it: 1/16 would be {pixel_count // 16}.',
        )


def _find_weighted_alternative(loss: nn.Module, head: BaseModule) -> str | None:
    """The loss to use instead, if `loss` is a stock loss that ignores a sampler's weights."""
    from ..seg.replacements.components import LOSS_SPECS, UNWEIGHTED_LOSSES, CallContext

    if type(loss) not in LOSS_SPECS:
        return None
    context = CallContext(head.out_channels, head.ignore_index, True, True)
    with suppress(UnsupportedError):
        replacement = LOSS_SPECS[type(loss)].factory(loss, context)
        if isinstance(replacement, UNWEIGHTED_LOSSES):
            public_name = type(replacement).__bases__[0].__name__
            kind = replacement.explicit_options.get('kind')
            return f'{public_name} with {kind=}' if kind else public_name
    return None


def _check_sampler_weights(losses: KeyedLosses, head: BaseModule) -> Iterator[Finding]:
    """It is an error if no loss uses the sampler's weights."""
    alternatives = [_find_weighted_alternative(loss, head) for _, loss in losses]
    for (key, loss), alternative in zip(losses, alternatives, strict=True):
        if alternative:
            message = f"{type(loss).__name__} ignores the sampler's weights. Use {alternative}."
            yield Finding(key, message, is_fault=all(alternatives))


def check_pixel_mining(key: str, node: dict, head: BaseModule, cfg: Config) -> Iterator[Finding]:
    sampler_key = f'{key}.sampler'
    if getattr(head, 'sampler', None) and (problem := get_sampler_unsupported_reason(head)):
        yield make_error(sampler_key, problem)
    if not has_known_loss_arguments(head):
        return
    losses = list_keyed_losses(key, node, head)
    for miner_key, miner in *losses, (sampler_key, head.sampler):
        yield from _check_min_kept(miner_key, miner, cfg)
    if head.sampler is None:
        return
    yield from _check_sampler_weights(losses, head)
    if isinstance(head.sampler, PixelMining):
        class_count = max(head.out_channels, 2)
        yield from check_lengths(sampler_key, head.sampler.explicit_options, head, class_count)
