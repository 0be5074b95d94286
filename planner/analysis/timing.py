"""How long a plan takes: the traffic and the bytes that the solver prices, at the hardware's rates."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from planner.analysis.memory import stored
from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.kernel.launch import Launch
from planner.sharding.mesh import ProcessMesh

# The share of a peak rate that real kernels and collectives reach.
EFFICIENCY = 0.7
# A read at a computed index moves so many times its bytes, and a paint twice that.
SCATTERED = 2


def seconds(graph: Graph, mesh: ProcessMesh) -> np.ndarray:
    """Of compute, memory and links. They add up: nothing is taken to overlap."""
    assert mesh.hardware
    touched = sum(_bytes(op, (tensor.local_bytes for tensor in reads)) for op, reads in stored(graph))
    traffic = [(op, each) for op in graph.ops for each in op.traffic if each.size]
    sending = sum(each.size * _leaving(op, mesh) / mesh.bandwidth(each.axes) for op, each in traffic)
    total = np.array(
        [sum(map(_flops, graph.ops)) / mesh.hardware.flops, touched / mesh.hardware.memory_bandwidth, sending]
    )
    total = total / EFFICIENCY + [0, 0, mesh.hardware.latency * sum(each.collectives for _, each in traffic)]
    for op in graph.ops:
        if inside := [seconds(body, mesh) for body in op.bodies if not isinstance(op, Launch)]:
            total += max(inside, key=sum) if isinstance(op, ops.Cond) else op.trips * sum(inside)
    return total


def _leaving(op: Op, mesh: ProcessMesh) -> float:
    """Of what an all-to-all or an all-gather gives a device, it had its own part already."""
    is_shared = isinstance(op, ops.Reshard) and op.step.kind in ("all_to_all", "all_gather")
    return 1 - 1 / mesh.parts(op.step.axes) if isinstance(op, ops.Reshard) and is_shared else 1


def _flops(op: Op) -> float:
    size = max((tensor.layout.local_size for tensor in (*op.inputs, *op.outputs)), default=0)
    match op:
        case Launch():
            return sum(map(_flops, op.bodies[0].ops))
        case ops.Fft():
            points = math.prod(max(op.inputs[0].shape[axis], op.output.shape[axis]) for axis in op.axes)
            return (2.5 if "r" in op.transform else 5) * size * math.log2(max(points, 1))
        case ops.Dot():
            return (
                2
                * op.output.layout.local_size
                * math.prod(op.inputs[0].layout.local_shape[d] for d in op.contracted[0])
            )
        case ops.Indexing():
            return op.rows.layout.local_size
    return size * isinstance(op, ops.Elementwise | ops.Reduce)


def _bytes(op: Op, read: Iterable[int]) -> float:
    """Read and written."""
    plain = sum(read) + sum(tensor.local_bytes for tensor in op.outputs)
    match op:
        case Launch():
            visits = (
                each
                for each in op.bodies[0].ops
                if isinstance(each, ops.Indexing) and not isinstance(each, ops.Lookup)
            )
            return plain + SCATTERED * sum(
                each.rows.local_bytes * (1 + isinstance(each, ops.Put)) for each in visits
            )
        case ops.Fft():
            return plain * len(op.axes) + 2 * op.scratch_bytes()
        case ops.Reshard():
            return 2 * plain
        case ops.DynamicSlice():
            return 2 * op.output.local_bytes
        case ops.DynamicUpdateSlice():
            return 2 * op.inputs[1].local_bytes
        case ops.Scan():
            return 2 * sum(tensor.local_bytes for tensor in (*op.inputs[op.carries :], *op.outputs[op.carries :]))
    return 0 if op.bodies or op.is_passive or op.works_in_place else plain
