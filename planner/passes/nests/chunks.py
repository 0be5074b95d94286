"""Removes the loops that users write so that the pairs of all particles are not in memory at once."""

from __future__ import annotations

from collections.abc import Sequence

from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op, needed
from planner.ir.tensor import Tensor
from planner.passes.nests.elements import EXPRESSIBLE
from planner.passes.nests.fusion import fuse_loop_nests
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.vectorize.counters import all_slices_at_once
from planner.passes.vectorize.maps import all_iterations_at_once
from planner.passes.vectorize.unchunk import all_chunks_at_once
from planner.sharding.scale import SHORT


@graph_pass
def unchunk_pairs(graph: Graph, context: Context) -> Graph:
    """A loop over particles, or over chunks of them, becomes its body on all of them if a nest will fuse that.

    `unchunk` and `split_maps` keep such a loop, because its tensors would be far too large for all rows at once.
    Here they are fused on trial, and the loop goes only if none of them is left. Exact as those passes are.
    """

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if not isinstance(op, ops.Scan) or not _may_be_fused(op, context.scale.largest):
            return None
        for widen in (all_chunks_at_once, all_slices_at_once, all_iterations_at_once):
            with builder.scope() as scope:
                results = widen(builder, op, any_width=True)
                visible = [each for own in builder.scopes for each in own.ops if not each.effectful]
            if results and _is_fused_away(Graph((), needed(visible, results), tuple(results)), context):
                return builder.inline(Graph((), needed(scope.ops, results), tuple(results)), ())
        return None

    has_scans = any(isinstance(op, ops.Scan) for op, _ in graph.walk())
    return rewritten(graph, context, rule, ops.Scan) if has_scans else graph


def _may_be_fused(scan: ops.Scan, largest: int) -> bool:
    (body,) = scan.bodies
    is_wide = scan.length * max((tensor.size for tensor in body.tensors()), default=0) > largest
    return is_wide and all(isinstance(op, (*EXPRESSIBLE, ops.Put, ops.Loop)) for op, _ in body.walk())


def _is_fused_away(graph: Graph, context: Context) -> bool:
    """Whether the graph has tensors that are larger than any of the program's, and fusion leaves none of those."""
    limit = max(context.scale.largest, *(SHORT * tensor.size for tensor in graph.outputs))

    def fits(own: Graph) -> bool:
        return all(tensor.size <= limit for tensor in own.tensors())

    return not fits(graph) and fits(fuse_loop_nests(graph, context))
