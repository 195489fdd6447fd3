"""Fuses the prediction of segmentors and the counts of IoU metrics, one instance at a time."""

from collections.abc import Iterable

from torch import nn

from ..integration import patching
from ..integration.specification import ReplacementSpec
from ..integration.stock import inherits_method, is_stock_instance


def _apply_spec(spec: ReplacementSpec[type], instance: object, method: str, outcome: str) -> None:
    """Patch or unpatch `instance`, and log the outcome if it has changed."""
    instance.__class__ = patching.get_unpatched_class(instance)
    override = spec.create_replacement(instance)
    if isinstance(override, str):
        outcome = f'runs its {method} unchanged: {override}'
    else:
        if not inherits_method(instance, spec.code.cls, method):
            outcome += f', where its {method} calls that of {spec.code.cls.__name__}'
        patching.patch_instance(instance, override)
    if patching.record_outcome(instance, 'evaluation', outcome):
        patching.log_line(f'{type(instance).__name__} {outcome}')


def fuse_segmentors(model: nn.Module) -> None:
    """Make each `EncoderDecoder` in `model` predict without storing the resized logits."""
    for module in model.modules():
        if is_stock_instance(module, 'mmseg.models.EncoderDecoder'):
            from .replacements.segmentor import SPEC

            outcome = 'predicts with a fused resize and argmax, and computes seg_logits on demand'
            _apply_spec(SPEC, module, 'predict', outcome)


def fuse_metrics(metrics: Iterable[object]) -> None:
    """Make each `IoUMetric` count its pixels in one kernel."""
    for metric in metrics:
        if is_stock_instance(metric, 'mmseg.evaluation.IoUMetric'):
            from .replacements.metric import SPEC

            _apply_spec(SPEC, metric, 'process', 'counts integer predictions with a fused kernel')
