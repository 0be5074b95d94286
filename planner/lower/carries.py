"""Lets a particle region update a loop's carries in place."""

from __future__ import annotations

from typing import TypeGuard

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.ops.reordering import MovesRows
from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.lower.particles.local_rows import LocalRows
from planner.lower.particles.region import Region
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def update_carries_in_place(graph: Graph, context: Context) -> Graph:
    """A region that reads a loop's carry and computes its next value writes that value over the old one.

    Otherwise both values exist while the kernel runs, and XLA copies the new one into the carry afterwards. In
    `pos, vel = pos + dt * vel, vel + dt * force(pos)` this saves two copies in each iteration, and their memory.

    Exact: a carry is overwritten only if each row reads nothing of it but its own row, and no later op reads it.
    """
    updated = []
    for op in graph.ops:
        if op.bodies and not isinstance(op, Launch):
            bodies = [update_carries_in_place(body, context) for body in op.bodies]
            if isinstance(op, ops.Loop):
                bodies[-1] = _with_carries_in_place(bodies[-1], op.carries)
            op = op.but(bodies=tuple(bodies))
        updated.append(op)
    return Graph(graph.inputs, tuple(updated), graph.outputs)


def _with_carries_in_place(body: Graph, carries: int) -> Graph:
    last_readers: dict[Tensor, Op | None] = {tensor: op for op in body.ops for tensor in op.reads}
    last_readers.update(dict.fromkeys(body.outputs))

    # A sort works in place, so its results are in the buffers of the carries that it sorts.
    sorted_as = {old: new for op in body.ops if isinstance(op, MovesRows) for old, new in zip(op.arrays, op.moved)}
    olds = [sorted_as.get(old, old) for old in body.inputs[:carries]]

    def in_place(region: Region) -> Region:
        candidates = {
            new: old
            for old, new in zip(olds, body.outputs)
            if new in region.results and last_readers.get(old) is region
        }
        return region.but(overwrites=LocalRows(region).safe_overwrites(candidates)) if candidates else region

    return Graph(body.inputs, tuple(in_place(op) if _can_overwrite(op) else op for op in body.ops), body.outputs)


def _can_overwrite(op: Op) -> TypeGuard[Region]:
    """Only generated kernels write in place, and not if they paint: a CPU's threads then read each row twice."""
    return isinstance(op, Region) and op.is_native and not op.painted_grids
