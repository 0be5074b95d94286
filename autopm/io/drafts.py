"""Replaces a file or a Zarr folder in one step, so that its path never holds something incomplete.

The new contents are written to a *draft*, `.NAME.CALL.partial`, in the same folder, which is renamed when it is
complete. `CALL` identifies one call of `store`, so two calls never write to one draft.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

# A draft that has not been written to for this many seconds is assumed to belong to a process that died.
ABANDONED_AFTER = 24 * 3600
# The arguments of Linux's `renameat2` for paths relative to the working directory, and for swapping them.
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def new_call_id() -> str:
    """Returns a unique name for one call of `store`, from which its host and process can be recovered."""
    return f"{_host()}-{os.getpid()}-{secrets.token_hex(6)}"


def _host() -> str:
    return _checksum(socket.gethostname())


def _checksum(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def is_on_this_host(call_id: str) -> bool:
    return call_id.startswith(_host())


def _has_died(call_id: str) -> bool:
    if os.name != "posix" or not is_on_this_host(call_id):
        return False
    try:
        os.kill(int(call_id.split("-")[1]), 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class Draft:
    """The hidden file or folder that is going to replace `final`.

    Attributes:
        name: The final path as the user gave it, for messages.
        final: That path, with symbolic links followed. So a link stays, and what it points to is replaced.
        path: Where the draft is.
    """

    def __init__(self, name: str, call_id: str) -> None:
        self.name, self.final = name, Path(os.path.realpath(name))
        own = self.final.name  # A file name is limited to 255 bytes, and a character may take four.
        self._stem = f".{own}." if len(own) <= 50 else f".{own[:40]}{_checksum(own)}."
        self.path = self.final.with_name(f"{self._stem}{call_id}.partial")
        # While `publish_all` runs, what was at the final path has this name too.
        self._earlier = self.path.with_suffix(".earlier")
        self._was_new = False  # Whether `publish` has found nothing at the final path that is worth keeping.

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Names the final path in errors of the file system. h5py reports some of them as `RuntimeError`."""
        try:
            yield
        except (OSError, RuntimeError) as error:
            number = getattr(error, "errno", None)
            message = (
                f"Cannot store {self.name}: {os.strerror(number) if number else error}. Any earlier file of that "
                "name is unchanged. All processes must be able to write to the folder, and it needs room."
            )
            raise (OSError(number, message) if number else OSError(message)) from error

    def create(self, is_folder: bool) -> None:
        """Creates the draft, empty. From the start, it is as private as what it replaces."""
        self._clear_leftovers()
        if self.final.is_symlink():
            raise OSError(errno.ELOOP, "")
        if self.final.exists() and not os.access(self.final, os.W_OK):
            raise OSError(errno.EACCES, "")
        if is_folder:
            self.path.mkdir()
        else:
            self.path.touch(exist_ok=False)
        self._copy_permissions(stat.S_IRWXU if is_folder else stat.S_IRUSR | stat.S_IWUSR)

    def _copy_permissions(self, also: int = 0) -> None:
        # The file may be new, the group not one of the user's, or the file system one without permissions.
        with contextlib.suppress(OSError):
            earlier = self.final.stat()
            os.chmod(self.path, stat.S_IMODE(earlier.st_mode) | also)
            if os.name == "posix":
                os.chown(self.path, -1, earlier.st_gid)

    def _clear_leftovers(self) -> None:
        """Deletes what dead processes have left for this path, and puts back a folder that one had moved aside.

        If a draft was still in use, its writer fails with an error, because only `create` makes a draft.
        """
        pattern = re.escape(self._stem) + r"([0-9a-f]{8}-\d+-[0-9a-f]{12})\.(partial|earlier)"
        for leftover in self.final.parent.glob(f"{glob.escape(self._stem)}*"):
            with contextlib.suppress(OSError):
                if not (match := re.fullmatch(pattern, leftover.name)):
                    continue
                if match[2] == "earlier" and not self.final.exists():
                    leftover.rename(self.final)
                elif _has_died(match[1]) or time.time() - leftover.stat().st_mtime > ABANDONED_AFTER:
                    # It is renamed first, so that a writer finds all of a folder gone, never a part.
                    _remove(leftover.rename(leftover.with_name(f"{self._stem}{new_call_id()}.partial")))

    def publish(self) -> None:
        """Moves the draft to the final path. What was there is kept until `discard`, so that `revert` works."""
        self._copy_permissions()
        self._was_new = not self.final.is_file()
        with contextlib.suppress(OSError):  # There may be no such file, or no hard links.
            os.link(self.final, self._earlier)
        try:
            os.replace(self.path, self.final)
        except OSError:  # A folder can take the place of another only if that is empty.
            if not (self.path.is_dir() and self.final.is_dir()):
                raise
            self._was_new = False
            self._swap_folders()

    def revert(self) -> None:
        """Undoes `publish`."""
        if self._was_new:
            os.replace(self.final, self.path)
        elif self.final.is_dir():
            self._swap_folders()
        else:
            os.replace(self._earlier, self.final)

    def _swap_folders(self) -> None:
        """Swaps the draft with the final path. Where that takes two steps, the path is missing between them."""
        if _exchange(self.path, self.final):
            return
        os.rename(self.final, self._earlier)
        try:
            os.rename(self.path, self.final)
        except BaseException:
            os.rename(self._earlier, self.final)
            raise
        with contextlib.suppress(OSError):
            os.rename(self._earlier, self.path)

    def discard(self) -> None:
        """Deletes the draft or, if that has been published, the contents that it has replaced."""
        _remove(self.path)
        if self.final.is_file():
            _remove(self._earlier)


def publish_all(drafts: Sequence[Draft]) -> None:
    """Publishes the drafts. If one of them fails, the paths of the others get their earlier contents back."""
    for count, draft in enumerate(drafts):
        try:
            with draft.explaining_errors():
                draft.publish()
        except BaseException:
            for published in drafts[:count]:
                with contextlib.suppress(OSError):
                    published.revert()
            raise


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two paths in one step, and returns whether that worked. Only Linux can, and not on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), RENAME_EXCHANGE) == 0


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
