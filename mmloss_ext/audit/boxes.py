"""Finds label errors among the boxes of an image."""

from collections.abc import Iterator

import torch
from mmengine.structures import BaseDataElement, InstanceData
from torch import Tensor

from ..det.matching import BoxOverlaps
from .findings import Box, Finding

_MATCH_IOU = 0.5  # from this IoU, two boxes show the same object
_NEAR_IOU = 0.2  # from this IoU, they may show the same object
_ACCURATE_IOU = 0.75  # from this IoU, a box is not misplaced


def _round_box(corners: Tensor) -> Box:
    return tuple(round(coordinate, 1) for coordinate in corners.tolist())


def _find_maximum(values: Tensor) -> tuple[float, int]:
    return (values.max().item(), int(values.argmax())) if len(values) else (0.0, -1)


def _find_gt_errors(gt: InstanceData, pred: InstanceData, ious: Tensor) -> Iterator[Finding]:
    """The most likely error of each ground-truth box."""
    is_same_class = gt.labels[:, None] == pred.labels
    # A prediction that better matches another box of its class is no evidence about this one.
    best_ious = (ious * is_same_class).amax(0)
    is_available = (ious >= best_ious) | (best_ious < _MATCH_IOU)
    for index, label in enumerate(gt.labels.tolist()):
        box = _round_box(gt.bboxes[index])
        is_match = ious[index] >= _MATCH_IOU
        near_scores = pred.scores * is_available[index] * (ious[index] >= _NEAR_IOU)
        label_score = _find_maximum(pred.scores * is_same_class[index] * is_match)[0]
        other_score, other_index = _find_maximum(near_scores * ~is_same_class[index] * is_match)
        near_score, near_index = _find_maximum(near_scores * is_same_class[index])
        findings = [Finding('spurious', label, None, (1 - _find_maximum(near_scores)[0]) ** 4, box)]
        if (margin := other_score - label_score) > 0:
            suggestion = int(pred.labels[other_index])
            findings.append(Finding('wrong class', label, suggestion, margin, box))
        if near_score:
            iou_deficit = max(_ACCURATE_IOU - ious[index, near_index].item(), 0)
            score = near_score * min(iou_deficit / (_ACCURATE_IOU - _MATCH_IOU), 1)
            suggested_box = _round_box(pred.bboxes[near_index])
            findings.append(Finding('misplaced', label, label, score, box, suggested_box))
        yield max(findings, key=lambda finding: finding.score)


def find_box_errors(sample: BaseDataElement) -> Iterator[Finding]:
    """`sample` holds ground-truth and predicted boxes as `(N, 4)` tensors."""
    gt, pred = sample.gt_instances, sample.pred_instances
    compute_overlaps = BoxOverlaps()
    ious = compute_overlaps(gt.bboxes, pred.bboxes)
    if len(gt):
        yield from _find_gt_errors(gt, pred, ious)
    overlaps = [ious, pred.scores.new_zeros(1, len(pred))]
    if ignored := sample.get('ignored_instances'):
        overlaps.append(compute_overlaps(pred.bboxes, ignored.bboxes, 'iof').T)
    coverage = (torch.cat(overlaps).amax(0) / _MATCH_IOU).clamp(max=1)
    scores = pred.scores * (1 - coverage**2)
    # Of several predictions of one object, only the most confident is reported.
    is_duplicate = compute_overlaps(pred.bboxes, pred.bboxes) >= _MATCH_IOU
    scores *= ~(is_duplicate & (pred.scores > pred.scores[:, None])).any(1)
    for score, label, box in zip(scores.tolist(), pred.labels.tolist(), pred.bboxes, strict=True):
        yield Finding('missing', None, label, score, _round_box(box))
