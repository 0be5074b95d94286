"""Tells the indices that are cells of a grid from those that are numbers of rows."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, is_inexact


def by_row_number(graph: Graph) -> set[Op]:
    """The gathers and scatters such as `x[permutation]`, whose shapes look like a lattice on its grid.

    Their one index is neither a position that was rounded nor an offset from the row's own number, so nothing
    says that a row's entry lies near it.
    """
    near: set[Tensor] = set()
    found: set[Op] = set()
    for op, _ in graph.walk():
        if isinstance(op, ops.Indexing):
            (index, *others), extent = op.indices, op.inputs[0].shape[op.indexed[0]]
            if not others and index not in near and index.size <= extent:
                found.add(op)
        elif isinstance(op, ops.Iota) or (isinstance(op, ops.Constant) and op.output.size > 1):
            near.update(op.outputs)
        elif isinstance(op, RowOp | ops.Annotation | ops.Barrier):
            numbers = [tensor for tensor in op.inputs if tensor.dtype != bool]
            if any(tensor in near or is_inexact(tensor.dtype) for tensor in numbers):
                near.update(op.outputs)
    return found
