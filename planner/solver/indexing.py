"""The three ways to take from or put into a grid at computed indices.

local    The indexed dimensions are whole: a replicated table, or a histogram that is summed after.
masked   Every device sees all indices, and serves those in its block.
routed   Indices near a device's block go to its halo, and the strays to their owners.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from planner.comm.costs import Costs
from planner.comm.halo import Halo
from planner.ir import ops
from planner.ir.dims import labels_against
from planner.ir.graph import Op
from planner.sharding.layout import Layout, Shape, Split, ceil_div
from planner.sharding.target import HaloWidths
from planner.solver.candidates import Candidates, slots
from planner.solver.strategies import Strategy, labelled, whole

# The default halo, in lattice spacings: a sixteenth of a block, within these bounds.
NARROWEST, WIDEST = 10, 32
# One that covers this share of a dimension takes the rest too. Then nothing strays, and no loop looks for it.
NEARLY_ALL = 7 / 8
# The share of aligned rows that is expected to stray all the same.
STRAY_SHARE = 0.002
IMPOSSIBLE = 1e60


def row_operands(op: Op, rows: Layout) -> tuple[Layout, ...]:
    """The layouts of the indices, mask and values when the rows have this one."""
    by_label: dict = {dim: rows.splits_of(dim) for dim in range(len(rows.shape))}
    return tuple(
        labelled(rows.mesh, t.shape, labels_against(t.shape, rows.shape), by_label) for t in op.inputs[1:]
    )


class IndexingWays:
    def __init__(self, op: ops.Indexing, candidates: Candidates, costs: Costs, widths: HaloWidths) -> None:
        self._op, self._how = op, op.how if isinstance(op, ops.Put) else ""
        self._candidates, self._costs, self._widths = candidates, costs, widths
        self._grid = op.inputs[0]
        self._ways: dict[Layout, list[tuple[float, Layout, Strategy]]] = {}

    def best(self, grid: Layout, rows: Layout) -> tuple[float, Strategy]:
        """`grid` is how a take finds its grid, or how a put is to leave it; reshards are in the price."""
        if rows not in self._ways:
            self._ways[rows] = [way for used in self._grids(rows) for way in self._direct(used, rows)]
        ways = [*self._direct(grid, rows), *self._ways[rows]]
        if not ways:  # a set cannot have rows split like this; whole ones it always can
            return IMPOSSIBLE, whole(self._op, grid.mesh)
        prices = [cost + self._resharding(grid, used) for cost, used, _ in ways]
        return min(prices), ways[prices.index(min(prices))][2]

    def _resharding(self, grid: Layout, used: Layout) -> float:
        cost = self._costs.resharding(grid, used, self._grid.dtype.itemsize)
        return cost + self._costs.resharding(used, grid, self._grid.dtype.itemsize) if self._how else cost

    def _passed_splits(self, rows: Layout) -> list[Split]:
        along = [(dim, row_dim) for dim, row_dim in enumerate(self._op.passed) if row_dim is not None]
        return [split._replace(dim=dim) for dim, row_dim in along for split in rows.splits_of(row_dim)]

    def _grids(self, rows: Layout) -> list[Layout]:
        """Grid layouts that agree with the rows on the dimensions that they share."""
        passed = self._passed_splits(rows)
        taken = {axis for split in passed for axis in split.axes}
        grids = [Layout.of(rows.mesh, self._grid.shape, passed)]
        for layout in self._candidates(self._grid.shape):
            own = [s for s in layout.splits if s.dim in self._op.indexed and taken.isdisjoint(s.axes)]
            grids.append(layout.with_splits([*passed, *own]))
        return list(dict.fromkeys(grids))

    def _direct(self, grid: Layout, rows: Layout) -> Iterator[tuple[float, Layout, Strategy]]:
        costs, itemsize = self._costs, self._grid.dtype.itemsize
        passed = grid.with_splits(self._passed_splits(rows))
        if tuple(split for split in grid.splits if split.dim not in self._op.indexed) != passed.splits:
            return
        cutting = set(grid.axes) - set(passed.axes)
        unshared = set(rows.axes) - set(grid.axes)
        if self._how == "set" and set(rows.axes) != set(passed.axes):
            return  # the order of writes to one place would be lost
        name, halo, cost = "local", Halo.bare(grid), 0.0
        if cutting and cutting.isdisjoint(rows.axes):
            name = "masked"
        elif cutting:
            routed = self._routed(grid, rows) if cutting <= set(rows.axes) else None
            if routed is None:
                return
            name, (halo, cost) = "routed", routed
        if self._how:
            result = grid.awaiting(self._how, unshared)
        else:
            result = rows.awaiting("select", cutting) if name == "masked" else rows
        cost += costs.resharding(result, result.settled, itemsize)
        yield cost, grid, Strategy(name, (grid, *row_operands(self._op, rows)), (result,), detail=halo)

    def _routed(self, grid: Layout, rows: Layout) -> tuple[Halo, float] | None:
        """The halo, and its cost at the default widths, so that `halo=` never changes a layout."""
        for digits in self._candidates.factorings(grid.shape):
            if any(digit.dim not in self._op.indexed and digit.size != grid.shape[digit.dim] for digit in digits):
                continue
            layout = grid.before_reshape(tuple(digit.size for digit in digits))
            dims = [i for i, digit in enumerate(digits) if digit.dim in self._op.indexed]
            if layout is None or not all(map(layout.is_blocked, dims)):
                continue
            lattice = self._aligned_lattice(layout, dims, rows)
            places = tuple((digit.dim, digit.stride) for digit in digits)
            bare = Halo(layout, places, (0,) * len(digits), tuple(dim for dim in dims if layout.splits_of(dim)))
            halo = usual = _with_widths(bare, dims, _default_widths(layout, dims, lattice))
            if not isinstance(self._widths, str):
                halo = _with_widths(bare, dims, self._given_widths(len(dims)))
            strays = (STRAY_SHARE if lattice else 1.0) * rows.local_size
            return halo, self._costs.halo(usual, strays, self._grid.dtype.itemsize)
        return None

    def _given_widths(self, count: int) -> tuple[int, ...]:
        """Grids of fewer dimensions, such as lensing planes, take the first widths."""
        assert not isinstance(self._widths, str)
        given = (self._widths,) if isinstance(self._widths, int) else self._widths
        if len(given) > max(count, 3):
            raise ValueError(
                f"{self._op.source}: halo={given} has {len(given)} widths, but {self._grid} is indexed in "
                f"{count} dimensions. Give one width for each, or a single number."
            )
        return tuple(given[min(i, len(given) - 1)] for i in range(count))

    def _aligned_lattice(self, grid: Layout, dims: Sequence[int], rows: Layout) -> Shape | None:
        """The shape of the lattice that the rows form, if it is cut as the grid is."""
        shared = [split for split in rows.splits if split.dim in self._op.passed]
        for digits in self._candidates.factorings(rows.shape):
            free = [digit for digit in digits if digit.dim not in self._op.passed and digit.size > 1]
            for choice in (slots(free), free):
                lattice = choice[: len(dims)]
                cut = [digit._replace(axes=grid.axes_of(dim)) for digit, dim in zip(lattice, dims)]
                if len(lattice) == len(dims) and rows.with_splits([*shared, *cut]) == rows:
                    return tuple(digit.size for digit in lattice)
        return None


def _with_widths(halo: Halo, dims: Sequence[int], widths: Sequence[int]) -> Halo:
    """No wider than it takes to cover the whole dimension."""
    layout, fitted = halo.layout, list(halo.widths)
    for dim, width in zip(dims, widths):
        fitted[dim] = min(width, ceil_div(layout.shape[dim] - layout.local_shape[dim], 2))
    return replace(halo, widths=tuple(fitted))


def _default_widths(grid: Layout, dims: Sequence[int], lattice: Shape | None) -> list[int]:
    if not lattice:  # rows in no order stray whatever the halo
        return [0] * len(dims)
    spacings = (max(1.0, grid.shape[dim] / points) for dim, points in zip(dims, lattice))
    widths = []
    for dim, spacing in zip(dims, spacings):
        size, block = grid.shape[dim], grid.local_shape[dim]
        width = math.ceil(min(max(NARROWEST * spacing, block / 16), WIDEST * spacing))
        widths.append(size if block + 2 * width >= NEARLY_ALL * size else width)
    return widths
