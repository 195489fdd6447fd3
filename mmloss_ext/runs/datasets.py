"""Queries on dataset configs."""

from collections.abc import Iterator
from typing import NamedTuple


class LeafDataset(NamedTuple):
    """The `config` at the dotted `key` wraps no dataset. `wrappers` begins with the innermost."""

    key: str
    config: dict
    wrappers: tuple[dict, ...]

    @property
    def transforms(self) -> list[dict]:
        """Its own, followed by those of its wrappers."""
        return [x for node in (self.config, *self.wrappers) for x in node.get('pipeline') or ()]


def list_wrapped_datasets(key: str, node: dict) -> list[tuple[str, dict]]:
    """A custom dataset may have an option `dataset` or `datasets` that holds no config."""
    children = [(f'{key}.dataset', node.get('dataset'))]
    if isinstance(parts := node.get('datasets'), list | tuple):
        children += [(f'{key}.datasets.{index}', part) for index, part in enumerate(parts)]
    return [(child_key, child) for child_key, child in children if isinstance(child, dict)]


def iter_leaf_datasets(
    node: dict, key: str = '', wrappers: tuple[dict, ...] = ()
) -> Iterator[LeafDataset]:
    """Yield the datasets inside any dataset wrappers."""
    if not (children := list_wrapped_datasets(key, node)):
        yield LeafDataset(key, node, wrappers)
    for child_key, child in children:
        yield from iter_leaf_datasets(child, child_key, (node, *wrappers))


def filter_transforms(pipeline: list[dict], *substrings: str) -> list[dict]:
    """Return the transforms of `pipeline` whose type name contains one of `substrings`."""
    return [step for step in pipeline if any(text in str(step['type']) for text in substrings)]
