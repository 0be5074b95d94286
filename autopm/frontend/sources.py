"""Which line of the user's an equation came from."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Callable, Iterable

import jax

from planner.ir.tensor import Source

USER, LIBRARY, MACHINERY = range(3)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def standing(file: str) -> int:
    if file.startswith(_PACKAGE):
        return USER if file.startswith(_PACKAGE + "demo") else MACHINERY
    if file.startswith((_JAX, "<frozen")) or not file:
        return MACHINERY
    if "site-packages" in file or "dist-packages" in file:
        return LIBRARY
    return MACHINERY if file.startswith(_STANDARD) else USER


def best_source(frames: Iterable[tuple[str, Callable[[], int]]], enclosing: Source) -> Source:
    """The innermost frame of the user's own, with that in a library which it calls; failing that, the latter."""
    library = None
    for file, line in frames:
        if file.startswith(_PACKAGE) and file.endswith("calls.py"):
            break  # further out is whoever called the parallel function
        if (kind := standing(file)) == USER:
            return Source(file, line()).calling(library)
        if kind == LIBRARY and library is None:
            library = Source(file, line())
    if library is None:
        return enclosing
    return enclosing.calling(library) if standing(enclosing.file) == USER else library
