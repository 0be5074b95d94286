"""Gathers the row-by-row work around reads and paints into regions, which run tile by tile.

A region is one loop over particles, so nothing as wide as `(N, 8, 3)` ever exists. What it needs
from earlier work is either stored or computed again, whichever holds fewer bytes: a minimum cut.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import networkx as nx

from planner import views
from planner.graph import Graph, Op, Tensor, needed
from planner.scale import Scale
from planner.signature import Indexing
from planner.views import View

# A tensor with this many components a row is not worth storing.
WIDE = 8
# How many levels back a region looks for something narrower to start from.
HORIZON = 2
# Weights of a byte in the cut: already stored, stored for this region, a grid to be read again.
STORED, NEW, REREAD = 2, 3, 5


def form_regions(graph: Graph, scale: Scale, free: dict[Tensor, Op] | None = None) -> Graph:
    """`free` has the makers of tensors that are made from small ones alone, in the graphs around."""
    free = {} if free is None else free
    ops = []
    for op in graph.ops:
        if op.bodies:
            op = op.but(bodies=tuple(form_regions(body, scale, free) for body in op.bodies))
        elif views.works_by_rows(op) and not isinstance(op.signature, Indexing):
            made_from_little = all(t in free or scale.is_small(t.size) for t in op.inputs)
            if made_from_little and not scale.is_small(op.output.size):
                free[op.output] = op
        ops.append(op)
    if any(is_anchor(op, scale) for op in ops):
        regions = _Finder(ops, graph.outputs, scale, free).regions()
        ops = _in_order(ops, regions)
    return Graph(graph.inputs, needed(ops, graph.outputs), graph.outputs)


def is_anchor(op: Op, scale: Scale) -> bool:
    if not isinstance(op.signature, Indexing) or not views.works_by_rows(op):
        return False
    if op.implementation == "routed":
        return True
    indices = op.inputs[1 : 1 + len(op.signature.indexed)]
    places = math.prod(op.inputs[0].shape[dim] for dim in op.signature.indexed)
    return not scale.is_small(places) and any(scale.is_large(index.size) for index in indices)


class _Finder:
    """Each tensor has a level: one more than any region that it needs other than row by row."""

    def __init__(self, ops: Sequence[Op], results: Sequence[Tensor], scale: Scale, free: dict[Tensor, Op]) -> None:
        self.ops, self.scale, self.free = ops, scale, free
        self.anchors = {op for op in ops if is_anchor(op, scale)}
        self.uses = Counter([*(tensor for op in ops for tensor in op.reads), *results])
        self.tensor_views: dict[Tensor, View] = {}
        self.op_views: dict[Op, View] = {}
        self.row_inputs: dict[Op, list[Tensor]] = {}
        for op in ops:
            self.assign_view(op)
        self.family = self.families()
        self.makers = {op.output: op for op in self.family}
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

    def assign_view(self, op: Op) -> None:
        if not views.works_by_rows(op) or (isinstance(op.signature, Indexing) and op not in self.anchors):
            return
        rows = views.rows_of(op)
        if op not in self.anchors and not self.is_data(rows):
            return
        is_large = self.scale.is_large
        options = [
            views.inherited(op, i, self.view_of(tensor))
            for i, tensor in enumerate(op.inputs)
            if self.is_data(tensor) and (is_large(tensor.size) or not is_large(rows.size))
            if i or op.kind not in ("take", "put")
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
                if op.kind != "put":
                    self.tensor_views[op.output] = view
                return

    def families(self) -> dict[Op, object]:
        """The ops that share their rows with an anchor, and a token that is equal for those that do."""
        sets = nx.utils.UnionFind()
        for op, inputs in self.row_inputs.items():
            sets.union(op, *inputs, *(() if op.kind == "put" else op.outputs))
        anchored = {sets[op] for op in self.anchors}
        return {op: sets[op] for op in self.row_inputs if sets[op] in anchored}

    def continues(self, op: Op) -> bool:
        """Whether a put adds to what the one before it left, so that both fit in one loop."""
        earlier = self.makers.get(op.inputs[0]) if op.kind == "put" else None
        return bool(
            earlier
            and earlier.kind == "put"
            and self.uses[op.inputs[0]] == 1
            and self.family[earlier] is self.family[op]
            and earlier.signature.combine == op.signature.combine  # type: ignore[union-attr]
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
            if tensor not in otherwise and (tensor not in self.makers or self.makers[tensor].kind != "put")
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

    def regions(self) -> list[Op]:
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

    def store_inputs_of_plain_ops(self, ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if op.output in self.stored and op.output not in self.heavy:
                self.stored.update(op.inputs)

    def is_forced(self, tensor: Tensor, level: int) -> bool:
        return tensor in self.heavy and self.level[tensor] == level

    def region(self, sinks: Sequence[Op], level: int, order: dict[Op, int]) -> Op:
        forced = list(sinks)
        for op in forced:
            earlier = [*self.by_rows(op), *(op.inputs[:1] if self.continues(op) else ())]
            forced += [
                self.makers[t]
                for t in dict.fromkeys(earlier)
                if self.is_forced(t, level) and self.makers[t] not in forced
            ]
        wanted = [t for op in forced for t in self.by_rows(op) if not self.is_forced(t, level)]
        inside = sorted({*forced, *self.recomputed(wanted)}, key=order.__getitem__)
        ops = (*self.free_ops(inside), *inside)
        outputs = tuple(op.output for op in sinks)
        inputs = Graph((), ops, outputs).captures
        self.stored.update(inputs)
        lead = next((op for op in inside if op in self.anchors), sinks[0])
        return Op(
            "region",
            inputs,
            outputs,
            params={"views": {op: self.op_views[op] for op in inside}},
            bodies=(Graph(inputs, ops, outputs),),
            name="particle region",
            source=lead.source,
            origin=lead.origin,
            chunk=lead.chunk,
            implementation="tiled",
        )

    def recomputed(self, wanted: Iterable[Tensor]) -> list[Op]:
        """The makers on the near side of the narrowest cut between stored tensors and the wanted ones."""
        queue = list(dict.fromkeys(wanted))
        flow: nx.DiGraph = nx.DiGraph()
        flow.add_edges_from(((tensor, "out"), "region") for tensor in queue)
        crossed, made = dict.fromkeys(queue, 0), []
        for tensor in queue:
            maker = None if tensor in self.stored else self.makers.get(tensor)
            flow.add_edge(
                (tensor, "in"), (tensor, "out"), capacity=tensor.local_bytes * (NEW if maker else STORED)
            )
            if maker is None or crossed[tensor] > HORIZON:
                flow.add_edge("memory", (tensor, "in"))
                continue
            made.append(maker)
            joined = self.by_rows(maker)
            for source in maker.inputs:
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
        """The makers of the free tensors that these ops read, where they too work by rows."""
        pending = [pair for op in inside for pair in self.free_inputs(op, self.op_views[op])]
        seen, whole = set(pending), set()
        for tensor, view in pending:
            if view is None or not views.input_views(self.free[tensor], view):
                whole.add(tensor)
                continue
            more = [pair for pair in self.free_inputs(self.free[tensor], view) if pair not in seen]
            seen.update(more)
            pending += more
        made = {tensor for tensor, _ in seen} - whole
        ops = [op for tensor, op in self.free.items() if tensor in made] if made else []
        return list(needed(ops, [tensor for op in inside for tensor in op.inputs]))

    def free_inputs(self, op: Op, view: View) -> Iterator[tuple[Tensor, View | None]]:
        return ((t, own) for t, own in zip(op.inputs, views.input_views(op, view) or ()) if t in self.free)


def _in_order(ops: Sequence[Op], regions: Sequence[Op]) -> list[Op]:
    """The ops in their old order, except that a region brings forward all that it needs."""
    makers = {tensor: op for op in (*ops, *regions) for tensor in op.outputs}
    done: dict[Op, None] = {}
    for op in ops:
        stack = [makers[op.outputs[0]] if op.outputs else op]
        while stack:
            waiting = [makers[t] for t in stack[-1].reads if t in makers and makers[t] not in done]
            if waiting:
                stack += reversed(waiting)
            else:
                done[stack.pop()] = None
    return list(done)
