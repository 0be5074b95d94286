"""Inspects the datasets that `store` writes to: whether writes reach storage, and who may write at once."""

from __future__ import annotations

import mmap
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import Array

from autopm.io import records, regions
from autopm.io.npy import NpyData

# These libraries cache the state of a file in each process, and writes by another process invalidate that cache.
ONE_WRITER = ("h5py", "h5netcdf", "netCDF4", "tables")
# An array that supports computation, in memory or lazily, has one of these attributes. An array in a file has
# none.
COMPUTING = ("__array_ufunc__", "__array_function__", "__array_namespace__", "__dlpack__", "__dask_graph__")
# Writers of datasets that nothing is known about all take turns, since the datasets may be in one file.
ANY_DATASET: Hashable = "any dataset"


def library_of(target: Any) -> str:
    return type(target).__module__.partition(".")[0]


def is_parallel_hdf5(target: Any) -> bool:
    return getattr(getattr(target, "file", None), "driver", "") == "mpio"


def is_memory_map(target: Any) -> bool:
    """Returns whether writes to the target reach a mapped file. Writes to a copy or to a private map do not."""
    while isinstance(target, np.ndarray) and getattr(target, "mode", "") != "c":
        target = target.base
    return isinstance(target, mmap.mmap)


def check_target(name: str, given: np.dtype, target: Any) -> None:
    """Raises unless `target` is a dataset that can store an array of the type `given`."""
    kind = type(target).__name__
    if isinstance(target, Array | Sequence) or not hasattr(_whole(target), "__setitem__"):
        raise TypeError(
            f"The target of {name} is a {kind}, which takes no slice assignment. Pass a path or a dataset."
        )
    dtype = dtype_of(target)
    are_integers = dtype is not None and dtype.kind in "iu" and given.kind in "iu"  # Their values are checked.
    can_hold = dtype is None or (records.holds_numbers(dtype) and np.can_cast(given, dtype, "same_kind"))
    if not are_integers and not can_hold:
        raise TypeError(f"{name} is {given}, which its target of {dtype} cannot hold. Convert it first.")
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
            "such as dataset[1] is a copy. Pass a path, a whole dataset or a memory map. For part of a "
            "dataset, pass regions=(1,). To fill an array in memory, assign to it: array[...] = np.asarray(x)."
        )


def dtype_of(target: Any) -> np.dtype | None:
    dtype = getattr(target, "dtype", None)
    dtype = getattr(dtype, "numpy_dtype", dtype)  # TensorStore has its own dtype class.
    return dtype if isinstance(dtype, np.dtype) else None


def member(name: str, target: Any, key: Sequence[str]) -> Any:
    """Returns the dataset in a group, or the field of a compound dataset, that `key` names."""
    for part in key:
        if records.has_fields(target) and part in target.dtype.names:
            target = target[part] if isinstance(target, np.ndarray) else records.Field(target, part)
        elif _is_group(target) and part in target:
            target = target[part]
        else:
            raise ValueError(
                f"The target of {name} has no dataset or field {'/'.join(key)!r}. Create that first, or pass a "
                "target for each array."
            )
    if _is_group(target):
        raise TypeError(
            f"The target of {name} is a {type(target).__name__}, which takes no slice assignment. Pass one of its "
            "datasets, or give the array a name, as in {'density': x}."
        )
    return target


def _is_group(target: Any) -> bool:
    return hasattr(target, "keys") and not hasattr(target, "shape")


def check_sharing(name: str, target: Any, processes: int, is_on_first_host: bool) -> None:
    """Raises if the processes would harm an open target by writing to it one after another."""
    if processes > 1 and library_of(target) in ONE_WRITER and not is_parallel_hdf5(target):
        raise ValueError(
            f"Several processes would corrupt the HDF5 file that is open for {name}. Close it, and pass its path, "
            "or a context manager's function that opens it and gives the dataset: they will take turns."
        )
    if is_memory_map(target) and not is_on_first_host:
        raise ValueError(
            f"Hosts would write over each other's part of a page in the memory map for {name}. Pass the path of a "
            ".npy file instead."
        )


def shared_parts(target: Any, index: regions.Index) -> list[Hashable]:
    """Returns names for what no other writer may touch while this part of an existing dataset is written."""
    if isinstance(target, NpyData) or is_parallel_hdf5(target):
        return []
    if library_of(target) == "zarr" and (chunks := _regular_chunks(target)) is not None:
        # Two objects may be the same array, so the names do not say which array they belong to.
        return [("zarr", each) for each in regions.cut_chunks(index, chunks, target.shape)]
    return [ANY_DATASET]


def _regular_chunks(array: Any) -> tuple[int, ...] | None:
    try:
        return getattr(array, "shards", None) or array.chunks
    except (NotImplementedError, AttributeError):
        return None


def flush(target: Any) -> None:
    target = _whole(target)
    # Parallel HDF5 refuses to flush a single dataset. Closing the file flushes it.
    if not is_parallel_hdf5(target):
        getattr(target, "flush", lambda: None)()


def _whole(target: Any) -> Any:
    """Returns the compound dataset if the target is one of its fields, and otherwise the target."""
    return _whole(target.records) if isinstance(target, records.Field) else target
