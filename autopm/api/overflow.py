"""What to do when the user's own trace outgrows 32-bit integers."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

ADVICE = (
    "autopm traces the function at its full size, where this number does not fit in 32 bits. Use floats for "
    "counts (x / float(x.size), x.mean()) and one index for each dimension rather than a flat one, or switch on "
    "64-bit integers with jax.config.update('jax_enable_x64', True); arrays made as float32 stay float32. "
    "The gradient of a real FFT of 2³¹ elements or more needs that switch."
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
