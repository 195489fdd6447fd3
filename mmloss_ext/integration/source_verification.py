"""Verifies that a stock class still runs the code that its replacement was verified against.

A digest covers some methods of the class, and all functions and constants of the frameworks that
those refer to, as they are bound now. So an edited file, a monkeypatch and a changed release all
alter it. Comments, docstrings and formatting do not.
"""

import ast
import hashlib
import inspect
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

from .stock import is_stock_class

DIGEST_FILE = Path(__file__).with_name('verified_sources.json')

_FRAMEWORKS = 'mmdet', 'mmseg'
_LIBRARIES = 'torch', 'mmengine', 'mmcv'  # whose decorators and methods vary between releases


class StockCode(NamedTuple):
    """The methods of a stock class that a replacement bypasses."""

    cls: type
    method_names: tuple[str, ...]

    @property
    def key(self) -> str:
        return f'{self.cls.__module__}.{self.cls.__qualname__}'


def get_replaced_code(replacement: type) -> StockCode:
    """Return the stock methods that a subclass of a stock class overrides."""
    stock = next(filter(is_stock_class, replacement.__mro__))
    own_classes = (cls for cls in replacement.__mro__ if cls not in stock.__mro__)
    names = {name for cls in own_classes for name in vars(cls) if _get_method(stock, name)}
    names.discard('__annotate_func__')  # Python 3.14 adds it to a class with annotations
    return StockCode(stock, tuple(sorted(names)))


def _get_package(function: FunctionType) -> str:
    return function.__globals__.get('__name__', '').partition('.')[0]


def _get_method(cls: type, name: str) -> FunctionType | None:
    member = inspect.getattr_static(cls, name, None)
    function = getattr(member, '__func__', member)
    return function if isinstance(function, FunctionType) else None


def _serialize_syntax(node: object) -> object:
    """Unlike `ast.dump`, the result is the same on every Python version."""
    if isinstance(node, list):
        return [_serialize_syntax(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: x for name, x in ast.iter_fields(node) if x is not None and x != []}
    return [type(node).__name__, {name: _serialize_syntax(x) for name, x in fields.items()}]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _parse_function(code: CodeType) -> object:
    try:
        source = inspect.getsource(code)
        return _serialize_syntax(ast.parse(f'if 1:\n{source}' if source[0].isspace() else source))
    except (OSError, SyntaxError):
        return 'source unavailable'


def _list_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_referenced_names(constant)


def _describe_value(value: object, cls: type, visited: list[FunctionType]) -> object:
    """Return JSON data that depends on the behaviour of `value`, or None for a library object."""
    if isinstance(value, int | float | str):
        return repr(value)
    if not isinstance(value, FunctionType):
        return None
    if _get_package(value) in _LIBRARIES:
        return _describe_value(getattr(value, '__wrapped__', None), cls, visited)
    if _get_package(value) not in _FRAMEWORKS:
        return f'a function of {_get_package(value)}'
    if value in visited:
        return visited.index(value)
    visited.append(value)
    code = value.__code__
    references = {
        name: value.__globals__.get(name, _get_method(cls, name))
        for name in sorted(set(_list_referenced_names(code)))
    }
    cells = (cell.cell_contents for cell in value.__closure__ or ())
    references |= dict(zip(code.co_freevars, cells, strict=True))
    described = {name: _describe_value(x, cls, visited) for name, x in references.items()}
    return [_parse_function(code), {name: x for name, x in described.items() if x is not None}]


def compute_digest(code: StockCode) -> tuple[str, list[FunctionType]]:
    """Return the digest and the functions that it covers."""
    functions: list[FunctionType] = []
    methods = (_get_method(code.cls, name) for name in code.method_names)
    description = [_describe_value(method, code.cls, functions) for method in methods]
    text = json.dumps(description, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16], functions


@cache
def _load_verified_digests() -> dict[str, list[str]]:
    return json.loads(DIGEST_FILE.read_text('utf-8'))


@cache
def verify_code(code: StockCode) -> frozenset[str] | None:
    """Return the names of the covered functions, or None if the code is not a verified one.

    This runs in each call of a replacement. `cache_clear()` makes it read the code again.
    """
    digest, functions = compute_digest(code)
    is_verified = digest in _load_verified_digests().get(code.key, ())
    return frozenset(function.__name__ for function in functions) if is_verified else None


def find_code_difference(code: StockCode, instance: object = None) -> str | None:
    """Return why the class, or this `instance` of it, may differ from the verified code."""
    if (names := verify_code(code)) is None:
        return f'the code of {code.cls.__name__} differs from every verified release'
    attributes = getattr(instance, '__dict__', {})
    for name in attributes.keys() & names:
        if callable(attributes[name]):
            return f'its method {name} is replaced on the instance'
    return None
