"""Rules that are applied to the outcome of a training step."""

from collections.abc import Iterator
from contextlib import suppress

import mmengine.registry
import torch
from mmengine.config import Config

from ..acceleration import accelerate
from ..integration.patching import get_unpatched_class
from ..integration.stock import get_stock_class, is_stock_class
from ..nn.classification import ClsOhemLoss
from ..nn.pixel.mining import PixelMining
from ..ops.backend import use_backend
from ..seg.head_specs import get_losses
from .config_tree import get_option_name, get_package_name, get_type_name, is_stock, resolve_class
from .det_samplers import MINING_SAMPLERS
from .dry_run import CallLog, DryRun, isolate_message_hub
from .findings import Finding, make_warning
from .head_builder import is_plugin_error, summarize_error
from .scale import check_loss_scale, get_default_config
from .synthetic import StubBackbone, iter_model_configs

_STRUCTURAL_ERRORS = AttributeError, KeyError, TypeError, NotImplementedError
# The class to use instead of a stock class that crashes.
_ALTERNATIVES = {
    'mmseg.CrossEntropyLoss': 'PixelCrossEntropyLoss',
    'mmseg.DiceLoss': 'SoftDiceLoss',
    'mmseg.FocalLoss': 'PixelFocalLoss',
    'mmseg.LovaszLoss': 'LovaszIoULoss',
    'mmseg.OhemCrossEntropy': 'OhemCELoss',
    'mmseg.OHEMPixelSampler': 'HardPixelSampler',
    'mmdet.OHEMSampler': 'HardRoISampler',
    'mmdet.ScoreHLRSampler': 'HardRoISampler',
}


def _make_skip_warning(key: str, error: Exception) -> Finding:
    return make_warning(key, f'not checked: the dry run failed: {summarize_error(error)}.')


def _diagnose_crash(dry_run: DryRun, error: Exception, is_late: bool) -> Finding:
    location = dry_run.locate_error(error)
    is_structural = isinstance(error, _STRUCTURAL_ERRORS) or is_plugin_error(error)
    requires_gpu = 'implementation for device cpu not found' in str(error)
    # In a head's own code, the synthetic batch may be the cause of a shape or value error.
    if location is None or requires_gpu or not (location[0] in dry_run.components or is_structural):
        return _make_skip_warning(dry_run.key, error)
    key, instance = location
    cls = get_unpatched_class(instance)
    name = cls.__name__
    qualified_name = f'{get_package_name(cls)}.{name}'
    # Without LoadAnnotations, the pipeline may provide a field that the synthetic batch lacks.
    may_lack_field = not (key in dry_run.components or dry_run.batch_generator.is_known)
    is_error = dry_run.has_known_values and (is_plugin_error(error) or not may_lack_field)
    condition = 'late in training' if is_late else 'at the first step'
    if qualified_name == 'mmseg.FocalLoss':
        condition = 'on a CPU'
        is_error = False
    with suppress(Exception):
        dry_run.run_step(is_late, with_ignored=False)
        condition = 'at the first ignored or padded pixel'
        is_error = False
    hint = "Compare its losses and the pipeline's fields with those of a stock config."
    if alternative := _ALTERNATIVES.get(qualified_name):
        can_fuse = qualified_name.startswith('mmseg.') and 'FusedLossHook' not in dry_run.hook_names
        hint = f'Use {alternative}, or enable FusedLossHook.' if can_fuse else f'Use {alternative}.'
    elif is_plugin_error(error):
        hint = ''
    if not dry_run.has_known_values:
        condition += ' in a dry run, which only approximates custom classes'
    message = f'{name} crashes {condition}: {summarize_error(error)}. {hint}'
    return Finding(key, message.strip(), is_error)


def _has_finite_inputs(calls: CallLog) -> bool:
    predictions = (call.args[0] for own_calls in calls.values() for call in own_calls if call.args)
    return all(x.isfinite().all() for x in predictions if isinstance(x, torch.Tensor))


def _has_stock_loss_method(head: object) -> bool:
    """A head with its own loss code may weight unreduced losses, and leave the mean to mmengine."""
    classes = get_unpatched_class(head).__mro__
    method_name = 'loss_by_feat' if hasattr(head, 'loss_by_feat') else 'loss'
    return all(is_stock_class(cls) for cls in classes if method_name in vars(cls))


def _check_loss_values(dry_run: DryRun, losses: dict, calls: CallLog) -> list[Finding]:
    """Report the first loss that is not a finite scalar."""
    unreduced_keys = [
        key
        for key, node in dry_run.component_cfgs.items()
        if node.get('reduction') == 'none' and get_type_name(node) != 'LovaszLoss'
    ]
    for name in (name for name in losses if 'loss' in name):
        for value in losses[name] if isinstance(losses[name], list) else [losses[name]]:
            if not value.isfinite().all():
                message = f'{name} is {value.sum()}, expected a finite value. Check its options.'
                # Non-finite predictions of the untrained network are no config error.
                is_error = dry_run.has_known_values and _has_finite_inputs(calls)
                return [Finding(dry_run.key, message, is_error)]
            if value.numel() > 1 and unreduced_keys:
                message = (
                    f"with reduction='none', {name} has shape {tuple(value.shape)}, and mmengine "
                    'would take its unweighted mean. Remove the option.'
                )
                key = unreduced_keys[0]
                is_error = _has_stock_loss_method(dry_run.get_parent(key))
                return [Finding(f'{key}.reduction', message, is_error)]
    return []


def _check_unused_loss(dry_run: DryRun, key: str, name: str) -> Iterator[Finding]:
    """An unused stock loss only warns, and is not reported if it is the head's default."""
    built = dry_run.components[key]
    is_error = not built or not is_stock_class(type(built[0]))
    default_cfg = get_default_config(dry_run.get_parent(key), get_option_name(key))
    if is_error or name != get_type_name(default_cfg):
        problem = f'{name} has no effect: the head never {"calls" if built else "builds"} it.'
        yield Finding(key, f'{problem} Remove it.', is_error and dry_run.has_known_calls)


def _diagnose_unused_sampler(dry_run: DryRun, key: str, name: str) -> Finding:
    problem = f'{name} has no effect: {get_type_name(dry_run.model_cfg)} never calls it.'
    if name not in MINING_SAMPLERS:  # probably inherited from a base config, and harmless
        return make_warning(key, f'{problem} Set it to None.')
    hint = 'Without a RoI head, use ClsOhemLoss to mine in the loss.'
    if 'decode_head' in dry_run.model_cfg:
        hint = 'Use HardPixelSampler as decode_head.sampler, or OhemCELoss as a loss.'
        if key.endswith('_head.sampler'):
            hint = 'Remove it, and use OhemCELoss as a loss.'
    elif dry_run.model_cfg.get('roi_head'):
        hint = f"Move it to {dry_run.key}.train_cfg.rcnn.sampler, the RoI head's sampler."
    return Finding(key, f'{problem} {hint}', is_fault=dry_run.has_known_calls)


def _check_double_mining(key: str, samplers: list) -> Iterator[Finding]:
    for sampler in samplers:
        head = getattr(sampler, 'context', None)
        bbox_head = getattr(getattr(sampler, 'scorer', sampler), 'bbox_head', None)
        for loss in *get_losses(head), getattr(bbox_head, 'loss_cls', None):
            if isinstance(loss, PixelMining | ClsOhemLoss) or is_stock(loss, 'OhemCrossEntropy'):
                yield make_warning(
                    key,
                    f'{type(loss).__name__} mines again among the samples that this sampler keeps. '
                    'Set an inherited sampler to None, or use a loss without mining.',
                )


def _check_calls(dry_run: DryRun, calls: CallLog) -> Iterator[Finding]:
    for key, node in dry_run.component_cfgs.items():
        name = get_type_name(node)
        own_calls = [call for x in dry_run.components[key] for call in calls[id(x)]]
        if own_calls and name in MINING_SAMPLERS:
            yield from _check_double_mining(key, dry_run.components[key])
        elif own_calls:
            yield from check_loss_scale(dry_run, key, own_calls)
        elif 'sampler' not in get_option_name(key):
            yield from _check_unused_loss(dry_run, key, name)
        elif name != 'PseudoSampler' and not key.endswith('_sampler'):
            yield _diagnose_unused_sampler(dry_run, key, name)


def _run_phases(dry_run: DryRun, calls: CallLog, with_ignored: bool) -> tuple[list[Finding], bool]:
    """The findings of one step per phase, and whether all steps completed."""
    findings = []
    for is_late in dry_run.get_phases():
        try:
            findings += _check_loss_values(dry_run, dry_run.run_step(is_late, with_ignored), calls)
        except Exception as error:  # a head may raise any exception
            return [_diagnose_crash(dry_run, error, is_late)], False
    return findings, True


def _check_dry_run(dry_run: DryRun) -> tuple[list[Finding], bool]:
    """The findings, and whether all steps completed.

    Calls are recorded before acceleration, because a fused head bypasses its losses and samplers.
    If training accelerates the model, crashes and loss values count only after acceleration: a
    stock loss may crash where its replacement does not.
    """
    is_accelerated = 'FusedLossHook' in dry_run.hook_names
    with dry_run.record_calls() as calls:
        findings, is_complete = _run_phases(dry_run, calls, with_ignored=not is_accelerated)
    call_findings = list(_check_calls(dry_run, calls)) if is_complete else []
    if is_accelerated:
        try:
            accelerate(dry_run.model)
        except Exception as error:
            return [_make_skip_warning(dry_run.key, error)], False
        findings, is_complete = _run_phases(dry_run, calls, with_ignored=True)
    return findings or call_findings, is_complete


def supports_dry_run(node: dict) -> bool:
    """A tracker, a classifier or a vision-language model needs a different batch."""
    cls = resolve_class(node, mmengine.registry.MODELS)
    bases = map(get_stock_class, ['mmdet.models.BaseDetector', 'mmseg.models.BaseSegmentor'])
    return cls is not None and 'language_model' not in node and any(x in cls.__mro__ for x in bases)


def check_training_step(key: str, node: dict, cfg: Config) -> list[Finding]:
    """Try the candidate configs of the model `node` until one completes or a crash is confirmed."""
    findings: list[Finding] = []
    for model_cfg, size in iter_model_configs(node):
        torch.default_generator.manual_seed(0)
        previous_findings = findings
        with isolate_message_hub(), use_backend('torch'):  # this backend compiles no kernels
            try:
                dry_run = DryRun(key, model_cfg, size, cfg, mmengine.registry)
            except Exception as error:
                if not findings or findings[0].key == key:  # keep a more specific finding
                    findings = [_make_skip_warning(key, error)]
                continue
            findings, is_complete = _check_dry_run(dry_run)
        if is_complete or findings == previous_findings:
            break
        has_stub = (model_cfg.get('backbone') or {}).get('type') is StubBackbone
        if findings[0].key in dry_run.components and not has_stub:
            break
    return findings
