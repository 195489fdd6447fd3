"""Average precision of patch and image scores."""

import logging
from collections.abc import Sequence
from statistics import fmean

import torch
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from torch import Tensor

from ..core.checks import check_choice
from .patches import UNKNOWN


def compute_average_precision(scores: Tensor, positive: Tensor, eval_mode: str = 'area') -> float:
    """Return PASCAL VOC's AP. It requires a positive. Equal scores share one threshold."""
    scores, order = scores.sort(descending=True)
    retrieved = scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = positive[order].cumsum(0)[retrieved - 1].double()
    max_precision = (hits / retrieved).flip(0).cummax(0).values.flip(0)
    if eval_mode == 'area':
        return float(max_precision @ hits.diff(prepend=hits.new_zeros(1)) / hits[-1])
    return float(max_precision[torch.searchsorted(10 * hits, torch.arange(11) * hits[-1])].mean())


class PatchAPMetric(BaseMetric):
    """Per-class average precision of a PatchClassifier's patches and images.

    It also reports the chance level: the AP of a constant score, or the fraction of positives.

    Args:
        eval_mode: 'area' under the interpolated curve, or VOC2007's '11points'.
    """

    default_prefix = 'transfer'

    def __init__(self, eval_mode: str = 'area', **kwargs: object) -> None:
        super().__init__(**kwargs)
        check_choice('eval_mode', eval_mode, ('area', '11points'))
        self.eval_mode = eval_mode

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if 'gt_patch_labels' not in sample:
                raise ValueError(
                    'A data sample has no gt_patch_labels. PatchAPMetric requires a '
                    'PatchClassifier model, and LoadAnnotations in the test pipeline.'
                )
            image_scores = sample['pred_image_scores']
            if len(image_scores) != len(classes := self.dataset_meta['classes']):
                raise ValueError(
                    f'The model has num_classes={len(image_scores)}, but the dataset has '
                    f'{len(classes)} classes. Set num_classes={len(classes)}.'
                )
            if image_scores.isnan().any():
                raise ValueError('pred_image_scores contains NaN. Lower the learning rate.')
            known = sample['gt_patch_labels'] != UNKNOWN
            targets = sample['gt_patch_labels'][known, None] == torch.arange(len(image_scores))
            patch_result = sample['pred_patches']['scores'][known], targets.to(torch.int8)
            image_result = image_scores[None], sample['gt_image_labels'][None]
            self.results.append(dict(patch=patch_result, image=image_result))

    def compute_metrics(self, results: list[dict]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for level in 'patch', 'image':
            scores, targets = zip(*(result[level] for result in results), strict=True)
            metrics |= self._evaluate_level(level, torch.cat(scores), torch.cat(targets))
        return metrics

    def _evaluate_level(self, level: str, scores: Tensor, targets: Tensor) -> dict[str, float]:
        precisions, chances = {}, []
        table = [f'{level:<20}{"positives":>10}{"of":>10}{"AP":>8}{"chance":>8}']
        for column, name in enumerate(self.dataset_meta['classes']):
            known = targets[:, column] != UNKNOWN
            positive = targets[known, column] == 1
            row = f'{name:<20}{int(positive.sum()):>10}{len(positive):>10}'
            if positive.any():
                ap = compute_average_precision(scores[known, column], positive, self.eval_mode)
                precisions[f'{level}_AP/{name}'] = ap
                chances.append(float(positive.double().mean()))
                row += f'{ap:>8.3f}{chances[-1]:>8.3f}'
            else:
                row += '  excluded from the mean'
            table.append(row)
        print_log('\n'.join(['', *table]), 'current')
        if not precisions:
            hint = 'Check the class names, and that model.patches.scales matches the object sizes.'
            print_log(f'No {level} has a positive label. {hint}', 'current', logging.WARNING)
            return {}
        mean_ap = fmean(precisions.values())
        return {f'{level}_mAP': mean_ap, f'{level}_chance': fmean(chances), **precisions}
