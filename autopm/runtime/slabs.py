"""Blocks that are read and written one *slab* at a time: a few planes, which fit in a core's cache.

A loop over slabs can read its input in whatever form the op before it leaves, and write its result in the form
that the next op needs. That saves copying the whole block in between.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from planner.sharding.layout import Shape, ceil_div


class Slab(NamedTuple):
    """The planes from `start` to `start + thickness` along `dim`."""

    dim: int
    start: Any
    thickness: int

    def of(self, array: Array) -> Array:
        """Returns the slab of an array. One that is to be broadcast along `dim` is returned whole."""
        if not array.ndim or array.shape[self.dim] == 1:
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.thickness, self.dim, allow_negative_indices=False)


class Storage(NamedTuple):
    """How a block is kept in one or more buffers. At most one of `order`, `pieces` and `margins` is given.

    Attributes:
        shape: The block's shape.
        order: Its dimensions in the order in which the buffer has them.
        pieces: The number of equal buffers into which it is cut, as for an all-to-all. The last may be padded.
        cut_dim: The dimension along which it is cut.
        margins: For each dimension, the room that is left before and after the block, as for a halo.
    """

    shape: Shape
    order: tuple[int, ...] = ()
    pieces: int = 1
    cut_dim: int = 0
    margins: tuple[tuple[int, int], ...] = ()

    @property
    def buffer_shape(self) -> Shape:
        if self.order:
            return tuple(self.shape[dim] for dim in self.order)
        if self.margins:
            return tuple(size + sum(margin) for size, margin in zip(self.shape, self.margins))
        return tuple(ceil_div(n, self.pieces) if dim == self.cut_dim else n for dim, n in enumerate(self.shape))

    def read(self, buffers: Sequence[Array], slab: Slab | None = None) -> Array:
        """Returns a slab of the block, or all of it."""
        if self.order:
            return self._joined([buffers[0].transpose(np.argsort(self.order))], slab)
        if self.margins:
            starts = [before for before, _ in self.margins]
            return self._joined([lax.slice(buffers[0], starts, np.add(starts, self.shape).tolist())], slab)
        if slab and slab.dim == self.cut_dim:
            return slab.of(self._joined(buffers, None))
        return self._joined(buffers, slab)

    def _joined(self, parts: Sequence[Array], slab: Slab | None) -> Array:
        parts = [slab.of(part) for part in parts] if slab else parts
        if len(parts) == 1:
            return parts[0]
        return lax.slice_in_dim(lax.concatenate(parts, self.cut_dim), 0, self.shape[self.cut_dim], 1, self.cut_dim)

    def write(self, buffers: Sequence[Array], slab: Slab, values: Array) -> list[Array]:
        """Returns the buffers with a slab replaced. It must not be a slab along the dimension that is cut."""
        starts: list[Any] = [np.int32(before) for before, _ in self.margins or [(0, 0)] * values.ndim]
        starts[slab.dim] += slab.start
        if self.order:
            values, starts = values.transpose(self.order), [starts[dim] for dim in self.order]
        if padding := -self.shape[self.cut_dim] % self.pieces:
            values = jnp.pad(values, [(0, padding * (dim == self.cut_dim)) for dim in range(values.ndim)])
        length = values.shape[self.cut_dim] // self.pieces
        parts = [
            lax.slice_in_dim(values, i * length, (i + 1) * length, 1, self.cut_dim) for i in range(self.pieces)
        ]
        return [
            lax.dynamic_update_slice(buffer, part, starts, allow_negative_indices=False)
            for buffer, part in zip(buffers, parts, strict=True)
        ]


def fill_by_slabs(
    storage: Storage, buffers: Sequence[Array], dim: int, thickness: int, compute: Callable[[Slab], Array]
) -> tuple[list[Array], Array]:
    """Returns the buffers with every slab computed, and a `token_of` the last slab."""

    def fill(state: tuple[list[Array], Array], start: Array) -> tuple[tuple[list[Array], Array], None]:
        values = compute(slab := Slab(dim, start, thickness))
        return (storage.write(state[0], slab, values), token_of(values)), None

    # The last slab overlaps the one before it, so as not to run past the end.
    length = storage.shape[dim]
    starts = jnp.asarray(np.minimum(np.arange(0, length, thickness, dtype=np.int32), length - thickness))
    return lax.scan(fill, (list(buffers), jnp.zeros((), np.float32)), starts)[0]


def token_of(array: Array) -> Array:
    """A number of no meaning. What depends on it runs after the array is computed, but does not keep it alive."""
    return array[(0,) * array.ndim].real.astype(np.float32)
