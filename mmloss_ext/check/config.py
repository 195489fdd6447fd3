"""Applies all rules to a config."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from mmengine.config import Config

from ..integration.scopes import get_framework, get_scope
from ..seg.head_specs import is_decode_head
from .config_tree import (
    get_option_name,
    list_children,
    list_unknown_nodes,
)
from .det_losses import check_detection_losses
from .det_samplers import check_mask_former_samplers, check_samplers
from .findings import Finding, make_error, make_warning, report_findings
from .head_builder import BuildFinding, build_head, summarize_error, use_scope
from .ignore_regions import check_ignore_regions
from .isolation import suppress_side_effects
from .param_schedulers import check_param_schedulers
from .seg_losses import check_decode_losses
from .seg_mining import check_pixel_mining
from .step import check_training_step, supports_dry_run
from .synthetic import can_build_model
from .unread_keys import check_unread_keys


def _apply_rule(key: str, rule: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """An exception in `rule` is a warning at `key`: it does not show that the config is wrong."""
    try:
        return list(rule())
    except Exception as error:  # a config may hold any value and any class
        return [make_warning(key, f'not checked: {summarize_error(error)}.')]


def _is_head(key: str, node: dict) -> bool:
    if 'type' not in node or 'head' not in key or 'cfg' in key:
        return False
    return any('loss' in name or name in ('sampler', 'num_classes') for name in node)


def _check_head(cfg: Config, key: str, node: dict) -> Iterator[Finding]:
    head = build_head(key, node)
    if isinstance(head, Finding):
        yield head
    elif is_decode_head(head) and hasattr(head, 'loss_decode'):
        yield from check_decode_losses(key, node, head)
        yield from check_pixel_mining(key, node, head, cfg)
    else:
        yield from check_detection_losses(key, head)


def _check_model(cfg: Config, key: str, node: dict) -> list[Finding]:
    """Check a segmentor or a detector: its heads, its samplers, and then a training step."""
    if findings := list(check_mask_former_samplers(key, node)):
        return findings
    findings = _check_children(cfg, key, node)
    findings += _apply_rule(key, partial(check_samplers, key, node, findings))
    has_build_error = any(isinstance(x, BuildFinding) and x.is_fault for x in findings)
    if has_build_error and list_unknown_nodes(node) and can_build_model(node):
        # A custom class completes the configs of its heads.
        findings = [finding for finding in findings if not isinstance(finding, BuildFinding)]
    can_run = not any(x.is_fault or x.message.startswith('not checked') for x in findings)
    if can_run and supports_dry_run(node):
        findings += _apply_rule(key, partial(check_training_step, key, node, cfg))
    return findings


def _check_children(cfg: Config, key: str, node: dict) -> list[Finding]:
    findings = []
    for child_key, child in list_children(key, node):
        if 'loss' not in get_option_name(child_key):
            findings += _check_node(cfg, child_key, child)
    return findings


def _check_node(cfg: Config, key: str, node: dict) -> list[Finding]:
    """Check in post-order: if an inner head cannot be built, neither can its parent."""
    with use_scope(node.get('_scope_')):
        if 'backbone' in node or 'decode_head' in node:
            return _check_model(cfg, key, node)
        findings = _check_children(cfg, key, node)
        if _is_head(key, node) and not any(finding.is_fault for finding in findings):
            findings += _apply_rule(key, partial(_check_head, cfg, key, node))
        return findings


def check_config(cfg: Config) -> list[Finding]:
    """The errors and warnings of a config. It needs no data, no weights and no GPU."""
    if not isinstance(model := cfg.get('model'), dict):
        return [make_error('model', f'expected a dict, got {model!r}. Define or inherit model.')]
    # With gradients disabled, a schedule without a current step evaluates to its last value.
    with suppress_side_effects(), torch.no_grad(), use_scope(scope := get_scope(cfg)):
        try:
            framework = get_framework(cfg)
            if (package := framework or scope) and find_spec(package):
                import_module(package)  # mmengine only logs a project's ImportError
        except Exception as error:  # typically an assertion on the version of mmcv
            problem = f'scope {scope!r} fails to import: {type(error).__name__}: {error}'
            return [make_error('default_scope', problem)]
        if framework is None:
            problem = f'expected an mmseg or mmdet model, got type={model.get("type")!r}'
            return [make_warning('default_scope', f'not checked: {problem} in scope {scope!r}.')]
        if find_spec(framework) is None:
            return [make_error('default_scope', f'{framework} is not installed. Install it.')]
        with use_scope(cfg.get('default_scope') or framework):
            findings = [
                *_apply_rule('model', partial(check_unread_keys, cfg)),
                *_apply_rule('model', partial(_check_node, cfg, 'model', model)),
                *_apply_rule('train_dataloader', partial(check_ignore_regions, cfg)),
                *_apply_rule('param_scheduler', partial(check_param_schedulers, cfg)),
            ]
    return [Finding(*finding) for finding in dict.fromkeys(findings)]


def stop_on_faults(cfg: Config, hint: str = '') -> None:
    """Print the warnings of a config, and exit if it has an error. `hint` ends the message."""
    exit_message = f'Stopped: {cfg.filename or "the config"} has errors. {hint}'
    report_findings(check_config(cfg), exit_message)
