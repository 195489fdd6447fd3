"""The ground truth of a batch as padded tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...kernels.constants import cache_constants, get_constant, upload_tensor
from ..matching import get_box_corners

if TYPE_CHECKING:
    from mmengine.structures import InstanceData

_MAX_MASK_GROUP_SIZE = 1 << 27  # in pixels


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without a synchronization."""
    if device.type == 'cuda':
        values = values.pin_memory()
    return values.to(device, non_blocking=True)


def gather_rows(tables: Tensor, indices: Tensor) -> Tensor:
    """`tables[i][indices[i]]` for each image `i`. A single table is shared by all images."""
    if len(tables) == 1:
        return tables[0][indices]
    image_indices = get_constant(range(len(tables)), torch.long, tables.device)
    return tables[image_indices.view(-1, *[1] * (indices.ndim - 1)), indices]


@cache_constants
def _get_padding(shape: tuple, value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload_tensor(torch.full(shape, value, dtype=dtype, device='cpu'), device)


def _create_table(tensors: Sequence[Tensor], value: int) -> Tensor:
    """Stack `tensors`, each with one row of `value` before it and at least one after it."""
    first = tensors[0]
    row_count = max(x.shape[0] for x in tensors) + 2
    shape = 1 << row_count.bit_length(), *first.shape[1:]  # a power of 2 limits the cache size
    padding = _get_padding(shape, value, first.dtype, first.device)
    parts = [padding[:1]]
    for rows in tensors:
        parts += [rows, padding[: row_count - rows.shape[0]]]
    return torch.cat(parts)[:-1].unflatten(0, (len(tensors), row_count))


def _group_masks(batch_masks: Sequence[Tensor]) -> Iterator[Tensor]:
    """Concatenate consecutive images of equal size, up to `_MAX_MASK_GROUP_SIZE` or one image."""
    group: list[Tensor] = []
    size = 0
    for masks in batch_masks:
        size += masks.numel()
        if group and (size > _MAX_MASK_GROUP_SIZE or masks.shape[1:] != group[0].shape[1:]):
            yield torch.cat(group)
            group, size = [], masks.numel()
        group.append(masks)
    yield torch.cat(group)


def _compute_centres_of_mass(masks: Tensor) -> Tensor:
    if masks.dtype == torch.bool:  # the default would copy the masks to int64
        masks = masks.to(torch.int16)
    dtype = torch.int16 if masks.dtype == torch.int16 else torch.float32
    profiles = [masks.sum(dim, dtype=dtype) for dim in (1, 2)]
    moments = [
        (x * get_constant(range(x.shape[1]), torch.float32, x.device)).sum(1) for x in profiles
    ]
    areas = profiles[0].sum(1, keepdim=True, dtype=torch.float32)
    return torch.stack(moments, 1) / areas.clamp(min=1e-7)


@dataclass
class GroundTruthBatch:
    """The boxes of each image, padded to the largest of `counts`.

    The tables have a padding row at both ends, so that mmdet's `gt_inds` index them directly.
    """

    instances: Sequence['InstanceData']
    ignored_instances: Sequence['InstanceData | None']
    counts: list[int]
    box_table: Tensor
    label_table: Tensor

    @cached_property
    def boxes(self) -> Tensor:
        """`(images, boxes, 4)`, padded with 0."""
        return self.box_table[:, 1:-1].contiguous()

    @property
    def labels(self) -> Tensor:
        """`(images, boxes)`, padded with -1."""
        return self.label_table[:, 1:-1]

    @cached_property
    def is_valid(self) -> Tensor:
        """`(images, boxes)`, False for padding."""
        return upload(torch.from_numpy(self._create_host_inds() > 0), self.box_table.device)

    @cached_property
    def inds(self) -> Tensor:
        """`(images, boxes)`: the 1-based index of each box as a float, padded with 0."""
        return upload(torch.from_numpy(self._create_host_inds()), self.box_table.device)

    @cached_property
    def ignore_boxes(self) -> Tensor | None:
        """`(images, regions, 4)`, padded with 0. None if no image has an ignore region."""
        empty = self.box_table[0, :0]
        boxes = [empty if x is None else get_box_corners(x.bboxes) for x in self.ignored_instances]
        return _create_table(boxes, 0)[:, 1:-1].contiguous() if any(map(len, boxes)) else None

    @cached_property
    def mask_centres(self) -> Tensor | None:
        """`(images, boxes, 2)`, padded with 0. None unless the masks are tensors."""
        masks = [x.get('masks') for x, n in zip(self.instances, self.counts, strict=True) if n]
        if not masks or not all(isinstance(x, Tensor) for x in masks):
            return None
        centres = torch.cat([_compute_centres_of_mass(x) for x in _group_masks(masks)])
        return _create_table(centres.split(self.counts), 0)[:, 1:-1].contiguous()

    @property
    def is_box_type(self) -> bool:
        """Whether the boxes came as mmdet's box class and not as tensors."""
        return not all(isinstance(x.bboxes, Tensor) for x in self.instances)

    def gather_boxes(self, gt_inds: Tensor) -> Tensor:
        """The box of each of `(images, n)` assignments, or 0 where `gt_inds <= 0`."""
        return gather_rows(self.box_table, gt_inds)

    def gather_labels(self, gt_inds: Tensor) -> Tensor:
        """The label of each of `(images, n)` assignments, or -1 where `gt_inds <= 0`."""
        return gather_rows(self.label_table, gt_inds)

    def select_image(self, index: int) -> 'GroundTruthBatch':
        """A batch of one image, without the padding that the other images need."""
        image, rows = slice(index, index + 1), slice(self.counts[index] + 2)
        lists = self.instances[image], self.ignored_instances[image], self.counts[image]
        return GroundTruthBatch(*lists, self.box_table[image, rows], self.label_table[image, rows])

    def _create_host_inds(self) -> np.ndarray:
        inds = np.arange(1, max(self.counts) + 1, dtype=np.float32)
        return inds * (inds <= np.array(self.counts)[:, None])


@torch.compiler.disable
def pack_ground_truth(
    batch_gt_instances: Sequence['InstanceData'],
    batch_gt_instances_ignore: 'Sequence[InstanceData | None] | None' = None,
) -> GroundTruthBatch:
    """Pad the `bboxes` and `labels` of each image, in two launches and no synchronization."""
    ignored = batch_gt_instances_ignore or [None] * len(batch_gt_instances)
    if not batch_gt_instances or len(ignored) != len(batch_gt_instances):
        raise ValueError(
            'batch_gt_instances and batch_gt_instances_ignore must have the same positive length, '
            f'got {len(batch_gt_instances)} and {len(ignored)}.'
        )
    boxes = [get_box_corners(x.bboxes) for x in batch_gt_instances]
    labels = [x.labels.long() for x in batch_gt_instances]
    tables = _create_table(boxes, 0), _create_table(labels, -1)
    return GroundTruthBatch(batch_gt_instances, ignored, [x.shape[0] for x in boxes], *tables)
