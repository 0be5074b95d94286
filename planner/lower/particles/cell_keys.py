"""The kernels that tell a `Reorder` where its rows belong, and how much their present order costs."""

from __future__ import annotations

import math

import numpy as np

from planner.comm.halo import Halo
from planner.ir import ops
from planner.ir.rows import RowValues
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel, KernelBuilder
from planner.kernel.program import Buffer, Coordinate, Store, Value, flat, index_type
from planner.lower.particles.evaluator import GridAccess, RowEvaluator
from planner.lower.particles.region import Region
from planner.lower.particles.views import View, input_views
from planner.sharding.layout import Shape, ceil_div

# The names of the kernels' results.
KEYS, DISORDER = "keys", "disorder"
# Rows are sorted by tile. A tile has about this many cells, which fit in the fastest cache.
TILE_CELLS = 256
# A tile is this many times as long in the last dimension, along which cells share cache lines.
LAST_SIDE = 4
# The disorder is estimated from at most this many rows on each device.
SAMPLES = 512
# A row is likely to miss the cache if a box around it that reaches to the row before has more cells than this.
CACHED_CELLS = 2**16
# The extra time for such a row, and for a stray, in units of the time for a row that is in order.
MISS_COST, STRAY_COST = 1.0, 3.0


def tile_shape(block: Shape, most_tiles: int) -> Shape:
    """The shape of the tiles into which a device's block of the grid is cut."""
    tile = list(block)
    while math.prod(tile) > TILE_CELLS and 2 * math.prod(map(ceil_div, block, tile)) <= most_tiles:
        lengths = [*tile[:-1], tile[-1] / LAST_SIDE]
        longest = lengths.index(max(lengths))
        tile[longest] = ceil_div(tile[longest], 2)
    return tuple(tile)


def cell_dims(op: ops.Indexing, halo: Halo) -> list[int]:
    """The dimensions of the halo that the op's indices address."""
    return [i for i, (dim, _) in enumerate(halo.digits) if op.passed[dim] is None]


class _Cells(RowEvaluator):
    """Evaluates the first cell that a row reaches through the last op of a region.

    Attributes:
        row: The row's number, or `None` if it is the kernel's own row.
    """

    def __init__(self, region: Region, builder: KernelBuilder, row: Value | None = None) -> None:
        super().__init__(region)
        self.builder, self.row = builder, row
        op = region.bodies[0].ops[-1]
        assert isinstance(op, ops.Indexing)
        view = region.views[op]
        self.access, _ = next(self.accesses(op, view, self._indices(op, view)))
        self.dims = cell_dims(op, self.access.halo)

    def _indices(self, op: ops.Indexing, view: View) -> list[RowValues]:
        per_row = zip(op.indices, (input_views(op, view) or ())[1:])
        return [self.value(index, own) for index, own in per_row if own is not None]

    def coordinate(self, stride: int, size: int) -> Value:
        if self.row is None:
            return self.builder.add(Coordinate(index_type(self.region.rows), stride, size))
        return self.builder.digit(self.row, stride, size, self.region.rows)

    def component(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        builder = self.builder
        if self.row is None:
            return builder.column(tensor, buffer, before, after)
        first, last = (builder.literal(index, np.int32) for index in (before, after))
        return builder.load(tensor, flat(tensor), builder.offset([first, self.row, last], buffer.shape))

    def read(self, access: GridAccess) -> Value:
        table = access.op.inputs[0]
        return self.builder.load(table, flat(table), self.offset(access))


def key_kernel(region: Region, most_tiles: int) -> tuple[Kernel, int]:
    """The kernel that stores each row's key, and the number of keys. Keys count devices, and then tiles."""
    builder = KernelBuilder(region.merges_constants)
    cells = _Cells(region, builder)
    cell, halo = cells.access.cell, cells.access.halo
    block = tuple(halo.layout.local_shape[dim] for dim in cells.dims)
    tile = tile_shape(block, most_tiles)
    owners = [builder.by("div", cell[dim], halo.layout.local_shape[dim]) for dim in halo.routed_dims]
    within = [builder.by("rem", cell[dim], size) for dim, size in zip(cells.dims, block)]
    tiles = [builder.by("div", index, size) for index, size in zip(within, tile)]
    # The split dimensions count first. The rows that a full device passes to the next are then near their border.
    counts = list(map(ceil_div, block, tile))
    ranks = sorted(range(len(block)), key=lambda i: cells.dims[i] not in halo.routed_dims)
    tiles, counts = [tiles[i] for i in ranks], [counts[i] for i in ranks]
    devices = (halo.layout.mesh.parts(halo.layout.axes_of(dim)) for dim in halo.routed_dims)
    shape = (*devices, *counts)
    key = builder.convert(builder.offset([*owners, *tiles], shape), np.int32)
    store = Store(Buffer(np.dtype(np.int32), (1, region.rows, 1)), (key,))
    return builder.kernel(region.rows, {KEYS: store}, {}), math.prod(shape)


def disorder_kernel(region: Region) -> Kernel:
    """The kernel that stores, for a sample of the rows, the extra time that each takes for being where it is."""
    builder, index, real = KernelBuilder(region.merges_constants), index_type(region.rows), np.dtype(np.float32)
    samples = max(min(SAMPLES, region.rows - 1), 1)
    spacing = max((region.rows - 1) // samples, 1)
    sample = builder.add(Coordinate(index, 1, samples))
    # Even spacing could hit the same side of a lattice every time.
    jitter = builder.by("rem", builder.by("mul", sample, 7919), spacing)
    row = builder.apply("add", builder.by("mul", sample, spacing), jitter)
    one = _Cells(region, builder, row)
    other = _Cells(region, builder, builder.by("min", builder.by("add", row, 1), region.rows - 1))
    box = builder.literal(1, real)
    for dim in one.dims:
        size = one.access.halo.layout.shape[dim]
        apart = builder.apply("sub", *(builder.convert(each.access.cell[dim], real) for each in (one, other)))
        apart = builder.apply("abs", apart)
        apart = builder.apply("min", apart, builder.apply("sub", builder.like(size, apart), apart))
        box = builder.apply("mul", box, builder.by("add", builder.by("mul", apart, 2), 1))
    misses = builder.all_of([one.access.mask, other.access.mask, builder.by("gt", box, CACHED_CELLS)])
    cost = builder.where(misses, builder.literal(MISS_COST, real), builder.literal(0, real))
    cost = builder.where(one.is_past_halo(one.access), builder.literal(STRAY_COST, real), cost)
    return builder.kernel(samples, {DISORDER: Store(Buffer(real, (1, samples, 1)), (cost,))}, {})
