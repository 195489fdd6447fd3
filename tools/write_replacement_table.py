"""Writes the table of replaced classes in docs/accelerating.md, from their specifications."""

import re
from pathlib import Path

from mmloss_ext.acceleration import list_replacement_specs

PAGE = Path(__file__).parents[1] / 'docs/accelerating.md'
HEADER = '| Framework | Stock class | Skipped when |\n|---|---|---|\n'


def render_page() -> str:
    """Classes with the same skip conditions share a row."""
    groups: dict[tuple[str, str], list[str]] = {}
    for spec in list_replacement_specs():
        framework = spec.code.cls.__module__.partition('.')[0]
        reasons = '; '.join(condition.reason for condition in spec.skip_conditions)
        groups.setdefault((framework, reasons), []).append(f'`{spec.code.cls.__name__}`')
    rows = ''.join(
        f'| {framework} | {", ".join(names)} | {reasons} |\n'
        for (framework, reasons), names in groups.items()
    )
    return re.sub(rf'{re.escape(HEADER)}(\|.*\n)*', HEADER + rows, PAGE.read_text('utf-8'))


if __name__ == '__main__':
    PAGE.write_text(render_page(), 'utf-8')
