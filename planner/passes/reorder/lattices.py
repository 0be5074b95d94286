"""Tells which tensors the program itself lays out as a lattice. Those are in a good order from the start."""

from __future__ import annotations

from collections.abc import Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.marking import marked
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.sharding.scale import Scale


def on_lattices(graph: Graph, scale: Scale) -> set[Tensor]:
    """The tensors that are computed from their rows' own numbers, or from an array that had a grid's shape."""

    def marks(op: Op, found: set[Tensor]) -> Sequence[Tensor]:
        # Checkpoints are written into a stack, and read from it, by dynamic slices.
        keeps_rows = RowOp | ops.Annotation | ops.Reshard | ops.DynamicSlice | ops.DynamicUpdateSlice
        if not isinstance(op, keeps_rows) or isinstance(op, ops.Indexing):
            return ()
        is_numeric = op.output.dtype != bool and not scale.is_small(op.output.size)
        return op.outputs if is_numeric and (_starts_a_lattice(op) or not found.isdisjoint(op.inputs)) else ()

    return marked(graph, marks)


def _starts_a_lattice(op: Op) -> bool:
    """Whether the op is an iota, or flattens several long dimensions into a list."""
    if isinstance(op, ops.Reshape):
        longest, length = max(op.inputs[0].shape, default=0), max(op.output.shape)
        return longest < length and longest**2 < 64 * length
    return isinstance(op, ops.Iota)
