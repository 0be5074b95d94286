"""Evaluates a region's ops on one row, which unrolls its corners and components into scalars.

A tensor becomes a NumPy array of values over its inner dimensions. Shuffling components is then
free, and corners share what they have in common.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from planner.comm.halo import Halo
from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.primitive import Primitive
from planner.ir.rows import Cells, RowOp, cells
from planner.ir.tensor import Tensor
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Store, Value, index_type
from planner.lower.particles import views
from planner.lower.particles.region import Region, halo_of
from planner.lower.particles.views import View
from planner.sharding.layout import Factor, Shape
from planner.sharding.mesh import Axes

NOWHERE = -1
# A device's place along some mesh axes.
Place = Callable[[Axes], Value]


class Visit(NamedTuple):
    """One component of a take or put: its global index along each dimension of the halo, and whether it counts.

    One that `is_real` is no padding, though a put may still drop it.
    """

    op: ops.Indexing
    cell: tuple[Value, ...]
    mask: Value
    is_real: Value

    @property
    def halo(self) -> Halo:
        return halo_of(self.op)


def flat(tensor: Tensor) -> Buffer:
    return Buffer(tensor.dtype, (tensor.layout.local_size,))


class Rows(ABC):
    """A subclass says which row it is, and how a cell of a grid is read."""

    def __init__(self, region: Region) -> None:
        self.region, self.builder = region, KernelBuilder(region.merges_constants)
        self._values: dict[tuple[Tensor, View], Cells] = {}

    @abstractmethod
    def coordinate(self, stride: int, size: int) -> Value:
        """A digit of the row's number."""

    @abstractmethod
    def own(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        """One of the row's own values in a stored tensor."""

    @abstractmethod
    def read(self, visit: Visit) -> Value: ...

    def store(self, sink: Op) -> Store:
        view = self.region.views[sink]
        shape = views.folded(sink.output.layout.local_shape, view)
        assert shape
        return Store(Buffer(sink.output.dtype, shape), tuple(self.value(sink.output, view).flat))

    def writes(self, puts: Sequence[ops.Put]) -> list[tuple[Visit, Value]]:
        found = []
        for put in puts:
            view = self.region.views[put]
            for visit, (valid, value) in self.visits(put, view, self._operands(put, view)):
                found.append((visit._replace(mask=self.builder.all_of([visit.mask, valid])), value))
        return found

    def visits(
        self, op: ops.Indexing, view: View, operands: Sequence[Cells]
    ) -> Iterator[tuple[Visit, list[Value]]]:
        """For each component of the rows, also the operands that follow the indices."""
        halo, inner = halo_of(op), views.inner_shape(op.rows.layout.local_shape, view)
        operands = [np.broadcast_to(each, inner) for each in operands]
        for at in np.ndindex(inner):
            given: Iterator[Any] = (each[at] for each in operands)
            by_dim = [next(given) if along is None else self.index(view, at, along) for along in op.passed]
            cell = tuple(self._digit(by_dim[dim], halo, i) for i, (dim, _) in enumerate(halo.digits))
            is_real = self._is_real(op.rows, view, at)
            yield Visit(op, cell, is_real, is_real), list(given)

    def ahead(self, index: Value, halo: Halo, dim: int, width: int, place: Place | None = None) -> Value:
        """The distance from `width` cells before a device's block, going forwards around the periodic box."""
        builder, layout, size = self.builder, halo.layout, halo.layout.shape[dim]
        block = builder.convert((place or builder.position)(layout.axes_of(dim)), builder.dtype(index))
        origin = builder.by("add", builder.by("mul", block, layout.local_shape[dim]), -width % size)
        distance = builder.apply("sub", index, builder.by("rem", origin, size))
        return builder.where(builder.by("lt", distance, 0), builder.by("add", distance, size), distance)

    def _local(self, visit: Visit, dim: int, place: Place | None) -> Value:
        halo, index = visit.halo, visit.cell[dim]
        return self.ahead(index, halo, dim, halo.widths[dim], place) if dim in halo.routed_dims else index

    def offset(self, visit: Visit, place: Place | None = None) -> Value:
        """In the block with its halo, of this device unless another `place` is given."""
        cell = [self._local(visit, dim, place) for dim in range(len(visit.cell))]
        return self.builder.offset(cell, visit.halo.local_shape)

    def escapes(self, visit: Visit, place: Place | None = None) -> Value:
        """Whether the index is past the halo."""
        builder, halo = self.builder, visit.halo
        past = (builder.by("ge", self._local(visit, dim, place), halo.local_shape[dim]) for dim in halo.leaky_dims)
        return (
            builder.all_of([visit.mask, builder.any_of(past)]) if halo.leaky_dims else builder.literal(False, bool)
        )

    def _digit(self, index: Value, halo: Halo, i: int) -> Value:
        (dim, stride), size = halo.digits[i], halo.layout.shape[i]
        index = self.builder.by("div", index, stride)
        if i and halo.digits[i - 1][0] == dim:
            index = self.builder.by("rem", index, size)
        return self.builder.convert(index, index_type(2 * size))

    def index(self, view: View, at: tuple[int, ...], dim: int) -> Value:
        """The local index along `dim` of the component `at`."""
        return self.coordinate(*digit) if (digit := view[dim]) else self.builder.literal(at[dim], np.int32)

    def digits(self, tensor: Tensor, dim: int, index: Value) -> Iterator[tuple[Factor, Value]]:
        """Each factor of a dimension, with its global value at a local index."""
        builder, factors, count = self.builder, tensor.layout.factors[dim], tensor.layout.local_shape[dim]
        for i, factor in enumerate(factors):
            local = builder.digit(index, math.prod(each.block for each in factors[i + 1 :]), factor.block, count)
            place, local = (
                builder.convert(x, index_type(2 * tensor.shape[dim]))
                for x in (builder.position(factor.axes), local)
            )
            yield factor, builder.apply("add", local, builder.by("mul", place, factor.block))

    def _is_real(self, tensor: Tensor, view: View, at: tuple[int, ...]) -> Value:
        padded = filter(tensor.layout.is_padded, range(tensor.ndim))
        digits = (each for dim in padded for each in self.digits(tensor, dim, self.index(view, at, dim)))
        return self.builder.all_of(
            self.builder.by("lt", value, factor.size) for factor, value in digits if factor.axes
        )

    def _operands(self, op: Op, view: View) -> list[Cells]:
        """The op's inputs, but for a grid."""
        seen = views.input_views(op, view)
        assert seen is not None
        return [self.value(tensor, own) for tensor, own in zip(op.inputs, seen) if own is not None]

    def value(self, tensor: Tensor, view: View) -> Cells:
        stack = [(tensor, view)]
        while stack:
            key = current, seen = stack[-1]
            op = None if key in self._values else self.region.producers.get(current)
            needs = zip(op.inputs, views.input_views(op, seen) or ()) if op else ()
            if missing := [(t, own) for t, own in needs if own is not None and (t, own) not in self._values]:
                stack += missing  # type: ignore[arg-type]
                continue
            if isinstance(op, RowOp):
                self._values[key] = op.on_row(_Row(self, op, seen), *self._operands(op, seen))
            elif key not in self._values:
                self._values[key] = self._stored(current, seen)
            stack.pop()
        return self._values[tensor, view]

    def _stored(self, tensor: Tensor, view: View) -> Cells:
        builder, shape = self.builder, tensor.layout.local_shape
        inner = views.inner_shape(shape, view)
        if not any(view) and (constant := self.region.constants.get(tensor)) is not None:
            return cells(inner, lambda at: builder.literal(constant[at], tensor.dtype))
        if any(view) and (folded := views.folded(shape, view)) and folded[1] == self.region.rows:
            places = iter(np.ndindex(folded[::2]))
            return cells(inner, lambda _: self.own(tensor, Buffer(tensor.dtype, folded), *next(places)))

        def looked_up(at: tuple[int, ...]) -> Value:
            return builder.load(
                tensor, flat(tensor), builder.offset([self.index(view, at, d) for d in range(len(shape))], shape)
            )

        return cells(inner, looked_up)


class _Row(NamedTuple):
    """What one op sees of the row."""

    rows: Rows
    op: RowOp
    view: View

    @property
    def shape(self) -> Shape:
        return views.inner_shape(self.op.output.layout.local_shape, self.view)

    def apply(
        self, function: str, *operands: Value, dtype: Any = None, primitive: Primitive | None = None
    ) -> Value:
        return self.rows.builder.apply(function, *operands, dtype=dtype, primitive=primitive)

    def literal(self, value: Any, dtype: Any) -> Value:
        return self.rows.builder.literal(value, dtype)

    def global_index(self, at: tuple[int, ...], dim: int) -> Value:
        builder, digits = (
            self.rows.builder,
            self.rows.digits(self.op.output, dim, self.rows.index(self.view, at, dim)),
        )
        total, *terms = (builder.by("mul", value, factor.stride) for factor, value in digits)
        for term in terms:
            total = builder.apply("add", total, term)
        return total

    def read(self, indices: Sequence[Cells]) -> Cells:
        assert isinstance(self.op, ops.Take)
        visits = self.rows.visits(self.op, self.view, indices)
        return cells(self.shape, lambda _: self.rows.read(next(visits)[0]))
