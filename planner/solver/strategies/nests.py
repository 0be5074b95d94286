"""Loop nests. Their rows may be split in any layout, since no row depends on another or on its own number."""

from __future__ import annotations

from collections.abc import Iterator

from planner.kernel.nest import LoopNest
from planner.sharding.layout import Layout
from planner.solver.candidates import Candidates
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.strategies.base import ListedStrategy, strategy_for


@strategy_for(LoopNest)
class LoopNestStrategy(ListedStrategy[LoopNest]):
    """Tables are whole on each device. Each device paints its own copy of a grid, and the copies are combined."""

    def candidates(self, layouts: Candidates) -> Iterator[Placement | None]:
        return (self.following(0, layout) for layout in layouts((self.op.rows,)))

    def leader(self, model: Model) -> int | None:
        inputs = self.op.inputs[: self.op.row_inputs]
        positions = (i for i, tensor in enumerate(inputs) if tensor in model.choices)
        return max(positions, key=lambda i: inputs[i].size, default=None)

    def following(self, position: int, layout: Layout) -> Placement | None:
        op, mesh, splits = self.op, layout.mesh, layout.splits_of(0)
        hows = [op.how_painted(grid) for grid in range(-op.grids, 0)]
        # Copies of a grid in which cells are set cannot be combined.
        if layout.splits_of(1) or (splits and "set" in hows):
            return None
        row_outputs = op.outputs[: len(op.outputs) - op.grids]
        by_row = [
            [Layout.of(mesh, x.shape, splits) for x in own] for own in (op.inputs[: op.row_inputs], row_outputs)
        ]
        whole = [Layout(mesh, tensor.shape) for tensor in op.inputs[op.row_inputs :]]
        painted = [grid.awaiting(how, layout.axes) for grid, how in zip(whole[len(op.tables) :], hows)]
        return Placement("by rows", (*by_row[0], *whole), (*by_row[1], *painted))
