"""One pass of an FFT, over dimensions of a block that are not sharded."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.half_length import halved

# XLA's FFT libraries count elements in 32 bits.
MAX_LOCAL = 2**31 - 1


def local_fft(block: Array, kind: str, dims: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Returns the FFT of a block over `dims`. A block that is too large for one call of XLA's is split.

    Args:
        block: This device's block.
        kind: One of "fft", "ifft", "rfft" and "irfft".
        dims: The dimensions to transform. A real FFT stores half of the modes along the last of them.
        shape: The shape of the whole result.
    """
    lengths = tuple((block.shape if kind == "rfft" else shape)[dim] for dim in dims)
    if block.size // block.shape[dims[-1]] * lengths[-1] <= MAX_LOCAL:
        last = range(block.ndim - len(dims), block.ndim)
        result = lax.fft(jnp.moveaxis(block, dims, last), lax.FftType[kind.upper()], lengths)
        return jnp.moveaxis(result, last, dims)
    batch = [dim for dim in range(block.ndim) if dim not in dims and block.shape[dim] > 1]
    if batch:
        dim = max(batch, key=block.shape.__getitem__)
        pieces = min(block.shape[dim], math.ceil(4 * block.size / MAX_LOCAL))
        cuts = np.linspace(0, block.shape[dim], pieces + 1).astype(int)[1:-1]
        return jnp.concatenate([local_fft(piece, kind, dims, shape) for piece in jnp.split(block, cuts, dim)], dim)
    if len(dims) == 1:
        raise NotImplementedError(f"An FFT along one axis is limited to 2³¹ - 1 points, not {lengths[0]:,}.")
    if kind == "irfft":
        return local_fft(local_fft(block, "ifft", dims[:-1], shape), kind, dims[-1:], shape)
    return local_fft(local_fft(block, kind, dims[-1:], shape), kind.removeprefix("r"), dims[:-1], shape)


def with_hermitian_planes(modes: Array, dims: tuple[int, ...], length: int) -> Array:
    """Returns a half-spectrum with the same inverse real FFT in NumPy, for which cuFFT's result is defined too.

    The planes of wavenumber zero and Nyquist are their own mirror images, so only their Hermitian part counts.
    `length` is the number of real points along the last of the `dims`.
    """
    *others, last = dims
    for at in (0,) if length % 2 else (0, length // 2):
        plane = lax.slice_in_dim(modes, at, at + 1, axis=last)
        mirrored = jnp.roll(jnp.flip(plane, others), 1, others) if others else plane
        modes = lax.dynamic_update_slice_in_dim(modes, halved(plane + mirrored.conj()), at, last)
    return modes
