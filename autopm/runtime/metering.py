"""Lets `profile` count the bytes of exchanges whose number and size of messages depend on the data."""

from __future__ import annotations

import functools

import jax

# The function that is told the size of each message, or `None`. It is part of the key of `jit`'s cache, so a
# helper that was traced without a meter is traced again with one.
meter = jax.make_user_context(None)


def count_sent(size: int) -> None:
    """Reports that each device sends this many bytes, whenever the code that is being traced runs."""
    if meter.value is not None:
        jax.debug.callback(functools.partial(meter.value, size))
