"""The tables of a comparison, as text cells for the terminal, Markdown and HTML."""

import re
from functools import partial
from typing import NamedTuple

from .study import Run, Variant
from .summary import CONFIDENCE, Estimate, Summary, compute_step_seconds, summarize_variants


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def to_markdown(self) -> str:
        lines = []
        for cells in self.header, *self.rows:
            escaped = (re.sub(r'([\\`*_\[\]<>|&~$])', r'\\\1', cell) for cell in cells)
            lines.append(f'| {" | ".join(escaped)} |\n')
        lines.insert(1, '|---' * len(self.header) + '|\n')
        return ''.join(lines)


def _select_decimals(summaries: list[Summary]) -> int:
    """mmdet reports fractions, and mmseg percentages."""
    return 3 if all(abs(x) <= 1 for score, _ in summaries if score for x in score.values) else 2


def _format_estimate(estimate: Estimate | None, decimals: int) -> str:
    if estimate is None:
        return 'n/a'
    deviation = '' if estimate.deviation is None else f' ± {estimate.deviation:.{decimals}f}'
    return f'{estimate.mean:.{decimals}f}{deviation}'


def build_metric_table(variants: list[Variant], metric: str) -> Table:
    summaries = summarize_variants(variants, lambda run: run.scores.get(metric))
    timings = summarize_variants(variants, compute_step_seconds)
    decimals = _select_decimals(summaries)
    rows = []
    for variant, (score, difference), (time, _) in zip(variants, summaries, timings, strict=True):
        seed_count = len(score.values) if score else 0
        # A diverged seed is excluded from the mean, so the table must show it as failed.
        failed_count = len(variant.failed_seeds) + len(variant.runs) - seed_count
        seeds = f'{seed_count} ({failed_count} failed)' if failed_count else str(seed_count)
        if difference:
            interval = ' to '.join(f'{bound:+.{decimals}f}' for bound in difference.interval or ())
            comparison = f'{difference.mean:+.{decimals}f}', interval, difference.verdict
        else:
            is_baseline = variant is variants[0]
            comparison = '', '', 'baseline' if is_baseline else 'no seed shared with the baseline'
        step_ms = f'{1e3 * time.mean:.0f}' if time else 'n/a'
        rows.append([variant.name, seeds, _format_estimate(score, decimals), *comparison, step_ms])
    header = ['Variant', 'Seeds', metric, 'Difference', f'{CONFIDENCE:.0%} interval', 'Verdict']
    return Table([*header, 'ms/step'], rows)


def build_class_table(variants: list[Variant]) -> Table | None:
    """An arrow marks a statistically significant difference from the baseline."""
    runs = [run for variant in variants for run in variant.runs if run.class_scores]
    if not runs:
        return None

    def get_class_score(name: str, run: Run) -> float | None:
        return run.class_scores.get(name)

    names = dict.fromkeys(name for run in runs for name in run.class_scores)
    by_class = {x: summarize_variants(variants, partial(get_class_score, x)) for x in names}
    decimals = _select_decimals([x for summaries in by_class.values() for x in summaries])

    def format_cell(summary: Summary) -> str:
        verdict = summary.difference.verdict if summary.difference else ''
        arrow = {'higher': ' ▲', 'lower': ' ▼'}.get(verdict, '')
        return _format_estimate(summary.score, decimals) + arrow

    rows = [[name, *map(format_cell, summaries)] for name, summaries in by_class.items()]
    return Table([runs[0].class_metric, *(variant.name for variant in variants)], rows)
