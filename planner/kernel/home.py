"""The kernel that runs all of a device's rows against its blocks and their halos.

A row with any index past a halo paints nothing and is flagged; `strays.py` does it again.
"""

from __future__ import annotations

from collections.abc import Hashable

from planner.comm.halo import Halo
from planner.ir.tensor import Tensor
from planner.kernel.draft import Kernel
from planner.kernel.program import Buffer, Coordinate, Paint, Store, Value, index_type
from planner.kernel.region import Region
from planner.kernel.rows import NOWHERE, Rows, Visit, flat

STRAYED = "strayed"


def home_kernel(region: Region) -> Kernel:
    """It stores and paints the region's outputs, and stores the flags `STRAYED` if any row can stray."""
    rows = HomeRows(region)
    draft, stores = rows.draft, rows.stores
    strayed = draft.any_of(map(rows.escapes, rows.seen))
    if region.can_stray:
        stores[STRAYED] = Store(Buffer(draft.dtype(strayed), (1, region.rows, 1)), (strayed,))
    stays = draft.apply("not", strayed)
    paints: dict[Hashable, Paint] = {}
    for grid, writes in rows.painted.items():
        places = ((draft.all_of([stays, visit.mask]), rows.offset(visit)) for visit, _ in writes)
        offsets = tuple(draft.where(mask, offset, draft.like(NOWHERE, offset)) for mask, offset in places)
        paints[grid] = Paint(flat(grid), region.chains[grid][0].how, offsets, tuple(value for _, value in writes))
    return draft.kernel(region.rows, stores, paints)


class HomeRows(Rows):
    """Evaluates the region. `seen` has every visit to a grid."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.seen: list[Visit] = []
        self.stores: dict[Hashable, Store] = {sink.output: self.store(sink) for sink in region.sinks}
        self.painted = {grid: self.writes(puts) for grid, puts in region.chains.items()}
        self.seen += [visit for writes in self.painted.values() for visit, _ in writes]

    def coordinate(self, stride: int, size: int) -> Value:
        return self.draft.add(Coordinate(index_type(self.region.rows), stride, size))

    def own(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        return self.draft.column(tensor, buffer, before, after)

    def read(self, visit: Visit) -> Value:
        self.seen.append(visit)
        grid = visit.op.inputs[0]
        return self.draft.load(grid, flat(grid), self.offset(visit))

    def ahead(self, index: Value, halo: Halo, dim: int, width: int) -> Value:
        """The distance from `width` cells before the block, going forwards around the periodic box."""
        draft, layout, size = self.draft, halo.layout, halo.layout.shape[dim]
        origin = draft.by(
            "mul", draft.convert(draft.position(layout.axes_of(dim)), draft.dtype(index)), layout.local_shape[dim]
        )
        distance = draft.apply("sub", index, draft.by("rem", draft.by("add", origin, -width % size), size))
        return draft.where(draft.by("lt", distance, 0), draft.by("add", distance, size), distance)

    def _local(self, visit: Visit, dim: int) -> Value:
        halo, index = visit.halo, visit.cell[dim]
        return self.ahead(index, halo, dim, halo.widths[dim]) if dim in halo.routed_dims else index

    def offset(self, visit: Visit) -> Value:
        return self.draft.offset(
            [self._local(visit, dim) for dim in range(len(visit.cell))], visit.halo.local_shape
        )

    def escapes(self, visit: Visit) -> Value:
        """Whether the index is past the halo."""
        draft, halo = self.draft, visit.halo
        past = (draft.by("ge", self._local(visit, dim), halo.local_shape[dim]) for dim in halo.leaky_dims)
        return draft.all_of([visit.mask, draft.any_of(past)]) if halo.leaky_dims else draft.literal(False, bool)
