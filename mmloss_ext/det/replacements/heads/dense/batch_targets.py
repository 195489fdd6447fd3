"""The assigned and sampled priors of all images and levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from mmdet.models.task_modules import AssignResult, BaseSampler, RandomSampler, SamplingResult
from mmengine.structures import InstanceData
from torch import Tensor

from .....kernels.constants import get_constant
from ....assigners.batch import BatchAssignment
from ....assigners.ground_truth import GroundTruthBatch, pack_ground_truth
from ....assigners.pairwise import Assigner
from ....assigners.random_sampling import sample_randomly


class Annotations(NamedTuple):
    """The last three arguments of `loss_by_feat`."""

    instances: Sequence[InstanceData]
    metas: Sequence[dict]
    ignored: Sequence[InstanceData | None] | None


def _fill_outside(mask: Tensor, values: Tensor, fill: float) -> Tensor:
    """A Python scalar would cost `torch.where` one more launch."""
    return torch.where(mask, values, get_constant(fill, values.dtype, values.device))


@dataclass
class BatchTargets:
    """Each tensor is `(images, N, ...)`, except `priors`, which all images share."""

    priors: Tensor
    inside: Tensor | None  # None if all priors are inside all images
    gt: GroundTruthBatch
    assignment: BatchAssignment
    gt_inds: Tensor  # as in `assignment`, with -1 for the priors that are not sampled
    is_positive: Tensor
    labels: Tensor
    sample_count: int | None  # the `avg_factor` of a RandomSampler

    @cached_property
    def boxes(self) -> Tensor:
        return self.gt.gather_boxes(self.gt_inds)

    def mask_positives(self, values: Tensor) -> Tensor:
        return _fill_outside(self.is_positive, values, 0)

    def compute_label_weights(self, pos_weight: float) -> Tensor:
        """The result is boolean unless `pos_weight` is positive."""
        is_sampled = self.gt_inds >= 0
        if pos_weight <= 0:
            return is_sampled
        return is_sampled.float().masked_fill_(self.is_positive, pos_weight)

    def compute_avg_factor(self) -> Tensor:
        """The sum of the images' `SamplingResult.avg_factor`, as a float32 scalar."""
        if self.sample_count is not None:
            return self.priors.new_full((), self.sample_count, dtype=torch.float32)
        return self.is_positive.sum(1).clamp_(min=1).sum(dtype=torch.float32)

    def create_sampling_result(self, image: int) -> SamplingResult:
        """As in stock, its indices count only the priors that are inside the image."""
        fields = [self.priors, self.gt_inds[image], self.labels[image]]
        if self.inside is not None:
            indices = self.inside[image].nonzero()[:, 0]
            fields = [x.index_select(0, indices) for x in fields]
        priors, gt_inds, labels = fields
        boxes = self.gt.instances[image].bboxes
        positives, negatives = (mask.nonzero()[:, 0] for mask in (gt_inds > 0, gt_inds == 0))
        assigned = AssignResult(len(boxes), gt_inds, None, labels)
        flags = gt_inds.new_zeros(len(gt_inds), dtype=torch.uint8)
        has_negatives = self.sample_count is not None
        return SamplingResult(positives, negatives, priors, boxes, assigned, flags, has_negatives)


@dataclass
class SamplingResults(Sequence):
    """The list of the images' sampling results. It is built on use, because that synchronizes."""

    targets: BatchTargets

    @cached_property
    def _results(self) -> list[SamplingResult]:
        return list(map(self.targets.create_sampling_result, range(len(self))))

    def __len__(self) -> int:
        return len(self.targets.gt_inds)

    def __getitem__(self, index: int | slice) -> SamplingResult:
        return self._results[index]


def assign_targets(
    assigner: Assigner,
    sampler: BaseSampler,
    priors: Tensor,
    inside: Tensor | None,
    annotations: Annotations,
    num_classes: int,
    **inputs: object,
) -> BatchTargets:
    """`inputs` are the keywords of `assigner.assign_batch`."""
    gt = pack_ground_truth(annotations.instances, annotations.ignored)
    assignment = assigner.assign_batch(priors, gt, inside, **inputs)
    gt_inds, sample_count = assignment.gt_inds, None
    if isinstance(sampler, RandomSampler):
        sample = sample_randomly(gt_inds, sampler.num, sampler.pos_fraction, sampler.neg_pos_ub)
        sample_count = sum(max(count, 1) for count in sample.pos_counts + sample.neg_counts)
        is_positive, is_negative = sample.create_masks()
        gt_inds = _fill_outside(is_positive | is_negative, gt_inds, -1)
    is_positive = gt_inds > 0
    labels = _fill_outside(is_positive, gt.gather_labels(gt_inds), num_classes)
    return BatchTargets(priors, inside, gt, assignment, gt_inds, is_positive, labels, sample_count)
