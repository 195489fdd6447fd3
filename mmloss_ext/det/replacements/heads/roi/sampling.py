"""Assigns and samples the proposals of all images of a batch at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models.task_modules import BaseAssigner, BaseSampler, SamplingResult
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from .....integration.specification import UnsupportedError
from .....integration.stock import inherits_method
from ....assigners.ground_truth import GroundTruthBatch, pack_ground_truth
from ....assigners.max_iou import FusedMaxIoUAssigner
from ....assigners.pairwise import Assigner
from ....assigners.random_sampling import sample_randomly
from ....roi_batch import RoIBatch, stack_padded, upload_array
from ....samplers import HardRoISampler
from ..dense import requirements
from ..dense.base import resolve_or_none


def _assign_proposals(
    assigner: Assigner, proposals: Sequence[Tensor], gt: GroundTruthBatch, adds_gt: bool
) -> RoIBatch:
    """A ground-truth box that is added to the proposals is assigned to itself."""
    added_boxes = [x.bboxes if adds_gt else x.bboxes[:0] for x in gt.instances]
    images = list(zip(added_boxes, proposals, strict=True))
    boxes = stack_padded(images, 0)
    fixed_inds = np.full(boxes.shape[:2], -1, np.int64)  # 0 marks the proposals
    for row, (added, proposed) in zip(fixed_inds, images, strict=True):
        row[: len(added)] = np.arange(1, len(added) + 1)
        row[len(added) : len(added) + len(proposed)] = 0
    gt_inds = upload_array(fixed_inds, boxes)
    is_proposal = gt_inds == 0
    gt_inds = assigner.assign_batch(boxes, gt, is_proposal).gt_inds.where(is_proposal, gt_inds)
    return RoIBatch(boxes, gt_inds, gt.gather_labels(gt_inds), gt, proposals, adds_gt)


def _is_plain(boxes: object) -> bool:
    return isinstance(boxes, Tensor) and boxes.dtype == torch.float32 and boxes.shape[1:] == (4,)


class SamplingStage(NamedTuple):
    """The components of one stage of a RoI head."""

    bbox_assigner: BaseAssigner
    bbox_sampler: BaseSampler

    def resolve_assigner(self) -> Assigner:
        """Return the assigner of a batch, or raise `UnsupportedError`."""
        sampler = self.bbox_sampler
        if isinstance(sampler, HardRoISampler):
            if not inherits_method(sampler, HardRoISampler, 'sample'):
                raise UnsupportedError('its bbox_sampler overrides sample')
        else:
            requirements.require_stock(self, 'bbox_sampler', requirements.RANDOM_SAMPLER)
            if sampler.pos_sampler is not sampler or sampler.neg_sampler is not sampler:
                raise UnsupportedError('its bbox_sampler delegates to another sampler')
        return requirements.get_assigner(self, 'bbox_assigner', FusedMaxIoUAssigner)

    @torch.compiler.disable
    def sample_rois(
        self,
        feats: Sequence[Tensor],
        proposal_list: Sequence[InstanceData],
        data_samples: Sequence[DetDataSample],
    ) -> list[SamplingResult]:
        """As in stock, the `bboxes` of each of `proposal_list` become its `priors`."""
        if len(proposal_list) != len(data_samples):
            raise AssertionError(
                f'Expected the proposals of {len(data_samples)} images, got {len(proposal_list)}.'
            )
        for instances in proposal_list:
            instances.priors = instances.pop('bboxes')
        proposals = [x.priors for x in proposal_list]
        gt_list = [x.gt_instances for x in data_samples]
        ignored_list = [x.get('ignored_instances') for x in data_samples]
        assigner, sampler = resolve_or_none(self.resolve_assigner, gt_list), self.bbox_sampler
        if assigner is None or not all(map(_is_plain, proposals)):
            images = enumerate(zip(proposal_list, gt_list, ignored_list, strict=True))
            return [self._sample_image([x[k][None] for x in feats], *image) for k, image in images]
        gt = pack_ground_truth(gt_list, ignored_list)
        rois = _assign_proposals(assigner, proposals, gt, sampler.add_gt_as_proposals)
        if isinstance(sampler, HardRoISampler):
            return sampler.sample_batch(rois, feats)
        sample = sample_randomly(
            rois.gt_inds, sampler.num, sampler.pos_fraction, sampler.neg_pos_ub
        )
        return rois.gather_results(sample.get_indices(), sample.pos_counts, sample.neg_counts)

    def _sample_image(
        self,
        feats: Sequence[Tensor],
        proposals: InstanceData,
        gt_instances: InstanceData,
        ignored: InstanceData | None,
    ) -> SamplingResult:
        assigned = self.bbox_assigner.assign(proposals, gt_instances, ignored)
        return self.bbox_sampler.sample(assigned, proposals, gt_instances, feats=feats)
