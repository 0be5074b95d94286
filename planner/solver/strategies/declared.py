"""Ops that declare their layouts: users' operators, callbacks and jaxDecomp's FFTs."""

from __future__ import annotations

from collections.abc import Iterator

from planner.ir.dims import Derived, Pinned
from planner.ir.graph import Op
from planner.sharding.layout import Layout
from planner.solver.candidates import Candidates
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.strategies.base import ListedStrategy, Strategy, strategy_for


@strategy_for(Pinned)
class PinnedStrategy(Strategy[Op]):
    """The op has one placement, however small its tensors are."""

    replicates_when_small = False

    def add_choices(self, model: Model, trips: float) -> None:
        dims = self.op.dims()
        assert isinstance(dims, Pinned)
        self.add_fixed(model, _placement(self.op, dims), trips)


@strategy_for(Derived)
class DerivedStrategy(ListedStrategy[Op]):
    """A function of the user's derives all layouts from that of the first input, or refuses it."""

    replicates_when_small = can_be_reopened = False

    def candidates(self, layouts: Candidates) -> Iterator[Placement | None]:
        return (self.following(0, layout) for layout in layouts(self.op.inputs[0].shape))

    def following(self, position: int, layout: Layout) -> Placement | None:
        dims = self.op.dims()
        assert isinstance(dims, Derived) and position == 0
        derived = dims.derive(layout)
        return _placement(self.op, derived) if derived else None

    def leader(self, model: Model) -> int | None:
        return 0 if self.op.inputs[0] in model.choices else None


def _placement(op: Op, layouts: Pinned) -> Placement:
    if not layouts.exchange:
        return Placement(op.kind, layouts.inputs, layouts.outputs)
    given = [layout for layout in layouts.inputs if layout]
    traffic = layouts.exchange.traffic(given, layouts.outputs, op.inputs[0].dtype.itemsize)
    return Placement(op.kind, layouts.inputs, layouts.outputs, tuple(traffic))
