"""The geometry that maps a head's logits to the original size of an image."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Resize:
    """One bilinear `F.interpolate`."""

    size: tuple[int, int]
    align_corners: bool

    def apply(self, images: Tensor) -> Tensor:
        return F.interpolate(images, self.size, mode='bilinear', align_corners=self.align_corners)

    def compute_mapping(self, axis: int, source_size: int) -> tuple[float, float]:
        """Return `scale` and `offset`, in float32 as torch computes them.

        Output `i` samples the source at `scale * (i + offset) - offset`, clamped at 0.
        """
        if self.align_corners:
            return float(np.float32((source_size - 1) / max(self.size[axis] - 1, 1))), 0.0
        return float(np.float32(source_size / self.size[axis])), 0.5


@dataclass(frozen=True)
class ResizePlan:
    """A resize, a crop and a second resize.

    `rows` and `columns` are the indices that the crop keeps. A step of -1 flips that axis.
    """

    first: Resize
    rows: range
    columns: range
    second: Resize

    def get_resize_flags(self, logits: Tensor) -> tuple[bool, bool]:
        """Whether each resize changes the size."""
        crop_size = len(self.rows), len(self.columns)
        return logits.shape[-2:] != self.first.size, crop_size != self.second.size

    def apply(self, logits: Tensor) -> Tensor:
        """Map `(C, h, w)` to `(C, *second.size)` with torch's operators, in the same dtype."""
        with torch.autocast('cuda' if logits.is_cuda else 'cpu', enabled=False):
            images = self.first.apply(logits[None])
            for axis, indices in (2, self.rows), (3, self.columns):
                images = images.narrow(axis, min(indices[0], indices[-1]), len(indices))
                images = images.flip(axis) if indices.step < 0 else images
            return self.second.apply(images)[0]
