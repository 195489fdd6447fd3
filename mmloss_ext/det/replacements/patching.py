"""Finds the components of a detector's heads, and patches those that have a replacement."""

from collections.abc import Iterator

import torch
from mmdet.models.dense_heads import RPNHead
from torch import Tensor, nn

from ... import ops
from ...integration import patching
from ...integration.specification import ReplacementSpec
from ...integration.stock import is_stock_class, is_stock_instance
from . import components, heads

_ATTRIBUTE_WORDS = 'loss', 'assigner', 'sampler', 'match_costs'
_DECODE_HEAD = 'mmseg.models.decode_heads.decode_head.BaseDecodeHead'

_Entry = tuple[str, str | None]  # for the log: a name, and its skip reason unless it is replaced


def _list_components(holder: object) -> Iterator[object]:
    """Yield its losses, samplers, assigners and match costs, apart from mmloss_ext's."""
    for name, value in (vars(holder) | getattr(holder, '_modules', {})).items():
        if not any(word in name for word in _ATTRIBUTE_WORDS):
            continue
        for item in value if isinstance(value, list | tuple | nn.ModuleList) else [value]:
            packages = {cls.__module__.partition('.')[0] for cls in type(item).__mro__}
            is_component = isinstance(item, nn.Module) or name == 'match_costs'
            is_component |= hasattr(item, 'assign') or hasattr(item, 'sample')
            if hasattr(item, 'match_costs'):
                yield from _list_components(item)
            elif 'mmdet' not in packages and is_stock_instance(holder, _DECODE_HEAD):
                continue  # a decode head's own line in the log covers its other losses
            elif is_component and ('mmloss_ext' not in packages or hasattr(item, 'unfused_class')):
                yield item


def _patch_component(component: object, parameter: Tensor) -> str | None:
    """Return the skip reason, which is empty for a stock class without a replacement, or None."""
    cls = patching.get_unpatched_class(component)
    if cls not in components.SPECS:
        return '' if is_stock_class(cls) else 'it is no stock class'
    spec = components.SPECS[cls]
    if isinstance(reason := spec.create_replacement(component), str):
        return reason
    component.__class__ = components.get_patched_class(cls)
    if components.TORCH_BACKEND in spec.skip_conditions and not ops.get_backend(parameter).IS_FUSED:
        return components.TORCH_BACKEND.reason  # it is patched, as the model may move to a GPU
    return None


def _patch_methods(head: nn.Module, spec: ReplacementSpec[type]) -> list[_Entry]:
    classes = patching.get_unpatched_class(head).__mro__
    # RPNHead's `loss_by_feat` only renames the results of its `super()`.
    subclasses = [cls for cls in classes[: classes.index(spec.code.cls)] if cls is not RPNHead]
    entries: list[_Entry] = []
    for name in spec.code.method_names:
        definers = [cls for cls in subclasses if name in vars(cls)]
        if not definers:
            entries.append((name, None))
        elif not any(map(is_stock_class, definers)):
            reason = f'{definers[0].__name__} overrides it; only its super() is fused'
            entries.append((name, reason))
    override = spec.create_replacement(head)
    if isinstance(override, str):
        return [(name, override) for name, _ in entries]
    if entries:
        patching.patch_instance(head, override)
    if get_reasons := getattr(head, 'get_fallback_reasons', None):  # it chooses in each call
        reasons = get_reasons()
        entries = [(name, reason or reasons.get(name)) for name, reason in entries]
    return entries


def _patch_head(head: nn.Module, parameter: Tensor) -> list[_Entry]:
    """Patch its components, and its methods by the nearest stock class with a specification."""
    outcomes = [(x, _patch_component(x, parameter)) for x in _list_components(head)]
    classes = patching.get_unpatched_class(head).__mro__
    spec = next((heads.SPECS[cls] for cls in classes if cls in heads.SPECS), None)
    method_entries = _patch_methods(head, spec) if spec else []
    # The head's `assignment_method` computes the samplers and match costs that it depends on.
    is_batched = (getattr(head, 'assignment_method', None), None) in method_entries
    computed_classes = {code.cls for code in spec.dependencies} if spec and is_batched else set()
    entries: list[_Entry] = []
    for component, reason in outcomes:
        is_computed = patching.get_unpatched_class(component) in computed_classes
        if is_computed and reason in ('', components.TORCH_BACKEND.reason):
            reason = None
        entries.append((type(component).__name__, reason))
    return entries + method_entries


def patch_detection_heads(model: nn.Module) -> bool:
    """Log one line for each module with components. Return whether there is any."""
    has_heads = False
    parameter = next(model.parameters(), torch.empty(0))
    for name, head in model.named_modules():
        entries = dict.fromkeys(_patch_head(head, parameter))
        if not entries:
            continue
        has_heads = True
        replaced = [entry for entry, reason in entries if reason is None]
        skipped = [patching.format_component(*entry) for entry in entries if entry[1] is not None]
        clauses = {'replaces': replaced, 'skips': skipped}
        outcome = ', and '.join(f'{verb} {", ".join(x)}' for verb, x in clauses.items() if x)
        if patching.record_outcome(head, 'mmdet', outcome):
            patching.log_line(f'{patching.format_head(name, head)} {outcome}')
    return has_heads
