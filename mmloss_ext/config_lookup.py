"""Finds the configs that are bundled with this package, mmseg and mmdet."""

import difflib
from importlib.util import find_spec
from pathlib import Path


def get_config_directory(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f'{package} is not installed. Install it to use its configs.')
    root = Path(spec.origin).parent
    if package != 'mmloss_ext':
        return root / '.mim' / 'configs'
    return root / 'configs' if (root / 'configs').is_dir() else root.parent / 'configs'  # a clone


def stock_config(name: str) -> str:
    """The path of a bundled config: 'mmseg::pspnet/file.py', 'mmdet::...' or 'mmloss_ext::...'.

    The directories and '.py' are optional. mmengine resolves such names for a fixed list of
    distributions, which lacks this package and the OneDL fork of mmseg.
    """
    package, _, relative = name.partition('::')
    if package not in ('mmloss_ext', 'mmseg', 'mmdet'):
        raise ValueError(f'name must start with mmseg::, mmdet:: or mmloss_ext::, got {name!r}.')
    directory = get_config_directory(package)
    file = Path(relative.removesuffix('.py') + '.py')
    if (directory / file).is_file():
        return str(directory / file)
    paths = sorted(directory.rglob('*.py'))
    suffix_parts = file.parts[1:] if file.parts[0] == 'configs' else file.parts
    matches = [path for path in paths if path.parts[-len(suffix_parts) :] == suffix_parts]
    if len(matches) == 1:
        return str(matches[0])
    similar = [str(path.relative_to(directory)) for path in matches]
    similar = similar or difflib.get_close_matches(file.stem, [path.stem for path in paths], 3, 0.8)
    hint = f' Did you mean {" or ".join(similar)}?' if similar else ''
    raise FileNotFoundError(f'{package} has no bundled config {relative!r} in {directory}.{hint}')


def find_config(name: str) -> str:
    """Resolve a command-line argument: a file, or a bundled config (of mmloss_ext by default)."""
    if Path(name).is_file():
        return name
    if '::' in name:
        return stock_config(name)
    try:
        return stock_config(f'mmloss_ext::{name}')
    except FileNotFoundError as error:
        raise FileNotFoundError(f'No such file, and {error}') from None
