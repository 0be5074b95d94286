"""One pass of an FFT, over dimensions of a block that are not sharded."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# XLA's FFT libraries count elements in 32 bits.
MAX_LOCAL = 2**31 - 1
# A slab has fewer modes than this, if a plane does: from this size on, XLA shares an FFT between threads.
SLAB_MODES = 2**15
# A block that would give fewer slabs than this is transformed whole.
MIN_SLABS = 4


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


def in_slabs(block: Array, kind: str, dims: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """The same as `local_fft`, for one core of a CPU: an inverse real FFT of a stack of planes loops over slabs.

    XLA allocates a copy of the input of such an FFT on every call, and goes over it once for each dimension. A
    slab's copy needs no fresh memory, and stays in the cache. Other kinds of FFT gain nothing from slabs.
    """
    dim = next((dim for dim in range(min(dims)) if block.shape[dim] > 1), None)
    if kind != "irfft" or len(dims) == 1 or dim is None or not block.size:
        return local_fft(block, kind, dims, shape)
    length = block.shape[dim]
    thickness = max((SLAB_MODES - 1) * length // block.size, 1)
    if length < MIN_SLABS * thickness:
        return local_fft(block, kind, dims, shape)

    def transform_slab(result: Array, start: Any) -> tuple[Array, None]:
        slab = lax.dynamic_slice_in_dim(block, start, thickness, dim, allow_negative_indices=False)
        values = local_fft(slab, kind, dims, shape)
        return lax.dynamic_update_slice_in_dim(result, values, start, dim, allow_negative_indices=False), None

    def blank() -> Array:
        sizes = [(shape if each in dims else block.shape)[each] for each in range(block.ndim)]
        return jnp.zeros(sizes, jnp.finfo(block.dtype).dtype)

    # The last slab overlaps the one before it, so as not to run past the end.
    starts = np.minimum(np.arange(0, length, thickness, dtype=np.int32), length - thickness)
    # The condition is always true. It makes XLA schedule the result's allocation together with the loop, where it
    # would otherwise allocate the results of all such loops at the start of the program.
    return lax.cond(lax.optimization_barrier(True), lambda: lax.scan(transform_slab, blank(), starts)[0], blank)


def with_hermitian_planes(modes: Array, dims: tuple[int, ...], length: int) -> Array:
    """Returns a half-spectrum with the same inverse real FFT in NumPy, for which cuFFT's result is defined too.

    The planes of wavenumber zero and Nyquist are their own mirror images, so only their Hermitian part counts.
    `length` is the number of real points along the last of the `dims`.
    """
    *others, halved = dims
    for at in (0,) if length % 2 else (0, length // 2):
        plane = lax.slice_in_dim(modes, at, at + 1, axis=halved)
        mirrored = jnp.roll(jnp.flip(plane, others), 1, others) if others else plane
        modes = lax.dynamic_update_slice_in_dim(modes, _halved(plane + mirrored.conj()), at, halved)
    return modes


def _halved(x: Array) -> Array:
    return lax.complex(x.real / 2, x.imag / 2)
