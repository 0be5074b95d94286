"""A `.npy` file that several processes fill, block by block, and that appears only once it is whole."""

from __future__ import annotations

import contextlib
import io
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from planner.sharding.layout import Shape


class NpyFile:
    """It is written under another name, and gets its header last, so NumPy opens no part of one."""

    def __init__(self, path: str | os.PathLike[str], shape: Shape, dtype: np.dtype, writer: int) -> None:
        self.name, self.path, self.shape, self.dtype = os.fspath(path), Path(path).resolve(), shape, dtype
        self._draft = self.path.with_name(f".{self.path.name}.{writer}.partial")
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        self._header = header.getvalue()

    @contextlib.contextmanager
    def _opened(self, mode: str) -> Iterator[BinaryIO]:
        try:
            with open(self._draft, mode) as file:
                yield file  # type: ignore[misc]
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            advice = (
                "Any earlier file of that name is unchanged. All processes must see the folder, and it needs room."
            )
            raise OSError(error.errno, f"Cannot store {self.name}: {error.strerror}. {advice}") from None

    def begin(self) -> None:
        with self._opened("wb") as file:
            file.truncate(len(self._header) + math.prod(self.shape) * self.dtype.itemsize)

    def __setitem__(self, index: tuple[slice, ...], block: np.ndarray) -> None:
        """By plain writes: with a memory map, hosts would write over each other's part of a page."""
        starts = [span.start for span in index]
        cut = max((dim for dim, size in enumerate(block.shape) if size != self.shape[dim]), default=0)
        strides = [math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize for dim in range(block.ndim)]
        first = len(self._header) + sum(start * stride for start, stride in zip(starts, strides))
        with self._opened("r+b") as file:
            for run in np.ndindex(block.shape[:cut]):
                file.seek(first + sum(at * stride for at, stride in zip(run, strides)))
                file.write(np.ascontiguousarray(block[run]).data)

    def seal(self) -> None:
        with self._opened("r+b") as file:
            file.write(self._header)

    def publish(self) -> None:
        if self.path.exists():
            shutil.copymode(self.path, self._draft)
        os.replace(self._draft, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._draft.unlink()
