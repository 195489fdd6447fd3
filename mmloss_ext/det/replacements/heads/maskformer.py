"""Replacements of the losses of MaskFormer and Mask2Former. mmseg's heads derive from mmdet's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models import dense_heads
from mmdet.models.task_modules import samplers
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from .... import ops
from ....integration.source_verification import StockCode
from ....integration.specification import (
    ReplacementSpec,
    SkipCondition,
    index_specs,
    specify_subclass,
)
from ....ops.points import create_zeros, find_largest, order_points, sample_points, select_rows
from .. import hungarian, layer_losses, match_costs
from ..hungarian import ObjectBatch

Layers = Tensor | Sequence[Tensor]  # the output of each decoder layer


class _Matches(NamedTuple):
    """`(layers, matches)` indices. Each layer has the same number of matches."""

    queries: Tensor  # into the flattened (images, queries)
    objects: Tensor


class _Batch:
    """The steps that both heads share."""

    def __init__(
        self, head: dense_heads.MaskFormerHead, scores: Layers, instances: list[InstanceData]
    ) -> None:
        self.head = head
        self.scores = scores if isinstance(scores, Tensor) else torch.stack(list(scores))
        self.objects = ObjectBatch(instances)
        counts = self.objects.count_matches(self.scores.shape[2])
        self.match_count = sum(counts)
        mask_count = sum(max(count, 1) for count in counts)  # as in MaskSamplingResult
        self.mask_divisor = layer_losses.average_counts([mask_count], self.scores.device)[0]

    def convert_masks(self) -> Tensor:
        """Return all ground-truth masks as one float32 tensor, which every layer reads."""
        masks = [x.masks for x in self.objects.instances]
        shape = self.objects.count, *masks[0].shape[1:]
        converted = create_zeros(shape, torch.float32, self.scores.device)
        for span, image_masks in zip(self.objects.spans, masks, strict=True):
            converted[span] = image_masks
        return converted

    def match_queries(self, layer_masks: Iterable[tuple[Tensor, Tensor]]) -> np.ndarray:
        """Return the object index of each query, as `(layers, images * queries)`."""
        costs = self.head.assigner.match_costs
        total = match_costs.compute_mask_costs(costs, self.scores, layer_masks, self.objects)
        return self.objects.match_queries([total])[0].reshape(len(self.scores), -1)

    def list_matches(self, object_indices: np.ndarray, by_object: bool = False) -> _Matches:
        """The matches are in the order of the queries, as in mmdet, or in that of the objects."""
        keys = object_indices if by_object else object_indices == self.objects.count
        queries = keys.argsort(1, kind='stable')[:, : self.match_count]
        objects = np.take_along_axis(object_indices, queries, 1)
        return _Matches(*self.objects.upload(np.stack([queries, objects])))

    def compute_losses(
        self, object_indices: np.ndarray, mask_losses: Iterable[tuple[Tensor, Tensor]]
    ) -> dict[str, Tensor]:
        """Add the classification losses. `mask_losses` yields each loss_mask and loss_dice."""
        head, scores = self.head, self.scores.flatten(1, 2)
        label_table = pad(self.objects.labels, (0, 1), value=head.num_classes)
        labels = label_table[self.objects.upload(object_indices)]
        divisors = layer_losses.get_class_weights(head.class_weight, scores)[labels].sum(1)
        arguments = scores, labels, torch.ones_like(labels), divisors
        class_losses = layer_losses.iterate_layer_losses(head.loss_cls, *arguments)
        losses = [(x, *pair) for x, pair in zip(class_losses, mask_losses, strict=True)]
        return layer_losses.name_layer_losses(('loss_cls', 'loss_mask', 'loss_dice'), losses)

    def compute_empty_losses(self, all_masks: Layers) -> dict[str, Tensor]:
        """Without objects, the mask losses are zeros that keep the masks in the graph."""
        zeros = (masks[:0].sum() for masks in all_masks)
        return self.compute_losses(self.match_queries(()), ((x, x.clone()) for x in zeros))


def _select_masks(all_masks: Layers, queries: Tensor) -> Iterable[Tensor]:
    """Return the matched low-resolution masks of each layer, as `(matches, 1, h, w)`."""
    if not isinstance(all_masks, Tensor):
        pairs = zip(all_masks, queries, strict=True)
        return (select_rows(masks.flatten(0, 1), rows)[:, None] for masks, rows in pairs)
    layers = torch.arange(len(all_masks), device=queries.device)[:, None]
    query_count = all_masks.shape[2]
    return all_masks[layers, queries // query_count, queries % query_count, None].unbind()


def _promote_to_float32(masks: Tensor) -> Tensor:
    return masks.to(torch.promote_types(masks.dtype, torch.float32))


class MaskFormerHead(dense_heads.MaskFormerHead):
    assignment_method = 'loss_by_feat'

    @torch.compiler.disable
    def loss_by_feat(
        self,
        all_cls_scores: Layers,
        all_mask_preds: Layers,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
    ) -> dict[str, Tensor]:
        if not hungarian.has_replacement(self, SPECS):
            outputs = all_cls_scores, all_mask_preds
            return super().loss_by_feat(*outputs, batch_gt_instances, batch_img_metas)
        batch = _Batch(self, all_cls_scores, batch_gt_instances)
        if not batch.objects.count:
            return batch.compute_empty_losses(all_mask_preds)
        gt_masks = batch.convert_masks()
        downsampled = interpolate(gt_masks[:, None], all_mask_preds[0].shape[-2:], mode='nearest')
        targets = batch.objects.pad_rows(downsampled.flatten(1))
        logits = (_promote_to_float32(masks.detach()).flatten(2) for masks in all_mask_preds)
        object_indices = batch.match_queries((x, targets) for x in logits)
        mask_losses = _iterate_upsampled_losses(batch, all_mask_preds, gt_masks, object_indices)
        return batch.compute_losses(object_indices, mask_losses)


def _iterate_upsampled_losses(
    batch: _Batch, all_masks: Layers, gt_masks: Tensor, object_indices: np.ndarray
) -> Iterator[tuple[Tensor, Tensor]]:
    """If the losses allow it, the predictions are reordered, so that all layers share a target."""
    head = batch.head
    is_shared = batch.match_count == batch.objects.count and _has_separable_mask_losses(head)
    matches = batch.list_matches(object_indices, by_object=is_shared)
    gt_labels = (gt_masks == 0).long()  # the one class has the label 0, and the background 1
    classes = ops.encode_labels(gt_labels[: batch.match_count], 2, -1)[0]  # no pixel is ignored
    for masks, objects in zip(
        _select_masks(all_masks, matches.queries), matches.objects, strict=True
    ):
        targets, labels = (x if is_shared else x[objects] for x in (gt_masks, gt_labels))
        logits = ops.upsample_plane(masks.squeeze(1), classes, align_corners=False)
        dice_loss = head.loss_dice(logits, targets, avg_factor=batch.mask_divisor)
        divisor = batch.mask_divisor * gt_masks[0].numel()
        yield head.loss_mask(logits.reshape(-1, 1), labels.flatten(), avg_factor=divisor), dice_loss


def _has_separable_mask_losses(head: dense_heads.MaskFormerHead) -> bool:
    return layer_losses.is_separable(head.loss_mask) and layer_losses.is_separable(head.loss_dice)


class _RandomPoints(NamedTuple):
    """One layer's `(rows, points, 2)` coordinates, in the range [-1, 1) of `grid_sample`."""

    matching: Tensor  # a row for each image
    candidates: Tensor  # a row for each match; the most uncertain ones are selected
    uniform: Tensor  # a row for each match


def _draw_points(batch: _Batch) -> _RandomPoints:
    """Draw the values of the stock head's `2 * torch.rand(...) - 1`, in its order.

    The shapes do not depend on the matching, so all layers can draw before it.
    """
    head, device = batch.head, batch.scores.device
    uniform_count = head.num_points - int(head.importance_sample_ratio * head.num_points)
    candidate_count = int(head.num_points * head.oversample_ratio)

    def draw_coordinates(row_count: int, point_count: int) -> Tensor:
        return torch.empty(row_count, point_count, 2, device=device).uniform_(-1, 1)

    matching = torch.cat([draw_coordinates(1, head.num_points) for _ in batch.objects.counts])
    candidates = draw_coordinates(batch.match_count, candidate_count)
    return _RandomPoints(matching, candidates, draw_coordinates(batch.match_count, uniform_count))


def _sample_predictions(masks: Tensor, points: Tensor) -> Tensor:
    """Sample `(N, 1, h, w)` masks with gradients, and with stock's rounding, which decides ties."""
    masks = _promote_to_float32(masks)
    return grid_sample(masks, points[:, None].to(masks.dtype), align_corners=False).flatten(1)


def _sample_for_matching(
    objects: ObjectBatch, all_masks: Layers, gt_masks: Tensor, layer_points: list[_RandomPoints]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Sample all queries and objects at their image's points. No cost depends on their order."""
    points = torch.stack([x.matching for x in layer_points], 1)  # (images, layers, points, 2)
    points = order_points(points.flatten(0, 1)).view_as(points)
    shape = len(points), max(objects.counts), *points.shape[1:3]
    targets = create_zeros(shape, gt_masks.dtype, gt_masks.device)
    for image, span in enumerate(objects.spans):
        if count := objects.counts[image]:  # each ground-truth mask is read once for all layers
            samples = sample_points(gt_masks[None, span], points[image].view(1, -1, 2))
            targets[image, :count] = samples.view(count, *shape[2:])
    for layer, masks in enumerate(all_masks):
        yield sample_points(masks, points[:, layer]), targets[:, :, layer]


def _select_uncertain_points(
    masks: Tensor, points: _RandomPoints, point_count: int, is_sorted: bool
) -> Tensor:
    """Return the candidates whose logits are nearest to 0, followed by the uniform points."""
    uncertainties = _sample_predictions(masks.detach(), points.candidates).abs_().neg_()
    count = point_count - points.uniform.shape[1]
    indices = uncertainties.topk(count).indices if is_sorted else find_largest(uncertainties, count)
    selected = points.candidates.gather(1, indices[..., None].expand(-1, -1, 2))
    return torch.cat([selected, points.uniform], 1)


class Mask2FormerHead(dense_heads.Mask2FormerHead):
    assignment_method = 'loss_by_feat'

    @torch.compiler.disable
    def loss_by_feat(
        self,
        all_cls_scores: Layers,
        all_mask_preds: Layers,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
    ) -> dict[str, Tensor]:
        if not hungarian.has_replacement(self, SPECS):
            outputs = all_cls_scores, all_mask_preds
            return super().loss_by_feat(*outputs, batch_gt_instances, batch_img_metas)
        batch = _Batch(self, all_cls_scores, batch_gt_instances)
        layer_points = [_draw_points(batch) for _ in all_mask_preds]
        if not batch.objects.count:
            return batch.compute_empty_losses(all_mask_preds)
        gt_masks = batch.convert_masks()
        samples = _sample_for_matching(batch.objects, all_mask_preds, gt_masks, layer_points)
        object_indices = batch.match_queries(samples)
        matches = batch.list_matches(object_indices)
        mask_losses = _iterate_point_losses(batch, all_mask_preds, gt_masks, matches, layer_points)
        return batch.compute_losses(object_indices, mask_losses)


def _iterate_point_losses(
    batch: _Batch,
    all_masks: Layers,
    gt_masks: Tensor,
    matches: _Matches,
    layer_points: list[_RandomPoints],
) -> Iterator[tuple[Tensor, Tensor]]:
    """This empties `layer_points`, which frees each layer's candidates after their use."""
    head = batch.head
    is_sorted = not _has_separable_mask_losses(head)
    # The points are reordered to follow the objects, so the ground-truth masks need no copy.
    shape = len(gt_masks), len(all_masks), head.num_points
    object_points = create_zeros((*shape, 2), torch.get_default_dtype(), gt_masks.device)
    layer_logits = []
    for layer, masks in enumerate(_select_masks(all_masks, matches.queries)):
        points = _select_uncertain_points(masks, layer_points.pop(0), head.num_points, is_sorted)
        object_points[:, layer].index_copy_(0, matches.objects[layer], points)
        layer_logits.append(_sample_predictions(masks, points))
    object_targets = sample_points(gt_masks[:, None], object_points.flatten(1, 2)).view(shape)
    del object_points
    for layer, logits in enumerate(layer_logits):
        targets = object_targets[:, layer].index_select(0, matches.objects[layer])
        dice_loss = head.loss_dice(logits, targets, avg_factor=batch.mask_divisor)
        divisor = batch.mask_divisor * head.num_points
        yield head.loss_mask(logits.flatten(), targets.flatten(), avg_factor=divisor), dice_loss


def _has_custom_loss(head: dense_heads.MaskFormerHead, _: object) -> bool:
    return not all(map(layer_losses.is_known_loss, (head.loss_cls, head.loss_mask, head.loss_dice)))


def _has_invalid_ratio(head: dense_heads.Mask2FormerHead, _: object) -> bool:
    return head.oversample_ratio < 1 or not 0 <= head.importance_sample_ratio <= 1


_SAMPLER_CODE = StockCode(samplers.MaskPseudoSampler, ('sample',))
_DEPENDENCIES = (
    hungarian.ASSIGNER_CODE,
    _SAMPLER_CODE,
    StockCode(samplers.MaskSamplingResult, ('__init__',)),
    *match_costs.MASK_COST_CODE.values(),
)
_CONDITIONS = (
    hungarian.OTHER_ASSIGNER,
    SkipCondition(
        'it has a custom match cost',
        lambda head, _: not all(map(match_costs.is_batched_mask_cost, head.assigner.match_costs)),
    ),
    SkipCondition(
        'its sampler is not the stock MaskPseudoSampler',
        lambda head, _: not hungarian.is_verified_instance(head.sampler, _SAMPLER_CODE),
    ),
    SkipCondition('it has a custom loss', _has_custom_loss),
)


def _specify_head(subclass: type, *conditions: SkipCondition) -> ReplacementSpec[type]:
    spec = specify_subclass(subclass)
    names = '_loss_by_feat_single', 'get_targets', '_get_targets_single'
    conditions = hungarian.skip_if_any_overridden(spec.code.cls, *names), *_CONDITIONS, *conditions
    return replace(spec, skip_conditions=conditions, dependencies=_DEPENDENCIES)


SPECS = index_specs(
    _specify_head(MaskFormerHead),
    _specify_head(
        Mask2FormerHead, SkipCondition('a sampling ratio is out of range', _has_invalid_ratio)
    ),
)
