"""Sorts within one device's block. Keys of any type become *words*: integers that have the same order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from planner.sharding.layout import index_type

# A function that computes what `sorted_by_xla` does.
Sorter = Callable[[Array], Sequence[Array]]


def sorted_by_xla(word: Array) -> Sequence[Array]:
    """Sorts the last dimension stably. Returns the sorted words, and the position from which each one came."""
    positions = lax.broadcasted_iota(index_type(word.shape[-1]), word.shape, word.ndim - 1)
    return lax.sort((word, positions), is_stable=True)


def words_of(keys: Sequence[Array]) -> list[Array]:
    """Integers of 32 or 64 bits that order the elements as `lax.sort` does, the most significant first.

    So -0 equals +0, all NaNs are equal and come last, and a complex number has a word for each of its parts.
    """
    words = []
    for key in keys:
        if jnp.issubdtype(key.dtype, jnp.complexfloating):
            words += words_of([key.real, key.imag])
        elif jnp.issubdtype(key.dtype, jnp.floating):
            words.append(_float_word(key))
        else:
            words.append(key.astype(np.int32) if key.dtype.itemsize < 4 else key)
    return words


def _float_word(key: Array) -> Array:
    wide = key.astype(np.float32) if key.dtype.itemsize < 4 else key
    bits = lax.bitcast_convert_type(wide, np.dtype(f"int{8 * wide.dtype.itemsize}"))
    greatest = np.iinfo(bits.dtype).max
    # Negating a magnitude keeps its low bits zero, which spares a radix sort passes over them.
    signed = jnp.where(bits < 0, -(bits & greatest), bits)
    # A CPU takes subnormal numbers for zero, and a GPU does not. Without the sum, LLVM might just test the bits.
    return jnp.where(jnp.isnan(wide), greatest, jnp.where(wide + wide == 0, 0, signed))


def picked(lines: Array, positions: Array) -> Array:
    """The elements at these positions along the last dimension, with every bit kept. Positions are clamped."""
    batch = tuple(range(lines.ndim - 1))
    numbers = lax.GatherDimensionNumbers((), (len(batch),), (len(batch),), batch, batch)
    return lax.gather(lines, positions[..., None], numbers, (1,) * lines.ndim, mode="promise_in_bounds")


def sorting_order(words: Sequence[Array], sorter: Sorter) -> tuple[Array, Array]:
    """Sorts stably by several words, the last one first. Returns the first word, sorted, and the order."""
    ordered, order = sorter(words[-1])
    for word in reversed(words[:-1]):
        ordered, moves = sorter(picked(word, order))
        order = picked(order, moves)
    return ordered, order


def sort_block(blocks: Sequence[Array], dim: int, keys: int, sorter: Sorter) -> list[Array]:
    """Sorts the blocks together along `dim`, stably, by the first `keys` of them."""
    lines = [jnp.moveaxis(block, dim, -1) for block in blocks]
    first_word, order = sorting_order(words_of(lines[:keys]), sorter)
    is_its_word = not jnp.issubdtype(lines[0].dtype, jnp.inexact)
    first = first_word.astype(lines[0].dtype) if is_its_word else picked(lines[0], order)
    return [jnp.moveaxis(each, -1, dim) for each in (first, *(picked(line, order) for line in lines[1:]))]
