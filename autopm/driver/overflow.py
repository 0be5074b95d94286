"""Handles numbers that overflow 32-bit integers while the user's function is being traced."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad

from autopm import compat
from planner.passes.indexing.overflow import USE_64_BITS

TOO_MANY = 2**31
ADVICE = (
    "autopm traces the function at its full size, where this number does not fit in 32 bits. Use floats for "
    f"counts (x / float(x.size), x.mean()) and one index for each dimension rather than a flat one, "
    f"or {USE_64_BITS}."
)


@contextlib.contextmanager
def tracing_at_full_size() -> Iterator[None]:
    """Lets JAX differentiate very large real FFTs, and adds advice to errors about integer overflow."""
    try:
        with compat.wrapped_transpose(lax.fft_p, _transposed_fft):
            yield
    except OverflowError as error:
        text = str(error)
        of_integers = any(words in text for words in ("int32", "<class 'int'>", "Python int"))
        if of_integers and ADVICE not in text and jax.dtypes.canonicalize_dtype(np.int64) == np.int32:
            error.args = (f"{text}\n{ADVICE}",)
        raise


def _transposed_fft(original: Callable[..., Any], cotangent: Any, *operands: Any, **params: Any) -> Any:
    """Transposes a real FFT of 2³¹ points or more, and leaves smaller ones to the `original` rule.

    JAX's rule multiplies by the number of points as a 32-bit integer, which overflows.
    """
    lengths = params["fft_lengths"]
    if params["fft_type"] != lax.FftType.RFFT or math.prod(lengths) < TOO_MANY or isinstance(cotangent, ad.Zero):
        return original(cotangent, *operands, **params)
    # The zero and Nyquist modes appear once in the full spectrum. The inverse FFT counts every other mode twice.
    weights = np.where(2 * np.arange(cotangent.shape[-1]) % lengths[-1], 0.5, 1).astype(cotangent.dtype)
    modes = cotangent.conj() * lax.expand_dims(weights, range(cotangent.ndim - 1))
    return [lax.fft(modes, lax.FftType.IRFFT, lengths) * float(math.prod(lengths))]
