"""The replacements of the heads whose assignment does not depend on their predictions."""

from collections.abc import Sequence

import torch
from mmdet.models import dense_heads
from mmdet.structures import bbox
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor

from .....nn.base import Loss
from .....ops import Columns
from ....assigners.max_iou import FusedMaxIoUAssigner
from ....assigners.pairwise import Assigner
from ....assigners.top_k import FusedATSSAssigner
from . import formulas, image_targets, requirements
from .base import BatchedHead, Levels, join_levels, mask_priors, split_levels
from .batch_targets import Annotations, BatchTargets, SamplingResults
from .level_losses import compute_terms, sum_by_level
from .prior_grid import flatten_levels, get_prior_grid


def _expand_box_weights(targets: BatchTargets) -> Tensor:
    return targets.is_positive[..., None].expand(-1, -1, 4).float().contiguous()


class AnchorHead(BatchedHead, image_targets.AnchorTargets, dense_heads.AnchorHead):
    loops_on_cpu = True

    def resolve_assigners(self) -> Sequence[Assigner]:
        assigner = requirements.get_assigner(self, 'assigner', FusedMaxIoUAssigner)
        requirements.require_stock(self, 'bbox_coder', requirements.DELTA_CODER)
        return [assigner]

    def resolve_losses(self) -> Sequence[Loss]:
        requirements.require_generator(self, requirements.ANCHOR_GENERATOR)
        return [requirements.get_loss(self, name) for name in ('loss_cls', 'loss_bbox')]

    def encode_boxes(self, targets: BatchTargets) -> Tensor:
        """The regression targets: boxes or deltas at the positives, and 0 elsewhere."""
        if self.reg_decoded_bbox:
            return targets.boxes
        arguments = targets.boxes, targets.priors, targets.is_positive
        return formulas.encode_deltas(self.bbox_coder, *arguments)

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
        (assigner,), (loss_cls, loss_bbox) = resolved
        grid = get_prior_grid(self.prior_generator, cls_scores)
        targets = self.assign_grid(assigner, grid, annotations)
        self._raw_positive_infos.update(sampling_results=SamplingResults(targets))
        scores = flatten_levels(cls_scores, self.cls_out_channels)
        boxes, is_positive = flatten_levels(bbox_preds, 4), targets.is_positive
        if self.reg_decoded_bbox:
            boxes = formulas.decode_deltas(self.bbox_coder, boxes, grid.priors, is_positive)
        weights, count = self.get_label_weights(targets), targets.compute_avg_factor()
        return sum_by_level(
            grid,
            len(scores),
            loss_cls=compute_terms(loss_cls, scores, targets.labels, weights, count),
            loss_bbox=compute_terms(
                loss_bbox, boxes, self.encode_boxes(targets), is_positive, count
            ),
        )

    @torch.compiler.disable
    def get_targets(
        self,
        anchor_list: list,
        valid_flag_list: list,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
        unmap_outputs: bool = True,
        return_sampling_results: bool = False,
    ) -> tuple:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        priors = anchor_list, valid_flag_list
        if not (assigners := self.find_assigners(anchor_list, annotations, unmap_outputs)):
            return super().get_targets(
                *priors, *annotations, unmap_outputs, return_sampling_results
            )
        targets = self.assign_lists(assigners[0], *priors, annotations)
        results = SamplingResults(targets)
        self._raw_positive_infos.update(sampling_results=results)
        weights = self.get_label_weights(targets).float()
        tensors = targets.labels, weights, self.encode_boxes(targets), _expand_box_weights(targets)
        outputs = *split_levels(anchor_list[0], *tensors), int(targets.compute_avg_factor())
        return (*outputs, list(results)) if return_sampling_results else outputs


class _ATSSTargets(BatchedHead):
    """ATSS's assignment, which GFL shares."""

    target_methods = '_get_targets_single', 'get_num_level_anchors_inside'

    def resolve_assigners(self) -> Sequence[Assigner]:
        return [requirements.get_assigner(self, 'assigner', FusedATSSAssigner)]

    @torch.compiler.disable
    def get_targets(
        self,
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
            return super().get_targets(*priors, *annotations, unmap_outputs)
        level_sizes = list(map(len, anchor_list[0]))
        targets = self.assign_lists(assigners[0], *priors, annotations, level_sizes=level_sizes)
        labels = targets.labels, self.get_label_weights(targets).float()
        boxes = targets.boxes, _expand_box_weights(targets)
        lists = split_levels(anchor_list[0], mask_priors(targets), *labels, *boxes)
        join_levels(*priors)
        return *lists, int(targets.compute_avg_factor())


class ATSSHead(_ATSSTargets, image_targets.PerLevelTargets, dense_heads.ATSSHead):
    loss_methods = *BatchedHead.loss_methods, 'centerness_target'

    def resolve_assigners(self) -> Sequence[Assigner]:
        requirements.require_decoded_boxes(self)
        return super().resolve_assigners()

    def resolve_losses(self) -> Sequence[Loss]:
        requirements.require_generator(self, requirements.ANCHOR_GENERATOR)
        requirements.require_stock(self, 'bbox_coder', requirements.DELTA_CODER)
        names = 'loss_cls', 'loss_bbox', 'loss_centerness'
        return [requirements.get_loss(self, name) for name in names]

    @torch.compiler.disable
    def loss_by_feat(
        self,
        cls_scores: Levels,
        bbox_preds: Levels,
        centernesses: Levels,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
    ) -> dict:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        if not (resolved := self.find_components(cls_scores, annotations)):
            return super().loss_by_feat(cls_scores, bbox_preds, centernesses, *annotations)
        (assigner,), (loss_cls, loss_bbox, loss_centerness) = resolved
        grid = get_prior_grid(self.prior_generator, bbox_preds)
        targets = self.assign_grid(assigner, grid, annotations, level_sizes=grid.level_sizes)
        is_object = self.map_foreground(formulas.mask_background, targets, 1.0)
        operands = Columns(grid.priors), Columns(targets.boxes)
        centerness = self.map_foreground(formulas.compute_centerness, targets, *operands)
        count = reduce_mean(targets.compute_avg_factor())
        weight_sum = reduce_mean(centerness.sum())
        scores, weights = (
            flatten_levels(cls_scores, self.cls_out_channels),
            self.get_label_weights(targets),
        )
        deltas, logits = flatten_levels(bbox_preds, 4), flatten_levels(centernesses, 1).squeeze(2)
        boxes = formulas.decode_deltas(self.bbox_coder, deltas, grid.priors, is_object)
        return sum_by_level(
            grid,
            len(scores),
            loss_cls=compute_terms(loss_cls, scores, targets.labels, weights, count),
            loss_bbox=compute_terms(loss_bbox, boxes, targets.boxes, centerness, weight_sum),
            loss_centerness=compute_terms(loss_centerness, logits, centerness, is_object, count),
        )


class GFLHead(_ATSSTargets, image_targets.PerLevelTargets, dense_heads.GFLHead):
    always_decodes = True
    loops_on_cpu = True
    loss_methods = *BatchedHead.loss_methods, 'anchor_center'

    def resolve_losses(self) -> Sequence[Loss]:
        requirements.require_generator(self, requirements.ANCHOR_GENERATOR)
        requirements.require_stock(self, 'bbox_coder', requirements.DISTANCE_CODER)
        requirements.require_stock(self, 'integral', requirements.INTEGRAL)
        box_losses = [requirements.get_loss(self, name) for name in ('loss_bbox', 'loss_dfl')]
        return [requirements.get_quality_loss(self, 'loss_cls'), *box_losses]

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
        (assigner,), (loss_cls, loss_bbox, loss_dfl) = resolved
        grid = get_prior_grid(self.prior_generator, cls_scores)
        targets = self.assign_grid(assigner, grid, annotations, level_sizes=grid.level_sizes)
        scores = flatten_levels(cls_scores, self.cls_out_channels)
        bins = flatten_levels(bbox_preds, self.reg_max + 1).float()
        points, gt_boxes = grid.scaled_centres, targets.boxes / grid.strides
        boxes = formulas.decode_distances(self.integral(bins).view_as(gt_boxes), points)
        distances = formulas.encode_distances(gt_boxes, points, self.reg_max).flatten(1)
        operands = Columns(boxes.detach()), Columns(gt_boxes)
        quality = self.map_foreground(formulas.compute_iou_target, targets, *operands)
        side_weights = formulas.compute_side_weights(targets.labels, scores, self.num_classes)
        box_weights = side_weights[..., 0]
        count = reduce_mean(targets.compute_avg_factor())
        weight_sum = reduce_mean(box_weights.sum())
        labels = targets.labels, self.get_label_weights(targets)
        sides = bins, distances, side_weights.flatten(1)
        return sum_by_level(
            grid,
            len(scores),
            loss_cls=compute_terms(loss_cls, scores, *labels, count, quality=quality),
            loss_bbox=compute_terms(loss_bbox, boxes, gt_boxes, box_weights, weight_sum),
            loss_dfl=compute_terms(loss_dfl, *sides, weight_sum, factor=1 / 4),
        )

    @torch.compiler.disable
    def loss_by_feat_single(
        self,
        anchors: Tensor,
        cls_score: Tensor,
        bbox_pred: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        stride: tuple[int, int],
        avg_factor: float,
    ) -> tuple:
        """Select the positives first. Stock transposes all bins, and reduces all scores."""
        positives = (labels < self.num_classes).nonzero(as_tuple=True)
        scores, quality = cls_score.flatten(2).mT.contiguous(), torch.zeros_like(label_weights)
        bins = bbox_pred.flatten(2)[positives[0], :, positives[1]]
        weight = scores.detach()[positives].amax(1).sigmoid()
        if not len(bins):
            box_loss = dfl_loss = bins.sum()
        else:
            points = self.anchor_center(anchors[positives]) / stride[0]
            boxes = self.bbox_coder.decode(points, self.integral(bins))
            targets = bbox_targets[positives] / stride[0]
            quality[positives] = bbox.bbox_overlaps(boxes.detach(), targets, is_aligned=True)
            distances = self.bbox_coder.encode(points, targets, self.reg_max).flatten()
            sides = bins.reshape(len(distances), -1), distances
            box_loss = self.loss_bbox(boxes, targets, weight=weight, avg_factor=1.0)
            dfl_loss = self.loss_dfl(*sides, weight=weight.repeat_interleave(4), avg_factor=4.0)
        cls_inputs = scores.flatten(0, 1), (labels.flatten(), quality.flatten())
        cls_loss = self.loss_cls(*cls_inputs, weight=label_weights.flatten(), avg_factor=avg_factor)
        return cls_loss, box_loss, dfl_loss, weight.sum()
