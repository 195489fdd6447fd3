"""Prints tables without interpreting markup in their cells."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(name, overflow='fold') for name in header), box=None)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 1000  # no wrapping in a pipe or log, for grep
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
