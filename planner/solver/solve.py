"""Chooses a placement for every op, so that the total cost is least.

Few ops need a decision of their own:

- Small tensors are replicated.
- *Free* tensors, which follow from small ones alone, are recomputed in whatever layout a reader needs.
- An op that can run on its largest input in any layout *follows* that input.

The decisions that remain, including those in loops and branches, form one `Problem`. Each op adds its own through
its `Strategy`.

Following costs nothing until a tensor has to be resharded, and then it may miss a better place for the reshard. So
the ops around the reshards of the first solution are *reopened*: in a second problem each of them decides for
itself, and readers that need the same layout share the cost of reaching it. The cheaper solution is kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from planner.comm.costs import Costs
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.sharding.target import Target
from planner.solver.candidates import Candidates
from planner.solver.model import Model, Solution
from planner.solver.neighbourhood import ops_around
from planner.solver.problem import Choice
from planner.solver.strategies import add_graph

# An argument or result leaves its usual layout only if that saves more than this share of its bytes.
UNUSUAL_BOUNDARY_COST = 0.6
# The second problem is bounded: it reopens this many ops around each of this many reshards, the most expensive.
OPS_PER_RESHARD = 8
MAX_RESHARDS = 256


def solve(
    graph: Graph,
    candidates: Candidates,
    costs: Costs,
    target: Target,
    arguments: Sequence[Layout | None],
    results: Sequence[Layout | None],
) -> Solution:
    """Return the cheapest solution found. `arguments` and `results` fix those layouts that are not `None`."""
    first = Model(graph, candidates, costs, target)
    solution = _solved(first, arguments, results)
    if reopened := ops_around(graph, first.resharded[:MAX_RESHARDS], first.choices, OPS_PER_RESHARD):
        second = Model(graph, candidates, costs, target, first, reopened)
        return min(solution, _solved(second, arguments, results), key=lambda each: each.cost)
    return solution


def _solved(model: Model, arguments: Sequence[Layout | None], results: Sequence[Layout | None]) -> Solution:
    graph, boundary = model.graph, _Boundary(model)
    boundary.add_arguments(arguments)
    add_graph(model, graph, 1)
    pads = model.target.pads_results
    model.demand_outputs(graph, [boundary.choice(*each, pads) for each in zip(graph.outputs, results)])
    return model.solve()


class _Boundary:
    """The layouts of the program's arguments and results."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._by_type: dict[Hashable, Choice] = {}

    def add_arguments(self, layouts: Sequence[Layout | None]) -> None:
        model, scale = self._model, self._model.scale
        # A catalogue may come as many files, each too short to count as large. So add up those with equal columns.
        total_size = Counter[Hashable]()
        for tensor in model.graph.inputs:
            total_size[tensor.shape[1:], tensor.dtype] += tensor.size
        for tensor, given in zip(model.graph.inputs, layouts):
            is_large = scale.is_large(total_size[tensor.shape[1:], tensor.dtype])
            if not given and is_large and not scale.is_small(tensor.size):
                given = next(iter(model.candidates.for_catalogue(tensor.shape)), None)
            outside = model.input_choices[tensor] = self.choice(tensor, given, model.target.pads_arguments)
            if given or not scale.is_small(tensor.size):
                model.produce(tensor, model.new_choice(tensor, 1, outside.options.layouts), 1)

    def choice(self, tensor: Tensor, given: Layout | None, may_pad: bool) -> Choice:
        """Arguments and results of one type share a layout, so a result can be passed back in without moving."""
        model = self._model
        if given or model.scale.is_small(tensor.size):
            return model.fixed(given or Layout(model.mesh, tensor.shape))
        padded = self._padded_blocks(tensor) if may_pad else ()
        if (key := (tensor.type, padded)) not in self._by_type:
            layouts = padded or model.candidates.at_boundary(tensor.shape)
            if not padded and not model.scale.is_large(tensor.size):
                layouts = (*layouts, Layout(model.mesh, tensor.shape))
            choice = self._by_type[key] = model.problem.choice(layouts, tensor.dtype.itemsize, 1)
            unusual = np.arange(len(choice.options.layouts)) > 0
            model.problem.charge(
                choice.variable, unusual * UNUSUAL_BOUNDARY_COST * tensor.nbytes / model.mesh.size
            )
        return self._by_type[key]

    def _padded_blocks(self, tensor: Tensor) -> tuple[Layout, ...]:
        """Return layouts in padded blocks, if the tensor is large and equal blocks would replicate it."""
        candidates, shape = self._model.candidates, tensor.shape
        if not self._model.scale.is_reported(tensor.size) or candidates.at_boundary(shape)[0].replicas == 1:
            return ()
        if given := candidates.real_space(shape):
            return (given,)
        in_blocks = (each for each in candidates(shape) if all(map(each.is_blocked, range(tensor.ndim))))
        return candidates.for_catalogue(shape) or tuple(each for each in in_blocks if each.replicas == 1)
