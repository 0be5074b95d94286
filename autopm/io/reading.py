"""Reads *stored* arguments: objects with `shape`, `dtype` and slicing whose data is in a file.

Memory maps, h5py datasets and Zarr arrays are examples. Their own libraries do the reading.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from autopm import casting
from autopm.frontend.specs import caller
from autopm.io import records
from planner.sharding.layout import Shape


def is_stored(leaf: Any) -> bool:
    """Returns whether a leaf must be read by slicing.

    A plain NumPy array must only if JAX refuses its byte order, or if it is structured.
    """
    if isinstance(leaf, jax.Array | jax.Ref | np.generic) or not isinstance(
        getattr(leaf, "dtype", None), np.dtype
    ):
        return False
    if isinstance(leaf, np.ndarray):
        return isinstance(leaf, np.memmap) or not leaf.dtype.isnative or records.has_fields(leaf)
    return hasattr(leaf, "shape") and hasattr(leaf, "__getitem__") and not _is_for_jax(leaf)


def _is_for_jax(leaf: Any) -> bool:
    return type(leaf).__module__.startswith("jax") or hasattr(leaf, "__jax_array__")


def struct_of(stored: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype that a stored array has in JAX."""
    if not records.holds_numbers(stored.dtype):
        raise TypeError(f"{stored.dtype} is no type of number")
    return jax.ShapeDtypeStruct(tuple(stored.shape), jax.dtypes.canonicalize_dtype(stored.dtype.newbyteorder("=")))


def _read(stored: Any, index: Any) -> np.ndarray:
    """Reads a slice, and checks that converting it to JAX's dtype will not change any value."""
    dtype = struct_of(stored).dtype
    kind = f"field {stored.name!r}" if isinstance(stored, records.Field) else type(stored).__name__
    name = f"{caller()}: the {kind} of {stored.dtype.name}{list(stored.shape)} that is passed in"
    casting.check_fits(values := casting.unmasked(stored[index], name), dtype, name)
    return values.real if dtype.kind != "c" else values


def whole(stored: Any) -> np.ndarray:
    """Reads all of a stored array into memory."""
    return _read(stored, ...).astype(struct_of(stored).dtype, copy=False)


def check_in_memory(function: str, leaves: Sequence[Any]) -> None:
    """Raises if a 64-bit NumPy argument does not fit in 32 bits. Without x64, JAX would narrow it silently."""
    in_memory = (leaf for leaf in leaves if isinstance(leaf, np.ndarray | np.generic) and not is_stored(leaf))
    for leaf in in_memory:
        if leaf.dtype.kind in "iufc" and (dtype := jax.dtypes.canonicalize_dtype(leaf.dtype)) != leaf.dtype:
            name = f"{caller()}: the argument of shape {leaf.shape} to {function}"
            casting.check_fits(np.asarray(leaf), dtype, name)


def in_blocks(stored: Any, sharding: NamedSharding, shape: Shape) -> Array:
    """Reads this process's blocks into a sharded array, padded with zeros up to `shape`.

    Each block is read once, and only one is in host memory at a time.
    """
    dtype, extents = struct_of(stored).dtype, sharding.shard_shape(shape)

    @functools.lru_cache(1)
    def block(starts: tuple[int, ...]) -> np.ndarray:
        spans = [
            slice(min(at, size), min(at + extent, size)) for at, extent, size in zip(starts, extents, stored.shape)
        ]
        found = np.zeros(extents, dtype)
        if all(span.stop > span.start for span in spans):
            found[tuple(slice(span.stop - span.start) for span in spans)] = _read(stored, tuple(spans))
        return found

    places = {
        device: tuple(span.start or 0 for span in index)
        for device, index in sharding.addressable_devices_indices_map(shape).items()
        if index is not None
    }
    blocks = {
        device: jax.device_put(block(places[device]), device) for device in sorted(places, key=places.__getitem__)
    }
    return jax.make_array_from_single_device_arrays(
        shape, sharding, [blocks[each] for each in places], dtype=dtype
    )
