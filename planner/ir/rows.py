"""Ops that a particle region can do one row at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from planner.ir.graph import Op
from planner.ir.primitive import Primitive
from planner.ir.tensor import Tensor
from planner.sharding.layout import Shape

# One row of a tensor: an object array of its scalars, in which the dimensions that count rows have size 1.
Cells = np.ndarray


def cells(shape: Shape, make: Callable[[tuple[int, ...]], Any]) -> Cells:
    result = np.empty(shape, object)
    for at in np.ndindex(shape):
        result[at] = make(at)
    return result


class Row(Protocol):
    """Where an op writes down its work on one row. `shape` is that of the result's cells."""

    @property
    def shape(self) -> Shape: ...

    def apply(self, function: str, *operands: Any, dtype: Any = None, primitive: Primitive | None = None) -> Any:
        """An elementwise function of scalars. The result has the last operand's type, unless `dtype` is given."""

    def literal(self, value: Any, dtype: Any) -> Any: ...

    def global_index(self, at: tuple[int, ...], dim: int) -> Any:
        """Where along `dim` the cell `at` stands in the whole result."""

    def read(self, indices: Sequence[Cells]) -> Cells:
        """What the op's first input holds at these indices."""


@dataclass(frozen=True, eq=False, repr=False)
class RowOp(Op, ABC):
    """An op that can say what it does to one row. Whether it may, in a given layout, follows from its dims."""

    @abstractmethod
    def on_row(self, row: Row, *inputs: Cells) -> Cells:
        """The result's cells. A grid that is read at computed indices is not among the `inputs`."""

    @property
    def rows(self) -> Tensor:
        """The tensor that has all its rows."""
        return self.output

    @property
    def arithmetic(self) -> tuple[str, ...]:
        """The functions that `on_row` applies, by which a kernel generator knows whether it can hold the op."""
        return ()

    @property
    def can_unroll(self) -> bool:
        """Whether it works by rows in some layout."""
        return True

    @cached_property
    def works_by_rows(self) -> bool:
        assert self.einsum
        layout, (labels,) = self.output.layout, self.einsum.outputs
        crosses = any(label in self.einsum.blocked and layout.splits_of(dim) for dim, label in enumerate(labels))
        return self.can_unroll and not crosses and not layout.partial and all(t.size for t in self.inputs)
