"""The replacements of RTMDet and TOOD, whose class targets are the quality of the assignment."""

from collections.abc import Sequence

import torch
from mmdet.models import dense_heads
from mmdet.utils import reduce_mean
from mmengine import MessageHub
from mmengine.structures import InstanceData
from torch import Tensor

from .....nn.base import Loss
from .....ops import Columns
from ....assigners import dynamic_k, top_k
from ....assigners.pairwise import Assigner
from . import formulas, image_targets, requirements
from .base import BatchedHead, Levels, join_levels, mask_priors, split_levels
from .batch_targets import Annotations, BatchTargets, SamplingResults
from .level_losses import compute_terms, sum_by_level
from .prior_grid import flatten_levels, get_prior_grid


class _AlignedHead(BatchedHead):
    def create_target_lists(
        self, targets: BatchTargets, quality: Tensor, anchor_list: list, valid_flag_list: list
    ) -> list[list[Tensor]]:
        labels = targets.labels, self.get_label_weights(targets).float()
        lists = split_levels(anchor_list[0], mask_priors(targets), *labels, targets.boxes, quality)
        join_levels(anchor_list, valid_flag_list)
        return lists


class RTMDetHead(_AlignedHead, image_targets.RTMDetTargets, dense_heads.RTMDetHead):
    def resolve_assigners(self) -> Sequence[Assigner]:
        classes = dynamic_k.FusedDynamicSoftLabelAssigner, dynamic_k.FusedSimOTAAssigner
        return [requirements.get_assigner(self, 'assigner', *classes)]

    def resolve_losses(self) -> Sequence[Loss]:
        requirements.require_generator(self, requirements.POINT_GENERATOR)
        loss_cls = requirements.get_quality_loss(self, 'loss_cls')
        return [loss_cls, requirements.get_loss(self, 'loss_bbox')]

    def compute_batched_losses(
        self, cls_scores: Levels, bbox_preds: Levels, annotations: Annotations
    ) -> tuple[dict, BatchTargets] | None:
        """Return the result of `loss_by_feat` and its targets, or None to fall back."""
        if not (resolved := self.find_components(cls_scores, annotations)):
            return None
        (assigner,), (loss_cls, loss_bbox) = resolved
        grid = get_prior_grid(self.prior_generator, cls_scores)
        scores = flatten_levels(cls_scores, self.cls_out_channels)
        boxes = formulas.decode_distances(flatten_levels(bbox_preds, 4), grid.points)
        targets = self.assign_grid(assigner, grid, annotations, scores=scores, pred_boxes=boxes)
        quality = targets.mask_positives(targets.assignment.max_overlaps)
        box_weights = self.map_foreground(formulas.mask_background, targets, quality)
        quality_sum, weight_sum = reduce_mean(quality.sum()), reduce_mean(box_weights.sum())
        labels = targets.labels, self.get_label_weights(targets)
        losses = sum_by_level(
            grid,
            len(scores),
            loss_cls=compute_terms(loss_cls, scores, *labels, quality_sum, quality=quality),
            loss_bbox=compute_terms(loss_bbox, boxes, targets.boxes, box_weights, weight_sum),
        )
        return losses, targets

    @torch.compiler.disable
    def loss_by_feat(
        self,
        cls_scores: Levels,
        bbox_preds: Levels,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
    ) -> dict:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        if result := self.compute_batched_losses(cls_scores, bbox_preds, annotations):
            return result[0]
        return super().loss_by_feat(cls_scores, bbox_preds, *annotations)

    @torch.compiler.disable
    def get_targets(
        self,
        cls_scores: Tensor,
        bbox_preds: Tensor,
        anchor_list: list,
        valid_flag_list: list,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
        unmap_outputs: bool = True,
    ) -> tuple:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        priors = anchor_list, valid_flag_list
        if not (assigners := self.find_assigners(anchor_list, annotations, unmap_outputs)):
            return super().get_targets(cls_scores, bbox_preds, *priors, *annotations, unmap_outputs)
        inputs: dict = {'scores': cls_scores, 'pred_boxes': bbox_preds}
        targets = self.assign_lists(assigners[0], *priors, annotations, **inputs)
        quality = targets.mask_positives(targets.assignment.max_overlaps)
        return *self.create_target_lists(targets, quality, *priors), SamplingResults(targets)


class TOODHead(_AlignedHead, image_targets.TOODTargets, dense_heads.TOODHead):
    target_methods = '_get_targets_single', 'get_num_level_anchors_inside'
    loss_methods = *BatchedHead.loss_methods, 'centerness_target'

    def resolve_assigners(self) -> Sequence[Assigner]:
        requirements.require_decoded_boxes(self)
        return [
            requirements.get_assigner(self, 'assigner', top_k.FusedATSSAssigner),
            requirements.get_assigner(self, 'alignment_assigner', top_k.FusedTaskAlignedAssigner),
        ]

    def resolve_losses(self) -> Sequence[Loss]:
        requirements.require_generator(self, requirements.ANCHOR_GENERATOR)
        return [
            requirements.get_loss(self, 'initial_loss_cls'),
            requirements.get_quality_loss(self, 'loss_cls'),
            requirements.get_loss(self, 'loss_bbox'),
        ]

    def _update_epoch(self) -> bool:
        """Return whether the head is in its initial phase, in which it assigns as ATSS does."""
        self.epoch = MessageHub.get_current_instance().get_info('epoch')
        return self.epoch < self.initial_epoch

    def _get_alignment_inputs(self, scores: Tensor, boxes: Tensor) -> dict:
        return {'scores': scores, 'pred_boxes': boxes, 'alpha': self.alpha, 'beta': self.beta}

    def _compute_quality(self, targets: BatchTargets) -> Tensor:
        assigned = targets.assignment
        if assigned.assign_metrics is None:
            return targets.is_positive.float()
        metrics = targets.mask_positives(
            torch.stack([assigned.assign_metrics, assigned.max_overlaps])
        )
        box_count = max(targets.gt.counts) + 1
        return formulas.normalize_alignment(metrics, targets.gt_inds.clamp(min=0), box_count)

    @torch.compiler.disable
    def loss_by_feat(
        self,
        cls_scores: Levels,
        bbox_preds: Levels,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
    ) -> dict:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        if not (resolved := self.find_components(cls_scores, annotations)):
            return super().loss_by_feat(cls_scores, bbox_preds, *annotations)
        (initial_assigner, assigner), (initial_loss_cls, loss_cls, loss_bbox) = resolved
        grid = get_prior_grid(self.prior_generator, cls_scores)
        scores = flatten_levels(cls_scores, self.cls_out_channels)
        boxes = flatten_levels(bbox_preds, 4)  # in units of the stride
        if is_initial_phase := self._update_epoch():
            sizes = grid.level_sizes
            targets = self.assign_grid(initial_assigner, grid, annotations, level_sizes=sizes)
            loss_cls, quality = initial_loss_cls, self._compute_quality(targets)
            operands = Columns(grid.priors), Columns(targets.boxes)
            box_weights = self.map_foreground(formulas.compute_centerness, targets, *operands)
        else:
            inputs = self._get_alignment_inputs(scores, boxes.detach() * grid.strides)
            targets = self.assign_grid(assigner, grid, annotations, **inputs)
            quality = self._compute_quality(targets)
            box_weights = self.map_foreground(formulas.mask_background, targets, quality)
        quality_sum, weight_sum = reduce_mean(quality.sum()), reduce_mean(box_weights.sum())
        labels = targets.labels, self.get_label_weights(targets)
        gt_boxes = targets.boxes / grid.strides
        target_quality = None if is_initial_phase else quality
        return sum_by_level(
            grid,
            len(scores),
            loss_cls=compute_terms(loss_cls, scores, *labels, quality_sum, quality=target_quality),
            loss_bbox=compute_terms(loss_bbox, boxes, gt_boxes, box_weights, weight_sum),
        )

    @torch.compiler.disable
    def get_targets(
        self,
        cls_scores: Tensor,
        bbox_preds: Tensor,
        anchor_list: list,
        valid_flag_list: list,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
        unmap_outputs: bool = True,
    ) -> tuple:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        priors = anchor_list, valid_flag_list
        if not (assigners := self.find_assigners(anchor_list, annotations, unmap_outputs)):
            return super().get_targets(cls_scores, bbox_preds, *priors, *annotations, unmap_outputs)
        if self._update_epoch():
            sizes = list(map(len, anchor_list[0]))
            targets = self.assign_lists(assigners[0], *priors, annotations, level_sizes=sizes)
        else:
            inputs = self._get_alignment_inputs(cls_scores, bbox_preds)
            targets = self.assign_lists(assigners[1], *priors, annotations, **inputs)
        return tuple(self.create_target_lists(targets, self._compute_quality(targets), *priors))
