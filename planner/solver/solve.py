"""Chooses a strategy for every op.

Few ops get a decision of their own. Small tensors are replicated; *free* tensors, made from small
ones alone, are made again in whatever layout a reader wants; and an op that can run on its largest
input however that is laid out *follows* it. The rest is one `Problem`, loops and branches included.

Following costs nothing until a tensor has to be resharded. So the ops around the reshards of the
first answer are *reopened*: in a second problem each decides for itself, and readers that want one
layout share its price. The cheaper answer stands.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from planner.comm.costs import Costs
from planner.ir import ops
from planner.ir.dims import Derived, Pinned
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.sharding.target import Target
from planner.solver import strategies
from planner.solver.candidates import Candidates
from planner.solver.demands import Demand
from planner.solver.fft_paths import FftPaths
from planner.solver.indexing import IndexingWays, row_operands
from planner.solver.locality import by_row_number
from planner.solver.neighbourhood import ops_around
from planner.solver.problem import Choice, Options, Problem
from planner.solver.strategies import Strategy

# An argument or result leaves its usual layout only to save more than this share of its bytes.
BOUNDARY_HABIT = 0.6
# So many ops are reopened around each of so many reshards, the dearest: this bounds the second problem.
REACH = 8
RESHARDS = 256


@dataclass
class Solution:
    """`layouts` has the inputs of the graph and its bodies; free ops have no strategy. `cost` was minimised."""

    strategies: dict[Op, tuple[int, Strategy]] = field(default_factory=dict)
    layouts: dict[Tensor, Layout] = field(default_factory=dict)
    results: dict[Graph, tuple[Layout, ...]] = field(default_factory=dict)
    cost: float = 0.0


class _Table(NamedTuple):
    strategies: list[Strategy]
    costs: np.ndarray
    inputs: list[Options | None]
    outputs: list[Options]


def solve(
    graph: Graph,
    candidates: Candidates,
    costs: Costs,
    target: Target,
    arguments: Sequence[Layout | None],
    results: Sequence[Layout | None],
) -> Solution:
    """`arguments` and `results` dictate boundary layouts where they are not `None`."""
    first = _Solver(candidates, costs, target, Problem(costs), {}, ())
    solution = first.run(graph, arguments, results)
    if reopened := ops_around(graph, first.resharded[:RESHARDS], first.choices, REACH):
        second = _Solver(candidates, costs, target, first.problem.emptied(), first.cache, reopened)
        return min(solution, second.run(graph, arguments, results), key=lambda each: each.cost)
    return solution


class _Solver:
    def __init__(
        self,
        candidates: Candidates,
        costs: Costs,
        target: Target,
        problem: Problem,
        cache: dict[Hashable, Any],
        reopened: Collection[Op],
    ) -> None:
        self.candidates, self.costs, self.target = candidates, costs, target
        self.mesh, self.scale = costs.mesh, costs.scale
        self.problem, self.cache, self.reopened = problem, cache, reopened
        self.constant = self.problem.variable(1, 0.0)
        self.choices: dict[Tensor, Choice] = {}  # neither free nor replicated for being small
        self.demands: dict[Tensor, Demand] = {}
        self.resharded: list[Tensor] = []  # the dearest first
        self.boundaries: dict[Hashable, Choice] = {}
        self.ports: dict[Tensor, Choice] = {}
        self.ends: dict[Graph, list[Choice]] = {}
        self.readouts: dict[Op, Callable[[], tuple[int, Strategy]]] = {}

    def run(self, graph: Graph, arguments: Sequence[Layout | None], results: Sequence[Layout | None]) -> Solution:
        self.by_row_number = by_row_number(graph)
        # The files of one catalogue are large together, however many there are.
        together = Counter[Hashable]()
        for tensor in graph.inputs:
            together[tensor.shape[1:], tensor.dtype] += tensor.size
        for tensor, given in zip(graph.inputs, arguments):
            is_large = self.scale.is_large(together[tensor.shape[1:], tensor.dtype])
            if not given and is_large and not self.scale.is_small(tensor.size):
                given = next(iter(self.candidates.for_catalogue(tensor.shape)), None)
            outside = self.ports[tensor] = self.boundary(tensor, given)
            if given or not self.scale.is_small(tensor.size):
                self.define(tensor, self.open_choice(tensor, 1, outside.options.layouts), 1)
        self.visit(graph, 1)
        self.finish(graph, [self.boundary(t, given) for t, given in zip(graph.outputs, results)])
        cost = self.choose()
        return Solution(
            {op: readout() for op, readout in self.readouts.items()},
            {tensor: self.problem.chosen(choice) for tensor, choice in self.ports.items()},
            {body: tuple(map(self.problem.chosen, ends)) for body, ends in self.ends.items()},
            cost,
        )

    def fixed(self, layout: Layout) -> Choice:
        return Choice(self.constant, self.problem.options([layout]))

    def boundary(self, tensor: Tensor, given: Layout | None) -> Choice:
        """Arguments and results of one type share a layout, so results go back in unmoved."""
        if given or self.scale.is_small(tensor.size):
            return self.fixed(given or Layout(self.mesh, tensor.shape))
        if (key := (tensor.shape, tensor.dtype)) not in self.boundaries:
            layouts = self.candidates.at_boundary(tensor.shape)
            if not self.scale.is_large(tensor.size):
                layouts = (*layouts, Layout(self.mesh, tensor.shape))
            choice = self.boundaries[key] = self.problem.choice(layouts, tensor.dtype.itemsize, 1)
            unusual = np.arange(len(choice.options.layouts)) > 0
            self.problem.charge(choice.variable, unusual * BOUNDARY_HABIT * tensor.nbytes / self.mesh.size)
        return self.boundaries[key]

    def layouts_of(self, tensors: Iterable[Tensor]) -> list[Layout]:
        return [layout for t in tensors if t in self.choices for layout in self.choices[t].options.layouts]

    def open_choice(self, tensor: Tensor, trips: float, also: Sequence[Layout] = ()) -> Choice:
        if self.scale.is_small(tensor.size) and not also:
            return self.fixed(Layout(self.mesh, tensor.shape))
        return self.problem.choice([*self.candidates(tensor.shape), *also], tensor.dtype.itemsize, trips)

    def define(self, tensor: Tensor, choice: Choice, trips: float) -> None:
        if not self.scale.is_small(tensor.size) or (
            choice.variable == self.constant and choice.options.layouts[0].splits
        ):
            self.choices[tensor] = choice
            self.demands[tensor] = Demand(self.ports.get(tensor, choice), choice, tensor.dtype.itemsize, trips)

    def demand(self, tensor: Tensor, wanted: Choice) -> None:
        if tensor in self.demands:
            self.demands[tensor].wanted[wanted] = None

    def choose(self) -> float:
        """Solves the problem, and returns what the answer really costs."""
        shared = {tensor for op in self.reopened for tensor in op.inputs}
        for tensor, demand in self.demands.items():
            (demand.charge_each_layout if tensor in shared else demand.charge_each_reader)(self.problem)
        cost = self.problem.solve()
        paid = {tensor: demand.paid(self.problem, self.costs) for tensor, demand in self.demands.items()}
        self.resharded = sorted((tensor for tensor in paid if paid[tensor]), key=lambda tensor: -paid[tensor])
        return cost + sum(paid.values())

    def finish(self, body: Graph, ends: list[Choice]) -> None:
        self.ends[body] = ends
        for tensor, end in zip(body.outputs, ends):
            self.demand(tensor, end)

    def visit(self, graph: Graph, trips: float) -> None:
        for op in graph.ops:
            dims = op.einsum or op.dims()
            if isinstance(op, ops.Loop):
                self.loop(op, trips)
            elif isinstance(op, ops.Cond):
                self.branches(op, trips)
            elif isinstance(op, ops.Barrier):
                self.barrier(op, trips)
            elif isinstance(dims, Pinned):
                self.settle(op, strategies.pinned(op, dims), trips)
            elif isinstance(op, ops.Annotation) or isinstance(dims, Derived):
                self.select(op, trips)
            elif not (dims or op.can_split) or all(self.scale.is_small(t.size) for t in (*op.inputs, *op.outputs)):
                self.settle(op, strategies.whole(op, self.mesh), trips)
            elif isinstance(op, ops.Fft):
                self.fft(op, trips)
            elif isinstance(op, ops.Indexing) and not dims:
                self.indexing(op, trips)
            elif not self.is_free(op):
                self.select(op, trips)

    def is_free(self, op: Op) -> bool:
        if len(op.outputs) != 1 or op.effectful or any(tensor in self.choices for tensor in op.inputs):
            return False
        if einsum := op.einsum:
            movable = not einsum.exchange or isinstance(op, ops.Move)
            return (
                movable
                and not einsum.reduction
                and None not in einsum.outputs[0]
                and all(op.output.size >= tensor.size for tensor in op.inputs)
            )
        return isinstance(op, ops.Reshape)

    def settle(self, op: Op, strategy: Strategy, trips: float) -> None:
        for tensor, layout in zip(op.inputs, strategy.inputs):
            if layout and tensor in self.choices:
                self.demand(tensor, self.fixed(layout))
        for tensor, layout in zip(op.outputs, strategy.outputs):
            if layout.splits or not self.scale.is_small(tensor.size):
                self.define(tensor, self.fixed(layout), trips)
                if not isinstance(op.dims(), Pinned):  # what is made whole can be cut in any way
                    self.define(tensor, self.open_choice(tensor, trips), trips)
        self.readouts[op] = lambda: (0, strategy)

    def select(self, op: Op, trips: float) -> None:
        placed = [i for i, tensor in enumerate(op.inputs) if tensor in self.choices]
        if not op.einsum and isinstance(op.dims(), Derived):
            placed = placed[:1] if 0 in placed else []
        position = max(placed, key=lambda i: op.inputs[i].size, default=None)
        leader = None if position is None else self.choices[op.inputs[position]]
        shapes = tuple((tensor.shape, tensor.dtype.itemsize) for tensor in (*op.inputs, *op.outputs))
        reopened = op in self.reopened and bool(op.einsum or isinstance(op, ops.Reshape))
        if (
            key := (op.kind, op.einsum or op.key, shapes, position, leader and leader.options, reopened)
        ) not in self.cache:
            self.cache[key] = self.tabulate(op, position, leader, reopened)
        follows, table = self.cache[key]
        if follows and leader:
            variable = leader.variable
        elif len(table.strategies) == 1:
            variable = self.constant
        else:
            variable = self.problem.variable(len(table.strategies), table.costs.min())
        self.adopt(op, variable, table, trips)

    def adopt(self, op: Op, variable: int, table: _Table, trips: float) -> None:
        self.problem.charge(variable, trips * table.costs)
        for tensor, options in zip(op.inputs, table.inputs):
            if options:
                self.demand(tensor, Choice(variable, options))
        for tensor, options in zip(op.outputs, table.outputs):
            self.define(tensor, Choice(variable, options), trips)
        self.readouts[op] = lambda: (index := self.problem.values[variable], table.strategies[index])

    def tabulate(self, op: Op, position: int | None, leader: Choice | None, reopened: bool) -> tuple[bool, _Table]:
        led: list[Strategy | None] = []
        follows = False
        if leader and position is not None:
            led = [strategies.following(op, position, layout) for layout in leader.options.layouts]
            follows = all(led) and not reopened and not self.deserves_a_choice(op, position)
        if not follows:
            led = list(dict.fromkeys([*strategies.unprompted(op, self.candidates), *led]))
        found = [strategy for strategy in led if strategy] or [strategies.whole(op, self.mesh)]
        inputs = [
            None if None in layouts else self.problem.options(layouts)
            for layouts in zip(*(s.inputs for s in found))
        ]
        outputs = [
            self.problem.options(layout.settled for layout in each) for each in zip(*(s.outputs for s in found))
        ]
        return follows, _Table(found, np.array([self.price(op, strategy) for strategy in found]), inputs, outputs)

    def deserves_a_choice(self, op: Op, position: int) -> bool:
        """Whether following could hide a much better strategy."""
        einsum, leader = op.einsum, op.inputs[position]
        if not einsum:
            return False
        if any(
            not self.scale.is_large(leader.size) and self.scale.is_large(t.size) for t in (*op.inputs, *op.outputs)
        ):
            return True
        sizes = {label: size for t, own in zip(op.outputs, einsum.outputs) for label, size in zip(own, t.shape)}
        new = [size for label, size in sizes.items() if label not in einsum.inputs[position]]
        if max(new, default=0) > 4 * max(leader.shape, default=1):
            return True
        return bool(einsum.exchange and not isinstance(op, ops.Move)) or bool(
            einsum.reduction and len(op.inputs) > 1
        )

    def price(self, op: Op, strategy: Strategy) -> float:
        results = zip(op.outputs, strategy.outputs)
        reducing = sum(self.costs.resharding(own, own.settled, tensor.dtype.itemsize) for tensor, own in results)
        return (
            op.cost(self.costs, strategy.inputs, strategy.outputs)
            + self.costs.sending(strategy.traffic)
            + reducing
        )

    def source_of(self, tensor: Tensor, trips: float) -> Choice:
        return self.choices.get(tensor) or self.open_choice(tensor, trips)

    def fft(self, op: ops.Fft, trips: float) -> None:
        key = op.key
        paths = self.cache.setdefault(key, FftPaths(op, self.candidates, self.costs))
        source = self.source_of(op.inputs[0], trips)
        result = self.problem.choice(paths.layouts(op.output.shape), op.output.dtype.itemsize, trips)
        self.problem.tie(source, result, key, lambda a, b: paths.between(a, b).cost, trips)
        self.define(op.output, result, trips)

        def readout() -> tuple[int, Strategy]:
            end = self.problem.chosen(result)
            passes = paths.between(self.problem.chosen(source), end).passes
            return self.problem.values[result.variable], Strategy(
                "passes", (passes[0].source,), (end,), (), passes
            )

        self.readouts[op] = readout

    def indexing(self, op: ops.Indexing, trips: float) -> None:
        grid, *per_row = op.inputs
        key = op.key, (has_cells := op not in self.by_row_number)
        ways = self.cache.setdefault(key, IndexingWays(op, self.candidates, self.costs, self.target, has_cells))
        like = Tensor(op.rows.shape, grid.dtype)
        rows = self.open_choice(like, trips, self.layouts_of(t for t in per_row if t.shape == like.shape))
        if (key, rows.options) not in self.cache:
            operands = zip(*(row_operands(op, layout) for layout in rows.options.layouts))
            self.cache[key, rows.options] = [self.problem.options(layouts) for layouts in operands]
        for tensor, options in zip(per_row, self.cache[key, rows.options]):
            self.demand(tensor, Choice(rows.variable, options))
        held = self.source_of(grid, trips)
        self.problem.tie(held, rows, key, lambda a, b: ways.best(a, b)[0], trips)
        self.define(op.output, held if isinstance(op, ops.Put) else rows, trips)

        def readout() -> tuple[int, Strategy]:
            _, strategy = ways.best(self.problem.chosen(held), self.problem.chosen(rows))
            return ("local", "masked", "routed").index(strategy.name), strategy

        self.readouts[op] = readout

    def barrier(self, op: Op, trips: float) -> None:
        ends = [self.source_of(tensor, trips) for tensor in op.inputs]
        self.ported(op, ends, ends, trips)

    def ported(self, op: Op, inputs: Sequence[Choice], outputs: Sequence[Choice], trips: float) -> None:
        for tensor, choice in zip(op.inputs, inputs):
            self.demand(tensor, choice)
        for tensor, choice in zip(op.outputs, outputs):
            self.define(tensor, choice, trips)
        chosen = self.problem.chosen
        self.readouts[op] = lambda: (0, Strategy(op.kind, tuple(map(chosen, inputs)), tuple(map(chosen, outputs))))

    def annotated_in(self, op: Op, tensor: Tensor) -> list[Layout]:
        """The layouts that annotations inside `op` give to tensors of this shape."""
        if op not in self.cache:
            inside = (inner for body in op.bodies for inner, _ in body.walk())
            self.cache[op] = [inner.layout for inner in inside if isinstance(inner, ops.Annotation)]
        return [layout for layout in self.cache[op] if layout.shape == tensor.shape]

    def loop(self, op: ops.Loop, trips: float) -> None:
        *tests, step = op.bodies
        count = op.carries
        inner = trips * max(op.trips, 1)
        carries = [
            self.open_choice(tensor, trips, [*self.layouts_of([tensor]), *self.annotated_in(op, tensor)])
            for tensor in op.inputs[:count]
        ]
        sliced = [self.element_choice(t, op.trips, trips) for t in step.inputs[count:]]
        for body in op.bodies:
            for tensor, choice in zip(body.inputs, [*carries, *sliced]):
                self.ports[tensor] = choice
                self.define(tensor, choice, inner)
            self.visit(body, inner)
        for test in tests:
            self.finish(test, [self.fixed(Layout(self.mesh, ()))])
        stacked = [self.element_choice(t, op.trips, trips, self.layouts_of([t])) for t in step.outputs[count:]]
        self.finish(step, [*carries, *stacked])

        def stack(choice: Choice) -> Choice:
            return Choice(
                choice.variable, self.problem.options(each.stacked(op.trips) for each in choice.options.layouts)
            )

        self.ported(op, [*carries, *map(stack, sliced)], [*carries, *map(stack, stacked)], trips)

    def element_choice(self, element: Tensor, length: int, trips: float, also: Sequence[Layout] = ()) -> Choice:
        if self.scale.is_small(element.size) and not self.scale.is_large(length * element.size):
            return self.fixed(Layout(self.mesh, element.shape))
        choice = self.problem.choice([*self.candidates(element.shape), *also], element.dtype.itemsize, trips)
        held = [
            self.costs.holding(each.stacked(length), element.dtype.itemsize) for each in choice.options.layouts
        ]
        self.problem.charge(choice.variable, trips * np.array(held))
        return choice

    def branches(self, op: Op, trips: float) -> None:
        for body in op.bodies:
            self.visit(body, trips)
        ends = [
            self.open_choice(tensor, trips, self.layouts_of(body.outputs[i] for body in op.bodies))
            for i, tensor in enumerate(op.outputs)
        ]
        for body in op.bodies:
            self.finish(body, ends)
        self.ported(op, [self.fixed(Layout(self.mesh, ()))], ends, trips)
