"""`store`, which writes sharded arrays to files one block at a time."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from autopm import casting
from autopm.cluster import agreement
from autopm.cluster.fingerprint import Part, digest
from autopm.frontend.specs import caller
from autopm.io import npy
from autopm.io.npy import NpyFile
from autopm.io.targets import (
    ONE_WRITER,
    check_target,
    dtype_of,
    is_memory_map,
    is_parallel_hdf5,
    library_of,
    shares_no_chunk,
)


def store(arrays: Any, targets: Any) -> None:
    """Writes sharded arrays to files, as in `store(density, "density.npy")`.

    Each block is written once, by a process that holds it. Every process that holds blocks must make the call. A
    file appears at its path only when all the arrays are completely written, and an error in one process is raised
    in all of them.

    Args:
        arrays: A pytree of arrays.
        targets: A pytree of the same structure. Each target is a path that ends in `.npy`, a dataset or memory map
            of the array's shape, or a function that returns a context manager for a dataset. The processes call
            such a function one after another, which is the way to share an HDF5 file.
    """
    leaves, tree = jax.tree.flatten_with_path(arrays)
    try:
        given = tree.flatten_up_to(targets)  # type: ignore[attr-defined]
    except ValueError:
        raise ValueError(
            f"store needs a target for each array, in their structure {tree}, not {targets!r:.80}."
        ) from None
    names = [f"array{jax.tree_util.keystr(path)}" for path, _ in leaves]
    values = [_checked(name, leaf) for name, (_, leaf) in zip(names, leaves)]
    devices: list[Any] = [device for x in values if isinstance(x, Array) for device in x.sharding.device_set]
    group = tuple(sorted({jax.process_index(), *(device.process_index for device in devices)}))
    described = [
        f"{name} {x.dtype}{list(x.shape)} for {_label(target)}" for name, x, target in zip(names, values, given)
    ]
    agreement.compare("store", group, lambda: [Part(text, digest(text)) for text in described])
    jobs: list[_Job] = []
    writer, names = agreement.from_leader(group, npy.new_writer()), [f"{name} at {caller()}" for name in names]
    agreement.on_all(group, lambda: jobs.extend(_Job(*each, group, writer) for each in zip(names, values, given)))
    files = [job.target for job in jobs if isinstance(job.target, NpyFile)]
    direct = (job.target for job in jobs if not job.is_opener)
    places = [target.path if isinstance(target, NpyFile) else id(target) for target in direct]
    if len(set(places)) < len(places):
        raise ValueError("store got the same path or target for two arrays. Give each one of its own.")
    own = files * (jax.process_index() == group[0])
    try:
        agreement.on_all(group, lambda: list(map(NpyFile.begin, own)))
        for job in jobs:
            agreement.on_all(group, job.write, job.takes_turns)
        agreement.on_all(group, lambda: [step(file) for step in (NpyFile.seal, NpyFile.publish) for file in own])
    finally:
        for file in own:
            file.discard()


def _checked(name: str, leaf: Any) -> Array | np.ndarray:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"store cannot write {name} while it is traced. Return it, and store it outside.")
    value = leaf if isinstance(leaf, Array) else casting.unmasked(leaf, name)
    if not jax.dtypes.issubdtype(value.dtype, np.number) and value.dtype != bool:
        raise TypeError(
            f"store writes arrays of numbers, but {name} is of {value.dtype}. For keys, store their key_data."
        )
    return value


def _label(target: Any) -> str:
    return os.path.basename(target) if isinstance(target, str | os.PathLike) else type(target).__name__


class _Job:
    """The writing of one array to one target. Creating it checks the target, unless that has yet to be opened."""

    def __init__(
        self, name: str, array: Array | np.ndarray, target: Any, group: tuple[int, ...], writer: str
    ) -> None:
        self.name, self.array, self.target, self.group = name, array, target, group
        self.is_opener = callable(target) and not hasattr(target, "__setitem__")
        if isinstance(target, str | os.PathLike):
            self.target = self._file(os.fspath(target), writer)
        elif not self.is_opener:
            self._check(target)
            if len(group) > 1 and library_of(target) in ONE_WRITER and not is_parallel_hdf5(target):
                raise ValueError(
                    f"Several processes would corrupt the HDF5 file that is open for {name}. Close it, and pass a "
                    "context manager's function that opens it and gives the dataset: they will take turns."
                )
            if is_memory_map(target) and not npy.is_on_this_host(writer):
                raise ValueError(
                    f"Hosts would write over each other's part of a page in the memory map for {name}. Pass the "
                    "path of a .npy file instead."
                )

    def _file(self, path: str, writer: str) -> NpyFile:
        if not path.endswith(".npy") or os.path.isdir(path):
            raise ValueError(
                f"store takes a path that ends in .npy, not {path!r}. For HDF5 or Zarr, pass the dataset."
            )
        if np.dtype(self.array.dtype.str) != self.array.dtype:
            raise TypeError(f"A .npy file cannot hold {self.array.dtype}. Convert {self.name} to float32.")
        return NpyFile(path, self.array.shape, self.array.dtype, writer)

    def _check(self, target: Any) -> None:
        check_target(self.name, self.array, target)
        dtype = dtype_of(target)
        if dtype is None or dtype == self.array.dtype:
            return
        for _, block in self._blocks():
            if (value := casting.first_changed(np.asarray(block), dtype)) is not None:
                raise ValueError(
                    f"{self.name} holds {value}, which would change in its target of {dtype.name}. "
                    f"Make the target {self.array.dtype}."
                )

    @functools.cached_property
    def takes_turns(self) -> bool:
        """Whether the processes must write one after another."""
        is_shared = isinstance(self.target, NpyFile) or is_parallel_hdf5(self.target)
        return not is_shared and not shares_no_chunk(self.target, self.array)

    def _blocks(self) -> Iterator[tuple[tuple[slice, ...], Any]]:
        """Yields the index and data of each block that this process is to write."""
        array = self.array
        if not isinstance(array, Array) or array.is_fully_addressable:
            if jax.process_index() != self.group[0]:
                return
            if not isinstance(array, Array):
                yield tuple(slice(0, size) for size in array.shape), array
                return
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                yield (
                    tuple(slice(*span.indices(size)[:2]) for span, size in zip(shard.index, array.shape)),
                    shard.data,
                )

    def write(self) -> None:
        opener: Callable[[], Any] = self.target if self.is_opener else lambda: contextlib.nullcontext(self.target)
        with opener() as target:
            if self.is_opener:
                self._check(target)
            for index, block in self._blocks():
                if block.size:
                    target[index] = np.asarray(block)
            # Parallel HDF5 refuses to flush a single dataset. Closing the file flushes it.
            if not is_parallel_hdf5(target):
                getattr(target, "flush", lambda: None)()
