"""A region's takes and puts on one batch of rows: near, in the halo, or far, at their owners."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.emit.ranges import Vector
from autopm.emit.rows import Cells, Rows, cells
from autopm.runtime.blocks import position
from autopm.runtime.combine import gather, scatter
from autopm.runtime.routing import NOWHERE, Post
from planner import views
from planner.frame import Frame
from planner.graph import Graph, Op, Tensor
from planner.views import View


class Write(NamedTuple):
    """One component of a put: an index for each dimension of the frame, masks and values."""

    op: Op
    indices: list[Vector]
    masks: list[Vector]
    values: Vector


class Visit(NamedTuple):
    """One component of a take or put, with its global indices and those within the frame."""

    op: Op
    indices: list[Vector]
    local: list[Vector]
    masks: list[Vector]


def frame_of(op: Op) -> Frame:
    return op.params.get("frame") or Frame.bare(op.inputs[0].layout)


class _Access(Rows):
    def __init__(self, body: Graph, stored: Mapping[Tensor, Array], *rows: Any) -> None:
        super().__init__(body, stored, *rows)
        self._body = body

    def grid(self, op: Op) -> Array:
        return self.once(op.inputs[0], lambda: jnp.ravel(self._stored[op.inputs[0]]))

    def components(self, op: Op, view: View) -> Iterator[tuple[list[Vector], list[Vector], list[Vector]]]:
        """For each component of the rows: its indices in the frame, its masks, and its other operands."""
        rows, frame, passed = views.rows_of(op), frame_of(op), op.params["passed"]
        inner = views.inner_shape(rows.layout.local_shape, view)
        operands = [np.broadcast_to(each, inner) for each in self.operands(op, view)]
        for at in np.ndindex(inner):
            given = iter(each[at] for each in operands)
            by_dim = [next(given) if row_dim is None else self.index(view, at, row_dim) for row_dim in passed]
            indices = [self._digit(by_dim[dim], frame, i) for i, (dim, _) in enumerate(frame.digits)]
            yield indices, list(self.is_real(rows, view, at)), list(given)

    def _digit(self, index: Vector, frame: Frame, i: int) -> Vector:
        dim, stride = frame.digits[i]
        if stride > 1:
            index = self.apply(lax.div, index, index.dtype.type(stride))
        if i and frame.digits[i - 1][0] == dim:
            index = self.apply(lax.rem, index, index.dtype.type(frame.layout.shape[i]))
        return index if index.dtype == np.int32 else self.once("narrow", lambda wide: wide.astype(np.int32), index)

    def writes(self, puts: Sequence[tuple[Op, View]]) -> list[Write]:
        return [
            Write(op, indices, [*masks, valid], values)
            for op, view in puts
            for indices, masks, (valid, values) in self.components(op, view)
        ]

    def all_of(self, masks: Sequence[Vector]) -> Vector:
        masks = [mask for mask in masks if not (isinstance(mask, np.generic) and mask)] or [np.True_]
        return functools.reduce(functools.partial(self.apply, lax.bitwise_and), masks)

    def joined(self, vectors: Sequence[Vector]) -> Array:
        """One long scatter is several times as fast as one for each corner."""
        if all(vector is vectors[0] for vector in vectors):
            return lax.broadcast(self.spread(vectors[0]), [len(vectors)]).reshape(-1)
        return lax.concatenate([self.spread(vector) for vector in vectors], 0)

    def addressed(
        self, places: Sequence[Vector], masks: Sequence[Sequence[Vector]], wanted: Vector, nowhere: int
    ) -> Array:
        """The places joined, with `nowhere` for each that its own masks or the row's rule out."""
        away = self.spread(np.int32(nowhere))
        masks = [[wanted, *own] for own in masks]
        return self.joined(
            [
                place
                if (mask := self.all_of(own)) is np.True_
                else self.apply(lax.select, self.spread(mask), self.spread(place), away)
                for place, own in zip(places, masks)
            ]
        )


class Near(_Access):
    """Serves every index from the block and its halo, and notes the rows for which that is wrong."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.visits: list[Visit] = []

    def _place(self, op: Op, indices: list[Vector], masks: list[Vector]) -> Vector:
        frame = frame_of(op)
        local = [
            self._in_frame(index, frame, dim) if dim in frame.routed_dims else index
            for dim, index in enumerate(indices)
        ]
        self.visits.append(Visit(op, indices, local, masks))
        return self.offset(local, frame.local_shape)

    def _in_frame(self, index: Vector, frame: Frame, dim: int) -> Vector:
        """The distance from the start of the halo, going forwards around the periodic box."""
        layout, size = frame.layout, np.int32(frame.layout.shape[dim])
        key = layout.factors[dim], frame.halo[dim]

        def start() -> Array:
            origin = position(layout.mesh, layout.axes_of(dim)) * np.int32(layout.local_shape[dim])
            return (origin - np.int32(frame.halo[dim])) % size

        def distance(index: Vector) -> Vector:
            ahead = index - self.once(("start", key), start)
            return lax.select(ahead < 0, ahead + size, ahead)

        return self.once(key, distance, index)

    def escapes(self, visit: Visit) -> list[Vector]:
        """For each dimension along which it can, the rows for which this index is past the halo."""
        frame = frame_of(visit.op)
        return [
            self.all_of([self.apply(lax.ge, visit.local[dim], np.int32(frame.local_shape[dim])), *visit.masks])
            for dim in frame.leaky_dims
        ]

    def any_of(self, flags: Iterable[Vector]) -> Array:
        distinct = list({id(flag): flag for flag in flags}.values())
        return self.spread(functools.reduce(lax.bitwise_or, distinct or [np.False_]))

    def strayed(self) -> Array:
        """The rows with an index past the halo, among the takes and puts so far."""
        return self.any_of(flag for visit in self.visits for flag in self.escapes(visit))

    def take(self, op: Op, view: View) -> Cells:
        places = (self._place(op, indices, masks) for indices, masks, _ in self.components(op, view))
        inner = views.inner_shape(op.output.layout.local_shape, view)
        return cells(inner, lambda _: self.apply(gather, self.grid(op), jnp.asarray(next(places))))

    def places(self, writes: Sequence[Write]) -> list[Vector]:
        return [self._place(write.op, write.indices, write.masks) for write in writes]

    def put(
        self, grid: Array, writes: Sequence[Write], places: Sequence[Vector], wanted: Vector, how: str
    ) -> Array:
        offsets = self.addressed(places, [write.masks for write in writes], wanted, int(NOWHERE))
        return scatter(grid, offsets, self.joined([write.values for write in writes]), how)


class Far(_Access):
    """Serves the indices of the `active` rows at the devices that own them."""

    def __init__(self, active: Array, platform: str, *args: Any) -> None:
        super().__init__(*args)
        self._active, self._platform = active, platform
        self._fetched: dict[tuple[Op, View], Cells] = {}

    def _post(self, frame: Frame, messages: Sequence[tuple[list[Vector], list[Vector]]]) -> Post:
        layout, owners, offsets = frame.layout, [], []
        parts = tuple(layout.mesh.parts(layout.axes_of(dim)) for dim in frame.routed_dims)
        for indices, _ in messages:
            local, homes = list(indices), []
            for dim in frame.routed_dims:
                block = np.int32(layout.local_shape[dim])
                homes.append(self.apply(lax.div, indices[dim], block))
                local[dim] = self.apply(
                    lax.add, self.apply(lax.rem, indices[dim], block), np.int32(frame.halo[dim])
                )
            owners.append(self.offset(homes, parts))
            offsets.append(self.offset(local, frame.local_shape))
        addresses = self.addressed(owners, [masks for _, masks in messages], self._active, math.prod(parts))
        return Post(layout.mesh, frame.axes, addresses, self.joined(offsets), self._platform)

    def take(self, op: Op, view: View) -> Cells:
        frame, inner = frame_of(op), views.inner_shape(op.output.layout.local_shape, view)
        if not frame.routed_dims:
            places = (self.offset(indices, frame.local_shape) for indices, *_ in self.components(op, view))
            return cells(inner, lambda _: self.apply(gather, self.grid(op), jnp.asarray(next(places))))
        if (op, view) not in self._fetched:
            alike = [other for other in self._body.ops if _reads_alike(other, op)]
            post = self._post(frame, [(indices, masks) for indices, masks, _ in self.components(op, view)])
            found = post.fetch([self.grid(other) for other in alike]).reshape(*inner, -1, len(alike))
            for column, other in enumerate(alike):
                self._fetched[other, view] = _components(found, column)
        return self._fetched[op, view]

    def put(self, grid: Array, writes: Sequence[Write], how: str) -> Array:
        frame, values = frame_of(writes[0].op), self.joined([write.values for write in writes])
        if frame.routed_dims:
            return self._post(frame, [(write.indices, write.masks) for write in writes]).deliver(grid, values, how)
        places = [self.offset(write.indices, frame.local_shape) for write in writes]
        offsets = self.addressed(places, [write.masks for write in writes], self._active, int(NOWHERE))
        return scatter(grid, offsets, values, how)


def _reads_alike(one: Op, other: Op) -> bool:
    """Takes at the same places share their routing."""
    same_places = one.kind == "take" and one.inputs[1:] == other.inputs[1:] and one.params == other.params
    return same_places and (one.output.layout, one.output.dtype) == (other.output.layout, other.output.dtype)


def _components(found: Array, column: int) -> Cells:
    """`found` has the inner dimensions, then the rows, then a column for each take."""
    *inner, count, _ = found.shape

    def vector(at: tuple[int, ...]) -> Array:
        return lax.slice(found, (*at, 0, column), (*(i + 1 for i in at), count, column + 1)).reshape(count)

    return cells(tuple(inner), vector)
