"""Reverse-mode differentiation of formulas.

A NaN in a branch that `where` does not select must not reach the gradient. Masking the gradient at
the branch is insufficient, because 0 * NaN is NaN. Each partial gradient therefore carries a guard,
the condition under which it contributes. The guard is applied at a maskable node: one that only
zero-preserving operations separate from the variables.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from operator import add, and_, or_

from . import expr
from .expr import Expr, Value, sort_topologically, where

# A guard is a disjunction of conjunctions (cases) of condition IDs from `_GuardTable`; a negative
# ID is the negated condition. Unlike nodes, IDs sort identically in every process.
Case = frozenset[int]
Guard = frozenset[Case]
_ALWAYS: Guard = frozenset({frozenset()})

# Each rule maps a node's gradient g, its value y and its arguments to the arguments' gradients.
_GRADIENT_RULES: dict[str, Callable[..., Sequence[Expr]]] = {
    '+': lambda g, y, a, b: (g, g),
    '-': lambda g, y, a, b: (g, -g),
    '*': lambda g, y, a, b: (g * b, g * a),
    '/': lambda g, y, a, b: (g / b, -(g / b * y)),
    'neg': lambda g, y, x: (-g,),
    'slope_only': lambda g, y, x: (g,),
    'abs': lambda g, y, x: (g * expr.sign(x),),
    'exp': lambda g, y, x: (g * y,),
    'log': lambda g, y, x: (g / x,),
    'log1p': lambda g, y, x: (g / (1 + x),),
    'sqrt': lambda g, y, x: (0.5 * g / y,),
    'atan': lambda g, y, x: (g / (1 + x * x),),
    'sigmoid': lambda g, y, x: (g * y * expr.sigmoid(-x),),
    'softplus': lambda g, y, x: (g * expr.sigmoid(x),),
    'where': lambda g, y, condition, a, b: (g, g, g),
    'maximum': lambda g, y, a, b: _split_max_gradient(g, a, b),
    'minimum': lambda g, y, a, b: _split_max_gradient(g, a, b)[::-1],
}
_ZERO_PRESERVING_OPS = {'+', '-', 'neg', 'abs', 'where', 'minimum', 'maximum'}


def _split_max_gradient(gradient: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The gradients of `maximum(a, b)`: all for the larger argument, or half each in a tie."""
    half = 0.5 * gradient
    bias = half * expr.sign(a - b)
    return half + bias, half - bias


class _GuardTable:
    def __init__(self) -> None:
        self._ids: dict[Expr, int] = {}

    def add_condition(self, guard: Guard, condition: Expr) -> Guard:
        sign, condition = (-1, condition.args[0]) if condition.op == '~' else (1, condition)
        condition_id = sign * self._ids.setdefault(condition, len(self._ids) + 1)
        return frozenset(case | {condition_id} for case in guard)

    def _build_conjunction(self, case: Collection[int]) -> Expr:
        conditions = dict(enumerate(self._ids, 1))
        required = [conditions[k] for k in sorted(case) if k > 0]
        excluded = [conditions[-k] for k in sorted(case, reverse=True) if k < 0]
        return reduce(and_, required + ([~reduce(or_, excluded)] if excluded else []))

    def mask_gradient(self, gradient: Expr, guard: Guard, assumed: Case = frozenset()) -> Expr:
        cases = sorted(sorted(case - assumed) for case in guard)
        if not all(cases):
            return gradient
        if gradient.op == 'neg':
            return -self.mask_gradient(-gradient, guard, assumed)
        return where(reduce(or_, map(self._build_conjunction, cases)), gradient, 0)

    def merge_gradients(self, partials: dict[Guard, Expr], apply_guard: bool) -> tuple[Guard, Expr]:
        """Sum `partials`, and return their guard and the sum. `apply_guard` masks the sum."""
        cases = frozenset().union(*partials)
        shared = frozenset.intersection(*cases)
        guard = frozenset(case for case in cases if not any(other < case for other in cases))
        if [len(key) for key in partials] == [1, 1]:
            first, second = (tuple(case - shared) for (case,) in partials)
            if len(first) == 1 and second == (-first[0],):  # the two branches of one `where`
                choice = where(self._build_conjunction(first), *partials.values())
                return self.merge_gradients({frozenset({shared}): choice}, apply_guard)
        for key in partials.keys() - {guard}:
            partials[key] = self.mask_gradient(partials[key], key, shared)
        total = reduce(add, partials.values())
        return (_ALWAYS, self.mask_gradient(total, guard)) if apply_guard else (guard, total)


def _get_argument_conditions(node: Expr, maskable: set[Expr]) -> Iterator[Expr | None]:
    """For each argument, the condition under which the gradient of `node` reaches it, or None."""
    if node.op == 'where':
        yield from (None, node.args[0], ~node.args[0])
    elif node.op in ('minimum', 'maximum'):
        for arg, other in node.args, node.args[::-1]:
            is_discarded = arg < other if node.op == 'maximum' else other < arg
            yield None if arg in maskable else ~is_discarded
    else:
        yield from [None] * len(node.args)


def compute_gradients(value: Expr, variables: Sequence[Expr], upstream: Value = 1) -> list[Expr]:
    """`upstream` times the derivative of `value` with respect to each of `variables`."""
    order = sort_topologically([value])
    dependent, maskable = set(variables), set(variables)
    for node in order:
        if node.op in _GRADIENT_RULES and dependent.intersection(node.args):
            dependent.add(node)
            is_scaling = node.op == '*' and any(arg.op == 'constant' for arg in node.args)
            preserves_zero = node.op in _ZERO_PRESERVING_OPS or is_scaling
            if preserves_zero and maskable >= dependent & set(node.args):
                maskable.add(node)

    guards = _GuardTable()
    input_gradients = {}
    partials: dict[Expr, dict[Guard, Expr]] = defaultdict(dict)
    partials[value][_ALWAYS] = expr.as_expr(upstream)
    for node in reversed(order):
        if node not in dependent or node not in partials:
            continue
        guard, gradient = guards.merge_gradients(partials[node], apply_guard=node in maskable)
        if node.op == 'input':
            input_gradients[node] = gradient
            continue
        arg_gradients = _GRADIENT_RULES[node.op](gradient, node, *node.args)
        conditions = _get_argument_conditions(node, maskable)
        for arg, arg_gradient, condition in zip(node.args, arg_gradients, conditions, strict=True):
            key = guard if condition is None else guards.add_condition(guard, condition)
            partials[arg][key] = partials[arg].get(key, 0) + arg_gradient
    return [input_gradients.get(variable, expr.as_expr(0)) for variable in variables]
