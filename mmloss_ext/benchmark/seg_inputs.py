"""Inputs for the segmentation benchmarks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE_INDEX = 255


class Shape(NamedTuple):
    """The size of a batch. With `trained`, the logits mostly agree with the labels."""

    batch_size: int
    class_count: int
    logit_size: tuple[int, int]
    label_size: tuple[int, int]
    trained: bool = False

    def __str__(self) -> str:
        sizes = 'x'.join(map(str, (self.batch_size, self.class_count, *self.logit_size)))
        name = f'{sizes} to {self.label_size[0]}x{self.label_size[1]}'
        return f'{name}, trained' if self.trained else name

    @property
    def floor_bytes(self) -> int:
        """Read the int64 labels once and the logits twice, and write their gradient."""
        logits = self.class_count * self.logit_size[0] * self.logit_size[1]
        return self.batch_size * (8 * self.label_size[0] * self.label_size[1] + 12 * logits)

    def make_inputs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Labels in patches, a tenth of them ignored, and logits that are random or mostly correct.

        Random logits make nearly every pixel hard. Trained ones make mining rank the pixels.
        """
        generator = torch.Generator().manual_seed(0)
        patches = torch.randint(self.class_count, (self.batch_size, 1, 8, 16), generator=generator)
        logits = torch.randn(
            self.batch_size, self.class_count, *self.logit_size, generator=generator
        )
        if self.trained:
            gt_labels = F.interpolate(patches.float(), self.logit_size).long()
            logits.scatter_add_(1, gt_labels, torch.full(gt_labels.shape, 12.0))
        patches[torch.rand(patches.shape, generator=generator) < 0.1] = IGNORE_INDEX
        labels = F.interpolate(patches.float(), self.label_size).long()[:, 0]
        return logits.to(device).requires_grad_(), labels.to(device)
