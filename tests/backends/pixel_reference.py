"""The pixel losses in float64, on full-size logits, implemented directly from their formulas."""

import math

import torch
import torch.nn.functional as F

IGNORE = 255


def create_pixel_inputs(seed, images=2, classes=4, source=(5, 7), output=(13, 19), scale=2.0):
    generator = torch.Generator().manual_seed(seed)
    logits = scale * torch.randn(images, classes, *source, generator=generator)
    labels = torch.randint(max(classes, 2), (images, *output), generator=generator)
    labels[torch.rand(labels.shape, generator=generator) < 0.2] = IGNORE
    return logits, labels


class Pixels:
    """The valid pixels, flattened: logits `z`, labels `y`, weights `w` and probabilities `p`."""

    def __init__(self, logits, labels, weight=None, align_corners=False):
        full = F.interpolate(logits, labels.shape[1:], mode='bilinear', align_corners=align_corners)
        valid = labels != IGNORE
        self.images, self.size = len(labels), labels.numel()
        self.z, self.y = full.movedim(1, -1)[valid], labels[valid]
        self.image = valid.nonzero()[:, 0]
        self.positions, self.labels = valid.nonzero().tolist(), labels
        self.w = torch.ones(len(self.y)).double() if weight is None else weight[valid].double()
        self.binary = logits.shape[1] == 1
        if self.binary:
            self.log_p = torch.cat([F.logsigmoid(-self.z), F.logsigmoid(self.z)], 1)
        else:
            self.log_p = self.z.log_softmax(1)
        self.classes = self.log_p.shape[1]
        self.hot = F.one_hot(self.y, self.classes).double()
        self.nll = -(self.log_p * self.hot).sum(1)
        self.p = (-self.nll).exp()

    def create_table(self, values):
        return torch.tensor([1.0] * self.classes if values is None else values, dtype=torch.float64)

    def compute_mean(self, losses, weight, divisor, class_weight=None):
        divisors = {
            'valid': self.create_table(class_weight)[self.y].sum(),
            'kept': weight.sum(),
            'all': self.size,
        }
        return (losses * weight).sum() / divisors[divisor]

    def get_group_masks(self, per_image):
        masks = [self.image == n for n in range(self.images)] if per_image else [self.image >= 0]
        return [mask & (self.w > 0) for mask in masks if self.w[mask].sum() > 0]


def _compute_cross_entropies(px, class_weight, smoothing):
    target = px.hot * (1 - smoothing) + smoothing / px.classes
    return -(target * px.log_p * px.create_table(class_weight)).sum(1)


def pixel_cross_entropy(
    px, class_weight=None, label_smoothing=0, use_sigmoid=False, divisor='valid'
):
    if use_sigmoid and not px.binary:
        target = px.hot * (1 - label_smoothing) + label_smoothing / 2
        losses_by_class = -(target * F.logsigmoid(px.z) + (1 - target) * F.logsigmoid(-px.z))
        return px.compute_mean(
            (losses_by_class * px.create_table(class_weight)).mean(1), px.w, divisor
        )
    return px.compute_mean(
        _compute_cross_entropies(px, class_weight, label_smoothing), px.w, divisor, class_weight
    )


def select_hard_pixels(
    px, thresh=0.7, min_kept=1 / 16, class_weight=None, progress=1, min_kept_per='image'
):
    count = min_kept * (px.images if min_kept_per == 'image' else 1)
    if isinstance(min_kept, float):
        count = math.ceil(min_kept * len(px.y))
    count = math.floor(progress * count + (1 - progress) * len(px.y))
    score = px.nll * (px.create_table(class_weight)[px.y] if thresh is None else 1)
    order = [i for i in score.argsort(descending=True, stable=True).tolist() if px.w[i] != 0]
    mask = px.p < (thresh or 0)
    mask[order[:count]] = True
    return mask


def _find_edges(px, radius):
    def is_edge_pixel(n, y, x):
        window = px.labels[
            n, max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1
        ]
        return bool(((window != px.labels[n, y, x]) & (window != IGNORE)).any())

    return torch.tensor([is_edge_pixel(*position) for position in px.positions])


def ohem_cross_entropy(
    px, class_weight=None, label_smoothing=0, divisor='kept', edge_radius=0, edge_weight=1, **mining
):
    edge = _find_edges(px, edge_radius)
    weight = (
        (select_hard_pixels(px, class_weight=class_weight, **mining) | edge)
        * (1 + edge_weight * edge)
        * px.w
    )
    return px.compute_mean(
        _compute_cross_entropies(px, class_weight, label_smoothing), weight, divisor, class_weight
    )


def edge_ohem_cross_entropy(px, edge_radius=2, **options):
    return ohem_cross_entropy(px, edge_radius=edge_radius, **options)


def pixel_focal_loss(
    px, gamma=2, alpha=None, class_weight=None, use_sigmoid=False, divisor='valid'
):
    if use_sigmoid or px.binary:
        target = px.hot[:, 1:] if px.binary else px.hot
        p_t = torch.where(target == 1, px.z, -px.z).sigmoid()
        losses_by_class = -((1 - p_t) ** gamma) * p_t.log()
        if alpha is not None:
            losses_by_class = losses_by_class * (target * alpha + (1 - target) * (1 - alpha))
        if not px.binary:
            return px.compute_mean(
                (losses_by_class * px.create_table(class_weight)).sum(1), px.w, divisor
            )
        losses = losses_by_class[:, 0]
    else:
        losses = (1 - px.p) ** gamma * px.nll * (1 if alpha is None else alpha)
    return px.compute_mean(
        losses * px.create_table(class_weight)[px.y], px.w, divisor, class_weight
    )


def self_adjusting_dice_loss(
    px, gamma=0.01, smooth=1, detach=True, class_weight=None, divisor='valid'
):
    factor = (1 - px.p) ** gamma
    q = (factor.detach() if detach else factor) * px.p
    losses = (1 - (2 * q + smooth) / (q + 1 + smooth)) * px.create_table(class_weight)[px.y]
    return px.compute_mean(losses, px.w, divisor, class_weight)


def pixel_ghm_loss(px, bins=10, class_weight=None):
    bin_indices = ((1 - px.p) * bins).long().clamp(max=bins - 1)
    losses = px.nll * px.create_table(class_weight)[px.y] * px.w
    members = [bin_indices == b for b in range(bins) if px.w[bin_indices == b].sum() > 0]
    return torch.stack([losses[m].sum() / px.w[m].sum() for m in members]).mean()


def _compute_class_mean(px, compute_class_loss, table, classes, per_image):
    means = []
    for group in px.get_group_masks(per_image):
        class_indices = [
            c for c in range(px.classes) if classes == 'all' or (px.y[group] == c).any()
        ]
        if table[class_indices].sum() > 0:
            means.append(
                sum(table[c] * compute_class_loss(group, c) for c in class_indices)
                / table[class_indices].sum()
            )
    return torch.stack(means).mean()


def soft_dice_loss(
    px,
    kind='dice',
    smooth=1,
    class_weight=None,
    classes='all',
    per_image=False,
    fp_weight=0.3,
    fn_weight=0.7,
):
    def compute_class_loss(group, c):
        p, y, w = px.log_p[group, c].exp(), px.hot[group, c], px.w[group]
        tp, fp, fn = (w * p * y).sum(), (w * p * (1 - y)).sum(), (w * (1 - p) * y).sum()
        if kind == 'dice':
            return 1 - (2 * tp + smooth) / ((w * p).sum() + (w * y).sum() + smooth)
        errors = fp + fn if kind == 'jaccard' else fp_weight * fp + fn_weight * fn
        return 1 - (tp + smooth) / (tp + errors + smooth)

    table = px.create_table([0, 1] if px.binary and class_weight is None else class_weight)
    return _compute_class_mean(px, compute_class_loss, table, classes, per_image)


def compute_lovasz_extension(errors, is_target, weights):
    order = errors.argsort(descending=True, stable=True)
    is_target, weights = is_target[order], weights[order]
    target_weight = (is_target * weights).sum()
    jaccard = 1 - (target_weight - (is_target * weights).cumsum(0)) / (
        target_weight + ((1 - is_target) * weights).cumsum(0)
    )
    return (errors[order] * jaccard.diff(prepend=jaccard.new_zeros(1))).sum()


def lovasz_iou_loss(px, hinge=None, class_weight=None, classes='present', per_image=False):
    if px.binary if hinge is None else hinge:
        errors = (1 - (px.log_p[:, 1] - px.log_p[:, 0]) * (2 * px.y - 1)).relu()
        weights = px.w * px.create_table(class_weight)[px.y]
        losses = [
            compute_lovasz_extension(errors[g], px.hot[g, 1], weights[g])
            for g in px.get_group_masks(per_image)
        ]
        return torch.stack(losses).mean()

    def compute_class_loss(group, c):
        is_target = px.hot[group, c]
        return compute_lovasz_extension(
            (is_target - px.log_p[group, c].exp()).abs(), is_target, px.w[group]
        )

    return _compute_class_mean(
        px, compute_class_loss, px.create_table(class_weight), classes, per_image
    )
