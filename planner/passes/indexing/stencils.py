"""A stencil that is written with indices becomes shifted copies of the grid, as one written with `roll` is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.affine import AffineIndex, AffineIndices, Counter, Unknown, flattened
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor, category
from planner.passes.rewriting import rewrites

# So many neighbours are worth a copy each, and a line may break off so often: at the edges, it wraps or repeats.
MAX_NEIGHBOURS, MAX_RUNS = 27, 4


class _Line(NamedTuple):
    """What a counter of the rows picks along one dimension of the grid."""

    counter: Counter | None
    segments: tuple[Segment, ...]

    @property
    def length(self) -> int:
        return self.counter.size if self.counter else 1


@rewrites(ops.Indexing)  # type: ignore[type-abstract]
def shift_stencils(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """`vmap(lambda i, j: f[(i + 1) % n, j])` over all indices becomes `roll(f, -1, 0)`, which sends one strip.

    Exact if each index is known while planning and follows a counter of its own. A put must add, drop nothing,
    and name no place twice for one neighbour.
    """
    grid, is_put = op.inputs[0], isinstance(op, ops.Put)
    if not (builder.scale.is_large(op.rows.size) and builder.scale.is_large(grid.size)):
        return None
    if category(grid.dtype) == "key" or (isinstance(op, ops.Put) and op.how != "sum"):
        return None
    try:
        rows = _Rows(builder, op)
        neighbours = [rows.lines(at) for at in np.ndindex(rows.inner_shape)]
        return rows.added(neighbours) if is_put else rows.read(neighbours)
    except Unknown:
        return None


class _Rows:
    """Their short dimensions run over the neighbours. Each other is a counter, or a flat lattice of them."""

    def __init__(self, builder: Builder, op: ops.Indexing) -> None:
        self.builder, self.op, self.forms, self.grid = builder, op, AffineIndices(builder), op.inputs[0]
        shape, sizes = op.rows.shape, [self.grid.shape[dim] for dim in op.indexed]
        self.inner = [dim for dim, size in enumerate(shape) if dim not in op.passed and 2 * size <= min(sizes)]
        self.inner_shape = tuple(shape[dim] for dim in self.inner)
        if math.prod(self.inner_shape) > MAX_NEIGHBOURS:
            raise Unknown
        self.digits = {
            dim: [Counter((dim, i), each) for i, each in enumerate(sizes if is_flat else [size])]
            for dim, size in enumerate(shape)
            for is_flat in [dim not in op.passed and size == math.prod(sizes)]
            if dim not in self.inner
        }
        self.counters = [counter for own in self.digits.values() for counter in own if counter.size > 1]
        self.order = [*self.inner, *self.digits]

    def lines(self, neighbour: Sequence[int]) -> list[_Line]:
        place = dict(zip(self.inner, map(AffineIndex, neighbour)))
        place |= {
            dim: flattened(list(map(AffineIndex.of, own)), tuple(c.size for c in own))
            for dim, own in self.digits.items()
        }
        at = [place[dim] for dim in range(len(place))]
        given = (self.forms.at(index, at) for index in self.op.indices)
        lines = [self._line(next(given) if along is None else at[along]) for along in self.op.passed]
        is_dropped = isinstance(self.op, ops.Put) and self.forms.at(self.op.inputs[-2], at) != AffineIndex(1)
        if is_dropped or sorted(line.counter for line in lines if line.counter) != sorted(self.counters):
            raise Unknown
        return lines

    def _line(self, index: AffineIndex) -> _Line:
        if len(index.counters) > 1:
            raise Unknown
        counter, term = next(iter(index.terms), (None, 1))
        if isinstance(term, int):
            return _Line(counter, (Segment(0, index.constant, 0, counter.size if counter else 1, term),))
        runs = np.split(index.values, np.flatnonzero(np.diff(index.values) != 1) + 1)
        if len(runs) > MAX_RUNS:
            raise Unknown
        places = np.cumsum([0, *map(len, runs)]).tolist()
        return _Line(counter, tuple(Segment(0, int(run[0]), to, len(run)) for run, to in zip(runs, places)))

    def _by_counter(self, lines: Sequence[_Line]) -> list[int]:
        """The grid's dimensions in the order of the rows' counters."""
        own = [line.counter for line in lines]
        return [*map(own.index, self.counters), *(dim for dim, counter in enumerate(own) if not counter)]

    def read(self, neighbours: Sequence[Sequence[_Line]]) -> Tensor:
        builder, copies = self.builder, []
        for lines in neighbours:
            copy = self.grid
            for dim, line in enumerate(lines):
                copy = make.move(builder, [copy], dim, line.length, line.segments)
            copy = make.transpose(builder, copy, self._by_counter(lines))
            copies.append(make.reshape(builder, copy, (1, *(counter.size for counter in self.counters))))
        stack = make.reshape(
            builder, make.concatenate(builder, copies, 0), [self.op.rows.shape[d] for d in self.order]
        )
        return make.transpose(builder, stack, np.argsort(self.order).tolist())

    def added(self, neighbours: Sequence[Sequence[_Line]]) -> Tensor:
        builder, total = self.builder, self.grid
        nothing = make.scalar(builder, -np.zeros((), total.dtype), total.dtype)
        for lines, term in zip(neighbours, self._terms(len(neighbours))):
            order = self._by_counter(lines)
            term = make.reshape(builder, term, [lines[dim].length for dim in order])
            term = make.transpose(builder, term, np.argsort(order).tolist())
            for dim, line in enumerate(lines):
                term = make.move(builder, [term], dim, total.shape[dim], _inverted(line.segments), nothing)
            total = builder.add(ops.Combine("sum"), [total, term], [total.type])[0]
        return total

    def _terms(self, count: int) -> Iterator[Tensor]:
        values = make.transpose(self.builder, self.op.rows, self.order)
        values = make.reshape(self.builder, values, (count, *(counter.size for counter in self.counters)))
        return (make.sliced(self.builder, values, 0, at, 1) for at in range(count))


def _inverted(segments: Sequence[Segment]) -> list[Segment]:
    turned = sorted((each._replace(start=each.to, to=each.start) for each in segments), key=lambda each: each.to)
    if any(each.step != 1 for each in turned) or any(
        a.to + a.length > b.to for a, b in itertools.pairwise(turned)
    ):
        raise Unknown
    return turned
