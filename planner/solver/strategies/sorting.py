"""Searches, and scatters that set. Both can send each row to the device that has its part of a split table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from planner.comm.traffic import Traffic
from planner.ir import ops
from planner.ir.ops.sorting import POSITION_BYTES
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.problem import Choice, Options
from planner.solver.strategies.base import AnOp, Rewriter, Strategy, strategy_for
from planner.solver.strategies.indexing import row_operands

# Sorting the rows by their devices, and packing them, costs this many times as much as sending them.
PACKING = 2.0


class _TableStrategy(Strategy[AnOp], ABC):
    """The solver chooses a layout for the first input, the table, and one for the last, the rows.

    Each pair gets its cheapest placement, which may first reshard the table.
    """

    # Whether the result is the table, which then has to be resharded back.
    returns_table = False

    @abstractmethod
    def placements(self, model: Model, table: Layout, rows: Layout) -> Iterator[Placement]:
        """Yield the ways to run on rows in this layout. Those that leave the `table` as it is come first."""

    def add_choices(self, model: Model, trips: float) -> None:
        op, problem = self.op, model.problem
        table, *per_row = op.inputs
        rows = model.new_choice(
            per_row[-1], trips, model.layouts_of(each for each in per_row if each.shape == per_row[-1].shape)
        )

        def operand_options() -> list[Options]:
            operands = zip(*(row_operands(op, layout) for layout in rows.options.layouts))
            return [problem.options(layouts) for layouts in operands]

        for tensor, options in zip(per_row, model.cached((op.key, rows.options), operand_options)):
            model.demand(tensor, Choice(rows.variable, options))
        held = model.choice_of(table, trips)
        problem.charge_pairs(held, rows, op.key, lambda a, b: self._best(model, a, b)[0], trips)
        model.produce(op.output, held if self.returns_table else rows, trips)
        model.readouts[op] = lambda: self._best(model, problem.chosen(held), problem.chosen(rows))[1:]

    def _best(self, model: Model, table: Layout, rows: Layout) -> tuple[float, int, Placement]:
        """Return the cost of the cheapest placement, its position among all, and the placement."""
        costs, itemsize = model.costs, self.op.inputs[0].dtype.itemsize

        def cost(placement: Placement) -> float:
            used, (result,) = placement.inputs[0], placement.outputs
            assert used
            price = costs.resharding(table, used, itemsize) + (1 + PACKING) * costs.sending(placement.traffic)
            return price + costs.resharding(result, table if self.returns_table else rows, itemsize)

        found = list(self.placements(model, table, rows))
        prices = list(map(cost, found))
        return min(prices), (best := prices.index(min(prices))), found[best]


@strategy_for(ops.Search)
class SearchStrategy(_TableStrategy[ops.Search]):
    """The table is whole, or in contiguous blocks.

    local     It is whole.
    masked    Every device has all the queries, and answers those that end in its own block.
    exchange  Each device has its own queries, and sends each to the block in which it ends.
    """

    def placements(self, model: Model, table: Layout, rows: Layout) -> Iterator[Placement]:
        itemsize = max(self.op.inputs[0].dtype.itemsize, POSITION_BYTES)
        for axes in dict.fromkeys([table.axes_of(0), table.mesh.live_axes]):
            used = Layout.blocks(table.mesh, table.shape, [axes])
            if not used.splits or used.local_size >= table.shape[0]:
                continue
            rounds = self.op.rounds(used, rows)
            thresholds = Traffic(rounds.devices * table.shape[0].bit_length() * itemsize, 1, axes)
            if set(axes).isdisjoint(rows.axes):
                yield Placement("masked", (used, rows), (rows.awaiting("select", axes),), (thresholds,))
            else:
                there_and_back = rounds.traffic(itemsize + self.op.output.dtype.itemsize, 2)
                yield Placement("exchange", (used, rows), (rows,), (thresholds, there_and_back))
        yield Placement("local", (Layout(table.mesh, table.shape), rows), (rows,))


@strategy_for(ops.DistributedSet)
class SetStrategy(_TableStrategy[ops.DistributedSet]):
    """The grid must be split over every mesh axis that the rows are, or a device would miss some writes.

    If every device has all the rows that can land in its block, the op becomes a plain `Put`, local or masked.
    """

    returns_table = True

    def placements(self, model: Model, table: Layout, rows: Layout) -> Iterator[Placement]:
        op, operands = self.op, row_operands(self.op, rows)
        along = [(dim, row_dim) for dim, row_dim in enumerate(op.passed) if row_dim is not None]
        passed = [split._replace(dim=dim) for dim, row_dim in along for split in rows.splits_of(row_dim)]
        shared = {axis for split in passed for axis in split.axes}
        own_axes = tuple(axis for axis in rows.axes if axis not in shared)
        longest = max(op.indexed, key=lambda dim: table.shape[dim])
        like_rows = [own_axes if dim == longest else () for dim in range(len(table.shape))]
        for like in (table, *model.candidates(table.shape), Layout.blocks(table.mesh, table.shape, like_rows)):
            indexed = [split for split in like.splits if split.dim in op.indexed and shared.isdisjoint(split.axes)]
            grid = table.with_splits([*passed, *indexed])
            if not own_axes:
                yield Placement("masked" if indexed else "local", (grid, *operands), (grid,))
            elif set(own_axes) <= set(grid.axes):
                yield Placement("exchange", (grid, *operands), (grid,), (op.sent(grid, rows),))

    def place(self, rewriter: Rewriter, placed: ops.DistributedSet, placement: Placement) -> Sequence[Tensor]:
        return rewriter.add(placed if placement.traffic else placed.as_put())
