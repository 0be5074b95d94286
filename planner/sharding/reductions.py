"""Facts about the reductions "sum", "prod", "max", "min", "and", "or" and "xor"."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np


def identity(how: str, dtype: Any) -> np.ndarray:
    """The value that a reduction starts from, such as 0 for "sum" and -inf for "max"."""
    dtype = np.dtype(dtype)
    value: Any
    if how == "and":
        return ~np.zeros((), dtype)
    if how not in ("max", "min"):
        value = 1 if how == "prod" else 0
    elif dtype == np.bool_:
        value = how == "min"
    elif "int" in dtype.name:
        value = ml_dtypes.iinfo(dtype).min if how == "max" else ml_dtypes.iinfo(dtype).max
    else:
        value = -np.inf if how == "max" else np.inf
        value = complex(value, value) if dtype.kind == "c" else value
    return np.asarray(value, dtype)


def accumulator(dtype: Any) -> Any:
    """The dtype in which to accumulate. XLA sums half-precision numbers in single precision."""
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype
