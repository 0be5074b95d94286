"""Follows a property of tensors, such as "is computed from a lattice", through a graph and its bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor


def marked(graph: Graph, marks: Callable[[Op, set[Tensor]], Iterable[Tensor]]) -> set[Tensor]:
    """The tensors that have the property. `marks(op, found)` says which of an op's results have it.

    Loops, branches and barriers only pass it on. A loop's body is visited once, so a carry has the property inside
    the loop only if its initial value has. That suits guesses, but proves nothing.
    """
    found: set[Tensor] = set()

    def pass_on(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
        found.update([target for source, target in zip(sources, targets) if source in found])

    def visit(graph: Graph) -> None:
        for op in graph.ops:
            for body in op.bodies:
                pass_on(op.inputs, body.inputs)
                visit(body)
            for body in op.bodies[-1:] if isinstance(op, ops.Loop) else op.bodies:
                pass_on(body.outputs, op.outputs)
            if isinstance(op, ops.Barrier):
                pass_on(op.inputs, op.outputs)
            elif not op.bodies:
                found.update(marks(op, found))

    visit(graph)
    return found
