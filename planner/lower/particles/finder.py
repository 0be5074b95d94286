"""Finds the ops that belong together in one loop over particles.

A region forms around an *anchor*: a paint, a histogram or a read of a grid (see `anchors.py`). The finder works
in four parts:

1. Each op that can work row by row gets a view.
2. Ops that hand rows to each other form a *family*. Only families with an anchor matter.
3. Each tensor gets a *level*. The level goes up wherever a loop must end before the next can start, as between
   painting a grid and reading it. The anchors of one family on one level make one region.
4. What a region needs from earlier work is either stored or recomputed, whichever holds fewer bytes. That choice
   is a minimum cut.
"""

from __future__ import annotations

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

# A tensor with at least this many components in a row is too wide to be worth storing.
WIDE = 8
# How many levels back a region looks for a narrower tensor from which to recompute its inputs.
MAX_LEVELS_BACK = 2
# The cost of a byte in the minimum cut: of a tensor that is stored anyway, of one that would be stored only for
# this region, and of a grid that would be read a second time.
STORED, NEW, REREAD = 2, 3, 5


class FoundRegion(NamedTuple):
    """The ops of one region.

    Attributes:
        body: The ops, with the tensors that they need from outside as its inputs.
        views: The view of each op that works on the rows.
        lead: The op whose source line the plan shows for the region.
        narrow: The ops that could be left out without storing anything wide.
    """

    body: Graph
    views: dict[Op, View]
    lead: Op
    narrow: list[Op]


class RegionFinder:
    """Finds the regions among the ops of one graph. Ops in `excluded` join none.

    Attributes:
        free: The producer of each free tensor. A region recomputes these instead of loading them.
        anchors: The ops around which regions form.
        uses: How often each tensor is read.
        tensor_views: The view of each tensor.
        op_views: The view of each op that can work row by row.
        row_inputs: For each such op, the inputs that have the same rows as the op.
        family: For each op in a family with an anchor, a token that is the same for the whole family.
        producers: The op among those that computes each tensor.
        fusible_inputs: For each of those ops, the inputs that it can take row by row.
        level: The level of each tensor.
        in_region: The tensors that must be computed in a region: the results of anchors, those computed from
            wide tensors, and all that follows from either row by row on the same level.
        stored: The tensors that are written to memory, as far as is known yet.
    """

    def __init__(
        self,
        op_list: Sequence[Op],
        results: Sequence[Tensor],
        scale: Scale,
        free: dict[Tensor, Op],
        excluded: Container[Op],
        anchors: set[Op],
    ) -> None:
        self.ops, self.scale, self.free, self.anchors = op_list, scale, free, anchors
        self.uses = Counter([*(tensor for op in op_list for tensor in op.reads), *results])
        self.tensor_views: dict[Tensor, View] = {}
        self.op_views: dict[Op, View] = {}
        self._input_views: dict[Op, list[View | None]] = {}
        self.row_inputs: dict[Op, list[Tensor]] = {}
        for op in op_list:
            if isinstance(op, RowOp) and op not in excluded:
                self._assign_view(op)
        self.family = self._families()
        self.producers = {op.output: op for op in self.family}
        self.fusible_inputs = {op: self._fusible_inputs(op) for op in self.family}
        self.level: dict[Tensor, int] = {}
        self.in_region: set[Tensor] = set()
        self.stored = set(results)
        self._assign_levels()

    def regions(self) -> list[FoundRegion]:
        """Goes from the last level to the first, since later regions decide what earlier ones must store."""
        by_level = defaultdict(list)
        for op in self.family:
            by_level[self.level[op.output]].append(op)
        order = {op: index for index, op in enumerate(self.ops)}
        regions = []
        for level in sorted(by_level, reverse=True):
            self._store_inputs_of_xla_ops(by_level[level])
            stored_by_family = defaultdict(list)
            for op in by_level[level]:
                if op.output in self.in_region and op.output in self.stored:
                    stored_by_family[self.family[op]].append(op)
            regions += [self._region(group, level, order) for group in stored_by_family.values()]
            self._store_inputs_of_xla_ops(by_level[level])
        return regions

    def _takes_memory(self, tensor: Tensor) -> bool:
        return tensor not in self.free and not self.scale.is_small(tensor.size)

    def _view_of(self, tensor: Tensor) -> View:
        if tensor not in self.tensor_views:
            self.tensor_views[tensor] = views.default_view(tensor)
        return self.tensor_views[tensor]

    def _assign_view(self, op: RowOp) -> None:
        """Gives the op the view of the first input whose rows it can keep, or else the default view."""
        if not op.works_by_rows or (isinstance(op, ops.Indexing) and not op.einsum and op not in self.anchors):
            return
        rows = op.rows
        if op not in self.anchors and not self._takes_memory(rows):
            return
        is_large = self.scale.is_large
        options = [
            views.view_from_input(op, i, self._view_of(tensor))
            for i, tensor in enumerate(op.inputs)
            if self._takes_memory(tensor) and (is_large(tensor.size) or not is_large(rows.size))
            if i or not isinstance(op, ops.Indexing)
        ]
        for view in (*options, views.default_view(rows)):
            if view is not None and (input_views := views.input_views(op, view)):
                self.op_views[op], self._input_views[op] = view, input_views
                self.row_inputs[op] = [
                    tensor
                    for tensor, own in zip(op.inputs, input_views)
                    if self._takes_memory(tensor) and own == self._view_of(tensor)
                    if views.row_count(own) == views.row_count(view)
                ]
                if not isinstance(op, ops.Put):
                    self.tensor_views[op.output] = view
                return

    def _families(self) -> dict[Op, object]:
        sets = nx.utils.UnionFind()
        for op, inputs in self.row_inputs.items():
            sets.union(op, *inputs, *(() if isinstance(op, ops.Put) else op.outputs))
        anchored = {sets[op] for op in self.anchors}
        return {op: sets[op] for op in self.row_inputs if sets[op] in anchored}

    def _continues_paint(self, op: Op) -> bool:
        """Whether the op is a put that only adds to the grid of an earlier put, so that both fit in one loop."""
        return (
            isinstance(op, ops.Put)
            and isinstance(earlier := self.producers.get(op.inputs[0]), ops.Put)
            and self.uses[op.inputs[0]] == 1
            and self.family[earlier] is self.family[op]
            and (earlier.how, earlier.halo) == (op.how, op.halo)
        )

    def _fusible_inputs(self, op: Op) -> list[Tensor]:
        """The inputs that the op can take from their producers row by row, without their being stored."""
        in_other_view = [t for t, own in zip(op.inputs, self._input_views[op]) if own != self.tensor_views.get(t)]
        return [
            tensor
            for tensor in self.row_inputs[op]
            if tensor not in in_other_view and not isinstance(self.producers.get(tensor), ops.Put)
        ]

    def _assign_levels(self) -> None:
        """An op is one level above each region's result that it needs whole. Ops with effects keep their order."""
        last_effect = 0
        for op in self.ops:
            fused = self.fusible_inputs.get(op, [])
            continued = op.inputs[:1] if op in self.family and self._continues_paint(op) else ()
            whole = [tensor for tensor in op.reads if tensor not in fused and tensor not in continued]
            self.stored.update(whole)
            level = max(
                [self.level.get(tensor, 0) for tensor in (*fused, *continued)]
                + [self.level.get(tensor, 0) + (tensor in self.in_region) for tensor in whole],
                default=0,
            )
            if op.effectful:
                level = last_effect = max(level, last_effect)
            self.level.update(dict.fromkeys(op.outputs, level))
            if op in self.anchors or any(
                views.width(tensor, self._view_of(tensor)) >= WIDE or self._is_in_region_at(tensor, level)
                for tensor in fused
            ):
                self.in_region.add(op.output)

    def _store_inputs_of_xla_ops(self, op_list: Sequence[Op]) -> None:
        """A stored tensor that is in no region is computed by XLA, which needs its inputs outside regions too."""
        for op in reversed(op_list):
            if op.output in self.stored and op.output not in self.in_region:
                self.stored.update(op.inputs)

    def _is_in_region_at(self, tensor: Tensor, level: int) -> bool:
        return tensor in self.in_region and self.level[tensor] == level

    def _region(self, stored_ops: Sequence[Op], level: int, order: dict[Op, int]) -> FoundRegion:
        """The region that computes the results of these ops."""
        required = list(stored_ops)
        for op in required:
            earlier = [*self.fusible_inputs[op], *(op.inputs[:1] if self._continues_paint(op) else ())]
            required += [
                self.producers[tensor]
                for tensor in dict.fromkeys(earlier)
                if self._is_in_region_at(tensor, level) and self.producers[tensor] not in required
            ]
        wanted = [t for op in required for t in self.fusible_inputs[op] if not self._is_in_region_at(t, level)]
        row_ops = sorted({*required, *self._recomputed(wanted)}, key=order.__getitem__)
        body_ops = (*self._free_ops(row_ops), *row_ops)
        outputs = tuple(op.output for op in stored_ops)
        inputs = Graph((), body_ops, outputs).captures
        self.stored.update(inputs)
        return FoundRegion(
            body=Graph(inputs, body_ops, outputs),
            views={op: self.op_views[op] for op in row_ops},
            lead=next((op for op in row_ops if op in self.anchors), stored_ops[0]),
            narrow=[op for op in body_ops if op not in self.anchors and self._is_narrow(op)],
        )

    def _is_narrow(self, op: Op) -> bool:
        return all(
            views.width(tensor, self._view_of(tensor)) < WIDE
            for tensor in (*op.inputs, *op.outputs)
            if not self.scale.is_small(tensor.size)
        )

    def _recomputed(self, wanted: Iterable[Tensor]) -> list[Op]:
        """The earlier ops that the region repeats in order to get the wanted tensors.

        Data flows from "memory" to "region". Each tensor is an edge whose capacity is the cost of loading it, and
        the ops on the region's side of the minimum cut are recomputed.
        """
        queue = list(dict.fromkeys(wanted))
        flow: nx.DiGraph = nx.DiGraph()
        flow.add_edges_from(((tensor, "out"), "region") for tensor in queue)
        levels_back, candidates = dict.fromkeys(queue, 0), []
        for tensor in queue:
            producer = None if tensor in self.stored else self.producers.get(tensor)
            cost = tensor.local_bytes * (NEW if producer else STORED)
            flow.add_edge((tensor, "in"), (tensor, "out"), capacity=cost)
            if producer is None or levels_back[tensor] > MAX_LEVELS_BACK:
                flow.add_edge("memory", (tensor, "in"))
                continue
            candidates.append(producer)
            fused = self.fusible_inputs[producer]
            for source in producer.inputs:
                if source in fused:
                    flow.add_edge((source, "out"), (tensor, "in"))
                    if source not in levels_back:
                        queue.append(source)
                        levels_back[source] = levels_back[tensor] + (
                            self.level.get(source, 0) < self.level[tensor]
                        )
                elif self._takes_memory(source):
                    flow.add_edge("memory", (source, "grid"), capacity=source.local_bytes * REREAD)
                    flow.add_edge((source, "grid"), (tensor, "in"))
        if "memory" not in flow:
            return candidates
        _, (_, region_side) = nx.minimum_cut(flow, "memory", "region", flow_func=nx.flow.edmonds_karp)
        return [op for op in candidates if (op.output, "in") in region_side]

    def _free_ops(self, row_ops: Sequence[Op]) -> list[Op]:
        """The producers of the free tensors that these ops read, as far as they can work on the same rows."""
        pending = [pair for op in row_ops for pair in self._free_inputs(op, self.op_views[op])]
        seen, needed_whole = set(pending), set()
        for tensor, view in pending:
            if view is None or views.input_views(self.free[tensor], view) is None:
                needed_whole.add(tensor)
                continue
            more = [pair for pair in self._free_inputs(self.free[tensor], view) if pair not in seen]
            seen.update(more)
            pending += more
        computed = {tensor for tensor, _ in seen} - needed_whole
        producers = [op for tensor, op in self.free.items() if tensor in computed] if computed else []
        return list(needed(producers, [tensor for op in row_ops for tensor in op.inputs]))

    def _free_inputs(self, op: Op, view: View) -> Iterator[tuple[Tensor, View | None]]:
        return ((t, own) for t, own in zip(op.inputs, views.input_views(op, view) or ()) if t in self.free)
