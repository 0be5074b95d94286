"""A plan as a graph: op by op, and folded by source line and loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import networkx as nx

from planner.report.records import OpRecord, PlanRecord, TensorRecord
from planner.words import counted


def network(plan: PlanRecord) -> nx.MultiDiGraph:
    """Nodes are ops by id, and arguments, constants and results by name; edges are tensors by id.

    It has no cycles: data flows through the bodies of a loop, branch or region and then into its op.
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
class Fold:
    """The ops of one source line inside one loop or branch, or else an argument, constant or result."""

    label: str
    loop: int | None
    ops: list[OpRecord] = field(default_factory=list)
    tensors: list[TensorRecord] = field(default_factory=list)
    tiled: list[TensorRecord] = field(default_factory=list)  # those inside a particle region, never stored

    @property
    def tensor(self) -> TensorRecord | None:
        """The largest that it stores, and of those the last."""
        stored = not self.tiled or any(tensor.layout.splits for tensor in self.tensors)
        return max(
            reversed(self.tensors if stored else self.tiled),
            key=lambda each: each.local_bytes.bit_length(),
            default=None,
        )

    @property
    def moved_bytes(self) -> int:
        return sum(op.moved_bytes * op.trips for op in self.ops)

    @property
    def names(self) -> list[str]:
        """Of its ops, those that communicate first."""
        telling = (op for op in self.ops if op.collectives or op.halo is not None)
        return list(dict.fromkeys(op.serves for op in (*telling, *reversed(self.ops))))


@dataclass
class Folded:
    """`edges` has the bytes that a device passes from one fold to another; `loops` has branches too."""

    folds: list[Fold]
    edges: dict[tuple[int, int], int]
    loops: dict[int, tuple[OpRecord, int | None]]
    trips: dict[int | None, int]

    @property
    def tensors(self) -> list[TensorRecord]:
        """Those that are stored, and those that folds show."""
        return [tensor for fold in self.folds for tensor in (*fold.tensors, fold.tensor) if tensor]


def loop_title(op: OpRecord, graph: Folded) -> str:
    trips = graph.trips.get(op.id)
    count = "" if trips is None or op.kind == "cond" else f", {counted(trips, 'trip')} a call"
    return f"{op.type} at {op.source}{count}" + " (assumed)" * (op.kind == "while")


def folded(plan: PlanRecord, by_line: bool = True) -> Folded:
    """Unless `by_line`, each op is a fold of its own."""
    graph = network(plan)
    places: dict[Hashable, int] = {}
    numbers: dict[Hashable, int] = {}
    result = Folded([], {}, {}, {op.parent: op.trips for op in plan.ops})
    # A particle region is how autopm runs its lines, not a loop of the user's.
    enclosing: dict[int | None, int | None] = {None: None}
    passed: Counter[int | None] = Counter()  # a line that runs before a loop and after it is two folds
    for node, facts in graph.nodes(data=True):
        if (op := facts.get("op")) is None:
            key, fold = node, Fold(node, None, tensors=[facts["tensor"]])
        else:
            loop = enclosing[op.parent]
            if op.bodies and op.kind != "region":
                result.loops[op.id], loop = (op, loop), op.id
                passed[enclosing[op.parent]] += 1
            enclosing[op.id] = loop
            key, fold = (loop, passed[loop], op.source if by_line else op.id), Fold(str(op.source), loop)
        if key not in places:
            places[key] = len(result.folds)
            result.folds.append(fold)
        numbers[node] = places[key]
        if op:
            fold = result.folds[places[key]]
            fold.ops.append(op)
            is_tiled = op.parent is not None and plan.ops[op.parent].kind == "region"
            (fold.tiled if is_tiled else fold.tensors).extend(op.outputs)
    crossing = {(numbers[a], numbers[b], key): size for a, b, key, size in graph.edges(keys=True, data="bytes")}
    edges: Counter[tuple[int, int]] = Counter()
    for (a, b, _), size in crossing.items():
        if a != b:
            edges[a, b] += size
    result.edges = dict(edges)
    return result
