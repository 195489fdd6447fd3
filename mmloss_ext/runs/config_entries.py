"""Iterates over the nested entries of a config, so that they can be compared and assigned."""

from collections.abc import Iterator
from typing import NamedTuple

from mmengine.config import Config


class Entry(NamedTuple):
    """`parent[name]`. `key` is its dotted key, without list indices."""

    parent: dict
    name: str
    key: str
    has_root: bool  # whether the dataset that it belongs to sets `data_root`


def iter_entries(node: object, prefix: str = '', has_root: bool = False) -> Iterator[Entry]:
    if isinstance(node, list | tuple):
        for child in node:
            yield from iter_entries(child, prefix)
    elif isinstance(node, dict | Config):
        has_root = has_root or bool(prefix and node.get('data_root'))
        for name, value in node.items():
            yield Entry(node, name, f'{prefix}{name}', has_root)
            yield from iter_entries(value, f'{prefix}{name}.', has_root and name == 'data_prefix')
