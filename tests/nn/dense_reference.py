"""The pixel losses in float64 on per-channel targets, implemented independently."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import binary_dilation, distance_transform_edt

from tests.backends.pixel_reference import compute_lovasz_extension

IGNORE = 255


class DenseBatch:
    """`z`, `p` and `y` are `(N, C, ...)`. `valid` and `w` are `(N, 1, ...)`."""

    def __init__(self, logits, target, weight=None, use_sigmoid=False, align_corners=False):
        self.channels = logits.shape[1]
        self.is_sigmoid, self.is_binary = use_sigmoid or self.channels == 1, self.channels == 1
        target = target if target.ndim == logits.ndim else target[:, None]
        mode = 'bilinear' if logits.ndim == 4 else 'trilinear'
        self.z = F.interpolate(logits, target.shape[2:], mode=mode, align_corners=align_corners)
        self.valid = (target != IGNORE).all(1, keepdim=True)
        if target.shape[1] != self.channels:
            target = torch.cat([target == c for c in range(self.channels)], 1)
        self.y = target.double() * self.valid
        self.w = self.valid * (1 if weight is None else weight[:, None]) * torch.ones(1).double()
        self.p = self.z.sigmoid() if self.is_sigmoid else self.z.softmax(1)
        self.spatial_dims = tuple(range(2, logits.ndim))

    def to_column(self, values):
        return torch.tensor(values).double().view(-1, *[1] * len(self.spatial_dims))

    def split_class_weights(self, class_weight):
        class_weights = self.to_column(class_weight or [1] * max(self.channels, 2))
        return (
            (class_weights[1:], class_weights[:1])
            if self.is_binary
            else (class_weights, class_weights)
        )

    def compute_expectation(self, compute_term, class_weight=None, pos_weight=1, y=None):
        y, (positive, negative) = self.y if y is None else y, self.split_class_weights(class_weight)
        positive_term = positive * self.to_column(pos_weight) * y * compute_term(self.p)
        return (
            positive_term + negative * (1 - y) * compute_term(1 - self.p)
            if self.is_sigmoid
            else positive_term
        )

    def compute_mean(self, losses, class_weight=None, divisor='valid', w=None):
        w, count = self.w if w is None else w, self.valid.sum()
        if class_weight and (self.is_binary or not self.is_sigmoid):
            count = (self.compute_expectation(torch.ones_like, class_weight) * self.valid).sum()
        return (losses * w).sum() / {'valid': count, 'kept': w.sum(), 'all': w.numel()}[divisor]

    def get_channel_divisor(self):
        return self.channels if self.is_sigmoid else 1

    def get_class_weights(self, class_weight, include_background):
        class_weights = torch.tensor(class_weight or [1] * self.channels).double()
        if include_background is None:
            include_background = self.is_sigmoid or self.channels > 2
        class_weights[0] *= include_background or len(class_weights) == 1
        return class_weights

    def compute_class_mean(self, compute_class_loss, class_weights, classes='all', per_image=False):
        """`compute_class_loss(images, channel)`."""
        means = []
        for rows in [[n] for n in range(len(self.y))] if per_image else [slice(None)]:
            is_present = (self.w * self.y)[rows].sum((0, *self.spatial_dims)) > 0
            weights = class_weights * (is_present | (classes == 'all'))
            if self.w[rows].any() and weights.any():
                losses = [
                    weight * compute_class_loss(rows, c)
                    for c, weight in enumerate(weights)
                    if weight
                ]
                means.append(sum(losses) / weights.sum())
        return torch.stack(means).mean()


def compute_nll(p):
    return -p.log()


def compute_pixel_cross_entropy_loss(
    batch, class_weight=None, label_smoothing=0, pos_weight=1, **options
):
    y = batch.y * (1 - label_smoothing) + label_smoothing / (
        2 if batch.is_sigmoid else batch.channels
    )
    losses = batch.compute_expectation(compute_nll, class_weight, pos_weight, y)
    return batch.compute_mean(losses / batch.get_channel_divisor(), class_weight, **options)


def select_hard_pixels(batch, thresh=0.7, min_kept=1 / 16, class_weight=None):
    hard = (
        (batch.y > 0.5)
        if batch.is_sigmoid
        else torch.zeros_like(batch.y).scatter(1, batch.y.argmax(1, True), 1)
    )
    if thresh is not None:
        scores = batch.compute_expectation(compute_nll, y=hard.double()).amax(1, keepdim=True)
    elif batch.is_sigmoid and not batch.is_binary:
        scores = batch.compute_expectation(compute_nll, class_weight, y=hard.double()).sum(
            1, keepdim=True
        )
    else:
        by_label = batch.compute_expectation(torch.ones_like, class_weight).sum(1, keepdim=True)
        scores = (
            batch.compute_expectation(compute_nll, y=hard.double()).sum(1, keepdim=True) * by_label
        )
    count = (
        len(batch.y) * min_kept
        if type(min_kept) is int
        else math.ceil(min_kept * batch.valid.sum())
    )
    cutoff = scores[batch.w > 0].sort(descending=True)[0][count - 1]
    return (batch.w > 0) & ((scores >= cutoff) | (scores > -math.log(thresh or 1e-300)))


def compute_ohem_ce_loss(batch, thresh=0.7, min_kept=1 / 16, edge_radius=0, **options):
    w = select_hard_pixels(batch, thresh, min_kept, options.get('class_weight')).double()
    if edge_radius:
        is_indexed = batch.y > 0.5 if batch.is_sigmoid else batch.y == batch.y.amax(1, keepdim=True)
        window = np.ones((1, 1, *[2 * edge_radius + 1] * len(batch.spatial_dims)))
        dilated = [
            binary_dilation((x & batch.valid).numpy(), window) for x in (is_indexed, ~is_indexed)
        ]
        w[torch.from_numpy(dilated[0] & dilated[1]).any(1, keepdim=True)] = 2
    return compute_pixel_cross_entropy_loss(batch, divisor='kept', w=w * batch.w, **options)


def compute_pixel_focal_loss(batch, gamma=2, class_weight=None, alpha=None):
    if batch.is_binary or not batch.is_sigmoid:
        losses = batch.compute_expectation(
            lambda p: (1 - p) ** gamma * compute_nll(p), class_weight
        )
    else:
        losses = (
            batch.y * (1 - batch.p) + (1 - batch.y) * batch.p
        ) ** gamma * batch.compute_expectation(compute_nll, class_weight)
        losses = (
            losses if alpha is None else losses * (alpha * batch.y + (1 - alpha) * (1 - batch.y))
        )
    return batch.compute_mean(losses, class_weight)


def compute_self_adjusting_dice_loss(batch, gamma=0.01, class_weight=None):
    def compute_term(p):
        q = (1 - p.detach()) ** gamma * p
        return 1 - (2 * q + 1) / (q + 2)

    return batch.compute_mean(
        batch.compute_expectation(compute_term, class_weight) / batch.get_channel_divisor(),
        class_weight,
    )


def compute_pixel_ghm_loss(batch, bins=10, class_weight=None):
    difficulty, losses = (
        (batch.p - batch.y).abs(),
        batch.compute_expectation(compute_nll, class_weight),
    )
    if not batch.is_sigmoid:
        difficulty, losses = difficulty.sum(1, keepdim=True) / 2, losses.sum(1, keepdim=True)
    bin_indices = (difficulty * bins).long().clamp(max=bins - 1)
    weights = [w for w in (batch.w * (bin_indices == k) for k in range(bins)) if w.any()]
    return torch.stack([(losses * w).sum() / w.sum() for w in weights]).mean()


def compute_soft_dice_loss(
    batch,
    kind='dice',
    power=1,
    squared=False,
    soft_labels=True,
    generalised=False,
    smooth=1,
    class_weight=None,
    include_background=True,
    **options,
):
    p, y = batch.p, batch.y
    if batch.is_binary and class_weight:
        p, y = torch.cat([1 - p, p], 1), torch.cat([1 - y, y], 1)
    shared = torch.minimum(p, y) if soft_labels and not squared else p * y
    parts = shared, p ** (1 + squared) - shared, y ** (1 + squared) - shared
    sums = torch.stack([(batch.w * x).sum(batch.spatial_dims) for x in parts])
    factors = {'dice': (2, 1, 1), 'jaccard': (1, 1, 1), 'tversky': (1, 0.3, 0.7)}[kind]
    class_weights = batch.get_class_weights(class_weight, include_background)

    def compute_class_loss(rows, c):
        tp, fp, fn = sums[:, rows].sum(1)
        if generalised:
            areas = (tp + fn).detach()
            smallest = areas[(areas >= 0.5) & (class_weights > 0)].min()
            weights = class_weights / areas.clamp(min=smallest) ** 2
        else:
            weights = torch.eye(len(tp))[c]
        terms = (k * x for k, x in zip(factors, (tp, fp, fn), strict=True))
        tp, fp, fn = ((weights * x).sum() / weights.sum() for x in terms)
        return (1 - (tp + smooth) / (tp + fp + fn + smooth)) ** power

    return batch.compute_class_mean(compute_class_loss, class_weights, **options)


def compute_lovasz_iou_loss(
    batch, hinge=None, class_weight=None, include_background=True, **options
):
    is_hinge = batch.is_sigmoid and hinge is not False
    errors = (1 - batch.z * (2 * batch.y - 1)).relu() if is_hinge else (batch.p - batch.y).abs()

    def compute_class_loss(rows, c):
        counts = batch.w[rows, 0] > 0
        return compute_lovasz_extension(
            errors[rows, c][counts], batch.y[rows, c][counts], batch.w[rows, 0][counts]
        )

    options = {'classes': 'all' if batch.is_binary else 'present'} | options
    return batch.compute_class_mean(
        compute_class_loss, batch.get_class_weights(class_weight, include_background), **options
    )


def _compute_distances(batch, masks, spacing):
    """Return the distance to the other side of each mask, or 0 for an empty or full mask."""
    distances, valid = np.zeros(masks.shape), batch.valid.numpy()
    for n, c in np.ndindex(masks.shape[:2]):
        inside, outside = (x & valid[n, 0] for x in (masks[n, c].numpy(), ~masks[n, c].numpy()))
        if inside.any() and outside.any():
            distances[n, c] = sum(distance_transform_edt(~x, spacing) for x in (inside, outside))
    return torch.from_numpy(distances)


def _compute_distance_mean(
    batch, losses, class_weight=None, include_background=None, divisor='valid'
):
    class_weights = batch.to_column(
        batch.get_class_weights(class_weight, include_background).tolist()
    )
    return batch.compute_mean(losses * class_weights / class_weights.sum(), divisor=divisor)


def compute_boundary_distance_loss(batch, spacing=None, **options):
    distances = _compute_distances(batch, batch.y > 0.5, spacing)
    signed = torch.where(batch.y > 0.5, min(spacing or [1]) - distances, distances) * (
        distances > 0
    )
    return _compute_distance_mean(batch, batch.p * signed, **options)


def compute_hausdorff_dt_loss(batch, spacing=None, alpha=2, **options):
    field = sum(_compute_distances(batch, x > 0.5, spacing) ** alpha for x in (batch.p, batch.y))
    return _compute_distance_mean(batch, (batch.p - batch.y) ** 2 * field, **options)


def _compute_skeleton(batch, x, erosions):
    pool, axes = (
        (F.max_pool2d, F.max_pool3d)[len(batch.spatial_dims) - 2],
        np.eye(len(batch.spatial_dims), dtype=int),
    )

    def apply_max_pool(values, radius):
        sizes, margins = (2 * radius + 1).tolist(), radius.tolist()
        return pool(values.masked_fill(~batch.valid, -9), sizes, 1, margins)

    complement = 1
    for _ in range(erosions + 1):
        eroded = -torch.stack([apply_max_pool(-x, radius) for radius in axes]).amax(0)
        complement, x = (
            complement * (1 - (x - apply_max_pool(eroded, axes.sum(0))).relu() * batch.valid),
            eroded,
        )
    return 1 - complement


def compute_centreline_dice_loss(
    batch, erosions=3, smooth=1, class_weight=None, include_background=None, **options
):
    pairs = (
        (batch.w * _compute_skeleton(batch, batch.p, erosions), batch.y),
        (batch.w * _compute_skeleton(batch, batch.y, erosions), batch.p),
    )

    def compute_class_loss(rows, c):
        weights = [
            ((s * x)[rows, c].sum() + smooth) / (s[rows, c].sum() + smooth) for s, x in pairs
        ]
        return 1 - 2 / (1 / weights[0] + 1 / weights[1])

    return batch.compute_class_mean(
        compute_class_loss, batch.get_class_weights(class_weight, include_background), **options
    )


LOSSES = {
    'PixelCrossEntropyLoss': compute_pixel_cross_entropy_loss,
    'OhemCELoss': compute_ohem_ce_loss,
    'PixelFocalLoss': compute_pixel_focal_loss,
    'SelfAdjustingDiceLoss': compute_self_adjusting_dice_loss,
    'PixelGHMLoss': compute_pixel_ghm_loss,
    'SoftDiceLoss': compute_soft_dice_loss,
    'LovaszIoULoss': compute_lovasz_iou_loss,
    'BoundaryDistanceLoss': compute_boundary_distance_loss,
    'HausdorffDTLoss': compute_hausdorff_dt_loss,
    'CentrelineDiceLoss': compute_centreline_dice_loss,
}


def compute_reference_loss(
    name, logits, target, weight=None, use_sigmoid=False, align_corners=False, **options
):
    return LOSSES[name](DenseBatch(logits, target, weight, use_sigmoid, align_corners), **options)
