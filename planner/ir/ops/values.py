"""Ops that create values: constants, index vectors and random numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from planner.ir.dims import Einsum, pointwise
from planner.ir.graph import Op
from planner.ir.rows import Row, RowOp, RowValues, row_values


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Op):
    """A small array whose `value` is known while planning, and is embedded in the program."""

    value: np.ndarray
    kind = "constant"
    is_passive, is_shareable = True, False

    def __str__(self) -> str:
        return f"constant[{self.value.tolist() if self.value.size <= 8 else '...'}]"


@dataclass(frozen=True, eq=False, repr=False)
class LargeConstant(Op):
    """A large array that the function closes over. It becomes a sharded argument of the program."""

    value: Any
    kind = "large_constant"
    is_passive, is_shareable = True, False

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class Empty(Op):
    """A scalar whose value does not matter, or an array with no elements."""

    kind = "empty"
    is_passive = True


@dataclass(frozen=True, eq=False, repr=False)
class Iota(RowOp):
    """The vector 0, 1, 2, and so on."""

    kind = "iota"
    is_fusible = True

    def dims(self) -> Einsum:
        return Einsum((), ((0,),))

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        dtype = self.output.dtype
        return row_values(
            row.shape, lambda at: row.apply("convert_element_type", row.global_index(at, 0), dtype=dtype)
        )


@dataclass(frozen=True, eq=False, repr=False)
class RandomBits(Op):
    """`keys -> bits`, by Threefry. Each element hashes its global position with its leading indices' key."""

    kind = "random_bits"
    is_fusible = True

    def dims(self) -> Einsum:
        return Einsum((tuple(range(self.inputs[0].ndim)),), (tuple(range(self.output.ndim)),))

    def batched(self) -> Op:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class RandomSplit(RandomBits):
    """`keys -> keys`: `jax.random.split`, which hashes positions in the same way as `RandomBits`."""

    kind = "random_split"
    is_fusible = False


@dataclass(frozen=True, eq=False, repr=False)
class Gamma(Op):
    """`keys, alpha -> samples` of the gamma distribution, with a key for each element.

    Attributes:
        log_space: Whether it returns the logarithms of the samples.
    """

    log_space: bool
    kind = "gamma"

    def dims(self) -> Einsum:
        return pointwise([self.output.shape] * 2, self.output.shape)

    def scratch_bytes(self) -> int:
        """Its two rejection loops carry keys and trial values for every element."""
        return self.output.layout.local_size * (48 + 10 * self.output.dtype.itemsize)

    def batched(self) -> Op:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class KeylessUniform(Op):
    """`low, high -> samples`, as in `lax.rng_uniform`. It has no key, so one device draws for all."""

    kind = "rng_uniform"
