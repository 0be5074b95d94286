"""Writes a `.npy` file that several processes fill block by block, and that appears only when it is complete."""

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

# A draft that has not been written to for this many seconds is assumed to belong to a process that died.
ABANDONED_AFTER = 24 * 3600


def new_writer() -> str:
    """Returns a unique name for one call of `store`, from which its host and process can be recovered."""
    return f"{_host()}-{os.getpid()}-{secrets.token_hex(6)}"


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def is_on_this_host(writer: str) -> bool:
    return writer.startswith(_host())


def _has_died(writer: str) -> bool:
    if os.name != "posix" or not is_on_this_host(writer):
        return False
    try:
        os.kill(int(writer.split("-")[1]), 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class NpyFile:
    """A `.npy` file that is being written.

    The data goes to a *draft*, a hidden file whose name includes the `writer`. The draft gets its header last, and
    is then renamed. So NumPy can never open an incomplete file, and if two calls write to one path, the later one
    replaces the other's file entirely.
    """

    def __init__(self, path: str | os.PathLike[str], shape: Shape, dtype: np.dtype, writer: str) -> None:
        self.name, self.path, self.shape, self.dtype = os.fspath(path), Path(path).resolve(), shape, dtype
        self._stem = f".{self.path.name[:50]}."  # A file name is limited to 255 bytes.
        self._draft = self.path.with_name(f"{self._stem}{writer}.partial")
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        self._header = header.getvalue()

    @contextlib.contextmanager
    def _opened(self, flags: int = 0) -> Iterator[BinaryIO]:
        """Opens the draft for writing only.

        With a descriptor that can also read, Linux's NFS client fetches each page that a write touches and sends
        all of it back. That would overwrite what another host has put in the rest of the page.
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
        """Deletes the drafts that dead processes have left for this path.

        If one was still in use, its writer fails with an error, because only `begin` creates a draft.
        """
        pattern = re.escape(self._stem) + r"([0-9a-f]{8}-\d+-[0-9a-f]{12})\.partial"
        for draft in self.path.parent.glob(f"{glob.escape(self._stem)}*.partial"):
            with contextlib.suppress(OSError):
                match = re.fullmatch(pattern, draft.name)
                if match and (_has_died(match[1]) or time.time() - draft.stat().st_mtime > ABANDONED_AFTER):
                    draft.unlink()

    def begin(self) -> None:
        """Creates the draft at its full size. One process does this."""
        self._remove_abandoned_drafts()
        with self._opened(os.O_CREAT | os.O_EXCL) as file:
            file.truncate(len(self._header) + math.prod(self.shape) * self.dtype.itemsize)

    def __setitem__(self, index: tuple[slice, ...], block: np.ndarray) -> None:
        """Writes one block with plain writes.

        With a memory map, hosts would overwrite each other's parts of a page.
        """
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
        """Writes the header, which makes the draft a valid `.npy` file."""
        with self._opened() as file:
            file.write(self._header)

    def publish(self) -> None:
        """Renames the draft to the final path, keeping the permissions of any file that it replaces."""
        if self.path.exists():
            shutil.copymode(self.path, self._draft)
        os.replace(self._draft, self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._draft.unlink()


def _lock_one_byte(file: BinaryIO, at: int) -> None:
    """Takes a byte-range lock, which stops Linux's NFS client from extending a write to a whole cached page."""
    if os.name == "posix":
        file.seek(at)
        try:
            os.lockf(file.fileno(), os.F_LOCK, 1)
        except OSError as error:  # A file system without locks, such as Lustre can be, is not NFS.
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
