"""Describes a lowered graph as the records of a plan."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import ntpath
from collections.abc import Callable, Sequence

from planner.comm.halo import Halo
from planner.ir import ops
from planner.ir.findings import Alive, Finding
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Source, Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.strays import StrayExchange
from planner.report.reasons import is_reshard, reasons
from planner.report.records import Body, OpRecord, PlanRecord, Port, Seconds, TensorRecord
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
    savings: str,
    seconds: Seconds | None,
    as_layout: Callable[[Layout], Layout],
) -> PlanRecord:
    """Returns the record of a lowered graph.

    `arguments` and `results` are the names of the flat arrays. Any further inputs of the graph are constants.
    `as_layout` converts each layout to the class that users see. The other parameters become the attributes of the
    same names.
    """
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
        savings=savings,
        seconds=seconds,
    )


def moved_bytes(graph: Graph) -> int:
    """Returns the bytes that collectives deliver to one device. A `cond` counts as its most expensive branch."""
    total = 0
    for op in graph.ops:
        inside = [moved_bytes(body) for body in op.bodies]
        total += sum(each.size for each in op.traffic)
        total += max(inside) if isinstance(op, ops.Cond) else op.trips * sum(inside)
    return int(total)


def _portable(source: Source) -> Source:
    """Drops the folder from a source line, so that plans made on two machines compare equal."""
    return Source(_basename(source.file), source.line).calling(source.library and _portable(source.library))


_basename = functools.lru_cache(4096)(ntpath.basename)


def _halo_of(op: Op) -> Halo | None:
    """Returns the halo of the grid that an op paints, reads or exchanges, if it has one."""
    return halo if isinstance(halo := getattr(op, "halo", None), Halo) else None


def _served(steps: Sequence[Op]) -> dict[Op, str]:
    """Returns, for each op that the planner added, the name of the user's op that it was added for.

    One equation may have become several ops. The name is that of the next one that can communicate, or else of the
    last.
    """
    own = [op for op in steps if not op.is_auxiliary and op.origin >= 0]
    communicating = [op for op in own if isinstance(op, ops.Fft | ops.Indexing | ops.Annotation) and not op.einsum]
    names, marked, served = (
        {(op.origin, op.source): op.name for op in (*own, *communicating)},
        set(communicating),
        {},
    )
    for op in reversed(steps):
        if op in marked:
            names[op.origin, op.source] = op.name
        elif op.is_auxiliary:
            served[op] = names.get((op.origin, op.source), op.name)
    return served


class _Recorder:
    """Numbers the tensors and ops of a graph in running order, and makes their records."""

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
        """Gives new ids to tensors that are produced at this point, and returns their records."""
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
        self, graph: Graph, parent: int | None, branch: int, trips: int, fused: bool = False
    ) -> list[OpRecord]:
        """Returns the records of a graph's ops. They are `fused` if the graph is inside the body of a launch."""
        records = []
        for op in graph.ops:
            number, inputs, is_launch = next(self.op_ids), self.known(op.inputs), isinstance(op, Launch)
            inside, bodies = [], []
            for index, body in enumerate(op.bodies):
                # A kernel recomputes some tensors that also exist outside it. Their records are restored below.
                outer = {t: self.tensors[t] for each in body.ops for t in each.outputs if t in self.tensors}
                if is_launch:  # A kernel reads its operands where they are, so its body has no inputs of its own.
                    self.tensors |= {t: each for t, each in zip(body.inputs, inputs) if t not in self.tensors}
                taken = inputs if is_launch else self.define(body.inputs)
                inside += self.visit(body, number, index, trips * op.trips, fused or is_launch)
                bodies.append(Body(taken, self.known(body.outputs)))
                self.tensors |= outer
            outputs = self.define(op.outputs)
            halo = _halo_of(op)
            op_record = OpRecord(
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
                is_launch=is_launch,
                parent=parent,
                branch=branch,
                implementation=op.implementation or op.kind,
                implementation_index=int(op.implementation_index),
                chunk_id=int(op.chunk),
                trips=int(trips),
                moved_bytes=int(sum(each.size for each in op.traffic)),
                collectives=int(sum(each.collectives for each in op.traffic)),
                halo=tuple(map(int, halo.widths)) if halo else None,
                replicates=not fused and self.replicates(op),
                note=op.note,
                why=self.reason(op),
                stray_bytes=op.stray_bytes if isinstance(op, StrayExchange) else 0,
                expected_stray_bytes=op.expected_bytes if isinstance(op, StrayExchange) else 0,
            )
            records += [op_record, *inside]
        return records

    def is_replicated(self, tensor: Tensor) -> bool:
        return tensor.layout.replicas > 1 and self.scale.is_reported(tensor.size)

    def replicates(self, op: Op) -> bool:
        if isinstance(op, ops.HaloExchange) and op.halo:
            return op.halo.replicates
        return any(map(self.is_replicated, op.outputs))

    def reason(self, op: Op) -> str:
        """Returns the op's own `reason` if it has one, and otherwise explains the layout of its main tensor."""
        tensors = (*op.outputs, *op.inputs)
        if not tensors:
            return "it has no operands"
        if own := getattr(op, "reason", ""):
            return own
        if is_reshard(op):
            return f"from {op.inputs[0].layout} to {op.output.layout}: {self.why[op.output]}"
        return self.why[max(tensors, key=lambda tensor: (bool(tensor.layout.axes), tensor.size))]
