"""Finds the large tensors that several devices hold copies of, and reports the cause of each, not its
consequences.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import networkx as nx

from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Source, Tensor
from planner.sharding.layout import Shape
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale
from planner.solver.strategies import strategy_of
from planner.words import in_bytes

REPLICATED_OP = "replicated-op"


def replication(planned: Graph, scale: Scale, mesh: ProcessMesh) -> list[Finding]:
    """Return the warnings about replication in a planned graph."""
    return list(_ReplicationSearch(planned, scale, mesh).findings()) if mesh.size > 1 else []


class _ReplicationSearch:
    """Groups the replicated tensors that are connected by ops, and gives one explanation for each group.

    The likeliest causes are tried first: ops without a rule, annotations, arguments and results, and then other
    ops.
    """

    def __init__(self, graph: Graph, scale: Scale, mesh: ProcessMesh) -> None:
        self.graph, self.scale, self.mesh = graph, scale, mesh
        self.trips = dict(graph.walk())
        self.producers = {tensor: op for op in self.trips for tensor in op.outputs}
        self.groups = nx.utils.UnionFind()
        self.explained: set[Tensor] = set()
        for op in self.trips:
            ports = (tensor for body in op.bodies for tensor in (*body.inputs, *body.outputs))
            if copies := self.replicated([*op.inputs, *op.outputs, *ports]):
                self.groups.union(*copies)

    def replicated(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Return those of the tensors that are replicated and large enough to report."""
        return [t for t in dict.fromkeys(tensors) if self.scale.is_reported(t.size) and t.layout.replicas > 1]

    def claim_unexplained(self, tensors: Iterable[Tensor]) -> bool:
        """Mark the groups of these tensors as explained, and return whether any was not yet."""
        groups = {self.groups[tensor] for tensor in self.replicated(tensors)}
        news = not groups <= self.explained
        self.explained |= groups
        return news

    def gathered(self, op: Op) -> int:
        """Return the bytes that each device receives in order to have the op's operands whole."""
        size = 0
        for tensor in dict.fromkeys(op.inputs):
            while (
                (step := self.producers.get(tensor))
                and isinstance(step, ops.Reshard)
                and step.name != "all_reduce"
            ):
                (tensor,) = step.inputs
                size += 0 if self.scale.is_small(tensor.size) else sum(each.size for each in step.traffic)
        return size

    def findings(self) -> Iterator[Finding]:
        whole = [op for op in self.trips if strategy_of(op).runs_whole]
        without_rule = [op for op in whole if not op.can_split and (self.is_large(op) or self.gathered(op))]
        for op in without_rule:
            self.claim_unexplained([*op.inputs, *op.outputs])
        yield from self.annotations()
        yield from self.boundaries()
        yield from self.halos()
        # If an op that needs no whole dimension runs whole, some other op is the cause.
        suspects = sorted(
            (op for op in whole if self.is_large(op) and not strategy_of(op).splits_every_dimension),
            key=self.gathered,
            reverse=True,
        )
        causes = [op for op in suspects if self.claim_unexplained([*op.inputs, *op.outputs])]
        by_line: dict[tuple[Source, str], list[Op]] = {}
        for op in (*without_rule, *causes):
            by_line.setdefault((op.source, op.name), []).append(op)
        yield from map(self.replicated_op, by_line.values())
        for op in sorted(self.trips, key=lambda op: isinstance(op, ops.Reshard) or bool(op.bodies)):
            if self.claim_unexplained(tensors := [*op.inputs, *op.outputs]):
                tensor = max(self.replicated(tensors), key=lambda each: each.local_bytes)
                message = f"{op.name} works on {tensor} in layout {tensor.layout}: {self.waste(tensor)}."
                remedy = "Keep the array small, or give it a dimension that this op does not work along."
                yield Finding("warning", "replicated-tensor", op.source, message, remedy)

    def is_large(self, op: Op) -> bool:
        return any(self.scale.is_large(tensor.size) for tensor in (*op.inputs, *op.outputs))

    def waste(self, tensor: Tensor) -> str:
        held, share = in_bytes(tensor.local_bytes), in_bytes(tensor.nbytes / self.mesh.size)
        return f"{tensor.layout.replicas} devices each hold the same {held} rather than {share}"

    def replicated_op(self, alike: Sequence[Op]) -> Finding:
        """Return one finding for the ops of one name on one line that run whole."""
        op = max(alike, key=lambda each: sum(tensor.nbytes for tensor in (*each.inputs, *each.outputs)))
        tensors = dict.fromkeys([*op.inputs, *op.outputs])
        largest = max(tensors, key=lambda tensor: tensor.nbytes)
        reason = (
            "has no rule for these operands" if isinstance(op, ops.Bind) and not op.labels else "cannot be split"
        )
        message = f"{op.name} {reason}, so it runs whole on every device, on {largest}: each holds "
        message += in_bytes(sum(tensor.nbytes for tensor in tensors))
        if moved := sum(self.gathered(each) for each in alike):
            message += f" and gathers {in_bytes(moved)}"
        if (trips := self.trips[op]) > 1:
            message += f", in a loop of {trips} iterations"
        remedy = "Use ops that have rules, shrink the array first, or declare an operator that runs on each block."
        return Finding("warning", REPLICATED_OP, op.source, f"{message}.", remedy)

    def annotations(self) -> Iterator[Finding]:
        for op in self.trips:
            if isinstance(op, ops.Annotation) and self.replicated(op.outputs):
                self.claim_unexplained(op.outputs)
                tensor = op.output
                idle = self.mesh.names(axis for axis in self.mesh.live_axes if axis not in tensor.layout.axes)
                message = f"{op.name} puts {tensor} in layout {tensor.layout}: {self.waste(tensor)}."
                remedy = f"Split a dimension over {' and '.join(map(repr, idle))}, or leave it to the planner."
                yield Finding("warning", "annotation-replicates", op.source, message, remedy)

    def halos(self) -> Iterator[Finding]:
        by_line = {
            op.source: op.halo
            for op in self.trips
            if isinstance(op, ops.HaloExchange) and op.halo and op.halo.replicates
        }
        for source, halo in by_line.items():
            shape, widths = ("×".join(map(str, each)) for each in (halo.layout.shape, halo.widths))
            message = f"With its halo of {widths} cells, each device holds the whole grid of {shape}."
            remedy = "Pass a narrower halo=, or a reach=: particles that pass the halo are still right."
            yield Finding("warning", "replicated-tensor", source, message, remedy)

    def boundaries(self) -> Iterator[Finding]:
        """Yield the findings for arguments and results that are replicated."""
        by_type: dict[str, list[Tensor]] = {}
        for tensor in self.replicated([*self.graph.inputs, *self.graph.outputs]):
            if self.claim_unexplained([tensor]) or not divides(self.mesh, tensor.shape):
                by_type.setdefault(str(tensor), []).append(tensor)
        for tensors in by_type.values():
            tensor = tensors[0]
            users = (op.source for op in self.trips if not set(tensors).isdisjoint([*op.inputs, *op.outputs]))
            source = next((source for source in users if source.file), Source())
            subject = f"{tensor} {'enters' if tensor in self.graph.inputs else 'leaves'} the program"
            if divides(self.mesh, tensor.shape):
                message = f"{subject} in layout {tensor.layout}: {self.waste(tensor)}."
                remedy = "Use every axis of the mesh."
                if not self.scale.is_large(tensor.size):
                    remedy = "The planner favours the far larger arrays beside it. Give it a spec to split it."
                yield Finding("warning", "replicated-tensor", source, message, remedy)
                continue
            message = (
                f"{subject} in equal blocks, but the mesh {self.mesh} does not divide it: {self.waste(tensor)}."
            )
            longest, sizes = max(tensor.shape), " and ".join(map(str, nearest_sizes(self.mesh, tensor.shape)))
            remedy = (
                'Pass uneven="pad" to parallelize and call it outside jit and grad: it then stays split, and a '
                f"result is an autopm.Padded. Or resize it. In place of {longest}, the nearest sizes that divide "
                f"are {sizes}."
            )
            yield Finding("warning", "indivisible-boundary", source, message, remedy)


def divides(mesh: ProcessMesh, shape: Shape) -> bool:
    """Return whether the mesh axes can be assigned to the dimensions in a way that makes all blocks equal."""
    rests = {shape}
    for parts in mesh.shape:
        rests = {
            (*rest[:dim], size // parts, *rest[dim + 1 :])
            for rest in rests
            for dim, size in enumerate(rest)
            if size % parts == 0
        }
    return bool(rests)


def nearest_sizes(mesh: ProcessMesh, shape: Shape) -> list[int]:
    """Return the nearest sizes of the longest dimensions that the mesh divides, one below and one above."""
    longest, live = max(shape), mesh.live_axes
    steps = {mesh.parts(axes) for count in range(len(live)) for axes in itertools.combinations(live, count + 1)}
    near = {(longest // step + up) * step for step in steps for up in (0, 1)}
    fitting = sorted(
        n for n in near if n and divides(mesh, tuple(n if size == longest else size for size in shape))
    )
    return [n for n in fitting if n < longest][-1:] + [n for n in fitting if n > longest][:1]
