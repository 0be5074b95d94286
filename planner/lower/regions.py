"""The passes that fuse paints and reads, and the row-by-row work around them, into regions."""

from __future__ import annotations

import functools

import numpy as np

from planner.ir import ops
from planner.ir.free import is_free
from planner.ir.graph import Graph, Op, needed
from planner.ir.ordering import with_replacements
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.anchors import chained_lookups, grid_accesses, stacks_of_stored_arrays
from planner.lower.particles.finder import FoundRegion, RegionFinder
from planner.lower.particles.region import Region
from planner.lower.particles.rounding import rounded_in_two_ways
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def form_regions(graph: Graph, context: Context) -> Graph:
    """Each paint or read, with the arithmetic around it, becomes one loop over particles.

    A value that chooses a cell is computed by XLA or by kernels, but never by both, since they may round it
    differently. If that happens, the value is left to XLA and the regions are formed again.

    Exact up to the order in which a paint adds its terms.
    """
    left_to_xla: set[Tensor] = set()
    while True:
        formed = _RegionFormer(context, left_to_xla).formed(graph)
        if not (computed_twice := rounded_in_two_ways(formed) - left_to_xla):
            return formed
        left_to_xla |= computed_twice


@functools.partial(graph_pass, required=True)
def form_remaining_regions(graph: Graph, context: Context) -> Graph:
    """A paint or read that is in no region yet gets one of its own, since only a region can route strays.

    Exact up to the order in which a paint adds its terms.
    """
    return _RegionFormer(context, set(), anchors_only=True).formed(graph)


class _RegionFormer:
    """Replaces ops by regions, in a graph and in the bodies of its loops and branches.

    Attributes:
        left_to_xla: The tensors that no region may compute.
        anchors_only: Whether regions hold nothing but paints and reads.
        free: The producer of each free tensor so far. A body may use those of the graphs around it.
        constants: The value of each constant so far.
    """

    def __init__(self, context: Context, left_to_xla: set[Tensor], anchors_only: bool = False) -> None:
        self.context, self.scale = context, context.scale
        self.left_to_xla, self.anchors_only = left_to_xla, anchors_only
        self.free: dict[Tensor, Op] = {}
        self.constants: dict[Tensor, np.ndarray] = {}
        self._reasons: dict[Op, str] = {}

    def formed(self, graph: Graph) -> Graph:
        op_list = []
        lookups = set() if self.anchors_only else chained_lookups(graph.ops, self.scale)
        for op in graph.ops:
            if isinstance(op, ops.Constant):
                self.constants[op.output] = op.value
            elif op.bodies and not isinstance(op, Launch):
                op = op.but(bodies=tuple(map(self.formed, op.bodies)))
            elif not self.anchors_only and op not in lookups and self._is_free_in_a_kernel(op):
                self.free[op.output] = op
            op_list.append(op)
        anchors, support = lookups | grid_accesses(op_list, self.scale), self.context.kernel_support
        if not self.anchors_only and support and support.platform == "cpu":
            anchors |= stacks_of_stored_arrays(op_list, self.scale)
        if anchors:
            return self._with_regions(graph, op_list, anchors)
        return Graph(graph.inputs, needed(op_list, graph.outputs), graph.outputs)

    def _is_free_in_a_kernel(self, op: Op) -> bool:
        """Whether each region that needs the op's result should recompute it rather than load it."""
        if not op.works_by_rows or (isinstance(op, ops.Indexing) and not op.einsum):
            return False
        if op.output in self.left_to_xla or self.scale.is_small(op.output.size):
            return False
        return is_free(op, lambda tensor: tensor in self.free or self.scale.is_small(tensor.size))

    def _unsupported_reason(self, op: Op) -> str:
        if op not in self._reasons:
            support = self.context.kernel_support
            self._reasons[op] = support.unsupported_reason(op) if support and isinstance(op, RowOp) else ""
        return self._reasons[op]

    def _with_regions(self, graph: Graph, op_list: list[Op], anchors: set[Op]) -> Graph:
        """Returns the graph with the ops of `op_list`, and with regions in place of those that they cover.

        An op that generated code cannot compute stays outside, unless something wide would then be stored. In
        that case it stays inside, and XLA runs the whole region.
        """
        excluded = {op for op in op_list if self.anchors_only and op not in anchors}
        excluded |= {op for op in op_list if not self.left_to_xla.isdisjoint(op.outputs)}
        reasons: dict[Op, str] = {}
        while True:
            free = {tensor: op for tensor, op in self.free.items() if op not in reasons}
            outside = excluded | set(reasons)
            found = RegionFinder(op_list, graph.outputs, self.scale, free, outside, anchors).regions()
            unsupported = {
                op: why for each in found for op in each.narrow if (why := self._unsupported_reason(op))
            }
            if not unsupported:
                break
            reasons |= unsupported
        op_list = [op.but(note=f"runs in XLA: {reasons[op]}") if op in reasons else op for op in op_list]
        return with_replacements(
            Graph(graph.inputs, tuple(op_list), graph.outputs), list(map(self._region, found))
        )

    def _region(self, found: FoundRegion) -> Op:
        body, lead = found.body, found.lead
        why = next((f"{why}, at {op.source}" for op in body.ops if (why := self._unsupported_reason(op))), "")
        is_native = self.context.kernel_support is not None and not why
        return Region(
            found.views,
            {tensor: self.constants[tensor] for tensor in body.inputs if tensor in self.constants},
            is_native,
            self.context.max_tile,
            self.context.merges_constants,
            inputs=body.inputs,
            outputs=body.outputs,
            bodies=(body,),
            name="particle region",
            source=lead.source,
            origin=lead.origin,
            chunk=lead.chunk,
            note=why and f"runs in XLA: {why}",
            implementation="kernel" if is_native else "tiled",
        )
