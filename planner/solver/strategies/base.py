"""The interface through which the solver, the rewriter and the analyses ask how an op is split.

Most ops need no strategy of their own, since their `dims()` select a general one. An op that does need one takes
three files: its class in `planner/ir/ops/`, a `Strategy` in this folder, and a lowering in the back end.

    @strategy_for(ops.Reshape)
    class ReshapeStrategy(ListedStrategy[ops.Reshape]):
        def candidates(self, layouts): ...           # the placements worth considering
        def following(self, position, layout): ...   # the placement that goes with one tensor's layout
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from planner.comm.costs import Costs
from planner.ir.free import is_free
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.solver.candidates import Candidates
from planner.solver.model import Model
from planner.solver.placement import Placement, replicated
from planner.solver.problem import Choice, Options

AnOp = TypeVar("AnOp", bound=Op)
AStrategy = TypeVar("AStrategy", bound="type[Strategy[Any]]")


class Rewriter(Protocol):
    """What `Strategy.place` may do to the graph that is being rewritten.

    Attributes:
        shared: Lets a strategy remember work that a later op can reuse. Keys should start with a name.
    """

    shared: dict[Hashable, Any]

    def add(self, op: Op) -> Sequence[Tensor]:
        """Append an op whose tensors have layouts, and return its outputs."""

    def resharded(self, tensor: Tensor, layout: Layout, cause: Op) -> Tensor:
        """Append the steps that bring a tensor into `layout`, and return their result."""

    def is_in_scope(self, tensor: Tensor | None) -> bool:
        """Return whether the next op may read this tensor of the new graph."""

    def use_count(self, tensor: Tensor) -> int:
        """Return how often a tensor of the original graph is read or returned."""

    @property
    def depth(self) -> int:
        """The number of loops and branches around the next op."""


class Strategy(Generic[AnOp]):
    """How one op can be split between devices. This base class replicates it, which works for any op."""

    # If all of the op's tensors are small, it is replicated without a call of `add_choices`.
    replicates_when_small = True

    def __init__(self, op: AnOp) -> None:
        self.op = op

    def add_choices(self, model: Model, trips: float) -> None:
        """Add the op's candidates and their costs to the model.

        This has to `demand` the inputs, `produce` the outputs, and set the op's entry in `model.readouts`.
        """
        self.add_replicated(model, trips)

    def place(self, rewriter: Rewriter, placed: AnOp, placement: Placement) -> Sequence[Tensor]:
        """Add the ops that carry out the chosen placement, and return their results.

        `placed` is the op with tensors in the placement's layouts. Its inputs have been resharded already.
        """
        return rewriter.add(placed)

    def faults(self) -> Iterator[str]:
        """Yield whatever is wrong with the layouts of an op that has been placed."""
        yield from ()

    @property
    def runs_whole(self) -> bool:
        """Whether every device does all the work of an op that has been placed."""
        return self.op.implementation == "replicated" and not self.op.is_passive and not self.op.bodies

    @property
    def splits_every_dimension(self) -> bool:
        """Whether the op needs no dimension whole, so that it is never the reason why a tensor is replicated."""
        return False

    def add_fixed(self, model: Model, placement: Placement, trips: float) -> None:
        """Add an op that has only this placement."""
        for tensor, layout in zip(self.op.inputs, placement.inputs):
            if layout and tensor in model.choices:
                model.demand(tensor, model.fixed(layout))
        for tensor, layout in zip(self.op.outputs, placement.outputs):
            model.produce(tensor, model.fixed(layout), trips)
        model.readouts[self.op] = lambda: (0, placement)

    def add_replicated(self, model: Model, trips: float) -> None:
        """Add an op that runs whole. Its results can be sliced into any layout, so each gets a choice."""
        self.add_fixed(model, replicated(self.op, model.mesh), trips)
        for tensor in self.op.outputs:
            if not model.scale.is_small(tensor.size):
                model.produce(tensor, model.new_choice(tensor, trips), trips)


class _Table(NamedTuple):
    """The placements of an op, arranged for the solver.

    Attributes:
        placements: One for each value of the op's variable.
        costs: The cost of each placement.
        inputs: For each input, its layout in each placement, or `None` if any layout will do.
        outputs: For each output, its layout in each placement, after any reduction between devices.
        follows: Whether placement i goes with layout i of the leading input, whose variable the op then shares.
    """

    placements: list[Placement]
    costs: np.ndarray
    inputs: list[Options | None]
    outputs: list[Options]
    follows: bool


class ListedStrategy(Strategy[AnOp], ABC):
    """A strategy with few enough placements to list, where the layout of one tensor determines all the others.

    If it can, the op *follows* its leading input, and adds no variable to the problem.
    """

    # Whether the op makes a choice of its own when the solver reopens it.
    can_be_reopened = True

    @abstractmethod
    def candidates(self, layouts: Candidates) -> Iterator[Placement | None]:
        """Yield the placements that the op's own shapes suggest, the preferred one first. `None` is skipped."""

    @abstractmethod
    def following(self, position: int, layout: Layout) -> Placement | None:
        """Return the placement, if any, in which one tensor has `layout`. Inputs are counted before outputs."""

    def cost(self, costs: Costs, placement: Placement) -> float:
        """Return the cost of the op's work, its traffic, and any reduction that its results await."""
        results = zip(self.op.outputs, placement.outputs)
        reducing = sum(costs.resharding(own, own.settled, tensor.dtype.itemsize) for tensor, own in results)
        return (
            self.op.cost(costs, placement.inputs, placement.outputs) + costs.sending(placement.traffic) + reducing
        )

    def leader(self, model: Model) -> int | None:
        """Return the position of the input to follow, which is the largest one that has a choice of layout."""
        inputs = self.op.inputs
        positions = (i for i, tensor in enumerate(inputs) if tensor in model.choices)
        return max(positions, key=lambda i: inputs[i].size, default=None)

    def deserves_a_choice(self, model: Model, position: int) -> bool:
        """Return whether following this input could hide a much cheaper placement."""
        return False

    def add_choices(self, model: Model, trips: float) -> None:
        op, problem = self.op, model.problem
        if is_free(op, lambda tensor: tensor not in model.choices):
            return
        position = self.leader(model)
        leader = None if position is None else model.choices[op.inputs[position]]
        shapes = tuple((tensor.shape, tensor.dtype.itemsize) for tensor in (*op.inputs, *op.outputs))
        is_reopened = self.can_be_reopened and op in model.reopened
        key = op.kind, op.einsum or op.key, shapes, position, leader and leader.options, is_reopened
        table = model.cached(key, lambda: self._table(model, position, is_reopened))
        if table.follows and leader:
            variable = leader.variable
        elif len(table.placements) == 1:
            variable = model.no_choice
        else:
            variable = problem.variable(len(table.placements), table.costs.min())
        problem.charge(variable, trips * table.costs)
        for tensor, options in zip(op.inputs, table.inputs):
            if options:
                model.demand(tensor, Choice(variable, options))
        for tensor, options in zip(op.outputs, table.outputs):
            model.produce(tensor, Choice(variable, options), trips)
        model.readouts[op] = lambda: (index := problem.values[variable], table.placements[index])

    def _table(self, model: Model, position: int | None, is_reopened: bool) -> _Table:
        listed: list[Placement | None] = []
        follows = False
        if position is not None:
            listed = [self.following(position, layout) for layout in model.layouts_of([self.op.inputs[position]])]
            follows = all(listed) and not is_reopened and not self.deserves_a_choice(model, position)
        if not follows:
            listed = list(dict.fromkeys([*self.candidates(model.candidates), *listed]))
        found = [placement for placement in listed if placement] or [replicated(self.op, model.mesh)]
        options = model.problem.options
        inputs = [None if None in own else options(own) for own in zip(*(each.inputs for each in found))]
        outputs = [options(layout.settled for layout in own) for own in zip(*(each.outputs for each in found))]
        return _Table(found, np.array([self.cost(model.costs, each) for each in found]), inputs, outputs, follows)


_STRATEGIES: dict[type, type[Strategy[Any]]] = {Op: Strategy}


def strategy_for(kind: type) -> Callable[[AStrategy], AStrategy]:
    """Register a strategy for a class of op and its subclasses, or for all ops whose `dims()` have this class."""

    def register(strategy: AStrategy) -> AStrategy:
        _STRATEGIES[kind] = strategy
        return strategy

    return register


def strategy_of(op: Op) -> Strategy[Any]:
    """Return the strategy for the op's `dims()` if it has any, and otherwise the one for its class."""
    kind = type(op.einsum or op.dims() or op)
    return next(_STRATEGIES[base] for base in kind.__mro__ if base in _STRATEGIES)(op)


def add_graph(model: Model, graph: Graph, trips: float) -> None:
    """Add the choices of all the ops of a graph that runs `trips` times."""
    for op in graph.ops:
        strategy, tensors = strategy_of(op), (*op.inputs, *op.outputs)
        if strategy.replicates_when_small and all(model.scale.is_small(tensor.size) for tensor in tensors):
            strategy.add_replicated(model, trips)
        else:
            strategy.add_choices(model, trips)
