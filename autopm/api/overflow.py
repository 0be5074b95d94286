"""What to do when the user's own trace outgrows 32-bit integers."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad

TOO_MANY = 2**31
ADVICE = (
    "autopm traces the function at its full size, where this number does not fit in 32 bits. Use floats for "
    "counts (x / float(x.size), x.mean()) and one index for each dimension rather than a flat one, or switch on "
    "64-bit integers with jax.config.update('jax_enable_x64', True); arrays made as float32 stay float32."
)


@contextlib.contextmanager
def advice_on_overflow() -> Iterator[None]:
    """The error keeps its type and traceback."""
    try:
        yield
    except OverflowError as error:
        text = str(error)
        of_integers = any(words in text for words in ("int32", "<class 'int'>", "Python int"))
        if of_integers and ADVICE not in text and jax.dtypes.canonicalize_dtype(np.int64) == np.int32:
            error.args = (f"{text}\n{ADVICE}",)
        raise


def _transposed_fft(cotangent: Any, *operands: Any, **params: Any) -> Any:
    """JAX multiplies by the number of points as an integer, and so fails from 2³¹ on. Only then is this used."""
    lengths = params["fft_lengths"]
    if params["fft_type"] != lax.FftType.RFFT or math.prod(lengths) < TOO_MANY or isinstance(cotangent, ad.Zero):
        return _jax_transposed_fft(cotangent, *operands, **params)
    # A mode with no mirror image among the others stands for itself alone; each other one stands for two.
    shares = np.where(2 * np.arange(cotangent.shape[-1]) % lengths[-1], 0.5, 1).astype(cotangent.dtype)
    modes = cotangent.conj() * lax.expand_dims(shares, range(cotangent.ndim - 1))
    return [lax.fft(modes, lax.FftType.IRFFT, lengths) * float(math.prod(lengths))]


_jax_transposed_fft, ad.primitive_transposes[lax.fft_p] = ad.primitive_transposes[lax.fft_p], _transposed_fft
