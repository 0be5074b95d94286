"""Connects a graph's tensors and ops to the variables of a `Problem`. Strategies add their ops to it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from planner.comm.costs import Costs
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.sharding.target import Target
from planner.solver.candidates import Candidates
from planner.solver.demands import Demand
from planner.solver.placement import Placement
from planner.solver.problem import Choice, Problem

T = TypeVar("T")


@dataclass
class Solution:
    """What the solver has chosen.

    Attributes:
        placements: For each op, the index of its placement among those considered, and that placement. An op
            with a free result has none: it is recomputed in each layout that a reader needs.
        layouts: The layouts of the inputs of the graph and of its bodies.
        results: The layouts of the outputs of the graph and of its bodies.
        cost: The cost that was minimised.
    """

    placements: dict[Op, tuple[int, Placement]] = field(default_factory=dict)
    layouts: dict[Tensor, Layout] = field(default_factory=dict)
    results: dict[Graph, tuple[Layout, ...]] = field(default_factory=dict)
    cost: float = 0.0


class Model:
    """The layout problem of one graph, while it is being built.

    A strategy says in which layout its op *produces* each result and *demands* each input. The model charges for
    the reshards in between. Many methods take `trips`, the number of times that the op runs in one call.

    Attributes:
        reopened: The ops that choose for themselves, even if they could follow an input.
        no_choice: A variable with a single value, for layouts that are fixed.
        choices: The layout in which each tensor is produced. Free and small replicated tensors have none.
        input_choices: The layouts of the inputs of the graph and of its bodies.
        output_choices: The layouts of the outputs of the graph and of its bodies.
        readouts: For each op, a function that returns its entry in `Solution.placements` once all is solved.
        resharded: After `solve`, the tensors that have to be resharded, the most expensive first.
    """

    def __init__(
        self,
        graph: Graph,
        candidates: Candidates,
        costs: Costs,
        target: Target,
        earlier: Model | None = None,
        reopened: Collection[Op] = (),
    ) -> None:
        """An `earlier` model of the same graph passes on what it has already worked out."""
        self.graph, self.candidates, self.costs, self.target = graph, candidates, costs, target
        self.mesh, self.scale, self.reopened = costs.mesh, costs.scale, reopened
        self.problem: Problem = earlier.problem.emptied() if earlier else Problem(costs)
        self.no_choice = self.problem.variable(1, 0.0)
        self.choices: dict[Tensor, Choice] = {}
        self.input_choices: dict[Tensor, Choice] = {}
        self.output_choices: dict[Graph, list[Choice]] = {}
        self.readouts: dict[Op, Callable[[], tuple[int, Placement]]] = {}
        self.resharded: list[Tensor] = []
        self._demands: dict[Tensor, Demand] = {}
        self._cache: dict[Hashable, Any] = earlier._cache if earlier else {}

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, once for each key, so that equal ops share their cost tables."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def fixed(self, layout: Layout) -> Choice:
        """Return a choice that has only this layout."""
        return Choice(self.no_choice, self.problem.options([layout]))

    def new_choice(self, tensor: Tensor, trips: float, also: Sequence[Layout] = ()) -> Choice:
        """Return a new choice among the usual candidates for the tensor's shape and the layouts in `also`."""
        if self.scale.is_small(tensor.size) and not also:
            return self.fixed(Layout(self.mesh, tensor.shape))
        return self.problem.choice([*self.candidates(tensor.shape), *also], tensor.dtype.itemsize, trips)

    def choice_of(self, tensor: Tensor, trips: float) -> Choice:
        """Return the tensor's own choice or, if it is available in any layout for free, a new one."""
        return self.choices.get(tensor) or self.new_choice(tensor, trips)

    def layouts_of(self, tensors: Iterable[Tensor]) -> list[Layout]:
        """Return all the layouts in which these tensors may be produced."""
        return [layout for t in tensors if t in self.choices for layout in self.choices[t].options.layouts]

    def produce(self, tensor: Tensor, choice: Choice, trips: float) -> None:
        """Record the layout in which a tensor is produced. A small one counts only if it has to be split."""
        must_be_split = choice.variable == self.no_choice and choice.options.layouts[0].splits
        if not self.scale.is_small(tensor.size) or must_be_split:
            self.choices[tensor] = choice
            source = self.input_choices.get(tensor, choice)
            self._demands[tensor] = Demand(source, choice, tensor.dtype.itemsize, trips)

    def demand(self, tensor: Tensor, wanted: Choice) -> None:
        """Record that a reader needs the tensor in this layout."""
        if tensor in self._demands:
            self._demands[tensor].wanted[wanted] = None

    def demand_outputs(self, graph: Graph, wanted: list[Choice]) -> None:
        """Record the layouts in which a graph or body has to return its outputs."""
        self.output_choices[graph] = wanted
        for tensor, choice in zip(graph.outputs, wanted):
            self.demand(tensor, choice)

    def solve(self) -> Solution:
        """Return the cheapest layouts. The cost counts each reshard once, even where the problem estimated it."""
        problem, shared = self.problem, {tensor for op in self.reopened for tensor in op.inputs}
        for tensor, demand in self._demands.items():
            (demand.charge_each_layout if tensor in shared else demand.charge_each_reader)(problem)
        cost = problem.solve()
        paid = {tensor: demand.paid(problem, self.costs) for tensor, demand in self._demands.items()}
        self.resharded = sorted((tensor for tensor in paid if paid[tensor]), key=lambda tensor: -paid[tensor])
        return Solution(
            {op: readout() for op, readout in self.readouts.items()},
            {tensor: problem.chosen(choice) for tensor, choice in self.input_choices.items()},
            {body: tuple(map(problem.chosen, choices)) for body, choices in self.output_choices.items()},
            cost + sum(paid.values()),
        )
