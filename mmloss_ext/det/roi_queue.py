"""Collects the images of a batch from a RoI head that calls its sampler once for each image.

The head passes views of the batch's features, which identify the image and the batch size. The
results are computed at the last image, or earlier if one is read. Importing this imports mmdet.
"""

from collections.abc import Callable, Sequence
from operator import is_
from typing import NamedTuple

from mmdet.models.task_modules import AssignResult, SamplingResult
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from .assigners.ground_truth import pack_ground_truth
from .roi_batch import Boxes, RoIBatch, stack_padded

SampleBatch = Callable[[RoIBatch, Sequence[Tensor]], list[SamplingResult]]


def _find_image_index(view: Tensor) -> int | None:
    """The index of the one image of `view._base` that `view` equals, or None."""
    base = view._base
    if base is None or view.shape != (1, *base.shape[1:]) or view.stride()[1:] != base.stride()[1:]:
        return None
    offset = int(view.storage_offset() - base.storage_offset())
    index, remainder = divmod(offset, base.stride(0) or 1)
    return None if remainder else index


def find_batch_features(feats: Sequence[Tensor]) -> tuple[Sequence[Tensor], int]:
    """The features of the batch that `feats` are views of, and the index of their image."""
    index, *others = set(map(_find_image_index, feats))
    if index is None or others:
        return feats, 0
    return [x._base for x in feats if x._base is not None], index


class _PendingResult(SamplingResult):
    """Becomes a `SamplingResult` when its queue is flushed, which reading any field does."""

    def __init__(self, queue: 'ImageQueue') -> None:
        self.queue = queue

    def __getattr__(self, name: str) -> object:
        vars(self)['queue'].flush_images()
        return getattr(self, name)


class _Image(NamedTuple):
    boxes: list[Tensor]
    gt_inds: Tensor
    labels: Tensor
    proposals: Boxes
    gt_instances: InstanceData
    result: SamplingResult


class ImageQueue:
    """Consecutive images of the batch with the features `feats`, from `first_index` on."""

    def __init__(
        self, sample_batch: SampleBatch, feats: Sequence[Tensor], first_index: int, adds_gt: bool
    ) -> None:
        self.sample_batch = sample_batch
        self.feats = feats
        self.first_index = first_index
        self.adds_gt = adds_gt
        self.images: list[_Image] = []

    @property
    def next_index(self) -> int:
        return self.first_index + len(self.images)

    def is_next_image(self, feats: Sequence[Tensor], index: int) -> bool:
        return bool(self.images) and index == self.next_index and all(map(is_, feats, self.feats))

    def add_image(
        self, assigned: AssignResult, proposals: Boxes, gt_instances: InstanceData
    ) -> SamplingResult:
        boxes = [get_box_tensor(proposals)]
        if self.adds_gt and len(gt_instances.bboxes):
            boxes.insert(0, get_box_tensor(gt_instances.bboxes))
            assigned.add_gt_(gt_instances.labels)  # Dynamic R-CNN reads the added overlaps
        result = _PendingResult(self)
        fields = assigned.gt_inds, assigned.labels, proposals, gt_instances
        self.images.append(_Image(boxes, *fields, result))
        if self.next_index == len(self.feats[0]):
            self.flush_images()
        return result

    def flush_images(self) -> None:
        boxes, gt_inds, labels, proposals, gt_instances, pending = zip(*self.images, strict=True)
        rois = RoIBatch(
            stack_padded(boxes, 0),
            stack_padded([[x] for x in gt_inds], -1),
            stack_padded([[x] for x in labels], -1),
            pack_ground_truth(gt_instances),
            proposals,
            self.adds_gt,
        )
        feats = [x[self.first_index : self.next_index] for x in self.feats]
        for target, result in zip(pending, self.sample_batch(rois, feats), strict=True):
            del target.queue
            target.__dict__ = vars(result) | vars(target)
            target.__class__ = SamplingResult
        self.images, self.feats = [], ()
