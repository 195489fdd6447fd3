"""Scalars: formula parameters that may change between calls without a recompilation."""

from collections.abc import Callable
from functools import cache, lru_cache

import torch

from . import expr
from .eager.formula import interpret_program
from .expr import Expr
from .program import Program

ScalarValues = tuple[float, ...]
ScalarFunction = Callable[[ScalarValues], ScalarValues]
_BOOLEAN_OPS = {'<', '<=', '==', '!=', '&', '|', '~'}


def hoist_scalars(value: Expr, first_index: int) -> tuple[Expr, int, ScalarFunction]:
    """`hoist_shared_scalars` for a single formula."""
    (value,), hoisted_count, compute_hoisted = hoist_shared_scalars([value], first_index)
    return value, hoisted_count, compute_hoisted


def hoist_shared_scalars(
    values: list[Expr], first_index: int
) -> tuple[list[Expr], int, ScalarFunction]:
    """Move the subexpressions of `values` that depend only on scalars to the host.

    Returns the formulas, in which new inputs from `first_index` on replace those subexpressions;
    the count of the new inputs; and a function that maps the scalars to the values of the inputs.
    """
    hoisted: list[Expr] = []

    @cache
    def hoist_node(node: Expr) -> Expr:
        if not node.is_uniform or node.op == 'constant':
            return expr.create_node(node.op, *map(hoist_node, node.args)) if node.args else node
        new_input = expr.create_input(first_index + len(hoisted))
        hoisted.append(node)
        return new_input != 0 if node.op in _BOOLEAN_OPS else new_input

    values = list(map(hoist_node, values))
    program = Program(hoisted)

    @lru_cache(maxsize=64)
    def compute_hoisted(scalars: ScalarValues) -> ScalarValues:
        inputs = torch.tensor([*scalars, 0], dtype=torch.float64, device='cpu').unbind()
        return tuple(x.item() for x in interpret_program(program, inputs, (), len(hoisted)))

    return values, len(hoisted), compute_hoisted if hoisted else lambda scalars: ()
