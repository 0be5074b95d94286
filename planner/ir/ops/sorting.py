"""Ops that sort: sorts themselves, and the searches and scatters that sort their rows by the device they go to."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields

from planner.comm.runs import RunRounds, SortedRuns
from planner.comm.traffic import Traffic
from planner.ir.dims import Einsum
from planner.ir.graph import Op
from planner.ir.ops.indexing import Put
from planner.sharding.layout import Layout, ceil_div

# The bytes of a position in a block, or of a device's number.
POSITION_BYTES = 4
# A set sends its rows in this many batches, each of which takes this many rounds if it is shuffled.
SET_BATCHES, ROUNDS_PER_BATCH = 8, 8


@dataclass(frozen=True, eq=False, repr=False)
class Sorting(Op):
    """The base class of the ops in which a device sorts its block.

    Attributes:
        sorter: "radix" if generated code does that, and `None` if XLA does. `sort_by_radix` sets it.
    """

    sorter: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Sorting):
    """Sorts all its operands together, as in `lax.sort`.

    Attributes:
        axis: The dimension that is sorted.
        keys: How many of the first operands are the keys.
        is_stable: Whether elements with equal keys must keep their order.
    """

    axis: int
    keys: int
    is_stable: bool
    kind = "sort"
    is_resizable = True

    def dims(self) -> Einsum:
        labels = (tuple(range(self.inputs[0].ndim)),) * len(self.inputs)
        return Einsum(labels, labels, "", (self.axis,), self.exchange)

    @property
    def exchange(self) -> SortedRuns:
        return SortedRuns(self.axis, tuple(tensor.dtype.itemsize for tensor in self.inputs), self.keys)

    def batched(self) -> Op:
        return self.but(axis=self.axis + 1)

    def scratch_bytes(self) -> int:
        """It holds the order, and a spare copy of that and of one key."""
        widest = max(POSITION_BYTES, *(key.dtype.itemsize for key in self.inputs[: self.keys]))
        return self.inputs[0].layout.local_size * (2 * POSITION_BYTES + widest)


@dataclass(frozen=True, eq=False, repr=False)
class DistributedSort(Sort):
    """A `Sort` along a split dimension. It is always stable."""

    is_collective = True

    def scratch_bytes(self) -> int:
        """It holds a line's order, and that line as it is sent and as it arrives."""
        rounds = self.exchange.rounds(self.inputs[0].layout)
        return (rounds.outbox + rounds.elements) * sum(self.exchange.itemsizes) + rounds.elements * POSITION_BYTES


@dataclass(frozen=True, eq=False, repr=False)
class Search(Sorting):
    """`table, queries -> positions`: the binary search of `jnp.searchsorted`, in a vector that may be split.

    If the table is not sorted, it still gives what that search would.

    Attributes:
        side: "left" or "right": on which side of equal entries a query belongs.
    """

    side: str
    kind = "search"
    can_split = True

    @property
    def is_collective(self) -> bool:
        return bool(self.traffic)

    @staticmethod
    def rounds(table: Layout, queries: Layout) -> RunRounds:
        return RunRounds(table.mesh, table.axes_of(0), queries.local_size)

    def scratch_bytes(self) -> int:
        """It holds the two ends of each query's range and, to send the queries, their devices and their order."""
        return self.output.layout.local_size * POSITION_BYTES * (5 if self.implementation == "exchange" else 2)


@dataclass(frozen=True, eq=False, repr=False)
class DistributedSet(Put, Sorting):
    """A `Put` that sets, and that sends each row once, with its number, to the device that has its place.

    There the row with the greatest number wins, as the last write does on one device.
    """

    @property
    def is_collective(self) -> bool:
        return bool(self.traffic)

    def as_put(self) -> Put:
        """The same scatter, for devices that have all the rows that they need."""
        return Put(**{each.name: getattr(self, each.name) for each in fields(Put)})

    @property
    def window_dims(self) -> tuple[int, ...]:
        """The dimensions of the rows that run along the grid and that no index depends on. They are sent whole."""
        varying = {dim for each in self.inputs[1:-1] for dim, size in enumerate(each.shape) if size != 1}
        return tuple(along for along in self.passed if along is not None and along not in varying)

    def rounds(self, grid: Layout, rows: Layout) -> RunRounds:
        """The rounds of one batch of rows."""
        axes = tuple(axis for dim in self.indexed for axis in grid.axes_of(dim))
        count = math.prod(size for dim, size in enumerate(rows.local_shape) if dim not in self.window_dims)
        return RunRounds(grid.mesh, axes, ceil_div(count, SET_BATCHES), ROUNDS_PER_BATCH)

    def sent(self, grid: Layout, rows: Layout) -> Traffic:
        """The traffic in these layouts, if the rows are shuffled."""
        size, collectives, axes = self.rounds(grid, rows).traffic(self.message_bytes(rows))
        return Traffic(SET_BATCHES * size, SET_BATCHES * collectives, axes)

    def message_bytes(self, rows: Layout) -> int:
        """The bytes that are sent for one row: its place, its number and its values."""
        window = math.prod(rows.local_shape[dim] for dim in self.window_dims)
        return 2 * POSITION_BYTES + window * self.rows.dtype.itemsize

    def scratch_bytes(self) -> int:
        """It holds each place's winner, and a batch of messages as they are computed, sorted and sent."""
        grid, rows = self.inputs[0].layout, self.rows.layout
        rounds, window = self.rounds(grid, rows), math.prod(rows.local_shape[dim] for dim in self.window_dims)
        positions = 3 * rounds.elements + grid.local_size // window
        return (rounds.elements + rounds.outbox) * self.message_bytes(rows) + positions * POSITION_BYTES
