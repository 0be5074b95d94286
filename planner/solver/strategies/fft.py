"""A distributed FFT is a sequence of local passes over dimensions that are whole, with reshards between them.

The cheapest sequence is a shortest path. Its nodes are a layout and the dimensions that are still to be done.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.comm.costs import Costs
from planner.ir import ops
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout, Shape, Split
from planner.solver.candidates import Candidates
from planner.solver.model import Model
from planner.solver.placement import Placement
from planner.solver.strategies.base import Rewriter, Strategy, strategy_for


@strategy_for(ops.Fft)
class FftStrategy(Strategy[ops.Fft]):
    """The solver chooses only the layouts of the input and the result. The cheapest path joins the two.

    That is a smaller problem than a choice for each pass, and passes that can be merged come out merged.
    """

    def add_choices(self, model: Model, trips: float) -> None:
        op, problem = self.op, model.problem
        paths = model.cached(op.key, lambda: FftPaths(op, model.candidates, model.costs))
        source = model.choice_of(op.inputs[0], trips)
        result = problem.choice(paths.layouts(op.output.shape), op.output.dtype.itemsize, trips)
        problem.charge_pairs(source, result, op.key, lambda a, b: paths.between(a, b).cost, trips)
        model.produce(op.output, result, trips)

        def readout() -> tuple[int, Placement]:
            end = problem.chosen(result)
            passes = paths.between(problem.chosen(source), end).passes
            return problem.values[result.variable], Placement("passes", (passes[0].source,), (end,), (), passes)

        model.readouts[op] = readout

    def place(self, rewriter: Rewriter, placed: ops.Fft, placement: Placement) -> Sequence[Tensor]:
        if not placement.detail:
            return rewriter.add(placed)
        (tensor,) = placed.inputs
        for fft, source, target in placement.detail:
            # The complex passes of an irfft come before the one that makes the data real.
            dtype = tensor.dtype if fft.transform == "ifft" else placed.output.dtype
            local = placed.but(
                inputs=(rewriter.resharded(tensor, source, placed),),
                outputs=(Tensor(target.shape, dtype, target),),
                transform=fft.transform,
                axes=fft.axes,
                implementation="local",
            )
            (tensor,) = rewriter.add(local)
        return [rewriter.resharded(tensor, placement.outputs[0], placed)]

    def faults(self) -> Iterator[str]:
        source, result = self.op.inputs[0].layout, self.op.output.layout
        if any(source.splits_of(dim) for dim in self.op.axes) or source.splits != result.splits:
            yield "it takes the FFT along a split dimension"

    @property
    def runs_whole(self) -> bool:
        return not self.op.output.layout.splits


class FftPass(NamedTuple):
    """One local FFT.

    Attributes:
        fft: The op, with the dimensions and the kind of FFT of this pass.
        source: The layout of its input.
        target: The layout of its result, whose shape differs if the pass is a real FFT.
    """

    fft: ops.Fft
    source: Layout
    target: Layout


class Path(NamedTuple):
    """One way to do the whole FFT.

    Attributes:
        cost: That of the passes and the reshards together.
        passes: The passes, in order. The reshards follow from their layouts.
    """

    cost: float
    passes: tuple[FftPass, ...]


class FftPaths:
    """Finds and caches the cheapest paths of one FFT."""

    def __init__(self, op: ops.Fft, candidates: Candidates, costs: Costs) -> None:
        self._fft, self._candidates, self._costs = op, candidates, costs
        self._source, self._result = op.inputs[0], op.output
        self._itemsize = max(self._source.dtype.itemsize, self._result.dtype.itemsize)
        self._ends: dict[Layout, dict[Layout, Path]] = {}
        self._options: dict[Shape, list[Layout]] = {}

    def layouts(self, shape: Shape) -> list[Layout]:
        """Return the usual candidates, and splits of short dimensions too, since a pass may need the long ones
        whole.
        """
        if shape not in self._options:
            digits = sorted(
                (Split(d, 1, size, ()) for d, size in enumerate(shape) if size > 1), key=lambda s: -s.size
            )
            longest = self._candidates.assignments(shape, sorted(digits[:3]))
            self._options[shape] = list(dict.fromkeys([*longest, *self._candidates(shape)]))
        return self._options[shape]

    def between(self, source: Layout, target: Layout) -> Path:
        """Return the cheapest path from an input in layout `source` to a result in layout `target`."""
        if source not in self._ends:
            self._ends[source] = self._search(source)
        itemsize = self._result.dtype.itemsize
        paths = (
            Path(path.cost + self._costs.resharding(end, target, itemsize), path.passes)
            for end, path in self._ends[source].items()
        )
        return min(paths, key=lambda path: path.cost)

    def _search(self, source: Layout) -> dict[Layout, Path]:
        """Return the cheapest path to each layout that a last pass can end in, by Dijkstra's algorithm."""
        order = itertools.count()
        queue: list[tuple[float, int, Layout, tuple[int, ...], tuple[FftPass, ...]]]
        queue = [(0.0, next(order), source, self._fft.axes, ())]
        seen, ends = set(), {}
        while queue:
            cost, _, layout, remaining, passes = heapq.heappop(queue)
            if (layout, remaining) in seen:
                continue
            seen.add((layout, remaining))
            if not remaining:
                ends[layout] = Path(cost, passes)
                continue
            itemsize = self._itemsize if passes else self._source.dtype.itemsize
            for step in self._passes(layout, remaining):
                price = self._costs.resharding(layout, step.source, itemsize) + step.fft.cost(
                    self._costs, [step.source], [step.target]
                )
                rest = tuple(dim for dim in remaining if dim not in step.fft.axes)
                heapq.heappush(queue, (cost + price, next(order), step.target, rest, (*passes, step)))
        return ends

    def _passes(self, layout: Layout, remaining: tuple[int, ...]) -> Iterator[FftPass]:
        """Yield the passes that can come next. The real axis must be first in an rfft, and last in an irfft."""
        kind, real = self._fft.transform, self._fft.axes[-1]
        for source in dict.fromkeys([layout, *self.layouts(layout.shape)]):
            dims = tuple(dim for dim in remaining if not source.splits_of(dim))
            if kind == "irfft" and dims != remaining:
                dims = tuple(dim for dim in dims if dim != real)
            if not dims or (kind == "rfft" and real in remaining and real not in dims):
                continue
            if real in dims:
                yield FftPass(
                    self._fft.but(axes=dims), source, Layout(source.mesh, self._result.shape, source.splits)
                )
            else:
                yield FftPass(self._fft.but(transform=kind.replace("r", ""), axes=dims), source, source)
