"""Decides which of a device's rows to attempt next, so that the ghosts which they need fit in the buffers.

A device starts with a sample of its rows, which finds nearly all missing pages at a small cost, and goes on with
all rows. If their pages do not fit, it takes the rows in *windows*, and evicts all ghosts between two. A window is
halved when it overflows, and doubled after one that used little room. If even one row overflows, a batch of rows
*steps*. Each device decides for itself: only the numbers of rounds and of messages have to be agreed.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# One row in 2 ** SAMPLE_BITS is in the sample.
SAMPLE_BITS = 4
# Multiplying by 2³² over the golden ratio spreads the sample evenly over any lattice.
_GOLDEN = np.uint32(0x9E3779B1)


class Window(NamedTuple):
    """The rows that a device is working on. All rows before them are complete.

    Attributes:
        start: The first of them.
        size: How many they are, unless they step.
        is_sample: Whether only a sample of them is attempted.
        is_stepping: Whether they step.
    """

    start: Array
    size: Array
    is_sample: Array
    is_stepping: Array


def next_window(
    window: Window, rows: int, batch: int, is_complete: Array, overflows: Array, is_roomy: Array
) -> tuple[Window, Array]:
    """Returns the window for the next round, and whether the ghosts are to be evicted before it.

    Args:
        window: The window of the last round.
        rows: The number of the device's rows.
        batch: The number of rows that step together, or 0 if no row can overflow.
        is_complete: Whether that round missed no page.
        overflows: Whether the pages that it missed do not fit.
        is_roomy: Whether twice as many ghosts would fit easily.
    """
    advances = is_complete & ~window.is_sample & (window.start < rows)
    length = jnp.where(window.is_stepping, batch, window.size)
    start = window.start + jnp.where(advances, jnp.minimum(length, rows - window.start), 0)
    grown = window.size + jnp.minimum(window.size, rows - window.size)
    size = jnp.where(advances & is_roomy & ~window.is_stepping, grown, window.size)
    size = jnp.where(overflows, jnp.maximum(size // 2, 1), size)
    is_stepping = (window.is_stepping & ~advances) | (overflows & (window.size == 1) & (batch > 0))
    return Window(start, size, window.is_sample & ~is_complete & ~overflows, is_stepping), advances | overflows


def active_rows(window: Window, done: Array, size: Array | int) -> Array:
    """Flags the incomplete rows among the first `size` of the window."""
    numbers = lax.iota(window.start.dtype, len(done))
    is_sampled = (numbers.astype(np.uint32) * _GOLDEN) >> (32 - SAMPLE_BITS) == 0
    is_inside = (numbers >= window.start) & (numbers - window.start < size)
    return (is_inside & (done == 0) & (is_sampled | ~window.is_sample)).astype(done.dtype)
