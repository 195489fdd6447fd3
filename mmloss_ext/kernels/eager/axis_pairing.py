"""Merges the symmetric subexpressions of a formula, for x and for y, into operations on pairs.

That halves the operation count of a box loss. A pair is a tensor with a new first dimension of size
2. The operation 'pair' stacks one, 'flip' reverses it, and 'first' and 'second' index it.
"""

from collections.abc import Sequence
from functools import cache

from ..expr import Expr, create_input, create_node, sort_topologically

_COMMUTATIVE = {'+', '*', '&', '|', '==', '!=', 'minimum', 'maximum'}


def _find_symmetric_nodes(nodes: list[Expr], partners: dict[Expr, Expr]) -> dict[Expr, Expr]:
    """Map each node to the one that it becomes when all `partners` are swapped, if that exists."""
    key_ids: dict[tuple, int] = {}

    def assign_ids(swaps: dict[Expr, Expr]) -> dict[Expr, int]:
        ids: dict[Expr, int] = {}
        for node in nodes:
            args = [ids[arg] for arg in node.args]
            if node.op in _COMMUTATIVE:
                args.sort()
            key = node.op, swaps.get(node, node).value, *args
            ids[node] = key_ids.setdefault(key, len(key_ids))
        return ids

    original, swapped = assign_ids({}), assign_ids(partners)
    nodes_by_id = {node_id: node for node, node_id in original.items()}
    changed = [node for node in nodes if swapped[node] != original[node]]
    return {node: nodes_by_id[swapped[node]] for node in changed if swapped[node] in nodes_by_id}


def merge_symmetric_pairs(
    outputs: Sequence[Expr], input_pairs: Sequence[tuple[int, int]]
) -> list[Expr]:
    """Return equivalent outputs. `input_pairs` holds the indices of the symmetric inputs."""
    partners = {create_input(a): create_input(b) for a, b in input_pairs}
    partners |= {b: a for a, b in partners.items()}
    nodes = sort_topologically(outputs)
    counterparts = _find_symmetric_nodes(nodes, partners)
    pairs: dict[Expr, Expr] = {}  # maps a node to the pair whose first element it is

    @cache
    def extract_node(node: Expr) -> Expr:
        if not node.args:
            return node
        if node not in pairs:
            return create_node(node.op, *map(extract_node, node.args))
        pair = pairs[node]
        if pair.op == 'flip':
            return create_node('second', pair.args[0])
        return create_node('first', pair)

    for node in nodes:
        if node not in counterparts or node in pairs:
            continue
        first, second = node, counterparts[node]
        if not node.args:
            first, second = sorted((first, second), key=lambda source: source.value)
            pair = create_node('pair', first, second)
        else:
            args = [pairs[arg] if arg in pairs else extract_node(arg) for arg in node.args]
            if all(arg.op == 'flip' for arg, x in zip(args, node.args, strict=True) if x in pairs):
                args = [arg.args[0] if arg.op == 'flip' else arg for arg in args]
                first, second = second, first
            pair = create_node(node.op, *args)
        pairs[first], pairs[second] = pair, create_node('flip', pair)
    return list(map(extract_node, outputs))
