"""Where a device's block is in the whole array, and which of its elements are padding."""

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
    """Return this device's index among the devices that differ from it only along `axes`."""
    return lax.axis_index(mesh.names(axes)) if axes else np.int32(0)  # type: ignore[return-value]


def digits(layout: Layout, dim: int) -> list[tuple[Factor, Array]]:
    """Return each digit of a dimension, with the global values that it has in this device's block.

    The values are shaped to broadcast against those of the other digits. For a digit of 2³¹ values or more they
    are 64-bit integers, which the caller must have enabled.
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
    """Reshape a vector to `rank` dimensions, so that it runs along `dim`."""
    return vector.reshape([vector.shape[0] if other == dim else 1 for other in range(rank)])


def global_index(layout: Layout, dim: int, dtype: Any = np.int32) -> Array:
    """Return the global index of each local index along `dim`. Like an iota, it wraps around in `dtype`."""
    terms = (
        values.astype(dtype) * np.array(factor.stride).astype(dtype) for factor, values in digits(layout, dim)
    )
    return functools.reduce(jnp.add, terms).ravel()


def is_real(layout: Layout, dim: int) -> Array:
    """Return, for each local index along `dim`, whether it holds an element rather than padding."""
    inside = (values < factor.size for factor, values in digits(layout, dim))
    return functools.reduce(jnp.logical_and, inside).ravel()


def real_elements(layout: Layout, dims: Iterable[int] | None = None) -> Array | None:
    """Return a mask of what is not padding along `dims`, or along all. It is `None` if there is no padding."""
    rank = len(layout.shape)
    padded = [dim for dim in (range(rank) if dims is None else dims) if layout.is_padded(dim)]
    masks = [along(is_real(layout, dim), dim, rank) for dim in padded]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def masked(block: Array, layout: Layout, dims: Iterable[int] | None, fill: Any) -> Array:
    """Return the block with its padding along `dims`, or along all dimensions, replaced by `fill`."""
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
    """Apply `fn`, which only moves elements. Random keys are passed to it as words, in a new last dimension."""
    if not is_key(arrays[0].dtype):
        return fn(*arrays)
    return jax.random.wrap_key_data(fn(*map(jax.random.key_data, arrays)), impl=jax.random.key_impl(arrays[0]))


def on_bits(fn: Callable[..., Array], arrays: Sequence[Array]) -> Array:
    """Apply `fn`, which only moves elements, to arrays of one dtype in a form that keeps every bit.

    Random keys are passed as their words. Floats of 8 or 16 bits are passed as integers, because XLA may otherwise
    widen them, and that changes the bits of a NaN.
    """
    dtype = arrays[0].dtype
    if is_key(dtype) or not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).bits not in (8, 16):
        return on_key_data(fn, arrays)
    integers = (lax.bitcast_convert_type(array, np.dtype(f"uint{8 * dtype.itemsize}")) for array in arrays)
    return lax.bitcast_convert_type(fn(*integers), dtype)
