"""Ops that keep particles in another order than the user's. `planner/passes/reorder/` inserts them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from planner.ir.dims import Einsum, Labels
from planner.ir.graph import Op
from planner.ir.tensor import Tensor, Type

# The dimensions of a tensor that number its rows. The last counts the particles. Any before it are batch
# dimensions, as under `vmap`, and each member of the batch has an order of its own.
Rows = tuple[int, ...]
# What a `Reorder` remembers from one run to the next. It starts as zeros.
HISTORY = Type((4,), np.dtype(np.float32))


def row_labels(tensor: Tensor, rows: Rows) -> Labels:
    """Einsum labels by which tensors with the same rows are split alike, and each row stays on one device."""
    return tuple(rows.index(dim) if dim in rows else None for dim in range(tensor.ndim))


@dataclass(frozen=True, eq=False, repr=False)
class MovesRows(Op):
    """The base class of ops that permute the rows of their last inputs, all alike, into their last outputs.

    Each decides at run time whether to move anything, and costs next to nothing if it does not.

    Attributes:
        rows: The row dimensions of each of those arrays.
    """

    rows: tuple[Rows, ...]
    is_auxiliary = works_in_place = True
    is_shareable = False

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.inputs[-len(self.rows) :]

    @property
    def moved(self) -> tuple[Tensor, ...]:
        return self.outputs[-len(self.rows) :]

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class Reorder(MovesRows):
    """`history, *arrays -> history, has moved, *arrays`: sorts the rows by cell, if that is likely to pay.

    The cells are those of the first paint or read that follows. Any other permutation would be correct too.

    Attributes:
        trips_left: How often the rows will be used at most, counting from the op's first run. `None` if unknown.
        is_forced: Whether it sorts on every other run, whatever the cost. This is for tests.
    """

    trips_left: int | None
    is_forced: bool
    kind = "reorder"

    def dims(self) -> Einsum:
        labels = tuple(map(row_labels, self.arrays, self.rows))
        return Einsum(((None,), *labels), ((None,), (), *labels))


@dataclass(frozen=True, eq=False, repr=False)
class Permute(MovesRows):
    """`is needed, targets, *arrays -> *arrays`: row `i` of each array becomes row `targets[i]`.

    The targets are a permutation. If the scalar `is needed` is false, the arrays are returned as they are.
    """

    kind = "permute_rows"

    def dims(self) -> Einsum:
        labels = tuple(map(row_labels, self.arrays, self.rows))
        return Einsum(((), tuple(range(self.inputs[1].ndim)), *labels), labels)


@dataclass(frozen=True, eq=False, repr=False)
class RandomBitsAt(Op):
    """`keys, row numbers -> bits`: the rows with these numbers of what `RandomBits` would draw from the keys.

    Attributes:
        rows: The row dimensions of the result, which are those of the row numbers.
    """

    rows: Rows
    kind = "random_bits"
    is_fusible = True

    def dims(self) -> Einsum:
        return Einsum((tuple(range(self.inputs[0].ndim)), self.rows), (tuple(range(self.output.ndim)),))
