"""Finding the few rows that strayed among the many, in time that follows their number.

Rows are flagged in the bits of words, so a search touches a 32nd of them. A flag's *position* is
32 × its word + its bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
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
    words, rounds = _counted(flags, batch, mesh)

    def turn(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        numbers, start = _next_batch(words, carry[1], len(flags), batch, platform)
        return step(numbers, carry[0]), start

    zero = rounds.dtype.type(0)
    return lax.fori_loop(zero, rounds, turn, (state, zero))[0]


# These are jitted so that regions of one size trace and lower them once.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _counted(flags: Array, batch: int, mesh: ProcessMesh) -> tuple[Array, Array]:
    words, index = packed(flags), np.int32 if len(flags) < 2**31 - WORD else np.int64
    return words, rounds_for(counts(words).sum(dtype=index), batch, mesh)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _next_batch(words: Array, start: Array, rows: int, batch: int, platform: str) -> tuple[Array, Array]:
    """The numbers of its rows, and the position at which the next starts."""
    positions = flagged(words, start, batch, platform)
    numbers = jnp.where(positions < 0, -1, (positions & 31) * len(words) + (positions >> 5))
    following = jnp.where(positions[-1] < 0, WORD * len(words), positions[-1] + 1)
    return numbers.astype(np.int32 if rows < 2**31 else np.int64), following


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
