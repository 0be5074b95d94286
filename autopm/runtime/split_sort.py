"""Sorts along a dimension that is split into contiguous blocks, with one exchange.

1. Each device sorts its block.
2. The devices find the *splitters*: for each boundary between two blocks of the result, how many of each device's
   elements belong before it. They send only counts.
3. Each device sends each other device the run of elements between that device's two splitters.
4. Each device sorts what it now has. The runs lie in the order of their senders, so equal keys keep theirs.

The splitters are exact, so every device receives just one block's worth, whatever the keys are.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.compat import INLINED
from autopm.runtime.blocks import is_real, position
from autopm.runtime.runs import Runs, as_bits, bisect, exchanged_counts, from_bits, rows_at, with_rows
from autopm.runtime.sorting import Sorter, sorting_order, words_of
from planner.comm.runs import SPLITTER_BITS, RunRounds
from planner.sharding.layout import Layout, index_type


# It is jitted so that equal sorts are traced and lowered only once.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=INLINED)
def sort_across(blocks: Sequence[Array], layout: Layout, dim: int, keys: int, sorter: Sorter) -> list[Array]:
    """Sorts the blocks together along `dim`, stably, by the first `keys` of them. Lines are sorted one by one."""
    rounds = RunRounds(layout.mesh, layout.axes_of(dim), layout.local_shape[dim])
    real = is_real(layout, dim) if layout.is_padded(dim) else None

    def one_line(line: Sequence[Array]) -> list[Array]:
        return _sorted_line(line, real, keys, rounds, sorter)

    moved = [jnp.moveaxis(block, dim, -1) for block in blocks]
    if moved[0].size == rounds.elements:
        results = one_line([each.ravel() for each in moved])
    else:
        results = lax.map(one_line, [each.reshape(-1, rounds.elements) for each in moved])
    return [jnp.moveaxis(result.reshape(moved[0].shape), -1, dim) for result in results]


def _sorted_line(
    line: Sequence[Array], real: Array | None, keys: int, rounds: RunRounds, sorter: Sorter
) -> list[Array]:
    def padding_last(words: list[Array]) -> list[Array]:
        """The padding ties with the greatest keys. It stays behind them, since the sort is stable.

        So it also arrives in the same places from which it started.
        """
        return words if real is None else [jnp.where(real, x, x.dtype.type(np.iinfo(x.dtype).max)) for x in words]

    words, arrays = padding_last(words_of(line[:keys])), [as_bits(each) for each in line]
    first_word, order = sorting_order(words, sorter)
    cuts = _splitters([first_word, *(rows_at(word, order) for word in words[1:])], rounds)
    runs, me = Runs(rounds, order, cuts), position(rounds.mesh, rounds.axes)
    outboxes = runs.outboxes(arrays)
    # The device's own run goes behind those of the earlier devices. The other runs overwrite the rest.
    own_place = jnp.where(lax.iota(me.dtype, rounds.devices) < me, runs.arrivals, 0).sum(dtype=order.dtype)
    shifted = lax.iota(order.dtype, rounds.elements) + (cuts[me] - own_place)

    def receive(inboxes: list[Array], places: Array, rows: list[Array]) -> list[Array]:
        return [with_rows(inbox, places, own) for inbox, own in zip(inboxes, rows)]

    inboxes = runs.deliver(arrays, outboxes, receive, [rows_at(outbox, shifted) for outbox in outboxes])
    arrived_keys = [from_bits(inbox, key.dtype) for inbox, key in zip(inboxes, line[:keys])]
    _, order = sorting_order(padding_last(words_of(arrived_keys)), sorter)
    return [from_bits(rows_at(inbox, order), each.dtype) for inbox, each in zip(inboxes, line)]


def _splitters(words: Sequence[Array], rounds: RunRounds) -> Array:
    """For each device, how many of this device's sorted elements belong on earlier ones. Last comes their total.

    The key that belongs at the start of each block is found digit by digit, from the most significant. Each device
    keeps the range of its own elements that agree with that key so far.
    """
    mesh, axes, length = rounds.mesh, rounds.axes, rounds.elements
    index, total = index_type(length), index_type(rounds.devices * length)
    wanted = lax.iota(total, rounds.devices) * length

    def narrowed(word: Array, step: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        bits, unsigned = 8 * word.dtype.itemsize, np.dtype(f"uint{8 * word.dtype.itemsize}")
        shift = (bits - SPLITTER_BITS * (step + 1)).astype(unsigned)
        digits = lax.iota(unsigned, 2**SPLITTER_BITS)

        def is_before(at: Array) -> Array:
            from_zero = lax.bitcast_convert_type(rows_at(word, at) ^ np.iinfo(word.dtype).min, unsigned)
            return (from_zero >> shift) % len(digits) < digits

        low, high = (end[:, None] for end in ends)
        starts = bisect(jnp.tile(low, len(digits)), high, length, is_before)
        is_reached = lax.psum(starts.astype(total), mesh.names(axes)) <= wanted[:, None]
        return jnp.where(is_reached, starts, low).max(1), jnp.where(is_reached, high, starts).min(1)

    ends = jnp.zeros(rounds.devices, index), jnp.full(rounds.devices, length, index)
    for word in words:
        steps = np.int32(8 * word.dtype.itemsize // SPLITTER_BITS)
        ends = lax.fori_loop(np.int32(0), steps, functools.partial(narrowed, word), ends)

    # What is left are ties. Each device settles those at the start of its own block: earlier devices come first.
    low, high = exchanged_counts(jnp.stack(ends, 1), rounds).astype(total).T
    missing, ties = wanted[position(mesh, axes)] - low.sum(dtype=total), high - low
    cuts = low + jnp.clip(missing - (jnp.cumsum(ties, dtype=total) - ties), 0, ties)
    return jnp.append(exchanged_counts(cuts.astype(index), rounds), np.asarray([length], index))
