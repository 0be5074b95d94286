"""Finding the few rows that strayed among the many, in time that follows their number.

Rows are flagged in the bits of words, so a search touches a 32nd of them. A flag's *position* is
32 × its word + its bit.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.combine import gather

WORD = 32


def packed(flags: Array) -> Array:
    """Bit b of word w is flag `b * words + w`, so that packing works on whole vectors."""
    flags = jnp.pad(flags, (0, -len(flags) % WORD)).reshape(WORD, -1).astype(np.uint32)
    return (flags << np.arange(WORD, dtype=np.uint32)[:, None]).sum(0, dtype=np.uint32)


def unpacked(words: Array, length: int) -> Array:
    return ((words >> np.arange(WORD, dtype=np.uint32)[:, None]) & 1).reshape(-1)[:length] != 0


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
        entry = lax.select(hit, position, np.int32(-1))
        found = lax.dynamic_update_index_in_dim(found, entry, filled, 0, allow_negative_indices=False)
        return position + hit, filled + hit, found

    def going(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < WORD * len(words)) & (state[1] < count)

    return lax.while_loop(going, step, (start, jnp.int32(0), jnp.full(count, -1, np.int32)))[2]


def by_searching(words: Array, start: Array, count: int) -> Array:
    """The same, with no loop: for accelerators."""
    words = _from(words, jnp.clip(start - WORD * lax.iota(np.int32, len(words)), 0, WORD))
    totals, ranks = jnp.cumsum(counts(words)), lax.iota(np.int32, count)
    index = jnp.searchsorted(totals, ranks, side="right", method="scan_unrolled").astype(np.int32)
    word = gather(words, index)
    ranks, bit = ranks - gather(totals, index) + counts(word), jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):
        below = counts((word >> bit) & np.uint32(2**width - 1))
        bit += jnp.where(ranks >= below, np.uint32(width), np.uint32(0))
        ranks -= jnp.where(ranks >= below, below, 0)
    return jnp.where(index < len(words), WORD * index + bit.astype(np.int32), -1)
