"""Loops, branches and barriers. They pass tensors through, so each of those needs one layout on both sides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from planner.ir import ops
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.problem import Choice
from planner.solver.strategies.base import AnOp, Strategy, add_graph, strategy_for


class _PassingThrough(Strategy[AnOp]):
    replicates_when_small = False

    def connect(self, model: Model, inputs: Sequence[Choice], outputs: Sequence[Choice], trips: float) -> None:
        """Give the op's inputs and outputs these layouts."""
        op, chosen = self.op, model.problem.chosen
        for tensor, choice in zip(op.inputs, inputs):
            model.demand(tensor, choice)
        for tensor, choice in zip(op.outputs, outputs):
            model.produce(tensor, choice, trips)
        model.readouts[op] = lambda: (
            0,
            Placement(op.kind, tuple(map(chosen, inputs)), tuple(map(chosen, outputs))),
        )


@strategy_for(ops.Barrier)
class BarrierStrategy(_PassingThrough[ops.Barrier]):
    """Each tensor keeps the layout that it has."""

    def add_choices(self, model: Model, trips: float) -> None:
        choices = [model.choice_of(tensor, trips) for tensor in self.op.inputs]
        self.connect(model, choices, choices, trips)


@strategy_for(ops.Cond)
class CondStrategy(_PassingThrough[ops.Cond]):
    """All branches return each result in the same layout. The index is replicated, so devices agree on it."""

    def add_choices(self, model: Model, trips: float) -> None:
        branches = self.op.bodies
        for branch in branches:
            add_graph(model, branch, trips)
        results = [
            model.new_choice(tensor, trips, model.layouts_of(branch.outputs[i] for branch in branches))
            for i, tensor in enumerate(self.op.outputs)
        ]
        for branch in branches:
            model.demand_outputs(branch, results)
        self.connect(model, [model.fixed(Layout(model.mesh, ()))], results, trips)

    def faults(self) -> Iterator[str]:
        op = self.op
        if op.inputs[0].layout.splits or any(_layouts(body.outputs) != _layouts(op.outputs) for body in op.bodies):
            yield "its branches disagree"


@strategy_for(ops.Loop)
class LoopStrategy(_PassingThrough[ops.Loop]):
    """A carry has one layout in all iterations. A scan's xs and ys are whole along the scanned dimension."""

    def add_choices(self, model: Model, trips: float) -> None:
        op, count = self.op, self.op.carries
        *tests, step = op.bodies
        inner_trips = trips * max(op.trips, 1)
        # Besides the usual layouts, a carry may keep the one that it arrives in, or take one from an annotation.
        annotated = model.cached(op, self._annotated_layouts)
        carries = [
            model.new_choice(
                x, trips, [*model.layouts_of([x]), *(own for own in annotated if own.shape == x.shape)]
            )
            for x in op.inputs[:count]
        ]
        xs = [self._element_choice(model, tensor, trips) for tensor in step.inputs[count:]]
        for body in op.bodies:
            for tensor, choice in zip(body.inputs, [*carries, *xs]):
                model.input_choices[tensor] = choice
                model.produce(tensor, choice, inner_trips)
            add_graph(model, body, inner_trips)
        for test in tests:
            model.demand_outputs(test, [model.fixed(Layout(model.mesh, ()))])
        ys = [self._element_choice(model, y, trips, model.layouts_of([y])) for y in step.outputs[count:]]
        model.demand_outputs(step, [*carries, *ys])

        def stacked(choice: Choice) -> Choice:
            layouts = (layout.stacked(op.trips) for layout in choice.options.layouts)
            return Choice(choice.variable, model.problem.options(layouts))

        self.connect(model, [*carries, *map(stacked, xs)], [*carries, *map(stacked, ys)], trips)

    def faults(self) -> Iterator[str]:
        op, count, step = self.op, self.op.carries, self.op.bodies[-1]
        carries = _layouts(op.inputs[:count])
        for outside, inside in ((op.inputs, step.inputs), (op.outputs, step.outputs)):
            if _layouts(outside) != carries + [tensor.layout.stacked(op.trips) for tensor in inside[count:]]:
                yield "a carry or a stack changes its layout"
            if _layouts(inside[:count]) != carries:
                yield "a carry changes its layout"

    def _annotated_layouts(self) -> list[Layout]:
        inside = (inner for body in self.op.bodies for inner, _ in body.walk())
        return [inner.layout for inner in inside if isinstance(inner, ops.Annotation)]

    def _element_choice(self, model: Model, element: Tensor, trips: float, also: Sequence[Layout] = ()) -> Choice:
        """Return the choice for one element of the xs or ys. It also pays for holding the whole stack."""
        length, itemsize = self.op.trips, element.dtype.itemsize
        if model.scale.is_small(element.size) and not model.scale.is_large(length * element.size):
            return model.fixed(Layout(model.mesh, element.shape))
        choice = model.problem.choice([*model.candidates(element.shape), *also], itemsize, trips)
        held = [model.costs.holding(layout.stacked(length), itemsize) for layout in choice.options.layouts]
        model.problem.charge(choice.variable, trips * np.array(held))
        return choice


def _layouts(tensors: Sequence[Tensor]) -> list[Layout]:
    return [tensor.layout for tensor in tensors]
