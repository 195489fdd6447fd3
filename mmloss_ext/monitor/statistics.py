"""Computes the mining statistics of a recorded step."""

import math
from typing import TYPE_CHECKING

import torch

from .. import ops
from .recording import PixelSelection, Recording

if TYPE_CHECKING:
    from mmdet.models.task_modules import SamplingResult

Statistics = dict[str, float]
ClassFractions = dict[int, float]
STRATA = ('both', 'cls', 'box', 'neither')


def _divide_or_zero(count: float, total: float) -> float:
    return count / total if total else 0.0


def _compute_pixel_statistics(pixels: PixelSelection) -> tuple[Statistics, ClassFractions]:
    masks = pixels.kept.float(), torch.ones_like(pixels.nll)
    kept, valid = (ops.sum_by_group(x, pixels.classes, pixels.num_classes).tolist() for x in masks)
    dropped_nll = pixels.nll.masked_fill(pixels.kept | (pixels.classes < 0), 0)
    threshold = math.exp(-dropped_nll.max().item()) if dropped_nll.numel() else 1.0
    statistics = {'kept': _divide_or_zero(sum(kept), sum(valid)), 'thresh': threshold}
    if pixels.suppressed is not None:
        statistics['doubted'] = _divide_or_zero(pixels.suppressed.sum().item(), sum(valid))
    return statistics, {label: kept[label] / count for label, count in enumerate(valid) if count}


def _compute_roi_statistics(results: 'list[SamplingResult]') -> Statistics:
    foreground_count = sum(len(result.pos_inds) for result in results)
    sampled_count = foreground_count + sum(len(result.neg_inds) for result in results)
    statistics = {'foreground': _divide_or_zero(foreground_count, sampled_count)}
    minings = [result.mining for result in results if hasattr(result, 'mining')]
    if not minings:
        return statistics
    scored_count = sum(len(mining.losses.cls) for mining in minings)
    statistics['kept'] = sum(mining.kept.sum().item() for mining in minings) / scored_count
    if minings[0].suppressed is not None:
        statistics['doubted'] = sum(x.suppressed.sum().item() for x in minings) / scored_count
    ranked_fraction = sum(len(mining.kept) for mining in minings) / scored_count
    statistics['nms_removed'] = 1 - ranked_fraction - statistics.get('doubted', 0)
    if kept_strata := [x.ranking.strata[x.kept] for x in minings if x.ranking.strata is not None]:
        counts = torch.cat(kept_strata).bincount(minlength=len(STRATA)).tolist()
        for name, count in zip(STRATA, counts, strict=True):
            statistics[f'stratum_{name}'] = _divide_or_zero(count, sum(counts))
    return statistics


def compute_mining_statistics(recording: Recording) -> tuple[Statistics, dict[str, ClassFractions]]:
    """The statistics by log key, and each pixel miner's kept fraction of the classes that occur."""
    by_miner, class_fractions = {}, {}
    for miner, pixels in recording.pixel_selections.items():
        by_miner[miner], class_fractions[miner] = _compute_pixel_statistics(pixels)
    for miner, results in recording.rois.items():
        by_miner[miner] = _compute_roi_statistics(results)
    for miner, counts in recording.example_counts.items():
        if counts:
            valid_count, *totals = torch.stack(counts).sum(0).tolist()
            fractions = (_divide_or_zero(total, valid_count) for total in totals)
            by_miner[miner] = dict(zip(('kept', 'doubted'), fractions, strict=False))
    by_key = {f'{miner}.{name}': x for miner in by_miner for name, x in by_miner[miner].items()}
    return by_key, class_fractions
