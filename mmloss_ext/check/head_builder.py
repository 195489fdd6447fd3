"""Builds one head in isolation, so that the rules see its actual defaults and attributes."""

import copy
import difflib
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import mmengine.registry
from mmengine.config import ConfigDict
from mmengine.registry import MODELS, TASK_UTILS, DefaultScope
from torch import nn

from .config_tree import (
    Entry,
    get_option_name,
    get_type_name,
    is_component_key,
    is_known_class,
    resolve_class,
    walk_config,
)
from .findings import Finding, make_error, make_warning


class BuildFinding(Finding):
    """Why a head cannot be built in isolation. Its parent may still be able to build it."""


@contextmanager
def use_scope(scope: str | None) -> Iterator[ModuleType]:
    """Make mmengine's root registries, which it yields, build in `scope`. None keeps the scope.

    Python warnings are suppressed, because the run that follows emits them.
    """
    with DefaultScope.overwrite_default_scope(scope), warnings.catch_warnings():
        warnings.simplefilter('ignore')
        yield mmengine.registry


def copy_model_config(node: dict) -> ConfigDict:
    """A deep copy with BN in place of MMSyncBN, which needs an initialized process group."""
    model_cfg = ConfigDict(copy.deepcopy(node))
    for _, inner_node in walk_config('', model_cfg):
        if get_type_name(inner_node) == 'MMSyncBN':
            inner_node['type'] = 'BN'
    return model_cfg


def summarize_error(error: Exception) -> str:
    line = str(error).strip().partition('\n')[0].rstrip('.')
    return line if isinstance(error, ValueError) else f'{type(error).__name__}: {line}'.rstrip(': ')


def is_plugin_error(error: Exception) -> bool:
    """Whether it is a ValueError that this package raised. Its message includes the fix."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, ValueError) and frame.f_globals['__name__'].startswith('mmloss_ext.')


def _diagnose_component(key: str, node: dict, error: Exception) -> Finding:
    """The finding for a loss or sampler whose construction raised `error`."""
    name = get_type_name(node)
    if not name:
        return make_error(key, "the dict has no 'type' key. Add it, or correct the option's name.")
    root_registry = TASK_UTILS if 'sampler' in get_option_name(key) else MODELS
    if isinstance(error, KeyError) and 'registry' in str(error):
        with root_registry.switch_scope_and_registry(node.get('_scope_')) as registry:
            problem = f'type={node["type"]!r} is not in the {registry.scope} registry.'
        hint = 'Add its module to custom_imports.'
        if similar_names := difflib.get_close_matches(name, registry.module_dict, 3, 0.75):
            hint = f'Did you mean {" or ".join(similar_names)}?'
        return make_error(f'{key}.type', f'{problem} {hint}')
    reason = str(error).rstrip('.') or f'{type(error).__name__} in its constructor'
    if not isinstance(error, TypeError) and not is_known_class(resolve_class(node, root_registry)):
        # Its constructor may need what only the run has, such as a process group.
        return make_warning(key, f'not checked: {name} cannot be built in isolation: {reason}.')
    hint = 'Correct its options.'
    if '_delete_' in node:
        hint = 'Remove _delete_=True: mmengine consumes it only if there is a base dict to replace.'
    elif 'unexpected keyword' in reason:
        hint = 'Remove that key. If a base config sets it, add _delete_=True next to type.'
    return make_error(key, f'{name} cannot be built: {" ".join(reason.split())}. {hint}')


def _diagnose_head(key: str, components: list[Entry], error: Exception) -> Finding:
    """Attribute `error` to one of the head's losses and samplers, if possible."""
    failed = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        node = frame.f_locals.get('cfg')  # the argument of mmengine's builders
        if isinstance(node, dict):
            failed = next((entry for entry in components if entry[1] == node), failed)
    if is_plugin_error(error):
        return make_error(failed[0] if failed else key, str(error))
    if failed and not isinstance(error, ImportError):
        return _diagnose_component(*failed, error)
    reason = str(error).partition('\n')[0] or repr(error)
    for component_key, _ in components:
        if f"unexpected keyword argument '{get_option_name(component_key)}'" in reason:
            return make_error(component_key, f'the head has no such option. Remove it. ({reason})')
    return make_warning(key, f'not checked: the head cannot be built in isolation: {reason}')


def build_head(
    key: str, node: dict, train_cfg: tuple[str, object] | None = None
) -> nn.Module | Finding:
    """The head, or why it cannot be built: an error if a loss or a sampler is the cause."""
    head_cfg = copy_model_config(node)
    entries = list(walk_config(key, node))
    if train_cfg:
        head_cfg.train_cfg = copy.deepcopy(train_cfg[1])
        entries += walk_config(*train_cfg)
    try:
        return MODELS.build(head_cfg)
    except Exception as error:  # constructors raise every type of exception
        components = [entry for entry in entries if is_component_key(entry[0])]
        return BuildFinding(*_diagnose_head(key, components, error))
