"""Chooses the width of the halo for a paint or read, unless the user has given one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from planner.comm.costs import Costs
from planner.comm.halo import Halo
from planner.comm.reach import share_past
from planner.sharding.layout import Shape, ceil_div

# The default halo is a sixteenth of a block wide, but within these bounds, which are in lattice spacings.
NARROWEST, WIDEST = 10, 32
# Sorted rows get a halo of at least this many cells. They are sorted again before many have passed it.
NARROWEST_SORTED = 5
# A halo that covers this share of a dimension is widened to cover all of it. Then no index can stray along it.
NEARLY_ALL = 7 / 8
# The share of rows that is expected to stray even if the rows are sharded in the same way as the grid.
STRAY_SHARE = 0.002
# If the user gives a reach, these multiples of it are tried as widths, plus the cells that a stencil needs.
REACH_MULTIPLES, STENCIL_CELLS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4), 2
# Sending a stray as one row costs this share of routing each of its indices separately.
ROW_STRAY_COST = 0.25
# A halo may be wider than the default only while block and halo together are at most this many blocks.
MAX_BLOCKS = 2


@dataclass(frozen=True)
class HaloSizer:
    """Weighs the cost of a wider halo against the cost of the strays that a narrower one leaves.

    Attributes:
        bare: The halo with all widths zero.
        dims: The indexed dimensions, which get a width.
        lattice: The shape of the lattice that the rows form, or `None` if they are not sharded like the grid.
        indices: How many indices each device has.
        itemsize: The bytes of one cell.
        costs: The cost model.
        is_sorted: Whether the rows are kept sorted by cell.
    """

    bare: Halo
    dims: Sequence[int]
    lattice: Shape | None
    indices: int
    itemsize: int
    costs: Costs
    is_sorted: bool = False

    def best(self, reach: float | None) -> tuple[Halo, float]:
        """Return the cheapest halo, and its cost including that of its strays."""
        usual = self.given(self._default_widths(), reach)
        if reach is None or not self.lattice:
            return usual, self.costs.halo(
                usual, (STRAY_SHARE if self.lattice or self.is_sorted else 1) * self.indices, self.itemsize
            )
        room = max(usual.size, (MAX_BLOCKS - 1) * self.bare.layout.local_size)
        tried = (
            self.given([STENCIL_CELLS + round(times * reach)] * len(self.dims), reach) for times in REACH_MULTIPLES
        )
        prices = {
            halo: self.costs.halo(halo, ROW_STRAY_COST * (halo.strays or 0) * self.indices, self.itemsize)
            for halo in (usual, *tried)
            if halo.size <= room
        }
        return min(prices.items(), key=lambda each: each[1])

    def given(self, widths: Sequence[int], reach: float | None) -> Halo:
        """Return the halo with these widths, but no wider than it takes to cover the whole dimension."""
        layout, fitted, staying = self.bare.layout, list(self.bare.widths), 1.0
        for dim, width in zip(self.dims, widths):
            size, block = layout.shape[dim], layout.local_shape[dim]
            fitted[dim] = min(width, ceil_div(size - block, 2))
            if not self.lattice:
                staying *= min((block + 2 * fitted[dim]) / size, 1)
            elif reach is not None and block + 2 * fitted[dim] < size:
                staying *= 1 - float(share_past(max(fitted[dim] - 0.5, 0), reach, block, size))
        is_unknown = reach is None if self.lattice else self.is_sorted
        strays = None if is_unknown else round(1 - staying, 4)
        return replace(self.bare, widths=tuple(fitted), strays=strays)

    def _default_widths(self) -> list[int]:
        if not self.lattice and self.is_sorted:
            blocks = (self.bare.layout.local_shape[dim] for dim in self.dims)
            return [min(max(NARROWEST_SORTED, block // 16), WIDEST) for block in blocks]
        if not self.lattice:  # Rows in no spatial order stray however wide the halo is.
            return [0] * len(self.dims)
        grid, widths = self.bare.layout, []
        for dim, points in zip(self.dims, self.lattice):
            size, block = grid.shape[dim], grid.local_shape[dim]
            spacing = max(1.0, size / points)
            width = math.ceil(min(max(NARROWEST * spacing, block / 16), WIDEST * spacing))
            widths.append(size if block + 2 * width >= NEARLY_ALL * size else width)
        return widths
