"""Threefry bits for one block of a random array. Each element hashes its own global position, as in JAX."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import along, digits
from planner.sharding.layout import Layout

# 64-bit numbers as their high and low 32-bit halves, so that x64 need not be enabled.
Words = tuple[Array, Array]


def hashed_positions(keys: Array, layout: Layout, indices: Mapping[int, Array] | None = None) -> Words:
    """Return the hash of each element of this device's block.

    The leading dimensions of `layout` are those of `keys`. An element's position is its row-major index in the
    remaining dimensions. `indices` replaces the global indices along some of those by arrays of the block's rank.
    """
    rank = len(layout.shape)
    count: Words = (jnp.uint32(0), jnp.uint32(0))
    narrow = math.prod(layout.shape[keys.ndim :]) <= 2**32
    for dim in range(keys.ndim, rank):
        stride = math.prod(layout.shape[dim + 1 :])
        if indices and dim in indices:
            count = _add(count, _scaled(indices[dim], layout.shape[dim], stride, narrow), narrow)
            continue
        part: Words = (jnp.uint32(0), jnp.uint32(0))
        for factor, values in digits(layout, dim):
            part = _add(part, _scaled(values, factor.size, factor.stride * stride, narrow), narrow)
        high, low = (along(word.ravel(), dim, rank) for word in jnp.broadcast_arrays(*part))
        count = _add(count, (high, low), narrow)
    words = jax.random.key_data(keys).reshape(*keys.shape, *(1,) * (rank - keys.ndim), 2)
    operands = (words[..., 0], words[..., 1], *count)
    return _threefry(*(jnp.broadcast_to(each, layout.local_shape) for each in operands))


def _threefry(key0: Array, key1: Array, x: Array, y: Array) -> Words:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011).

    JAX's own version is not used, because on a CPU it is a loop that stores four arrays of the block's size.
    """
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    x, y = x + key0, y + key1
    for group in range(1, 6):
        for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ ((y << rotation) | (y >> (32 - rotation)))
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + np.uint32(group)
    return x, y


def bits(hashed: Sequence[Array], width: int) -> Array:
    """Return unsigned integers of `width` bits, made from the two words of each hash as JAX makes them."""
    high, low = hashed
    if width == 64:
        return lax.shift_left(high.astype(np.uint64), np.uint64(32)) | low.astype(np.uint64)
    return (high ^ low).astype(f"uint{width}")


def _add(a: Words, b: Words, narrow: bool) -> Words:
    """Add two 64-bit numbers. If the sum is known to be `narrow`, its high word is zero and is not computed."""
    low = a[1] + b[1]
    return jnp.uint32(0) if narrow else a[0] + b[0] + (low < a[1]).astype(np.uint32), low


def _scaled(values: Array, size: int, stride: int, narrow: bool) -> Words:
    """Multiply indices below `size` by a stride."""
    low = _times(values.astype(np.uint32), stride)
    return _add(low, _times((values >> 32).astype(np.uint32), stride << 32), narrow) if size > 2**32 else low


def _times(values: Array, factor: int) -> Words:
    """Multiply 32-bit values by a constant. It works on 16-bit halves, whose products cannot overflow."""
    total: Words = (values * np.uint32(factor >> 32), jnp.zeros_like(values))
    for shift, half in ((0, values & 0xFFFF), (16, values >> 16)):
        for more, piece in ((0, factor & 0xFFFF), (16, factor >> 16 & 0xFFFF)):
            product, by = half * np.uint32(piece), shift + more
            zero = jnp.zeros_like(product)
            term = (zero, product) if by == 0 else (product, zero) if by == 32 else (product >> 16, product << 16)
            total = _add(total, term, narrow=False)
    return total
