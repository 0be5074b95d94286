"""Evaluates a region's ops on one batch of rows.

A tensor becomes a NumPy array of objects over its inner dimensions, each a vector with an entry for
each row (or a scalar). Shuffling components is then free, corners share what they have in common,
and XLA sees nothing but long vectors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.emit.ranges import Ranges, Vector
from autopm.runtime import blocks
from autopm.runtime.combine import BINARY, gather
from autopm.tracing import ops
from autopm.tracing.builder import hashable
from planner import views
from planner.graph import Graph, Op, Tensor
from planner.layout import Shape
from planner.views import View

Cells = np.ndarray  # of objects


def cells(shape: Shape, make: Callable[[tuple[int, ...]], Vector]) -> Cells:
    result = np.empty(shape, object)
    for at in np.ndindex(shape):
        result[at] = make(at)
    return result


def as_rows(shape: Shape, view: View) -> Shape | None:
    """The block as (components before, rows, components after), if its rows lie together."""
    dims = views.row_dims(shape, view)
    return (
        None
        if dims is None
        else (math.prod(shape[: dims.start]), views.row_count(view), math.prod(shape[dims.stop :]))
    )


class Rows:
    """The rows with these `numbers`, out of `total`; they follow each other from `start`, if that is given."""

    def __init__(
        self, body: Graph, stored: Mapping[Tensor, Array], total: int, numbers: Array, start: Array | None = None
    ) -> None:
        self.numbers, self._total, self._start = numbers, total, start
        self._stored, self._ranges = stored, Ranges()
        self._makers = {op.output: op for op in body.ops}
        self._values: dict[tuple[Tensor, View], Cells] = {}
        self._computed: dict[Hashable, tuple[Vector, Any]] = {}

    def once(self, key: Hashable, fn: Callable[..., Vector], *vectors: Vector) -> Vector:
        """`fn(*vectors)`, traced only the first time; `key` names `fn`."""
        names = tuple((v.dtype, v.tobytes()) if isinstance(v, np.generic) else id(v) for v in vectors)
        if (key, names) not in self._computed:
            self._computed[key, names] = fn(*vectors), vectors  # kept alive, so that ids stay theirs
        return self._computed[key, names][0]

    def apply(self, fn: Callable[..., Vector], *vectors: Vector) -> Vector:
        return self.once(fn, fn, *vectors)

    def kept(self, vector: Vector) -> Array:
        """In memory. Fused into a stack, it would be worked out element by element, several times as slowly."""
        return self.apply(lax.optimization_barrier, self.spread(vector))

    def spread(self, vector: Vector) -> Array:
        return (
            vector
            if np.ndim(vector)
            else self.once("spread", lambda v: lax.broadcast(v, self.numbers.shape), vector)
        )

    def coordinate(self, digit: tuple[int, int]) -> Array:
        stride, size = digit
        high = self.numbers if stride == 1 else self.apply(lax.div, self.numbers, np.int32(stride))
        return high if stride * size == self._total else self.apply(lax.rem, high, np.int32(size))

    def index(self, view: View, at: tuple[int, ...], dim: int) -> Vector:
        """The local index along `dim` of the component `at`."""
        return self.coordinate(digit) if (digit := view[dim]) else np.int32(at[dim])

    def is_real(self, tensor: Tensor, view: View, at: tuple[int, ...]) -> Iterator[Vector]:
        """For each padded dimension, which rows of the component `at` are not padding."""
        layout = tensor.layout
        for dim in filter(layout.is_padded, range(tensor.ndim)):
            key = ("real", layout.factors[dim])
            yield self.once(
                key, lambda index, dim=dim: blocks.is_real(layout, dim)[index], self.index(view, at, dim)
            )

    def operands(self, op: Op, view: View) -> list[Cells]:
        """The op's inputs, but for a grid."""
        seen = views.input_views(op, view)
        assert seen
        return [self.value(tensor, own) for tensor, own in zip(op.inputs, seen) if own is not None]

    def value(self, tensor: Tensor, view: View) -> Cells:
        stack = [(tensor, view)]
        while stack:
            key = current, seen = stack[-1]
            op = None if key in self._values else self._makers.get(current)
            needs = zip(op.inputs, views.input_views(op, seen) or ()) if op else ()
            if missing := [(t, own) for t, own in needs if own is not None and (t, own) not in self._values]:
                stack += missing  # type: ignore[arg-type]
                continue
            if key not in self._values:
                self._values[key] = self._evaluate(op, seen) if op else self._read(current, seen)
            stack.pop()
        return self._values[tensor, view]

    def take(self, op: Op, view: View) -> Cells:
        raise NotImplementedError

    def _read(self, tensor: Tensor, view: View) -> Cells:
        block, shape = self._stored[tensor], tensor.layout.local_shape
        inner = views.inner_shape(shape, view)
        if not any(view):
            return cells(inner, lambda at: block[at])
        if (folded := as_rows(shape, view)) and folded[1] == self._total:
            block = jnp.reshape(block, folded)
            if self._start is None:
                tile = jnp.take(block, self.numbers, 1, mode="clip")
            else:
                tile = lax.dynamic_slice_in_dim(
                    block, self._start, len(self.numbers), 1, allow_negative_indices=False
                )
            columns = (
                lax.slice(tile, (i, 0, j), (i + 1, tile.shape[1], j + 1)) for i, j in np.ndindex(folded[::2])
            )
            return cells(inner, lambda _: next(columns).reshape(-1))
        flat = jnp.ravel(block)

        def lookup(at: tuple[int, ...]) -> Vector:
            return gather(flat, self.offset([self.index(view, at, dim) for dim in range(len(shape))], shape))

        return cells(inner, lookup)

    def offset(self, indices: list[Vector], shape: Shape) -> Vector:
        """The row-major position, with terms that neighbouring corners can share."""
        terms, constant = [], 0
        for dim, index in enumerate(indices):
            stride = math.prod(shape[dim + 1 :])
            if isinstance(index, np.generic):
                constant += int(index) * stride
            else:
                terms.append(index if stride == 1 else self.apply(lax.mul, index, np.int32(stride)))
        terms += [np.int32(constant)] if constant or not terms else []
        return functools.reduce(functools.partial(self.apply, lax.add), terms)

    def _evaluate(self, op: Op, view: View) -> Cells:
        if op.kind == "take":
            return self.take(op, view)
        inputs, inner = self.operands(op, view), views.inner_shape(op.output.layout.local_shape, view)
        if op.kind == "elementwise":
            key = op.params["primitive"], hashable(op.params["params"])
            inputs = [np.broadcast_to(each, inner) for each in inputs]
            return cells(inner, lambda at: self._elementwise(op, key, [x[at] for x in inputs]))
        if op.kind == "broadcast":
            spaced = dict(zip(op.params["dims"], inputs[0].shape))
            return np.broadcast_to(inputs[0].reshape([spaced.get(dim, 1) for dim in range(len(inner))]), inner)
        if op.kind == "transpose":
            return inputs[0].transpose(op.params["order"])
        if op.kind == "reduce":
            dims, combine = op.params["dims"], functools.partial(self.apply, BINARY[op.params["how"]])
            terms = np.moveaxis(inputs[0], dims, range(-len(dims), 0)).reshape(*inner, -1)
            return cells(inner, lambda at: functools.reduce(combine, terms[at]))
        if op.kind == "move":
            exchange = ops.moves(op)[0]
            return ops.moved_values(inputs, exchange.dim, inner, exchange.segments)
        return inputs[0].reshape(inner)

    def _elementwise(self, op: Op, key: Hashable, vectors: Sequence[Vector]) -> Vector:
        primitive = op.params["primitive"]
        if (simpler := self._ranges.simplified(primitive.name, vectors, op.output.dtype)) is not None:
            return simpler

        def bind(*operands: Vector) -> Vector:
            if len(operands) > 2 and any(map(np.ndim, operands)):
                operands = tuple(each if np.ndim(each) else self.spread(each) for each in operands)
            return compat.bind(primitive, op.params["params"], *operands)[0]

        result = self.once(key, bind, *vectors)
        self._ranges.learn(result, primitive.name, vectors)
        return result
