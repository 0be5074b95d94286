"""Writes blocks into a `.npy` file, which several hosts may do at once."""

from __future__ import annotations

import contextlib
import errno
import io
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from planner.sharding.layout import Shape


def header(shape: Shape, dtype: np.dtype) -> bytes:
    text = io.BytesIO()
    np.lib.format.write_array_header_1_0(text, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return text.getvalue()


@contextlib.contextmanager
def opened_for_writing(path: Path) -> Iterator[BinaryIO]:
    """Opens an existing file for writing only, and on leaving waits until what was written is on the disk.

    With a descriptor that can also read, Linux's NFS client fetches each page that a write touches and sends all
    of it back. That would overwrite what another host has put in the rest of the page.
    """
    with open(path, "wb", opener=lambda name, _: os.open(name, os.O_WRONLY | getattr(os, "O_BINARY", 0))) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@dataclass(frozen=True)
class NpyData:
    """The elements of a `.npy` file, as a dataset that takes slice assignment.

    It uses plain writes. With a memory map, hosts would overwrite each other's parts of a page.

    Attributes:
        path: The file.
        shape: The array's shape.
        dtype: The type of its elements.
        offset: The position of the first element in the file, in bytes.
        is_fortran: Whether the first index varies fastest.
    """

    path: Path
    shape: Shape
    dtype: np.dtype
    offset: int
    is_fortran: bool = False

    @classmethod
    def of_file(cls, path: Path) -> NpyData:
        array = np.load(path, mmap_mode="r")
        return cls(path, array.shape, array.dtype, array.offset, not array.flags.c_contiguous)

    def __setitem__(self, index: tuple[int | slice, ...], block: np.ndarray) -> None:
        whole = (range(size) for size in self.shape)
        spans = [own[at] if isinstance(at, slice) else own[at : at + 1] for at, own in zip(index, whole)]
        shape, block = self.shape, block.reshape([len(span) for span in spans])
        if self.is_fortran:
            shape, spans, block = shape[::-1], spans[::-1], block.T
        # From dimension `cut` on, the block's elements lie one after another in the file.
        cut = max((dim + (span.step > 1) for dim, span in enumerate(spans) if len(span) < shape[dim]), default=0)
        strides = [math.prod(shape[dim + 1 :]) * self.dtype.itemsize for dim in range(len(shape))]
        first = self.offset + sum(span.start * stride for span, stride in zip(spans, strides))
        with opened_for_writing(self.path) as file:
            _lock_one_byte(file, first)
            for run in np.ndindex(block.shape[:cut]):
                file.seek(first + sum(at * span.step * stride for at, span, stride in zip(run, spans, strides)))
                file.write(np.ascontiguousarray(block[run], self.dtype).data)


def _lock_one_byte(file: BinaryIO, at: int) -> None:
    """Takes a byte-range lock, which stops Linux's NFS client from extending a write to a whole cached page."""
    if os.name == "posix":
        file.seek(at)
        try:
            os.lockf(file.fileno(), os.F_LOCK, 1)
        except OSError as error:  # A file system without locks, such as Lustre can be, is not NFS.
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
