"""Rules for top-level keys that look like settings, but that mmengine takes for variables."""

import difflib
import re
from collections.abc import Iterator

from mmengine.config import Config

from .config_tree import walk_config
from .findings import Finding, make_warning

# The keys of mmdet 2.x and mmseg 0.x, each with the settings that replace it.
_SUCCESSORS = {
    'auto_resume': 'resume=True',
    'checkpoint_config': 'default_hooks.checkpoint',
    'data': 'train_dataloader, val_dataloader and test_dataloader',
    'dist_params': 'env_cfg.dist_cfg',
    'evaluation': 'val_evaluator, train_cfg.val_interval and default_hooks.checkpoint.save_best',
    'fp16': "optim_wrapper.type='AmpOptimWrapper'",
    'log_config': 'default_hooks.logger and visualizer.vis_backends',
    'lr_config': 'param_scheduler',
    'momentum_config': 'param_scheduler',
    'optimizer_config': 'optim_wrapper.clip_grad and optim_wrapper.accumulative_counts',
    'resume_from': 'load_from with resume=True',
    'runner': 'train_cfg',
    'seed': 'randomness.seed',
    'total_epochs': 'train_cfg.max_epochs',
    'total_iters': 'train_cfg.max_iters',
    'workflow': 'train_cfg.val_interval',
}
_OLD_DATA_KEYS = {'samples_per_gpu', 'workers_per_gpu', 'train', 'val', 'test'}


def _is_variable(cfg: Config, name: str) -> bool:
    """Whether the config passes the value of the old key `name` on to a setting of mmengine."""
    if name == 'data' and not (isinstance(cfg.data, dict) and cfg.data.keys() & _OLD_DATA_KEYS):
        return True
    settings = [cfg[key] for key in re.findall(r'(?<![.\w])\w+', _SUCCESSORS[name]) if key in cfg]
    used_values = [x for _, node in walk_config('', settings) for x in (node, *node.values())]
    value = cfg[name]
    if isinstance(value, dict):  # a number in it may equal a setting by chance
        return any(x in used_values for x in (value, *value.values()) if isinstance(x, dict))
    return value in used_values


def _check_model_spelling(cfg: Config) -> Iterator[Finding]:
    model_nodes = dict(walk_config('', cfg.model))
    for name in difflib.get_close_matches('model', set(cfg) - {'model'}, cutoff=0.8):
        value = cfg[name]
        if not isinstance(value, dict) or 'type' in value or not value.keys() <= cfg.model.keys():
            continue
        if any(node.keys() - model_nodes.get(key, {}) for key, node in walk_config('', value)):
            yield make_warning(name, f'the variable {name} is never read. Rename it to model.')


def check_unread_keys(cfg: Config) -> Iterator[Finding]:
    yield from _check_model_spelling(cfg)
    for name, successor in _SUCCESSORS.items():
        value = cfg.get(name)
        is_set = value is not None and value is not False and not callable(value)
        if is_set and not _is_variable(cfg, name):
            problem = f'mmengine ignores {name}, which is a key of mmdet 2.x and mmseg 0.x.'
            yield make_warning(name, f'{problem} Use {successor} instead.')
