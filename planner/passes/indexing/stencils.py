"""Turns a stencil that is written with index arrays into shifted copies of the grid, as if written with `roll`."""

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

# A shifted copy of the grid for each neighbour is worthwhile for up to this many neighbours.
MAX_NEIGHBOURS = 27
# An index may consist of this many consecutive runs, since it wraps around or is clamped at the edges.
MAX_RUNS = 4


class _AxisPick(NamedTuple):
    """What one neighbour's index picks along one dimension of the grid.

    Attributes:
        counter: The counter of the rows that the index depends on, or `None` if it is constant.
        segments: The move that picks those elements.
    """

    counter: Counter | None
    segments: tuple[Segment, ...]

    @property
    def length(self) -> int:
        return self.counter.size if self.counter else 1


@rewrites(ops.Indexing)  # type: ignore[type-abstract]
def shift_stencils(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """`vmap(lambda i, j: f[(i + 1) % n, j])` over all indices becomes `roll(f, -1, 0)`, which sends one strip.

    Exact if each index is known while planning and depends on a counter of its own. A put must add, must have all
    its indices in bounds, and must name no place twice for one neighbour.
    """
    grid, is_put = op.inputs[0], isinstance(op, ops.Put)
    if not (builder.scale.is_large(op.rows.size) and builder.scale.is_large(grid.size)):
        return None
    if category(grid.dtype) == "key" or (isinstance(op, ops.Put) and op.how != "sum"):
        return None
    try:
        stencil = _Stencil(builder, op)
        neighbours = [stencil.picks(at) for at in np.ndindex(stencil.inner_shape)]
        return stencil.added(neighbours) if is_put else stencil.read(neighbours)
    except Unknown:
        return None


class _Stencil:
    """A take or put, seen as a few neighbours for each point of a lattice.

    Attributes:
        inner: The short dimensions of the rows, which run over the neighbours.
        digits: For each other dimension, its counter, or several if it is a flattened lattice.
        counters: All of those counters that have more than one value.
        order: The dimensions of the rows, with the inner ones first.
    """

    def __init__(self, builder: Builder, op: ops.Indexing) -> None:
        self.builder, self.op, self.indices, self.grid = builder, op, AffineIndices(builder), op.inputs[0]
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

    def picks(self, neighbour: Sequence[int]) -> list[_AxisPick]:
        """What this neighbour picks along each dimension of the grid. Raises `Unknown` if that is not a move."""
        place = dict(zip(self.inner, map(AffineIndex, neighbour)))
        place |= {
            dim: flattened(list(map(AffineIndex.of, own)), tuple(c.size for c in own))
            for dim, own in self.digits.items()
        }
        at = [place[dim] for dim in range(len(place))]
        given = (self.indices.at(index, at) for index in self.op.indices)
        picks = [self._pick(next(given) if along is None else at[along]) for along in self.op.passed]
        is_dropped = isinstance(self.op, ops.Put) and self.indices.at(self.op.inputs[-2], at) != AffineIndex(1)
        if is_dropped or sorted(pick.counter for pick in picks if pick.counter) != sorted(self.counters):
            raise Unknown
        return picks

    def _pick(self, index: AffineIndex) -> _AxisPick:
        if len(index.counters) > 1:
            raise Unknown
        counter, term = next(iter(index.terms), (None, 1))
        if isinstance(term, int):
            return _AxisPick(counter, (Segment(0, index.constant, 0, counter.size if counter else 1, term),))
        runs = np.split(index.values, np.flatnonzero(np.diff(index.values) != 1) + 1)
        if len(runs) > MAX_RUNS:
            raise Unknown
        places = np.cumsum([0, *map(len, runs)]).tolist()
        return _AxisPick(counter, tuple(Segment(0, int(run[0]), to, len(run)) for run, to in zip(runs, places)))

    def _by_counter(self, picks: Sequence[_AxisPick]) -> list[int]:
        """The grid's dimensions, in the order of the counters that index them."""
        own = [pick.counter for pick in picks]
        return [*map(own.index, self.counters), *(dim for dim, counter in enumerate(own) if not counter)]

    def read(self, neighbours: Sequence[Sequence[_AxisPick]]) -> Tensor:
        """The result of a take: a stack of shifted copies of the grid."""
        builder, copies = self.builder, []
        for picks in neighbours:
            copy = self.grid
            for dim, pick in enumerate(picks):
                copy = make.move(builder, [copy], dim, pick.length, pick.segments)
            copy = make.transpose(builder, copy, self._by_counter(picks))
            copies.append(make.reshape(builder, copy, (1, *(counter.size for counter in self.counters))))
        stack = make.reshape(
            builder, make.concatenate(builder, copies, 0), [self.op.rows.shape[d] for d in self.order]
        )
        return make.transpose(builder, stack, np.argsort(self.order).tolist())

    def added(self, neighbours: Sequence[Sequence[_AxisPick]]) -> Tensor:
        """The result of a put: the grid plus each neighbour's values, shifted back."""
        builder, total = self.builder, self.grid
        # Adding -0.0 changes no value, not even the sign of a zero.
        neutral = make.scalar(builder, -np.zeros((), total.dtype), total.dtype)
        for picks, term in zip(neighbours, self._terms(len(neighbours))):
            order = self._by_counter(picks)
            term = make.reshape(builder, term, [picks[dim].length for dim in order])
            term = make.transpose(builder, term, np.argsort(order).tolist())
            for dim, pick in enumerate(picks):
                term = make.move(builder, [term], dim, total.shape[dim], _inverted(pick.segments), neutral)
            total = builder.add(ops.Combine("sum"), [total, term], [total.type])[0]
        return total

    def _terms(self, count: int) -> Iterator[Tensor]:
        """Each neighbour's values, on the lattice."""
        values = make.transpose(self.builder, self.op.rows, self.order)
        values = make.reshape(self.builder, values, (count, *(counter.size for counter in self.counters)))
        return (make.sliced(self.builder, values, 0, at, 1) for at in range(count))


def _inverted(segments: Sequence[Segment]) -> list[Segment]:
    """The move that puts the picked elements back. Raises `Unknown` if some element was picked twice."""
    inverse = sorted((each._replace(start=each.to, to=each.start) for each in segments), key=lambda each: each.to)
    if any(each.step != 1 for each in inverse) or any(
        a.to + a.length > b.to for a, b in itertools.pairwise(inverse)
    ):
        raise Unknown
    return inverse
