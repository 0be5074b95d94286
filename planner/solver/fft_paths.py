"""A distributed FFT is a shortest path: local passes over whole dimensions, with reshards between."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from planner.comm.costs import Costs
from planner.ir import ops
from planner.sharding.layout import Layout, Shape, Split
from planner.solver.candidates import Candidates


class Pass(NamedTuple):
    fft: ops.Fft
    source: Layout
    target: Layout


class Path(NamedTuple):
    cost: float
    passes: tuple[Pass, ...]


class FftPaths:
    def __init__(self, op: ops.Fft, candidates: Candidates, costs: Costs) -> None:
        self._fft, self._candidates, self._costs = op, candidates, costs
        self._source, self._result = op.inputs[0], op.output
        self._itemsize = max(self._source.dtype.itemsize, self._result.dtype.itemsize)
        self._ends: dict[Layout, dict[Layout, Path]] = {}
        self._options: dict[Shape, list[Layout]] = {}

    def layouts(self, shape: Shape) -> list[Layout]:
        """The usual candidates, and splits of short dimensions too: a pass needs somewhere to put them."""
        if shape not in self._options:
            digits = sorted(
                (Split(d, 1, size, ()) for d, size in enumerate(shape) if size > 1), key=lambda s: -s.size
            )
            longest = self._candidates.dealt(shape, sorted(digits[:3]))
            self._options[shape] = list(dict.fromkeys([*longest, *self._candidates(shape)]))
        return self._options[shape]

    def between(self, source: Layout, target: Layout) -> Path:
        if source not in self._ends:
            self._ends[source] = self._search(source)
        itemsize = self._result.dtype.itemsize
        paths = (
            Path(path.cost + self._costs.resharding(end, target, itemsize), path.passes)
            for end, path in self._ends[source].items()
        )
        return min(paths, key=lambda path: path.cost)

    def _search(self, source: Layout) -> dict[Layout, Path]:
        order = itertools.count()
        queue: list[tuple[float, int, Layout, tuple[int, ...], tuple[Pass, ...]]]
        queue = [(0.0, next(order), source, self._fft.axes, ())]
        seen, ends = set(), {}
        while queue:
            cost, _, layout, left, passes = heapq.heappop(queue)
            if (layout, left) in seen:
                continue
            seen.add((layout, left))
            if not left:
                ends[layout] = Path(cost, passes)
                continue
            itemsize = self._itemsize if passes else self._source.dtype.itemsize
            for step in self._passes(layout, left):
                price = self._costs.resharding(layout, step.source, itemsize) + step.fft.cost(
                    self._costs, [step.source], [step.target]
                )
                rest = tuple(dim for dim in left if dim not in step.fft.axes)
                heapq.heappush(queue, (cost + price, next(order), step.target, rest, (*passes, step)))
        return ends

    def _passes(self, layout: Layout, left: tuple[int, ...]) -> Iterator[Pass]:
        kind, real = self._fft.transform, self._fft.axes[-1]
        for source in dict.fromkeys([layout, *self.layouts(layout.shape)]):
            dims = tuple(dim for dim in left if not source.splits_of(dim))
            if kind == "irfft" and dims != left:
                dims = tuple(dim for dim in dims if dim != real)
            if not dims or (kind == "rfft" and real in left and real not in dims):
                continue
            if real in dims:
                yield Pass(
                    self._fft.but(axes=dims), source, Layout(source.mesh, self._result.shape, source.splits)
                )
            else:
                yield Pass(self._fft.but(transform=kind.replace("r", ""), axes=dims), source, source)
