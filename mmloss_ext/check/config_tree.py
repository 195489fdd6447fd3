"""Traverses a config, and resolves the classes that it names."""

import re
from collections.abc import Iterator

from mmengine.registry import MODELS, TASK_UTILS, Registry

from ..integration.stock import is_stock_class
from ..nn.base import Loss

Entry = tuple[str, dict]  # a dotted key and its value
_KNOWN_PACKAGES = 'mmcv', 'mmdet', 'mmengine', 'mmloss_ext', 'mmseg', 'torch'


def list_entries(key: str, value: object) -> list[Entry]:
    """The dicts of an option that accepts one dict or a list of dicts."""
    if isinstance(value, list | tuple):
        return [entry for i, item in enumerate(value) for entry in list_entries(f'{key}.{i}', item)]
    return [(key, value)] if isinstance(value, dict) else []


def list_children(key: str, node: dict) -> list[Entry]:
    return [entry for name, value in node.items() for entry in list_entries(f'{key}.{name}', value)]


def walk_config(key: str, value: object) -> Iterator[Entry]:
    """Every dict in `value`, including `value` itself, in pre-order."""
    for entry in list_entries(key, value):
        yield entry
        for child in list_children(*entry):
            yield from walk_config(*child)


def get_option_name(key: str) -> str:
    """The last segment of `key` that is not a list index."""
    return re.sub(r'(\.\d+)+$', '', key).rpartition('.')[2]


def is_component_key(key: str) -> bool:
    """Whether `key` names a loss or a sampler."""
    return any(word in get_option_name(key) for word in ('loss', 'sampler'))


def get_type_name(node: dict) -> str:
    """The unqualified class name, whether `type` is a class, a name, or a dotted name."""
    node_type = node.get('type', '')
    return getattr(node_type, '__name__', str(node_type)).rpartition('.')[2]


def resolve_class(node: dict, root_registry: Registry) -> type | None:
    """The class that `root_registry.build(node)` would instantiate in the current scope."""
    cls = node.get('type')
    if isinstance(cls, str):
        with root_registry.switch_scope_and_registry(node.get('_scope_')) as registry:
            cls = registry.get(cls)
    return cls if isinstance(cls, type) else None


def get_package_name(cls: type) -> str:
    return cls.__module__.partition('.')[0]


def resolve_package(node: dict, root_registry: Registry) -> str | None:
    """The package that defines the class of `node`, or None if that class is unregistered."""
    cls = resolve_class(node, root_registry)
    return get_package_name(cls) if cls else None


def is_known_class(cls: type | None) -> bool:
    """Whether the check can predict what `cls` does. A guess about any other class only warns.

    A user's formula loss is known: this package defines how it is called and reduced.
    """
    if cls is None:
        return False
    is_formula_loss = issubclass(cls, Loss) and 'formula' in vars(cls)
    return is_formula_loss or get_package_name(cls) in _KNOWN_PACKAGES


def is_stock(instance: object, *class_names: str) -> bool:
    """Whether `instance` has exactly one of these stock classes. A subclass may fix its defect."""
    return is_stock_class(type(instance)) and type(instance).__name__ in class_names


def list_unknown_nodes(model: dict) -> list[Entry]:
    """The nodes of `model` with a class that is not known. No rule depends on the backbone."""
    return [
        (key, node)
        for key, node in walk_config('', model)
        if 'backbone' not in key
        and (cls := resolve_class(node, MODELS) or resolve_class(node, TASK_UTILS))
        and not is_known_class(cls)
    ]
