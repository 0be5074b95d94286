"""Turns a graph and its solution into one whose tensors have layouts and whose traffic is ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from planner import strategies
from planner.candidates import Candidates
from planner.frame import Frame
from planner.graph import Graph, Op, Tensor, needed
from planner.layout import Layout
from planner.reshard import steps_between
from planner.signature import Fft, Indexing, Reshape, pointwise
from planner.solver import Solution
from planner.strategies import Strategy


def rewrite(graph: Graph, solution: Solution, candidates: Candidates) -> Graph:
    rewriter = _Rewriter(graph, solution, candidates)
    rewriter.collect_wishes(graph)
    return rewriter.body(graph, Op("result", (), (), name="result"))


class _Rewriter:
    def __init__(self, graph: Graph, solution: Solution, candidates: Candidates) -> None:
        self.solution, self.candidates = solution, candidates
        self.wishes: dict[Tensor, dict[Layout, None]] = {}
        self.remakes: dict[Op, list[Strategy]] = {}
        self.versions: dict[Tensor, dict[Layout, Tensor]] = {}
        self.scopes: list[tuple[list[Op], bool]] = []  # the ops so far, and whether they always run
        self.depth: dict[Tensor, int] = {}  # of the placed tensors that are in scope
        self.widened: dict[tuple[Tensor, Frame], Tensor] = {}
        self.unfolded: dict[Tensor, tuple[Any, Tensor, Tensor]] = {}
        self.makers: dict[Tensor, Op] = {}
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
        self.scopes.append(([], owner.kind != "cond"))
        inputs = tuple(self.fresh(tensor, self.solution.layouts[tensor]) for tensor in graph.inputs)
        for tensor, placed in zip(graph.inputs, inputs):
            self.depth[placed] = len(self.scopes) - 1
            self.versions[tensor] = {placed.layout: placed}
        for op in graph.ops:
            self.makers.update(dict.fromkeys(op.outputs, op))
            if op in self.remakes:
                for strategy in self.remakes[op]:
                    self.place(op, 0, strategy)
            else:
                self.place(op, *self.solution.strategies[op])
        ends = zip(graph.outputs, self.solution.results[graph])
        outputs = tuple(self.fetch(tensor, layout, self.makers.get(tensor, owner)) for tensor, layout in ends)
        ops, _ = self.scopes.pop()
        for tensor in (*inputs, *(tensor for op in ops for tensor in op.outputs)):
            del self.depth[tensor]
        return Graph(inputs, needed(ops, outputs), outputs)

    def fresh(self, like: Tensor, layout: Layout) -> Tensor:
        return Tensor(layout.shape, like.dtype, layout, like.annotated, like.parameter)

    def append(self, op: Op, depth: int = -1) -> None:
        self.scopes[depth][0].append(op)
        self.depth.update(dict.fromkeys(op.outputs, depth % len(self.scopes)))

    def add(self, op: Op, depth: int = -1) -> Tensor:
        self.append(op, depth)
        return op.output

    def insert(
        self, kind: str, cause: Op, source: Tensor, layout: Layout, depth: int = -1, **fields: Any
    ) -> Tensor:
        """An op of the rewriter's own, on behalf of `cause`."""
        result = Tensor(layout.shape, source.dtype, layout)
        made = Op(
            kind, (source,), (result,), name=kind, source=cause.source, origin=cause.origin, chunk=cause.chunk
        )
        return self.add(made.but(**{"implementation": kind, **fields}), depth)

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
            fields = {"params": {"step": step}, "traffic": traffic, "name": step.kind, "implementation": step.kind}
            tensor = self.insert("reshard", cause, tensor, step.target, depth, **fields)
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
        if isinstance(op.signature, Fft) and strategy.detail:
            results: Sequence[Tensor] = [self.fft(placed, strategy)]
        elif isinstance(op.signature, Indexing) and strategy.name == "routed":
            results = [self.routed(op, placed, strategy.detail)]
        else:
            self.append(placed)
            results = placed.outputs
        for tensor, result in zip(op.outputs, results):
            settled = self.moved(result, result.layout.settled, op)
            self.versions.setdefault(tensor, {})[settled.layout] = settled

    def fft(self, op: Op, strategy: Strategy) -> Tensor:
        (tensor,) = op.inputs
        for fft, source, target in strategy.detail:
            stays_complex = fft.kind == "ifft"
            result = Tensor(target.shape, tensor.dtype if stays_complex else op.output.dtype, target)
            inputs = (self.moved(tensor, source, op),)
            tensor = self.add(op.but(inputs=inputs, outputs=(result,), signature=fft, implementation="local"))
        return self.moved(tensor, strategy.outputs[0], op)

    def reshaped(self, tensor: Tensor, layout: Layout, cause: Op, depth: int = -1) -> Tensor:
        if tensor.shape == layout.shape:
            return tensor
        return self.insert("reshape", cause, tensor, layout, depth, signature=Reshape(), implementation="local")

    def routed(self, original: Op, op: Op, frame: Frame) -> Tensor:
        assert isinstance(op.signature, Indexing)
        grid, *per_row = op.inputs
        combine, params = op.signature.combine, {**op.params, "frame": frame}
        halo: dict[str, Any] = {
            "params": {"frame": frame, "combine": combine},
            "traffic": frame.traffic(grid.dtype.itemsize),
        }
        if not combine:
            if self.widened.get((grid, frame)) not in self.depth:
                wide = self.reshaped(grid, frame.layout, op)
                if frame.schedules:
                    wide = self.insert("halo_fill", op, wide, frame.wide, **halo)
                self.widened[grid, frame] = wide
            return self.add(op.but(inputs=(self.widened[grid, frame], *per_row), params=params))

        # Puts that follow each other into one grid share a halo, and fold it once.
        key = (frame, combine, op.output.layout, len(self.scopes))
        earlier = self.unfolded.get(grid) if self.uses[original.inputs[0]] == 1 else None
        if earlier and earlier[0] == key:
            _, grid, wide = earlier
        else:
            wide = self.insert("identity", op, grid, frame.wide, inputs=(), params={"combine": combine})
        result = Tensor(wide.shape, wide.dtype, frame.wide)
        wide = self.add(op.but(inputs=(wide, *per_row), outputs=(result,), params=params))
        total = self.insert("halo_fold", op, wide, frame.layout, **halo) if frame.schedules else wide
        total = self.reshaped(total, grid.layout, op)
        if op.output.layout.partial:
            summed = self.insert("copy", op, total, op.output.layout, name="partial")
            total = self.moved(summed, grid.layout, op)
        signature = pointwise([grid.shape] * 2, grid.shape)
        fields: dict[str, Any] = {
            "inputs": (grid, total),
            "params": {"combine": combine},
            "signature": signature,
            "name": combine,
        }
        result = self.insert("combine", op, grid, grid.layout, **fields)
        self.unfolded[result] = (key, grid, wide)
        return result
