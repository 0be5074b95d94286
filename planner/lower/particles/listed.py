"""Rows that a kernel finds by their numbers in a list, as it does strays."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from planner.ir.tensor import Tensor
from planner.kernel.program import Buffer, Coordinate, Paint, Store, Value, index_type
from planner.lower.particles.region import Region
from planner.lower.particles.rows import NOWHERE, Rows, Visit, flat

# Operands: the strays' numbers; and for each group of slots, where in these it starts and how many it has.
ORDER, BEGINS, COUNTS = "order", "begins", "counts"


class ListedRows(Rows):
    """A kernel's rows are the slots of some `groups`. A slot that holds a stray is `active`."""

    def __init__(self, region: Region, groups: int, group: int) -> None:
        super().__init__(region)
        self.slots, index = groups * group, index_type(region.rows)
        self._tables = Buffer(index, (groups,))
        self._group = self.builder.add(Coordinate(np.dtype(np.int32), group, groups))
        self._slot = self.builder.convert(self.builder.add(Coordinate(np.dtype(np.int32), 1, group)), index)
        self.active = self.is_among(COUNTS)
        listed = self.builder.apply("add", self.builder.load(BEGINS, self._tables, self._group), self._slot)
        number = self.builder.load(ORDER, Buffer(index, (region.rows,)), listed)
        self.number = self.builder.where(self.active, number, self.builder.like(0, number))

    def is_among(self, counts: str) -> Value:
        return self.builder.apply("lt", self._slot, self.builder.load(counts, self._tables, self._group))

    def coordinate(self, stride: int, size: int) -> Value:
        return self.builder.digit(self.number, stride, size, self.region.rows)

    def _place(self, buffer: Buffer, before: int, after: int) -> Value:
        first, last = (self.builder.literal(index, np.int32) for index in (before, after))
        return self.builder.offset([first, self.number, last], buffer.shape)

    def own(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        return self.builder.load(tensor, flat(tensor), self._place(buffer, before, after))

    def only_if(self, masks: Sequence[Value], value: Value, otherwise: int = NOWHERE) -> Value:
        return self.builder.where(self.builder.all_of(masks), value, self.builder.like(otherwise, value))

    def results_in_place(self) -> dict[Hashable, Paint]:
        """Each stray writes over what it stored at first."""
        paints: dict[Hashable, Paint] = {}
        for sink in self.region.sinks:
            buffer, values = self.store(sink)
            offsets = (
                self.only_if([self.active], self._place(buffer, *at)) for at in np.ndindex(buffer.shape[::2])
            )
            paints[sink.output] = Paint(flat(sink.output), "set", tuple(offsets), values)
        return paints

    def paint_at_home(self, grid: Tensor, writes: Sequence[tuple[Visit, Value]]) -> Paint:
        """For a grid whose every cell this device holds."""
        offsets = (self.only_if([self.active, visit.mask], self.offset(visit)) for visit, _ in writes)
        how = self.region.chains[grid][0].how
        return Paint(flat(grid), how, tuple(offsets), tuple(value for _, value in writes))

    def columns(self, values: Sequence[Value]) -> Store:
        return Store(Buffer(self.builder.dtype(values[0]), (len(values), self.slots, 1)), tuple(values))
