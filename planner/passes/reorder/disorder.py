"""Tests at run time whether a list of integers is roughly in order."""

from __future__ import annotations

import numpy as np

from planner.ir import make
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor
from planner.kernel.program import index_type

# Two keys are far apart if they differ by more than this share of the keys' range. In random order 77% are.
FAR = 1 / 8
# Keys are out of order if more than this share of them are far from the one before.
DISORDERED = 1 / 4


def is_disordered(builder: Builder, keys: Tensor) -> Tensor:
    """Returns a boolean scalar, on which all devices agree."""
    keys = make.convert(builder, keys, np.float32)
    span = make.apply(builder, "sub", *(make.reduce(builder, keys, [0], how) for how in ("max", "min")))
    before = make.padded(builder, keys, make.scalar(builder, 0, np.float32), 0, 1, keys.size)
    apart = make.apply(
        builder, "max", make.apply(builder, "sub", keys, before), make.apply(builder, "sub", before, keys)
    )
    is_far = make.apply(builder, "gt", apart, make.scaled(builder, span, FAR))
    # Integers add up alike on all devices, which must agree.
    far = make.reduce(builder, make.convert(builder, is_far, index_type(keys.size)), [0], "sum")
    return make.apply(builder, "gt", far, make.scalar(builder, int(DISORDERED * keys.size), far.dtype))
