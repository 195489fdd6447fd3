"""Means, standard deviations and paired differences over seeds."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from scipy import stats

from .study import Run, Variant

CONFIDENCE = 0.95


class Estimate:
    """The mean of `values`. Its standard deviation and Student's t interval need two values."""

    def __init__(self, values: list[float]) -> None:
        self.values = values
        self.mean = statistics.fmean(values)
        self.deviation = statistics.stdev(values) if len(values) > 1 else None
        self.interval: tuple[float, float] | None = None
        if self.deviation is not None:
            quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1))
            margin = quantile * self.deviation / len(values) ** 0.5
            self.interval = self.mean - margin, self.mean + margin

    @property
    def verdict(self) -> str:
        """The conclusion, if `values` are differences from the baseline."""
        if self.interval is None:
            return 'one seed: noise unknown'
        if self.interval[0] > 0:
            return 'higher'
        return 'lower' if self.interval[1] < 0 else 'within noise'


class Summary(NamedTuple):
    """One score of one variant. A field is None if no seed gives it."""

    score: Estimate | None
    difference: Estimate | None  # from the baseline, paired by seed


def summarize_variants(
    variants: list[Variant], get_score: Callable[[Run], float | None]
) -> list[Summary]:
    def summarize_scores(scores: dict[int, float], baseline: dict[int, float]) -> Summary:
        differences = [score - baseline[seed] for seed, score in scores.items() if seed in baseline]
        return Summary(*(Estimate(x) if x else None for x in (list(scores.values()), differences)))

    first, *others = (
        {run.seed: score for run in x.valid_runs if (score := get_score(run)) is not None}
        for x in variants
    )
    return [summarize_scores(first, {}), *(summarize_scores(scores, first) for scores in others)]


def compute_step_seconds(run: Run) -> float | None:
    return statistics.median(x['step_seconds'] for x in run.training) if run.training else None


def list_metrics(variants: list[Variant]) -> list[str]:
    return list(dict.fromkeys(name for x in variants for run in x.runs for name in run.scores))


def select_metric(variants: list[Variant], requested: str | None) -> str:
    """The metric named `requested`, with or without its prefix. By default mIoU or mAP."""
    names = list_metrics(variants)
    if not names:
        raise ValueError(
            'A report requires at least one run with a validation score, got 0. '
            'Fix the failed runs and rerun the command.'
        )
    if requested is None:
        return next((name for name in names if name.endswith(('mIoU', 'mAP'))), names[0])
    for name in names:
        if requested.lower() in (name.lower(), name.rpartition('/')[2].lower()):
            return name
    raise ValueError(f'--metric must be one of {", ".join(names)}, got {requested!r}.')
