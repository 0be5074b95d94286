"""A plan as a graph: either with a node for each op, or with the ops grouped by source line and loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import networkx as nx

from planner.report.records import OpRecord, PlanRecord, TensorRecord
from planner.words import counted


def network(plan: PlanRecord) -> nx.MultiDiGraph:
    """Returns the plan's dataflow graph.

    An op's node is its id, and the node of an argument, constant or result is its name. An edge is a tensor, keyed
    by its id. There are no cycles, because data flows through the body of a loop, branch or kernel and then into
    the op that owns the body.
    """
    graph: nx.MultiDiGraph = nx.MultiDiGraph(name=plan.name, mesh=plan.mesh)
    producers: dict[int, Hashable] = {}
    reads: list[tuple[TensorRecord, Hashable]] = []
    for kind, ports in (("argument", plan.arguments), ("constant", plan.constants)):
        for port in ports:
            graph.add_node(port.name, type=kind, tensor=port.tensor)
            producers[port.tensor.id] = port.name
    for op in plan.ops:
        graph.add_node(op.id, type=op.type, source=str(op.source), op=op)
        producers |= {tensor.id: op.id for tensor in op.outputs}
        for body in op.bodies:
            producers |= {
                inner.id: producers[outer.id]
                for inner, outer in zip(body.inputs, op.inputs)
                if outer.id in producers
            }
            reads += [(tensor, op.id) for tensor in body.outputs]
        reads += [(tensor, op.id) for tensor in op.inputs]
    for port in plan.results:
        graph.add_node(port.name, type="result", tensor=port.tensor)
        reads.append((port.tensor, port.name))
    for tensor, reader in reads:
        if tensor.id in producers:
            facts = {"tensor": tensor, "dims_mapping": tensor.dims_mapping, "bytes": tensor.local_bytes}
            graph.add_edge(producers[tensor.id], reader, tensor.id, **facts)
    return graph


@dataclass
class Group:
    """One box of a drawing: the ops of one source line in one loop or branch, or an argument, constant or result.

    Attributes:
        label: The source line, or the array's name.
        loop: The id of the innermost loop or branch around it, or `None` at the top level.
        ops: Its ops.
        tensors: The arrays that it stores.
        fused: The arrays that it computes inside a kernel, which are never stored.
    """

    label: str
    loop: int | None
    ops: list[OpRecord] = field(default_factory=list)
    tensors: list[TensorRecord] = field(default_factory=list)
    fused: list[TensorRecord] = field(default_factory=list)

    @property
    def tensor(self) -> TensorRecord | None:
        """The array to show for the group: the largest that it stores, and among equals the last."""
        stored = not self.fused or any(tensor.layout.splits for tensor in self.tensors)
        return max(
            reversed(self.tensors if stored else self.fused),
            key=lambda each: each.local_bytes.bit_length(),
            default=None,
        )

    @property
    def moved_bytes(self) -> int:
        return sum(op.moved_bytes * op.trips for op in self.ops)

    @property
    def names(self) -> list[str]:
        """The names of its ops, starting with those that communicate."""
        communicating = (op for op in self.ops if op.collectives or op.halo is not None)
        return list(dict.fromkeys(op.serves for op in (*communicating, *reversed(self.ops))))


@dataclass
class GroupedPlan:
    """A plan as it is drawn.

    Attributes:
        groups: The boxes, in running order.
        edges: The bytes that a device passes from one group to another, by the positions of the two groups.
        loops: By id, the op of each loop or branch, and the id of the loop or branch around it.
        trips: By the same id, how many times the body runs in one call.
    """

    groups: list[Group]
    edges: dict[tuple[int, int], int]
    loops: dict[int, tuple[OpRecord, int | None]]
    trips: dict[int | None, int]

    @property
    def tensors(self) -> list[TensorRecord]:
        """Every array that is stored, or that a group shows."""
        return [tensor for group in self.groups for tensor in (*group.tensors, group.tensor) if tensor]


def loop_title(op: OpRecord, graph: GroupedPlan) -> str:
    trips = graph.trips.get(op.id)
    count = "" if trips is None or op.kind == "cond" else f", {counted(trips, 'trip')} a call"
    return f"{op.type} at {op.source}{count}" + " (assumed)" * (op.kind == "while")


def grouped(plan: PlanRecord, by_line: bool = True) -> GroupedPlan:
    """Groups the ops by source line and loop. If `by_line` is false, each op is a group of its own."""
    graph = network(plan)
    places: dict[Hashable, int] = {}
    numbers: dict[Hashable, int] = {}
    result = GroupedPlan([], {}, {}, {op.parent: op.trips for op in plan.ops})
    # The user's loop or branch around each op. Kernel launches do not count, since the user did not write them.
    enclosing: dict[int | None, int | None] = {None: None}
    # Counting the loops that have gone by gives a line two groups if it runs both before and after a loop.
    loops_before: Counter[int | None] = Counter()
    in_kernel: set[int] = set()
    for node, facts in graph.nodes(data=True):
        if (op := facts.get("op")) is None:
            key, group = node, Group(node, None, tensors=[facts["tensor"]])
        else:
            loop = enclosing[op.parent]
            if op.bodies and not op.is_launch:
                result.loops[op.id], loop = (op, loop), op.id
                loops_before[enclosing[op.parent]] += 1
            enclosing[op.id] = loop
            key, group = (loop, loops_before[loop], op.source if by_line else op.id), Group(str(op.source), loop)
        if key not in places:
            places[key] = len(result.groups)
            result.groups.append(group)
        numbers[node] = places[key]
        if op:
            group = result.groups[places[key]]
            group.ops.append(op)
            if op.parent is not None and (op.parent in in_kernel or plan.ops[op.parent].is_launch):
                in_kernel.add(op.id)
            (group.fused if op.id in in_kernel else group.tensors).extend(op.outputs)
    crossing = {(numbers[a], numbers[b], key): size for a, b, key, size in graph.edges(keys=True, data="bytes")}
    edges: Counter[tuple[int, int]] = Counter()
    for (a, b, _), size in crossing.items():
        if a != b:
            edges[a, b] += size
    result.edges = dict(edges)
    return result
