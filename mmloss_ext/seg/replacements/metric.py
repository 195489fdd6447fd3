"""The replacement of `IoUMetric`'s pixel counts, which does not synchronize for each image."""

import torch
from mmseg.evaluation import IoUMetric
from torch import Tensor

from ...integration.source_verification import StockCode
from ...integration.specification import ReplacementSpec, SkipCondition, skip_if_overridden
from ...integration.stock import inherits_method
from ...ops import count_class_pixels

Areas = tuple[Tensor, ...]  # intersection, union, prediction and label, for each class

# Outside this range, the bins of `torch.histc` are not exactly the classes.
_CLASS_COUNTS = range(2, 2049)


class FusedIoUMetric(IoUMetric):
    """Each image's areas are float32, as stock's are, and stay on its device until `evaluate`."""

    @staticmethod
    def intersect_and_union(
        pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> Areas:
        has_indices = pred_label.dtype == label.dtype == torch.int64 and type(ignore_index) is int
        if not (has_indices and pred_label.shape == label.shape and num_classes in _CLASS_COUNTS):
            return IoUMetric.intersect_and_union(pred_label, label, num_classes, ignore_index)
        counts = count_class_pixels(pred_label, label, num_classes, ignore_index)
        intersection, predicted, labelled = counts.float()
        return intersection, predicted + labelled - intersection, predicted, labelled

    def evaluate(self, size: int) -> dict:
        _move_to_host(self.results)  # before the ranks pickle them for each other
        return super().evaluate(size)

    def compute_metrics(self, results: list[Areas]) -> dict[str, float]:
        _move_to_host(results)
        return super().compute_metrics(results)


def _move_to_host(results: list[Areas]) -> None:
    """In place, with one transfer. The clones keep a pickle of one result from holding them all."""
    indices = [index for index, areas in enumerate(results) if not areas[0].is_cpu]
    if indices:
        stacked = torch.stack([area for index in indices for area in results[index]]).cpu()
        for index, areas in zip(indices, stacked.split(4), strict=True):
            results[index] = tuple(area.clone() for area in areas)


def _has_own_counts(metric: IoUMetric, _: object) -> bool:
    known = IoUMetric.intersect_and_union, FusedIoUMetric.intersect_and_union
    return metric.intersect_and_union not in known


SPEC: ReplacementSpec[type] = ReplacementSpec(
    StockCode(IoUMetric, ('intersect_and_union', 'process')),
    lambda metric, _: FusedIoUMetric,
    skip_conditions=(
        SkipCondition('it overrides intersect_and_union', _has_own_counts),
        # These two could read `results`, and expect them on the host.
        skip_if_overridden(IoUMetric, 'process'),
        SkipCondition(
            'it overrides evaluate',
            lambda metric, _: (
                not any(
                    inherits_method(metric, cls, 'evaluate') for cls in (IoUMetric, FusedIoUMetric)
                )
            ),
        ),
    ),
)
