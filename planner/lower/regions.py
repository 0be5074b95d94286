"""Gathers the row-by-row work around reads and paints into regions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from planner.ir import ops
from planner.ir.free import is_free
from planner.ir.graph import Graph, Op, needed
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.finder import Finder, Found, is_anchor, searches
from planner.lower.particles.region import Region
from planner.lower.particles.rounding import rounded_in_two_ways
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def form_regions(graph: Graph, context: Context) -> Graph:
    """Each paint or read, with the arithmetic around it, becomes one loop over particles.

    Exact up to the order of a paint's terms. What picks a cell is computed by XLA or by kernels, never both.
    """
    left_to_xla: set[Tensor] = set()
    while doubled := rounded_in_two_ways(formed := _Former(context, left_to_xla).formed(graph)) - left_to_xla:
        left_to_xla |= doubled
    return formed


@functools.partial(graph_pass, required=True)
def lone_regions(graph: Graph, context: Context) -> Graph:
    """A paint or read that is in no region yet gets one of its own, since only a region can route strays.

    Exact up to the order of a paint's terms.
    """
    return _Former(context, set(), alone=True).formed(graph)


class _Former:
    def __init__(self, context: Context, left_to_xla: set[Tensor], alone: bool = False) -> None:
        self.left_to_xla = left_to_xla
        self.context, self.scale, self.alone = context, context.scale, alone
        self.free: dict[Tensor, Op] = {}  # the producers of tensors that are made from small ones alone
        self.constants: dict[Tensor, np.ndarray] = {}

    def unsupported_reason(self, op: Op) -> str:
        support = self.context.kernel_support
        return support.unsupported_reason(op) if support and isinstance(op, RowOp) else ""

    def formed(self, graph: Graph) -> Graph:
        steps, searching = [], set() if self.alone else searches(graph.ops, self.scale)
        for op in graph.ops:
            if isinstance(op, ops.Constant):
                self.constants[op.output] = op.value
            elif op.bodies and not isinstance(op, Launch):
                op = op.but(bodies=tuple(map(self.formed, op.bodies)))
            elif op.works_by_rows and (op.einsum or not isinstance(op, ops.Indexing)) and not self.alone:
                made_from_little = is_free(op, lambda t: t in self.free or self.scale.is_small(t.size))
                can_join = op not in searching and op.output not in self.left_to_xla
                if made_from_little and can_join and not self.scale.is_small(op.output.size):
                    self.free[op.output] = op
            steps.append(op)
        if anchors := searching | {op for op in steps if is_anchor(op, self.scale)}:
            steps = self.with_regions(steps, graph.outputs, anchors)
        return Graph(graph.inputs, needed(steps, graph.outputs), graph.outputs)

    def with_regions(self, steps: list[Op], results: Sequence[Tensor], anchors: set[Op]) -> list[Op]:
        """An op that no kernel can hold stays outside, unless that stores something as wide as the corners."""
        outside = {op for op in steps if self.alone and op not in anchors}
        outside |= {op for op in steps if not self.left_to_xla.isdisjoint(op.outputs)}
        notes: dict[Op, str] = {}
        while True:
            free = {tensor: op for tensor, op in self.free.items() if op not in notes}
            found = Finder(steps, results, self.scale, free, outside | set(notes), anchors).regions()
            refused = {op: why for each in found for op in each.narrow if (why := self.unsupported_reason(op))}
            if not refused:
                break
            notes |= refused
        steps = [op.but(note=f"runs in XLA: {notes[op]}") if op in notes else op for op in steps]
        return _in_order(steps, list(map(self.region, found)))

    def region(self, found: Found) -> Op:
        body, lead = found.body, found.lead
        why = next((f"{why}, at {op.source}" for op in body.ops if (why := self.unsupported_reason(op))), "")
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


def _in_order(steps: Sequence[Op], regions: Sequence[Op]) -> list[Op]:
    """The ops in their old order, except that a region brings forward all that it needs."""
    producers = {tensor: op for op in (*steps, *regions) for tensor in op.outputs}
    done: dict[Op, None] = {}
    for op in steps:
        stack = [producers[op.outputs[0]] if op.outputs else op]
        while stack:
            waiting = [producers[t] for t in stack[-1].reads if t in producers and producers[t] not in done]
            if waiting:
                stack += reversed(waiting)
            else:
                done[stack.pop()] = None
    return list(done)
