"""The interface of ops that a particle region can compute one row at a time.

Such an op describes its work on one row in scalars. An elementwise op, for example, calls `row.apply` once for
each component, and a transpose only rearranges the array of scalars that it is given.
"""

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

# One row of a tensor, as an object array of its scalars. The dimensions that number the rows have size 1.
RowValues = np.ndarray


def row_values(shape: Shape, make: Callable[[tuple[int, ...]], Any]) -> RowValues:
    """A row of this shape, with `make(index)` as each component."""
    result = np.empty(shape, object)
    for at in np.ndindex(shape):
        result[at] = make(at)
    return result


class Row(Protocol):
    """Records an op's work on one row."""

    @property
    def shape(self) -> Shape:
        """The shape of one row of the result."""

    def apply(self, function: str, *operands: Any, dtype: Any = None, primitive: Primitive | None = None) -> Any:
        """An elementwise function of scalars. The result has the last operand's type, unless `dtype` is given."""

    def literal(self, value: Any, dtype: Any) -> Any:
        """A constant scalar."""

    def global_index(self, at: tuple[int, ...], dim: int) -> Any:
        """The index along `dim`, in the whole result, of the row's component `at`."""

    def read(self, indices: Sequence[RowValues]) -> RowValues:
        """Reads the op's first input at these indices."""


@dataclass(frozen=True, eq=False, repr=False)
class RowOp(Op, ABC):
    """An op that can describe its work on one row. `works_by_rows` says whether its layout allows that."""

    @abstractmethod
    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        """Returns one row of the result. A grid that is read at computed indices is not among the `inputs`."""

    @property
    def rows(self) -> Tensor:
        """The tensor whose shape spans all the op's rows. It is the result, except for a put."""
        return self.output

    @property
    def arithmetic(self) -> tuple[str, ...]:
        """The functions that `on_row` applies, which decide whether a target can generate code for the op."""
        return ()

    @property
    def can_unroll(self) -> bool:
        """Whether there is any layout in which the op works row by row."""
        return True

    @cached_property
    def works_by_rows(self) -> bool:
        assert self.einsum
        layout, (labels,) = self.output.layout, self.einsum.outputs
        needs_other_blocks = any(
            label in self.einsum.blocked and layout.splits_of(dim) for dim, label in enumerate(labels)
        )
        return (
            self.can_unroll and not needs_other_blocks and not layout.partial and all(t.size for t in self.inputs)
        )
