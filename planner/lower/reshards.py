"""Applies the solver's solution: gives every tensor a layout, and inserts reshards wherever layouts differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from planner.ir.graph import Graph, Op, needed
from planner.ir.inserted import reshard_ops
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.solver.candidates import Candidates
from planner.solver.model import Solution
from planner.solver.placement import Placement
from planner.solver.strategies import ListedStrategy, strategy_of


def rewrite(graph: Graph, solution: Solution, candidates: Candidates) -> Graph:
    """Return a new graph whose tensors have layouts."""
    return _Rewriter(graph, solution, _free_placements(graph, solution, candidates)).body(graph, Op(name="result"))


def _free_placements(graph: Graph, solution: Solution, candidates: Candidates) -> dict[Op, list[Placement]]:
    """Return, for each op with a free result, a placement for each layout in which that result is needed."""
    wanted: dict[Tensor, dict[Layout, None]] = {}
    found: dict[Op, list[Placement]] = {}

    def want(tensors: Sequence[Tensor], layouts: Sequence[Layout | None]) -> None:
        for tensor, layout in zip(tensors, layouts):
            if layout:
                wanted.setdefault(tensor, {})[layout] = None

    def visit(graph: Graph) -> None:
        # Going backwards, all the readers of a result have been seen before its producer.
        want(graph.outputs, solution.results[graph])
        for op in reversed(graph.ops):
            for body in op.bodies:
                visit(body)
            if op in solution.placements:
                want(op.inputs, solution.placements[op][1].inputs)
                continue
            strategy = strategy_of(op)
            assert isinstance(strategy, ListedStrategy)
            placements = [strategy.following(len(op.inputs), layout) for layout in wanted.get(op.output, ())]
            if not placements or None in placements:
                placements.append(next(filter(None, strategy.candidates(candidates))))
            found[op] = list(dict.fromkeys(filter(None, placements)))
            for placement in found[op]:
                want(op.inputs, placement.inputs)

    visit(graph)
    return found


class _Scope(NamedTuple):
    """A graph or body that is being written.

    Attributes:
        ops: Its ops so far.
        is_branch: Whether it may not run at all, so that no work should be moved out of it.
    """

    ops: list[Op]
    is_branch: bool


class _Rewriter:
    """Builds the new graph. Strategies see it as a `planner.solver.strategies.base.Rewriter`."""

    def __init__(self, graph: Graph, solution: Solution, free_placements: dict[Op, list[Placement]]) -> None:
        self.shared: dict[Hashable, Any] = {}
        self._solution, self._free_placements, self._producers = solution, free_placements, graph.producers
        # For each tensor of the original graph, its copies in the new graph, by layout.
        self._versions: dict[Tensor, dict[Layout, Tensor]] = {}
        self._scopes: list[_Scope] = []
        # For each tensor of the new graph that may be read now, the index of the scope that defines it.
        self._scope_of: dict[Tensor, int] = {}
        all_ops = [op for op, _ in graph.walk()]
        results = (t for body in (graph, *(b for op in all_ops for b in op.bodies)) for t in body.outputs)
        self._uses = Counter([*(t for op in all_ops for t in op.inputs), *results])

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def is_in_scope(self, tensor: Tensor | None) -> bool:
        return tensor in self._scope_of

    def use_count(self, tensor: Tensor) -> int:
        return self._uses[tensor]

    def add(self, op: Op, depth: int | None = None) -> Sequence[Tensor]:
        depth = self.depth if depth is None else depth
        self._scopes[depth].ops.append(op)
        self._scope_of.update(dict.fromkeys(op.outputs, depth))
        return op.outputs

    def resharded(self, tensor: Tensor, layout: Layout, cause: Op) -> Tensor:
        """The steps are hoisted out of loops that do not change the tensor, but never out of a branch."""
        depth = self.depth
        while depth > self._scope_of[tensor] and not self._scopes[depth].is_branch:
            depth -= 1
        for step in reshard_ops(tensor, layout, cause):
            (tensor,) = self.add(step, depth)
        return tensor

    def body(self, graph: Graph, owner: Op) -> Graph:
        """Return the rewritten graph or body. Reshards of results that no op produces are charged to `owner`."""
        self._scopes.append(_Scope([], owner.runs_one_body))
        inputs = tuple(_with_layout(tensor, self._solution.layouts[tensor]) for tensor in graph.inputs)
        for tensor, placed in zip(graph.inputs, inputs):
            self._scope_of[placed] = self.depth
            self._versions[tensor] = {placed.layout: placed}
        for op in graph.ops:
            if op in self._free_placements:
                for placement in self._free_placements[op]:
                    self._place(op, 0, placement)
            else:
                self._place(op, *self._solution.placements[op])
        results = zip(graph.outputs, self._solution.results[graph])
        outputs = tuple(self._in_layout(x, layout, self._producers.get(x, owner)) for x, layout in results)
        written = self._scopes.pop().ops
        for tensor in (*inputs, *(tensor for op in written for tensor in op.outputs)):
            del self._scope_of[tensor]
        return Graph(inputs, needed(written, outputs), outputs)

    def _in_layout(self, tensor: Tensor, layout: Layout | None, cause: Op) -> Tensor:
        """Return the copy of an original tensor that has `layout`. It is resharded only once for all readers."""
        versions = self._versions[tensor]
        first = next(iter(versions.values()))
        if layout is None:
            return first
        if not self.is_in_scope(versions.get(layout)):
            versions[layout] = self.resharded(first, layout, cause)
        return versions[layout]

    def _place(self, op: Op, index: int, placement: Placement) -> None:
        placed = op.but(
            inputs=tuple(self._in_layout(x, layout, op) for x, layout in zip(op.inputs, placement.inputs)),
            outputs=tuple(map(_with_layout, op.outputs, placement.outputs)),
            bodies=tuple(self.body(body, op) for body in op.bodies),
            implementation=placement.name,
            implementation_index=index,
            traffic=placement.traffic,
        )
        for tensor, result in zip(op.outputs, strategy_of(op).place(self, placed, placement)):
            reduced = self.resharded(result, result.layout.settled, op)
            self._versions.setdefault(tensor, {})[reduced.layout] = reduced


def _with_layout(like: Tensor, layout: Layout) -> Tensor:
    return Tensor(layout.shape, like.dtype, layout, like.annotated, like.parameter)
