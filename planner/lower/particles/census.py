"""The kernel behind `profile`: it counts a region's indices, and changes nothing."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from planner.ir import ops
from planner.kernel.builder import Kernel
from planner.kernel.program import Buffer, Paint, Value
from planner.lower.particles.home import HomeRows
from planner.lower.particles.region import Region, halo_of
from planner.lower.particles.rows import NOWHERE, Visit

COUNT = np.dtype(np.int64)


def census_kernel(region: Region) -> Kernel:
    """For each take and put it paints four grids that start at zero.

    `(op, "strays")` counts the indices past the halo, `(op, "load")` those that each device serves.
    `(op, "reach")` has the furthest distance from the block along each dimension, and
    `(op, "distance")` the sum of them all.
    """
    rows, paints = HomeRows(region), dict[Hashable, Paint]()
    builder = rows.builder

    def paint(size: int, how: str, entries: list[tuple[Value, Value, Value]]) -> Paint:
        offsets = tuple(builder.where(mask, at, builder.like(NOWHERE, at)) for mask, at, _ in entries)
        return Paint(
            Buffer(COUNT, (size,)), how, offsets, tuple(builder.convert(value, COUNT) for *_, value in entries)
        )

    zero, one = builder.literal(0, np.int32), builder.literal(1, COUNT)
    for op in (
        op for op in region.bodies[0].ops if isinstance(op, ops.Indexing) and not isinstance(op, ops.Lookup)
    ):
        halo, visits = halo_of(op), [visit for visit in rows.seen if visit.op is op]
        distances = [
            (each.mask, builder.like(dim, zero), _distance(rows, each, dim))
            for each in visits
            for dim in halo.routed_dims
        ]
        paints[op, "strays"] = paint(1, "sum", [(rows.escapes(visit), zero, one) for visit in visits])
        paints[op, "load"] = paint(
            halo.layout.mesh.size, "sum", [(each.mask, _server(rows, each), one) for each in visits]
        )
        paints[op, "reach"] = paint(len(halo.widths), "max", distances)
        paints[op, "distance"] = paint(len(halo.widths), "sum", distances)
    return builder.kernel(region.rows, {}, {name: each for name, each in paints.items() if each.offsets})


def _distance(rows: HomeRows, visit: Visit, dim: int) -> Value:
    """From the block, the shorter way around the periodic box."""
    builder, layout = rows.builder, visit.halo.layout
    ahead = rows.ahead(visit.cell[dim], visit.halo, dim, 0)
    beyond = builder.by("add", ahead, 1 - layout.local_shape[dim])
    return builder.by(
        "max", builder.apply("min", beyond, builder.apply("sub", builder.like(layout.shape[dim], ahead), ahead)), 0
    )


def _server(rows: HomeRows, visit: Visit) -> Value:
    """The device that serves an index: its owner if it strayed, else this one."""
    builder, layout = rows.builder, visit.halo.layout
    mesh, strayed = layout.mesh, rows.escapes(visit)
    place = [builder.position((axis,)) for axis in range(mesh.ndim)]
    for dim in visit.halo.routed_dims:
        owner = builder.convert(builder.by("div", visit.cell[dim], layout.local_shape[dim]), np.int32)
        for axis in reversed(layout.axes_of(dim)):
            place[axis] = builder.where(strayed, builder.by("rem", owner, mesh.shape[axis]), place[axis])
            owner = builder.by("div", owner, mesh.shape[axis])
    return builder.offset(place, mesh.shape)
