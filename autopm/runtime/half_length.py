"""An inverse real FFT as a complex FFT of half the length.

The even and odd points along the last dimension are the real and imaginary parts of one complex array. Each mode
of that array follows from two of the given ones: the mode at the same place, and its mirror image.

On a CPU, XLA's complex FFT is much faster than its inverse real one. That one also allocates a copy of its input
on every call, which no plan accounts for and which gets no huge pages.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def irfft_in_pairs(modes: Array, rank: int) -> Array:
    """Returns the inverse real FFT over the last `rank` dimensions, with two points in each complex number.

    The number of points along the last dimension is even: two fewer than twice the number of modes.
    """
    *outer, half = *modes.shape[:-1], modes.shape[-1] - 1
    rows, mirrors = modes.reshape(-1, half + 1), _mirror_rows(tuple(outer), rank - 1)

    # The gather has one reader, and follows the slice, so that XLA fuses all of this with what computes the modes.
    own, mirrored = rows[:, :half], _taken(rows[:, 1:], mirrors)[:, ::-1].conj()
    twiddles = (0.5j * np.exp(1j * np.pi * np.arange(half) / half)).astype(modes.dtype)
    packed = halved(own + mirrored) + twiddles[None] * (own - mirrored)

    # The planes of wavenumber zero and Nyquist are their own mirror images, so only their Hermitian part counts.
    ends = lax.optimization_barrier(rows[:, ::half])
    is_own_mirror = (mirrors == jnp.arange(len(rows), dtype=np.int32))[:, None]
    ends = jnp.where(is_own_mirror, ends.real.astype(ends.dtype), halved(ends + _taken(ends, mirrors).conj()))
    zero, nyquist = ends[:, :1], ends[:, 1:]
    even, odd = halved(zero + nyquist), halved(zero - nyquist)
    first = lax.optimization_barrier(lax.complex(even.real - odd.imag, even.imag + odd.real))

    packed = jnp.where(np.arange(half)[None] == 0, first, packed).reshape(*outer, half)
    return lax.fft(packed, lax.FftType.IFFT, packed.shape[-rank:])


def unpaired(pairs: Array) -> Array:
    """The real array that has the same bytes as this complex one. `Array.view` is forty times slower."""
    is_even = np.expand_dims([True, False], tuple(range(pairs.ndim)))
    return jnp.where(is_even, pairs.real[..., None], pairs.imag[..., None]).reshape(*pairs.shape[:-1], -1)


def halved(x: Array) -> Array:
    """`x / 2`, without the complex arithmetic that would turn an infinite part into NaN in the other."""
    return lax.complex(x.real / 2, x.imag / 2)


def _mirror_rows(shape: tuple[int, ...], count: int) -> Array:
    """For each row, the number of the row whose wavenumbers in the last `count` dimensions are the opposite."""
    dims = tuple(range(len(shape) - count, len(shape)))
    numbers = jnp.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return jnp.roll(jnp.flip(numbers, dims), 1, dims).ravel()


def _taken(rows: Array, numbers: Array) -> Array:
    return rows.at[numbers].get(mode="promise_in_bounds", wrap_negative_indices=False)
