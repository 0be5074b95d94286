"""The kernels by which a stray travels once, as a row, to the device that holds its cells.

The row's program is cut twice where it is narrowest. For a CIC read, `pack` gives the position, `serve` the
force there, and `finish` puts that in the row's place.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from planner.comm.parcels import Rounds
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel, Position, Table, written
from planner.kernel.program import Buffer, Load, Paint, Store, Value, operands_of
from planner.lower.particles.cuts import narrowest_cut
from planner.lower.particles.listed import ListedRows
from planner.lower.particles.region import Region
from planner.lower.particles.rows import Visit, flat

# The operand that says, for each group of slots, how many rows have come in it.
ARRIVED = "arrived"


class Trip(NamedTuple):
    """What `pack` stores is sent out, and what `serve` stores is sent back."""

    pack: Kernel
    serve: Kernel
    finish: Kernel

    @property
    def parcels(self) -> list[Buffer]:
        return [store.buffer for kernel in (self.pack, self.serve) for store in kernel.program.stores]

    @property
    def row_bytes(self) -> int:
        """There and back."""
        return sum(buffer.shape[2] * buffer.dtype.itemsize for buffer in self.parcels)


def trip_of(region: Region, rounds: Rounds) -> Trip:
    return _TravellingRows(region, rounds).trip()


class _TravellingRows(ListedRows):
    def __init__(self, region: Region, rounds: Rounds) -> None:
        super().__init__(region, rounds.groups, rounds.group)
        self.axes, self.abroad = set(rounds.axes), functools.partial(self.builder.position, is_abroad=True)
        self.has_arrived = self.is_among(ARRIVED)
        self.reads: dict[Value, None] = {}
        self.at_home, self.painted = self.results_in_place(), dict[Hashable, Paint]()
        for grid, puts in region.chains.items():
            visits, values = zip(*(writes := self.writes(puts)))
            if visits[0].halo.leaky_dims:
                places = (self.only_if([self.has_arrived, v.mask], self.offset(v, self.abroad)) for v in visits)
                self.painted[grid] = Paint(flat(grid), puts[0].how, tuple(places), values)
            else:
                self.at_home[grid] = self.paint_at_home(grid, writes)
        self.homebound, self.foreign = self._sides()

    def read(self, visit: Visit) -> Value:
        grid, is_leaky = visit.op.inputs[0], bool(visit.halo.leaky_dims)
        value = self.builder.load(grid, flat(grid), self.offset(visit, self.abroad if is_leaky else None))
        if is_leaky:
            self.reads[value] = None
        return value

    def _sides(self) -> tuple[set[Value], set[Value]]:
        """The values that only the row's home can load, and all that depend on the device that it travels to."""
        names, homebound, foreign = self.builder.operand_names, set[Value](), set[Value]()
        for value, step in enumerate(self.builder.steps):
            name = names[step.operand] if isinstance(step, Load) else None
            is_visited = name == ARRIVED or (isinstance(name, Position) and name.is_abroad) or value in self.reads
            if is_visited or not foreign.isdisjoint(operands_of(step)):
                foreign.add(value)
            is_everywhere = isinstance(name, Table) or (
                isinstance(name, Tensor) and self.axes.isdisjoint(name.layout.axes)
            )
            if isinstance(step, Load) and not is_visited and not is_everywhere:
                homebound.add(value)
        return homebound, foreign

    def _outward(self, served: Iterable[Value]) -> list[Value]:
        """The fewest of the home's values from which these can be worked out abroad."""
        return narrowest_cut(self.builder, self.homebound, list(served), lambda value: value not in self.foreign)

    def _follow(self, given: Collection[Value]) -> set[Value]:
        """The values that can be worked out abroad from these."""
        known = set(given)
        for value, step in enumerate(self.builder.steps):
            if value not in self.homebound and known.issuperset(operands_of(step)):
                known.add(value)
        return known

    def _cuts(self, served: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """What goes out and what comes back, if no more goes out than the `served` values need."""
        painted, possible = written((), self.painted.values()), self._follow(self._outward(served))
        back = narrowest_cut(self.builder, self.reads, written((), self.at_home.values()), possible.__contains__)
        return self._outward([*painted, *back]), back

    def _parcels(self, way: str, values: Sequence[Value]) -> tuple[dict[Hashable, Store], dict[Value, Value]]:
        """A store for the values of each type, and the columns that hold them when they have arrived."""
        stores: dict[Hashable, Store] = {}
        columns: dict[Value, Value] = {}
        for dtype in dict.fromkeys(map(self.builder.dtype, values)):
            own = tuple(value for value in values if self.builder.dtype(value) == dtype)
            stores[way, dtype] = Store(buffer := Buffer(dtype, (1, self.slots, len(own))), own)
            columns |= {value: self.builder.column((way, dtype), buffer, 0, at) for at, value in enumerate(own)}
        return stores, columns

    def trip(self) -> Trip:
        builder, least = self.builder, [*written((), self.painted.values()), *self.reads]
        further = [value for value in builder.needed(written((), self.at_home.values())) if value in self.foreign]
        out, back = min(
            map(self._cuts, (least, [*least, *further]) if self.reads else (least,)),
            key=lambda cuts: sum(builder.dtype(value).itemsize for cut in cuts for value in cut),
        )
        (sent, received), (answers, returned) = self._parcels("out", out), self._parcels("back", back)
        return Trip(
            builder.kernel(self.slots, sent, {}, guard=self.active),
            builder.kernel(self.slots, answers, self.painted, received, self.has_arrived),
            builder.kernel(self.slots, {}, self.at_home, returned, self.active),
        )
