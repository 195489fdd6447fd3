"""Lowers formulas to the small set of operations that generated kernels support."""

import math
from collections.abc import Callable, Mapping, Sequence

from . import expr
from .expr import Expr, Value, sort_topologically, where

# A Chebyshev fit of atan(x) / x in powers of x^2 on [0, 1], with an error below 2e-8.
_ATAN_SERIES = (
    0.999999982, -0.333330367, 0.19991872, -0.141977978, 0.106183706,
    -0.0745685481, 0.0421376234, -0.015731249, 0.00276628348,
)  # fmt: skip
# The same for (ln(1 + x) - x) / x^2 in powers of x: ln(1 + x) has a relative error below 3e-7.
_LOG1P_SERIES = (
    -0.499999808, 0.333308605, -0.249462311, 0.195396289,
    -0.146362608, 0.0901905844, -0.0371075738, 0.00718410532,
)  # fmt: skip
_COSTS = {'/': 5, 'sqrt': 5}  # in additions


def _expand_log1p(x: Expr) -> Expr:
    rounded = 1 + x
    return expr.log(rounded) + (x - (rounded - 1)) * (1 / rounded)


def _approximate_log1p(x: Expr) -> Expr:
    """ln(1 + x) for x in [0, 1]. Estrin's scheme shortens the dependency chain."""
    a, b, c, d = (_LOG1P_SERIES[k] + _LOG1P_SERIES[k + 1] * x for k in (0, 2, 4, 6))
    square = x * x
    return x + square * ((a + square * b) + square * square * (c + square * d))


def _compute_decay(x: Expr) -> Expr:
    """exp(-|x|). It is one node for x and -x, which sigmoid and softplus share."""
    return expr.exp(-abs(x.args[0] if x.op == 'neg' else x))


def _approximate_atan(x: Expr) -> Expr:
    is_inverted = abs(x) > 1
    reduced = where(is_inverted, 1 / x, x)
    series: Value = 0
    for coefficient in reversed(_ATAN_SERIES):
        series = series * (reduced * reduced) + coefficient
    angle = reduced * series
    return where(is_inverted, where(x < 0, -math.pi / 2, math.pi / 2) - angle, angle)


def _expand_extremum(a: Expr, b: Expr, prefers_b: Callable[[Expr, Expr], Expr]) -> Expr:
    if a.op == 'constant':
        a, b = b, a
    # A comparison with NaN is false, which propagates a NaN in `a` but not one in `b`.
    selects_b = prefers_b(a, b) if b.op == 'constant' else prefers_b(a, b) | (b != b)
    return where(selects_b, b, a)


_AUTODIFF_EXPANSIONS = {'detach': lambda x: x, 'slope_only': lambda x: expr.as_expr(0)}
_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    '~': lambda condition: where(condition, 0, 1) != 0,
    'atan': _approximate_atan,
    'log1p': _expand_log1p,
    'minimum': lambda a, b: _expand_extremum(a, b, lambda a, b: b < a),
    'maximum': lambda a, b: _expand_extremum(a, b, lambda a, b: a < b),
    'sign': lambda x: where(x < 0, -1, where(x > 0, 1, 0)),
    'sigmoid': lambda x: where(x < 0, _compute_decay(x), 1) * (1 / (1 + _compute_decay(x))),
    'softplus': lambda x: where(x < 0, 0, x) + _approximate_log1p(_compute_decay(x)),
}


def _apply_expansions(roots: Sequence[Expr], rules: dict[str, Callable[..., Expr]]) -> list[Expr]:
    expanded: dict[Expr, Expr] = {}
    for node in sort_topologically(roots):
        args = [expanded[arg] for arg in node.args]
        if node.op in rules:
            expanded[node] = rules[node.op](*args)
        else:
            expanded[node] = expr.create_node(node.op, *args) if args else node
    return [expanded[root] for root in roots]


class Program:
    """A list of outputs, as functions of indexed inputs.

    All outputs are 0 where input `gate_index` is 0, so a backend may skip those elements.
    `symmetric_pairs` holds the index pairs of inputs in which the formula may be symmetric, such as
    the x and y of a box.
    """

    def __init__(
        self,
        outputs: Sequence[Value],
        gate_index: int | None = None,
        symmetric_pairs: Sequence[tuple] = (),
    ) -> None:
        self.gate_index = gate_index
        self.symmetric_pairs = symmetric_pairs
        self.outputs = _apply_expansions(list(map(expr.as_expr, outputs)), _AUTODIFF_EXPANSIONS)
        self._lowered = _apply_expansions(self.outputs, _EXPANSIONS)
        self._nodes = sort_topologically(self._lowered)
        self.cost = sum(_COSTS.get(node.op, 1) for node in self._nodes)

    def generate_source(
        self, namespace: str, templates: Mapping[str, str] | None = None
    ) -> tuple[list[str], list[str]]:
        """Float32 statements over inputs `x0, x1, ...`, and the name of each output.

        `namespace` is a module with `where`, `abs`, `exp`, `log` and `sqrt`. `templates` maps an
        operation to a format string of its arguments, which replaces the default code.
        """
        names: dict[Expr, str] = {}
        statements: list[str] = []
        for node in self._nodes:
            args = [names[arg] for arg in node.args]
            if node.op == 'input':
                names[node] = f'x{node.value}'
            elif node.op == 'constant':
                literal = repr(node.value)
                names[node] = literal if math.isfinite(node.value) else f"float('{literal}')"
            else:
                names[node] = f'v{len(statements)}'
                code = _format_call(namespace, node.op, args, templates or {})
                statements.append(f'{names[node]} = {code}')
        return statements, [names[output] for output in self._lowered]


def _format_call(namespace: str, op: str, args: list[str], templates: Mapping[str, str]) -> str:
    if op in templates:
        return templates[op].format(*args)
    if op == 'neg':
        return f'-{args[0]}'
    return f'{namespace}.{op}({", ".join(args)})' if op.isalpha() else f' {op} '.join(args)
