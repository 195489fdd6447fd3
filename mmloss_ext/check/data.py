"""Stops a run whose data files are missing or misplaced, with a hint for each missing path."""

import os
import shlex
from collections.abc import Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path

from mmengine.config import Config

from ..runs.launch import import_framework
from .isolation import isolate_data_loading
from .label_validator import describe_separator_error
from .required_files import RequiredPath, list_required_paths

_MAX_DIRECTORY_ENTRIES = 50  # a larger directory contains images, and is not searched further


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(filter(os.path.isdir, islice(directory.glob('*'), _MAX_DIRECTORY_ENTRIES)))


def _find_actual_root(required: RequiredPath, root: Path) -> Path | None:
    """A directory up to two levels below `root`, or its parent, that has the required path.

    Extracting an archive often adds or omits a level.
    """
    children = _list_subdirectories(root)
    grandchildren = [path for child in children for path in _list_subdirectories(child)]
    candidates = *children, *grandchildren, Path(os.path.normpath(root / '..'))
    relative_path = required.path.relative_to(root)
    return next((x for x in candidates if required.is_satisfied_by(x / relative_path)), None)


def _get_hint(required: RequiredPath, cfg_root: Path | None) -> str:
    if required.root and not required.root.is_dir():
        return f"No such directory: {required.root.absolute()}. Correct the dataset's data_root."
    root = required.root or cfg_root
    path = required.path
    first_name = next(iter(required.iter_names()), '')
    if hint := describe_separator_error(first_name):
        return hint
    for directory in _list_subdirectories(path):
        if required.is_satisfied_by(directory):
            return f'Move the files from {directory} to {path}.'
    if root and path.is_relative_to(root) and (actual_root := _find_actual_root(required, root)):
        parts = path.relative_to(root).parts
        # The outermost missing directory can be moved as a whole.
        depth = next((n for n in range(len(parts)) if not root.joinpath(*parts[:n]).exists()), None)
        return f'Move {actual_root.joinpath(*parts[:depth])} to {root.joinpath(*parts[:depth])}.'
    if not path.is_dir():
        ancestor = next(directory for directory in path.parents if directory.is_dir())
        names = sorted(entry.name for entry in islice(ancestor.glob('*'), 8))
        return f'{ancestor.absolute()} contains {", ".join(names) or "nothing"}.'
    if required.pattern == '*_gtFine_labelTrainIds.png' and any(path.rglob('*_polygons.json')):
        converter = files('mmseg') / '.mim/tools/dataset_converters/cityscapes.py'
        return (
            'The Cityscapes download has no *_labelTrainIds.png files. Generate them with\n'
            '  pip install cityscapesscripts\n'
            f'  python {shlex.join([str(converter), str(root or path.parent.parent)])} --nproc 8'
        )
    example = next((file for file in path.rglob('*') if file.is_file()), None)
    if example is None:
        return f'{path} contains no files.'
    hint = f'The files in {path} have unexpected names, such as {example.relative_to(path)}.'
    return f'{hint} The dataset expects names such as {first_name}.' if first_name else hint


def _get_root_hint(missing: list[RequiredPath], root: Path | None) -> str | None:
    """The single hint for all paths, if a wrong top-level `data_root` explains them."""
    if not root or not all(required.path.is_relative_to(root) for required in missing):
        return None
    if not root.is_dir():
        hint = 'Move the data there, or pass --cfg-options data_root=DIRECTORY.'
        return f'No such directory: {root.absolute()}. {hint}'
    roots = {_find_actual_root(required, root) for required in missing}
    if len(roots) == 1 and (found := roots.pop()):
        return f'The data is in {found}. Pass --cfg-options {shlex.quote(f"data_root={found}")}.'
    return None


def _get_test_split_hint(cfg: Config, missing: list[RequiredPath]) -> str | None:
    """A config that overrides only the training and validation data inherits its test data."""
    if not all(required.key.startswith('test_') for required in missing):
        return None
    validation_paths = list_required_paths(cfg, 'val')
    if not validation_paths or not all(x.is_satisfied_by(x.path) for x in validation_paths):
        return None
    return (
        'The files of val_dataloader exist. If test_dataloader or test_evaluator is inherited, '
        'override it too: test_dataloader = val_dataloader and test_evaluator = val_evaluator.'
    )


def _list_hints(cfg: Config, missing: list[RequiredPath], is_all_missing: bool) -> list[str]:
    test_hint = _get_test_split_hint(cfg, missing)
    if test_hint and is_all_missing:
        return [test_hint]
    cfg_root = Path(cfg.data_root) if isinstance(cfg.get('data_root'), str) else None
    if is_all_missing and (root_hint := _get_root_hint(missing, cfg_root)):
        return [root_hint]
    hints = [_get_hint(required, cfg_root) for required in missing]
    return list(dict.fromkeys([*hints, test_hint] if test_hint else hints))


def require_data(cfg: Config, splits: Sequence[str]) -> None:
    """Exit with the expected layout if a split ('train', 'val' or 'test') lacks data files."""
    if not import_framework(cfg):
        return
    with isolate_data_loading(cfg):
        required_paths = [path for split in splits for path in list_required_paths(cfg, split)]
        missing = [x for x in required_paths if not x.is_satisfied_by(x.path)]
        if not missing:
            return
        layout = sorted(set(map(str, required_paths)))
        missing_paths = set(map(str, missing))
        hints = _list_hints(cfg, missing, is_all_missing=len(missing_paths) == len(layout))
    keys = ', '.join(dict.fromkeys(required.key for required in missing))
    lines = [
        f'Data files of {cfg.filename or "the config"} are missing. Expected layout of {keys}:',
        *(f'  {"missing" if path in missing_paths else "found":<9}{path}' for path in layout),
        *hints,
    ]
    raise SystemExit('\n'.join(lines))
