"""Predictions and their IoU counts. They have no gradient, and are not traced by a compiler."""

import torch
from torch import Tensor

from ..kernels.resize_plan import Resize as Resize
from ..kernels.resize_plan import ResizePlan
from .backend import get_backend


def predict_classes(logits: Tensor, plan: ResizePlan) -> Tensor:
    """Return `plan.apply(logits).argmax(0)`, without storing the resized logits.

    The first NaN wins, and otherwise the lowest class among the maxima.
    """
    if logits.ndim != 3 or logits.numel() == 0:
        raise ValueError(f'logits has shape {tuple(logits.shape)}, expected a non-empty (C, H, W).')
    for name, crop, size in zip(
        ('rows', 'columns'), (plan.rows, plan.columns), plan.first.size, strict=True
    ):
        if not (crop and abs(crop.step) == 1 and 0 <= crop[0] < size and 0 <= crop[-1] < size):
            raise ValueError(f'plan.{name} is {crop}, expected adjacent indices in range({size}).')
    return get_backend(logits).predict_classes(logits.detach(), plan)


def count_class_pixels(
    predictions: Tensor, labels: Tensor, class_count: int, ignore_index: int
) -> Tensor:
    """Count each class's correct, predicted and labelled pixels, as integers of shape `(3, C)`.

    Both inputs are integer maps. A pixel with the label `ignore_index` is not counted. An
    out-of-range class is omitted only from its own count.
    """
    if predictions.shape != labels.shape:
        shapes = f'{tuple(labels.shape)}, expected {tuple(predictions.shape)}'
        raise ValueError(f'labels has shape {shapes}.')
    if labels.numel() == 0:
        return labels.new_zeros(3, class_count, dtype=torch.int64)
    maps = predictions.long().flatten(), labels.long().flatten()
    return get_backend(*maps).count_class_pixels(*maps, class_count, ignore_index)
