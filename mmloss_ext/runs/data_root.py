"""Moves the paths that a config derived from its `data_root`."""

import os
import re
from pathlib import Path

from mmengine.config import Config

from .config_entries import Entry, iter_entries

_SPLIT_KEY = re.compile(r'\w+_(dataloader|evaluator)\.')
_DATA_KEY = re.compile(r'(data_root|\w+_file|\w+_prefix|data_prefix\.\w+)$')
_ROOT_RELATIVE_KEY = re.compile(r'(ann_file|proposal_file|data_prefix\.\w+)$')


def _rebase_value(value: object, entry: Entry, old_root: Path, new_root: str) -> object:
    """Return `value` with each data path below `old_root` moved to `new_root`.

    Under a key that is not a data key, a string may only resemble a path, or name a file that has
    not moved. So it is rewritten only if the new path exists.
    """
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(_rebase_value(item, entry, old_root, new_root) for item in value)
    if not isinstance(value, str | Path) or not Path(value).is_relative_to(old_root):
        return value
    if entry.has_root and _ROOT_RELATIVE_KEY.search(entry.key) and not os.path.isabs(value):
        return value  # the dataset prepends its data_root
    parts = Path(value).relative_to(old_root).parts
    path = os.path.join(new_root, *parts)
    if str(value).endswith('/'):
        path = os.path.join(path, '')
    is_data = _DATA_KEY.search(entry.key) and (value or entry.key.endswith('data_root'))
    return path if is_data or (parts and os.path.exists(path)) else value


def _find_updates(cfg: Config, old_root: Path, new_root: str) -> list[tuple[Entry, object]]:
    """List (entry, new value). Nothing is assigned yet, because two keys may share one dict."""
    updates = []
    for entry in iter_entries(cfg):
        value = entry.parent[entry.name]
        new_value = _rebase_value(value, entry, old_root, new_root)
        if new_value is not value and new_value != value:  # an array has no truth value
            updates.append((entry, new_value))
    return updates


def find_keys_below(cfg: Config, root: Path) -> list[str]:
    """Return the keys of the dataloaders and evaluators that name data below `root`."""
    updates = _find_updates(cfg, root, f'{root}-moved')
    return list(dict.fromkeys(entry.key for entry, _ in updates if _SPLIT_KEY.match(entry.key)))


def move_paths(cfg: Config, old_root: Path, new_root: str) -> None:
    for entry, value in _find_updates(cfg, old_root, new_root):
        entry.parent[entry.name] = value


def override_data_root(cfg: Config, new_root: str) -> None:
    """Rewrite every path that was derived from the config's `data_root`.

    The old root is the `data_root` variable, or else the one root that all datasets share: a
    config may lack the variable, or reassign it after its base has defined the datasets.
    """
    entries = [x for x in iter_entries(cfg) if x.key.partition('.')[0].endswith('_dataloader')]
    if not entries:
        return
    roots = (x.parent[x.name] for x in entries if x.name == 'data_root')
    dataset_roots = {Path(root) for root in roots if root}
    candidates = [Path(cfg.data_root)] if isinstance(cfg.get('data_root'), str | Path) else []
    if len(dataset_roots) == 1:
        candidates += dataset_roots
    for old_root in candidates:
        if any('_dataloader.' in key for key in find_keys_below(cfg, old_root)):
            move_paths(cfg, old_root, new_root)
            return
    raise SystemExit(
        f'--cfg-options data_root={new_root} matches no dataset of {cfg.filename}: expected one '
        f'shared data_root, got {sorted(map(str, dataset_roots))}. Override the full key, such '
        'as train_dataloader.dataset.data_root.'
    )
