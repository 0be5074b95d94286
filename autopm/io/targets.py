"""Inspects the datasets that `store` writes to: whether writes reach storage, and who may write at once."""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

# These libraries cache the state of a file in each process, and writes by another process invalidate that cache.
ONE_WRITER = ("h5py", "h5netcdf", "netCDF4", "tables")
# An array that supports computation, in memory or lazily, has one of these attributes. An array in a file has
# none.
COMPUTING = ("__array_ufunc__", "__array_function__", "__array_namespace__", "__dlpack__", "__dask_graph__")


def library_of(target: Any) -> str:
    return type(target).__module__.partition(".")[0]


def is_parallel_hdf5(target: Any) -> bool:
    return getattr(getattr(target, "file", None), "driver", "") == "mpio"


def is_memory_map(target: Any) -> bool:
    """Returns whether writes to the target reach a mapped file. Writes to a copy or to a private map do not."""
    while isinstance(target, np.ndarray) and getattr(target, "mode", "") != "c":
        target = target.base
    return isinstance(target, mmap.mmap)


def check_target(name: str, array: Array | np.ndarray, target: Any) -> None:
    """Raises unless `target` can store an array of this shape and dtype."""
    kind = type(target).__name__
    if isinstance(target, Array | Mapping | Sequence) or not hasattr(target, "__setitem__"):
        raise TypeError(
            f"The target of {name} is a {kind}, which takes no slice assignment. Pass a path or a dataset."
        )
    if (shape := tuple(getattr(target, "shape", array.shape))) != array.shape:
        raise ValueError(f"{name} has the shape {array.shape}, but its target has {shape}.")
    dtype = dtype_of(target)
    are_integers = (
        dtype is not None and dtype.kind in "iu" and array.dtype.kind in "iu"
    )  # Their values are checked.
    if dtype is not None and not are_integers and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{name} is {array.dtype}, which its target of {dtype} cannot hold. Convert it first.")
    if (
        dtype is not None
        and dtype.kind in "iu"
        and (hasattr(target, "scale_factor") or hasattr(target, "add_offset"))
    ):
        raise TypeError(
            f"The target of {name} packs its values, which changes them. Use one without a scale or offset."
        )
    if any(hasattr(type(target), each) for each in COMPUTING) and not is_memory_map(target):
        raise TypeError(
            f"The target of {name} is a {kind}, which lives in memory, so nothing would reach storage. A slice "
            "such as dataset[1] is a copy. Pass a path, a whole dataset or a memory map. To fill an array in "
            "memory, or part of a dataset, assign to it: dataset[1] = np.asarray(x)."
        )


def dtype_of(target: Any) -> np.dtype | None:
    dtype = getattr(target, "dtype", None)
    dtype = getattr(dtype, "numpy_dtype", dtype)  # TensorStore has its own dtype class.
    return dtype if isinstance(dtype, np.dtype) else None


def shares_no_chunk(target: Any, array: Array | np.ndarray) -> bool:
    """Returns whether the target is a Zarr array in which no chunk is shared between two blocks of `array`."""
    if library_of(target) != "zarr" or not isinstance(array, Array):
        return False
    try:
        chunks = getattr(target, "shards", None) or target.chunks
    except (NotImplementedError, AttributeError):  # Its chunks are irregular.
        return False
    block = array.sharding.shard_shape(array.shape)
    return all(own % chunk == 0 or own == size for own, chunk, size in zip(block, chunks, array.shape))
