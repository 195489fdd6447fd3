"""The specifications of mmseg's losses and its sampler.

A stock module stays in its head. Its attributes are read at each step, so a change takes effect.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from mmseg.models import losses
from mmseg.structures import OHEMPixelSampler
from torch import Tensor

from ... import nn, ops
from ...core.pixel_batch import PixelBatch
from ...integration import specification
from ...integration.source_verification import StockCode
from ...integration.specification import Defect, ReplacementSpec, SkipCondition, has_criterion
from ...nn.pixel.base import PixelLoss, PixelMeanLoss
from ..head_specs import get_losses
from . import formulas

Spec = ReplacementSpec[PixelLoss]
UNWEIGHTED_LOSSES = formulas.Tversky, formulas.Lovasz  # stock ignores a sampler's weights


class CallContext(NamedTuple):
    """What a loss's value and speed depend on, apart from its options."""

    num_channels: int
    ignore_index: int
    is_fused_backend: bool
    has_sampler: bool


class _StockLoss(Protocol):
    loss_weight: float


def _construct(
    cls: type[PixelLoss], loss: _StockLoss, scale: float = 1, **options: object
) -> PixelLoss:
    return specification.construct_replacement(cls, loss_weight=scale * loss.loss_weight, **options)


def _replace_cross_entropy(loss: losses.CrossEntropyLoss, context: CallContext) -> PixelLoss:
    weights = loss.class_weight
    is_weighted_softmax = weights is not None and not loss.use_sigmoid
    divisor = 'valid' if loss.avg_non_ignore or is_weighted_softmax else 'all'
    construct = partial(_construct, loss=loss, reduction=loss.reduction, divisor=divisor)
    if not loss.use_sigmoid:
        return construct(nn.PixelCrossEntropyLoss, class_weight=weights)
    if context.num_channels == 1:
        if weights is not None:  # that of the positives
            weights = (1, *weights) if np.ndim(weights) else (1, weights)
        return construct(formulas.BinaryCrossEntropy, class_weight=weights)
    scale = context.num_channels if loss.reduction == 'sum' else 1
    return construct(nn.PixelCrossEntropyLoss, scale=scale, use_sigmoid=True)


def _replace_ohem(loss: losses.OhemCrossEntropy, context: CallContext) -> PixelLoss:
    mining = {'thresh': loss.thresh, 'min_kept': loss.min_kept, 'divisor': 'kept'}
    return _construct(formulas.OhemCrossEntropy, loss, class_weight=loss.class_weight, **mining)


def _replace_focal(loss: losses.FocalLoss, context: CallContext) -> PixelLoss:
    alpha, weights = loss.alpha, loss.class_weight
    if context.num_channels == 1:
        alpha = alpha[0] if isinstance(alpha, list | tuple) else alpha
        weights = None if weights is None else (*weights, *weights)
    scale = 1 if loss.reduction == 'sum' else 1 / context.num_channels
    construct = partial(_construct, nn.PixelFocalLoss, loss, scale, use_sigmoid=True, divisor='all')
    return construct(gamma=loss.gamma, alpha=alpha, class_weight=weights, reduction=loss.reduction)


def _replace_dice(loss: losses.DiceLoss, context: CallContext) -> PixelLoss:
    activation = ('sigmoid' if loss.use_sigmoid else 'softmax') if loss.activate else 'none'
    options = {'naive': bool(loss.naive_dice), 'eps': loss.eps, 'summed': loss.reduction == 'sum'}
    return _construct(formulas.Dice, loss, activation=activation, **options)


def _replace_tversky(loss: losses.TverskyLoss, context: CallContext) -> PixelLoss:
    construct = partial(_construct, formulas.Tversky, loss, kind='tversky', smooth=loss.smooth)
    return construct(fp_weight=loss.alpha, fn_weight=loss.beta, class_weight=loss.class_weight)


def _replace_lovasz(loss: losses.LovaszLoss, context: CallContext) -> PixelLoss:
    per_image = bool(loss.per_image)
    options = {'per_image': per_image, 'summed': per_image and loss.reduction == 'sum'}
    construct = partial(_construct, formulas.Lovasz, loss, **options)
    if has_criterion(loss, 'lovasz_hinge'):
        return construct(hinge=True)
    if isinstance(loss.classes, str):
        return construct(classes=loss.classes, class_weight=loss.class_weight)
    return construct(classes='all', scored=loss.classes, class_weight=loss.class_weight)


def _specify_loss(cls: type, factory: Callable[..., PixelLoss], *conditions: SkipCondition) -> Spec:
    """The constructor is verified too, as it selects the functions that `forward` calls."""
    code = StockCode(cls, ('__init__', 'forward'))
    return ReplacementSpec(code, factory, (specification.TENSOR_LOSS_WEIGHT, *conditions))


def _skip_one_channel(option: str, defect: str, applies: Callable | None = None) -> SkipCondition:
    return SkipCondition(
        'its value on one channel is wrong',
        lambda loss, context: context.num_channels == 1 and (applies is None or applies(loss)),
        Defect(option, f'with out_channels=1, {defect}'),
    )


def _skip_other_ignore_index(option: str) -> SkipCondition:
    hint = f'Set {option}={{context.ignore_index}}.'
    return SkipCondition(
        f"its {option} differs from the head's ignore_index",
        lambda loss, context: getattr(loss, option) != context.ignore_index,
        Defect(option, f"the loss does not use the head's ignore_index. {hint}", is_error=False),
    )


def _skip_torch_backend(applies: Callable[..., object]) -> SkipCondition:
    return SkipCondition(
        'the torch backend would be slower',
        lambda loss, context: not context.is_fused_backend and applies(loss, context),
    )


def _has_replaced_criterion(loss: losses.CrossEntropyLoss, context: CallContext) -> bool:
    return not has_criterion(loss, 'binary_cross_entropy' if loss.use_sigmoid else 'cross_entropy')


def _is_weighted_sigmoid(loss: losses.CrossEntropyLoss) -> bool:
    return loss.use_sigmoid and loss.class_weight is not None


def _has_weight_for_ignored_label(loss: losses.CrossEntropyLoss, context: CallContext) -> bool:
    """Releases of mmseg differ in whether that weight counts in the divisor."""
    is_index = -context.num_channels <= context.ignore_index < context.num_channels
    is_counted = not (loss.use_sigmoid or loss.avg_non_ignore)
    return loss.class_weight is not None and is_index and is_counted


def _lists_unknown_classes(loss: losses.LovaszLoss, context: CallContext) -> bool:
    is_list = not isinstance(loss.classes, str)
    return is_list and not set(loss.classes) <= set(range(context.num_channels))


_CONSTANT_SOFTMAX = 'the softmax is always 1, so the gradient is 0.'
_UNREDUCED = SkipCondition(
    "its reduction is 'none'", lambda loss, _: loss.reduction not in ('mean', 'sum')
)
# With a sampler, stock's sigmoid cross-entropy and Dice crash, so they are replaced on any backend.
LOSS_SPECS = specification.index_specs(
    _specify_loss(
        losses.CrossEntropyLoss,
        _replace_cross_entropy,
        SkipCondition('it has use_mask=True', lambda loss, _: loss.use_mask),
        SkipCondition('its cls_criterion is replaced', _has_replaced_criterion),
        _UNREDUCED,
        _skip_one_channel(
            'use_sigmoid',
            f'{_CONSTANT_SOFTMAX} Set use_sigmoid=True.',
            lambda loss: not loss.use_sigmoid,
        ),
        SkipCondition(
            'its sigmoid applies class_weight along the width',
            lambda loss, _: _is_weighted_sigmoid(loss) and np.shape(loss.class_weight)[-1:] > (1,),
            Defect(
                'class_weight',
                'with use_sigmoid=True, CrossEntropyLoss broadcasts class_weight along the image '
                'width instead of the class axis. Use PixelCrossEntropyLoss.',
            ),
        ),
        SkipCondition(
            'its sigmoid has a class_weight and several channels',
            lambda loss, context: _is_weighted_sigmoid(loss) and context.num_channels > 1,
        ),
        SkipCondition('its ignored label has a class weight', _has_weight_for_ignored_label),
        _skip_torch_backend(
            lambda loss, context: (
                loss.use_sigmoid and context.num_channels > 1 and not context.has_sampler
            )
        ),
    ),
    _specify_loss(losses.OhemCrossEntropy, _replace_ohem, _skip_other_ignore_index('ignore_label')),
    _specify_loss(losses.FocalLoss, _replace_focal, _UNREDUCED),
    _specify_loss(
        losses.DiceLoss,
        _replace_dice,
        _UNREDUCED,
        _skip_one_channel(
            '',
            'DiceLoss scores the background, so it is highest for a perfect prediction. '
            'Use SoftDiceLoss.',
        ),
        SkipCondition(
            'its ignore_index drops a channel',
            lambda loss, context: loss.ignore_index in range(context.num_channels),
        ),
        SkipCondition(
            "it takes the head's ignore_index for a class",
            lambda _, context: context.ignore_index in range(context.num_channels),
            Defect(
                '',
                "DiceLoss does not use the head's "
                'ignore_index={context.ignore_index}. Use SoftDiceLoss.',
                is_error=False,
            ),
        ),
        SkipCondition(
            "the head's ignore_index is negative", lambda _, context: context.ignore_index < 0
        ),
        _skip_torch_backend(lambda _, context: not context.has_sampler),
    ),
    _specify_loss(
        losses.TverskyLoss,
        _replace_tversky,
        _skip_one_channel(
            '', "TverskyLoss is 0 and has no gradient. Use SoftDiceLoss with kind='tversky'."
        ),
        _skip_other_ignore_index('ignore_index'),
    ),
    _specify_loss(
        losses.LovaszLoss,
        _replace_lovasz,
        SkipCondition(
            'its cls_criterion is replaced',
            lambda loss, _: not has_criterion(loss, 'lovasz_hinge', 'lovasz_softmax'),
        ),
        SkipCondition(
            "its reduction is 'none' with per_image=True",
            lambda loss, context: loss.per_image and _UNREDUCED.is_met(loss, context),
        ),
        _skip_one_channel(
            'loss_type',
            f"{_CONSTANT_SOFTMAX} Set loss_type='binary'.",
            lambda loss: has_criterion(loss, 'lovasz_softmax'),
        ),
        SkipCondition(
            'its hinge has more than two channels',
            lambda loss, context: context.num_channels > 2 and has_criterion(loss, 'lovasz_hinge'),
        ),
        SkipCondition('it lists classes that the head lacks', _lists_unknown_classes),
        _skip_torch_backend(lambda loss, context: True),
    ),
    _specify_loss(
        losses.BoundaryLoss,
        lambda loss, _: _construct(formulas.Boundary, loss),
        SkipCondition('it has several channels', lambda _, context: context.num_channels > 1),
    ),
)


def _select_hard_pixels(
    sampler: OHEMPixelSampler, fused_losses: Sequence[PixelLoss], pixels: PixelBatch
) -> Tensor:
    """Without a threshold, `OHEMPixelSampler` ranks by the sum of the losses."""
    count = int(sampler.min_kept) * len(pixels.classes)
    if sampler.thresh is not None:
        return formulas.select_stock_hard_pixels(pixels, sampler.thresh, count).mask
    maps = [
        loss.loss_weight * loss.compute_terms(pixels).evaluate_losses().losses.detach()  # type: ignore[union-attr]
        for loss in fused_losses
        if isinstance(loss, PixelMeanLoss)
    ]
    scores = sum(maps[1:], maps[0]) if maps else pixels.softmax.nll
    return ops.select_hardest_mask(scores, count, pixels.valid)


def _ranks_by_unreplaced_loss(sampler: OHEMPixelSampler, fused_losses: Sequence[object]) -> bool:
    own_losses = get_losses(sampler.context)
    return sampler.thresh is None and any(
        isinstance(fused, str) or fused in own_losses for fused in fused_losses
    )


# Its context is the head's losses, as `resolve_loss` returns them.
SAMPLER_SPEC = ReplacementSpec(
    StockCode(OHEMPixelSampler, ('sample',)),
    lambda sampler, fused_losses: partial(_select_hard_pixels, sampler, fused_losses),
    (SkipCondition('it ranks by a loss that is not replaced', _ranks_by_unreplaced_loss),),
)
