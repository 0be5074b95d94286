"""The pass that lets loops keep their particles sorted by cell."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.nest import LoopNest
from planner.passes.reorder.anchors import Anchor, first_anchor
from planner.passes.reorder.copying import Copier
from planner.passes.reorder.lattices import on_lattices
from planner.passes.reorder.neighbours import sorts_behind_nests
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

    Loops over neighbours run in the order of the program's own sort by cell.

    Exact up to the order in which sums and paints add their terms.
    """
    lattices = on_lattices(graph, context.scale) if context.reordering == "unless a lattice" else set()
    anchors, nests = _anchors(graph, context, lattices), sorts_behind_nests(graph, context.scale, lattices)
    if not anchors and not nests:
        return graph

    def copied(renumbers: bool, carries_lists: bool) -> Graph:
        return prune(Copier(graph, context, anchors, nests, renumbers, carries_lists).copied(), context)

    # Where the program can see a list's numbers, they are looked up again. That pays only if it happens less often
    # than the list is used. One device would gain too little from carrying new numbers to hold one more list.
    attempts = () if not nests else (True, False) if context.mesh.size > 1 else (False,)
    for carries_lists in attempts:
        with_new_numbers = copied(True, carries_lists)
        if _most_frequent_lists(with_new_numbers) <= _most_frequent_lists(graph):
            return with_new_numbers
    return copied(False, False)


def _most_frequent_lists(graph: Graph) -> int:
    """How many nests and scatters are in loops, or how many there are in all if no nest is in a loop."""
    found = [(op, trips) for op, trips in graph.walk() if isinstance(op, LoopNest | ops.Put)]
    has_loop = any(isinstance(op, LoopNest) and trips > 1 for op, trips in found)
    return sum(trips > 1 or not has_loop for _, trips in found)


def _anchors(graph: Graph, context: Context, lattices: set[Tensor]) -> dict[Op, Anchor]:
    anchors: dict[Op, Anchor] = {}
    for op, _ in graph.walk():
        is_short = isinstance(op, ops.Scan) and op.length < (1 if context.reordering == "forced" else MIN_TRIPS)
        if isinstance(op, ops.Loop) and not is_short:
            step = op.bodies[-1]
            anchor = first_anchor(step.ops, step.inputs[: op.carries], context.scale)
            if anchor and set(anchor.sources).isdisjoint([*step.inputs[op.carries :], *lattices]):
                anchors[op] = anchor
    return anchors
