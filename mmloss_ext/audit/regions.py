"""Finds label errors in the label map of an image."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch
from mmengine.structures import BaseDataElement
from scipy import ndimage
from torch import Tensor

from .findings import Finding, Kind

# A region of this area fraction scores 0.5 if the prediction leads its label by these log-odds.
_REFERENCE_FRACTION, _REFERENCE_LOG_ODDS = 0.01, 6
# Models are confidently wrong along edges. The width is relative to the image's mean side length.
_BORDER_WIDTH, _BORDER_WEIGHT = 1 / 140, 0.1
_MAJORITY_FRACTION = 0.6
_MIN_AREA_FRACTION = 2e-4


def _find_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's component index, and each component's left, top, width, height and area."""
    return cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)[1:3]


def _classify_error(mask: np.ndarray, labels: np.ndarray, predicted: int, fraction: float) -> Kind:
    """`mask` is predicted as class `predicted`, and covers `fraction` of its labeled region."""
    neighbors = labels[ndimage.binary_dilation(mask, iterations=2) & ~mask]
    adjacent_fraction = (neighbors == predicted).sum() / max((neighbors >= 0).sum(), 1)
    if fraction > _MAJORITY_FRACTION:
        return 'spurious' if adjacent_fraction > _MAJORITY_FRACTION else 'wrong class'
    return 'misplaced' if adjacent_fraction > 0.25 else 'missing'


def _find_map_errors(probabilities: Tensor, gt: Tensor, valid: Tensor) -> Iterator[Finding]:
    """`probabilities` is `(C, H, W)`. `gt` and `valid` are `(H, W)`."""
    maxima, argmax = probabilities.max(0)
    log_odds = (maxima / probabilities.gather(0, (gt * valid)[None])[0]).log()
    labels, predictions = (torch.where(valid, x, -1).numpy() for x in (gt, argmax))
    is_wrong = labels != predictions
    border_width = max(round(_BORDER_WIDTH * labels.size**0.5), 1)
    is_interior = ndimage.binary_erosion(is_wrong, iterations=border_width, border_value=1)
    weights = (log_odds.numpy() / _REFERENCE_LOG_ODDS).clip(max=2) ** 3
    weights = weights * np.where(is_interior, 1, _BORDER_WEIGHT)
    min_area = max(_MIN_AREA_FRACTION * labels.size, 1)
    for label in np.unique(labels[is_wrong]).tolist():
        has_label = labels == label
        regions, region_stats = _find_components(has_label)
        counts = np.bincount(predictions[has_label & is_wrong])
        for predicted in np.flatnonzero(counts >= min_area).tolist():
            components, stats = _find_components(has_label & (predictions == predicted))
            for index, (left, top, width, height, area) in enumerate(stats[1:].tolist(), 1):
                if area < min_area:
                    continue
                box = left, top, left + width, top + height
                window = np.s_[max(top - 2, 0) : box[3] + 2, max(left - 2, 0) : box[2] + 2]
                mask = components[window] == index
                region_area = region_stats[regions[window][mask][0], cv2.CC_STAT_AREA]
                kind = _classify_error(mask, labels[window], predicted, area / region_area)
                evidence = float(weights[window][mask].sum() / (_REFERENCE_FRACTION * labels.size))
                yield Finding(kind, label, predicted, evidence / (1 + evidence), box, area=area)


def find_region_errors(sample: BaseDataElement, ignore_index: int) -> Iterator[Finding]:
    logits, labels = sample.seg_logits.data.float(), sample.gt_sem_seg.data.long()
    valid = (labels != ignore_index).all(0)
    if len(labels) == 1:
        # With one channel, mmseg has already applied the sigmoid.
        probabilities = torch.cat([1 - logits, logits]) if len(logits) == 1 else logits.softmax(0)
        yield from _find_map_errors(probabilities, labels[0], valid)
        return
    for channel, (probability, mask) in enumerate(zip(logits.sigmoid(), labels, strict=True)):
        for finding in _find_map_errors(torch.stack([1 - probability, probability]), mask, valid):
            label, suggestion = (channel, None) if finding.label else (None, channel)
            yield finding._replace(label=label, suggestion=suggestion)
