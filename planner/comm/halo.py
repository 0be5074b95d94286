"""A device's view of a grid that is read or written at computed indices: its block plus a halo."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from planner.comm.movement import Schedule, halo_schedule, slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, Shape, ceil_div
from planner.sharding.mesh import Axes

# The narrowest default halo covers a grid that is shorter than this, and that is not reported.
SHORTEST_REPORTED = 64


@dataclass(frozen=True)
class Halo:
    """`widths` cells on both sides of each block.

    `layout` is the grid's, in contiguous blocks, with flat dimensions unfolded into their lattice.

    Its dimension i is the digit of stride `digits[i][1]` of the grid's dimension `digits[i][0]`.
    `strays` is the share of the rows that is expected to pass it, given a reach or if the rows are in no order.
    It `has_cells` unless its indices are row numbers, as in `x[permutation]`, for which no halo is of use.
    """

    layout: Layout
    digits: tuple[tuple[int, int], ...]
    widths: tuple[int, ...]
    routed_dims: tuple[int, ...] = ()
    strays: float | None = None
    has_cells: bool = True

    @classmethod
    def bare(cls, layout: Layout) -> Halo:
        rank = len(layout.shape)
        return cls(layout, tuple((dim, 1) for dim in range(rank)), (0,) * rank)

    @property
    def axes(self) -> Axes:
        """The mesh axes along which strays travel."""
        return tuple(axis for dim in self.routed_dims for axis in self.layout.axes_of(dim))

    @cached_property
    def local_shape(self) -> Shape:
        return tuple(block + 2 * width for block, width in zip(self.layout.local_shape, self.widths))

    @property
    def wide(self) -> Layout:
        """All devices' blocks with their halos, side by side, as the layout of one tensor."""
        layout = self.layout
        if not self.schedules:
            return layout
        axes = [layout.axes_of(dim) for dim in range(len(layout.shape))]
        shape = [size * layout.mesh.parts(own) for size, own in zip(self.local_shape, axes)]
        return Layout.blocks(layout.mesh, shape, axes)

    @property
    def leaky_dims(self) -> tuple[int, ...]:
        """The dimensions that block and halo do not cover: only along them can an index stray."""
        return tuple(dim for dim in self.routed_dims if self.local_shape[dim] < self.layout.shape[dim])

    @property
    def replicates(self) -> bool:
        """Whether block and halo together are the whole grid."""
        is_whole = all(own >= size for own, size in zip(self.local_shape, self.layout.shape))
        return is_whole and any(self.layout.shape[dim] >= SHORTEST_REPORTED for dim in self.routed_dims)

    @property
    def schedules(self) -> list[tuple[int, Schedule]]:
        """The halo exchanges, in the order of filling. Padding counts as halo: it wraps around the box."""
        layout = self.layout
        return [
            (dim, halo_schedule(layout.shape[dim], layout.mesh.parts(layout.axes_of(dim)), width, width))
            for dim, width in enumerate(self.widths)
            if width or (dim in self.routed_dims and layout.is_padded(dim))
        ]

    def traffic(self, itemsize: int) -> tuple[Traffic, ...]:
        shape, traffic = list(self.layout.local_shape), []
        for dim, schedule in self.schedules:
            traffic += schedule.traffic(self.layout, dim, slab_size(shape, dim) * itemsize)
            shape[dim] = schedule.length
        return tuple(traffic)

    @property
    def exchanges(self) -> int:
        """About how many collectives a fill takes, without working out its schedule."""
        return sum(
            2 * ceil_div(width, block) for width, block in zip(self.widths, self.layout.local_shape) if width
        )

    @property
    def size(self) -> int:
        return math.prod(self.local_shape) - self.layout.local_size
