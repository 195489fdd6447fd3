"""Applies the variables that a config reassigns to the values that it inherits.

mmengine executes a base before its child. So a new `data_root` or `classes` changes nothing that
the base has built from the old one, and the run would use the base's data.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mmengine.config import Config
from mmengine.logging import print_log

from ..config_lookup import get_config_directory
from .config_entries import iter_entries
from .data_root import find_keys_below, move_paths
from .datasets import iter_leaf_datasets
from .run_length import apply_run_length

_VARIABLE_NAMES = 'data_root', 'classes', 'metainfo'
_CLASS_INDEXED_KEYS = 'class_weight', 'pos_weight', 'names'


def _is_bundled(path: Path) -> bool:
    return path.resolve().is_relative_to(get_config_directory('mmloss_ext').resolve())


def _read_base_names(path: Path) -> list[str]:
    """`_base_` may contain `{{ fileDirname }}` or an environment variable."""
    with tempfile.TemporaryDirectory() as directory:
        substituted_path = str(Path(directory, path.name))
        Config._substitute_predefined_vars(str(path.absolute()), substituted_path)
        Config._substitute_env_variables(substituted_path, substituted_path)
        return Config._get_base_files(substituted_path)


def _iter_base_paths(path: Path) -> Iterator[list[Path]]:
    """Yield the `_base_` files of each config in the inheritance tree, the deepest first.

    It does not descend into the zoos, whose own variables need no change. It does into `configs/`,
    where the user of a clone may keep a child.
    """
    names = [] if '.mim' in path.parts else _read_base_names(path)
    paths = [Path(Config._get_cfg_path(name, str(path))[0]) for name in names]
    for base_path in paths:
        yield from _iter_base_paths(base_path)
    if paths:
        yield paths


def _load_union(paths: list[Path]) -> Config:
    configs = (Config.fromfile(path, import_custom_modules=False) for path in paths)
    return Config({key: value for config in configs for key, value in config.items()})


def _list_matching_keys(cfg: Config, is_match: Callable[[object], bool]) -> list[str]:
    entries = iter_entries({key: value for key, value in cfg.items() if key not in _VARIABLE_NAMES})
    return [entry.key for entry in entries if is_match(entry.parent[entry.name])]


def _has_other_purpose(
    cfg: Config, base: Config, name: str, is_match: Callable[[object], bool]
) -> bool:
    """Whether the child passes the variable `name` to any option. If so, it logs a warning."""
    inherited_keys = _list_matching_keys(base, is_match)
    keys = [key for key in _list_matching_keys(cfg, is_match) if key not in inherited_keys]
    if keys:
        message = f'{name} applies to {keys[0]}, and not to the inherited datasets.'
        print_log(message, logger='current', level=logging.WARNING)
    return bool(keys)


def _apply_data_root(cfg: Config, base: Config, splits: Sequence[str], is_bundled: bool) -> None:
    """Move all inherited paths if nothing uses the new root. Otherwise `splits` must all use it."""
    old_root, new_root = base.get('data_root'), cfg.get('data_root')
    if not (isinstance(old_root, str | Path) and isinstance(new_root, str | Path)):
        return
    old_keys, new_keys = (find_keys_below(cfg, Path(root)) for root in (old_root, new_root))
    if Path(new_root).is_relative_to(old_root):
        old_keys = [key for key in old_keys if key not in new_keys]
    elif Path(old_root).is_relative_to(new_root):
        new_keys = [key for key in new_keys if key not in old_keys]

    def is_below_new_root(value: object) -> bool:
        return isinstance(value, str | Path) and Path(value).is_relative_to(new_root)

    stale_keys = [key for key in old_keys if key.partition('_')[0] in splits]
    if old_keys and not new_keys:
        if not is_bundled and _has_other_purpose(cfg, base, 'data_root', is_below_new_root):
            return
        move_paths(cfg, Path(old_root), str(new_root))
        cfg.data_root = new_root
        print_log(f'data_root moves the inherited datasets to {new_root}', logger='current')
    elif stale_keys and is_bundled:
        raise SystemExit(
            f'{cfg.filename} sets data_root={str(new_root)!r}, but inherits {str(old_root)!r} in '
            f'{", ".join(stale_keys)}. Set that too. To read from both directories, give the '
            'variable data_root another name.'
        )


def _list_datasets(cfg: Config) -> list[dict]:
    loaders = (cfg.get(f'{split}_dataloader') or {} for split in ('train', 'val', 'test'))
    datasets = (loader['dataset'] for loader in loaders if loader.get('dataset'))
    return [leaf.config for dataset in datasets for leaf in iter_leaf_datasets(dataset)]


def _get_classes(metainfo: dict | None) -> object:
    classes = (metainfo or {}).get('classes')
    return tuple(classes) if isinstance(classes, list) else classes


def _find_new_metainfo(cfg: Config, base: Config) -> dict | None:
    metainfo = cfg.get('metainfo')
    if isinstance(metainfo, dict) and _get_classes(metainfo) != _get_classes(base.get('metainfo')):
        return metainfo
    return {'classes': cfg.get('classes')} if cfg.get('classes') != base.get('classes') else None


def _list_class_indexed_options(cfg: Config) -> list[tuple[str, object]]:
    entries = iter_entries({key: cfg.get(key) for key in ('model', 'val_evaluator')})
    options = ((x.key, x.parent[x.name]) for x in entries if x.name in _CLASS_INDEXED_KEYS)
    return [(key, value) for key, value in options if isinstance(value, list | tuple)]


def _apply_class_count(cfg: Config, base: Config, class_count: int) -> None:
    for key, value in _list_class_indexed_options(cfg):
        if (key, value) in _list_class_indexed_options(base):
            raise SystemExit(
                f'{cfg.filename} sets classes, but inherits {key}={value}, which refers to the '
                'classes of its base. Set that too, or inherit from a config without it.'
            )
    counts = [x.parent[x.name] for x in iter_entries(base.get('model')) if x.name == 'num_classes']
    old_count = max(filter(None, counts), default=0)  # a head for edges has two classes
    for entry in iter_entries(cfg.get('model')):
        if entry.name == 'num_classes' and entry.parent[entry.name] == old_count:
            entry.parent[entry.name] = class_count


def _apply_classes(cfg: Config, base: Config, is_bundled: bool) -> None:
    """If no dataset had the new classes, the model's `num_classes` follows them too."""
    metainfo = _find_new_metainfo(cfg, base)
    classes = _get_classes(metainfo)
    if not isinstance(classes, tuple | str):
        return
    datasets = _list_datasets(cfg)
    is_used = any(_get_classes(x.get('metainfo')) == classes for x in datasets)
    if isinstance(classes, str):
        if is_bundled and not is_used:
            raise SystemExit(
                f'{cfg.filename} sets classes={classes!r}, expected a tuple of names. A single '
                f'class needs a comma: ({classes!r},).'
            )
        return
    old_classes = {_get_classes(x.get('metainfo')) for x in _list_datasets(base)} - {classes}
    stale_datasets = [x for x in datasets if _get_classes(x.get('metainfo')) in old_classes]

    def has_new_classes(value: object) -> bool:
        return isinstance(value, list | tuple) and tuple(value) == classes

    if not stale_datasets:
        return
    if not is_bundled and (is_used or _has_other_purpose(cfg, base, 'classes', has_new_classes)):
        return
    for dataset in stale_datasets:
        dataset['metainfo'] = metainfo
    if not is_used:
        _apply_class_count(cfg, base, len(classes))
    print_log(f'classes sets the classes of the inherited datasets: {classes}', logger='current')


def apply_variables(cfg: Config, unmerged: Config, splits: Sequence[str]) -> None:
    """Apply the variables that any file of `cfg`, or an override, reassigns.

    A config that derives from a bundled one gets every rule. Any other trains as it does under the
    stock scripts, unless its `data_root` or `classes` would have no effect at all.

    Args:
        cfg: The config, with the overrides of the command line.
        unmerged: The config without them.
        splits: Those that the command reads.
    """
    path = Path(cfg.filename)
    base_paths = list(_iter_base_paths(path))
    is_bundled = any(map(_is_bundled, [path, *(x for paths in base_paths for x in paths)]))
    bases = [*map(_load_union, base_paths), unmerged]
    for base in reversed(bases):
        _apply_data_root(cfg, base, splits, is_bundled)
        _apply_classes(cfg, base, is_bundled)
    if is_bundled:
        apply_run_length(cfg, bases)
