"""Builds a Runner from a config file and its overrides, for both tasks."""

import argparse
import atexit
import copy
import gc
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from mmengine.config import Config, DictAction
from mmengine.device import get_device
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..config_lookup import find_config
from ..integration.scopes import Framework, get_framework
from .data_root import override_data_root
from .inheritance import apply_variables
from .run_config import RECORD_HOOK

CONFIG_HELP = 'a file, a name from `mmloss list --configs`, or mmseg::NAME or mmdet::NAME'
_PLUGIN_HOOKS = {  # by their key in `default_hooks`
    'fused_loss': 'mmloss_ext.hooks.FusedLossHook',
    'mining': 'mmloss_ext.monitor.MiningHook',
}
_HOOK_OPTIONS_KEY = 'mmloss_hooks'  # holds their options in a saved config; mmengine ignores it


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        default={},
        metavar='KEY=VALUE',
        help='override config entries; data_root=DIRECTORY applies to every dataset of the config',
    )


def _describe_load_error(path: str, error: Exception) -> str:
    """Name the file, line and cause. mmengine's errors seldom say which inherited file failed."""
    line = None
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        filename = frame.f_locals.get('filename')
        if isinstance(filename, str) and Path(filename).is_file():
            path, line = os.path.normpath(filename), None
        if frame.f_code.co_filename == os.path.abspath(path):
            line = line_number
    cause = f'{type(error).__name__}: {error}'
    if isinstance(error, UnicodeDecodeError):
        cause = f'expected UTF-8 text, got an {error.reason}. Save it as UTF-8.'
    elif isinstance(error, SyntaxError):
        line, cause = error.lineno, error.msg
        if 'U+FEFF' in cause:
            cause = 'mmengine rejects a byte order mark. Save the file as UTF-8 without BOM.'
    elif isinstance(error, ImportError) and error.__cause__:
        cause = f'custom_imports failed: {error.__cause__}. Install it, or add it to PYTHONPATH.'
    elif isinstance(error, OSError) and error.filename:
        cause = f'{error.strerror}: {error.filename}'
    return f'Cannot read the config {path}{f", line {line}" if line else ""}: {cause}'


def resolve_config_path(name: str) -> str:
    """Return the file for a config name from the command line, or exit with the cause."""
    try:
        return find_config(name)
    except (FileNotFoundError, ModuleNotFoundError, ValueError) as error:
        raise SystemExit(f'Cannot read the config {name}: {error}') from error


def load_config(path: str, overrides: dict, splits: Sequence[str] = ('train', 'val')) -> Config:
    """Read a config and apply `--cfg-options` to it, or exit with the cause.

    `splits` are those that the command reads. They must not inherit a `data_root` that it replaces.
    """
    path = resolve_config_path(str(path))
    try:
        cfg = Config.fromfile(path)
    except Exception as error:  # a config is a program, and may raise anything
        raise SystemExit(_describe_load_error(path, error)) from error
    if 'data_root' in overrides:
        override_data_root(cfg, str(overrides['data_root']))
    unmerged = copy.deepcopy(cfg)
    try:
        cfg.merge_from_dict(overrides)
    except (AssertionError, AttributeError, KeyError, TypeError) as error:
        raise SystemExit(f'Cannot merge --cfg-options {overrides} into {path}: {error}') from error
    apply_variables(cfg, unmerged, splits)
    return cfg


def _destroy_process_group() -> None:
    """A gloo thread that is still running when Python shuts down aborts the process."""
    gc.collect()  # a finished Runner's model still references the group
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _init_cpu_distributed(cfg: Config) -> None:
    """mmengine's launcher and model wrapper both assume a GPU for each rank."""
    torch.distributed.init_process_group('gloo')
    atexit.register(_destroy_process_group)
    wrapper = cfg.get('model_wrapper_cfg') or {
        'type': 'MMDistributedDataParallel',
        'broadcast_buffers': False,
        'find_unused_parameters': cfg.get('find_unused_parameters', False),
    }
    cfg.model_wrapper_cfg = {**wrapper, 'device_ids': None}


def import_framework(cfg: Config) -> Framework | None:
    """The config's framework, or None if it has none or an import fails.

    `check_config` reports the cause of that failure, and a Runner raises it.
    """
    with suppress(Exception):
        if framework := get_framework(cfg):
            import_module(framework)
            return framework
    return None


def add_default_hooks(cfg: Config, *keys: str) -> None:
    """Add each plugin hook, or each of `keys`, that the config neither lists nor sets to None.

    Its options are those in `mmloss_hooks`, overridden by those in `default_hooks`.
    """
    hooks = dict(cfg.get('default_hooks') or {})
    listed_hooks = str([*hooks.values(), *(cfg.get('custom_hooks') or [])])
    saved_options = cfg.get(_HOOK_OPTIONS_KEY) or {}
    for key in keys or _PLUGIN_HOOKS:
        path = _PLUGIN_HOOKS[key]
        options = hooks.get(key, saved_options.get(key, {}))
        if options is None:
            hooks.pop(key, None)  # mmengine accepts None only for its own default hooks
            cfg.merge_from_dict({_HOOK_OPTIONS_KEY: {key: None}})
        elif path.rpartition('.')[2] not in listed_hooks and import_framework(cfg):
            hooks[key] = {'type': path, **(saved_options.get(key) or {}), **options}
    cfg.default_hooks = hooks


def _extract_plugin_hooks(cfg: Config) -> dict[str, dict]:
    """Remove and return the hooks that `train` and `compare` add. Options go to `mmloss_hooks`."""
    hooks = cfg.get('default_hooks') or {}
    keys = [k for k, path in _PLUGIN_HOOKS.items() if (hooks.get(k) or {}).get('type') == path]
    for key in keys:
        if options := {name: value for name, value in hooks[key].items() if name != 'type'}:
            cfg[_HOOK_OPTIONS_KEY] = {**cfg.get(_HOOK_OPTIONS_KEY, {}), key: options}
    extracted = {key: hooks.pop(key) for key in keys}
    if (record_hook := {'type': RECORD_HOOK}) in (cfg.get('custom_hooks') or []):
        cfg.custom_hooks.remove(record_hook)
        extracted['record_run'] = record_hook
    return extracted


def build_runner(cfg: Config) -> Runner:
    """Build a Runner whose `cfg` omits the added hooks, so saved copies load without the plugin.

    It does not dump the config, which would overwrite any file of that name in the work directory.
    """
    cfg = copy.deepcopy(cfg)
    plugin_hooks = _extract_plugin_hooks(cfg)
    if cfg.launcher == 'pytorch' and get_device() == 'cpu':
        _init_cpu_distributed(cfg)
    name = cfg.get('runner_type', Runner)
    base = RUNNERS.get(name) if isinstance(name, str) else name
    if base is None:
        raise SystemExit(f'runner_type={name!r} is unregistered. Add its module to custom_imports.')

    def register_default_hooks(runner: Runner, hooks: dict | None = None) -> None:
        base.register_default_hooks(runner, {**(hooks or {}), **plugin_hooks})

    methods = {'dump_config': lambda self: None, 'register_default_hooks': register_default_hooks}
    runner_class: type[Runner] = type(base.__name__, (base,), methods)
    return runner_class.from_cfg(cfg)
