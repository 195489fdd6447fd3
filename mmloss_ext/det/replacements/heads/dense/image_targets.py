"""The targets of one image, for a dense head whose batch cannot be assigned at once.

Stock builds an image's targets for the priors inside it, and then copies each to full size through
a mask. RTMDet and TOOD also loop over the boxes, and synchronize in each iteration.
"""

from typing import TYPE_CHECKING, TypeAlias

import torch
from mmdet.models.task_modules import AssignResult, SamplingResult, anchor_inside_flags
from mmdet.structures import bbox
from mmengine.structures import InstanceData
from torch import Tensor

from .formulas import normalize_alignment
from .prior_grid import format_border_error

if TYPE_CHECKING:
    from mmdet.models.dense_heads import AnchorHead as _DenseHead
else:
    _DenseHead = object  # at run time, a mixin has no stock base class

Boxes: TypeAlias = Tensor | bbox.BaseBoxes


class _TargetBuilder:
    """One image's priors. Those inside the image are assigned, and the targets cover all."""

    def __init__(
        self, head: _DenseHead, priors: Boxes, valid: Tensor, meta: dict, **outputs: Tensor
    ) -> None:
        border = head.train_cfg['allowed_border']
        self.is_inside = anchor_inside_flags(priors, valid, meta['img_shape'][:2], border)
        self.head, self.priors = head, priors
        self._inside = self.is_inside.nonzero()[:, 0]
        if not len(self._inside):
            raise ValueError(format_border_error(border))
        self._are_all_inside = len(self._inside) == len(priors)
        fields = (outputs | {'priors': priors}).items()
        self.pred = InstanceData(**{name: self._select_inside(values) for name, values in fields})

    def _select_inside(self, values: Boxes) -> Boxes:
        if self._are_all_inside:
            return values
        is_tensor = isinstance(values, Tensor)
        return values.index_select(0, self._inside) if is_tensor else values[self._inside]

    def _to_prior_indices(self, indices: Tensor) -> Tensor:
        return indices if self._are_all_inside else self._inside.index_select(0, indices)

    def sample_priors(self, assigned: AssignResult, gt: InstanceData) -> SamplingResult:
        self.sampled = self.head.sampler.sample(assigned, self.pred, gt)
        self._positives = self._to_prior_indices(self.sampled.pos_inds)
        return self.sampled

    def scatter_positives(
        self, values: Tensor | float, *width: int, fill: float = 0, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Return `values` at the positives, and `fill` elsewhere."""
        like = bbox.get_box_tensor(self.priors)
        result = like.new_full((len(like), *width), fill, dtype=dtype)
        if not isinstance(values, Tensor):
            return result.index_fill_(0, self._positives, values)
        if len(self._positives):
            result.index_copy_(0, self._positives, values.to(result.dtype))
        return result

    def build_targets(self, encoded: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return the labels, their weights and the boxes."""
        head, sampled = self.head, self.sampled
        weight = head.train_cfg['pos_weight']
        labels, boxes = sampled.pos_gt_labels, sampled.pos_gt_bboxes
        labels = self.scatter_positives(labels, fill=head.num_classes, dtype=torch.long)
        weights = self.scatter_positives(weight if weight > 0 else 1, dtype=torch.float)
        weights.index_fill_(0, self._to_prior_indices(sampled.neg_inds), 1)
        if encoded and len(self._positives):
            boxes = head.bbox_coder.encode(sampled.pos_priors, boxes)
        width = head.bbox_coder.encode_size if encoded else boxes.size(-1)
        return labels, weights, self.scatter_positives(bbox.get_box_tensor(boxes), width)


class AnchorTargets(_DenseHead):
    @torch.compiler.disable
    def _get_targets_single(
        self,
        flat_anchors: Boxes,
        valid_flags: Tensor,
        gt_instances: InstanceData,
        img_meta: dict,
        gt_instances_ignore: InstanceData | None = None,
        unmap_outputs: bool = True,
    ) -> tuple:
        image = gt_instances, img_meta, gt_instances_ignore
        if not unmap_outputs:
            return super()._get_targets_single(flat_anchors, valid_flags, *image, False)
        builder = _TargetBuilder(self, flat_anchors, valid_flags, img_meta)
        assigned = self.assigner.assign(builder.pred, gt_instances, gt_instances_ignore)
        sampled = builder.sample_priors(assigned, gt_instances)
        targets = builder.build_targets(encoded=not self.reg_decoded_bbox)
        box_weights = builder.scatter_positives(1, targets[2].shape[1])
        return *targets, box_weights, sampled.pos_inds, sampled.neg_inds, sampled


class PerLevelTargets(_DenseHead):
    always_decodes = False  # regardless of `reg_decoded_bbox`

    @torch.compiler.disable
    def _get_targets_single(
        self,
        flat_anchors: Tensor,
        valid_flags: Tensor,
        num_level_anchors: list[int],
        gt_instances: InstanceData,
        img_meta: dict,
        gt_instances_ignore: InstanceData | None = None,
        unmap_outputs: bool = True,
    ) -> tuple:
        if not unmap_outputs:
            image = num_level_anchors, gt_instances, img_meta, gt_instances_ignore
            return super()._get_targets_single(flat_anchors, valid_flags, *image, False)
        builder = _TargetBuilder(self, flat_anchors, valid_flags, img_meta)
        counts = num_level_anchors
        if len(builder.pred) < len(flat_anchors):
            counts = torch.stack([x.sum() for x in builder.is_inside.split(counts)]).tolist()
            flat_anchors = flat_anchors * builder.is_inside[:, None]
        assigned = self.assigner.assign(builder.pred, counts, gt_instances, gt_instances_ignore)
        sampled = builder.sample_priors(assigned, gt_instances)
        targets = builder.build_targets(encoded=not (self.always_decodes or self.reg_decoded_bbox))
        box_weights = builder.scatter_positives(1, 4)
        return flat_anchors, *targets, box_weights, sampled.pos_inds, sampled.neg_inds, sampled


class _AlignedTargets(_DenseHead):
    def compute_quality_targets(
        self, builder: _TargetBuilder, gt: InstanceData, ignored: InstanceData | None
    ) -> tuple:
        """Assign and sample. Return the targets that follow the boxes."""
        raise NotImplementedError

    @torch.compiler.disable
    def _get_targets_single(
        self,
        cls_scores: Tensor,
        bbox_preds: Tensor,
        flat_anchors: Tensor,
        valid_flags: Tensor,
        gt_instances: InstanceData,
        img_meta: dict,
        gt_instances_ignore: InstanceData | None = None,
        unmap_outputs: bool = True,
    ) -> tuple:
        priors = flat_anchors, valid_flags
        if not unmap_outputs:
            image = gt_instances, img_meta, gt_instances_ignore
            return super()._get_targets_single(cls_scores, bbox_preds, *priors, *image, False)
        outputs = {'scores': cls_scores.detach(), 'bboxes': bbox_preds.detach()}
        builder = _TargetBuilder(self, *priors, img_meta, **outputs)
        quality_targets = self.compute_quality_targets(builder, gt_instances, gt_instances_ignore)
        return flat_anchors * builder.is_inside[:, None], *builder.build_targets(), *quality_targets


class RTMDetTargets(_AlignedTargets):
    def compute_quality_targets(
        self, builder: _TargetBuilder, gt: InstanceData, ignored: InstanceData | None
    ) -> tuple:
        assigned = self.assigner.assign(builder.pred, gt, ignored)
        sampled = builder.sample_priors(assigned, gt)
        overlaps = assigned.max_overlaps[sampled.pos_inds]
        return builder.scatter_positives(overlaps, dtype=torch.float), sampled


class TOODTargets(_AlignedTargets):
    def compute_quality_targets(
        self, builder: _TargetBuilder, gt: InstanceData, ignored: InstanceData | None
    ) -> tuple:
        assigned = self.alignment_assigner.assign(builder.pred, gt, ignored, self.alpha, self.beta)
        sampled = builder.sample_priors(assigned, gt)
        if not len(sampled.pos_inds):
            return (builder.scatter_positives(0, dtype=torch.float),)
        metrics = torch.stack([assigned.assign_metrics, assigned.max_overlaps])[:, sampled.pos_inds]
        alignment = normalize_alignment(metrics, sampled.pos_assigned_gt_inds, len(gt))
        return (builder.scatter_positives(alignment, dtype=torch.float),)
