"""mmdet's match costs for whole batches, in the layout of `hungarian.py`."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from types import SimpleNamespace
from typing import NamedTuple

import torch
from mmdet.models.task_modules.assigners import match_cost as stock
from mmengine.structures import InstanceData
from torch import Tensor

from ... import ops
from ...integration.patching import get_unpatched_class
from ...integration.source_verification import StockCode
from ...kernels import expr
from ...kernels.expr import Expr
from ..matching import BoxIoUCost
from . import formulas
from .hungarian import ObjectBatch, is_verified_instance

_MAX_CHUNK_SIZE = 1 << 22  # cost elements; the temporary tensors take about 8 times as many


def _specify_costs(*classes: type) -> dict[type, StockCode]:
    return {cls: StockCode(cls, ('__init__', '__call__')) for cls in classes}


_CLASS_COSTS = stock.ClassificationCost, stock.FocalLossCost
BOX_COST_CODE = _specify_costs(
    *_CLASS_COSTS, stock.BinaryFocalLossCost, stock.BBoxL1Cost, stock.IoUCost
)
MASK_COST_CODE = _specify_costs(*_CLASS_COSTS, stock.CrossEntropyLossCost, stock.DiceCost)


def _is_verified(cost: stock.BaseMatchCost, codes: dict[type, StockCode]) -> bool:
    code = codes.get(get_unpatched_class(cost))
    has_tensor_option = any(isinstance(x, Tensor) for x in getattr(cost, '__dict__', {}).values())
    return code is not None and is_verified_instance(cost, code) and not has_tensor_option


def _is_batched_box_cost(cost: stock.BaseMatchCost) -> bool:
    if type(cost) is BoxIoUCost:
        return not (cost._forward_hooks or cost._forward_pre_hooks)
    if not _is_verified(cost, BOX_COST_CODE):
        return False
    return not _is_mask_cost(cost) and getattr(cost, 'iou_mode', 'iou') in ('iou', 'giou')


def is_batched_mask_cost(cost: stock.BaseMatchCost) -> bool:
    return _is_verified(cost, MASK_COST_CODE) and getattr(cost, 'use_sigmoid', True)


def _is_mask_cost(cost: stock.BaseMatchCost) -> bool:
    is_binary = getattr(cost, 'binary_input', False)
    return is_binary or isinstance(cost, stock.CrossEntropyLossCost | stock.DiceCost)


def _disable_autocast(tensor: Tensor) -> torch.autocast:
    """A sum over thousands of points needs float32. torch 2.1 rejects most other device types."""
    return torch.autocast('cuda' if tensor.is_cuda else 'cpu', enabled=False)


def _add_costs(costs: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, costs)


def _compute_class_cost(
    cost: stock.BaseMatchCost, scores: Tensor, objects: ObjectBatch, labels: Tensor
) -> Tensor:
    """`scores` is `(layers, images, queries, classes)`."""
    indices = objects.image_indices, labels
    if isinstance(cost, stock.ClassificationCost):
        probabilities = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
        return probabilities.permute(1, 3, 0, 2)[indices] * -cost.weight
    logits = scores.permute(1, 3, 0, 2)[indices]
    return _compute_focal_difference(cost, logits, cost.weight)


def _compute_focal_difference(cost: stock.FocalLossCost, logits: Tensor, weight: float) -> Tensor:
    """Return the cost of a target of 1 minus that of a target of 0."""
    operands = logits, weight, cost.alpha
    return ops.map_formula(formulas.compute_focal_cost, *operands, gamma=cost.gamma, eps=cost.eps)


def _compute_negative_focal(logit: Expr, weight: Expr, *, gamma: float, eps: float) -> Expr:
    p = expr.sigmoid(logit)
    return -weight * p**gamma * expr.log(1 - p + eps)


def _compute_token_cost(
    cost: stock.BinaryFocalLossCost, scores: Tensor, objects: ObjectBatch
) -> Tensor:
    """Sum the focal cost over the text tokens. The first object of an image has its token mask."""
    token_masks = objects.pad_rows(objects.concatenate('text_token_mask'))[:, :1] != 0
    token_count = token_masks.shape[-1]
    logits = scores[..., :token_count].transpose(0, 1).flatten(1, 2)
    differences = _compute_focal_difference(cost, logits, cost.weight)
    operands = logits, cost.weight * (1 - cost.alpha)
    negatives = ops.map_formula(_compute_negative_focal, *operands, gamma=cost.gamma, eps=cost.eps)
    token_weights = token_masks.to(negatives.dtype)
    targets = objects.pad_rows(objects.concatenate('positive_maps')[:, :token_count])
    targets = (targets * token_weights).to(negatives.dtype)
    costs = torch.baddbmm(token_weights @ negatives.mT, targets, differences.mT)
    return costs[objects.padded_indices].unflatten(1, (len(scores), -1))


class BoxTargets(NamedTuple):
    objects: ObjectBatch
    metas: Sequence[dict]
    image_sizes: Tensor  # (images, 4): width, height, width, height
    boxes: Tensor  # (objects, 4) corners in pixels
    labels: Tensor

    def list_instances(self) -> Sequence[InstanceData]:
        """Return the ground truth of each image, with the labels in `self.labels`."""
        if self.labels is self.objects.labels:
            return self.objects.instances
        copies = [instances.clone() for instances in self.objects.instances]
        for instances, span in zip(copies, self.objects.spans, strict=True):
            instances.labels = self.labels[span]
        return copies


def _compute_batched_box_costs(
    costs: Sequence[stock.BaseMatchCost], scores: Tensor, corners: Tensor, targets: BoxTargets
) -> Tensor:
    objects = targets.objects
    shape = objects.count, len(scores), scores.shape[2]
    planes = corners.permute(3, 1, 0, 2).flatten(2).index_select(1, objects.image_indices)
    boxes = ops.Columns(planes.permute(1, 2, 0)), ops.Columns(targets.boxes[:, None])

    def compute_cost(cost: stock.BaseMatchCost) -> Tensor:
        if isinstance(cost, BoxIoUCost):
            return cost(*(SimpleNamespace(bboxes=x.tensor) for x in boxes))
        if isinstance(cost, stock.IoUCost):
            return ops.map_formula(
                formulas.compute_iou_cost, *boxes, cost.weight, kind=cost.iou_mode
            )
        if isinstance(cost, stock.BBoxL1Cost):
            weights = cost.weight / targets.image_sizes[objects.image_indices]
            operands = *boxes, weights[:, 0:1], weights[:, 1:2]
            by_centre = cost.box_format == 'xywh'
            return ops.map_formula(formulas.compute_l1_cost, *operands, by_centre=by_centre)
        if isinstance(cost, stock.BinaryFocalLossCost):
            return _compute_token_cost(cost, scores, objects)
        return _compute_class_cost(cost, scores, objects, targets.labels)

    return _add_costs(compute_cost(cost).reshape(shape) for cost in costs)


def _call_costs(
    costs: Sequence[Callable], scores: Tensor, corners: Tensor, targets: BoxTargets
) -> Tensor:
    """Call each cost for each layer and each image with objects, as `HungarianAssigner` does."""
    images = list(zip(targets.list_instances(), targets.metas, strict=True))
    layer_costs = []
    for layer_scores, layer_corners in zip(scores, corners, strict=True):
        image_costs = []
        for index, (instances, meta) in enumerate(images):
            if len(instances):
                pred = InstanceData(scores=layer_scores[index], bboxes=layer_corners[index])
                arguments = dict(pred_instances=pred, gt_instances=instances, img_meta=meta)
                image_costs.append(_add_costs(cost(**arguments) for cost in costs).T)
        layer_costs.append(torch.cat(image_costs))
    stacked = torch.stack(layer_costs, 1)
    return stacked.to(torch.promote_types(stacked.dtype, torch.float32))


@torch.no_grad()
def compute_box_costs(
    costs: Sequence[stock.BaseMatchCost], scores: Tensor, corners: Tensor, targets: BoxTargets
) -> Tensor:
    """Sum the `costs` of `(layers, images, queries, ...)` scores and corners in pixels."""
    layer_count, _, query_count, _ = scores.shape
    if not (targets.objects.count and query_count):
        return corners.new_empty(targets.objects.count, layer_count, query_count)
    scores, corners = scores.detach(), corners.detach()
    terms = []
    if batched_costs := list(filter(_is_batched_box_cost, costs)):
        step = max(_MAX_CHUNK_SIZE // (targets.objects.count * layer_count), 1)
        chunks = zip(scores.split(step, 2), corners.split(step, 2), strict=True)
        with _disable_autocast(scores):
            parts = [_compute_batched_box_costs(batched_costs, *x, targets) for x in chunks]
        terms.append(torch.cat(parts, 2) if len(parts) > 1 else parts[0])
    if other_costs := [cost for cost in costs if cost not in batched_costs]:
        terms.append(_call_costs(other_costs, scores, corners, targets))
    return _add_costs(terms)


class _MaskPair:
    """One layer's `(images, queries, points)` logits and `(images, objects, points)` targets.

    Each cost is linear in the targets, so it is one matrix product and a sum for each query.
    """

    def __init__(self, logits: Tensor, targets: Tensor) -> None:
        self.logits = logits
        self.targets = targets.to(logits.dtype)

    def compute_cost(self, cost: stock.BaseMatchCost) -> Tensor:
        """Return `(images, objects, queries)`."""
        if isinstance(cost, stock.DiceCost):
            return self._compute_dice_cost(cost)
        logits, scale = self.logits, cost.weight / self.logits.shape[-1]
        if isinstance(cost, stock.CrossEntropyLossCost):  # softplus(-x) - softplus(x) = -x
            negatives = ops.map_channels(expr.softplus, logits, over='pixels').mT
            return torch.baddbmm(negatives, self.targets, logits.mT, beta=scale, alpha=-scale)
        operands, options = (logits, 1 - cost.alpha), {'gamma': cost.gamma, 'eps': cost.eps}
        negatives = ops.map_channels(
            _compute_negative_focal, *operands, over='pixels', **options
        ).mT
        differences = _compute_focal_difference(cost, logits, 1.0)
        return torch.baddbmm(negatives, self.targets, differences.mT, beta=scale, alpha=scale)

    def _compute_dice_cost(self, cost: stock.DiceCost) -> Tensor:
        masks = ops.map_formula(expr.sigmoid, self.logits) if cost.pred_act else self.logits
        pred_sizes, target_sizes = (
            (x if cost.naive_dice else x.square()).sum(2, keepdim=True)
            for x in (masks, self.targets)
        )
        operands = self.targets @ masks.mT, pred_sizes.mT + target_sizes, cost.weight, cost.eps
        return ops.map_formula(_compute_dice_cost, *operands)


def _compute_dice_cost(intersection: Expr, size: Expr, weight: Expr, eps: Expr) -> Expr:
    return weight * (1 - (2 * intersection + eps) / (size + eps))


@torch.no_grad()
def compute_mask_costs(
    costs: Sequence[stock.BaseMatchCost],
    scores: Tensor,
    layer_masks: Iterable[tuple[Tensor, Tensor]],
    objects: ObjectBatch,
) -> Tensor:
    """Sum the `costs`. `layer_masks` yields the arguments of a `_MaskPair` for each layer."""
    layer_count, _, query_count, _ = scores.shape
    if not objects.count:
        return scores.new_empty(0, layer_count, query_count)
    terms = [
        _compute_class_cost(cost, scores.detach(), objects, objects.labels)
        for cost in costs
        if not _is_mask_cost(cost)
    ]
    if mask_costs := list(filter(_is_mask_cost, costs)):
        with _disable_autocast(scores):
            pairs = (_MaskPair(*masks) for masks in layer_masks)
            layer_costs = [_add_costs(map(pair.compute_cost, mask_costs)) for pair in pairs]
        terms.append(torch.stack(layer_costs, 2)[objects.padded_indices])
    return _add_costs(terms)
