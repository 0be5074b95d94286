"""A `.npy` file that several processes fill, block by block, and that appears only once it is whole."""

from __future__ import annotations

import contextlib
import errno
import glob
import io
import math
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from planner.sharding.layout import Shape

# A draft that nobody has written to for so many seconds is taken to be that of a process that died.
ABANDONED_AFTER = 24 * 3600


def new_writer() -> str:
    """A name for one call of `store`, which says where it runs."""
    return f"{_host()}-{os.getpid()}-{secrets.token_hex(6)}"


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def is_on_this_host(writer: str) -> bool:
    return writer.startswith(_host())


def _has_died(writer: str) -> bool:
    if os.name != "posix" or not is_on_this_host(writer):
        return False
    try:
        os.kill(int(writer.split("-")[1]), 0)  # signal 0 only asks whether the process exists
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class NpyFile:
    """It is written as a *draft*, under a name of the `writer`'s own, and gets its header last.

    So NumPy opens no part of one, and of two writers of one path the later wins whole.
    """

    def __init__(self, path: str | os.PathLike[str], shape: Shape, dtype: np.dtype, writer: str) -> None:
        self.name, self.path, self.shape, self.dtype = os.fspath(path), Path(path).resolve(), shape, dtype
        self._stem = f".{self.path.name[:50]}."  # a file's name has 255 bytes at most
        self._draft = self.path.with_name(f"{self._stem}{writer}.partial")
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        self._header = header.getvalue()

    @contextlib.contextmanager
    def _opened(self, flags: int = 0) -> Iterator[BinaryIO]:
        """For writing only. If it could also read, Linux's NFS client would fetch each page that a write touches
        and send it back whole, over what another host has put into the rest of that page.
        """

        def opener(path: str, _: int) -> int:
            return os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0) | flags, 0o666)

        try:
            with open(self._draft, "wb", opener=opener) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            advice = (
                "Any earlier file of that name is unchanged. All processes must see the folder, and it needs room."
            )
            raise OSError(error.errno, f"Cannot store {self.name}: {error.strerror}. {advice}") from None

    def _remove_abandoned_drafts(self) -> None:
        """If one was in use after all, its writer fails with an error, since only `begin` creates a draft."""
        pattern = re.escape(self._stem) + r"([0-9a-f]{8}-\d+-[0-9a-f]{12})\.partial"
        for draft in self.path.parent.glob(f"{glob.escape(self._stem)}*.partial"):
            with contextlib.suppress(OSError):
                match = re.fullmatch(pattern, draft.name)
                if match and (_has_died(match[1]) or time.time() - draft.stat().st_mtime > ABANDONED_AFTER):
                    draft.unlink()

    def begin(self) -> None:
        self._remove_abandoned_drafts()
        with self._opened(os.O_CREAT | os.O_EXCL) as file:
            file.truncate(len(self._header) + math.prod(self.shape) * self.dtype.itemsize)

    def __setitem__(self, index: tuple[slice, ...], block: np.ndarray) -> None:
        """By plain writes: with a memory map, hosts would write over each other's part of a page."""
        starts = [span.start for span in index]
        cut = max((dim for dim, size in enumerate(block.shape) if size != self.shape[dim]), default=0)
        strides = [math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize for dim in range(block.ndim)]
        first = len(self._header) + sum(start * stride for start, stride in zip(starts, strides))
        with self._opened() as file:
            _lock_one_byte(file, first)
            for run in np.ndindex(block.shape[:cut]):
                file.seek(first + sum(at * stride for at, stride in zip(run, strides)))
                file.write(np.ascontiguousarray(block[run]).data)

    def seal(self) -> None:
        with self._opened() as file:
            file.write(self._header)

    def publish(self) -> None:
        if self.path.exists():
            shutil.copymode(self.path, self._draft)
        os.replace(self._draft, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._draft.unlink()


def _lock_one_byte(file: BinaryIO, at: int) -> None:
    """While a part of a file is locked, Linux's NFS client extends no write to a whole page that it has cached."""
    if os.name == "posix":
        file.seek(at)
        try:
            os.lockf(file.fileno(), os.F_LOCK, 1)
        except OSError as error:  # a file system without locks, as Lustre may be, is not NFS
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
