"""The kernels behind `profile`. Each counts the indices of one region, and changes nothing."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph
from planner.kernel.builder import Kernel
from planner.kernel.program import Buffer, Paint, Value
from planner.lower.particles.evaluator import GridAccess
from planner.lower.particles.local_rows import LocalRows
from planner.lower.particles.region import Region, halo_of
from planner.lower.particles.strays import StrayExchange
from planner.sharding.layout import NOWHERE

COUNT = np.dtype(np.int64)
HOST = "host"


def counting_kernels(graph: Graph) -> dict[Region, Kernel]:
    """For each region, a kernel that takes the region's inputs and paints counters that start at zero.

    Each take and put has up to four:

    | Name | Holds |
    |---|---|
    | `(op, "strays")` | The number of indices past the halo |
    | `(op, "load")` | For each device, the number of indices that it serves |
    | `(op, "reach")` | For each dimension, the furthest distance of an index from the block |
    | `(op, "distance")` | For each dimension, the sum of those distances |

    If devices may borrow blocks, the kernel also takes the number of the `HOST` whose block this device has.
    """
    borrowing = {op.region.bodies for op, _ in graph.walk() if isinstance(op, StrayExchange) and op.has_loans}
    return {op: _counting_kernel(op, op.bodies in borrowing) for op, _ in graph.walk() if isinstance(op, Region)}


def _counting_kernel(region: Region, may_borrow: bool) -> Kernel:
    rows, paints = LocalRows(region), dict[Hashable, Paint]()
    builder = rows.builder

    def counter(size: int, how: str, entries: list[tuple[Value, Value, Value]]) -> Paint:
        """Each entry is a mask, a position in the counter, and the value to combine there."""
        offsets = tuple(builder.where(mask, at, builder.like(NOWHERE, at)) for mask, at, _ in entries)
        values = tuple(builder.convert(value, COUNT) for *_, value in entries)
        return Paint(Buffer(COUNT, (size,)), how, offsets, values)

    zero, one = builder.literal(0, np.int32), builder.literal(1, COUNT)
    is_sent = builder.literal(True, bool)
    if may_borrow:
        (destination,), host = (
            rows.destinations(False).values,
            builder.load(HOST, Buffer(np.dtype(np.int32), (1,)), zero),
        )
        is_sent = builder.apply("ne", builder.convert(destination, np.int32), builder.by("add", host, 1))
    for op in region.bodies[0].ops:
        if not isinstance(op, ops.Indexing) or isinstance(op, ops.Lookup):
            continue
        halo, accesses = halo_of(op), [access for access in rows.all_accesses if access.op is op]
        distances = [
            (each.mask, builder.like(dim, zero), _distance(rows, each, dim))
            for each in accesses
            for dim in halo.routed_dims
        ]
        servers = [(each.mask, _server(rows, each, is_sent), one) for each in accesses]
        paints[op, "strays"] = counter(1, "sum", [(rows.is_past_halo(each), zero, one) for each in accesses])
        paints[op, "load"] = counter(halo.layout.mesh.size, "sum", servers)
        paints[op, "reach"] = counter(len(halo.widths), "max", distances)
        paints[op, "distance"] = counter(len(halo.widths), "sum", distances)
    return builder.kernel(region.rows, {}, {name: each for name, each in paints.items() if each.offsets})


def _distance(rows: LocalRows, access: GridAccess, dim: int) -> Value:
    """How many cells the index is outside this device's block, going the shorter way around the periodic box."""
    builder, layout = rows.builder, access.halo.layout
    from_start = rows.relative_index(access.cell[dim], access.halo, dim, 0)
    after = builder.by("add", from_start, 1 - layout.local_shape[dim])
    before = builder.apply("sub", builder.like(layout.shape[dim], from_start), from_start)
    return builder.by("max", builder.apply("min", after, before), 0)


def _server(rows: LocalRows, access: GridAccess, is_sent: Value) -> Value:
    """The number of the device that serves an index: its owner if it strays and is sent, or else this one."""
    builder, layout = rows.builder, access.halo.layout
    mesh, is_stray = layout.mesh, builder.all_of([is_sent, rows.is_past_halo(access)])
    position = [builder.position((axis,)) for axis in range(mesh.ndim)]
    for dim in access.halo.routed_dims:
        owner = builder.convert(builder.by("div", access.cell[dim], layout.local_shape[dim]), np.int32)
        for axis in reversed(layout.axes_of(dim)):
            position[axis] = builder.where(is_stray, builder.by("rem", owner, mesh.shape[axis]), position[axis])
            owner = builder.by("div", owner, mesh.shape[axis])
    return builder.offset(position, mesh.shape)
