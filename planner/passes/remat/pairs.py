"""Finds the tensors that have a value for each pair of particles, which no gradient should store."""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, is_inexact
from planner.passes.nests.families import Families


def pair_tensors(graph: Graph) -> set[Tensor]:
    """The wide tensors of each family of loop nests that works on pairs, in the graph and in its bodies.

    The stacks and the results through which inner scans and branches hand those on count as well.
    """
    families, groups = Families(graph), nx.utils.UnionFind()
    for op, rows in families.rows.items():
        tensors = (*families.row_operands(op, rows), *op.outputs)
        groups.union(op, *(x for x in tensors if x in families.wide and not families.is_generated(x)))
    on_pairs = {groups[op] for op in families.rows if _forms_pairs(op, families)}
    members = [op for op in families.rows if groups[op] in on_pairs]
    found = {x for op in members for x in (*op.outputs, *filter(families.is_generated, op.inputs))} & families.wide
    for op, _ in reversed(list(graph.walk())):
        found.update(outer for outer, inner in _handed_on(op) if inner in found)
    return found


def _forms_pairs(op: Op, families: Families) -> bool:
    """Whether the op visits a list of neighbours, or combines each row with too many things to be features."""
    if op in families.visits:
        return True
    if not isinstance(op, ops.Elementwise | ops.Broadcast | ops.Dot):
        return False
    rows = families.rows[op]
    width = op.output.size // rows
    return width >= rows // 2 or (not isinstance(op, ops.Dot) and _is_outer(op, width) and width**2 >= rows)


def _is_outer(op: Op, width: int) -> bool:
    """Whether each operand is much smaller than the result, as in `targets[:, None] - sources`."""
    return len(op.inputs) > 1 and all(tensor.size * width**0.5 <= op.output.size for tensor in op.inputs)


def _handed_on(op: Op) -> Iterator[tuple[Tensor, Tensor]]:
    """Each result of a scan or branch, with the tensor in its body that it consists of.

    A list of neighbours that a branch rebuilds is left out. Repeating the branch would need the earlier list.
    """
    if isinstance(op, ops.Scan):
        yield from zip(op.outputs[op.carries :], op.bodies[0].outputs[op.carries :])
    elif isinstance(op, ops.Cond):
        results = (pair for body in op.bodies for pair in zip(op.outputs, body.outputs))
        yield from (pair for pair in results if is_inexact(pair[0].dtype) or pair[0].dtype == bool)
