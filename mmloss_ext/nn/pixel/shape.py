"""Losses of boundaries and thin structures, which depend on each pixel's neighbours.

An ignored pixel is on neither side of a boundary. A pixel of weight 0 adds no loss, but remains a
part of the masks, so that mining does not fragment them.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import ops
from ...core.checks import check_no_gradient
from ...core.elements import Element
from ...core.options import Scheduled, option
from ...core.pixel_batch import PixelBatch
from ...core.reduction import divide_sum
from ...kernels import expr
from ...kernels.expr import Expr, where
from .base import PixelMeanLoss, PixelTerms, create_mean_terms, sum_over_channels
from .region import ClassMeanLoss, RegionLoss


def _map_masks(loss: object, pixels: PixelBatch, formula: Callable, **flags: Any) -> Tensor:
    """Return `formula(element, is_valid)` as `(N, C, H, W)` or `(N, C, D, H, W)`."""
    if len(pixels.spatial_size) not in (2, 3):
        raise ValueError(
            f'{type(loss).__name__} requires labels of shape (N, H, W) or (N, D, H, W), got '
            f'{tuple(pixels.shape)}.'
        )
    ones = pixels.get_class_weights(None)[:1].expand(pixels.num_images)
    masks = pixels.map_elements(formula, pixels.flatten_pixels(pixels.valid), weight=ones, **flags)
    return masks.unflatten(2, pixels.spatial_size)


def _get_channel_weights(loss: ClassMeanLoss, pixels: PixelBatch) -> Tensor:
    if pixels.is_binary and loss.class_weight is not None:
        raise ValueError(
            f'{type(loss).__name__} scores one mask on a binary head, got '
            f'class_weight={loss.class_weight}. Set class_weight=None.'
        )
    return loss.get_class_weights(pixels)[-pixels.num_channels :]


def _compute_seed(element: Element, is_valid: Expr, *, predicted: bool, inside: bool) -> Expr:
    """Return the input of the distance transform: 0 on one side of the mask, infinity elsewhere."""
    value, threshold = element.target, 0.5
    if predicted:
        value, threshold = element.logit, 0 if element.is_sigmoid else math.log(0.5)
    is_seed = value > threshold if inside else value <= threshold
    return where((is_valid != 0) & is_seed, 0, math.inf)


def _zero_without_boundary(to_inside: Expr, to_outside: Expr, value: Expr) -> Expr:
    return where(to_inside + to_outside < math.inf, value, 0)


class DistanceLoss(ClassMeanLoss, PixelMeanLoss):
    """Base of the losses that weight an error by its distance from a boundary."""

    spacing: tuple[float, ...] | None = option(
        None, 'Pixel size of the labels along each axis, such as (z, y, x) in mm. None: 1.', above=0
    )
    include_background = option(None)

    def get_spacing(self, pixels: PixelBatch) -> tuple[float, ...]:
        ndim = len(pixels.spatial_size)
        if self.spacing is not None and len(self.spacing) != ndim:
            raise ValueError(f'spacing={self.spacing} must have {ndim} values for {ndim}-D labels.')
        return self.spacing or (1.0,) * ndim

    def compute_distances(self, pixels: PixelBatch, predicted: bool) -> list[Tensor]:
        """Return the squared distances to the inside and the outside of each mask at p = 0.5."""
        seeds = (
            _map_masks(self, pixels, _compute_seed, constant=True, predicted=predicted, inside=side)
            for side in (True, False)
        )
        return [
            ops.compute_squared_distances(seed, self.get_spacing(pixels)).flatten(2)
            for seed in seeds
        ]

    def create_terms(
        self, pixels: PixelBatch, formula: Callable, *operands: Tensor | float
    ) -> PixelTerms:
        """Return the mean of `formula(element, normalized class weight, *operands)`."""
        weights = _get_channel_weights(self, pixels)
        operands = divide_sum(weights, weights.sum()), *operands
        losses = sum_over_channels(pixels, formula, *operands, **self.get_formula_kwargs())
        return create_mean_terms(pixels, losses, pixels.weight, self.divisor)


def _compute_boundary_term(
    element: Element, weight: Expr, to_inside: Expr, to_outside: Expr, offset: Expr, options: object
) -> Expr:
    distance = expr.sqrt(to_inside + to_outside)  # one of the two is 0
    signed = where(to_inside > 0, distance, offset - distance)
    return weight * element.score.p * _zero_without_boundary(to_inside, to_outside, signed)


class BoundaryDistanceLoss(DistanceLoss):
    """The boundary loss: the mean of p times the signed distance to the label's boundary.

        phi = D outside the class, and min(spacing) - D inside it
        loss = mean over the pixels and classes of p phi

    D is the distance to the nearest pixel on the other side of the boundary. phi is never positive
    inside a class, so the loss may be negative. With equal spacing, phi is 0 at the outermost
    pixels. With unequal spacing, it is 0 only where the boundary crosses the axis of the smallest
    spacing: (2.5, 0.8, 0.8) gives 0 on the x and y faces, and down to -1.7 on the z faces.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Kervadec et al. 2019, arXiv 1812.07032.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import BoundaryDistanceLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> BoundaryDistanceLoss()(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(-0.2333)
    """

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        distances = self.compute_distances(pixels, predicted=False)
        offset = min(self.get_spacing(pixels))
        return self.create_terms(pixels, _compute_boundary_term, *distances, offset)


def _compute_hausdorff_term(
    element: Element, weight: Expr, *squared_distances: Expr, options: 'HausdorffDTLoss'
) -> Expr:
    label, prediction = (
        _zero_without_boundary(inside, outside, (inside + outside) ** (options.alpha / 2))
        for inside, outside in (squared_distances[:2], squared_distances[2:])
    )
    return weight * (element.score.p - element.target) ** 2 * (label + prediction)


class HausdorffDTLoss(DistanceLoss):
    """The Hausdorff loss by distance transforms.

        loss = mean over the pixels and classes of (p - y)^2 (D_p^alpha + D_y^alpha)

    D is the distance to the other side of the boundary of a mask at 0.5, and has no gradient.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Karimi and Salcudean 2019, arXiv 1904.10030.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import HausdorffDTLoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> HausdorffDTLoss(alpha=2)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.3233)
    """

    alpha: Scheduled[float] = option(2.0, 'Exponent of the distances.', above=0)

    def compute_terms(self, pixels: PixelBatch) -> PixelTerms:
        distances = self.compute_distances(pixels, False) + self.compute_distances(pixels, True)
        return self.create_terms(pixels, _compute_hausdorff_term, *distances)


def _compute_soft_mask(element: Element, is_valid: Expr, *, predicted: bool) -> Expr:
    return where(is_valid != 0, element.score.p if predicted else element.target, ops.OUTSIDE)


def _compute_skeleton_terms(element: Element, predicted: Expr, labelled: Expr) -> tuple[Expr, ...]:
    p, y = element.score.p, element.target
    return predicted * y, predicted, labelled * p, labelled, y


class CentrelineDiceLoss(RegionLoss):
    """clDice, which keeps thin structures connected.

        precision = (sum(S(p) y) + smooth) / (sum(S(p)) + smooth)
        recall = (sum(S(y) p) + smooth) / (sum(S(y)) + smooth)
        loss = mean over the classes of 1 - 2 precision recall / (precision + recall)

    S is the soft skeleton of a mask.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Shit et al. 2021, arXiv 2003.07311.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import CentrelineDiceLoss
        >>> labels = torch.zeros(1, 5, 9, dtype=torch.long)
        >>> labels[0, 2] = 1
        >>> logits = 40.0 * labels[:, None] - 20
        >>> logits[..., 3:7] = -20  # a gap in the predicted line: recall is (5 + 1) / (9 + 1)
        >>> CentrelineDiceLoss()(logits, labels)
        tensor(0.2500)
    """

    erosions: int = option(3, 'At least the radius of the widest structure, in pixels.', at_least=0)
    smooth: Scheduled[float] = option(1.0, 'Added to each numerator and denominator.', above=0)
    include_background = option(None)

    def formula(self, sums: tuple[Expr, ...], weight_sum: Expr) -> Expr:
        precision, recall = ((sums[k] + self.smooth) / (sums[k + 1] + self.smooth) for k in (0, 2))
        return (1 - 2 * precision * recall / (precision + recall)) / weight_sum

    def _compute_skeleton(self, pixels: PixelBatch, predicted: bool) -> Tensor:
        mask = _map_masks(
            self, pixels, _compute_soft_mask, predicted=predicted, constant=not predicted
        )
        return ops.compute_soft_skeleton(mask, len(pixels.spatial_size), self.erosions).flatten(2)

    def compute_terms(self, pixels: PixelBatch) -> Tensor:
        check_no_gradient('weight', pixels.weight, 'clDice')
        skeletons = self._compute_skeleton(pixels, True), self._compute_skeleton(pixels, False)
        sums = pixels.map_elements(
            _compute_skeleton_terms, *skeletons, over='pixels', weight=pixels.weight
        )
        sums = self.sum_by_row(sums)
        weights = _get_channel_weights(self, pixels)
        mean = self.create_class_mean(pixels, sums[..., 4].detach(), weights)
        return self.average_formula(sums, mean)
