"""Finds the line of the user's code that an equation came from."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Callable, Iterable

import jax

from planner.ir.tensor import Source

# Whose code a file holds: the user's, an installed library's, or that of Python, JAX or autopm.
USER, LIBRARY, INTERNAL = range(3)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> int:
    if file.startswith(_PACKAGE):
        return USER if file.startswith(_PACKAGE + "demo") else INTERNAL
    if file.startswith((_JAX, "<frozen")) or not file:
        return INTERNAL
    if "site-packages" in file or "dist-packages" in file:
        return LIBRARY
    return INTERNAL if file.startswith(_STANDARD) else USER


def best_source(frames: Iterable[tuple[str, Callable[[], int]]], enclosing: Source) -> Source:
    """Returns the innermost of the user's frames, together with the library line that it calls, if any.

    `frames` are innermost first. If none is the user's, the result is the `enclosing` equation's line together
    with the library line, or the library line alone if the enclosing line is not the user's either.
    """
    library = None
    for file, line in frames:
        if file.startswith(_PACKAGE) and file.endswith("calls.py"):
            # This is where tracing began. The frames further out belong to the caller of the parallel function.
            break
        if (kind := owner_of(file)) == USER:
            return Source(file, line()).calling(library)
        if kind == LIBRARY and library is None:
            library = Source(file, line())
    if library is None:
        return enclosing
    return enclosing.calling(library) if owner_of(enclosing.file) == USER else library
