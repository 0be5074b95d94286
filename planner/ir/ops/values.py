"""Ops that make values from nothing, or from random keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from planner.ir.dims import Einsum, pointwise
from planner.ir.graph import Op
from planner.ir.rows import Cells, Row, RowOp, cells


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Op):
    """A small array that is part of the program."""

    value: np.ndarray
    kind = "constant"
    is_passive, is_shareable = True, False

    def __str__(self) -> str:
        return f"constant[{self.value.tolist() if self.value.size <= 8 else '...'}]"


@dataclass(frozen=True, eq=False, repr=False)
class LargeConstant(Op):
    """An array that the function closes over. It becomes an argument of the program, placed block by block."""

    value: Any
    kind = "large_constant"
    is_passive, is_shareable = True, False

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class Empty(Op):
    """A scalar whose value does not matter, or an array without elements."""

    kind = "empty"
    is_passive = True


@dataclass(frozen=True, eq=False, repr=False)
class Iota(RowOp):
    """0, 1, 2, … as a vector."""

    kind = "iota"
    is_fusible = True

    def dims(self) -> Einsum:
        return Einsum((), ((0,),))

    def on_row(self, row: Row, *inputs: Cells) -> Cells:
        dtype = self.output.dtype
        return cells(row.shape, lambda at: row.apply("convert_element_type", row.global_index(at, 0), dtype=dtype))


@dataclass(frozen=True, eq=False, repr=False)
class RandomBits(Op):
    """Threefry's bits: each element hashes its global position with the key of its leading indices."""

    kind = "random_bits"
    is_fusible = True

    def dims(self) -> Einsum:
        return Einsum((tuple(range(self.inputs[0].ndim)),), (tuple(range(self.output.ndim)),))

    def batched(self) -> Op:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class RandomSplit(RandomBits):
    """New keys, made as `RandomBits` makes bits."""

    kind = "random_split"
    is_fusible = False


@dataclass(frozen=True, eq=False, repr=False)
class Gamma(Op):
    """`keys, alpha -> samples`, with a key for each element."""

    log_space: bool
    kind = "gamma"

    def dims(self) -> Einsum:
        return pointwise([self.output.shape] * 2, self.output.shape)

    def scratch_bytes(self) -> int:
        """The keys and trial values that its two rejection loops carry."""
        return self.output.layout.local_size * (48 + 10 * self.output.dtype.itemsize)

    def batched(self) -> Op:
        return self


@dataclass(frozen=True, eq=False, repr=False)
class KeylessUniform(Op):
    """`low, high -> samples`. There is no key, so one device draws for all."""

    kind = "rng_uniform"
