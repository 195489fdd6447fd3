"""The self-contained HTML report of a comparison."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..runs.run_config import diff_settings
from .charts import Curve, plot_curves, plot_differences
from .study import Run, Variant
from .summary import CONFIDENCE, list_metrics
from .tables import Table, build_class_table, build_metric_table


def render_page(variants: list[Variant], metric: str, title: str) -> str:
    def get_validation_curve(run: Run) -> Curve:
        return ((point['iteration'], point['scores'].get(metric)) for point in run.validation)

    def get_loss_curve(run: Run) -> Curve:
        return ((point['iteration'], point['loss']) for point in run.training)

    baseline, *others = variants
    changed_settings = [
        [variant.name, key, *values]
        for variant in others
        for key, values in diff_settings(baseline.settings, variant.settings).items()
    ]
    runs = [run for variant in variants for run in variant.runs]
    environments = {', '.join(map(' '.join, run.environment.items())) for run in runs}
    loader = PackageLoader(__package__, '.')
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return templates.get_template('page.html').render(
        title=title,
        metric=metric,
        baseline=baseline,
        confidence=f'{CONFIDENCE:.0%}',
        comparison_count=len(others),
        metric_tables={name: build_metric_table(variants, name) for name in list_metrics(variants)},
        class_table=build_class_table(variants),
        settings_table=Table(['Variant', 'Key', 'Baseline', 'Value'], changed_settings),
        difference_chart=plot_differences(variants, metric) if others else None,
        validation_chart=plot_curves(variants, get_validation_curve, f'validation {metric}'),
        loss_chart=plot_curves(variants, get_loss_curve, 'training loss'),
        environments=sorted(environments),
    )
