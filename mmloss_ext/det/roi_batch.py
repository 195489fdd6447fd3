"""The assigned and the sampled RoIs of all images of a batch. Importing it imports mmdet."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import TypeAlias

import numpy as np
import torch
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from torch import Tensor

from .assigners.ground_truth import GroundTruthBatch, upload

Boxes: TypeAlias = Tensor | BaseBoxes


def upload_array(values: np.ndarray, like: Tensor) -> Tensor:
    return upload(torch.from_numpy(values), like.device)


def download_tensors(**tensors: Tensor | None) -> dict[str, np.ndarray]:
    """Copy float32 tensors to the host, with one synchronization. None is omitted."""
    present = {name: x for name, x in tensors.items() if x is not None}
    values = torch.cat([x.flatten() for x in present.values()]).cpu().numpy()
    parts = np.split(values, list(accumulate(x.numel() for x in present.values())))
    return {name: parts[k].reshape(x.shape) for k, (name, x) in enumerate(present.items())}


def stack_padded(images: Sequence[Sequence[Tensor]], value: int) -> Tensor:
    """Concatenate the tensors of each image, and append at least one row of `value` to each."""
    counts = [sum(x.shape[0] for x in parts) for parts in images]
    row_count, like = max(counts) + 1, images[0][-1]
    padding = like.new_full((row_count, *like.shape[1:]), value)
    rows = [(*parts, padding[count:]) for parts, count in zip(images, counts, strict=True)]
    return torch.cat(list(chain(*rows))).unflatten(0, (len(images), row_count))


def create_rois(images: Sequence[Sequence[Boxes]]) -> Tensor:
    """mmdet's `bbox2roi` of the concatenated boxes of each image."""
    tensors = [list(map(get_box_tensor, parts)) for parts in images]
    boxes = torch.cat(list(chain(*tensors)))
    counts = [sum(x.shape[0] for x in parts) for parts in tensors]
    image_indices = np.arange(len(images), dtype=np.float32).repeat(counts)
    return torch.cat([upload_array(image_indices[:, None], boxes).to(boxes.dtype), boxes], 1)


def _match_box_type(boxes: Tensor, like: Boxes) -> Boxes:
    return boxes if isinstance(like, Tensor) else type(like)(boxes, clone=False)


@dataclass
class RoIBatch:
    """Each tensor is `(images, N, ...)`. An image's padding comes last, with a `gt_inds` of -1."""

    boxes: Tensor
    gt_inds: Tensor
    labels: Tensor
    gt: GroundTruthBatch
    proposals: Sequence[Boxes]
    has_gt_rows: bool  # whether an image's ground-truth boxes precede its proposals

    def gather_results(
        self, indices: tuple[Tensor, Tensor], pos_counts: Sequence[int], neg_counts: Sequence[int]
    ) -> list[SamplingResult]:
        """`indices` are the image and row indices. Each image has its positives first."""
        gt_inds = self.gt_inds[indices]
        assigned_inds = gt_inds - 1
        is_gt = indices[1] == (assigned_inds if self.has_gt_rows else -1)
        fields = {
            'inds': indices[1],
            'priors': self.boxes[indices],
            'is_gt': is_gt.view(torch.uint8),
            'assigned_gt_inds': assigned_inds,
            'gt_labels': self.labels[indices],
            'gt_bboxes': self.gt.box_table[indices[0], gt_inds],
        }
        counts = list(chain(*zip(pos_counts, neg_counts, strict=True)))
        parts = {name: x.split_with_sizes(counts) for name, x in fields.items()}
        results = []
        for image, proposals in enumerate(self.proposals):
            result = object.__new__(SamplingResult)  # its constructor would index each image
            vars(result).update({f'pos_{name}': x[2 * image] for name, x in parts.items()})
            result.neg_inds = parts['inds'][2 * image + 1]
            result.pos_priors = _match_box_type(result.pos_priors, proposals)
            result.neg_priors = _match_box_type(parts['priors'][2 * image + 1], proposals)
            gt_boxes = self.gt.instances[image].bboxes
            result.pos_gt_bboxes = _match_box_type(result.pos_gt_bboxes, gt_boxes)
            result.num_gts = self.gt.counts[image]
            result.num_pos, result.num_neg = max(pos_counts[image], 1), max(neg_counts[image], 1)
            result.avg_factor, result.avg_factor_with_neg = result.num_pos + result.num_neg, True
            results.append(result)
        return results

    def select_rows(
        self, positives: Sequence[np.ndarray], negatives: Sequence[np.ndarray]
    ) -> list[SamplingResult]:
        """`gather_results` for the row indices of each image, which are on the host."""
        pos_counts, neg_counts = list(map(len, positives)), list(map(len, negatives))
        rows = np.concatenate(list(chain(*zip(positives, negatives, strict=True))))
        images = np.arange(len(positives)).repeat(np.add(pos_counts, neg_counts))
        indices = upload_array(np.stack([images, rows], dtype=np.int64), self.boxes)
        return self.gather_results((indices[0], indices[1]), pos_counts, neg_counts)


class SampledRoIs:
    """The sampling results of any sampler, concatenated in the order of the box head's rows."""

    def __init__(self, results: Sequence[SamplingResult]) -> None:
        self.results = results
        counts = [(x.pos_priors.shape[0], x.neg_priors.shape[0]) for x in results]
        self._is_positive = np.tile([True, False], len(results)).repeat(list(chain(*counts)))
        self.count = len(self._is_positive)
        self.pos_count = int(self._is_positive.sum())

    @cached_property
    def pos_rows(self) -> Tensor:
        return upload_array(np.flatnonzero(self._is_positive).astype(np.int64), self.pos_labels)

    @cached_property
    def pos_labels(self) -> Tensor:
        return torch.cat([x.pos_gt_labels for x in self.results]).long()

    @cached_property
    def pos_priors(self) -> Tensor:
        return torch.cat([get_box_tensor(x.pos_priors) for x in self.results])

    @cached_property
    def pos_gt_boxes(self) -> Tensor:
        return torch.cat([get_box_tensor(x.pos_gt_bboxes) for x in self.results])

    def scatter_positives(self, values: Tensor, fill: float) -> Tensor:
        """A row for each RoI: `values` for the positives, and `fill` for the negatives."""
        rows = values.new_full((self.count, *values.shape[1:]), fill)
        return rows.index_copy_(0, self.pos_rows, values)

    def compute_label_weights(self, pos_weight: float) -> Tensor:
        weights = np.where(self._is_positive, pos_weight if pos_weight > 0 else 1, 1)
        return upload_array(weights.astype(np.float32), self.pos_labels)

    def select_deltas(self, bbox_pred: Tensor, class_count: int, labels: Tensor) -> Tensor:
        """The prediction of each positive for its class. A `class_count` of 1 is class-agnostic."""
        rows = self.pos_rows if class_count == 1 else labels.add(self.pos_rows, alpha=class_count)
        return bbox_pred.reshape(self.count * class_count, -1).index_select(0, rows)
