"""A region's main kernel, which runs all of a device's rows against its own blocks and their halos.

A row with any index past a halo is a stray. It paints nothing here, and what it stores is corrected later. The
kernel can store a *destination* for each row, which says how it will be served:

| Destination | Meaning |
|---|---|
| 0 | The row is not a stray |
| 1 + d | The row is sent to device d, which holds all its cells (see `by_row`) |
| 1 + the number of such devices | No one device holds its cells, so it goes index by index (see `by_index`) |
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel
from planner.kernel.program import Buffer, Coordinate, Paint, Store, Value, flat, index_type
from planner.lower.particles.evaluator import GridAccess, RowEvaluator
from planner.lower.particles.region import Region
from planner.sharding.layout import NOWHERE
from planner.sharding.mesh import Axes

# The name of the store that holds the rows' destinations.
DESTINATIONS = "destinations"


def destination_type(devices: int) -> np.dtype:
    """The narrowest type for the destinations of rows that can go to this many devices."""
    return np.dtype(np.uint8 if devices < 2**8 - 1 else np.uint16 if devices < 2**16 - 1 else np.uint32)


class LocalRows(RowEvaluator):
    """Evaluates a region on the rows of the device that runs the kernel.

    Attributes:
        all_accesses: Every cell that a row reads or paints.
        stores: What a row writes to each result that is not a grid.
        painted: The cells and values that a row paints into each grid.
    """

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.all_accesses: list[GridAccess] = []
        # A stray gets garbage from these reads, since the cell that it wants is on another device.
        self._unreliable: set[Value] = set()
        self.stores: dict[Hashable, Store] = {op.output: self.store(op) for op in region.stored_ops}
        self.painted = {grid: self.writes(puts) for grid, puts in region.painted_grids.items()}
        self.all_accesses += [access for writes in self.painted.values() for access, _ in writes]

    def coordinate(self, stride: int, size: int) -> Value:
        return self.builder.add(Coordinate(index_type(self.region.rows), stride, size))

    def component(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        return self.builder.column(tensor, buffer, before, after)

    def read(self, access: GridAccess) -> Value:
        self.all_accesses.append(access)
        grid = access.op.inputs[0]
        value = self.builder.load(grid, flat(grid), self.offset(access))
        if access.halo.leaky_dims:
            self._unreliable.add(value)
        return value

    def kernel(self, stores_destinations: bool = False, with_dropped: bool = False) -> Kernel:
        """The main kernel. It stores and paints the region's results, and stores the `DESTINATIONS` if asked.

        `with_dropped` is as for `straying_accesses`.
        """
        builder, stores, overwrites = self.builder, dict(self.stores), self.region.overwrites
        if stores_destinations:
            stores[DESTINATIONS] = self.destinations(with_dropped)
        stays = builder.apply("not", builder.any_of(map(self.is_past_halo, self.straying_accesses(with_dropped))))
        paints: dict[Hashable, Paint] = {}
        for grid, writes in self.painted.items():
            cells = ((builder.all_of([stays, access.mask]), self.offset(access)) for access, _ in writes)
            offsets = tuple(builder.where(mask, offset, builder.like(NOWHERE, offset)) for mask, offset in cells)
            how = self.region.painted_grids[grid][0].how
            paints[grid] = Paint(flat(grid), how, offsets, tuple(value for _, value in writes))
        for result, old in overwrites.items():
            # The exchange recomputes a stray's row from its old values, so those must stay in the buffer.
            buffer, values = stores[result]
            olds = (builder.column(old, buffer, *at) for at in np.ndindex(buffer.shape[::2]))
            stores[result] = Store(buffer, tuple(builder.where(stays, *pair) for pair in zip(values, olds)))
        kernel = builder.kernel(self.region.rows, stores, paints)
        aliases = tuple((kernel.operands.index(old), kernel.stores.index(new)) for new, old in overwrites.items())
        return kernel._replace(program=replace(kernel.program, aliases=aliases))

    def safe_overwrites(self, candidates: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Of these pairs of a result and an input, keeps those where a row reads only the part that it writes."""
        kernel = self.kernel()
        operands = list(zip(kernel.operands, kernel.program.operands))
        return {
            result: old
            for result, old in candidates.items()
            if [buffer for name, buffer in operands if name is old] == [self.stores[result].buffer]
        }

    def straying_accesses(self, with_dropped: bool = False) -> list[GridAccess]:
        """The accesses that can make a row a stray.

        An index that a put drops, because it is out of bounds, normally does not. It counts `with_dropped`, which
        can give a paint the same strays as a read at the same positions, so that the two share a route.
        """
        accesses = [access for access in self.all_accesses if access.halo.leaky_dims]
        return [access._replace(mask=access.is_real) for access in accesses] if with_dropped else accesses

    @cached_property
    def axes_by_dim(self) -> tuple[Axes, ...]:
        """The mesh axes over which strays are sent by row, for each grid dimension along which they can stray.

        Empty if an index depends on a value that the row reads from such a grid, or if its grids are sharded
        differently. All strays then go index by index.
        """
        accesses = self.straying_accesses()
        sharded = [access for access in self.all_accesses if access.halo.layout.axes]
        index_steps = self.builder.needed(value for access in sharded for value in (*access.cell, access.mask))
        if len({access.halo.axes for access in accesses}) != 1 or not self._unreliable.isdisjoint(index_steps):
            return ()
        return tuple(map(accesses[0].halo.layout.axes_of, accesses[0].halo.leaky_dims))

    @cached_property
    def can_go_by_index(self) -> bool:
        """Whether a row may have cells that no one device holds."""
        accesses = self.straying_accesses()
        cells = {(each.halo, *(each.cell[dim] for dim in each.halo.leaky_dims)) for each in accesses}
        return not self.axes_by_dim or len(cells) > 1

    def destinations(self, with_dropped: bool) -> Store:
        """The store of each row's destination."""
        builder, accesses = self.builder, self.straying_accesses(with_dropped)
        dtype = destination_type(self.region.mesh.parts([axis for axes in self.axes_by_dim for axis in axes]))
        code = builder.literal(1, np.int32)
        if self.axes_by_dim:
            owner, devices, holds_all = self._owner(accesses)
            code = builder.where(holds_all, builder.by("add", owner, 1), builder.like(devices + 1, owner))
        code = builder.where(builder.any_of(map(self.is_past_halo, accesses)), code, builder.like(0, code))
        return Store(Buffer(dtype, (1, self.region.rows, 1)), (builder.convert(code, dtype),))

    def _owner(self, accesses: Sequence[GridAccess]) -> tuple[Value, int, Value]:
        """Chooses the device whose block has the row's middle cell.

        Returns that device's number, how many devices there are to choose from, and whether its block and halo
        hold all the row's other cells too.
        """
        builder, halo, mesh = self.builder, accesses[0].halo, self.region.mesh
        owners: dict[Axes, Value] = {}
        for dim in halo.leaky_dims:
            cells = list(dict.fromkeys(each.cell[dim] for each in accesses if each.halo == halo))
            owner = builder.by("div", cells[len(cells) // 2], halo.layout.local_shape[dim])
            owners[halo.layout.axes_of(dim)] = builder.convert(owner, np.int32)

        def owner_position(axes: Axes) -> Value:
            """Along the mesh axes over which strays are not sent, the owner is where this device is."""
            if axes in owners:
                return owners[axes]
            digits = {axis: builder.position((axis,)) for axis in axes}
            for sent, owner in owners.items():
                for i, axis in enumerate(sent):
                    stride = mesh.parts(sent[i + 1 :])
                    digits[axis] = builder.digit(owner, stride, mesh.shape[axis], mesh.parts(sent))
            return builder.offset([digits[axis] for axis in axes], tuple(mesh.shape[axis] for axis in axes))

        shape = tuple(map(mesh.parts, owners))
        misses = builder.any_of(
            self.is_past_halo(each, owner_position) for each in accesses if self.can_go_by_index
        )
        return builder.offset(list(owners.values()), shape), math.prod(shape), builder.apply("not", misses)
