"""The targets and the losses of `BBoxHead`, without a loop over images or a synchronization."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.models import roi_heads
from mmdet.models.losses import accuracy
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.bbox import get_box_tensor
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from .....integration.patching import get_unpatched_class
from ....roi_batch import SampledRoIs, download_tensors, upload_array
from ... import components
from ...loss_traits import is_plugin_component, is_row_wise
from ..dense import formulas, requirements
from ..dense.base import find_unsupported_reason

_TARGET_METHODS = ('_get_targets_single',)
_LOSS_METHODS = 'get_targets', '_get_targets_single', 'loss'
_REFINEMENT_METHODS = ('regress_by_class',)


def _find_override(head: roi_heads.BBoxHead, names: Sequence[str]) -> str | None:
    cls = get_unpatched_class(head)
    for name in names:
        if name in vars(head) or getattr(cls, name) is not getattr(roi_heads.BBoxHead, name):
            return f'it overrides {name}'
    return None


def _find_coder_difference(head: roi_heads.BBoxHead) -> str | None:
    code = requirements.DELTA_CODER
    return find_unsupported_reason(lambda: requirements.require_stock(head, 'bbox_coder', code))


def has_stock_loss(head: roi_heads.BBoxHead) -> bool:
    return _find_override(head, _LOSS_METHODS) is None


def _is_row_wise(loss: torch.nn.Module) -> bool:
    is_replaced = get_unpatched_class(loss) in components.SPECS
    return is_replaced or (is_plugin_component(loss) and is_row_wise(loss))


def has_row_wise_losses(head: roi_heads.BBoxHead) -> bool:
    """Whether the losses of a RoI are independent of the other RoIs in a call."""
    return has_stock_loss(head) and _is_row_wise(head.loss_cls) and _is_row_wise(head.loss_bbox)


def _encode_positives(head: roi_heads.BBoxHead, rois: SampledRoIs) -> Tensor:
    if head.reg_decoded_bbox:
        return rois.pos_gt_boxes
    if _find_coder_difference(head):
        return head.bbox_coder.encode(rois.pos_priors, rois.pos_gt_boxes)
    boxes = rois.pos_gt_boxes.float(), rois.pos_priors.float()
    return formulas.encode_deltas(head.bbox_coder, *boxes, None)


def _select_predictions(
    head: roi_heads.BBoxHead, rois: SampledRoIs, bbox_pred: Tensor, labels: Tensor, priors: Tensor
) -> Tensor:
    """The prediction of each positive for its label, in the form that `loss_bbox` receives."""
    deltas = rois.select_deltas(
        bbox_pred, 1 if head.reg_class_agnostic else head.num_classes, labels
    )
    if not head.reg_decoded_bbox:
        return deltas
    if _find_coder_difference(head):
        return get_box_tensor(head.bbox_coder.decode(priors, deltas))
    return formulas.decode_deltas(head.bbox_coder, deltas, priors, None)


def _name_cls_terms(loss: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return dict(loss) if isinstance(loss, dict) else {'loss_cls': loss}


def compute_unreduced_terms(
    head: roi_heads.BBoxHead,
    rois: SampledRoIs,
    labels: Tensor,
    cls_score: Tensor | None,
    bbox_pred: Tensor | None,
    pos_weight: float,
) -> dict[str, Tensor]:
    """The losses of stock's `loss` for `reduction_override='none'`. `head` need not be patched."""
    terms = {}
    kwargs = {'avg_factor': rois.count, 'reduction_override': 'none'}
    if cls_score is not None:
        weights = rois.compute_label_weights(pos_weight)
        terms = _name_cls_terms(head.loss_cls(cls_score, labels, weights, **kwargs))
    if bbox_pred is not None and rois.pos_count:
        pred = _select_predictions(head, rois, bbox_pred, rois.pos_labels, rois.pos_priors)
        targets = _encode_positives(head, rois)
        terms['loss_bbox'] = head.loss_bbox(pred, targets, torch.ones_like(targets), **kwargs)
    return terms


def _drop_added_boxes(
    boxes: Tensor, image_indices: Tensor, results: Sequence[SamplingResult], sizes: Sequence | None
) -> Sequence[Tensor]:
    """Each image's `boxes` without the added ground truth, clipped to its (height, width)."""
    is_gt = torch.cat([x.pos_is_gt for x in results]).float()
    host = download_tensors(image=image_indices.float(), is_gt=is_gt)
    flags = np.split(host['is_gt'], np.cumsum([len(x.pos_is_gt) for x in results])[:-1])
    rows = [
        np.delete(np.flatnonzero(host['image'] == image), np.flatnonzero(image_flags))
        for image, image_flags in enumerate(flags)
    ]
    counts = list(map(len, rows))
    boxes = boxes[upload_array(np.concatenate(rows, dtype=np.int64), boxes)]
    if sizes is not None:
        limits = np.array([[size[1], size[0]] * 2 for size in sizes], np.float32).repeat(counts, 0)
        boxes.clamp_(min=0).clamp_(max=upload_array(limits, boxes))
    return boxes.split_with_sizes(counts)


class BBoxHead(roi_heads.BBoxHead):
    def get_fallback_reasons(self) -> dict[str, str | None]:
        """For the log: why each method now runs stock's code, or None if it does not."""
        return {
            'get_targets': self._find_fallback_reason(_TARGET_METHODS),
            'loss_and_target': self._find_fallback_reason(_LOSS_METHODS),
            'refine_bboxes': self._find_fallback_reason(_REFINEMENT_METHODS),
        }

    def _find_fallback_reason(self, bypassed_methods: Sequence[str]) -> str | None:
        return _find_override(self, bypassed_methods) or _find_coder_difference(self)

    def _join_results(
        self, sampling_results: Sequence[SamplingResult], bypassed_methods: Sequence[str]
    ) -> SampledRoIs | None:
        """Return None to fall back."""
        if not sampling_results or self._find_fallback_reason(bypassed_methods):
            return None
        rois = SampledRoIs(sampling_results)
        is_float32 = rois.pos_priors.dtype == rois.pos_gt_boxes.dtype == torch.float32
        return rois if is_float32 and rois.count else None

    def _create_targets(self, rois: SampledRoIs, pos_weight: float) -> tuple[tuple, Tensor]:
        """The result of `get_targets`, and the box targets of the positives."""
        pos_targets = _encode_positives(self, rois)
        box_weights = pos_targets.new_zeros(rois.count, 4).index_fill_(0, rois.pos_rows, 1)
        labels = rois.scatter_positives(rois.pos_labels, self.num_classes)
        boxes = rois.scatter_positives(pos_targets, 0)
        return (labels, rois.compute_label_weights(pos_weight), boxes, box_weights), pos_targets

    @torch.compiler.disable
    def get_targets(
        self,
        sampling_results: Sequence[SamplingResult],
        rcnn_train_cfg: ConfigDict,
        concat: bool = True,
    ) -> tuple:
        if not (concat and (rois := self._join_results(sampling_results, _TARGET_METHODS))):
            return super().get_targets(sampling_results, rcnn_train_cfg, concat)
        return self._create_targets(rois, rcnn_train_cfg.pos_weight)[0]

    @torch.compiler.disable
    def loss_and_target(
        self,
        cls_score: Tensor | None,
        bbox_pred: Tensor | None,
        rois: Tensor,
        sampling_results: Sequence[SamplingResult],
        rcnn_train_cfg: ConfigDict,
        concat: bool = True,
        reduction_override: str | None = None,
    ) -> dict:
        is_default_call = concat and reduction_override is None
        if not (
            is_default_call and (sampled := self._join_results(sampling_results, _LOSS_METHODS))
        ):
            arguments = sampling_results, rcnn_train_cfg, concat, reduction_override
            return super().loss_and_target(cls_score, bbox_pred, rois, *arguments)
        targets, pos_targets = self._create_targets(sampled, rcnn_train_cfg.pos_weight)
        losses = {} if cls_score is None else self._compute_cls_losses(cls_score, *targets[:2])
        if bbox_pred is not None:
            losses['loss_bbox'] = self._compute_box_loss(bbox_pred, rois, sampled, pos_targets)
        return {'loss_bbox': losses, 'bbox_targets': targets}

    def _compute_cls_losses(
        self, cls_score: Tensor, labels: Tensor, weights: Tensor
    ) -> dict[str, Tensor]:
        kwargs = {'avg_factor': float(len(labels)), 'reduction_override': None}
        losses = _name_cls_terms(self.loss_cls(cls_score, labels, weights, **kwargs))
        if self.custom_activation:
            return losses | self.loss_cls.get_accuracy(cls_score, labels)
        return losses | {'acc': accuracy(cls_score, labels)}

    def _compute_box_loss(
        self, bbox_pred: Tensor, rois: Tensor, sampled: SampledRoIs, targets: Tensor
    ) -> Tensor:
        if not sampled.pos_count:
            return bbox_pred[:0].sum()
        # Stock synchronizes to drop a positive whose label is no class. Here its weight is 0.
        labels = sampled.pos_labels.clamp(0, self.num_classes - 1)
        weights = (labels == sampled.pos_labels)[:, None].expand(-1, 4).float()
        priors = rois[sampled.pos_rows, 1:] if self.reg_decoded_bbox else sampled.pos_priors
        pred = _select_predictions(self, sampled, bbox_pred, labels, priors)
        kwargs = {'avg_factor': sampled.count, 'reduction_override': None}
        return self.loss_bbox(pred, targets, weights, **kwargs)

    @torch.compiler.disable
    def refine_bboxes(
        self,
        sampling_results: Sequence[SamplingResult],
        bbox_results: dict,
        batch_img_metas: Sequence[dict],
    ) -> list[InstanceData] | None:
        """The proposals of a cascade's next stage. Stock's coder decodes them, to the same bits."""
        scores, rois = bbox_results['cls_score'], bbox_results['rois']
        sizes = [meta['img_shape'] for meta in batch_img_metas]
        is_cascade_step = not torch.is_grad_enabled() and len(sampling_results) == len(sizes)
        is_supported = is_cascade_step and all(size is not None for size in sizes) and len(rois)
        if is_supported and self.custom_activation:
            scores = self.loss_cls.get_activation(scores)
        is_supported = is_supported and scores.shape[-1] - self.num_classes in (0, 1)
        if not is_supported or self._find_fallback_reason(_REFINEMENT_METHODS):
            return super().refine_bboxes(sampling_results, bbox_results, batch_img_metas)
        labels = bbox_results['bbox_targets'][0]
        labels = labels.where(labels != self.num_classes, scores[:, : self.num_classes].argmax(1))
        deltas = bbox_results['bbox_pred']
        boxes = self.regress_by_class(rois[:, 1:], labels, deltas, {'img_shape': None})
        limits = sizes if self.bbox_coder.clip_border else None
        refined = _drop_added_boxes(boxes, rois[:, 0], sampling_results, limits)
        return [InstanceData(bboxes=x) for x in refined]
