"""Replacements of the methods of heads that match queries to objects."""

from dataclasses import replace

import torch
from mmdet.models import dense_heads
from mmdet.models.losses import QualityFocalLoss
from mmdet.structures import bbox
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import pad

from ....core.class_table import get_class_table
from ....integration.source_verification import StockCode
from ....integration.specification import (
    ReplacementSpec,
    SkipCondition,
    index_specs,
    specify_subclass,
)
from .. import hungarian
from ..detr_losses import DETRCriterion, LayerLosses, Queries
from ..layer_losses import name_layer_losses
from ..match_costs import BOX_COST_CODE
from . import maskformer

_LOSS_NAMES = 'loss_cls', 'loss_bbox', 'loss_iou'


def _name_losses(layer_losses: LayerLosses, prefix: str = '') -> dict[str, Tensor]:
    return name_layer_losses([prefix + name for name in _LOSS_NAMES], layer_losses)


def _compute_two_stage_losses(
    criterion: DETRCriterion,
    decoder: Queries,
    scores: Tensor | None,
    boxes: Tensor,
    **options: bool,
) -> dict[str, Tensor]:
    """`scores` and `boxes` are the encoder's proposals. A head with one stage has none."""
    if scores is None:
        return _name_losses(criterion.compute_matching_losses(decoder)[0])
    encoder = Queries(scores[None], boxes[None], **options)
    decoder_losses, encoder_losses = criterion.compute_matching_losses(decoder, encoder)
    return _name_losses(decoder_losses) | _name_losses(encoder_losses, 'enc_')


class DETRHead(dense_heads.DETRHead):
    assignment_method = 'loss_by_feat'

    @torch.compiler.disable
    def loss_by_feat(
        self,
        all_layers_cls_scores: Tensor,
        all_layers_bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: list[InstanceData] | None = None,
    ) -> dict[str, Tensor]:
        outputs = all_layers_cls_scores, all_layers_bbox_preds
        batch = batch_gt_instances, batch_img_metas
        if batch_gt_instances_ignore is not None or not _is_supported(self, *outputs):
            return super().loss_by_feat(*outputs, *batch, batch_gt_instances_ignore)
        (losses,) = DETRCriterion(self, *batch).compute_matching_losses(Queries(*outputs))
        return _name_losses(losses)

    @torch.compiler.disable
    def _get_targets_single(
        self, cls_score: Tensor, bbox_pred: Tensor, gt_instances: InstanceData, img_meta: dict
    ) -> tuple:
        height, width = img_meta['img_shape']
        size = get_class_table((width, height) * 2, bbox_pred.device, bbox_pred.dtype)
        pred_boxes = bbox.bbox_cxcywh_to_xyxy(bbox_pred.detach()) * size
        pred = InstanceData(scores=cls_score, bboxes=pred_boxes)
        gt_indices = self.assigner.assign(pred, gt_instances, img_meta=img_meta).gt_inds
        labels = pad(gt_instances.labels, (1, 1), value=self.num_classes)[gt_indices]
        boxes = pad(bbox.bbox_xyxy_to_cxcywh(gt_instances.bboxes / size), (0, 0, 1, 1))[gt_indices]
        is_match = gt_indices > 0
        box_weights = is_match[:, None].expand(-1, 4).to(boxes.dtype)
        indices = is_match.nonzero()[:, 0], (gt_indices == 0).nonzero()[:, 0]
        return labels, boxes.new_ones(len(boxes)), boxes, box_weights, *indices


class DeformableDETRHead(dense_heads.DeformableDETRHead, DETRHead):
    @torch.compiler.disable
    def loss_by_feat(
        self,
        all_layers_cls_scores: Tensor,
        all_layers_bbox_preds: Tensor,
        enc_cls_scores: Tensor | None,
        enc_bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: list[InstanceData] | None = None,
    ) -> dict[str, Tensor]:
        outputs = all_layers_cls_scores, all_layers_bbox_preds
        proposals = enc_cls_scores, enc_bbox_preds
        batch = batch_gt_instances, batch_img_metas
        if batch_gt_instances_ignore is not None or not _is_supported(self, *outputs):
            return super().loss_by_feat(*outputs, *proposals, *batch, batch_gt_instances_ignore)
        criterion, decoder = DETRCriterion(self, *batch), Queries(*outputs)
        return _compute_two_stage_losses(criterion, decoder, *proposals, is_class_agnostic=True)


class DINOHead(dense_heads.DINOHead, DETRHead):
    @torch.compiler.disable
    def loss_by_feat(
        self,
        all_layers_cls_scores: Tensor,
        all_layers_bbox_preds: Tensor,
        enc_cls_scores: Tensor | None,
        enc_bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        dn_meta: dict,
        batch_gt_instances_ignore: list[InstanceData] | None = None,
    ) -> dict[str, Tensor]:
        outputs = all_layers_cls_scores, all_layers_bbox_preds
        proposals = enc_cls_scores, enc_bbox_preds
        batch = dict(batch_gt_instances=batch_gt_instances, batch_img_metas=batch_img_metas)
        if batch_gt_instances_ignore is not None or not _is_supported(self, *outputs):
            arguments = *outputs, *proposals, *batch.values(), dn_meta, batch_gt_instances_ignore
            return super().loss_by_feat(*arguments)
        scores, boxes, denoising_scores, denoising_boxes = self.split_outputs(*outputs, dn_meta)
        criterion = DETRCriterion(self, batch_gt_instances, batch_img_metas)
        losses = _compute_two_stage_losses(criterion, Queries(scores, boxes), *proposals)
        if denoising_scores is not None:
            by_name = self.loss_dn(denoising_scores, denoising_boxes, **batch, dn_meta=dn_meta)
            losses |= _name_losses(list(zip(*by_name, strict=True)), 'dn_')
        return losses

    @torch.compiler.disable
    def loss_dn(
        self,
        all_layers_denoising_cls_scores: Tensor,
        all_layers_denoising_bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        dn_meta: dict,
    ) -> tuple[list[Tensor], ...]:
        outputs = all_layers_denoising_cls_scores, all_layers_denoising_bbox_preds
        batch = batch_gt_instances, batch_img_metas
        if not _is_supported(self, *outputs):
            return super().loss_dn(*outputs, *batch, dn_meta)
        losses = DETRCriterion(self, *batch).compute_denoising_losses(Queries(*outputs), dn_meta)
        return tuple(map(list, zip(*losses, strict=True)))


class GroundingDINOHead(dense_heads.GroundingDINOHead, DINOHead):
    """`DETRCriterion` builds the targets of its text tokens."""


def _is_supported(head: DETRHead, scores: Tensor, boxes: Tensor) -> bool:
    """A project's head may pass lists, or boxes with an angle."""
    is_stacked = isinstance(scores, Tensor) and isinstance(boxes, Tensor)
    return is_stacked and boxes.shape[3:] == (4,) and hungarian.has_replacement(head, SPECS)


def _specify_head(subclass: type, *conditions: SkipCondition) -> ReplacementSpec[type]:
    spec = specify_subclass(subclass)
    names = ['loss_by_feat_single', 'get_targets', '_get_targets_single']
    if issubclass(subclass, DINOHead):
        names += ['_loss_dn_single', 'get_dn_targets', '_get_dn_targets_single']
    overridden = hungarian.skip_if_any_overridden(spec.code.cls, *names)
    base_code = StockCode(dense_heads.DETRHead, ('loss_by_feat',))
    return replace(
        spec,
        skip_conditions=(overridden, hungarian.OTHER_ASSIGNER, *conditions),
        dependencies=(base_code, hungarian.ASSIGNER_CODE, *BOX_COST_CODE.values()),
    )


_QUALITY_LOSS = SkipCondition(
    'its loss_cls is a QualityFocalLoss, which it rejects',
    lambda head, _: isinstance(head.loss_cls, QualityFocalLoss),
)

SPECS = maskformer.SPECS | index_specs(
    _specify_head(DETRHead),
    _specify_head(DeformableDETRHead),
    _specify_head(DINOHead),
    _specify_head(GroundingDINOHead, _QUALITY_LOSS),
)
