"""The box coding and the soft targets of mmdet's dense heads, for all priors of a batch."""

import math
from collections.abc import Sequence

import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor

from .....core.class_table import get_class_table
from .....core.class_targets import get_column_indices
from .....kernels import expr
from .....kernels.expr import Expr, where
from .....nn.box_iou import Box
from .....ops.formula import Columns, Formula, map_formula
from ....assigners.pairwise import compute_centre, compute_intersection_and_union

_MAX_LOG_RATIO = -math.log(16 / 1000)  # from the default `wh_ratio_clip` of the coder


def _select_coordinate(index: Expr, values: Sequence[Expr]) -> Expr:
    first_pair = where(index == 0, values[0], values[1])
    return where(index < 2, first_pair, where(index == 2, values[2], values[3]))


def _map_boxes(
    formula: Formula, first: Tensor, second: Tensor, mask: Tensor | None, **constants: object
) -> Tensor:
    """Compute `formula(first, second, coordinate_index)` as `(..., 4)`, or 0 outside `mask`."""
    boxes = Columns(first.unsqueeze(-2)), Columns(second.unsqueeze(-2))
    weight = None if mask is None else mask.unsqueeze(-1)
    return map_formula(formula, *boxes, get_column_indices(first), weight=weight, **constants)


def _get_size(box: Box) -> tuple[Expr, Expr]:
    return box[2] - box[0], box[3] - box[1]


def _compute_corner(index: Expr, centre: Sequence[Expr], size: Sequence[Expr]) -> Expr:
    return _select_coordinate(index, [centre[k] + x * size[k] for x in (-0.5, 0.5) for k in (0, 1)])


def _encode_delta(box: Box, anchor: Box, index: Expr, *, means: tuple, stds: tuple) -> Expr:
    size = _get_size(anchor)
    shifts = [(compute_centre(box)[k] - compute_centre(anchor)[k]) / size[k] for k in (0, 1)]
    deltas = shifts + [expr.log(_get_size(box)[k] / size[k]) for k in (0, 1)]
    return _select_coordinate(index, [(deltas[k] - means[k]) / stds[k] for k in range(4)])


def _clamp(value: Expr, low: float, high: float) -> Expr:
    return where(value < low, low, where(value > high, high, value))


def _decode_delta(
    delta: Box, anchor: Box, index: Expr, *, means: tuple, stds: tuple, max_shift: float | None
) -> Expr:
    values, size = [delta[k] * stds[k] + means[k] for k in range(4)], _get_size(anchor)
    shifts = [size[k] * values[k] for k in (0, 1)]
    if max_shift is None:
        log_ratios = [_clamp(x, -_MAX_LOG_RATIO, _MAX_LOG_RATIO) for x in values[2:]]
    else:
        log_ratios = [where(x > _MAX_LOG_RATIO, _MAX_LOG_RATIO, x) for x in values[2:]]
        shifts = [_clamp(x, -max_shift, max_shift) for x in shifts]
    centre = [compute_centre(anchor)[k] + shifts[k] for k in (0, 1)]
    return _compute_corner(index, centre, [size[k] * expr.exp(log_ratios[k]) for k in (0, 1)])


def _get_normalization(coder: DeltaXYWHBBoxCoder) -> dict[str, tuple]:
    return {'means': tuple(map(float, coder.means)), 'stds': tuple(map(float, coder.stds))}


def encode_deltas(
    coder: DeltaXYWHBBoxCoder, boxes: Tensor, anchors: Tensor, mask: Tensor | None
) -> Tensor:
    return _map_boxes(_encode_delta, boxes, anchors, mask, **_get_normalization(coder))


def decode_deltas(
    coder: DeltaXYWHBBoxCoder, deltas: Tensor, anchors: Tensor, mask: Tensor | None
) -> Tensor:
    max_shift = coder.ctr_clamp if coder.add_ctr_clamp else None
    constants = _get_normalization(coder)
    return _map_boxes(_decode_delta, deltas, anchors, mask, max_shift=max_shift, **constants)


def decode_distances(distances: Tensor, points: Tensor) -> Tensor:
    """The boxes whose sides are at `distances` from `points`, which are (x, y, x, y)."""
    signs = get_class_table((-1.0, -1.0, 1.0, 1.0), points.device, torch.float32)
    return torch.addcmul(points, distances, signs)


def _encode_distance(box: Box, point: Box, index: Expr, *, limit: float) -> Expr:
    distances = [point[k] - box[k] for k in (0, 1)] + [box[k] - point[k] for k in (2, 3)]
    return _clamp(_select_coordinate(index, distances), 0, limit)


def encode_distances(boxes: Tensor, points: Tensor, reg_max: int) -> Tensor:
    """The inverse of `decode_distances`, limited to GFL's bins as its coder does."""
    return _map_boxes(_encode_distance, boxes, points, None, limit=reg_max - 0.1)


def _decode_yolox(delta: Box, point: Box, index: Expr) -> Expr:
    centre = [delta[k] * point[k + 2] + point[k] for k in (0, 1)]
    return _compute_corner(index, centre, [expr.exp(delta[k]) * point[k] for k in (2, 3)])


def _encode_yolox(box: Box, point: Box, index: Expr) -> Expr:
    shifts = [(compute_centre(box)[k] - point[k]) / point[k + 2] for k in (0, 1)]
    log_ratios = [expr.log(_get_size(box)[k] / point[k + 2] + 1e-8) for k in (0, 1)]
    return _select_coordinate(index, shifts + log_ratios)


def decode_yolox_boxes(deltas: Tensor, points: Tensor) -> Tensor:
    return _map_boxes(_decode_yolox, deltas, points, None)


def encode_yolox_boxes(boxes: Tensor, points: Tensor) -> Tensor:
    return _map_boxes(_encode_yolox, boxes, points, None)


def compute_yolox_score(class_logit: Expr, object_logit: Expr) -> Expr:
    return expr.sqrt(expr.sigmoid(class_logit) * expr.sigmoid(object_logit))


def encode_soft_label(label: Expr, column: Expr, quality: Expr) -> Expr:
    return where(label == column, quality, 0)


def mask_background(label: Expr, value: Expr, *, num_classes: int) -> Expr:
    return where((label >= 0) & (label < num_classes), value, 0)


def _compute_score_weight(label: Expr, logit: Expr, *, num_classes: int) -> Expr:
    return mask_background(label, expr.sigmoid(logit), num_classes=num_classes)


def compute_side_weights(labels: Tensor, logits: Tensor, num_classes: int) -> Tensor:
    """GFL's weight of each of a prior's 4 sides: its highest score, or 0 for the background."""
    top_logits = logits.detach().amax(-1, keepdim=True).expand(*labels.shape, 4)
    return map_formula(
        _compute_score_weight, labels[..., None], top_logits, num_classes=num_classes
    )


def compute_iou_target(label: Expr, pred: Box, target: Box, *, num_classes: int) -> Expr:
    intersection, union = compute_intersection_and_union(pred, target)
    return mask_background(label, intersection / expr.maximum(union, 1e-6), num_classes=num_classes)


def compute_centerness(label: Expr, anchor: Box, box: Box, *, num_classes: int) -> Expr:
    centre = compute_centre(anchor)
    distances = [(centre[k] - box[k], box[k + 2] - centre[k]) for k in (0, 1)]
    x_ratio, y_ratio = (expr.minimum(*pair) / expr.maximum(*pair) for pair in distances)
    return mask_background(label, expr.sqrt(x_ratio * y_ratio), num_classes=num_classes)


def _scale_alignment(alignment: Expr, maxima: tuple[Expr, Expr]) -> Expr:
    return alignment / (maxima[0] + 1e-7) * maxima[1]


def normalize_alignment(metrics: Tensor, box_indices: Tensor, box_count: int) -> Tensor:
    """Scale the alignments of each box, so that their maximum equals its maximum IoU, as in TOOD.

    `metrics` is `(2, ..., N)`: the alignments and the IoUs. `box_indices` is `(..., N)`.
    """
    indices = box_indices.expand_as(metrics)
    maxima = metrics.new_zeros(*metrics.shape[:-1], box_count)
    maxima = maxima.scatter_reduce_(-1, indices, metrics, 'amax').gather(-1, indices)
    return map_formula(_scale_alignment, metrics[0], Columns(maxima.movedim(0, -1)))
