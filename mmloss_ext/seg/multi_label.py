"""Overlapping classes in mmseg, whose pipelines and metrics assume one class per pixel."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.structures import PixelData

from ..core.options import Options, option, required_option


class LabelsToChannels(Options):
    """Converts a label map to one binary mask per channel. It must follow `PackSegInputs`."""

    channels: Any = required_option('The label values of each channel.', kw_only=False)
    ignore_index: int = option(255, 'The label value that is ignored in all channels.')

    def check(self) -> None:
        is_nested_list = isinstance(self.channels, Sequence) and all(
            isinstance(labels, Sequence) and all(type(label) is int for label in labels)
            for labels in self.channels
        )
        if not is_nested_list or not self.channels:
            expected = 'a list of int labels per channel, such as [[1, 2], [2]]'
            raise ValueError(f'channels must be {expected}, got {self.channels!r}.')

    def __call__(self, results: dict) -> dict:
        if 'data_samples' not in results:
            problem = f"LabelsToChannels expects the key 'data_samples', got {list(results)}."
            raise ValueError(f'{problem} Move it after PackSegInputs.')
        sample = results['data_samples']
        if 'gt_sem_seg' in sample:
            labels = sample.gt_sem_seg.data
            masks = torch.cat([torch.isin(labels, labels.new_tensor(x)) for x in self.channels])
            masks = masks.to(torch.uint8 if self.ignore_index in range(256) else labels.dtype)
            masks.masked_fill_(labels == self.ignore_index, self.ignore_index)
            sample.gt_sem_seg = PixelData(data=masks)
        return results


class MultiLabelIoUMetric(BaseMetric):
    """IoU and Dice, in per cent, of each channel's sigmoid at `threshold` against its mask.

    `names` are the channel names in the log. A channel with no ground-truth pixel and no predicted
    pixel is excluded from the means.
    """

    def __init__(
        self,
        names: Sequence[str] | None = None,
        threshold: float = 0.5,
        ignore_index: int = 255,
        collect_device: str = 'cpu',
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device, prefix or '')
        self.names = names
        self.threshold = threshold
        self.ignore_index = ignore_index

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            scores = sample['seg_logits']['data']
            masks = sample['gt_sem_seg']['data'].to(scores.device)
            if masks.shape != scores.shape or len(self.names or masks) != len(masks):
                raise ValueError(
                    f'gt_sem_seg {tuple(masks.shape)}, seg_logits {tuple(scores.shape)} and '
                    f'names={self.names!r} must match. End the pipeline with LabelsToChannels.'
                )
            # mmseg has already applied the sigmoid if there is one channel.
            predicted = (scores if len(scores) == 1 else scores.sigmoid()) > self.threshold
            is_valid = (masks != self.ignore_index).all(0)
            target = masks > 0.5
            counts = [(x & is_valid).sum((1, 2)) for x in (predicted & target, predicted | target)]
            self.results.append(torch.stack(counts).cpu())

    def compute_metrics(self, results: list) -> dict[str, float]:
        intersection, union = torch.stack(results).sum(0).double()
        iou = 100 * intersection / union
        dice = 200 * intersection / (intersection + union)
        named_ious = zip(self.names or range(len(iou)), iou.tolist(), strict=True)
        means = {'mIoU': iou.nanmean().item(), 'mDice': dice.nanmean().item()}
        return means | {f'IoU.{name}': value for name, value in named_ious}
