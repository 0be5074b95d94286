"""Finds the ops that belong in one loop over particles.

What a region needs from earlier work is either stored or computed again, whichever holds fewer
bytes: a minimum cut.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import networkx as nx

from planner.ir import ops
from planner.ir.graph import Graph, Op, needed
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.lower.particles import views
from planner.lower.particles.views import View
from planner.sharding.scale import Scale

# A tensor with this many components a row is not worth storing.
WIDE = 8
# How many levels back a region looks for something narrower to start from.
HORIZON = 2
# So many lookups in a line are worth a region.
SEARCH_DEPTH = 3
# Weights of a byte in the cut: already stored, stored for this region, a grid to be read again.
STORED, NEW, REREAD = 2, 3, 5


class Found(NamedTuple):
    """A region to be. It is named after its `lead`, and could leave out its `narrow` ops at little cost."""

    body: Graph
    views: dict[Op, View]
    lead: Op
    narrow: list[Op]


def is_anchor(op: Op, scale: Scale) -> bool:
    """Whether it is a paint, a histogram or a read of a grid, around which a region forms."""
    if not isinstance(op, ops.Indexing) or isinstance(op, ops.Lookup) or not op.works_by_rows:
        return False
    if op.implementation == "routed":
        return True
    is_table = isinstance(op, ops.Take) and scale.is_small(
        math.prod(op.inputs[0].shape[dim] for dim in op.indexed)
    )
    return not is_table and bool(op.rows.size) and any(scale.is_large(index.size) for index in op.indices)


def searches(steps: Sequence[Op], scale: Scale) -> set[Op]:
    """The lookups that follow several others, as in a search. XLA would redo the earlier work for each."""
    depths: dict[Tensor, int] = {}
    for op in steps:
        if op.works_by_rows and scale.is_large(op.output.size):
            is_lookup = isinstance(op, ops.Lookup)
            depths[op.output] = max((depths.get(tensor, 0) for tensor in op.inputs), default=0) + is_lookup
    return {op for op in steps if isinstance(op, ops.Lookup) and depths.get(op.output, 0) >= SEARCH_DEPTH}


class Finder:
    """Each tensor has a level: one more than any region that it needs other than row by row."""

    def __init__(
        self,
        steps: Sequence[Op],
        results: Sequence[Tensor],
        scale: Scale,
        free: dict[Tensor, Op],
        outside: Container[Op],
        anchors: set[Op],
    ) -> None:
        self.ops, self.scale, self.free = steps, scale, free
        self.anchors = anchors
        self.uses = Counter([*(tensor for op in steps for tensor in op.reads), *results])
        self.tensor_views: dict[Tensor, View] = {}
        self.op_views: dict[Op, View] = {}
        self.row_inputs: dict[Op, list[Tensor]] = {}
        for op in steps:
            if isinstance(op, RowOp) and op not in outside:
                self.assign_view(op)
        self.family = self.families()
        self.producers = {op.output: op for op in self.family}
        self.level: dict[Tensor, int] = {}
        self.heavy: set[Tensor] = set()  # results of anchors or wide tensors on the same level
        self.stored = set(results)
        self.assign_levels()

    def is_data(self, tensor: Tensor) -> bool:
        return tensor not in self.free and not self.scale.is_small(tensor.size)

    def view_of(self, tensor: Tensor) -> View:
        if tensor not in self.tensor_views:
            self.tensor_views[tensor] = views.guessed(tensor)
        return self.tensor_views[tensor]

    def assign_view(self, op: RowOp) -> None:
        if not op.works_by_rows or (isinstance(op, ops.Indexing) and not op.einsum and op not in self.anchors):
            return
        rows = op.rows
        if op not in self.anchors and not self.is_data(rows):
            return
        is_large = self.scale.is_large
        options = [
            views.inherited(op, i, self.view_of(tensor))
            for i, tensor in enumerate(op.inputs)
            if self.is_data(tensor) and (is_large(tensor.size) or not is_large(rows.size))
            if i or not isinstance(op, ops.Indexing)
        ]
        for view in (*options, views.guessed(rows)):
            if view is not None and (seen := views.input_views(op, view)):
                self.op_views[op] = view
                self.row_inputs[op] = [
                    tensor
                    for tensor, own in zip(op.inputs, seen)
                    if self.is_data(tensor) and own == self.view_of(tensor)
                    if views.row_count(own) == views.row_count(view)
                ]
                if not isinstance(op, ops.Put):
                    self.tensor_views[op.output] = view
                return

    def families(self) -> dict[Op, object]:
        """The ops that share their rows with an anchor, and a token that is equal for those that do."""
        sets = nx.utils.UnionFind()
        for op, inputs in self.row_inputs.items():
            sets.union(op, *inputs, *(() if isinstance(op, ops.Put) else op.outputs))
        anchored = {sets[op] for op in self.anchors}
        return {op: sets[op] for op in self.row_inputs if sets[op] in anchored}

    def continues(self, op: Op) -> bool:
        """Whether a put adds to what the one before it left, so that both fit in one loop."""
        return (
            isinstance(op, ops.Put)
            and isinstance(earlier := self.producers.get(op.inputs[0]), ops.Put)
            and self.uses[op.inputs[0]] == 1
            and self.family[earlier] is self.family[op]
            and (earlier.how, earlier.halo) == (op.how, op.halo)
        )

    def by_rows(self, op: Op) -> list[Tensor]:
        """The inputs that can be handed over row by row."""
        if op not in self.family:
            return []
        seen = views.input_views(op, self.op_views[op]) or ()
        otherwise = [tensor for tensor, own in zip(op.inputs, seen) if own != self.tensor_views.get(tensor)]
        return [
            tensor
            for tensor in self.row_inputs[op]
            if tensor not in otherwise and not isinstance(self.producers.get(tensor), ops.Put)
        ]

    def assign_levels(self) -> None:
        last_effect = 0
        for op in self.ops:
            joined = self.by_rows(op)
            chained = op.inputs[:1] if op in self.family and self.continues(op) else ()
            apart = [tensor for tensor in op.reads if tensor not in joined and tensor not in chained]
            self.stored.update(apart)
            level = max(
                [self.level.get(tensor, 0) for tensor in (*joined, *chained)]
                + [self.level.get(tensor, 0) + (tensor in self.heavy) for tensor in apart],
                default=0,
            )
            if op.effectful:
                level = last_effect = max(level, last_effect)
            self.level.update(dict.fromkeys(op.outputs, level))
            if op in self.anchors or any(
                views.width(t, self.view_of(t)) >= WIDE or (t in self.heavy and self.level[t] == level)
                for t in joined
            ):
                self.heavy.add(op.output)

    def regions(self) -> list[Found]:
        by_level = defaultdict(list)
        for op in self.family:
            by_level[self.level[op.output]].append(op)
        order = {op: index for index, op in enumerate(self.ops)}
        regions = []
        for level in sorted(by_level, reverse=True):
            self.store_inputs_of_plain_ops(by_level[level])
            sinks = defaultdict(list)
            for op in by_level[level]:
                if op.output in self.heavy and op.output in self.stored:
                    sinks[self.family[op]].append(op)
            regions += [self.region(group, level, order) for group in sinks.values()]
            self.store_inputs_of_plain_ops(by_level[level])
        return regions

    def store_inputs_of_plain_ops(self, steps: Sequence[Op]) -> None:
        for op in reversed(steps):
            if op.output in self.stored and op.output not in self.heavy:
                self.stored.update(op.inputs)

    def is_forced(self, tensor: Tensor, level: int) -> bool:
        return tensor in self.heavy and self.level[tensor] == level

    def region(self, sinks: Sequence[Op], level: int, order: dict[Op, int]) -> Found:
        forced = list(sinks)
        for op in forced:
            earlier = [*self.by_rows(op), *(op.inputs[:1] if self.continues(op) else ())]
            forced += [
                self.producers[t]
                for t in dict.fromkeys(earlier)
                if self.is_forced(t, level) and self.producers[t] not in forced
            ]
        wanted = [t for op in forced for t in self.by_rows(op) if not self.is_forced(t, level)]
        inside = sorted({*forced, *self.recomputed(wanted)}, key=order.__getitem__)
        steps = (*self.free_ops(inside), *inside)
        outputs = tuple(op.output for op in sinks)
        inputs = Graph((), steps, outputs).captures
        self.stored.update(inputs)
        lead = next((op for op in inside if op in self.anchors), sinks[0])
        narrow = [op for op in steps if op not in self.anchors and self.is_narrow(op)]
        return Found(Graph(inputs, steps, outputs), {op: self.op_views[op] for op in inside}, lead, narrow)

    def is_narrow(self, op: Op) -> bool:
        return all(
            views.width(t, self.view_of(t)) < WIDE
            for t in (*op.inputs, *op.outputs)
            if not self.scale.is_small(t.size)
        )

    def recomputed(self, wanted: Iterable[Tensor]) -> list[Op]:
        """The producers on the near side of the narrowest cut between stored tensors and the wanted ones."""
        queue = list(dict.fromkeys(wanted))
        flow: nx.DiGraph = nx.DiGraph()
        flow.add_edges_from(((tensor, "out"), "region") for tensor in queue)
        crossed, made = dict.fromkeys(queue, 0), []
        for tensor in queue:
            producer = None if tensor in self.stored else self.producers.get(tensor)
            flow.add_edge(
                (tensor, "in"), (tensor, "out"), capacity=tensor.local_bytes * (NEW if producer else STORED)
            )
            if producer is None or crossed[tensor] > HORIZON:
                flow.add_edge("memory", (tensor, "in"))
                continue
            made.append(producer)
            joined = self.by_rows(producer)
            for source in producer.inputs:
                if source in joined:
                    flow.add_edge((source, "out"), (tensor, "in"))
                    if source not in crossed:
                        queue.append(source)
                        crossed[source] = crossed[tensor] + (self.level.get(source, 0) < self.level[tensor])
                elif self.is_data(source):
                    flow.add_edge("memory", (source, "grid"), capacity=source.local_bytes * REREAD)
                    flow.add_edge((source, "grid"), (tensor, "in"))
        if "memory" not in flow:
            return made
        _, (_, near) = nx.minimum_cut(flow, "memory", "region", flow_func=nx.flow.edmonds_karp)
        return [op for op in made if (op.output, "in") in near]

    def free_ops(self, inside: Sequence[Op]) -> list[Op]:
        """The producers of the free tensors that these ops read, where they too work by rows."""
        pending = [pair for op in inside for pair in self.free_inputs(op, self.op_views[op])]
        seen, whole = set(pending), set()
        for tensor, view in pending:
            if view is None or views.input_views(self.free[tensor], view) is None:
                whole.add(tensor)
                continue
            more = [pair for pair in self.free_inputs(self.free[tensor], view) if pair not in seen]
            seen.update(more)
            pending += more
        made = {tensor for tensor, _ in seen} - whole
        steps = [op for tensor, op in self.free.items() if tensor in made] if made else []
        return list(needed(steps, [tensor for op in inside for tensor in op.inputs]))

    def free_inputs(self, op: Op, view: View) -> Iterator[tuple[Tensor, View | None]]:
        return ((t, own) for t, own in zip(op.inputs, views.input_views(op, view) or ()) if t in self.free)
