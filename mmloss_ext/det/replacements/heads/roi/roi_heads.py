"""The training step of the RoI heads. Their networks and RoI extractors run as in stock."""

from collections.abc import Sequence

import torch
from mmdet.models import roi_heads
from mmdet.models.task_modules import SamplingResult
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from ....roi_batch import create_rois
from ..dense.base import find_unsupported_reason
from .sampling import SamplingStage

Levels = Sequence[Tensor]
Results = Sequence[SamplingResult]


@torch.compiler.disable
def _create_box_rois(sampling_results: Results) -> Tensor:
    return create_rois([(x.pos_priors, x.neg_priors) for x in sampling_results])


@torch.compiler.disable
def _create_mask_rois(sampling_results: Results) -> Tensor:
    return create_rois([(x.pos_priors,) for x in sampling_results])


def _compute_box_loss(
    head: roi_heads.BBoxHead, outputs: dict, rois: Tensor, results: Results, cfg: ConfigDict
) -> dict:
    """Passes keywords, as stock does, because a custom head may order its parameters otherwise."""
    predictions = {name: outputs[name] for name in ('cls_score', 'bbox_pred')}
    return head.loss_and_target(
        **predictions, rois=rois, sampling_results=results, rcnn_train_cfg=cfg
    )


def _compute_mask_loss(
    head: roi_heads.FCNMaskHead,
    outputs: dict,
    results: Results,
    gt_list: Sequence[InstanceData],
    cfg: ConfigDict,
) -> dict:
    return head.loss_and_target(
        mask_preds=outputs['mask_preds'],
        sampling_results=results,
        batch_gt_instances=gt_list,
        rcnn_train_cfg=cfg,
    )


class StandardRoIHead(roi_heads.StandardRoIHead):
    assignment_method = 'loss'

    def get_fallback_reasons(self) -> dict[str, str | None]:
        """For the log: why each method now loops over the images, or None if it does not."""
        stage = SamplingStage(self.bbox_assigner, self.bbox_sampler)
        is_shared = self.with_mask and self.share_roi_extractor
        return {
            'loss': find_unsupported_reason(stage.resolve_assigner),
            'mask_loss': 'it shares its RoI extractor' if is_shared else None,
        }

    def loss(
        self,
        x: Levels,
        rpn_results_list: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> dict:
        stage = SamplingStage(self.bbox_assigner, self.bbox_sampler)
        sampled = stage.sample_rois(x, rpn_results_list, batch_data_samples)
        box_outputs = self.bbox_loss(x, sampled) if self.with_bbox else {}
        losses = dict(box_outputs.get('loss_bbox', {}))
        if self.with_mask:
            gt_list = [sample.gt_instances for sample in batch_data_samples]
            losses |= self.mask_loss(x, sampled, box_outputs['bbox_feats'], gt_list)['loss_mask']
        return losses

    def bbox_loss(self, x: Levels, sampling_results: Results) -> dict:
        rois = _create_box_rois(sampling_results)
        outputs = self._bbox_forward(x, rois)
        terms = _compute_box_loss(self.bbox_head, outputs, rois, sampling_results, self.train_cfg)
        return outputs | {'loss_bbox': terms['loss_bbox']}

    def mask_loss(
        self,
        x: Levels,
        sampling_results: Results,
        bbox_feats: Tensor,
        batch_gt_instances: Sequence[InstanceData],
    ) -> dict:
        if self.share_roi_extractor:
            return super().mask_loss(x, sampling_results, bbox_feats, batch_gt_instances)
        outputs = self._mask_forward(x, _create_mask_rois(sampling_results))
        arguments = outputs, sampling_results, batch_gt_instances, self.train_cfg
        return outputs | {'loss_mask': _compute_mask_loss(self.mask_head, *arguments)['loss_mask']}


class CascadeRoIHead(roi_heads.CascadeRoIHead):
    assignment_method = 'loss'

    def get_fallback_reasons(self) -> dict[str, str | None]:
        """For the log: why a stage now loops over the images, or None if none does."""
        stages = map(SamplingStage, self.bbox_assigner, self.bbox_sampler)
        reasons = (find_unsupported_reason(stage.resolve_assigner) for stage in stages)
        return {'loss': next(filter(None, reasons), None)}

    def loss(
        self,
        x: Levels,
        rpn_results_list: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> dict:
        gt_list = [sample.gt_instances for sample in batch_data_samples]
        metas = [sample.metainfo for sample in batch_data_samples]
        losses: dict[str, Tensor] = {}
        proposal_list = rpn_results_list
        for index in range(self.num_stages):
            self.current_stage = index
            stage = SamplingStage(self.bbox_assigner[index], self.bbox_sampler[index])
            sampled = stage.sample_rois(x, proposal_list, batch_data_samples)
            box_outputs = self.bbox_loss(index, x, sampled)
            terms = box_outputs['loss_bbox']
            if self.with_mask:
                terms = terms | self.mask_loss(index, x, sampled, gt_list)['loss_mask']
            weight = self.stage_loss_weights[index]
            losses |= {f's{index}.{k}': v * weight if 'loss' in k else v for k, v in terms.items()}
            if index + 1 == self.num_stages:
                break
            with torch.no_grad():
                proposal_list = self.bbox_head[index].refine_bboxes(sampled, box_outputs, metas)
            if proposal_list is None:  # no image has a RoI
                break
        return losses

    def bbox_loss(self, stage: int, x: Levels, sampling_results: Results) -> dict:
        rois = _create_box_rois(sampling_results)
        outputs = self._bbox_forward(stage, x, rois) | {'rois': rois}
        arguments = outputs, rois, sampling_results, self.train_cfg[stage]
        return outputs | _compute_box_loss(self.bbox_head[stage], *arguments)

    def mask_loss(
        self,
        stage: int,
        x: Levels,
        sampling_results: Results,
        batch_gt_instances: Sequence[InstanceData],
    ) -> dict:
        outputs = self._mask_forward(stage, x, _create_mask_rois(sampling_results))
        arguments = outputs, sampling_results, batch_gt_instances, self.train_cfg[stage]
        return outputs | _compute_mask_loss(self.mask_head[stage], *arguments)
