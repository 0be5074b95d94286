"""Tells which tensors the program itself lays out as a lattice. Those are in a good order from the start."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.sharding.scale import Scale


def on_lattices(graph: Graph, scale: Scale) -> set[Tensor]:
    """The tensors that are computed from their rows' own numbers, or from an array that had a grid's shape."""
    found: set[Tensor] = set()

    def visit(graph: Graph) -> None:
        for op in graph.ops:
            for body in op.bodies:
                found.update(inner for outer, inner in zip(op.inputs, body.inputs) if outer in found)
                visit(body)
                found.update(outer for outer, inner in zip(op.outputs, body.outputs) if inner in found)
            if isinstance(op, ops.Barrier):
                found.update(result for operand, result in zip(op.inputs, op.outputs) if operand in found)
            elif isinstance(op, RowOp | ops.Annotation | ops.Reshard) and not isinstance(op, ops.Indexing):
                is_numeric = op.output.dtype != bool and not scale.is_small(op.output.size)
                if is_numeric and (_starts_a_lattice(op) or not found.isdisjoint(op.inputs)):
                    found.add(op.output)

    visit(graph)
    return found


def _starts_a_lattice(op: Op) -> bool:
    """Whether the op is an iota, or flattens several long dimensions into a list."""
    if isinstance(op, ops.Reshape):
        longest, length = max(op.inputs[0].shape, default=0), max(op.output.shape)
        return longest < length and longest**2 < 64 * length
    return isinstance(op, ops.Iota)
