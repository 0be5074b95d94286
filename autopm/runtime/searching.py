"""`jnp.searchsorted` in a table that is split into contiguous blocks. Each query goes to one device, once.

A binary search never ends further left for a greater query, even if the table is not sorted. So each boundary
between two blocks has a *threshold*, above which a query's search ends beyond that boundary. The thresholds name
the block in which a search ends. That block's device can then run all of it, since it knows which way the search
turns at every entry outside the block.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.compat import INLINED
from autopm.runtime.blocks import position, real_elements
from autopm.runtime.runs import Runs, bisect, cuts_of, rows_at
from autopm.runtime.sorting import Sorter, words_of
from planner.comm.runs import RunRounds
from planner.sharding.layout import Layout, index_type


# It is jitted so that equal searches are traced and lowered only once.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6), inline=INLINED)
def search(
    block: Array, queries: Array, table: Layout, result: Layout, side: str, dtype: Any, sorter: Sorter
) -> Array:
    """The position of each query in the whole table, of which this device has the `block`.

    If the `result` awaits a reduction, all devices have the same queries, and each answers only its own share.
    """
    (block,), (words,) = words_of([block]), words_of([queries.ravel()])
    mesh, axes, (length,) = table.mesh, table.axes_of(0), table.shape
    me, index = position(mesh, axes), index_type(mesh.parts(axes) * len(block))
    first, is_beyond = me.astype(index) * len(block), jnp.greater if side == "left" else jnp.greater_equal

    def answer(words: Array) -> Array:
        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = low + ((high - low) >> 1)
            own = middle - first
            turns_right = (own < 0) | ((own < len(block)) & is_beyond(words, rows_at(block, own)))
            return jnp.where(turns_right, middle, low), jnp.where(turns_right, high, middle)

        ends = jnp.zeros(words.shape, index), jnp.full(words.shape, length, index)
        return lax.fori_loop(0, length.bit_length(), halve, ends)[1].astype(dtype)

    found = answer(words)
    if axes:
        thresholds, zeros = _thresholds(block, first, table), jnp.zeros(words.shape, np.int32)
        owners = bisect(
            zeros, zeros + len(thresholds), len(thresholds), lambda at: is_beyond(words, rows_at(thresholds, at))
        )
        if result.partial:
            return jnp.where(owners == me, found, 0).reshape(queries.shape)
        if (real := real_elements(result)) is not None:
            owners = jnp.where(jnp.broadcast_to(real, queries.shape).ravel(), owners, me)
        rounds, (owners, order) = RunRounds(mesh, axes, len(words)), sorter(owners)
        found = Runs(rounds, order, cuts_of(owners, rounds.devices)).ask(words, answer, found)
    return found.reshape(queries.shape)


def _thresholds(block: Array, first: Array, table: Layout) -> Array:
    """The threshold of each boundary. It follows from the entries that a search meets on its way there."""
    (length,), index = table.shape, first.dtype
    boundaries = np.arange(len(block), length, len(block), dtype=index)
    low, high, path = np.zeros_like(boundaries), np.full_like(boundaries, length), []
    for _ in range(length.bit_length()):
        path.append(middle := low + (high - low) // 2)
        # Once a path has reached its boundary, it stays there.
        low, high = np.where(middle <= boundaries, middle, low), np.where(middle >= boundaries, middle, high)
    own = np.stack(path) - first
    entries = jnp.where((own >= 0) & (own < len(block)), rows_at(block, own), 0)
    entries = lax.psum(entries, table.mesh.names(table.axes_of(0)))

    def further_up(threshold: Array, level: tuple[Array, Array]) -> tuple[Array, None]:
        """A query must pass an entry left of the boundary too. If it passes one on the right, that is enough."""
        entry, is_left = level
        return jnp.where(is_left, jnp.maximum(threshold, entry), jnp.minimum(threshold, entry)), None

    return lax.scan(further_up, entries[-1], (entries, jnp.asarray(np.stack(path) < boundaries)), reverse=True)[0]
