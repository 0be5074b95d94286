"""The pass that lets loops keep their particles sorted by cell."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.passes.reorder.anchors import Anchor, first_anchor
from planner.passes.reorder.copying import Copier
from planner.passes.reorder.lattices import on_lattices
from planner.passes.rewriting import Context, graph_pass
from planner.passes.simplify.prune import prune

# A shorter scan could not win back the time of sorting its particles and restoring their order.
MIN_TRIPS = 4


@graph_pass
def reorder_particles(graph: Graph, context: Context) -> Graph:
    """A loop that paints or reads a grid at positions that it carries may sort its particles by cell.

    Whether it does is decided at run time, in each iteration. The order is kept after the loop for as long as no
    op can see it. A loop is left alone if it would have to restore the order in every iteration, or if the program
    itself makes its positions from a lattice, unless they are expected to leave their sites.

    Exact up to the order in which sums and paints add their terms.
    """
    anchors = _anchors(graph, context)
    if not anchors:
        return graph
    copier = Copier(Builder(context.scale), graph, anchors, context.reordering == "forced")
    return prune(copier.copied(), context)


def _anchors(graph: Graph, context: Context) -> dict[Op, Anchor]:
    anchors: dict[Op, Anchor] = {}
    for op, _ in graph.walk():
        is_short = isinstance(op, ops.Scan) and op.length < (1 if context.reordering == "forced" else MIN_TRIPS)
        if isinstance(op, ops.Loop) and not is_short:
            step = op.bodies[-1]
            anchor = first_anchor(step.ops, step.inputs[: op.carries], context.scale)
            if anchor and set(anchor.sources).isdisjoint(step.inputs[op.carries :]):
                anchors[op] = anchor
    if anchors and context.reordering == "unless a lattice":
        lattices = on_lattices(graph, context.scale)
        return {op: anchor for op, anchor in anchors.items() if lattices.isdisjoint(anchor.sources)}
    return anchors
