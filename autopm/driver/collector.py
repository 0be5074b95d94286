"""Pauses Python's cyclic garbage collector, which would take a sixth of the time to plan and emit a program."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Disables the collector in a block.

    Graphs are many small objects without cycles, which it would scan repeatedly.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
