"""Arguments that lie in files: anything with `shape`, `dtype` and slicing. Their own libraries do the reading."""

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
from planner.sharding.layout import Shape


def is_stored(leaf: Any) -> bool:
    """A plain NumPy array counts only if JAX would refuse its byte order."""
    if isinstance(leaf, jax.Array | jax.Ref | np.generic) or not isinstance(
        getattr(leaf, "dtype", None), np.dtype
    ):
        return False
    if isinstance(leaf, np.ndarray):
        return isinstance(leaf, np.memmap) or not leaf.dtype.isnative
    return hasattr(leaf, "shape") and hasattr(leaf, "__getitem__") and not _is_for_jax(leaf)


def _is_for_jax(leaf: Any) -> bool:
    return type(leaf).__module__.startswith("jax") or hasattr(leaf, "__jax_array__")


def struct_of(stored: Any) -> jax.ShapeDtypeStruct:
    if stored.dtype.kind not in "biufc" and not jax.dtypes.issubdtype(stored.dtype, np.floating):
        raise TypeError(f"{stored.dtype} is no type of number")
    return jax.ShapeDtypeStruct(tuple(stored.shape), jax.dtypes.canonicalize_dtype(stored.dtype.newbyteorder("=")))


def _read(stored: Any, index: Any) -> np.ndarray:
    """The elements as their library gives them, once it is known that JAX's type for them changes none."""
    dtype = struct_of(stored).dtype
    name = f"{caller()}: the {type(stored).__name__} of {stored.dtype.name}{list(stored.shape)} that is passed in"
    casting.check_fits(values := casting.unmasked(stored[index], name), dtype, name)
    return values.real if dtype.kind != "c" else values


def whole(stored: Any) -> np.ndarray:
    return _read(stored, ...).astype(struct_of(stored).dtype, copy=False)


def check_in_memory(function: str, leaves: Sequence[Any]) -> None:
    """JAX narrows NumPy's 64-bit arrays without a word, unless x64 is on."""
    in_memory = (leaf for leaf in leaves if isinstance(leaf, np.ndarray | np.generic) and not is_stored(leaf))
    for leaf in in_memory:
        if leaf.dtype.kind in "iufc" and (dtype := jax.dtypes.canonicalize_dtype(leaf.dtype)) != leaf.dtype:
            name = f"{caller()}: the argument of shape {leaf.shape} to {function}"
            casting.check_fits(np.asarray(leaf), dtype, name)


def in_blocks(stored: Any, sharding: NamedSharding, shape: Shape) -> Array:
    """Reads each of this process's blocks once, one at a time. Past the end, up to `shape`, are zeros."""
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
