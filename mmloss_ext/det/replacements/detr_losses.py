"""The targets and losses of a DETR head, for all layers and images at once."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models import dense_heads
from mmdet.models.losses import QualityFocalLoss
from mmdet.structures.bbox import bbox_overlaps, bbox_xyxy_to_cxcywh
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import pad

from ...core.class_table import get_class_table
from ...core.reduction import Divisor
from .hungarian import ObjectBatch
from .layer_losses import average_counts, is_separable, iterate_layer_losses
from .match_costs import BoxTargets, compute_box_costs

LayerLosses = list[tuple[Tensor, Tensor, Tensor]]  # loss_cls, loss_bbox and loss_iou of each layer


class Queries(NamedTuple):
    scores: Tensor  # (layers, images, queries, classes)
    boxes: Tensor  # (layers, images, queries, 4): normalized centres and sizes
    is_class_agnostic: bool = False  # whether every object has the label 0


def _convert_to_corners(boxes: Tensor) -> Tensor:
    """`bbox_cxcywh_to_xyxy` in one launch."""
    centres, sizes = boxes.unflatten(-1, (2, 1, 2)).unbind(-3)
    factors = get_class_table((-0.5, 0.5), boxes.device, boxes.dtype)[:, None]
    return torch.addcmul(centres, sizes, factors).flatten(-2)


class DETRCriterion:
    """Computes the losses of `head` for one batch."""

    def __init__(
        self, head: dense_heads.DETRHead, instances: Sequence[InstanceData], metas: Sequence[dict]
    ) -> None:
        self.head = head
        self.objects = objects = ObjectBatch(instances)
        boxes = objects.concatenate('bboxes')
        sizes = np.array([tuple(meta['img_shape'])[::-1] * 2 for meta in metas], np.float32)
        self.targets = BoxTargets(objects, metas, objects.upload(sizes), boxes, objects.labels)

    @cached_property
    def box_table(self) -> Tensor:
        """The normalized centre and size of each object, then zeros for the background."""
        sizes = self.targets.image_sizes[self.objects.image_indices]
        return pad(bbox_xyxy_to_cxcywh(self.targets.boxes / sizes), (0, 0, 0, 1))

    def compute_matching_losses(self, *groups: Queries) -> list[LayerLosses]:
        """Match each layer of each group to the objects, and return the losses of each group."""
        match_costs = self.head.assigner.match_costs
        corners = [self._convert_to_pixels(group.boxes) for group in groups]
        costs = [
            compute_box_costs(match_costs, group.scores, x, self._get_targets(group))
            for group, x in zip(groups, corners, strict=True)
        ]
        losses = []
        for group, x, indices in zip(
            groups, corners, self.objects.match_queries(costs), strict=True
        ):
            positive_count = sum(self.objects.count_matches(indices.shape[2]))
            counts = positive_count, indices[0].size - positive_count
            losses.append(self._compute_losses(group, x, indices, *counts))
        return losses

    def compute_denoising_losses(self, queries: Queries, meta: dict) -> LayerLosses:
        """Each denoising group starts with one positive query for each object of the image."""
        group_count, query_count = meta['num_denoising_groups'], meta['num_denoising_queries']
        group_starts = np.arange(group_count)[:, None] * (query_count // group_count)
        indices = self.objects.create_background(len(queries.scores), query_count)
        for image, span in enumerate(self.objects.spans):
            offsets = np.arange(span.stop - span.start)
            indices[:, image, group_starts + offsets] = span.start + offsets
        count = group_count * self.objects.count  # mmdet counts one negative for each positive
        corners = self._convert_to_pixels(queries.boxes)
        return self._compute_losses(queries, corners, indices, count, count)

    def _get_targets(self, queries: Queries) -> BoxTargets:
        if queries.is_class_agnostic:
            return self.targets._replace(labels=torch.zeros_like(self.targets.labels))
        return self.targets

    def _convert_to_pixels(self, boxes: Tensor) -> Tensor:
        return _convert_to_corners(boxes) * self.targets.image_sizes[:, None]

    def _compute_losses(
        self,
        queries: Queries,
        corners: Tensor,
        object_indices: np.ndarray,
        positive_count: int,
        negative_count: int,
    ) -> LayerLosses:
        head = self.head
        class_count = positive_count + negative_count * head.bg_cls_weight
        class_divisor, box_divisor = average_counts([class_count, positive_count], corners.device)
        if not head.sync_cls_avg_factor:
            class_divisor = max(float(class_count), 1)
        indices = self.objects.upload(object_indices)
        boxes = self.box_table[indices]
        weights = (indices < self.objects.count)[..., None].expand_as(boxes).to(boxes.dtype)
        box_weights = weights.flatten(1, 2)
        iou_inputs = corners.flatten(1, 2), self._convert_to_pixels(boxes).flatten(1, 2)
        box_inputs = queries.boxes.flatten(1, 2), boxes.flatten(1, 2)
        layer_losses = zip(
            self._iterate_class_losses(queries, indices, boxes, class_divisor),
            iterate_layer_losses(head.loss_iou, *iou_inputs, box_weights, box_divisor),
            iterate_layer_losses(head.loss_bbox, *box_inputs, box_weights, box_divisor),
            strict=True,
        )
        return [(class_loss, box_loss, iou_loss) for class_loss, iou_loss, box_loss in layer_losses]

    def _iterate_class_losses(
        self, queries: Queries, indices: Tensor, boxes: Tensor, divisor: Divisor
    ) -> Iterator[Tensor]:
        head, scores = self.head, queries.scores
        if not scores.numel():  # denoising queries of a batch without objects
            return (scores.new_zeros(1) for _ in range(len(scores)))
        if isinstance(head, dense_heads.GroundingDINOHead):
            return iterate_layer_losses(
                head.loss_cls, *self._select_tokens(scores, indices), divisor
            )
        labels = pad(self._get_targets(queries).labels, (0, 1), value=head.num_classes)[indices]
        labels = labels.flatten(1)
        target: Tensor | tuple[Tensor, Tensor] = labels
        if isinstance(head.loss_cls, QualityFocalLoss):
            pairs = (_convert_to_corners(x.flatten(1, 2)) for x in (queries.boxes.detach(), boxes))
            overlaps = bbox_overlaps(*pairs, is_aligned=True)
            target = labels, overlaps.where((labels >= 0) & (labels < head.num_classes), 0)
        weights = boxes.new_ones(labels.shape)
        return iterate_layer_losses(head.loss_cls, scores.flatten(1, 2), target, weights, divisor)

    def _select_tokens(self, scores: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return Grounding DINO's logits, targets and weights, without the padding of the text."""
        is_token = self.head.text_masks[:, None] > 0
        token_count = is_token.shape[-1]
        scores = scores[..., :token_count]
        table = scores.new_zeros(self.objects.count + 1, token_count, dtype=torch.float32)
        if self.objects.count:
            table[:-1] = self.objects.concatenate('positive_maps')[:, :token_count]
        targets = table[indices]
        if is_separable(self.head.loss_cls):  # a weight of 0 needs no synchronization
            weights = is_token.to(targets.dtype).expand_as(targets)
            return (
                scores.where(is_token, 0).flatten(1, 2),
                targets.flatten(1, 2),
                weights.flatten(1, 2),
            )
        columns = is_token.expand(scores.shape[1:]).flatten().nonzero()[:, 0]
        scores, targets = scores.flatten(1)[:, columns], targets.flatten(1)[:, columns]
        return scores, targets, torch.ones_like(targets)
