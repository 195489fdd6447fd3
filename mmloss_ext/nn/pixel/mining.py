"""Online hard example mining (OHEM) over pixels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ... import ops
from ...core.class_table import ClassWeights, PerClass
from ...core.options import Options, Scheduled, option
from ...core.pixel_batch import PixelBatch
from ...core.schedules import Schedule
from .. import label_noise
from . import base, pointwise

_FIXED_POINT = 10**9  # fractions are fixed-point integers, so that 0.1 of 30 pixels is 3, not 4


def _compute_fraction(count: Tensor, fraction: float | Tensor) -> Tensor:
    """Return `ceil(fraction * count)`."""
    if isinstance(fraction, Tensor):
        return (count * (fraction * _FIXED_POINT).long() + (_FIXED_POINT - 1)) // _FIXED_POINT
    units = int(fraction * _FIXED_POINT)
    return torch.rsub(count, _FIXED_POINT - 1, alpha=-units) // _FIXED_POINT  # two launches


def _anneal_count(count: Tensor | int, total: Tensor, progress: float | Tensor) -> Tensor | int:
    """Interpolate from `total` at progress 0 to `count` at progress 1."""
    remaining = (1 - progress) * _FIXED_POINT
    units = remaining.round().long() if isinstance(remaining, Tensor) else round(remaining)
    if not isinstance(units, Tensor) and units == 0:
        return count
    return count + (total - count) * units // _FIXED_POINT


def to_nll_threshold(thresh: float | Tensor | None) -> float | Tensor:
    """Convert a probability threshold. None and 0 select no pixel, and 1 selects every pixel."""
    if isinstance(thresh, Tensor):
        return torch.where(thresh >= 1, -math.inf, -thresh.log())
    if not thresh:
        return math.inf
    return -math.inf if thresh >= 1 else -math.log(thresh)


class PixelMining(Options):
    """Keeps the pixels whose true class has p < `thresh`, and the next hardest up to `min_kept`.

    Pixels are ranked across the batch. Under a sigmoid, a pixel's p is that of its worst channel.
    """

    thresh: Scheduled[float | None] = option(
        0.7, 'Keep every pixel with p below this. None: top-k mining.', at_least=0, at_most=1
    )
    min_kept: Scheduled[int | float] = option(
        1 / 16, 'An int is a pixel count, and a float a fraction of the valid pixels.', at_least=0
    )
    min_kept_per: Literal['image', 'batch'] = option('image', 'Scope of an int min_kept.')
    progress: Scheduled[float] = option(
        1.0, 'From 0 to 1, the count falls from all pixels to min_kept.', at_least=0, at_most=1
    )
    anneal_iters: int = option(
        0, 'Number of steps in which progress goes from 0 to 1, as in DeepLab.', at_least=0
    )
    noisy_labels: bool = label_noise.NOISY_LABELS_OPTION
    warm_up: tuple[float, float] = label_noise.WARM_UP_OPTION

    def check(self) -> None:
        super().check()
        if isinstance(self.min_kept, float) and self.min_kept > 1:
            raise ValueError(
                f'min_kept={self.min_kept!r} must be an int (pixels for each image) or a float '
                'from 0 to 1 (a fraction of the valid pixels).'
            )
        if self.min_kept == 0 and not self.thresh:
            raise ValueError(
                f'min_kept=0 with thresh={self.thresh} keeps no pixel. Set one above 0.'
            )
        self.reject_options_unless(not self.anneal_iters, 'anneal_iters=0', 'progress')
        label_noise.check_warm_up(self)

    def on_options_changed(self) -> None:
        super().on_options_changed()
        confidence: label_noise.LabelConfidence | None = getattr(self, 'trust', None)
        if self.noisy_labels and confidence is None:
            confidence = label_noise.LabelConfidence().train(getattr(self, 'training', True))
        self.trust = confidence if self.noisy_labels else None  # a prefix of checkpoint keys

    def _compute_min_count(self, pixels: PixelBatch) -> Tensor | int:
        min_kept, progress = self.min_kept, self.progress
        if self.anneal_iters:
            schedule = Schedule(0.0, 1.0, end=self.anneal_iters)
            progress = self.evaluate_schedule('anneal_iters', schedule)
        is_float_tensor = isinstance(min_kept, Tensor) and min_kept.is_floating_point()
        count: Tensor | int
        if isinstance(min_kept, float) or is_float_tensor:
            count = _compute_fraction(pixels.valid_count, min_kept)
        else:
            count = min_kept * (pixels.num_images if self.min_kept_per == 'image' else 1)
        return _anneal_count(count, pixels.valid_count, progress)

    def mine_pixels(
        self, pixels: PixelBatch, class_weight: ClassWeights, to_weights: Callable | None = None
    ) -> ops.Selection | Tensor:
        """Return the selection, or each pixel's weight. `to_weights` converts the selected mask.

        Top-k mining ranks by the class-weighted loss.
        """
        thresh = self.thresh
        scores = (
            pixels.compute_weighted_nll(class_weight) if thresh is None else pixels.compute_nll()
        )
        apply_confidence: Callable[[Tensor], Tensor] | None = None
        if self.trust is not None:
            classes = pixels.classes
            if pixels.active is not pixels.valid:
                classes = torch.where(pixels.active, classes, -1)
            strength = label_noise.get_suppression_strength(self, self.warm_up)
            nll = pixels.compute_nll()
            apply_confidence = partial(self.trust, nll, classes, pixels.num_classes, strength)
            if thresh is None:  # without confidence in the ranking, wrong labels would be the top k
                confidence = apply_confidence(pixels.active)
                scores = scores * confidence
                apply_confidence = confidence.mul
        count = self._compute_min_count(pixels)
        selection = ops.select_hardest(scores, count, pixels.active, to_nll_threshold(thresh))
        if not (apply_confidence or to_weights):
            return selection
        weight = to_weights(selection.mask) if to_weights else selection.mask
        return apply_confidence(weight) if apply_confidence else weight


class PixelMask(PixelMining):
    """A boolean map of the pixels that `OhemCELoss` keeps under the same options.

        kept = p < thresh, or p is among the min_kept lowest of the batch

    p is the probability of a pixel's true class. With thresh=None, the pixels are ranked by their
    class-weighted cross-entropy.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: (N, ...) booleans.

    Reference:
        Shrivastava, Gupta and Girshick 2016, arXiv 1604.03540, applied to pixels.

    Example:
        >>> import torch
        >>> from mmloss_ext.functional import hard_pixel_mask
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> hard_pixel_mask(logits, torch.tensor([[[0, 1, 1]]]), thresh=0.7)
        tensor([[[False,  True, False]]])
    """

    class_weight: ClassWeights = option(None, 'Class weights of the top-k ranking.', at_least=0)
    use_sigmoid: bool = base.USE_SIGMOID_OPTION
    ignore_index: int = base.IGNORE_INDEX_OPTION
    align_corners: bool = base.ALIGN_CORNERS_OPTION

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        pixels = PixelBatch(logits.detach(), labels, self.ignore_index, self.align_corners)
        return pixels.reshape_as_labels(self.forward_batch(pixels))

    def forward_batch(self, pixels: PixelBatch) -> Tensor:
        base.check_head_options(self, pixels.ignore_index, pixels.align_corners)
        mined = self.mine_pixels(pixels.with_activation(self.uses_sigmoid()), self.class_weight)
        return mined if isinstance(mined, Tensor) else mined.mask

    def uses_sigmoid(self) -> bool:
        return self.use_sigmoid


def _reduce_window(values: Tensor, radius: int, operator: Callable) -> Tensor:
    """Apply `torch.minimum` or `torch.maximum` over a sliding window, one axis at a time."""
    for dim in range(1, values.ndim):
        source, values = values, values.clone()
        for shift in range(1, min(radius, source.shape[dim] - 1) + 1):
            length = source.shape[dim] - shift
            for start, source_start in (0, shift), (shift, 0):
                output = values.narrow(dim, start, length)
                operator(output, source.narrow(dim, source_start, length), out=output)
    return values


def _find_label_edges(pixels: PixelBatch, radius: int) -> Tensor:
    """Return the valid pixels that have another valid label within `radius` along each axis.

    Under a sigmoid, an edge of any channel counts.
    """
    if len(pixels.shape) not in (3, 4):
        raise ValueError(
            f'edge_radius requires (N, H, W) or (N, D, H, W) labels, got {tuple(pixels.shape)}.'
        )
    labels = pixels.flatten_pixels(pixels.classes)
    if pixels.is_multi_label and pixels.targets is not None:
        labels = torch.where(labels < 0, -1, (pixels.targets > 0.5).to(torch.int8))
    maps = labels.view(-1, *pixels.spatial_size)
    ignored = maps < 0
    highest = _reduce_window(maps, radius, torch.maximum)
    maps = maps.masked_fill(ignored, torch.iinfo(maps.dtype).max)
    edges = ((highest != _reduce_window(maps, radius, torch.minimum)) & ~ignored).view_as(labels)
    return (edges.any(1) if labels.shape[1] > 1 else edges).view_as(pixels.valid)


class OhemCELoss(PixelMining, base.PixelLoss):
    """Cross-entropy of the hard pixels: those under a probability threshold, or the top k.

        kept = p < thresh, or p is among the min_kept lowest of the batch
        loss = mean of -ln p over the kept pixels

    p is the probability of a pixel's true class, or of its worst channel under a sigmoid. With
    thresh=None, the pixels are ranked by their class-weighted loss. With noisy_labels=True, a
    pixel's weight is proportional to min(1, p / m), where m is a running mean of p in its class.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        Shrivastava, Gupta and Girshick 2016, arXiv 1604.03540, applied to pixels. The label-noise
        suppression is this project's own.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import OhemCELoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> OhemCELoss(thresh=0.7)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.9163)
    """

    edge_radius: Scheduled[int] = option(
        0, 'Also keep the pixels that have another label within this distance.', at_least=0
    )
    edge_weight: Scheduled[float] = option(1.0, 'Added to the weight of edge pixels.', at_least=0)
    label_smoothing: Scheduled[float] = pointwise.LABEL_SMOOTHING_OPTION
    pos_weight: Scheduled[float | PerClass | None] = pointwise.POS_WEIGHT_OPTION
    divisor: base.DivisorKind = option('kept', base.DIVISOR_DOC)

    structural_options = ('edge_radius',)

    def check(self) -> None:
        super().check()
        self.reject_options_unless(self.is_enabled('edge_radius'), 'edge_radius > 0', 'edge_weight')

    def compute_terms(self, pixels: PixelBatch) -> base.PixelTerms:
        def add_edges(kept: Tensor) -> Tensor:
            edges = _find_label_edges(pixels, self.edge_radius)
            return kept.to(pixels.dtype).masked_fill_(edges, 1 + self.edge_weight)

        to_weights = add_edges if self.edge_radius else None
        weight = self.mine_pixels(pixels, self.class_weight, to_weights)
        if isinstance(weight, ops.Selection) and pixels.weight.dtype != torch.bool:
            weight = weight.mask
        if isinstance(weight, Tensor) and pixels.weight is not pixels.valid:
            weight = weight * pixels.weight
        return pointwise.compute_cross_entropy_terms(self, pixels, weight)


class EdgeOhemCELoss(OhemCELoss):
    """OHEM that also keeps and up-weights the pixels at label edges.

        w = 1 + edge_weight at edge pixels, 1 at the other hard pixels, and 0 elsewhere
        loss = sum(w * -ln p) / sum(w)

    An edge pixel has another valid label within `edge_radius` along each axis. The hard pixels are
    those of `OhemCELoss`.

    Shape:
        logits: (N, C, h, w) or (N, C, d, h, w), which are resized to the labels.
        labels: (N, ...) class indices, or (N, C, ...) targets from 0 to 1.
        Result: a scalar, or (N, ...) with reduction='none'.

    Reference:
        The formula is this project's own. OHEM: Shrivastava, Gupta and Girshick 2016,
        arXiv 1604.03540.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import EdgeOhemCELoss
        >>> logits = torch.tensor([[[[0.9, 0.6, 0.2]], [[0.1, 0.4, 0.8]]]]).log()
        >>> EdgeOhemCELoss(edge_radius=1)(logits, torch.tensor([[[0, 1, 1]]]))
        tensor(0.5108)
    """

    edge_radius = option(2)
