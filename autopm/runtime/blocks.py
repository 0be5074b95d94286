"""Where a device's block lies in the whole, and what in it is padding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from planner.sharding.layout import Factor, Layout
from planner.sharding.mesh import Axes, ProcessMesh


def position(mesh: ProcessMesh, axes: Axes) -> Array:
    """This device's place among those that differ from it only along `axes`."""
    return lax.axis_index(mesh.names(axes)) if axes else np.int32(0)  # type: ignore[return-value]


def digits(layout: Layout, dim: int) -> list[tuple[Factor, Array]]:
    """Each factor of a dimension with its global values here, shaped to broadcast against the others.

    Those of a very long factor have 64 bits, which the caller must allow.
    """
    factors, found = layout.factors[dim], []
    for i, factor in enumerate(factors):
        dtype = np.int32 if factor.block * layout.mesh.parts(factor.axes) < 2**31 else np.int64
        values = lax.iota(dtype, factor.block)
        if factor.axes:
            values += position(layout.mesh, factor.axes).astype(dtype) * dtype(factor.block)
        found.append((factor, along(values, i, len(factors))))
    return found


def along(vector: Array, dim: int, rank: int) -> Array:
    return vector.reshape([vector.shape[0] if other == dim else 1 for other in range(rank)])


def global_index(layout: Layout, dim: int, dtype: Any = np.int32) -> Array:
    """The global index of each local one; past the range of `dtype` it wraps, as an iota does."""
    terms = (
        values.astype(dtype) * np.array(factor.stride).astype(dtype) for factor, values in digits(layout, dim)
    )
    return functools.reduce(jnp.add, terms).ravel()


def is_real(layout: Layout, dim: int) -> Array:
    """For each local index, whether it is an element rather than padding."""
    inside = (values < factor.size for factor, values in digits(layout, dim))
    return functools.reduce(jnp.logical_and, inside).ravel()


def real_elements(layout: Layout, dims: Iterable[int] | None = None) -> Array | None:
    """A mask that broadcasts against the block, or `None` if these dimensions have no padding."""
    rank = len(layout.shape)
    padded = [dim for dim in (range(rank) if dims is None else dims) if layout.is_padded(dim)]
    masks = [along(is_real(layout, dim), dim, rank) for dim in padded]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def masked(block: Array, layout: Layout, dims: Iterable[int] | None, fill: Any) -> Array:
    mask = real_elements(layout, dims)
    return block if mask is None else jnp.where(mask, block, np.asarray(fill, block.dtype))


def on_first_device(block: Array, layout: Layout) -> Array:
    """Return this device's share of a value that awaits a "select": the block on one device, zeros on the rest."""
    if not layout.partial:
        return block
    return jnp.where(position(layout.mesh, layout.partial) == 0, block, jnp.zeros_like(block))


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def on_key_data(fn: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """Moves random keys as their words, which are one more dimension at the end."""
    if not is_key(arrays[0].dtype):
        return fn(*arrays)
    return jax.random.wrap_key_data(fn(*map(jax.random.key_data, arrays)), impl=jax.random.key_impl(arrays[0]))


def on_bits(fn: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """Applies `fn`, which only moves elements, to arrays of one type in a form that keeps every bit.

    Keys move as their words. Narrow floats move as integers, since XLA may widen them, which changes NaNs.
    """
    dtype = arrays[0].dtype
    if is_key(dtype) or not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).bits not in (8, 16):
        return on_key_data(fn, arrays)
    integers = (lax.bitcast_convert_type(array, np.dtype(f"uint{8 * dtype.itemsize}")) for array in arrays)
    return lax.bitcast_convert_type(fn(*integers), dtype)
