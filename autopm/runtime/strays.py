"""Finding the few rows that strayed among the many, in time that follows their number.

Rows are flagged in the bits of words, so a search touches a 32nd of them. A flag's *position* is
32 × its word + its bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.combine import gather
from autopm.runtime.routing import rounds_for
from planner.sharding.mesh import ProcessMesh

WORD = 32
State = TypeVar("State")


class Search(NamedTuple):
    """A way to find flagged rows: two functions like those of these names below."""

    counted: Callable[[Array], Sequence[Array]]
    next_batch: Callable[[Array, Array, int, int], Sequence[Array]]


def in_batches(
    flags: Array,
    batch: int,
    step: Callable[[Array, State], State],
    state: State,
    mesh: ProcessMesh,
    search: Search,
) -> State:
    """Calls `step` on the numbers of the flagged rows, `batch` at a time and filled up with -1.

    It is called equally often on all devices, so it may hold collectives.
    """
    table, count = search.counted(flags)

    def turn(_: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        numbers, start = search.next_batch(table, carry[1], len(flags), batch)
        return step(numbers, carry[0]), start

    zero = count.dtype.type(0)
    return lax.fori_loop(zero, rounds_for(count, batch, mesh), turn, (state, zero))[0]


@jax.jit
def counted(flags: Array) -> tuple[Array, Array]:
    """The flags in the form that `next_batch` takes, and how many are set."""
    words = packed(flags)
    return words, counts(words).sum(dtype=np.int32 if len(flags) < 2**31 - WORD else np.int64)


@functools.partial(jax.jit, static_argnums=(2, 3))
def next_batch(words: Array, start: Array, rows: int, batch: int) -> tuple[Array, Array]:
    """The numbers of its rows, and the position at which the next starts."""
    positions = flagged(words, start, batch)
    numbers = jnp.where(positions < 0, -1, (positions & 31) * len(words) + (positions >> 5))
    following = jnp.where(positions[-1] < 0, WORD * len(words), positions[-1] + 1)
    return numbers.astype(np.int32 if rows < 2**31 else np.int64), following


def packed(flags: Array) -> Array:
    """Bit b of word w is flag `b * words + w`, so that packing works on whole vectors."""
    flags = jnp.pad(flags, (0, -len(flags) % WORD)).reshape(WORD, -1).astype(np.uint32)
    return (flags << np.arange(WORD, dtype=np.uint32)[:, None]).sum(0, dtype=np.uint32)


def counts(words: Array) -> Array:
    return lax.population_count(words).astype(np.int32)


def _from(word: Array, bit: Array) -> Array:
    return lax.shift_left(lax.shift_right_logical(word, bit.astype(np.uint32)), bit.astype(np.uint32))


def flagged(words: Array, start: Array, count: int) -> Array:
    """The positions of the next `count` flags from position `start` on; past the last, -1."""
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
