"""The geometry of the loop nest that runs several sweeps together, one tile at a time.

A tile is computed from its inputs alone: each sweep also computes the *margin* around the tile that later sweeps
read, so that tiles and devices need nothing from each other but one halo of the inputs. Along one axis the tile is
*streamed*: the sweeps advance together, plane by plane, and each keeps only its last few planes, in a ring buffer.

Sweeps may have different resolutions. Lengths are measured in *units*, cells of the coarsest resolution.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from planner.ir.tensor import Tensor
from planner.lower.stencils.indices import Index, NotAStencil, spatial_dims
from planner.lower.stencils.sweeps import Field, Sweep
from planner.lower.stencils.terms import Access
from planner.sharding.layout import ceil_div

# Lines are computed in whole vectors of this many cells.
VECTOR = 16
# A tile's ring buffers should fit in a core's second-level cache.
CACHE_BYTES = 2**19
# The longest that a tile is, in cells: along the streamed axis, along lines, and along the other axes.
MAX_PLANES, MAX_LINE, MAX_ROWS = 64, 1024, 32
# The cost model assumes lines of this many cells, so that a small test takes the decisions of a large run.
NOMINAL_LINE = 256
# Moving a byte to or from main memory costs as much as this many instructions for one cell.
BYTE_COST = 10
# The widest that the margins of any sweep or input may be, both sides together, in its own cells.
MAX_MARGINS = 48


@dataclass(eq=False)
class Extent:
    """The cells of a sweep or an input that a tile needs.

    Along an axis on which the tile is `length` units long, they are `range(low, ratio * length + high)`, counted
    from the tile's first cell.

    Attributes:
        ratio: Cells per unit, for each axis of the nest along which it varies.
        low: For each axis, where the cells start. It is negative if there is a margin before the tile.
        high: For each axis, how many cells there are past the tile's end.
        periodic: The axes along which cells beyond the grid's ends are used, as periodic copies.
    """

    ratio: dict[int, int]
    low: dict[int, int] = field(default_factory=dict)
    high: dict[int, int] = field(default_factory=dict)
    periodic: set[int] = field(default_factory=set)

    def include(self, axis: int, low: int, high: int) -> None:
        self.low[axis], self.high[axis] = min(self.low.get(axis, low), low), max(self.high.get(axis, high), high)

    def margins(self, axis: int) -> int:
        return self.high[axis] - self.low[axis]

    def length(self, axis: int, units: int) -> int:
        return self.ratio[axis] * units + self.margins(axis)


class Input(NamedTuple):
    """A tensor that the nest reads from memory. `dims` says which of its dimensions runs along each axis."""

    tensor: Tensor
    dims: tuple[tuple[int, int], ...]
    ratios: tuple[Fraction, ...]


class Dependence(NamedTuple):
    """A sweep reads a field of a sweep or an input at `indices`, one for each axis along which that varies."""

    source: Sweep | Input
    field: Field
    indices: tuple[Index, ...]


class Nest:
    """The loops of one kernel. Raises `NotAStencil` if the sweeps do not fit in one nest.

    Args:
        sweeps: Each comes after those that it reads.
        outputs: The tensors that it writes to memory.
    """

    def __init__(self, sweeps: Sequence[Sweep], outputs: Collection[Tensor]) -> None:
        self.sweeps, self.outputs = sweeps, outputs
        self.mesh_axes = sweeps[0].grid.axes
        self.rank = len(self.mesh_axes)
        if not self.rank or any(sweep.grid.axes != self.mesh_axes for sweep in sweeps):
            raise NotAStencil
        self.reads: dict[Sweep, dict[Access, Dependence]] = {}
        self.extents = self._connect()
        self.inputs = [source for source in self.extents if isinstance(source, Input)]
        self._find_margins()
        self.units = [self._units(axis) for axis in range(self.rank)]
        outer = range(self.rank - 1)
        has_margins = [
            axis for axis in outer if any(e.margins(axis) for e in self.extents.values() if axis in e.ratio)
        ]
        self.streamed = next(iter((*has_margins, *outer)), None)
        # The axes along which a tile should be long: for the margins' sake, or to read runs of whole lines.
        self.row_axes = [axis for axis in outer if axis != self.streamed and axis in (*has_margins, outer[-1])]
        self.rings = self._rings()

    def _connect(self) -> dict[Sweep | Input, Extent]:
        """Finds what each sweep reads, and from that the resolution of each sweep and input."""
        producers: dict[Tensor, Sweep] = {}
        ratios: dict[Sweep | Input, dict[int, Fraction]] = {}
        for sweep in self.sweeps:
            varying = {each: indices for each in sweep.reads if (indices := self._indices(each))}
            inner = next((each for each in varying if each.tensor in producers), None)
            if inner is not None:
                theirs = ratios[producers[inner.tensor]]
                own = {i.axis: theirs[i.axis] * i.divisor / i.scale for i in varying[inner].values()}
            else:
                alike = (ratios[each] for each in self.reads if each.grid.shape == sweep.grid.shape)
                own = next(alike, {} if ratios else dict.fromkeys(range(self.rank), Fraction(1)))
            if len(own) != self.rank or any(
                each.tensor in producers for each in sweep.reads if each not in varying
            ):
                raise NotAStencil
            ratios[sweep], self.reads[sweep] = own, {}
            for access, indices in varying.items():
                wanted = {i.axis: own[i.axis] * i.scale / i.divisor for i in indices.values()}
                dims = tuple((index.axis, dim) for dim, index in indices.items())
                source = producers.get(access.tensor) or Input(access.tensor, dims, tuple(wanted.values()))
                is_aligned = isinstance(source, Input) or dims == tuple(
                    enumerate(spatial_dims(access.tensor.shape))
                )
                if not is_aligned or ratios.setdefault(source, wanted) != wanted:
                    raise NotAStencil
                self.reads[sweep][access] = Dependence(source, Field.of(access), tuple(indices.values()))
            producers |= dict.fromkeys(sweep.tensors, sweep)
        unit = [
            math.lcm(*(own[axis].denominator for own in ratios.values() if axis in own))
            for axis in range(self.rank)
        ]
        return {
            each: Extent({axis: int(r * unit[axis]) for axis, r in own.items()}) for each, own in ratios.items()
        }

    def _indices(self, access: Access) -> dict[int, Index]:
        """The index into each dimension that follows the cell. It must be whole, or split as that axis is."""
        tensor = access.tensor
        found = {
            dim: at for dim, at in enumerate(access.element) if isinstance(at, Index) and tensor.shape[dim] > 1
        }
        for dim in range(tensor.ndim):
            if tensor.layout.axes_of(dim) not in ((), self.mesh_axes[found[dim].axis] if dim in found else ()):
                raise NotAStencil
        if len({index.axis for index in found.values()}) < len(found):
            raise NotAStencil
        return found

    def _find_margins(self) -> None:
        for sweep in reversed(self.sweeps):
            own = self.extents[sweep]
            if self.is_written(sweep):
                for axis in range(self.rank):
                    own.include(axis, 0, 0)
            if not own.low:
                raise NotAStencil
            for access, (source, _, indices) in self.reads[sweep].items():
                theirs = self.extents[source]
                sizes = (
                    size
                    for size, at in zip(access.tensor.shape, access.element)
                    if isinstance(at, Index) and size > 1
                )
                for index, size in zip(indices, sizes):
                    axis = index.axis
                    theirs.include(axis, index.at(own.low[axis]), index.at(own.high[axis] - 1) + 1)
                    # A periodic copy of a cell can be computed in its own place only if all periods agree.
                    if axis in own.periodic and size * index.divisor != sweep.grid.shape[axis] * index.scale:
                        raise NotAStencil
                    if axis in own.periodic or index.wraps(size):
                        theirs.periodic.add(axis)
        if any(each.margins(axis) > MAX_MARGINS for each in self.extents.values() for axis in each.ratio):
            raise NotAStencil

    def is_written(self, sweep: Sweep) -> bool:
        return bool(sweep.totals) or any(each.tensor in self.outputs for each in sweep.terms)

    def _units(self, axis: int) -> int:
        """The length of a device's share. Along a split axis it must be exactly the block of every output."""
        written = filter(self.is_written, self.sweeps)
        blocks = {Fraction(sweep.grid.block[axis], self.extents[sweep].ratio[axis]) for sweep in written}
        if self.mesh_axes[axis] and blocks != {math.ceil(max(blocks))}:
            raise NotAStencil
        return math.ceil(max(blocks))

    def _rings(self) -> dict[tuple[Sweep | Input, Field], int]:
        """For each field that a later sweep reads, how many of its planes are alive at once."""
        rings: dict[tuple[Sweep | Input, Field], int] = {}
        for sweep, reads in self.reads.items():
            for source, own, indices in reads.values():
                extent, planes = self.extents[source], 1
                for index in indices:
                    if (axis := index.axis) == self.streamed:
                        planes = extent.ratio[axis] + extent.high[axis] - index.at(self.extents[sweep].high[axis])
                rings[source, own] = max(rings.get((source, own), 0), planes)
        return rings

    def plane_shape(self, source: Sweep | Input, tile: Sequence[int]) -> dict[int, int]:
        """The shape of one plane of a ring buffer. Lines are rounded up to whole vectors."""
        extent = self.extents[source]
        shape = {axis: extent.length(axis, tile[axis]) for axis in sorted(extent.ratio) if axis != self.streamed}
        if (line := self.rank - 1) in shape:
            shape[line] = VECTOR * ceil_div(shape[line], VECTOR)
        return shape

    def scratch_bytes(self, tile: Sequence[int]) -> int:
        planes = {source: math.prod(self.plane_shape(source, tile).values()) for source in self.extents}
        return sum(
            count * planes[source] * own.tensor.dtype.itemsize for (source, own), count in self.rings.items()
        )

    def _finest(self, axis: int) -> int:
        return max(extent.ratio.get(axis, 1) for extent in self.extents.values())

    def _largest_tile(self, line: int) -> list[int]:
        """The largest tile, in units, whose lines have this many cells and whose ring buffers fit in the cache."""
        finest = [self._finest(axis) for axis in range(self.rank)]

        def tile(rows: int) -> list[int]:
            cells = {self.streamed: MAX_PLANES, self.rank - 1: line} | dict.fromkeys(self.row_axes, rows)
            return [max(cells.get(axis, 1) // ratio, 1) for axis, ratio in enumerate(finest)]

        fitting = bisect.bisect(
            range(1, MAX_ROWS + 1), CACHE_BYTES, key=lambda rows: self.scratch_bytes(tile(rows))
        )
        return tile(fitting)

    @cached_property
    def tile(self) -> list[int]:
        """The tile's length along each axis, in units. It divides a device's share as evenly as it can."""
        line = self.units[-1] * self._finest(self.rank - 1)
        longest = MAX_LINE * (VECTOR if self.rank == 1 else 1)
        largest = self._largest_tile(line if line <= longest else longest // 2)
        return [ceil_div(units, ceil_div(units, most)) for units, most in zip(self.units, largest)]

    @property
    def tile_counts(self) -> list[int]:
        return [ceil_div(units, length) for units, length in zip(self.units, self.tile)]

    def cost(self) -> float:
        """Instructions for the whole nest: the sweeps with their margins, and the traffic to main memory."""
        tile = self._largest_tile(NOMINAL_LINE)

        def redundancy(extent: Extent) -> float:
            return math.prod(
                extent.length(axis, tile[axis]) / (ratio * tile[axis]) for axis, ratio in extent.ratio.items()
            )

        total = float(BYTE_COST * sum(tensor.nbytes for tensor in self.outputs))
        for sweep in self.sweeps:
            total += (
                (sweep.cost + len(sweep.reads)) * math.prod(sweep.grid.shape) * redundancy(self.extents[sweep])
            )
        for source, own in self.rings:
            if isinstance(source, Input):
                cells = math.prod(own.tensor.shape[dim] for _, dim in source.dims)
                total += BYTE_COST * cells * own.tensor.dtype.itemsize * redundancy(self.extents[source])
        return total

    @property
    def reaches_past_neighbours(self) -> bool:
        """Whether an input's halo is wider than a block, and so comes from beyond the next device."""
        for source in self.inputs:
            extent = self.extents[source]
            for axis, dim in source.dims:
                reach = max(-extent.low[axis], extent.high[axis])
                if source.tensor.layout.splits_of(dim) and reach > extent.ratio[axis] * self.units[axis]:
                    return True
        return False
