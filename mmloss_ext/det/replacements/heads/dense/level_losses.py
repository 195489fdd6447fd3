"""One call of a loss for all levels, whose terms are then summed by level."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .....core.reduction import Reduction
from .....kernels.constants import get_constant
from .....nn.base import Loss
from .....nn.box_distribution import compute_bin_term
from .....nn.classification import reduce_row_terms
from .....ops.gradients import Context
from .prior_grid import PriorGrid


class Terms(NamedTuple):
    """The unreduced values of one loss, with the same number of rows for each prior."""

    values: Tensor
    divisor: Tensor  # a scalar, which is raised to at least 1


def compute_terms(
    loss: Loss,
    pred: Tensor,
    target: Tensor,
    weight: Tensor,
    divisor: Tensor,
    quality: Tensor | None = None,
) -> Terms:
    """The first two dimensions of each tensor, `(images, N)`, become the rows of the call."""
    inputs = pred.flatten(0, 1), target.flatten(0, 1), weight.flatten(0, 1)
    overrides = {} if quality is None else {'quality': quality.flatten(0, 1)}
    reduction = Reduction('terms', None, loss.loss_weight)
    return Terms(loss.compute_loss(*inputs, reduction, **overrides), divisor)


def compute_side_terms(
    loss: Loss, bins: Tensor, distances: Tensor, weight: Tensor, divisor: Tensor
) -> Terms:
    """The distribution focal `loss` of each of a box's 4 sides, as a mean over the sides.

    `distances` are clamped to the bins already, so the 4 launches of the loss's check are saved.
    """
    inputs = bins.flatten(0, 1), distances.flatten(), weight.flatten()
    reduction = Reduction('terms', None, loss.loss_weight / 4)
    return Terms(reduce_row_terms(compute_bin_term, *inputs, reduction, count=1), divisor)


class _Context(Context):
    level_indices: Tensor
    divisors: Tensor
    shapes: list[torch.Size]


class _LevelSums(torch.autograd.Function):
    """Returns a scalar for each loss and level. Backward expands its gradients without a copy."""

    @staticmethod
    def forward(
        ctx: _Context, grid: PriorGrid, image_count: int, divisors: Tensor, *terms: Tensor
    ) -> tuple[Tensor, ...]:
        prior_count = len(grid.priors)
        sums = terms[0].new_empty(len(terms), prior_count)
        for values, row in zip(terms, sums.unbind(), strict=True):
            torch.sum(values.reshape(image_count, prior_count, -1), (0, 2), out=row)
        zero = get_constant(0.0, sums.dtype, sums.device)
        level_sums = torch.where(grid.level_masks, sums.unsqueeze(1), zero).sum(2).div_(divisors)
        ctx.level_indices = grid.level_indices.expand(len(terms), image_count, -1)
        ctx.divisors, ctx.shapes = divisors, [x.shape for x in terms]
        # Autograd forbids in-place writes to a view, and a subclass may scale a loss in place.
        return tuple([x.detach() for x in level_sums.view(-1).unbind()])

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: _Context, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        loss_count, image_count, _ = ctx.level_indices.shape
        factors = torch.stack(upstream).view(loss_count, -1) / ctx.divisors
        factors = factors.unsqueeze(1).expand(-1, image_count, -1).gather(2, ctx.level_indices)
        gradients = []
        for rows, shape in zip(factors.view(loss_count, -1, 1).unbind(), ctx.shapes, strict=True):
            if shape[0] > len(rows):
                rows = rows.expand(-1, shape[0] // len(rows)).reshape(-1, 1)
            gradients.append(rows.expand(shape) if len(shape) > 1 else rows.view(-1))
        return None, None, None, *gradients


def sum_by_level(grid: PriorGrid, image_count: int, **losses: Terms) -> dict[str, list[Tensor]]:
    """Return the result of `loss_by_feat`: for each loss, the divided sum of each level."""
    terms, divisors = zip(*losses.values(), strict=True)
    divisor_column = torch.stack(divisors).clamp_(min=1).unsqueeze(1)
    sums: Sequence[Tensor] = _LevelSums.apply(grid, image_count, divisor_column, *terms)
    count = len(grid.level_sizes)
    return {name: list(sums[k * count : (k + 1) * count]) for k, name in enumerate(losses)}
