"""The targets of `FCNMaskHead`, without a copy of a mask for each RoI."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from mmcv.ops import roi_align
from mmdet.models import roi_heads
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.mask import BitmapMasks
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.modules.utils import _pair

from ....assigners import batch
from ....roi_align import compute_axis_weights
from ....roi_batch import upload_array

Size = tuple[int, int]

_MAX_CHUNK_SIZE = 1 << 26  # in pixels, which the device holds as float32
_THRESHOLD = 0.5
_ROUNDING_MARGIN = 2e-4  # exceeds the difference between two float32 evaluations of a target


def _pool_masks(masks: Tensor, rois: Tensor, size: Size) -> Tensor:
    """Stock's operator and options. The first column of `rois` indexes `masks`."""
    return roi_align(masks[:, None], rois, size, 1.0, 0, 'avg', True)[:, 0]


def _split_chunks(images: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Group consecutive masks of one size and dtype, up to `_MAX_CHUNK_SIZE` or one mask."""
    chunk: list[np.ndarray] = []
    for masks in images:
        capacity = max(_MAX_CHUNK_SIZE // max(masks[0].size, 1), 1)
        for start in range(0, len(masks), capacity):
            part = masks[start : start + capacity]
            is_full = sum(map(len, chunk)) + len(part) > capacity
            is_alike = all((x.shape[1:], x.dtype) == (part.shape[1:], part.dtype) for x in chunk)
            if is_full or not is_alike:
                yield chunk
                chunk = []
            chunk.append(part)
    yield chunk


def _upload_masks(chunk: Sequence[np.ndarray], device: torch.device) -> Tensor:
    parts = list(map(torch.from_numpy, chunk))
    shape = sum(map(len, chunk)), *chunk[0].shape[1:]
    staged = torch.empty(shape, dtype=parts[0].dtype, pin_memory=device.type == 'cuda')
    return torch.cat(parts, out=staged).to(device, non_blocking=True).float()


def _compute_on_device(
    results: Sequence[SamplingResult], images: Sequence[np.ndarray], size: Size
) -> Tensor:
    """Each mask is uploaded once. In a chunk, the RoIs of other chunks are empty and give 0."""
    boxes = torch.cat([x.pos_priors for x in results])
    first_objects = np.cumsum([0, *map(len, images)], dtype=np.float32)[:-1]
    offsets = upload_array(first_objects.repeat([len(x.pos_priors) for x in results]), boxes)
    objects = torch.cat([x.pos_assigned_gt_inds for x in results]) + offsets
    chunks = list(_split_chunks(images))
    targets = None
    for chunk in chunks:
        masks = _upload_masks(chunk, boxes.device)
        count, height, width = masks.shape
        rois = torch.cat([objects[:, None], boxes], 1)
        rois[:, 1::2].clamp_(0, width)
        rois[:, 2::2].clamp_(0, height)
        if len(chunks) > 1:
            rois.masked_fill_(((objects < 0) | (objects >= count))[:, None], 0)
            objects = objects - count
        values = _pool_masks(masks, rois, size)
        targets = values if targets is None else targets.add_(values)
        del masks  # before the next chunk is allocated
    assert targets is not None
    return targets


def _list_bin_weights(
    starts: Tensor, stops: Tensor, bin_count: int, length: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each RoI, the `(bins, span)` indices and weights of the pixels along one axis."""
    starts, stops = starts - 0.5, stops - 0.5
    first, weights, spans = compute_axis_weights(starts, stops - starts, bin_count, length, 0)
    indices = (first[..., None] + torch.arange(weights.shape[2])).clamp_(max=length - 1)
    arrays = indices.numpy(), weights.numpy()
    return [(arrays[0][:, k, :n], arrays[1][:, k, :n]) for k, n in enumerate(spans.tolist())]


def _compute_on_host(
    result: SamplingResult, masks: np.ndarray, size: Size, is_soft: bool
) -> Tensor:
    """Pools each RoI's window along one axis, then along the other."""
    boxes, (_, height, width) = result.pos_priors, masks.shape
    boxes[:, 0::2].clamp_(0, width)  # in place, as stock does on a CPU
    boxes[:, 1::2].clamp_(0, height)
    y_bins = _list_bin_weights(boxes[:, 1], boxes[:, 3], size[0], height)
    x_bins = _list_bin_weights(boxes[:, 0], boxes[:, 2], size[1], width)
    targets = np.empty((len(boxes), *size), np.float32)
    scratch = np.zeros((1, height, width), np.float32)
    for k, gt_index in enumerate(result.pos_assigned_gt_inds.tolist()):
        (ys, y_weights), (xs, x_weights), mask = y_bins[k], x_bins[k], masks[gt_index]
        rows, columns = slice(ys[0, 0], ys[-1, -1] + 1), slice(xs[0, 0], xs[-1, -1] + 1)
        profiles = (y_weights[:, None] @ mask[ys, columns].astype(np.float32))[:, 0]
        targets[k] = np.einsum('yxs,xs->yx', profiles[:, xs - columns.start], x_weights)
        # Near the threshold, only stock's order of summation gives stock's binary target.
        if not is_soft and np.abs(targets[k] - _THRESHOLD).min() < _ROUNDING_MARGIN:
            scratch[0, rows, columns] = mask[rows, columns]
            roi = torch.cat([boxes.new_zeros(1), boxes[k]])[None]
            targets[k] = _pool_masks(torch.from_numpy(scratch), roi, size)[0].numpy()
    return torch.from_numpy(targets)


def _is_supported(result: SamplingResult, masks: object) -> bool:
    boxes = result.pos_priors
    if not (type(masks) is BitmapMasks and isinstance(boxes, Tensor)):
        return False
    if boxes.dtype != torch.float32 or boxes.requires_grad:
        return False
    if batch.is_launch_bound(boxes):
        return True
    return bool((boxes[:, 2:] >= boxes[:, :2]).all())  # mmcv rejects the others on a CPU


class FCNMaskHead(roi_heads.FCNMaskHead):
    @torch.compiler.disable
    def get_targets(
        self,
        sampling_results: Sequence[SamplingResult],
        batch_gt_instances: Sequence[InstanceData],
        rcnn_train_cfg: ConfigDict,
    ) -> Tensor:
        pairs = zip(sampling_results, batch_gt_instances, strict=False)
        images = [(result, gt.masks) for result, gt in pairs if len(result.pos_priors)]
        if not images or not all(_is_supported(*image) for image in images):
            return super().get_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)
        results, masks = [x for x, _ in images], [x.masks for _, x in images]
        size, is_soft = _pair(rcnn_train_cfg.mask_size), rcnn_train_cfg.get('soft_mask_target')
        if batch.is_launch_bound(results[0].pos_priors):
            targets = _compute_on_device(results, masks, size)
        else:
            targets = torch.cat([_compute_on_host(x, y.masks, size, is_soft) for x, y in images])
        return targets if is_soft else targets.ge_(_THRESHOLD)
