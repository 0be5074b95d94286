"""Finding the few rows that strayed among the many, in time that follows their number.

Rows are flagged in the bits of words, so a search touches a 32nd of them. A flag's *position* is
32 × its word + its bit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.combine import gather
from autopm.runtime.routing import rounds_for
from planner.sharding.mesh import ProcessMesh

WORD = 32
State = TypeVar("State")


def in_batches(
    flags: Array, batch: int, step: Callable[[Array, State], State], state: State, mesh: ProcessMesh, platform: str
) -> State:
    """Calls `step` on the numbers of the flagged rows, `batch` at a time and filled up with -1.

    It is called equally often on all devices, so it may hold collectives.
    """
    words = packed(flags)
    index = np.int32 if len(flags) < 2**31 - WORD else np.int64

    def turn(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        positions = flagged(words, carry[1], batch, platform)
        numbers = jnp.where(positions < 0, -1, (positions & 31) * len(words) + (positions >> 5))
        numbers = numbers.astype(np.int32 if len(flags) < 2**31 else np.int64)
        return step(numbers, carry[0]), jnp.where(positions[-1] < 0, WORD * len(words), positions[-1] + 1)

    rounds = rounds_for(counts(words).sum(dtype=index), batch, mesh)
    return lax.fori_loop(index(0), rounds, turn, (state, jnp.zeros((), index)))[0]


def packed(flags: Array) -> Array:
    """Bit b of word w is flag `b * words + w`, so that packing works on whole vectors."""
    flags = jnp.pad(flags, (0, -len(flags) % WORD)).reshape(WORD, -1).astype(np.uint32)
    return (flags << np.arange(WORD, dtype=np.uint32)[:, None]).sum(0, dtype=np.uint32)


def counts(words: Array) -> Array:
    return lax.population_count(words).astype(np.int32)


def flagged(words: Array, start: Array, count: int, platform: str) -> Array:
    """The positions of the next `count` flags from position `start` on; past the last, -1."""
    return (by_walking if platform == "cpu" else by_searching)(words, start, count)


def _from(word: Array, bit: Array) -> Array:
    return lax.shift_left(lax.shift_right_logical(word, bit.astype(np.uint32)), bit.astype(np.uint32))


def by_walking(words: Array, start: Array, count: int) -> Array:
    """One scalar loop, which a CPU compiles and runs fastest."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        at, filled, found = state
        word = _from(
            lax.dynamic_index_in_dim(words, at >> 5, keepdims=False, allow_negative_indices=False), at & 31
        )
        # An empty word has 32 zeros at its end, which leads on to the next.
        position, hit = (at & ~31) + counts(~word & (word - 1)), word != 0
        entry = lax.select(hit, position, at.dtype.type(-1))
        found = lax.dynamic_update_index_in_dim(found, entry, filled, 0, allow_negative_indices=False)
        return position + hit, filled + hit, found

    def going(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < WORD * len(words)) & (state[1] < count)

    return lax.while_loop(going, step, (start, jnp.int32(0), jnp.full(count, -1, start.dtype)))[2]


def by_searching(words: Array, start: Array, count: int) -> Array:
    """The same, with no loop: for accelerators."""
    words = _from(words, jnp.clip(start - WORD * lax.iota(start.dtype, len(words)), 0, WORD))
    totals, ranks = jnp.cumsum(counts(words), dtype=start.dtype), lax.iota(start.dtype, count)
    index = jnp.searchsorted(totals, ranks, side="right", method="scan_unrolled").astype(start.dtype)
    word = gather(words, index)
    ranks, bit = ranks - gather(totals, index) + counts(word), jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):
        below = counts((word >> bit) & np.uint32(2**width - 1))
        bit += jnp.where(ranks >= below, np.uint32(width), np.uint32(0))
        ranks -= jnp.where(ranks >= below, below, 0)
    return jnp.where(index < len(words), WORD * index + bit.astype(np.int32), -1)
