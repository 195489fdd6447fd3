"""Forward-only RoI pooling, which is most of the cost of scoring RoIs on a CPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ..ops import get_backend
from .assigners.ground_truth import upload

if TYPE_CHECKING:
    from mmcv.ops import RoIAlign
    from mmdet.models import SingleRoIExtractor


def compute_axis_weights(
    start: Tensor, length: Tensor, bins: int, size: int, sampling_ratio: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The span of pixels that each bin averages along one axis.

    Returns the first pixel (bins, RoIs), the weights from that pixel on (bins, RoIs, longest span)
    and each RoI's longest span.
    """
    step = length / bins
    samples = step.ceil() if sampling_ratio <= 0 else torch.full_like(step, sampling_ratio)
    samples, step = samples[:, None], step[:, None]
    sample = torch.arange(max(int(samples.max()), 1))
    divisor = samples.clamp(min=1)
    within_bin = (sample.minimum(divisor - 1) + 0.5) * step / divisor
    position = start[:, None] + torch.arange(bins)[:, None, None] * step + within_bin
    weight = ((sample < samples) & (position >= -1) & (position <= size)) / divisor
    position = position.clamp(0, size - 1)
    lower = position.long()
    upper_weight = weight * (position - lower)
    first = lower.amin(2)
    offset = lower - first[..., None]
    span = offset.amax((0, 2)) + 2
    weights = weight.new_zeros(bins, len(start), int(span.max()))
    weights.scatter_add_(2, offset, weight - upper_weight).scatter_add_(2, offset + 1, upper_weight)
    return first, weights, span


class ScoringRoIAlign(nn.Module):
    """Equals mmcv's `RoIAlign` with `pool_mode='avg'`.

    mmcv interpolates each sample of each channel separately. A bin is a weighted sum of a few
    pixels with the same weights in every channel, which `embedding_bag` computes on whole vectors.
    """

    def __init__(self, layer: 'RoIAlign') -> None:
        super().__init__()
        self.layer = layer
        self.output_size = layer.output_size

    def forward(self, feature: Tensor, rois: Tensor) -> Tensor:
        layer = self.layer
        is_numba = get_backend(feature).NAME == 'numba'  # on a GPU, launch overhead dominates
        if not is_numba or feature.dtype != torch.float32 or not len(rois):
            return layer(feature, rois)
        _, channels, height, width = feature.shape
        rows, columns = self.output_size
        corners = rois[:, 1:] * layer.spatial_scale - 0.5 * layer.aligned
        start, extent = corners[:, :2], corners[:, 2:] - corners[:, :2]
        if not extent.isfinite().all():
            return layer(feature, rois)
        extent = extent.clamp(min=0 if layer.aligned else 1)
        x_bins = start[:, 0], extent[:, 0], columns, width
        y_bins = start[:, 1], extent[:, 1], rows, height
        left, x_weights, x_span = compute_axis_weights(*x_bins, layer.sampling_ratio)
        top, y_weights, y_span = compute_axis_weights(*y_bins, layer.sampling_ratio)

        # One entry for each pixel of each RoI's window; the bins of a RoI share the window's size.
        area = x_span * y_span
        first_entry = area.cumsum(0) - area
        roi = torch.repeat_interleave(area)
        entry = torch.arange(len(roi)) - first_entry[roi]
        dy, dx = entry // x_span[roi], entry % x_span[roi]
        y = (top[:, roi] + dy).clamp(max=height - 1) + (rois[:, 0].long() * height)[roi]
        x = (left[:, roi] + dx).clamp(max=width - 1)
        indices = (y[:, None] * width + x).flatten()
        pixels = feature.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
        offsets = (torch.arange(rows * columns)[:, None] * len(roi) + first_entry).flatten()
        weights = (y_weights[:, None, roi, dy] * x_weights[:, roi, dx]).flatten()
        pooled = embedding_bag(indices, pixels, offsets, mode='sum', per_sample_weights=weights)
        return pooled.view(rows, columns, len(rois), channels).permute(2, 3, 0, 1).contiguous()


def extract_by_level(
    extractor: 'SingleRoIExtractor',
    known_rois: Tensor,
    levels: np.ndarray,
    feats: Sequence[Tensor],
    rois: Tensor,
    roi_scale_factor: float | None = None,
) -> Tensor:
    """`extractor.forward`, which does not synchronize for `known_rois`, given their `levels`."""
    if rois is not known_rois:
        return extractor.forward(feats, rois, roi_scale_factor)
    rois = rois.type_as(feats[0])
    if roi_scale_factor is not None:
        rois = extractor.roi_rescale(rois, roi_scale_factor)
    rows = [np.flatnonzero(levels == level) for level in range(len(feats))]
    counts = list(map(len, rows))
    order = upload(torch.from_numpy(np.concatenate(rows, dtype=np.int64)), rois.device)
    layers = extractor.roi_layers
    result = feats[0].new_zeros(len(rois), extractor.out_channels, *layers[0].output_size)
    groups = order.split_with_sizes(counts), rois[order].split_with_sizes(counts)
    for level, (indices, level_rois) in enumerate(zip(*groups, strict=True)):
        if counts[level]:
            result[indices] = layers[level](feats[level], level_rois)
    return result
