"""List every class name that a config can use, with its task and description."""

import argparse
import sys
from importlib import import_module

from ..config_lookup import get_config_directory
from ..integration.scopes import FRAMEWORKS
from ..registry import list_registered_classes
from .terminal import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--configs', action='store_true', help='list the bundled configs instead')
    if parser.parse_args().configs:
        directory = get_config_directory('mmloss_ext')
        paths = (path.relative_to(directory) for path in sorted(directory.rglob('*.py')))
        configs = [(x.stem, x.parent.as_posix()) for x in paths if '_base_' not in x.parts]
        return print_table(['Name', 'Directory'], configs)
    tasks_by_class: dict[type, list[str]] = {}
    for framework in FRAMEWORKS:
        try:
            import_module(f'{framework}.registry')
        except (ImportError, AssertionError) as error:  # a framework asserts its mmcv version
            print(f'Skipped {framework}, which fails to import: {error!r}', file=sys.stderr)
            continue
        for _, cls in list_registered_classes(framework):
            tasks_by_class.setdefault(cls, []).append(framework.removeprefix('mm'))
    rows = (
        (cls.__name__, ', '.join(tasks), (cls.__doc__ or '').partition('\n')[0])
        for cls, tasks in tasks_by_class.items()
    )
    print_table(['Name', 'Task', 'Description'], rows)
