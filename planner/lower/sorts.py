"""Chooses how each device sorts its own block."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.kernel.launch import Launch
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def sort_by_radix(graph: Graph, context: Context) -> Graph:
    """On a CPU, ops that sort use a generated radix sort. On a GPU, XLA has one of its own.

    Exact: both are stable, and order the keys alike.
    """
    if context.kernel_support is None or context.kernel_support.platform != "cpu":
        return graph

    def chosen(op: Op) -> Op:
        if isinstance(op, ops.Sorting):
            return op.but(sorter="radix")
        if op.bodies and not isinstance(op, Launch):
            return op.but(bodies=tuple(sort_by_radix(body, context) for body in op.bodies))
        return op

    return Graph(graph.inputs, tuple(map(chosen, graph.ops)), graph.outputs)
