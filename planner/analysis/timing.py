"""Estimates how long a plan takes, from the same `Work` and `Traffic` that the solver prices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planner.analysis.memory import stored
from planner.comm.costs import Work
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.sharding.mesh import ProcessMesh

# The share of a peak rate that real kernels and collectives reach.
EFFICIENCY = 0.7
# An access at a computed index moves about this many times its own bytes, since memory is read in whole lines.
SCATTERED = 2


def seconds(graph: Graph, mesh: ProcessMesh) -> np.ndarray:
    """Return the seconds spent on arithmetic, on memory and on the links. None is assumed to overlap another."""
    assert mesh.hardware
    flops = sum(_work(op).flops for op in graph.ops)
    touched = sum(_bytes_touched(op, reads) for op, reads in stored(graph))
    traffic = [(op, each) for op in graph.ops for each in op.traffic if each.size]
    sending = sum(each.size * op.remote_share / mesh.bandwidth(each.axes) for op, each in traffic)
    total = np.array([flops / mesh.hardware.flops, touched / mesh.hardware.memory_bandwidth, sending])
    total = total / EFFICIENCY + [0, 0, mesh.hardware.latency * sum(each.collectives for _, each in traffic)]
    for op in graph.ops:
        if inside := [seconds(body, mesh) for body in op.bodies if not isinstance(op, Launch)]:
            total += max(inside, key=sum) if op.runs_one_body else op.trips * sum(inside)
    return total


def _work(op: Op) -> Work:
    work = op.work([tensor.layout for tensor in op.inputs], [tensor.layout for tensor in op.outputs])
    if not isinstance(op, Launch) or not op.bodies:
        return work
    # A kernel does the arithmetic of the ops in its body, but keeps their results in registers.
    inside = [_work(each) for body in op.bodies for each in body.ops]
    flops, scattered = sum(each.flops for each in inside), sum(each.scattered for each in inside)
    return Work(work.read, work.written, flops, scattered)


def _bytes_touched(op: Op, reads: Sequence[Tensor]) -> float:
    """Return the bytes that an op reads and writes. `reads` are the stored tensors behind its operands."""
    work = _work(op)
    touched = work.read + work.written - work.untouched + SCATTERED * work.scattered
    if work.untouched:
        return touched
    # An operand that XLA computes inside the op is not read from memory, but what it is computed from is.
    return touched + sum(x.local_bytes for x in reads) - sum(x.local_bytes for x in op.inputs)
