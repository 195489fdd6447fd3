"""Per-class scores, which the stock metrics print but do not return."""

from collections.abc import Callable

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from ..integration.stock import is_stock_instance

ClassScores = tuple[str, dict[str, float]]  # the metric's name, and its value for each class


def _compute_class_iou(metric: BaseMetric, results: list, scores: dict) -> ClassScores:
    intersection, union = (torch.stack([x[i] for x in results]).double().sum(0) for i in (0, 1))
    values = (100 * intersection / union).tolist()
    return 'IoU', dict(zip(metric.dataset_meta['classes'], values, strict=True))


def _compute_voc_ap(metric: BaseMetric, results: list, scores: dict) -> ClassScores:
    from mmdet.evaluation import eval_map

    if metric.metric != 'mAP' or metric.scale_ranges:
        return '', {}
    annotations, predictions = zip(*results, strict=True)
    options = dict(logger='silent', eval_mode=metric.eval_mode, use_legacy_coordinate=True, nproc=1)
    by_threshold = []
    for threshold in metric.iou_thrs:
        _, class_results = eval_map(predictions, annotations, None, threshold, **options)
        by_threshold.append([x['ap'] if x['num_gts'] else np.nan for x in class_results])
    values = np.mean(by_threshold, 0).tolist()
    return 'AP', dict(zip(metric.dataset_meta['classes'], values, strict=True))


def _extract_coco_ap(metric: BaseMetric, results: list, scores: dict) -> ClassScores:
    """With several entries in `metric.metrics`, mmdet keeps only the last one's class scores."""
    keys = [key for key in scores if key.endswith('_precision')]
    return f'{metric.metrics[-1]} AP', {k.removesuffix('_precision'): scores.pop(k) for k in keys}


def observe_class_scores(metric: BaseMetric, callback: Callable[[ClassScores], None]) -> None:
    """Call `callback` with the class scores whenever a supported `metric` is computed."""
    if is_stock_instance(metric, 'mmseg.evaluation.IoUMetric'):
        get_class_scores = _compute_class_iou
    elif is_stock_instance(metric, 'mmdet.evaluation.VOCMetric'):
        get_class_scores = _compute_voc_ap
    elif is_stock_instance(metric, 'mmdet.evaluation.CocoMetric'):
        get_class_scores = _extract_coco_ap
        metric.classwise = True
    else:
        return
    compute_metrics = metric.compute_metrics

    def compute_and_report(results: list) -> dict:
        if scores := compute_metrics(results):
            callback(get_class_scores(metric, results, scores))
        return scores

    metric.compute_metrics = compute_and_report
