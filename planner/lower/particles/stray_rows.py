"""What all kernels for strays have in common: they find their rows through a list of row numbers.

Such a kernel loops over a fixed number of *slots*, in equal groups. Slot `s` of group `g` holds the row
`order[begins[g] + s]` if `s < counts[g]`, and is empty otherwise.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence

import numpy as np

from planner.ir.tensor import Tensor
from planner.kernel.program import Buffer, Coordinate, Paint, Store, Value, flat, index_type
from planner.lower.particles.evaluator import GridAccess, RowEvaluator
from planner.lower.particles.region import Region
from planner.sharding.layout import NOWHERE

# The names of those three operands.
ORDER, BEGINS, COUNTS = "order", "begins", "counts"

# The stores by which one kernel hands values to a later one, and the column that stands for each value there.
Handover = tuple[dict[Hashable, Store], dict[Value, Value]]


class StrayRows(RowEvaluator):
    """Evaluates a region on the stray in one slot.

    Attributes:
        slots: The number of slots in all groups together.
        is_filled: Whether the slot holds one of this device's strays.
        row: The stray's row number, or 0 in an empty slot.
        old_values: The loads from inputs that the region overwrites. They read the result's buffer, in which the
            main kernel has left a stray's old values.
    """

    def __init__(self, region: Region, groups: int, group_size: int) -> None:
        super().__init__(region)
        builder, index = self.builder, index_type(region.rows)
        self.slots = groups * group_size
        self._per_group = Buffer(index, (groups,))
        self._group = builder.add(Coordinate(np.dtype(np.int32), group_size, groups))
        self._slot = builder.convert(builder.add(Coordinate(np.dtype(np.int32), 1, group_size)), index)
        self.is_filled = self.is_slot_below(COUNTS)
        in_order = builder.apply("add", builder.load(BEGINS, self._per_group, self._group), self._slot)
        row = builder.load(ORDER, Buffer(index, (region.rows,)), in_order)
        self.row = builder.where(self.is_filled, row, builder.like(0, row))
        self.old_values: set[Value] = set()
        self._overwritten_by = {old: result for result, old in region.overwrites.items()}

    def is_slot_below(self, counts: str) -> Value:
        """Whether the slot's number within its group is less than that group's entry in the named operand."""
        return self.builder.apply("lt", self._slot, self.builder.load(counts, self._per_group, self._group))

    def coordinate(self, stride: int, size: int) -> Value:
        return self.builder.digit(self.row, stride, size, self.region.rows)

    def component(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        name = self._overwritten_by.get(tensor, tensor)
        value = self.builder.load(name, flat(tensor), self._component_offset(buffer, before, after))
        if name is not tensor:
            self.old_values.add(value)
        return value

    def _component_offset(self, buffer: Buffer, before: int, after: int) -> Value:
        first, last = (self.builder.literal(index, np.int32) for index in (before, after))
        return self.builder.offset([first, self.row, last], buffer.shape)

    def only_if(self, masks: Sequence[Value], value: Value, otherwise: int = NOWHERE) -> Value:
        """`value` if all the masks hold."""
        return self.builder.where(self.builder.all_of(masks), value, self.builder.like(otherwise, value))

    def corrected_results(self) -> dict[Hashable, Paint]:
        """The paints by which each stray writes over what the main kernel stored for it."""
        paints: dict[Hashable, Paint] = {}
        for op in self.region.stored_ops:
            buffer, values = self.store(op)
            offsets = (self._component_offset(buffer, *at) for at in np.ndindex(buffer.shape[::2]))
            masked = tuple(self.only_if([self.is_filled], offset) for offset in offsets)
            paints[op.output] = Paint(flat(op.output), "set", masked, values)
        return paints

    def local_paint(self, grid: Tensor, writes: Sequence[tuple[GridAccess, Value]]) -> Paint:
        """The stray's paint into a grid of which its own device holds every cell."""
        offsets = (self.only_if([self.is_filled, access.mask], self.offset(access)) for access, _ in writes)
        how = self.region.painted_grids[grid][0].how
        return Paint(flat(grid), how, tuple(offsets), tuple(value for _, value in writes))

    def handover(self, label: Hashable, values: Sequence[Value]) -> Handover:
        """Hands these values to a later kernel, in one array named `(label, dtype)` for each type."""
        stores: dict[Hashable, Store] = {}
        columns: dict[Value, Value] = {}
        for dtype in dict.fromkeys(map(self.builder.dtype, values)):
            own = tuple(value for value in values if self.builder.dtype(value) == dtype)
            stores[label, dtype] = Store(buffer := Buffer(dtype, (1, self.slots, len(own))), own)
            columns |= {value: self.builder.column((label, dtype), buffer, 0, at) for at, value in enumerate(own)}
        return stores, columns

    def handover_of_old_values(self, wanted: Iterable[Value], given: Container[Value]) -> Handover:
        """Hands the last kernel the `old_values` that it needs to compute the `wanted` values from the `given`.

        That kernel cannot load them itself, because it writes to their buffer, and XLA would copy all of it first.
        """
        needed = self.builder.needed(wanted, given)
        return self.handover("old", [each for each in needed if each in self.old_values and each not in given])
