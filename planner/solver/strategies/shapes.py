"""Reshapes, annotations and reshards, which compute nothing and only change or state where elements are."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterator

from planner.ir import ops
from planner.sharding.layout import Layout, digits_fit
from planner.solver.candidates import Candidates
from planner.solver.placement import Placement
from planner.solver.strategies.base import AnOp, ListedStrategy, Strategy, strategy_for


class _Relabelling(ListedStrategy[AnOp], ABC):
    def faults(self) -> Iterator[str]:
        source, result = self.op.inputs[0].layout, self.op.output.layout
        expected = self.following(0, source)
        if not expected or expected.outputs != (result,):
            yield f"{source} does not lead to {result}"


@strategy_for(ops.Reshape)
class ReshapeStrategy(_Relabelling[ops.Reshape]):
    """Any layout will do, as long as the new shape does not cut through one of its split digits."""

    splits_every_dimension = True

    def candidates(self, layouts: Candidates) -> Iterator[Placement | None]:
        for position, tensor in enumerate((self.op.inputs[0], self.op.output)):
            yield from (self.following(position, layout) for layout in layouts(tensor.shape))

    def following(self, position: int, layout: Layout) -> Placement | None:
        source = layout.before_reshape(self.op.inputs[0].shape) if position else layout
        result = layout if position else layout.reshaped(self.op.output.shape)
        return Placement("local", (source,), (result,)) if source and result else None


@strategy_for(ops.Annotation)
class AnnotationStrategy(_Relabelling[ops.Annotation]):
    """The layout is the user's. Only the dimensions that they left open may be split further."""

    replicates_when_small = can_be_reopened = False

    def candidates(self, layouts: Candidates) -> Iterator[Placement | None]:
        given, open_dims = self.op.layout, self.op.open_dims
        for other in layouts(given.shape) if open_dims else ():
            more = [s for s in other.splits if s.dim in open_dims and set(s.axes).isdisjoint(given.axes)]
            if digits_fit(given.shape, (*given.splits, *more)):
                yield self.following(0, given.with_splits((*given.splits, *more)))
        yield self.following(0, given)

    def following(self, position: int, layout: Layout) -> Placement | None:
        closed = tuple(split for split in layout.splits if split.dim not in self.op.open_dims)
        return Placement("annotated", (layout,), (layout,)) if closed == self.op.layout.splits else None


@strategy_for(ops.Reshard)
class ReshardStrategy(Strategy[ops.Reshard]):
    """A reshard is inserted after the solver has run, so all that is left to do is to check it."""

    def faults(self) -> Iterator[str]:
        if (self.op.step.source, self.op.step.target) != (self.op.inputs[0].layout, self.op.output.layout):
            yield "its step does not lead from its input to its output"
