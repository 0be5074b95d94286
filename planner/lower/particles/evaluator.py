"""Evaluates a region's ops symbolically on one row, which unrolls its corners and components into scalar steps.

Each tensor becomes a NumPy array of kernel values, one for each component of the row. The `(N, 8, 3)` corners of a
paint, for example, become 24 values. Rearranging components then costs nothing, and the builder computes only once
what several corners have in common.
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
from planner.ir.ordering import operands_first
from planner.ir.primitive import Primitive
from planner.ir.rows import RowOp, RowValues, row_values
from planner.ir.tensor import Tensor
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Store, Value, flat, index_type
from planner.lower.particles import views
from planner.lower.particles.region import Region, halo_of
from planner.lower.particles.views import View
from planner.sharding.layout import Factor, Shape
from planner.sharding.mesh import Axes

# Gives a device's position along some mesh axes.
Device = Callable[[Axes], Value]


class GridAccess(NamedTuple):
    """One cell that a row reads or paints. A CIC paint has eight for each row.

    Attributes:
        op: The take or put.
        cell: The cell's global index along each dimension of the op's halo.
        mask: Whether the access counts. It does not if it is padding, or if a put drops its index.
        is_real: Whether it is not padding.
    """

    op: ops.Indexing
    cell: tuple[Value, ...]
    mask: Value
    is_real: Value

    @property
    def halo(self) -> Halo:
        return halo_of(self.op)


class RowEvaluator(ABC):
    """Adds the steps for one row of a region to a kernel builder.

    A subclass says which row that is, and how a cell of a grid is read.
    """

    def __init__(self, region: Region) -> None:
        self.region = region
        self.builder = KernelBuilder(region.merges_constants)
        self._values: dict[tuple[Tensor, View], RowValues] = {}

    @abstractmethod
    def coordinate(self, stride: int, size: int) -> Value:
        """`row // stride % size`, where `row` is the row's number on its own device."""

    @abstractmethod
    def component(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        """Loads `tensor[before, row, after]`, with the tensor's block seen in the shape of `buffer`."""

    @abstractmethod
    def read(self, access: GridAccess) -> Value:
        """Reads one cell of a grid."""

    def store(self, op: Op) -> Store:
        """What the row writes to the op's result."""
        view = self.region.views[op]
        shape = views.buffer_shape(op.output.layout.local_shape, view)
        assert shape
        return Store(Buffer(op.output.dtype, shape), tuple(self.value(op.output, view).flat))

    def writes(self, puts: Sequence[ops.Put]) -> list[tuple[GridAccess, Value]]:
        """The cells that the row paints by these puts, each with its value."""
        found = []
        for put in puts:
            view = self.region.views[put]
            for access, (valid, value) in self.accesses(put, view, self._operands(put, view)):
                found.append((access._replace(mask=self.builder.all_of([access.mask, valid])), value))
        return found

    def accesses(
        self, op: ops.Indexing, view: View, operands: Sequence[RowValues]
    ) -> Iterator[tuple[GridAccess, list[Value]]]:
        """Yields each of the row's accesses by this op, with the values of the operands after the indices."""
        halo, inner = halo_of(op), views.inner_shape(op.rows.layout.local_shape, view)
        operands = [np.broadcast_to(each, inner) for each in operands]
        for at in np.ndindex(inner):
            given: Iterator[Any] = (each[at] for each in operands)
            by_dim = [next(given) if along is None else self.index(view, at, along) for along in op.passed]
            cell = tuple(self._cell_index(by_dim[dim], halo, i) for i, (dim, _) in enumerate(halo.digits))
            is_real = self._is_real(op.rows, view, at)
            yield GridAccess(op, cell, is_real, is_real), list(given)

    def _cell_index(self, index: Value, halo: Halo, i: int) -> Value:
        """The index along the halo's dimension `i`. For a flattened grid it is one digit of the flat index."""
        (dim, stride), size = halo.digits[i], halo.layout.shape[i]
        index = self.builder.by("div", index, stride)
        if i and halo.digits[i - 1][0] == dim:
            index = self.builder.by("rem", index, size)
        return self.builder.convert(index, index_type(2 * size))

    def relative_index(
        self, index: Value, halo: Halo, dim: int, width: int, device: Device | None = None
    ) -> Value:
        """A global index, counted from `width` cells before a device's block and wrapped around the periodic box.

        The device is the one that runs the kernel, unless another is given.
        """
        builder, layout, size = self.builder, halo.layout, halo.layout.shape[dim]
        block = builder.convert((device or builder.position)(layout.axes_of(dim)), builder.dtype(index))
        origin = builder.by("add", builder.by("mul", block, layout.local_shape[dim]), -width % size)
        distance = builder.apply("sub", index, builder.by("rem", origin, size))
        return builder.where(builder.by("lt", distance, 0), builder.by("add", distance, size), distance)

    def _local_index(self, access: GridAccess, dim: int, device: Device | None) -> Value:
        halo, index = access.halo, access.cell[dim]
        return (
            self.relative_index(index, halo, dim, halo.widths[dim], device) if dim in halo.routed_dims else index
        )

    def offset(self, access: GridAccess, device: Device | None = None) -> Value:
        """The cell's flat position in a device's block with its halo."""
        cell = [self._local_index(access, dim, device) for dim in range(len(access.cell))]
        return self.builder.offset(cell, access.halo.local_shape)

    def is_past_halo(self, access: GridAccess, device: Device | None = None) -> Value:
        """Whether the access counts, and its cell is outside a device's block and halo."""
        builder, halo = self.builder, access.halo
        if not halo.leaky_dims:
            return builder.literal(False, bool)
        past = (
            builder.by("ge", self._local_index(access, dim, device), halo.local_shape[dim])
            for dim in halo.leaky_dims
        )
        return builder.all_of([access.mask, builder.any_of(past)])

    def index(self, view: View, at: tuple[int, ...], dim: int) -> Value:
        """The index along `dim`, within the block, of the row's component `at`."""
        return self.coordinate(*digit) if (digit := view[dim]) else self.builder.literal(at[dim], np.int32)

    def global_digits(self, tensor: Tensor, dim: int, index: Value) -> Iterator[tuple[Factor, Value]]:
        """Yields each factor into which the layout splits a dimension, with its global value at a local index."""
        builder, factors, count = self.builder, tensor.layout.factors[dim], tensor.layout.local_shape[dim]
        dtype = index_type(2 * tensor.shape[dim])
        for i, factor in enumerate(factors):
            local = builder.digit(index, math.prod(each.block for each in factors[i + 1 :]), factor.block, count)
            block, local = (builder.convert(x, dtype) for x in (builder.position(factor.axes), local))
            yield factor, builder.apply("add", local, builder.by("mul", block, factor.block))

    def _is_real(self, tensor: Tensor, view: View, at: tuple[int, ...]) -> Value:
        """Whether the row's component `at` is part of the tensor, and not of the padding of its block."""
        padded = filter(tensor.layout.is_padded, range(tensor.ndim))
        digits = (each for dim in padded for each in self.global_digits(tensor, dim, self.index(view, at, dim)))
        return self.builder.all_of(
            self.builder.by("lt", value, factor.size) for factor, value in digits if factor.axes
        )

    def _operands(self, op: Op, view: View) -> list[RowValues]:
        """The row's values of the op's inputs, leaving out a grid."""
        input_views = views.input_views(op, view)
        assert input_views is not None
        return [self.value(tensor, own) for tensor, own in zip(op.inputs, input_views) if own is not None]

    def value(self, tensor: Tensor, view: View) -> RowValues:
        """The row's values of a tensor."""

        def operands(key: tuple[Tensor, View]) -> list[tuple[Tensor, View]]:
            op = self.region.producers.get(key[0])
            input_views = zip(op.inputs, views.input_views(op, key[1]) or ()) if op else ()
            return [(operand, own) for operand, own in input_views if own is not None]

        for key in operands_first([(tensor, view)], operands, self._values):
            if isinstance(op := self.region.producers.get(key[0]), RowOp):
                self._values[key] = op.on_row(
                    _OpRow(self, op, key[1]), *map(self._values.__getitem__, operands(key))
                )
            else:
                self._values[key] = self._input(*key)
        return self._values[tensor, view]

    def _input(self, tensor: Tensor, view: View) -> RowValues:
        """The row's values of one of the region's inputs: literals, its own components, or a lookup."""
        builder, shape = self.builder, tensor.layout.local_shape
        inner = views.inner_shape(shape, view)
        if not any(view) and (constant := self.region.constants.get(tensor)) is not None:
            return row_values(inner, lambda at: builder.literal(constant[at], tensor.dtype))
        if any(view) and (folded := views.buffer_shape(shape, view)) and folded[1] == self.region.rows:
            buffer, components = Buffer(tensor.dtype, folded), iter(np.ndindex(folded[::2]))
            return row_values(inner, lambda _: self.component(tensor, buffer, *next(components)))

        def look_up(at: tuple[int, ...]) -> Value:
            indices = [self.index(view, at, dim) for dim in range(len(shape))]
            return builder.load(tensor, flat(tensor), builder.offset(indices, shape))

        return row_values(inner, look_up)


class _OpRow(NamedTuple):
    """The `Row` that one op's `on_row` is given.

    Attributes:
        evaluator: Where the op's steps go.
        op: The op.
        view: The view of the op's result.
    """

    evaluator: RowEvaluator
    op: RowOp
    view: View

    @property
    def shape(self) -> Shape:
        return views.inner_shape(self.op.output.layout.local_shape, self.view)

    def apply(
        self, function: str, *operands: Value, dtype: Any = None, primitive: Primitive | None = None
    ) -> Value:
        return self.evaluator.builder.apply(function, *operands, dtype=dtype, primitive=primitive)

    def literal(self, value: Any, dtype: Any) -> Value:
        return self.evaluator.builder.literal(value, dtype)

    def global_index(self, at: tuple[int, ...], dim: int) -> Value:
        evaluator, builder = self.evaluator, self.evaluator.builder
        digits = evaluator.global_digits(self.op.output, dim, evaluator.index(self.view, at, dim))
        total, *terms = (builder.by("mul", value, factor.stride) for factor, value in digits)
        for term in terms:
            total = builder.apply("add", total, term)
        return total

    def read(self, indices: Sequence[RowValues]) -> RowValues:
        assert isinstance(self.op, ops.Take)
        accesses = self.evaluator.accesses(self.op, self.view, indices)
        return row_values(self.shape, lambda _: self.evaluator.read(next(accesses)[0]))
