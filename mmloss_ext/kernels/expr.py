"""Symbolic scalars, in which an element-wise formula is written once for every backend.

A formula is a plain function of `Expr`s and Python numbers. Calling it records a graph, which
`autodiff.py` differentiates and the backends run. Branch on data with `where`, never with `if`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from threading import RLock
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

Value: TypeAlias = 'Expr | float'

_interned: WeakValueDictionary[tuple, Expr] = WeakValueDictionary()
_intern_lock = RLock()  # that dictionary's `setdefault` is not atomic


def _create_operator(op: str, is_reflected: bool = False) -> Callable[[Expr, Value], Expr]:
    if is_reflected:
        return lambda self, other: create_node(op, other, self)
    return lambda self, other: create_node(op, self, other)


class Expr:
    """A node of the graph. Equal subexpressions are one object, so they are computed once.

    `value` is the value of a constant, or the index of an input or a scalar. A uniform node depends
    on no input, so it is equal for all elements.
    """

    def __init__(self, op: str, args: tuple[Expr, ...], value: float) -> None:
        self.op = op
        self.args = args
        self.value = value
        self.is_uniform: bool = op != 'input' and all(arg.is_uniform for arg in args)

    __add__, __radd__ = _create_operator('+'), _create_operator('+', is_reflected=True)
    __sub__, __rsub__ = _create_operator('-'), _create_operator('-', is_reflected=True)
    __mul__, __rmul__ = _create_operator('*'), _create_operator('*', is_reflected=True)
    __truediv__, __rtruediv__ = _create_operator('/'), _create_operator('/', is_reflected=True)
    __lt__, __gt__ = _create_operator('<'), _create_operator('<', is_reflected=True)
    __le__, __ge__ = _create_operator('<='), _create_operator('<=', is_reflected=True)
    __and__, __or__ = _create_operator('&'), _create_operator('|')
    __eq__: Any = _create_operator('==')
    __ne__: Any = _create_operator('!=')
    __hash__ = object.__hash__

    def __neg__(self) -> Expr:
        return create_node('neg', self)

    def __invert__(self) -> Expr:
        return create_node('~', self)

    def __abs__(self) -> Expr:
        return create_node('abs', self)

    def __pow__(self, exponent: Value) -> Expr:
        return power(self, exponent)

    def __rpow__(self, base: float) -> Expr:
        return power(base, self)

    def __bool__(self) -> bool:
        raise TypeError('A formula cannot branch on a symbolic Expr. Use where(), &, | and ~.')

    def __float__(self) -> float:
        raise TypeError('Expected a float, got a symbolic Expr. Use mmloss_ext.formula, not math.')

    def equals_constant(self, value: float) -> bool:
        return self.op == 'constant' and self.value == value


def _intern_node(op: str, args: tuple[Expr, ...] = (), value: float = 0) -> Expr:
    with _intern_lock:
        return _interned.setdefault((op, value, *map(id, args)), Expr(op, args, value))


def create_input(index: float) -> Expr:
    return _intern_node('input', value=index)


def create_scalar(index: int) -> Expr:
    """A runtime scalar: equal for all elements, and passed as an argument, not compiled in."""
    return _intern_node('number', value=index)


def sort_topologically(roots: Iterable[Expr]) -> list[Expr]:
    """All nodes that are reachable from `roots`, each after its arguments."""
    visited: dict[Expr, None] = {}

    def visit_node(node: Expr) -> None:
        if node not in visited:
            for arg in node.args:
                visit_node(arg)
            visited[node] = None

    for root in roots:
        visit_node(root)
    return list(visited)


def serialize(root: Expr) -> list[list]:
    """The graph as JSON data: each node's operation, value and argument indices.

    Exported models store the operation names, such as 'number' for a scalar, so they are fixed.
    """
    indices = {node: index for index, node in enumerate(sort_topologically([root]))}
    return [[node.op, node.value, *(indices[arg] for arg in node.args)] for node in indices]


def deserialize(nodes: Iterable[Sequence]) -> Expr:
    """The inverse of `serialize`."""
    graph: list[Expr] = []
    for op, value, *indices in nodes:
        graph.append(_intern_node(op, tuple(graph[index] for index in indices), value))
    return graph[-1]


def as_expr(value: Value) -> Expr:
    return value if isinstance(value, Expr) else _intern_node('constant', value=float(value))


def create_node(op: str, *values: Value) -> Expr:
    """Create a node, and simplify the zeros, ones and negations that differentiation produces."""
    args = tuple(map(as_expr, values))
    first, last = args[0], args[-1]
    is_constant = all(arg.op == 'constant' for arg in args)
    if is_constant and op in _CONSTANT_FOLDS and (op != '/' or last.value):
        return as_expr(_CONSTANT_FOLDS[op](*(arg.value for arg in args)))
    if op in ('+', '-') and last.equals_constant(0):
        return first
    if op in ('+', '-') and first.equals_constant(0):
        return last if op == '+' else -last
    if op in ('*', '/') and (first.equals_constant(0) or last.equals_constant(1)):
        return first
    if op == '*' and (last.equals_constant(0) or first.equals_constant(1)):
        return last
    if op == '*' and (first.equals_constant(-1) or last.equals_constant(-1)):
        return -(last if first.equals_constant(-1) else first)
    if op in ('neg', '~') and first.op == op:
        return first.args[0]
    if op == 'where' and (args[1] is last or first.equals_constant(0)):
        return last
    if op == 'where' and first.op == 'constant':
        return args[1]
    if op == 'where' and first.op == '~':
        return create_node(op, first.args[0], last, args[1])
    if op == 'where' and last.equals_constant(0) and (masked := _split_masked(args[1])):
        return create_node(op, first & masked[0], masked[1], 0)
    if op in ('+', '-', '*', '/') and 'neg' in (first.op, last.op):
        return _hoist_negation(op, first, last)
    return _intern_node(op, args)


def _split_masked(value: Expr) -> tuple[Expr, Expr] | None:
    """Match `value` to `where(condition, x, 0)`, and return the condition and x."""
    if value.op != 'where':
        return None
    condition, if_true, if_false = value.args
    if if_false.equals_constant(0):
        return condition, if_true
    return (~condition, if_false) if if_true.equals_constant(0) else None


def scale_masked(value: Value, factor: Value) -> Expr:
    """`value * factor`. An element that `where` has set to 0 stays 0 for any `factor`."""
    masked = _split_masked(as_expr(value))
    return where(masked[0], masked[1] * factor, 0) if masked else as_expr(value) * factor


def _hoist_negation(op: str, first: Expr, last: Expr) -> Expr:
    """Move a negation outwards, where an enclosing addition usually absorbs it at no cost."""
    if op in ('*', '/'):
        args = (-first, last) if first.op == 'neg' else (first, -last)
        return -create_node(op, *args)
    if last.op == 'neg':
        return create_node('-' if op == '+' else '+', first, -last)
    return last - (-first) if op == '+' else -(-first + last)


_CONSTANT_FOLDS: dict[str, Callable[..., float]] = {
    '+': float.__add__,
    '-': float.__sub__,
    '*': float.__mul__,
    '/': float.__truediv__,
    'neg': float.__neg__,
    '<': float.__lt__,
    '<=': float.__le__,
    '==': float.__eq__,
    '!=': float.__ne__,
}


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    """Select by `condition`. A NaN in the other branch affects neither value nor gradient."""
    return create_node('where', condition, if_true, if_false)


def minimum(a: Value, b: Value) -> Expr:
    """As in torch, NaN propagates and a tie splits the gradient equally."""
    return create_node('minimum', a, b)


def maximum(a: Value, b: Value) -> Expr:
    return create_node('maximum', a, b)


def detach(x: Value) -> Expr:
    return create_node('detach', x)


def keep_gradient_only(x: Value) -> Expr:
    """The value 0, with the gradient of `x`."""
    return create_node('slope_only', x)


def abs(x: Value) -> Expr:
    return create_node('abs', x)


def sign(x: Value) -> Expr:
    """-1, 0 or 1, and 0 for NaN."""
    return create_node('sign', x)


def exp(x: Value) -> Expr:
    return create_node('exp', x)


def log(x: Value) -> Expr:
    return create_node('log', x)


def log1p(x: Value) -> Expr:
    return create_node('log1p', x)


def sqrt(x: Value) -> Expr:
    return create_node('sqrt', x)


def atan(x: Value) -> Expr:
    return create_node('atan', x)


def sigmoid(x: Value) -> Expr:
    return create_node('sigmoid', x)


def softplus(x: Value) -> Expr:
    return create_node('softplus', x)


_NON_NEGATIVE_OPS = {'abs', 'exp', 'softplus', 'sqrt'}


def power(base: Value, exponent: Value) -> Expr:
    """`base ** exponent`. With a fractional exponent, a base of 0 or less gives 0, gradient too."""
    base, exponent = as_expr(base), as_expr(exponent)
    if exponent.op == 'constant':
        return _expand_constant_power(base, exponent.value)
    if base.op == 'sigmoid':  # reuses the softplus that a cross-entropy term computes
        return where(abs(exponent) <= 0, 1, exp(-exponent * softplus(-base.args[0])))
    if base.op in _NON_NEGATIVE_OPS or not exponent.is_uniform:
        return where(base <= 0, where(exponent == 0, 1, 0), exp(exponent * log(base)))
    parity = abs(create_node('fmod', exponent, 2))
    factor = where(base < 0, where(parity == 0, 1, where(parity == 1, -1, 0)), 1)
    at_zero = where(exponent == 0, 1, 0)
    return where(abs(base) <= 0, at_zero, factor * exp(exponent * log(abs(base))))


def _expand_constant_power(base: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return as_expr(1)
    if base.op == 'constant' and base.value > 0:
        return as_expr(base.value**exponent)
    if exponent == int(exponent):
        if exponent < 0:
            return 1 / power(base, -exponent)
        half = power(base, exponent // 2)
        return half * half * base if exponent % 2 else half * half
    return where(base <= 0, 0, sqrt(base) if exponent == 0.5 else exp(exponent * log(base)))
