"""Computes one loss for each decoder layer, in one call where the result is the same."""

from collections.abc import Iterator, Sequence

import torch
from mmdet.models import losses as stock_losses
from mmdet.utils import reduce_mean
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...core.class_table import get_class_table
from ...core.distributed import get_world_size
from ...core.reduction import Divisor
from ...integration.patching import get_unpatched_class
from ...integration.source_verification import find_code_difference
from ...integration.specification import has_criterion
from ...integration.stock import is_stock_class
from ...ops.gradients import Context
from ..assigners.ground_truth import upload
from . import components
from .loss_traits import has_hooks, is_plugin_component, is_row_wise


def is_known_loss(loss: nn.Module) -> bool:
    """Such a loss accepts a tensor as `avg_factor`, and draws no random numbers."""
    return is_stock_class(get_unpatched_class(loss)) or is_plugin_component(loss)


def _is_stock_softmax(loss: nn.Module) -> bool:
    cls = stock_losses.CrossEntropyLoss
    return (
        get_unpatched_class(loss) is cls
        and has_criterion(loss, 'cross_entropy')
        and not find_code_difference(components.SPECS[cls].code, loss)
    )


def is_separable(loss: nn.Module) -> bool:
    """Whether it is a mean of terms that each depend on one row, and no hook observes its calls."""
    if has_hooks(loss) or 'forward' in vars(loss) or getattr(loss, 'reduction', None) != 'mean':
        return False
    if spec := components.SPECS.get(get_unpatched_class(loss)):
        return _is_stock_softmax(loss) or not isinstance(spec.create_replacement(loss), str)
    return is_plugin_component(loss) and is_row_wise(loss)


def average_counts(counts: Sequence[float], device: torch.device) -> Sequence[Divisor]:
    """Return the mean of each count across the ranks, clamped to at least 1."""
    if get_world_size() == 1:
        return [float(max(count, 1)) for count in counts]
    local_counts = upload(torch.tensor(counts, dtype=torch.float32, device='cpu'), device)
    return reduce_mean(local_counts).clamp(min=1).unbind()


def get_class_weights(values: Tensor | Sequence[float], scores: Tensor) -> Tensor:
    """Return `values` on the device of `scores`, in at least float32, without a synchronization."""
    dtype = torch.promote_types(scores.dtype, torch.float32)
    if isinstance(values, Tensor):
        return values.detach().to(scores.device, dtype, non_blocking=scores.is_cuda)
    return get_class_table(values, scores.device, dtype)


def _compute_softmax_terms(
    loss: stock_losses.CrossEntropyLoss, pred: Tensor, target: Tensor, weight: Tensor
) -> Tensor:
    """The stock module would upload `class_weight` with a blocking copy."""
    table = None if loss.class_weight is None else get_class_weights(loss.class_weight, pred)
    ignore_index = -100 if loss.ignore_index is None else loss.ignore_index
    logits = pred.to(torch.promote_types(pred.dtype, torch.float32))
    terms = cross_entropy(logits, target, table, ignore_index=ignore_index, reduction='none')
    return loss.loss_weight * terms * weight


class _UnbindLosses(torch.autograd.Function):
    """`unbind`, with results that a subclass of the head can scale in place, as it can stock's."""

    @staticmethod
    def forward(ctx: Context, losses: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.detach() for x in losses.unbind()])

    @staticmethod
    def backward(ctx: Context, *upstream: Tensor) -> Tensor:
        return torch.stack(upstream)


def iterate_layer_losses(
    loss: nn.Module,
    pred: Tensor,
    target: Tensor | tuple[Tensor, ...],
    weight: Tensor,
    avg_factor: Divisor,
) -> Iterator[Tensor]:
    """Yield `loss(pred[k], target[k], weight[k], avg_factor=...)` for each layer `k`.

    `avg_factor` is a scalar, or has one value per layer. A loss that is not separable is called
    on iteration, so `zip` of several iterators keeps the stock order of the calls.
    """
    layer_count = len(pred)
    if is_separable(loss) and pred.numel():
        pred, weight = pred.flatten(0, 1), weight.flatten(0, 1)
        if isinstance(target, tuple):
            target = tuple(x.flatten(0, 1) for x in target)
        else:
            target = target.flatten(0, 1)
        if _is_stock_softmax(loss) and isinstance(target, Tensor):
            terms = _compute_softmax_terms(loss, pred, target, weight)
        else:
            terms = loss(pred, target, weight, reduction_override='none')
        if terms.ndim == 0:  # a stock IoU loss returns a scalar 0 if all weights are 0
            terms = terms.expand(layer_count)
        sums = terms.reshape(layer_count, -1).sum(1)
        yield from _UnbindLosses.apply(sums / (avg_factor + components.AVG_FACTOR_EPSILON))
        return
    if isinstance(avg_factor, Tensor) and avg_factor.ndim:
        divisors: Sequence[Divisor] = avg_factor.unbind()
    elif is_known_loss(loss):
        divisors = [avg_factor] * layer_count
    else:  # a user's loss may require a number
        divisors = [float(avg_factor)] * layer_count
    targets = zip(*target, strict=True) if isinstance(target, tuple) else target
    for *arguments, divisor in zip(pred, targets, weight, divisors, strict=True):
        yield loss(*arguments, avg_factor=divisor)


def name_layer_losses(
    names: Sequence[str], layer_losses: Sequence[Sequence[Tensor]]
) -> dict[str, Tensor]:
    """Return mmdet's log keys: `names` for the last layer, then 'd0.<name>', 'd1.<name>', ..."""
    named_losses = dict(zip(names, layer_losses[-1], strict=True))
    for layer, values in enumerate(layer_losses[:-1]):
        named_losses |= {f'd{layer}.{name}': x for name, x in zip(names, values, strict=True)}
    return named_losses
