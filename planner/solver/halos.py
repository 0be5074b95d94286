"""How wide a halo is, unless the user says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from planner.comm.costs import Costs
from planner.comm.halo import Halo
from planner.comm.reach import share_past
from planner.sharding.layout import Shape, ceil_div

# The default halo, in lattice spacings: a sixteenth of a block, within these bounds.
NARROWEST, WIDEST = 10, 32
# One that covers this share of a dimension takes the rest too. Then nothing strays, and no loop looks for it.
NEARLY_ALL = 7 / 8
# The share of aligned rows that is expected to stray all the same.
STRAY_SHARE = 0.002
# Given a reach, these multiples of it are tried, beyond the cells that a stencil needs around its middle.
REACHES, STENCIL = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4), 2
# A stray that travels as a row costs this share of one whose indices are routed.
AS_A_ROW = 0.25
# A block with a halo that is wider than the default is at most so many blocks.
MAX_BLOCKS = 2


@dataclass(frozen=True)
class HaloSizer:
    """For so many `indices` a device, along these `dims` of a halo that is still `bare`.

    `lattice` is the shape that the rows form, if it is cut as the grid is.
    """

    bare: Halo
    dims: Sequence[int]
    lattice: Shape | None
    indices: int
    itemsize: int
    costs: Costs

    def best(self, reach: float | None) -> tuple[Halo, float]:
        """The halo, and its cost with that of its strays."""
        usual = self.given(self._default_widths(), reach)
        if reach is None or not self.lattice:
            return usual, self.costs.halo(
                usual, (STRAY_SHARE if self.lattice else 1) * self.indices, self.itemsize
            )
        room = max(usual.size, (MAX_BLOCKS - 1) * self.bare.layout.local_size)
        tried = (self.given([STENCIL + round(times * reach)] * len(self.dims), reach) for times in REACHES)
        prices = {
            halo: self.costs.halo(halo, AS_A_ROW * (halo.strays or 0) * self.indices, self.itemsize)
            for halo in (usual, *tried)
            if halo.size <= room
        }
        return min(prices.items(), key=lambda each: each[1])

    def given(self, widths: Sequence[int], reach: float | None) -> Halo:
        """No wider than it takes to cover the whole dimension."""
        layout, fitted, staying = self.bare.layout, list(self.bare.widths), 1.0
        for dim, width in zip(self.dims, widths):
            size, block = layout.shape[dim], layout.local_shape[dim]
            fitted[dim] = min(width, ceil_div(size - block, 2))
            if not self.lattice:
                staying *= min((block + 2 * fitted[dim]) / size, 1)
            elif reach is not None and block + 2 * fitted[dim] < size:
                staying *= 1 - float(share_past(max(fitted[dim] - 0.5, 0), reach, block, size))
        strays = None if reach is None and self.lattice else round(1 - staying, 4)
        return replace(self.bare, widths=tuple(fitted), strays=strays)

    def _default_widths(self) -> list[int]:
        if not self.lattice:  # rows in no order stray whatever the halo
            return [0] * len(self.dims)
        grid, widths = self.bare.layout, []
        for dim, points in zip(self.dims, self.lattice):
            size, block = grid.shape[dim], grid.local_shape[dim]
            spacing = max(1.0, size / points)
            width = math.ceil(min(max(NARROWEST * spacing, block / 16), WIDEST * spacing))
            widths.append(size if block + 2 * width >= NEARLY_ALL * size else width)
        return widths
