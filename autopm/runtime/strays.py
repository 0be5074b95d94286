"""Finding the few rows that strayed among the many, in time that follows their number.

Rows are flagged in the bits of words, so counting and searching touch a 32nd of them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.combine import gather

WORD = 32


def packed(flags: Array) -> Array:
    """Bit b of word w is flag `b * words + w`, so that packing works on whole vectors."""
    flags = jnp.pad(flags, (0, -len(flags) % WORD)).reshape(WORD, -1).astype(np.uint32)
    return (flags << np.arange(WORD, dtype=np.uint32)[:, None]).sum(0, dtype=np.uint32)


def counts(words: Array) -> Array:
    return lax.population_count(words).astype(np.int32)


def nth_flagged(words: Array, totals: Array, ranks: Array) -> tuple[Array, Array]:
    """The word and the bit of the flags with these ranks; `totals` is the running count of flags."""
    index = jnp.minimum(jnp.searchsorted(totals, ranks, side="right").astype(np.int32), len(words) - 1)
    word = gather(words, index)
    ranks = ranks - gather(totals, index) + counts(word)
    bit = jnp.zeros_like(word)
    for width in (16, 8, 4, 2, 1):
        below = counts((word >> bit) & np.uint32(2**width - 1))
        bit += jnp.where(ranks >= below, np.uint32(width), np.uint32(0))
        ranks -= jnp.where(ranks >= below, below, 0)
    return index, bit.astype(np.int32)
