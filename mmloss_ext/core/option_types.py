"""Validation of a value against the type annotation of an option."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, NamedTuple, Union, get_args, get_origin

from torch import Tensor

from .checks import check_choice, check_count, check_flag, check_number
from .class_weight_files import read_class_weights

UnionMembers = dict[object, tuple]


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    exclusive_low: bool = False


def get_union_members(annotation: object) -> UnionMembers:
    """Map each member type of a union to its type arguments. Any other type is its only member."""
    is_union = get_origin(annotation) in (Union, UnionType)
    members = get_args(annotation) if is_union else [annotation]
    return {get_origin(member) or member: get_args(member) for member in members}


def _validate_items(name: str, values: object, item_types: tuple, bounds: Bounds) -> tuple:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f'{name}={values!r} must be a list or a tuple.')
    items = list(values)
    if len(item_types) == 1 or item_types[1] is ...:
        item_types = item_types[:1] * len(items)
    if len(items) != len(item_types):
        raise ValueError(f'{name}={items!r} must have {len(item_types)} values, got {len(items)}.')
    return tuple(
        validate_value(f'{name}[{index}]', item, get_union_members(item_types[index]), bounds)
        for index, item in enumerate(items)
    )


def validate_value(name: str, value: object, types: UnionMembers, bounds: Bounds) -> object:
    """Return `value` as a built-in type, such as a tuple for an array, or raise `ValueError`."""
    if value is None and NoneType in types:
        return None
    if isinstance(value, Tensor) and Tensor in types and (value.requires_grad or not value.is_cpu):
        return value  # a conversion would detach it, or synchronize the device
    if isinstance(value, str | Path) and Path in types:
        value = read_class_weights(value)
    if hasattr(value, 'tolist') and not getattr(value, 'requires_grad', False):
        value = value.tolist()
    item_types = types.get(Sequence) or types.get(tuple) or types.get(list)
    accepts_number = float in types or int in types
    if Literal in types and (isinstance(value, str) or not (accepts_number or item_types)):
        check_choice(name, value, types[Literal])
    elif item_types and not (accepts_number and isinstance(value, Real | str)):
        return _validate_items(name, value, item_types, bounds)
    elif float in types:
        check_number(name, value, bounds.low, bounds.high, exclusive_low=bounds.exclusive_low)
    elif int in types:
        check_count(name, value, bounds.low)
    elif bool in types:
        check_flag(name, value)
    elif str in types and not isinstance(value, str):
        raise ValueError(f'{name}={value!r} must be a string, got {type(value).__name__}.')
    return value
