"""From a rewritten graph to the records of a plan."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import ntpath
from collections.abc import Callable, Sequence

from planner.ir import ops
from planner.ir.findings import Alive, Finding
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Source, Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.strays import StrayExchange
from planner.report.reasons import reasons
from planner.report.records import Body, OpRecord, PlanRecord, Port, TensorRecord
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale


def record(
    name: str,
    graph: Graph,
    mesh: ProcessMesh,
    scale: Scale,
    arguments: Sequence[str],
    results: Sequence[str],
    findings: Sequence[Finding],
    peak_bytes: int,
    alive: Sequence[Alive],
    cost: float,
    as_layout: Callable[[Layout], Layout],
) -> PlanRecord:
    """The graph's inputs beyond the named `arguments` are constants. Layouts pass through `as_layout`."""
    inputs = [*arguments, *(f"constant {i}" for i in range(len(graph.inputs) - len(arguments)))]
    recorder = _Recorder(graph, mesh, scale, reasons(graph, scale, inputs, results), as_layout)
    ports = tuple(map(Port, inputs, recorder.define(graph.inputs), map(recorder.is_replicated, graph.inputs)))
    records = recorder.visit(graph, None, 0, 1)
    return PlanRecord(
        name,
        mesh,
        peak_bytes,
        moved_bytes(graph),
        ports[: len(arguments)],
        ports[len(arguments) :],
        tuple(map(Port, results, recorder.known(graph.outputs), map(recorder.is_replicated, graph.outputs))),
        tuple(records),
        tuple(dataclasses.replace(finding, source=_portable(finding.source)) for finding in findings),
        cost=cost,
        alive=tuple(each._replace(source=Source(*_portable(each.source))) for each in alive),
    )


def moved_bytes(graph: Graph) -> int:
    """Of a `cond`, only the dearest branch counts."""
    total = 0
    for op in graph.ops:
        inside = [moved_bytes(body) for body in op.bodies]
        total += sum(each.size for each in op.traffic)
        total += max(inside) if isinstance(op, ops.Cond) else op.trips * sum(inside)
    return int(total)


def _portable(source: Source) -> Source:
    """Without its folder, so that plans made on two machines compare equal."""
    return Source(_basename(source.file), source.line).calling(source.library and _portable(source.library))


_basename = functools.lru_cache(4096)(ntpath.basename)


def _served(steps: Sequence[Op]) -> dict[Op, str]:
    """For each auxiliary op, the name of the next op of its equation that may communicate, or else of the last."""
    own = [op for op in steps if not op.is_auxiliary and op.origin >= 0]
    telling = [op for op in own if isinstance(op, ops.Fft | ops.Indexing | ops.Annotation) and not op.einsum]
    names, marked, served = {(op.origin, op.source): op.name for op in (*own, *telling)}, set(telling), {}
    for op in reversed(steps):
        if op in marked:
            names[op.origin, op.source] = op.name
        elif op.is_auxiliary:
            served[op] = names.get((op.origin, op.source), op.name)
    return served


class _Recorder:
    def __init__(
        self,
        graph: Graph,
        mesh: ProcessMesh,
        scale: Scale,
        why: dict[Tensor, str],
        as_layout: Callable[[Layout], Layout],
    ) -> None:
        self.mesh, self.scale, self.why, self.as_layout = mesh, scale, why, functools.cache(as_layout)
        self.tensors: dict[Tensor, TensorRecord] = {}
        self.tensor_ids, self.op_ids = itertools.count(), itertools.count()
        steps = [op for op, _ in graph.walk()]
        self.annotated = {t for op in steps if isinstance(op, ops.Annotation) for t in (*op.inputs, *op.outputs)}
        self.served = _served(steps)
        self.dtype_name = functools.cache(lambda dtype: str(dtype.name))

    def define(self, tensors: Sequence[Tensor]) -> tuple[TensorRecord, ...]:
        for tensor in tensors:
            self.tensors[tensor] = TensorRecord(
                next(self.tensor_ids),
                self.dtype_name(tensor.dtype),
                tensor.dtype.itemsize,
                self.as_layout(tensor.layout),
                tensor.annotated or tensor in self.annotated,
                tensor.parameter,
                self.why[tensor],
            )
        return self.known(tensors)

    def known(self, tensors: Sequence[Tensor]) -> tuple[TensorRecord, ...]:
        return tuple(self.tensors[tensor] for tensor in tensors)

    def visit(
        self, graph: Graph, parent: int | None, branch: int, trips: int, tiled: bool = False
    ) -> list[OpRecord]:
        records = []
        for op in graph.ops:
            number, inputs, is_region = next(self.op_ids), self.known(op.inputs), isinstance(op, Launch)
            inside, bodies = [], []
            for index, body in enumerate(op.bodies):
                # A region computes again some tensors that also exist outside it.
                outer = {t: self.tensors[t] for each in body.ops for t in each.outputs if t in self.tensors}
                taken = inputs if is_region else self.define(body.inputs)
                inside += self.visit(body, number, index, trips * op.trips, is_region)
                bodies.append(Body(taken, self.known(body.outputs)))
                self.tensors |= outer
            outputs = self.define(op.outputs)
            halo = op.halo if isinstance(op, ops.Indexing | ops.HaloExchange) else None
            made = OpRecord(
                id=number,
                type=op.name or op.kind,
                kind=op.kind,
                original_id=op.origin,
                serves=self.served.get(op, op.name),
                source=_portable(op.source),
                mesh=self.mesh,
                mesh_annotated=isinstance(op, ops.Annotation) and op.names_mesh,
                inputs=inputs,
                outputs=outputs,
                bodies=tuple(bodies),
                parent=parent,
                branch=branch,
                implementation=op.implementation or op.kind,
                implementation_index=int(op.implementation_index),
                chunk_id=int(op.chunk),
                trips=int(trips),
                moved_bytes=int(sum(each.size for each in op.traffic)),
                collectives=int(sum(each.collectives for each in op.traffic)),
                halo=tuple(map(int, halo.widths)) if halo else None,
                replicates=not tiled and self.replicates(op),
                note=op.note,
                why=self.reason(op),
                stray_bytes=op.stray_bytes if isinstance(op, StrayExchange) else 0,
                expected_stray_bytes=op.expected_bytes if isinstance(op, StrayExchange) else 0,
            )
            records += [made, *inside]
        return records

    def is_replicated(self, tensor: Tensor) -> bool:
        return tensor.layout.replicas > 1 and self.scale.is_reported(tensor.size)

    def replicates(self, op: Op) -> bool:
        if isinstance(op, ops.HaloExchange) and op.halo:
            return op.halo.replicates
        return any(map(self.is_replicated, op.outputs))

    def reason(self, op: Op) -> str:
        tensors = (*op.outputs, *op.inputs)
        if not tensors:
            return "it has no operands"
        if isinstance(op, StrayExchange):
            return op.reason
        if isinstance(op, ops.Reshard):
            return f"from {op.inputs[0].layout} to {op.output.layout}: {self.why[op.output]}"
        return self.why[max(tensors, key=lambda tensor: (bool(tensor.layout.axes), tensor.size))]
