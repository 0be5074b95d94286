"""The kernel that runs all of a device's rows against its blocks and their halos.

A row with any index past a halo is a stray. It paints nothing here, and its *destination* says who does it again:
0 for a row that stays, 1 + d for one that travels to device d, and one more than any of those for a
*scattered* row, whose cells no one device has.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel
from planner.kernel.program import Buffer, Coordinate, Paint, Store, Value, index_type
from planner.lower.particles.region import Region
from planner.lower.particles.rows import NOWHERE, Rows, Visit, flat
from planner.sharding.mesh import Axes

DESTINATIONS = "destinations"


def destination_type(parts: int) -> np.dtype:
    return np.dtype(np.uint8 if parts < 2**8 - 1 else np.uint16 if parts < 2**16 - 1 else np.uint32)


class HomeRows(Rows):
    """Evaluates the region. `seen` has every visit to a grid."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.seen: list[Visit] = []
        self._unsure: set[Value] = set()  # what a stray reads here is not what the grid holds
        self.stores: dict[Hashable, Store] = {sink.output: self.store(sink) for sink in region.sinks}
        self.painted = {grid: self.writes(puts) for grid, puts in region.chains.items()}
        self.seen += [visit for writes in self.painted.values() for visit, _ in writes]

    def coordinate(self, stride: int, size: int) -> Value:
        return self.builder.add(Coordinate(index_type(self.region.rows), stride, size))

    def own(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        return self.builder.column(tensor, buffer, before, after)

    def read(self, visit: Visit) -> Value:
        self.seen.append(visit)
        grid = visit.op.inputs[0]
        value = self.builder.load(grid, flat(grid), self.offset(visit))
        if visit.halo.leaky_dims:
            self._unsure.add(value)
        return value

    def kernel(self, gives_destinations: bool = False, routes_dropped: bool = False) -> Kernel:
        """It stores and paints the region's results, and stores the `DESTINATIONS` if it is to give them."""
        builder, stores = self.builder, dict(self.stores)
        if gives_destinations:
            stores[DESTINATIONS] = self.destinations(routes_dropped)
        stays = builder.apply("not", builder.any_of(map(self.escapes, self.leaky(routes_dropped))))
        paints: dict[Hashable, Paint] = {}
        for grid, writes in self.painted.items():
            places = ((builder.all_of([stays, visit.mask]), self.offset(visit)) for visit, _ in writes)
            offsets = tuple(builder.where(mask, offset, builder.like(NOWHERE, offset)) for mask, offset in places)
            how = self.region.chains[grid][0].how
            paints[grid] = Paint(flat(grid), how, offsets, tuple(value for _, value in writes))
        return builder.kernel(self.region.rows, stores, paints)

    def leaky(self, with_dropped: bool = False) -> list[Visit]:
        """The visits that can stray. A put's that are out of bounds count only `with_dropped`."""
        visits = [visit for visit in self.seen if visit.halo.leaky_dims]
        return [visit._replace(mask=visit.is_real) for visit in visits] if with_dropped else visits

    @cached_property
    def rings(self) -> tuple[Axes, ...]:
        """Along which a row travels: none if where it goes depends on what it reads, or its grids lie unlike."""
        visits = self.leaky()
        split = [visit for visit in self.seen if visit.halo.layout.axes]
        places = self.builder.needed(value for visit in split for value in (*visit.cell, visit.mask))
        if len({visit.halo.axes for visit in visits}) != 1 or not self._unsure.isdisjoint(places):
            return ()
        return tuple(map(visits[0].halo.layout.axes_of, visits[0].halo.leaky_dims))

    def destinations(self, with_dropped: bool) -> Store:
        builder, visits = self.builder, self.leaky(with_dropped)
        dtype = destination_type(self.region.mesh.parts([axis for ring in self.rings for axis in ring]))
        code = builder.literal(1, np.int32)
        if self.rings:
            owner, parts, fits = self._owner(visits)
            code = builder.where(fits, builder.by("add", owner, 1), builder.like(parts + 1, owner))
        code = builder.where(builder.any_of(map(self.escapes, visits)), code, builder.like(0, code))
        return Store(Buffer(dtype, (1, self.region.rows, 1)), (builder.convert(code, dtype),))

    @cached_property
    def can_scatter(self) -> bool:
        """Whether a row may have cells that no one device holds."""
        cells = {(each.halo, *(each.cell[dim] for dim in each.halo.leaky_dims)) for each in self.leaky()}
        return not self.rings or len(cells) > 1

    def _owner(self, visits: Sequence[Visit]) -> tuple[Value, int, Value]:
        """The device with the row's middle cell, among how many, and whether its halo holds all the others."""
        builder, halo, mesh = self.builder, visits[0].halo, self.region.mesh
        owners: dict[Axes, Value] = {}
        for dim in halo.leaky_dims:
            cells = list(dict.fromkeys(each.cell[dim] for each in visits if each.halo == halo))
            owner = builder.by("div", cells[len(cells) // 2], halo.layout.local_shape[dim])
            owners[halo.layout.axes_of(dim)] = builder.convert(owner, np.int32)

        def place(axes: Axes) -> Value:
            if axes in owners:
                return owners[axes]
            digits = {axis: builder.position((axis,)) for axis in axes}
            for ring, owner in owners.items():
                for i, axis in enumerate(ring):
                    digits[axis] = builder.digit(
                        owner, mesh.parts(ring[i + 1 :]), mesh.shape[axis], mesh.parts(ring)
                    )
            return builder.offset([digits[axis] for axis in axes], tuple(mesh.shape[axis] for axis in axes))

        sides = tuple(map(mesh.parts, owners))
        misses = builder.any_of(self.escapes(visit, place) for visit in visits if self.can_scatter)
        return builder.offset(list(owners.values()), sides), int(np.prod(sides)), builder.apply("not", misses)
