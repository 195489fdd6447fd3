"""Applies the replacement specifications to a model."""

import sys
from typing import TYPE_CHECKING, TypeVar

from torch import nn

if TYPE_CHECKING:
    from .integration.specification import ReplacementSpec

Model = TypeVar('Model', bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Patch a model or a bare head in place, so that it computes the same with fused kernels.

    Its losses, log keys, gradients, predictions and checkpoint keys stay. A component without an
    equal replacement is skipped, and the log says for each head what is replaced, or why not.
    """
    from .integration.patching import log_line
    from .seg.evaluation import fuse_segmentors
    from .seg.head_specs import is_decode_head
    from .seg.patching import fuse_decode_heads

    name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise TypeError(f'model must be a torch.nn.Module, got a {name}. Build the model first.')
    fuse_decode_heads(model, replace_stock_losses=True)
    fuse_segmentors(model)
    has_heads = any(map(is_decode_head, model.modules()))
    if 'mmdet.models' in sys.modules:  # otherwise the model has no component of mmdet
        from .det.replacements.patching import patch_detection_heads

        has_heads |= patch_detection_heads(model)
    if not has_heads:
        log_line(f'{name} is not accelerated: it has no stock head or loss')
    return model


def accelerate_evaluation(model: nn.Module, evaluator: object) -> None:
    """Patch in place only what validation runs: a segmentor, and the evaluator's IoU metrics."""
    from .seg.evaluation import fuse_metrics, fuse_segmentors

    fuse_segmentors(model)
    fuse_metrics(getattr(evaluator, 'metrics', ()))


def list_replacement_specs() -> 'list[ReplacementSpec]':
    """Return the specification of each replaced class. This imports both frameworks' models."""
    from .det.replacements import components as det_components
    from .det.replacements import heads as det_heads
    from .seg.replacements import components as seg_components
    from .seg.replacements import heads as seg_heads
    from .seg.replacements import metric, segmentor

    return [
        *seg_heads.SPECS.values(),
        *seg_components.LOSS_SPECS.values(),
        seg_components.SAMPLER_SPEC,
        segmentor.SPEC,
        metric.SPEC,
        *det_heads.SPECS.values(),
        *det_components.SPECS.values(),
    ]
