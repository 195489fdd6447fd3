"""The replacement of SOLOv2, whose targets are built on the host, where the masks already are."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import mmcv
import numpy as np
import torch
from mmdet.models.dense_heads import SOLOV2Head as StockHead
from mmengine.structures import InstanceData
from torch import Tensor

from .....integration.specification import UnsupportedError
from .....nn import MaskDiceLoss
from ....assigners.ground_truth import upload
from ..dense.base import Levels, find_unsupported_reason, resolve_or_none
from ..dense.prior_grid import flatten_levels
from .dynamic_conv import ChunkedMaskLoss, MaskTargets
from .requirements import get_dice_loss, require_inherited


class _Objects(NamedTuple):
    """The objects of all images."""

    images: np.ndarray  # the index of each object's image
    masks: np.ndarray  # at the resolution of the mask features
    centres: np.ndarray  # the float32 centre of mass (x, y), or NaN for an empty mask


def _compute_centre(mask: np.ndarray) -> np.ndarray:
    """As in stock, the moments are exact integers, and the division is in float32."""
    left, top, width, height = cv2.boundingRect(mask)
    if not width:
        return np.full(2, np.nan)
    crop = mask[top : top + height, left : left + width]
    columns, rows = crop.sum(0, dtype=np.int32), crop.sum(1, dtype=np.int32)
    moments = columns @ np.arange(left, left + width), rows @ np.arange(top, top + height)
    return np.array(moments, dtype=np.float32) / np.float32(rows.sum())


def _read_objects(instances: Sequence[InstanceData], size: Sequence[int], stride: int) -> _Objects:
    images = np.repeat(np.arange(len(instances)), list(map(len, instances)))
    masks = np.zeros((len(images), *size), dtype=bool)
    centres = np.empty((len(images), 2), dtype=np.float32)
    for index, mask in enumerate(mask for x in instances for mask in x.masks.to_ndarray()):
        binary = mask.astype(bool, order='C').view(np.uint8)
        centres[index] = _compute_centre(binary)
        rescaled = mmcv.imrescale(binary, scale=1 / stride)
        masks[index, : rescaled.shape[0], : rescaled.shape[1]] = rescaled
    return _Objects(images, masks, centres)


class SOLOV2Head(StockHead):
    def _resolve_mask_loss(self) -> MaskDiceLoss:
        require_inherited(self, StockHead, '_get_targets_single')
        if self.dynamic_conv_size != 1:
            raise UnsupportedError('it has dynamic_conv_size != 1')
        return get_dice_loss(self)

    def get_fallback_reasons(self) -> dict[str, str | None]:
        return {'loss_by_feat': find_unsupported_reason(self._resolve_mask_loss)}

    def _locate_regions(
        self, boxes: Tensor, centres: np.ndarray, size: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each object's scale, and the grid coordinates of its central region.

        The coordinates are `(levels, 3, 2, objects)`: the start, the centre and the end, in x and
        y. They are computed on the device, as a GPU rounds a division by a scalar differently.
        """
        extents = (boxes[:, 2:] - boxes[:, :2]).T
        radii = 0.5 * extents * self.pos_scale
        centre = upload(torch.from_numpy(centres), boxes.device).T
        x, y = torch.stack([centre - radii, centre, centre + radii]).unbind(1)
        height, width = (n * self.mask_stride for n in size)
        fractions = torch.stack([x / width, y / height], 1).flatten(0, 1)
        levels = [torch.div(fractions, 1 / n, rounding_mode='trunc') for n in self.num_grids]
        table = torch.cat([(extents[:1] * extents[1:]).sqrt(), *levels]).detach().cpu().numpy()
        return table[0], table[1:].reshape(len(levels), 3, 2, len(boxes))

    def _assign_cells(
        self, boxes: Tensor, centres: np.ndarray, size: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each positive's object, in ascending order, and its cell among all levels' cells.

        An object's positives are the cells of its central region within 1 cell of its centre.
        """
        scales, coordinates = self._locate_regions(boxes, centres, size)
        start, centre, end = coordinates.transpose(1, 2, 3, 0)[..., None]  # (2, objects, levels, 1)
        grids = np.array(self.num_grids)
        candidates = centre + np.arange(-1, 2)
        in_x, in_y = (
            (candidates >= start.clip(0)) & (candidates <= end) & (candidates < grids[:, None])
        )
        lower, upper = np.array(self.scale_ranges, dtype=np.float32).T
        in_level = (scales[:, None] >= lower) & (scales[:, None] <= upper)
        is_positive = in_level[..., None, None] & in_y[..., None] & in_x[..., None, :]
        objects, levels, y_offsets, x_offsets = is_positive.nonzero()
        rows = candidates[1, objects, levels, y_offsets]
        columns = candidates[0, objects, levels, x_offsets]
        first_cells = np.cumsum(grids**2) - grids**2
        return objects, (first_cells[levels] + rows * grids[levels] + columns).astype(np.int64)

    @torch.compiler.disable
    def loss_by_feat(
        self,
        mlvl_kernel_preds: Levels,
        mlvl_cls_preds: Levels,
        mask_feats: Tensor,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        **kwargs: object,
    ) -> dict:
        loss = resolve_or_none(self._resolve_mask_loss, batch_gt_instances)
        if loss is None:
            outputs = mlvl_kernel_preds, mlvl_cls_preds, mask_feats
            return super().loss_by_feat(*outputs, batch_gt_instances, batch_img_metas, **kwargs)
        image_count, size, device = len(mask_feats), mask_feats.shape[2:], mask_feats.device
        objects = _read_objects(batch_gt_instances, size, self.mask_stride)
        boxes = torch.cat([x.bboxes for x in batch_gt_instances])
        object_indices, cells = self._assign_cells(boxes, objects.centres, size)
        images = objects.images[object_indices]

        # A cell is trained on the masks of all its objects, and on the label of the last one.
        level_sizes = np.square(self.num_grids)
        owners = np.full((image_count, level_sizes.sum()), -1)
        np.maximum.at(owners, (images, cells), object_indices)
        cell_count = int((owners >= 0).sum())
        owners_by_level = [x.ravel() for x in np.split(owners, level_sizes.cumsum()[:-1], axis=1)]
        indices = np.concatenate(
            [object_indices, images * owners.shape[1] + cells, *owners_by_level]
        )
        mask_rows, kernel_rows, label_rows = upload(torch.from_numpy(indices), device).split(
            [len(cells), len(cells), owners.size]
        )

        if cell_count:
            counts = np.bincount(images, minlength=image_count).tolist()
            targets = MaskTargets(
                upload(torch.from_numpy(objects.masks), device), mask_rows, counts
            )
            kernels = flatten_levels(mlvl_kernel_preds, mask_feats.shape[1]).flatten(0, 1)
            kernels = kernels.index_select(0, kernel_rows)
            loss_mask = (
                ChunkedMaskLoss(loss, targets).compute_linear(mask_feats, kernels) / cell_count
            )
        else:
            loss_mask = mask_feats.sum() * 0
        background = label_rows.new_full((1,), self.num_classes)
        labels = torch.cat([*(x.labels.long() for x in batch_gt_instances), background])[label_rows]
        scores = torch.cat([x.permute(0, 2, 3, 1).flatten(0, 2) for x in mlvl_cls_preds])
        loss_cls = self.loss_cls(scores, labels, avg_factor=cell_count + 1)
        return {'loss_mask': loss_mask, 'loss_cls': loss_cls}
