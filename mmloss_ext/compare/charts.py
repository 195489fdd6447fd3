"""The charts of a comparison's HTML report."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .study import Run, Variant
from .summary import CONFIDENCE, summarize_variants

Curve = Iterable[tuple[int, float | None]]
# With parse_math, a name that contains dollar signs would be typeset as a formula.
_use_style = matplotlib.rc_context(
    {'text.parse_math': False, 'axes.spines.top': False, 'axes.spines.right': False}
)


def _encode_data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format='svg', metadata={'Date': None}, bbox_inches='tight')
    return 'data:image/svg+xml;base64,' + base64.b64encode(svg.getvalue()).decode()


@_use_style
def plot_differences(variants: list[Variant], metric: str) -> str:
    summaries = summarize_variants(variants, lambda run: run.scores.get(metric))[1:]
    figure = Figure((7, 0.6 + 0.38 * len(summaries)))
    axes = figure.subplots()
    axes.axvline(0, color='grey', linewidth=1)
    for row, (_, difference) in enumerate(summaries):
        if difference is not None:
            color = f'C{row + 1}'
            axes.plot(difference.values, [row] * len(difference.values), 'o', c=color, mfc='none')
            if difference.interval:
                axes.plot(difference.interval, [row, row], color=color)
                axes.plot(difference.mean, row, '|', color=color, markersize=16, mew=2.5)
    axes.set_yticks(range(len(summaries)), [variant.name for variant in variants[1:]])
    axes.set_ylim(len(summaries) - 0.5, -0.5)
    axes.set_xlabel(f'{metric} minus the baseline: each seed, mean and {CONFIDENCE:.0%} interval')
    return _encode_data_url(figure)


@_use_style
def plot_curves(variants: list[Variant], get_curve: Callable[[Run], Curve], label: str) -> str:
    """Each variant's mean over seeds, in a band from the minimum to the maximum."""
    figure = Figure((7, 3.6))
    axes = figure.subplots()
    for index, variant in enumerate(variants):
        points = defaultdict(list)
        for run in variant.valid_runs:
            for iteration, value in get_curve(run):
                points[iteration].append(np.nan if value is None else value)
        steps = sorted(points)
        low, mean, high = ([f(points[step]) for step in steps] for f in (np.min, np.mean, np.max))
        line_style = ('-', '--', ':')[index // 10 % 3]  # the color cycle has ten entries
        marker = 'o' if len(steps) < 20 else ''
        axes.plot(steps, mean, line_style + marker, color=f'C{index}', markersize=4)
        axes.fill_between(steps, low, high, color=f'C{index}', alpha=0.12, linewidth=0)
    axes.set(xlabel='iteration', ylabel=label)
    # matplotlib hides a label that starts with an underscore.
    names = [f' {variant.name}' for variant in variants]
    axes.legend(list(axes.lines), names, loc='upper left', bbox_to_anchor=(1, 1), frameon=False)
    return _encode_data_url(figure)
