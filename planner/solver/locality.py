"""Tells indices that address the cells of a grid from indices that are just the numbers of rows,
and finds those of particles that are kept sorted by cell.
"""

from __future__ import annotations

from collections.abc import Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.marking import marked
from planner.ir.ops.reordering import Reorder
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, is_inexact


def by_row_number(graph: Graph) -> set[Op]:
    """Return the gathers and scatters like `x[permutation]`, whose shapes alone look like particles on a grid.

    Their single index is neither a rounded position nor an offset from the row's own number. So there is no reason
    to expect a row's entry to be on the same device, and a halo would not help.
    """
    # The tensors that are computed from positions or from the rows' own numbers.
    spatial: set[Tensor] = set()
    found: set[Op] = set()
    for op, _ in graph.walk():
        if isinstance(op, ops.Indexing):
            (index, *others), extent = op.indices, op.inputs[0].shape[op.indexed[0]]
            if not others and index not in spatial and index.size <= extent:
                found.add(op)
        elif isinstance(op, ops.Iota) or (isinstance(op, ops.Constant) and op.output.size > 1):
            spatial.update(op.outputs)
        elif isinstance(op, RowOp | ops.Annotation | ops.Barrier):
            numbers = [tensor for tensor in op.inputs if tensor.dtype != bool]
            if any(tensor in spatial or is_inexact(tensor.dtype) for tensor in numbers):
                spatial.update(op.outputs)
    return found


def of_sorted_rows(graph: Graph) -> set[Op]:
    """Return the paints and reads whose indices come from particles that a `Reorder` keeps near their cells."""

    def marks(op: Op, near: set[Tensor]) -> Sequence[Tensor]:
        if isinstance(op, Reorder):
            return [tensor for tensor in op.moved if is_inexact(tensor.dtype)]
        is_by_rows = isinstance(op, RowOp | ops.Annotation) and not isinstance(op, ops.Indexing)
        return op.outputs if is_by_rows and not near.isdisjoint(op.inputs) else ()

    near = marked(graph, marks)
    return {op for op, _ in graph.walk() if isinstance(op, ops.Indexing) and not near.isdisjoint(op.indices)}
