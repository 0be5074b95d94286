"""Converts the dtypes of arguments and stored results, and refuses any change of value beyond float rounding."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

# How many elements are compared at a time, which bounds the temporary memory.
CHUNK = 2**20


def first_changed(values: np.ndarray, dtype: np.dtype) -> Any:
    """Returns the first value that conversion to `dtype` would change, or `None`.

    A float may be rounded, but it may not overflow.
    """
    may_round = all(jax.dtypes.issubdtype(each.newbyteorder("="), np.inexact) for each in (values.dtype, dtype))
    is_safe = np.can_cast(values.dtype, dtype, "safe") and (values.dtype.kind not in "iu" or dtype.kind in "iu")
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for chunk in () if is_safe else np.nditer(values, flags, buffersize=CHUNK):
        given = np.asarray(chunk)
        with np.errstate(all="ignore"):
            converted = (given if dtype.kind == "c" else given.real).astype(dtype)
            if may_round:
                is_kept = np.isfinite(converted) == np.isfinite(given)
            else:
                # Both comparisons are needed: one finds a flipped sign, and the other digits that a float drops.
                is_kept = (converted == given) & (converted.real.astype(given.real.dtype) == given.real)
            is_kept &= dtype.kind == "c" or given.dtype.kind != "c" or given.imag == 0
        if not is_kept.all():
            return given[is_kept.argmin()]
    return None


def unmasked(values: Any, name: str) -> np.ndarray:
    """Returns the values as a plain NumPy array, and raises if any are masked."""
    if np.ma.is_masked(values):
        raise ValueError(
            f"{name} has masked elements, which would be taken for data. Replace them first, as with .filled(0)."
        )
    return np.asarray(values)


def check_fits(values: np.ndarray, dtype: np.dtype, name: str) -> None:
    """Raises unless the values survive conversion to `dtype`, in which JAX is going to hold them."""
    if (value := first_changed(values, dtype)) is None:
        return
    if jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")) != dtype:
        remedy = "It declares one type and gives another, as packed data do. Unpack it, or declare its real type."
    else:
        remedy = (
            "Rescale or split such values, or switch on 64-bit types with "
            "jax.config.update('jax_enable_x64', True). To keep floats at 32 bits then, pass float32 arguments "
            "and give dtype=jnp.float32 wherever you make an array."
        )
    raise ValueError(f"{name} holds the {values.dtype.name} {value}, which would change as {dtype.name}. {remedy}")


def for_jax(values: np.ndarray, name: str) -> np.ndarray:
    """Converts the values to the dtype that JAX uses for them, which has 32 bits unless x64 is enabled."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    check_fits(values, dtype, name)
    return values.astype(dtype, copy=False)
