"""Loop nests. Their rows may be split in any layout, since no row depends on another or on its own number."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from planner.comm.costs import WORK, Costs
from planner.comm.pages import Paging, are_aligned
from planner.ir.tensor import Tensor
from planner.kernel.nest import LoopNest
from planner.kernel.offsets import Offsets
from planner.sharding.layout import Layout
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.problem import Choice
from planner.solver.strategies.base import Strategy, strategy_for
from planner.solver.strategies.indexing import IMPOSSIBLE


@strategy_for(LoopNest)
class LoopNestStrategy(Strategy[LoopNest]):
    """The solver chooses a layout for the rows, and one for each large table and grid.

    Rows reach a split table or grid through ghosts. Of a whole grid each device paints its own copy, and the
    copies are combined.
    """

    def add_choices(self, model: Model, trips: float) -> None:
        op, problem, costs = self.op, model.problem, model.costs
        first_grid, first_painted = len(op.inputs) - op.grids, len(op.outputs) - op.grids
        rows = problem.choice(self._row_layouts(model), 1, trips)

        def by_row(tensor: Tensor) -> Choice:
            return Choice(rows.variable, problem.options(_like(own, tensor) for own in rows.options.layouts))

        for tensor in op.inputs[: op.row_inputs]:
            model.demand(tensor, by_row(tensor))
        for tensor in op.outputs[:first_painted]:
            model.produce(tensor, by_row(tensor), trips)
        problem.charge(
            rows.variable, trips * np.array([self._row_cost(costs, own) for own in rows.options.layouts])
        )

        shared: list[Choice] = []
        for position, tensor in enumerate(op.inputs[op.row_inputs :], op.row_inputs):
            how = op.how_painted(position - len(op.inputs)) if position >= first_grid else ""
            choice = model.fixed(Layout(model.mesh, tensor.shape))
            if model.scale.is_reported(tensor.size) and not self._is_swept(position):
                layouts = [*model.candidates(tensor.shape), *model.layouts_of([tensor])]
                choice = problem.choice(filter(_has_whole_entries, layouts), tensor.dtype.itemsize, trips)
            price = functools.partial(_sharing_cost, costs, tensor.dtype.itemsize, how)
            problem.charge_pairs(choice, rows, ("ghosts", tensor.dtype.itemsize, how), price, trips)
            model.demand(tensor, choice)
            if how:
                model.produce(op.outputs[position - len(op.inputs)], choice, trips)
            shared.append(choice)
        model.readouts[op] = lambda: self._placement(problem.chosen(rows), list(map(problem.chosen, shared)))

    def _row_layouts(self, model: Model) -> Iterator[Layout]:
        """Yield layouts for a vector with an element for each row."""
        shape = (self.op.rows,)
        yield from model.candidates(shape)
        for layout in (*model.layouts_of(self._by_row), Layout(model.mesh, shape)):
            yield Layout.of(model.mesh, shape, layout.splits_of(0))

    @property
    def _by_row(self) -> tuple[Tensor, ...]:
        """The row inputs and outputs."""
        op = self.op
        return (*op.inputs[: op.row_inputs], *op.outputs[: len(op.outputs) - op.grids])

    def _row_cost(self, costs: Costs, rows: Layout) -> float:
        """An instruction is priced like a byte, since a nest is bound by its loops and not by memory."""
        held = sum(costs.holding(_like(rows, tensor), tensor.dtype.itemsize) for tensor in self._by_row)
        return held + WORK * rows.local_size * self.op.steps_per_row

    def _is_swept(self, position: int) -> bool:
        """Whether every row runs through the same entries of a table, so that ghosts would save nothing."""
        kernel, offsets = self.op.kernel, Offsets(self.op.kernel.program)
        operands = (i for i, name in enumerate(kernel.operands) if name == position)
        return any(offsets.is_same_for_all_rows(each) for i in operands for each in offsets.loaded(i))

    def _placement(self, rows: Layout, shared: list[Layout]) -> tuple[int, Placement]:
        op = self.op
        by_row = [_like(rows, tensor) for tensor in self._by_row]
        grids = [_painted(shared[i], rows, op.how_painted(i)) for i in range(-op.grids, 0)]
        has_ghosts = any(layout.splits for layout in shared)
        inputs, outputs = (*by_row[: op.row_inputs], *shared), (*by_row[op.row_inputs :], *grids)
        return int(has_ghosts), Placement("with ghosts" if has_ghosts else "by rows", inputs, outputs)


def _like(rows: Layout, tensor: Tensor) -> Layout:
    return Layout.of(rows.mesh, tensor.shape, rows.splits)


def _painted(grid: Layout, rows: Layout, how: str) -> Layout:
    return grid.awaiting(how, set(rows.axes) - set(grid.axes))


def _has_whole_entries(layout: Layout) -> bool:
    """Whether the layout leaves a short last dimension whole, such as the slots of a cell."""
    last = len(layout.shape) - 1
    return not layout.splits_of(last) or 4 * layout.shape[last] > max(layout.shape)


def _sharing_cost(costs: Costs, itemsize: int, how: str, layout: Layout, rows: Layout) -> float:
    """Return the cost of the ghosts of a table or a grid, and of combining the copies of a grid."""
    if how and not set(layout.axes) <= set(rows.axes):  # A row that two devices run would count twice.
        return IMPOSSIBLE
    cost = costs.resharding(_painted(layout, rows, how), layout, itemsize) if how else 0.0
    if layout.splits:
        cost += costs.sending([Paging.of(layout, itemsize, 1).traffic(are_aligned(rows, layout))])
    return cost
