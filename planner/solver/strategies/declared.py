"""Ops that declare their layouts: users' operators, callbacks, `store` and jaxDecomp's FFTs."""

from __future__ import annotations

from collections.abc import Iterator

from planner.ir.dims import Derived, Pinned
from planner.ir.graph import Op
from planner.ir.ops.host import Store
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.solver.candidates import Candidates
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.problem import Choice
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


@strategy_for(Store)
class StoreStrategy(Strategy[Store]):
    """Each array has a layout of its own, in contiguous blocks, so that a device writes one box of a dataset."""

    def add_choices(self, model: Model, trips: float) -> None:
        op, scalar = self.op, Layout(model.mesh, ())
        choices = [self._choice(model, tensor, trips) for tensor in op.inputs[: op.operands]]
        for tensor, choice in zip(op.inputs, choices):
            model.demand(tensor, choice)
        model.produce(op.output, model.fixed(scalar), trips)
        unread = [None] * (len(op.inputs) - op.operands)
        model.readouts[op] = lambda: (
            0,
            Placement(op.kind, (*map(model.problem.chosen, choices), *unread), (scalar,)),
        )

    def _choice(self, model: Model, tensor: Tensor, trips: float) -> Choice:
        if model.scale.is_small(tensor.size):
            return model.fixed(Layout(model.mesh, tensor.shape))
        known = [*model.candidates(tensor.shape), *model.layouts_of([tensor])]
        layouts = [each.settled for each in known if _is_in_blocks(each)]
        if model.scale.is_reported(tensor.size):
            fewest = min(each.replicas for each in layouts)
            layouts = [each for each in layouts if each.replicas == fewest]
        return model.problem.choice(layouts, tensor.dtype.itemsize, trips)

    def faults(self) -> Iterator[str]:
        for tensor in self.op.inputs[: self.op.operands]:
            if not _is_in_blocks(tensor.layout):
                yield f"{tensor} is not in contiguous blocks"


def _is_in_blocks(layout: Layout) -> bool:
    return all(map(layout.is_blocked, range(len(layout.shape))))


def _placement(op: Op, layouts: Pinned) -> Placement:
    if not layouts.exchange:
        return Placement(op.kind, layouts.inputs, layouts.outputs)
    given = [layout for layout in layouts.inputs if layout]
    traffic = layouts.exchange.traffic(given, layouts.outputs, op.inputs[0].dtype.itemsize)
    return Placement(op.kind, layouts.inputs, layouts.outputs, tuple(traffic))
