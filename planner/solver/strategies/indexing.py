"""Takes and puts at computed indices. There are three ways to run one:

local    The indexed dimensions are whole. The grid is a replicated table, or a histogram that is summed later.
masked   Every device sees all the indices, and handles those that fall in its own block.
routed   Each device has its own indices. It handles those in its block or halo, and sends strays to their
    owners.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from planner.comm.costs import Costs
from planner.comm.halo import Halo
from planner.comm.reshard import steps_between
from planner.ir import ops
from planner.ir.dims import labels_against
from planner.ir.graph import Op
from planner.ir.inserted import halo_fill, halo_fold, on_behalf_of, placed_like
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout, Shape, Split
from planner.sharding.target import Target
from planner.solver.candidates import Candidates, splittable_digits
from planner.solver.halos import HaloSizer
from planner.solver.locality import by_row_number, of_sorted_rows
from planner.solver.model import Model
from planner.solver.placement import Placement, replicated
from planner.solver.problem import Choice, Options
from planner.solver.strategies.base import Rewriter, Strategy, strategy_for
from planner.solver.strategies.einsum import layout_from_labels

# A map may be replicated if it has at most this many cells for each particle of one device.
MAP_CELLS = 3
# The cost of a pair of layouts in which the op cannot run.
IMPOSSIBLE = 1e60
WAYS = ("local", "masked", "routed")


@strategy_for(ops.Indexing)
class IndexingStrategy(Strategy[ops.Indexing]):
    """The solver chooses a layout for the grid and one for the rows. Each pair gets the cheapest of the ways."""

    def add_choices(self, model: Model, trips: float) -> None:
        op, problem = self.op, model.problem
        grid, *per_row = op.inputs
        has_cells = op not in model.cached("by row number", lambda: by_row_number(model.graph))
        is_sorted = has_cells and op in model.cached("of sorted rows", lambda: of_sorted_rows(model.graph))
        key = op.key, has_cells, is_sorted
        ways = model.cached(
            key, lambda: IndexingPlacements(op, model.candidates, model.costs, model.target, has_cells, is_sorted)
        )
        values = Tensor(op.rows.shape, grid.dtype)
        rows = model.new_choice(values, trips, model.layouts_of(t for t in per_row if t.shape == values.shape))

        def operand_options() -> list[Options]:
            operands = zip(*(row_operands(op, layout) for layout in rows.options.layouts))
            return [problem.options(layouts) for layouts in operands]

        for tensor, options in zip(per_row, model.cached((key, rows.options), operand_options)):
            model.demand(tensor, Choice(rows.variable, options))
        held = model.choice_of(grid, trips)
        problem.charge_pairs(held, rows, key, lambda a, b: ways.best(a, b)[0], trips)
        model.produce(op.output, held if isinstance(op, ops.Put) else rows, trips)

        def readout() -> tuple[int, Placement]:
            _, placement = ways.best(problem.chosen(held), problem.chosen(rows))
            return WAYS.index(placement.name), placement

        model.readouts[op] = readout

    def place(self, rewriter: Rewriter, placed: ops.Indexing, placement: Placement) -> Sequence[Tensor]:
        if placement.name != "routed":
            return rewriter.add(placed)
        if isinstance(placed, ops.Put):
            return [_routed_put(rewriter, placed, placement.detail, rewriter.use_count(self.op.inputs[0]) == 1)]
        return _routed_take(rewriter, placed, placement.detail)

    def faults(self) -> Iterator[str]:
        op = self.op
        if op.implementation == "local" and any(op.inputs[0].layout.splits_of(dim) for dim in op.indexed):
            yield "it indexes a split dimension"


def _routed_take(rewriter: Rewriter, op: ops.Indexing, halo: Halo) -> Sequence[Tensor]:
    """Fill the grid's halo, and read from the wide block. Takes from one grid share the fill."""
    grid = op.inputs[0]
    if not rewriter.is_in_scope(rewriter.shared.get(key := ("filled", grid, halo))):
        wide = _reshaped(rewriter, grid, halo.layout, op)
        if halo.schedules:
            (wide,) = rewriter.add(halo_fill(wide, halo.exchange, "sum", op, halo))
        rewriter.shared[key] = wide
    return rewriter.add(op.but(inputs=(rewriter.shared[key], *op.indices), halo=halo))


def _routed_put(rewriter: Rewriter, op: ops.Put, halo: Halo, is_only_reader: bool) -> Tensor:
    """Paint into an empty wide block, fold its halo, and combine the total with the grid.

    If the grid is the result of such a put, and nothing else reads it, this one continues in that put's wide
    block. The earlier fold is then dead code, so a chain of puts is folded only once.
    """

    def insert(new: Op, inputs: Sequence[Tensor], layout: Layout) -> Tensor:
        return rewriter.add(on_behalf_of(op, new, inputs, [placed_like(op.output, layout)]))[0]

    grid, *per_row = op.inputs
    chain = "unfolded", halo, op.how, op.output.layout, rewriter.depth
    if is_only_reader and (chain, grid) in rewriter.shared:
        grid, wide = rewriter.shared[chain, grid]
    else:
        wide = insert(ops.Identity(op.how), [], halo.wide)
    (wide,) = rewriter.add(op.but(inputs=(wide, *per_row), outputs=(placed_like(grid, halo.wide),), halo=halo))
    total = wide
    if halo.schedules:
        (total,) = rewriter.add(halo_fold(wide, placed_like(grid, halo.layout), halo.exchange, op.how, op, halo))
    total = _reshaped(rewriter, total, grid.layout, op)
    if op.output.layout.partial:
        total = rewriter.resharded(insert(ops.Copy(name="partial"), [total], op.output.layout), grid.layout, op)
    result = insert(ops.Combine(op.how, name=op.how), [grid, total], grid.layout)
    rewriter.shared[chain, result] = grid, wide
    return result


def _reshaped(rewriter: Rewriter, tensor: Tensor, layout: Layout, cause: Op) -> Tensor:
    if tensor.shape == layout.shape:
        return tensor
    reshape = ops.Reshape(implementation="local")
    return rewriter.add(on_behalf_of(cause, reshape, [tensor], [placed_like(tensor, layout)]))[0]


def row_operands(op: Op, rows: Layout) -> tuple[Layout, ...]:
    """Return the layouts of the indices, the mask and the values that go with this layout of the rows."""
    by_label: dict = {dim: rows.splits_of(dim) for dim in range(len(rows.shape))}
    return tuple(
        layout_from_labels(rows.mesh, t.shape, labels_against(t.shape, rows.shape), by_label)
        for t in op.inputs[1:]
    )


class IndexingPlacements:
    """Finds the cheapest placement of one take or put for each pair of layouts of its grid and its rows."""

    def __init__(
        self,
        op: ops.Indexing,
        candidates: Candidates,
        costs: Costs,
        target: Target,
        has_cells: bool,
        is_sorted: bool,
    ) -> None:
        """`has_cells` is false if the op's indices are row numbers rather than cells of a grid.

        The rows are kept sorted by cell if `is_sorted`. If their number suits a lattice, they are laid out as one
        all the same, since they may be one and never be sorted.
        """
        self._has_cells = has_cells
        self._is_sorted = is_sorted and len(candidates.factorisations(max(op.rows.shape))) == 1
        self._op, self._how = op, op.how if isinstance(op, ops.Put) else ""
        self._candidates, self._costs, self._widths, self._reach = candidates, costs, target.halo, target.reach
        self._grid = op.inputs[0]
        self._ways: dict[Layout, list[tuple[float, Layout, Placement]]] = {}

    def best(self, grid: Layout, rows: Layout) -> tuple[float, Placement]:
        """Return the cost and the placement. The cost includes any reshard of the grid.

        `grid` is the layout in which a take finds its grid, or in which a put has to leave it.
        """
        if self._is_a_map(rows):
            whole_grid = Layout.of(rows.mesh, self._grid.shape, self._passed_splits(rows))
            for cost, _, placement in self._direct(whole_grid, rows):
                steps = () if self._how else steps_between(grid, whole_grid)
                return cost + sum(
                    self._costs.sending(s.traffic(self._grid.dtype.itemsize)) for s in steps
                ), placement
        if rows not in self._ways:
            self._ways[rows] = [way for used in self._grids(rows) for way in self._direct(used, rows)]
        ways = [*self._direct(grid, rows), *self._ways[rows]]
        if not ways:  # A "set" cannot run with its rows split like this. With whole rows it always can.
            return IMPOSSIBLE, replicated(self._op, grid.mesh)
        prices = [cost + self._resharding(grid, used) for cost, used, _ in ways]
        return min(prices), ways[prices.index(min(prices))][2]

    def _is_a_map(self, rows: Layout) -> bool:
        """Return whether the grid has fewer dimensions and cells than the particles, and a device can hold all of
        it.

        Nothing then says which particles meet which cells. On a map of the sky nearly all of them would stray, so
        replicating the map is cheaper.
        """
        if self._how == "set" or not self._costs.scale.is_large(self._grid.size):
            return False
        lattice, cells = (
            [
                digit.size
                for digit in splittable_digits(
                    [digit for digit in next(self._candidates.digit_lists(shape)) if digit.dim in dims]
                )
            ]
            for shape, dims in (
                (rows.shape, set(range(len(rows.shape))) - set(self._op.passed)),
                (self._grid.shape, self._op.indexed),
            )
        )
        particles, size = math.prod(lattice), math.prod(cells)
        is_flatter = len(cells) < min(len(lattice), 3) and 2 * size <= particles
        return is_flatter and size <= MAP_CELLS * particles / rows.mesh.size

    def _resharding(self, grid: Layout, used: Layout) -> float:
        """Return the cost of using the grid in another layout. A put has to bring it back too."""
        cost = self._costs.resharding(grid, used, self._grid.dtype.itemsize)
        return cost + self._costs.resharding(used, grid, self._grid.dtype.itemsize) if self._how else cost

    def _passed_splits(self, rows: Layout) -> list[Split]:
        """Return the splits that the grid inherits along the dimensions it shares with the rows."""
        along = [(dim, row_dim) for dim, row_dim in enumerate(self._op.passed) if row_dim is not None]
        return [split._replace(dim=dim) for dim, row_dim in along for split in rows.splits_of(row_dim)]

    def _grids(self, rows: Layout) -> list[Layout]:
        """Return the candidates for the grid that agree with the rows on the dimensions that they share."""
        passed = self._passed_splits(rows)
        taken = {axis for split in passed for axis in split.axes}
        grids = [Layout.of(rows.mesh, self._grid.shape, passed)]
        for layout in self._candidates(self._grid.shape):
            own = [s for s in layout.splits if s.dim in self._op.indexed and taken.isdisjoint(s.axes)]
            grids.append(layout.with_splits([*passed, *own]))
        return list(dict.fromkeys(grids))

    def _direct(self, grid: Layout, rows: Layout) -> Iterator[tuple[float, Layout, Placement]]:
        """Yield the cost, `grid` and the placement for exactly these layouts, if the op can run in them."""
        costs, itemsize = self._costs, self._grid.dtype.itemsize
        passed = grid.with_splits(self._passed_splits(rows))
        if tuple(split for split in grid.splits if split.dim not in self._op.indexed) != passed.splits:
            return
        indexed_axes = set(grid.axes) - set(passed.axes)
        row_only_axes = set(rows.axes) - set(grid.axes)
        if self._how == "set" and set(rows.axes) != set(passed.axes):
            return  # The order of several writes to one cell would be lost.
        name, halo, cost = "local", Halo.bare(grid), 0.0
        if indexed_axes and indexed_axes.isdisjoint(rows.axes):
            name = "masked"
        elif indexed_axes:
            routed = self._routed(grid, rows) if indexed_axes <= set(rows.axes) else None
            if routed is None:
                return
            name, (halo, cost) = "routed", routed
        if self._how:
            result = grid.awaiting(self._how, row_only_axes)
        else:
            result = rows.awaiting("select", indexed_axes) if name == "masked" else rows
        cost += costs.resharding(result, result.settled, itemsize)
        yield cost, grid, Placement(name, (grid, *row_operands(self._op, rows)), (result,), detail=halo)

    def _routed(self, grid: Layout, rows: Layout) -> tuple[Halo, float] | None:
        """Return the halo and its cost. The cost ignores the user's widths, so `halo=` changes no layout."""
        for digits in self._candidates.digit_lists(grid.shape):
            if any(digit.dim not in self._op.indexed and digit.size != grid.shape[digit.dim] for digit in digits):
                continue
            layout = grid.before_reshape(tuple(digit.size for digit in digits))
            dims = [i for i, digit in enumerate(digits) if digit.dim in self._op.indexed]
            if layout is None or not all(map(layout.is_blocked, dims)):
                continue
            lattice = self._aligned_lattice(layout, dims, rows) if self._has_cells else None
            places = tuple((digit.dim, digit.stride) for digit in digits)
            routed = tuple(dim for dim in dims if layout.splits_of(dim))
            bare = Halo(layout, places, (0,) * len(digits), routed, has_cells=self._has_cells)
            itemsize = self._grid.dtype.itemsize
            sizer = HaloSizer(bare, dims, lattice, rows.local_size, itemsize, self._costs, self._is_sorted)
            halo, cost = sizer.best(self._reach)
            if not isinstance(self._widths, str):
                halo = sizer.given(self._given_widths(len(dims)), self._reach)
            return halo, cost
        return None

    def _given_widths(self, count: int) -> tuple[int, ...]:
        """Return the user's widths. A grid of fewer dimensions, such as a lensing plane, takes the first ones."""
        assert not isinstance(self._widths, str)
        given = (self._widths,) if isinstance(self._widths, int) else self._widths
        if len(given) > max(count, 3):
            raise ValueError(
                f"{self._op.source}: halo={given} has {len(given)} widths, but {self._grid} is indexed in "
                f"{count} dimensions. Give one width for each, or a single number."
            )
        return tuple(given[min(i, len(given) - 1)] for i in range(count))

    def _aligned_lattice(self, grid: Layout, dims: Sequence[int], rows: Layout) -> Shape | None:
        """Return the shape of the lattice that the rows form, if it is sharded like the grid."""
        shared = [split for split in rows.splits if split.dim in self._op.passed]
        for digits in self._candidates.digit_lists(rows.shape):
            free = [digit for digit in digits if digit.dim not in self._op.passed and digit.size > 1]
            # A dimension of corners may come first, and may be as long as a side of the lattice.
            flat = [digit for digit in free if digit.size != rows.shape[digit.dim]]
            last = [splittable_digits(free)[-len(dims) :]] * (len(dims) >= 3)
            for choice in [flat] if len(flat) == len(dims) else [splittable_digits(free), *last, free]:
                lattice = choice[: len(dims)]
                cut = [digit._replace(axes=grid.axes_of(dim)) for digit, dim in zip(lattice, dims)]
                if len(lattice) == len(dims) and rows.with_splits([*shared, *cut]) == rows:
                    return tuple(digit.size for digit in lattice)
        return None
