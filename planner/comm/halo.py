"""Halos: the cells that a device needs from around its own block.

There is one mechanism, `HaloSchedule`. To *fill* a halo, each block is widened with copies of other blocks' cells.
To *fold* one, each of those cells is combined into the cell that it stands for. Three kinds of op describe the
halo that they need, and each description turns into a `HaloSchedule`:

    Halo          for paints and reads at computed indices
    Windows       for convolutions and sliding windows
    OperatorHalo  for users' operators
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from planner.comm.movement import Schedule, halo_schedule, slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, Shape, Split, ceil_div
from planner.sharding.mesh import Axes

# Even the narrowest default halo covers a grid that is shorter than this, so that case is not worth a warning.
SHORTEST_REPORTED = 64


@dataclass(frozen=True)
class HaloSchedule:
    """The strips that widen each block of a tensor, along one dimension after another.

    Corners need no messages of their own, since the strips of a later dimension include the earlier halos.

    Attributes:
        layout: The tensor's layout. Every dimension that is widened is whole or in contiguous blocks.
        schedules: Each dimension that is widened, with its strips. A fill takes them in this order, and a fold
            in the reverse order.
    """

    layout: Layout
    schedules: tuple[tuple[int, Schedule], ...]

    @classmethod
    def symmetric(cls, layout: Layout, widths: dict[int, int], periodic: bool = True) -> HaloSchedule:
        """Return the schedule that adds `widths[dim]` cells on both sides of each block."""

        def strips(dim: int, width: int) -> Schedule:
            return halo_schedule(layout.shape[dim], layout.mesh.parts(layout.axes_of(dim)), width, width, periodic)

        return cls(layout, tuple((dim, strips(dim, width)) for dim, width in widths.items()))

    @property
    def wide(self) -> Layout:
        """The layout of the tensor that consists of all the widened blocks, side by side."""
        layout, widened = self.layout, dict(self.schedules)
        shape = [widened[d].length * widened[d].parts if d in widened else n for d, n in enumerate(layout.shape)]
        splits = [split for split in layout.splits if split.dim not in widened]
        splits += [Split(dim, 1, shape[dim], layout.axes_of(dim)) for dim in widened]
        return Layout.of(layout.mesh, shape, splits)

    def traffic(self, itemsize: int) -> tuple[Traffic, ...]:
        """Return what a fill sends. A fold sends the same amounts the other way."""
        shape, traffic = list(self.layout.local_shape), []
        for dim, schedule in self.schedules:
            traffic += schedule.traffic(self.layout, dim, slab_size(shape, dim) * itemsize)
            shape[dim] = schedule.length
        return tuple(traffic)


@dataclass(frozen=True)
class Halo:
    """The periodic halo of a grid that is read or written at computed indices.

    Attributes:
        layout: The grid's layout, in contiguous blocks. A flattened grid is unfolded into its lattice first.
        digits: For each dimension of `layout`, the dimension of the original grid that it comes from, and its
            stride there. A flattened 8×8 grid has `((0, 8), (0, 1))`.
        widths: For each dimension, the number of cells on either side of a block.
        routed_dims: The indexed dimensions that are split between devices.
        strays: The expected share of rows whose indices fall outside the halo. It is known only if the user gave
            a reach, or if the rows are in no spatial order.
        has_cells: False if the indices are row numbers, as in `x[permutation]`, for which no halo helps.
    """

    layout: Layout
    digits: tuple[tuple[int, int], ...]
    widths: tuple[int, ...]
    routed_dims: tuple[int, ...] = ()
    strays: float | None = None
    has_cells: bool = True

    @classmethod
    def bare(cls, layout: Layout) -> Halo:
        """Return a halo of width zero."""
        rank = len(layout.shape)
        return cls(layout, tuple((dim, 1) for dim in range(rank)), (0,) * rank)

    @property
    def axes(self) -> Axes:
        """The mesh axes over which strays are sent."""
        return tuple(axis for dim in self.routed_dims for axis in self.layout.axes_of(dim))

    @cached_property
    def local_shape(self) -> Shape:
        """The shape of a block together with its halo."""
        return tuple(block + 2 * width for block, width in zip(self.layout.local_shape, self.widths))

    @property
    def wide(self) -> Layout:
        """The layout of all blocks with their halos, side by side. None of it counts as padding."""
        layout = self.layout
        if not self.schedules:
            return layout
        axes = [layout.axes_of(dim) for dim in range(len(layout.shape))]
        shape = [size * layout.mesh.parts(own) for size, own in zip(self.local_shape, axes)]
        return Layout.blocks(layout.mesh, shape, axes)

    @property
    def leaky_dims(self) -> tuple[int, ...]:
        """The dimensions that block and halo do not cover in full. Only along these can an index stray."""
        return tuple(dim for dim in self.routed_dims if self.local_shape[dim] < self.layout.shape[dim])

    @property
    def replicates(self) -> bool:
        """Whether block and halo together are the whole grid, and the grid is long enough to warn about that."""
        is_whole = all(own >= size for own, size in zip(self.local_shape, self.layout.shape))
        return is_whole and any(self.layout.shape[dim] >= SHORTEST_REPORTED for dim in self.routed_dims)

    @property
    def exchange(self) -> HaloSchedule:
        """The strips of a fill or fold. Padding counts as halo: it holds cells from the start of the box."""
        layout = self.layout
        widths = {
            dim: width
            for dim, width in enumerate(self.widths)
            if width or (dim in self.routed_dims and layout.is_padded(dim))
        }
        return HaloSchedule.symmetric(layout, widths)

    @property
    def schedules(self) -> tuple[tuple[int, Schedule], ...]:
        return self.exchange.schedules

    @property
    def estimated_collectives(self) -> int:
        """About how many collectives a fill takes. The solver tries too many halos to schedule each of them."""
        return sum(
            2 * ceil_div(width, block) for width, block in zip(self.widths, self.layout.local_shape) if width
        )

    @property
    def size(self) -> int:
        """The number of cells that the halo adds to a block."""
        return math.prod(self.local_shape) - self.layout.local_size


@dataclass(frozen=True)
class OperatorHalo:
    """The halo that a user declared for one operand or result of an operator.

    Attributes:
        widths: For each dimension, split or not, the number of cells on either side of a block.
        periodic: Whether the halo wraps around the array. If not, it holds zeros beyond the array's ends.
        itemsize: The bytes of one element.
    """

    widths: tuple[int, ...]
    periodic: bool
    itemsize: int

    def around(self, shape: Shape) -> Shape:
        """Return the shape of a block together with its halo."""
        return tuple(size + 2 * width for size, width in zip(shape, self.widths))

    def exchange(self, layout: Layout) -> HaloSchedule:
        widths = {dim: width for dim, width in enumerate(self.widths) if width}
        return HaloSchedule.symmetric(layout, widths, self.periodic)


@dataclass(frozen=True)
class OperatorHalos:
    """The `Exchange` of a user's operator.

    Attributes:
        operands: The halos that are filled before it runs.
        results: The halos that are folded after it has run.
    """

    operands: tuple[OperatorHalo, ...]
    results: tuple[OperatorHalo, ...]

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        pairs = (*zip(self.operands, inputs), *zip(self.results, outputs))
        return [each for halo, layout in pairs for each in halo.exchange(layout).traffic(halo.itemsize)]
