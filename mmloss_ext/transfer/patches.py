"""Generates the patch windows of an image, and labels them from its ground-truth boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.checks import check_number

UNKNOWN = -1  # the label of a patch, or of an image for one class, that is excluded


class GroundTruthBoxes(NamedTuple):
    """The boxes of an image, in window coordinates and clipped to the image."""

    boxes: Tensor  # (n, 4), float64
    labels: Tensor
    ignored: Tensor  # difficult objects, crowds and boxes with zero area


def compute_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)


def compute_image_labels(objects: GroundTruthBoxes, num_classes: int) -> Tensor:
    """Return 1 or 0 per class, or UNKNOWN if all its objects are ignored, as in PASCAL VOC."""
    labels = torch.zeros(num_classes, dtype=torch.long)
    labels[objects.labels[objects.ignored]] = UNKNOWN
    labels[objects.labels[~objects.ignored]] = 1
    return labels


@dataclass(frozen=True)
class PatchRule:
    """Square sliding windows and their labels.

    Args:
        scales: A window's side is the image's shorter side divided by one of these.
        overlap: Minimum overlap of adjacent windows, as a fraction of their side.
        patch_share: Minimum fraction of a patch that a box must cover to label it.
        box_share: Minimum fraction of that box that the patch must contain.
        second_share: A patch that contains this fraction of another box is unlabelled. At 0, any
            overlap counts.
    """

    scales: Sequence[float] = (1, 1.3, 1.6, 2, 2.4, 2.8, 3.2, 3.6, 4)
    overlap: float = 0.5
    patch_share: float = 0.2
    box_share: float = 0.6
    second_share: float = 0.6

    def __post_init__(self) -> None:
        if not isinstance(self.scales, list | tuple) or not self.scales:
            raise ValueError(
                f'scales must be a non-empty list such as [1, 2], got {self.scales!r}.'
            )
        for scale in self.scales:
            check_number('scales', scale, 1)
        check_number('overlap', self.overlap, 0.5, 0.95)
        for name in 'patch_share', 'box_share', 'second_share':
            check_number(name, getattr(self, name), 0, 1)

    def _compute_offsets(self, length: int, side: int) -> Tensor:
        max_stride = max(side - math.ceil(side * self.overlap), 1)
        step_count = math.ceil((length - side) / max_stride)
        return torch.arange(step_count + 1) * (length - side) // max(step_count, 1)

    def generate_windows(self, height: int, width: int) -> Tensor:
        """Return integer (left, top, right, bottom) windows. Each scale covers the image."""
        sides = {max(round(min(height, width) / scale), 1) for scale in self.scales}
        windows = []
        for side in sorted(sides, reverse=True):
            offsets = (self._compute_offsets(length, side) for length in (width, height))
            corners = torch.cartesian_prod(*offsets)
            windows.append(torch.cat([corners, corners + side], 1))
        return torch.cat(windows)

    def assign_labels(self, windows: Tensor, objects: GroundTruthBoxes, background: int) -> Tensor:
        """Return per window a class, `background` if it intersects no box, or else UNKNOWN."""
        patches, boxes = windows[:, None].double(), objects.boxes
        low, high = patches.maximum(boxes)[..., :2], patches.minimum(boxes)[..., 2:]
        intersection = compute_area(torch.cat([low, high], -1))
        intersects = intersection > 0
        box_fraction = intersection / compute_area(boxes)
        covers_patch = intersection / compute_area(patches) >= self.patch_share
        matches = intersects & covers_patch & (box_fraction >= self.box_share)
        contains = matches | (intersects & (box_fraction >= self.second_share))
        selected = matches & ~objects.ignored & (contains.sum(1, keepdim=True) == 1)
        labels = torch.where(selected.any(1), (selected * objects.labels).sum(1), UNKNOWN)
        return labels.where(intersects.any(1), background)
