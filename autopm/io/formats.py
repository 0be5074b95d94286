"""The formats in which `store` writes a path: `.npy`, HDF5 through h5py, and Zarr through its own library."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autopm.io import npy
from planner.sharding.layout import Shape, ceil_div

# The names of the groups that lead to a dataset, and then its own. It is empty for an array that has no name.
Key = tuple[str, ...]
# A chunk of a new Zarr array is a device's block, halved until it has no more bytes than this.
MAX_CHUNK_BYTES = 2**25
ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


class NewDataset(NamedTuple):
    """A dataset that a new file is going to have.

    Attributes:
        shape: Its shape.
        dtype: The type of its elements.
        block: The shape of the blocks in which it is going to be written.
    """

    shape: Shape
    dtype: np.dtype
    block: Shape

    @property
    def chunks(self) -> Shape:
        chunks = [max(1, min(pair)) for pair in zip(self.block, self.shape)]
        while math.prod(chunks) * self.dtype.itemsize > MAX_CHUNK_BYTES:
            chunks[chunks.index(max(chunks))] = ceil_div(max(chunks), 2)
        return tuple(chunks)


Datasets = Mapping[Key, NewDataset]


class Format(ABC):
    """How to create, open and finish one kind of file.

    Attributes:
        name: What messages call such a file.
        is_folder: Whether it is a folder of files.
        unnamed: The key that an array gets if it is stored alone, and so has no name.
    """

    name: str
    is_folder = False
    unnamed: Key = ()

    def library(self) -> Any:
        """Returns the module that does the writing, and says how to install it if it is missing."""
        return np

    def can_replace(self, path: Path) -> bool:
        """Returns whether what exists at this path is of a kind that a new file may take the place of."""
        return path.is_file()

    @abstractmethod
    def create(self, path: Path, datasets: Datasets) -> None:
        """Sets up the datasets in an empty draft."""

    @abstractmethod
    def opened(self, path: Path, mode: str, new: Datasets | None = None) -> contextlib.AbstractContextManager[Any]:
        """Opens the root group or the only dataset, in the mode "r" or "r+". For a draft, `new` is given."""

    @abstractmethod
    def seal(self, path: Path, datasets: Datasets) -> None:
        """Finishes a draft whose data has been written, and waits until all of it is on the disk."""


class Npy(Format):
    """A draft gets its header last, so NumPy cannot open an incomplete one."""

    name = "a .npy file"

    def create(self, path: Path, datasets: Datasets) -> None:
        shape, dtype, _ = datasets[()]
        with npy.opened_for_writing(path) as file:
            file.truncate(len(npy.header(shape, dtype)) + math.prod(shape) * dtype.itemsize)

    @contextlib.contextmanager
    def opened(self, path: Path, mode: str, new: Datasets | None = None) -> Iterator[npy.NpyData]:
        if new is None:
            yield npy.NpyData.of_file(path)
        else:
            shape, dtype, _ = new[()]
            yield npy.NpyData(path, shape, dtype, len(npy.header(shape, dtype)))

    def seal(self, path: Path, datasets: Datasets) -> None:
        with npy.opened_for_writing(path) as file:
            file.write(npy.header(*datasets[()][:2]))


class _FileWithLateErrors(io.FileIO):
    """A file that keeps a failure to write to itself, and raises it at the end of its `with` block.

    The HDF5 library cannot close a file once it has seen the disk full, and later crashes the process.
    """

    _failure: BaseException | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except BaseException as error:
            self._failure = error.with_traceback(None)  # The traceback would keep a view of HDF5's buffer.
        return len(whole)

    def truncate(self, size: Any = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
        return size

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._failure:
            raise self._failure


class Hdf5(Format):
    """Datasets are contiguous and uncompressed."""

    name = "an HDF5 file"
    unnamed = ("data",)

    def library(self) -> Any:
        return _imported("h5py", "hdf5")

    def create(self, path: Path, datasets: Datasets) -> None:
        with self._draft(path, "w") as file:
            for key, (shape, dtype, _) in datasets.items():
                file.create_dataset("/".join(key), shape, dtype)

    def opened(self, path: Path, mode: str, new: Datasets | None = None) -> contextlib.AbstractContextManager[Any]:
        return self.library().File(path, mode) if new is None else self._draft(path, mode)

    @contextlib.contextmanager
    def _draft(self, path: Path, mode: str) -> Iterator[Any]:
        """Opens a draft. It needs no lock, since only the writer whose turn it is does so."""
        with _FileWithLateErrors(path, "r+") as raw, self.library().File(raw, mode) as file:
            yield file

    def seal(self, path: Path, datasets: Datasets) -> None:
        _sync(path)


class Zarr(Format):
    """Arrays have Zarr's default compression."""

    name = "a Zarr folder"
    is_folder = True

    def library(self) -> Any:
        zarr = _imported("zarr", "zarr")
        if not hasattr(zarr, "create_array"):
            raise ImportError(f"store needs Zarr 3, not {zarr.__version__}. Run: pip install 'autopm[zarr]'")
        return zarr

    def can_replace(self, path: Path) -> bool:
        return path.is_dir() and (not any(path.iterdir()) or any((path / name).exists() for name in ZARR_METADATA))

    def create(self, path: Path, datasets: Datasets) -> None:
        zarr = self.library()
        for key, dataset in datasets.items():
            zarr.create_array(
                path, name="/".join(key) or None, shape=dataset.shape, dtype=dataset.dtype, chunks=dataset.chunks
            )

    def opened(self, path: Path, mode: str, new: Datasets | None = None) -> contextlib.AbstractContextManager[Any]:
        path.stat()  # Zarr would create the folder.
        return contextlib.nullcontext(self.library().open(path, mode=mode))

    def seal(self, path: Path, datasets: Datasets) -> None:
        # If the draft was deleted meanwhile, Zarr has made a new folder for the later chunks, without metadata.
        self.library().open(path, mode="r")
        for folder, _, files in os.walk(path):
            for file in files:
                _sync(Path(folder, file))


NPY, HDF5, ZARR = Npy(), Hdf5(), Zarr()
BY_SUFFIX = {".npy": NPY, ".h5": HDF5, ".hdf5": HDF5, ".hdf": HDF5, ".zarr": ZARR}


def format_of(path: str) -> Format:
    name = Path(path).name.lower()
    for suffix, found in BY_SUFFIX.items():
        if name.endswith(suffix):
            return found
    raise ValueError(f"store takes a path that ends in .npy, .h5, .hdf5 or .zarr, not {path!r}.")


def _imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"store needs {module} for this path. Run: pip install 'autopm[{extra}]'") from error


def _sync(path: Path) -> None:
    with npy.opened_for_writing(path):
        pass
