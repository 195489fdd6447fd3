"""The argmax of resized logits, and the pixel counts of each class, in torch."""

import torch
from torch import Tensor

from ..resize_plan import ResizePlan

_CHUNK_SIZE = 1 << 22  # resized logits that exist at a time
_MIN_CHUNK_CLASSES = 4  # for 3 channels, torch's CPU kernel may round differently


def predict_classes(logits: Tensor, plan: ResizePlan) -> Tensor:
    """Resizes a few classes at a time. Unlike strips of rows, that keeps torch's exact weights."""
    if logits.is_cpu and logits.dtype == torch.float16:  # torch 2.1 cannot resize it
        logits = logits.float()
    pixel_count = max(height * width for height, width in (plan.first.size, plan.second.size))
    step = max(_CHUNK_SIZE // pixel_count, _MIN_CHUNK_CLASSES)
    maxima, classes = plan.apply(logits[:step]).max(0)
    for stop in range(2 * step, len(logits) + step, step):
        start = min(stop, len(logits)) - step  # the last chunk overlaps the previous one
        values, indices = plan.apply(logits[start:stop]).max(0)
        is_kept = (maxima >= values).logical_or_(maxima.isnan())
        classes = torch.where(is_kept, classes, indices.add_(start))
        maxima = torch.maximum(maxima, values)
    return classes


def count_class_pixels(
    predictions: Tensor, labels: Tensor, class_count: int, ignore_index: int
) -> Tensor:
    """The first and the last bin collect the pixels that are not counted."""
    is_ignored = labels == ignore_index
    classes = torch.stack([torch.where(predictions == labels, labels, -1), predictions, labels])
    bins = classes.clamp_(-1, class_count).add_(1).masked_fill_(is_ignored, 0)
    counts = bins.new_zeros(3, class_count + 2)
    return counts.scatter_add_(1, bins, bins.new_ones(()).expand_as(bins))[:, 1:-1]
