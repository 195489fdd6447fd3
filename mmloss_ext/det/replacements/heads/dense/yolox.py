"""The replacement of YOLOX's head, whose losses are sums over all levels."""

from collections.abc import Sequence

import torch
from mmdet.models import dense_heads
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor

from ..... import ops
from .....core.class_targets import get_column_indices
from .....core.reduction import Reduction
from .....integration.specification import UnsupportedError
from .....nn.base import Loss
from ....assigners import dynamic_k
from ....assigners.pairwise import Assigner
from . import formulas, requirements
from .base import Levels, find_unsupported_reason, resolve_or_none
from .batch_targets import Annotations, BatchTargets, assign_targets
from .prior_grid import flatten_levels, get_prior_grid

_BYPASSED_METHODS = '_get_targets_single', '_bbox_decode', '_get_l1_target'


class _LossCaller:
    """Calls a head's losses on the positives, and divides by their number.

    With `fused_losses`, all priors are rows, and the background has weight 0. Otherwise the
    positives are selected, which synchronizes, and the head's own modules get stock's calls.
    """

    def __init__(
        self, head: torch.nn.Module, fused_losses: dict[str, Loss] | None, is_positive: Tensor
    ) -> None:
        self._head, self._fused_losses = head, fused_losses
        self.is_positive = is_positive.view(-1)
        self._rows = None if fused_losses else self.is_positive.nonzero()[:, 0]
        self._divisor = reduce_mean(is_positive.sum(dtype=torch.float32)).clamp(min=1)

    def select_rows(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return values if self._rows is None else values.index_select(0, self._rows)

    def call_loss(self, name: str, pred: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        if self._fused_losses:
            loss = self._fused_losses[name]
            reduction = Reduction('mean', self._divisor, loss.loss_weight)
            return loss.compute_loss(pred, target, weight, reduction)
        return getattr(self._head, name)(pred, target) / self._divisor if len(pred) else pred.sum()

    def call_on_positives(self, name: str, pred: Tensor, target_rows: Tensor) -> Tensor:
        return self.call_loss(name, self.select_rows(pred), target_rows, self.is_positive)


class YOLOXHead(dense_heads.YOLOXHead):
    def _resolve_assigner(self) -> Assigner:
        requirements.require_methods(self, _BYPASSED_METHODS)
        classes = dynamic_k.FusedSimOTAAssigner, dynamic_k.FusedDynamicSoftLabelAssigner
        assigner = requirements.get_assigner(self, 'assigner', *classes)
        requirements.require_stock(self, 'sampler', requirements.PSEUDO_SAMPLER)
        requirements.require_generator(self, requirements.POINT_GENERATOR)
        return assigner

    def _find_fused_losses(self, scores: Tensor) -> dict[str, Loss] | None:
        """On a CPU, selecting the positives costs less than reading all rows."""
        names = ['loss_cls', 'loss_bbox', 'loss_obj', *(['loss_l1'] if self.use_l1 else [])]
        try:
            requirements.require_fused_backend(scores)
            losses = {name: requirements.get_loss(self, name, 'sum') for name in names}
        except UnsupportedError:
            return None
        return None if ops.get_backend(scores).NAME == 'numba' else losses

    def get_fallback_reasons(self) -> dict[str, str | None]:
        """For the log: why `loss_by_feat` now runs stock's code, or None if it does not."""
        return {'loss_by_feat': find_unsupported_reason(self._resolve_assigner)}

    @torch.compiler.disable
    def loss_by_feat(
        self,
        cls_scores: Levels,
        bbox_preds: Levels,
        objectnesses: Levels,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
    ) -> dict:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        if not (assigner := resolve_or_none(self._resolve_assigner, batch_gt_instances)):
            return super().loss_by_feat(cls_scores, bbox_preds, objectnesses, *annotations)
        grid = get_prior_grid(self.prior_generator, cls_scores)
        logits = flatten_levels(cls_scores, self.cls_out_channels)
        deltas, object_logits = flatten_levels(bbox_preds, 4), flatten_levels(objectnesses, 1)
        boxes = formulas.decode_yolox_boxes(deltas, grid.priors)
        scores = ops.map_formula(
            formulas.compute_yolox_score, logits.detach(), object_logits.detach()
        )
        arguments = self.sampler, grid.cell_centres, None, annotations, self.num_classes
        targets = assign_targets(assigner, *arguments, scores=scores, pred_boxes=boxes)
        del scores
        caller = _LossCaller(self, self._find_fused_losses(logits), targets.is_positive)
        object_targets = caller.is_positive.to(object_logits.dtype).unsqueeze(1)
        loss_obj = caller.call_loss('loss_obj', object_logits.view(-1, 1), object_targets, None)
        class_targets, gt_boxes = (
            _encode_labels(targets, caller, logits),
            caller.select_rows(targets.boxes),
        )
        losses = {
            'loss_cls': caller.call_on_positives('loss_cls', logits, class_targets),
            'loss_bbox': caller.call_on_positives('loss_bbox', boxes, gt_boxes),
            'loss_obj': loss_obj,
        }
        if self.use_l1:
            points = caller.select_rows(grid.priors.expand_as(deltas))
            gt_deltas = formulas.encode_yolox_boxes(gt_boxes, points)
            losses['loss_l1'] = caller.call_on_positives('loss_l1', deltas, gt_deltas)
        return losses


def _encode_labels(targets: BatchTargets, caller: _LossCaller, logits: Tensor) -> Tensor:
    """The rows' class targets: the IoU at the label's column, and 0 elsewhere."""
    labels, ious = (
        caller.select_rows(x).unsqueeze(1)
        for x in (targets.labels, targets.assignment.max_overlaps)
    )
    return ops.map_formula(formulas.encode_soft_label, labels, get_column_indices(logits), ious)
