"""Turns a graph and its solution into one whose tensors have layouts and whose traffic is ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from planner.comm.halo import Halo
from planner.comm.reshard import steps_between
from planner.ir import ops
from planner.ir.graph import Graph, Op, needed
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout
from planner.solver import strategies
from planner.solver.candidates import Candidates
from planner.solver.solve import Solution
from planner.solver.strategies import Strategy


def rewrite(graph: Graph, solution: Solution, candidates: Candidates) -> Graph:
    rewriter = _Rewriter(graph, solution, candidates)
    rewriter.collect_wishes(graph)
    return rewriter.body(graph, Op(name="result"))


class _Rewriter:
    def __init__(self, graph: Graph, solution: Solution, candidates: Candidates) -> None:
        self.solution, self.candidates = solution, candidates
        self.wishes: dict[Tensor, dict[Layout, None]] = {}
        self.remakes: dict[Op, list[Strategy]] = {}
        self.versions: dict[Tensor, dict[Layout, Tensor]] = {}
        self.scopes: list[tuple[list[Op], bool]] = []  # the ops so far, and whether they always run
        self.depth: dict[Tensor, int] = {}  # of the placed tensors that are in scope
        self.widened: dict[tuple[Tensor, Halo], Tensor] = {}
        self.unfolded: dict[Tensor, tuple[Any, Tensor, Tensor]] = {}
        self.producers: dict[Tensor, Op] = {}
        everything = [op for op, _ in graph.walk()]
        results = (t for body in (graph, *(b for op in everything for b in op.bodies)) for t in body.outputs)
        self.uses = Counter([*(t for op in everything for t in op.inputs), *results])

    def collect_wishes(self, graph: Graph) -> None:
        """Backwards, so that each free op knows all the layouts in which its result is wanted."""
        self.wish(graph.outputs, self.solution.results[graph])
        for op in reversed(graph.ops):
            for body in op.bodies:
                self.collect_wishes(body)
            if op in self.solution.strategies:
                self.wish(op.inputs, self.solution.strategies[op][1].inputs)
                continue
            wishes = self.wishes.get(op.output, ())
            made = [strategies.following(op, len(op.inputs), layout) for layout in wishes]
            if not made or None in made:
                made.append(next(filter(None, strategies.unprompted(op, self.candidates))))
            self.remakes[op] = list(dict.fromkeys(filter(None, made)))
            for strategy in self.remakes[op]:
                self.wish(op.inputs, strategy.inputs)

    def wish(self, tensors: Sequence[Tensor], layouts: Sequence[Layout | None]) -> None:
        for tensor, layout in zip(tensors, layouts):
            if layout:
                self.wishes.setdefault(tensor, {})[layout] = None

    def body(self, graph: Graph, owner: Op) -> Graph:
        self.scopes.append(([], not isinstance(owner, ops.Cond)))
        inputs = tuple(self.fresh(tensor, self.solution.layouts[tensor]) for tensor in graph.inputs)
        for tensor, placed in zip(graph.inputs, inputs):
            self.depth[placed] = len(self.scopes) - 1
            self.versions[tensor] = {placed.layout: placed}
        for op in graph.ops:
            self.producers.update(dict.fromkeys(op.outputs, op))
            if op in self.remakes:
                for strategy in self.remakes[op]:
                    self.place(op, 0, strategy)
            else:
                self.place(op, *self.solution.strategies[op])
        ends = zip(graph.outputs, self.solution.results[graph])
        outputs = tuple(self.fetch(tensor, layout, self.producers.get(tensor, owner)) for tensor, layout in ends)
        made, _ = self.scopes.pop()
        for tensor in (*inputs, *(tensor for op in made for tensor in op.outputs)):
            del self.depth[tensor]
        return Graph(inputs, needed(made, outputs), outputs)

    def fresh(self, like: Tensor, layout: Layout) -> Tensor:
        return Tensor(layout.shape, like.dtype, layout, like.annotated, like.parameter)

    def append(self, op: Op, depth: int = -1) -> None:
        self.scopes[depth][0].append(op)
        self.depth.update(dict.fromkeys(op.outputs, depth % len(self.scopes)))

    def add(self, op: Op, depth: int = -1) -> Tensor:
        self.append(op, depth)
        return op.output

    def insert(self, op: Op, cause: Op, inputs: Sequence[Tensor], result: Tensor, depth: int = -1) -> Tensor:
        """An op of the rewriter's own, on behalf of `cause`."""
        where = {"name": op.name or op.kind, "source": cause.source, "origin": cause.origin, "chunk": cause.chunk}
        made = op.but(
            inputs=tuple(inputs), outputs=(result,), implementation=op.implementation or op.kind, **where
        )
        return self.add(made, depth)

    def outermost(self, tensor: Tensor) -> int:
        """The scope for work on `tensor` alone: out of the loops that do not change it, but not of branches."""
        depth = len(self.scopes) - 1
        while depth > self.depth[tensor] and self.scopes[depth][1]:
            depth -= 1
        return depth

    def moved(self, tensor: Tensor, layout: Layout, cause: Op) -> Tensor:
        depth = self.outermost(tensor)
        for step in steps_between(tensor.layout, layout) if tensor.layout != layout else ():
            traffic = step.traffic(tensor.dtype.itemsize)
            reshard = ops.Reshard(step, traffic=traffic, name=step.kind, implementation=step.kind)
            tensor = self.insert(reshard, cause, [tensor], _placed(tensor, step.target), depth)
        return tensor

    def fetch(self, tensor: Tensor, layout: Layout | None, cause: Op) -> Tensor:
        versions = self.versions[tensor]
        first = next(iter(versions.values()))
        if layout is None:
            return first
        if layout not in versions or versions[layout] not in self.depth:
            versions[layout] = self.moved(first, layout, cause)
        return versions[layout]

    def place(self, op: Op, index: int, strategy: Strategy) -> None:
        inputs = tuple(self.fetch(tensor, layout, op) for tensor, layout in zip(op.inputs, strategy.inputs))
        placed = op.but(
            inputs=inputs,
            outputs=tuple(map(self.fresh, op.outputs, strategy.outputs)),
            bodies=tuple(self.body(body, op) for body in op.bodies),
            implementation=strategy.name,
            implementation_index=index,
            traffic=strategy.traffic,
        )
        if isinstance(op, ops.Fft) and strategy.detail:
            results: Sequence[Tensor] = [self.fft(placed, strategy)]
        elif isinstance(placed, ops.Take) and strategy.name == "routed":
            results = [self.routed_take(placed, strategy.detail)]
        elif isinstance(placed, ops.Put) and strategy.name == "routed":
            results = [self.routed_put(placed, strategy.detail, self.uses[op.inputs[0]] == 1)]
        else:
            self.append(placed)
            results = placed.outputs
        for tensor, result in zip(op.outputs, results):
            settled = self.moved(result, result.layout.settled, op)
            self.versions.setdefault(tensor, {})[settled.layout] = settled

    def fft(self, op: Op, strategy: Strategy) -> Tensor:
        (tensor,) = op.inputs
        for fft, source, target in strategy.detail:
            stays_complex = fft.transform == "ifft"
            result = Tensor(target.shape, tensor.dtype if stays_complex else op.output.dtype, target)
            inputs = (self.moved(tensor, source, op),)
            tensor = self.add(
                op.but(
                    inputs=inputs,
                    outputs=(result,),
                    transform=fft.transform,
                    axes=fft.axes,
                    implementation="local",
                )
            )
        return self.moved(tensor, strategy.outputs[0], op)

    def reshaped(self, tensor: Tensor, layout: Layout, cause: Op) -> Tensor:
        if tensor.shape == layout.shape:
            return tensor
        return self.insert(ops.Reshape(implementation="local"), cause, [tensor], _placed(tensor, layout))

    def routed_take(self, op: ops.Take, halo: Halo) -> Tensor:
        """Takes from one grid share its halo."""
        grid = op.inputs[0]
        if self.widened.get((grid, halo)) not in self.depth:
            wide = self.reshaped(grid, halo.layout, op)
            if halo.schedules:
                fill = ops.HaloFill(halo.exchange, halo=halo, traffic=halo.exchange.traffic(grid.dtype.itemsize))
                wide = self.insert(fill, op, [wide], _placed(grid, halo.wide))
            self.widened[grid, halo] = wide
        return self.add(op.but(inputs=(self.widened[grid, halo], *op.indices), halo=halo))

    def routed_put(self, op: ops.Put, halo: Halo, is_only_reader: bool) -> Tensor:
        """Puts that follow each other into one grid share a halo, and fold it once."""
        (grid, *per_row), key = op.inputs, (halo, op.how, op.output.layout, len(self.scopes))
        earlier = self.unfolded.get(grid) if is_only_reader else None
        if earlier and earlier[0] == key:
            _, grid, wide = earlier
        else:
            wide = self.insert(ops.Identity(op.how), op, [], _placed(grid, halo.wide))
        total = wide = self.add(op.but(inputs=(wide, *per_row), outputs=(_placed(grid, halo.wide),), halo=halo))
        if halo.schedules:
            fold = ops.HaloFold(
                halo.exchange, op.how, halo=halo, traffic=halo.exchange.traffic(grid.dtype.itemsize)
            )
            total = self.insert(fold, op, [wide], _placed(grid, halo.layout))
        total = self.reshaped(total, grid.layout, op)
        if op.output.layout.partial:
            summed = self.insert(ops.Copy(name="partial"), op, [total], _placed(grid, op.output.layout))
            total = self.moved(summed, grid.layout, op)
        result = self.insert(ops.Combine(op.how, name=op.how), op, [grid, total], _placed(grid, grid.layout))
        self.unfolded[result] = (key, grid, wide)
        return result


def _placed(like: Tensor, layout: Layout) -> Tensor:
    return Tensor(layout.shape, like.dtype, layout)
