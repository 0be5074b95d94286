"""Reads and writes at computed indices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.costs import Work
from planner.comm.halo import Halo
from planner.ir.dims import Einsum, labels_against
from planner.ir.graph import Op
from planner.ir.ops.arithmetic import COMBINERS
from planner.ir.rows import Cells, Row, RowOp
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Indexing(RowOp):
    """Reads or writes a grid, its first input, at indices that are all within bounds.

    Grid dimension d runs along dimension `passed[d]` of the rows or, where that is `None`, has the next
    of the indices. These have the rank of the rows and broadcast against them. The rewriter gives a
    `halo` to one whose grid is split, and then the grid is the block with its halo.
    """

    passed: tuple[int | None, ...]
    halo: Halo | None = dataclasses.field(default=None, kw_only=True)
    can_split = True
    is_resizable = True

    @property
    def indexed(self) -> tuple[int, ...]:
        return tuple(dim for dim, along in enumerate(self.passed) if along is None)

    @property
    def indices(self) -> tuple[Tensor, ...]:
        return self.inputs[1 : 1 + len(self.indexed)]

    @property
    def grid_dims(self) -> tuple[int, ...]:
        return self.indexed

    @property
    def works_by_rows(self) -> bool:
        return self.can_unroll and self.implementation != "masked"

    def batched(self) -> Op:
        return self.but(passed=(0, *(along if along is None else along + 1 for along in self.passed)))

    def __str__(self) -> str:
        return f"{self.kind}[{', '.join('*' if along is None else str(along) for along in self.passed)}]"


@dataclass(frozen=True, eq=False, repr=False)
class Take(Indexing):
    """`grid, *indices -> rows`: `Take((None, None))` is `grid[i, j]`."""

    kind = "take"
    absorbs_operands = True

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        """A read from a grid is scattered. One from a small table is not, since the table stays in the cache."""
        work = super().work(inputs, outputs)
        return work._replace(flops=outputs[0].local_size, scattered=work.written if self.grid_dims else 0)

    def on_row(self, row: Row, *inputs: Cells) -> Cells:
        return row.read(inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Take):
    """A `Take` from a table so small that every device has all of it."""

    grid_dims = ()

    def dims(self) -> Einsum:
        shape = self.output.shape
        indices = (labels_against(index.shape, shape) for index in self.indices)
        return Einsum((self.passed, *indices), (tuple(range(len(shape))),))


@dataclass(frozen=True, eq=False, repr=False)
class Put(Indexing):
    """`grid, *indices, valid, values -> grid`: `Put((None, None), "sum")` is `grid.at[i, j].add(values)`.

    `how` is a way to combine, or "set".
    """

    how: str
    kind = "put"
    works_in_place = True

    @property
    def rows(self) -> Tensor:
        return self.inputs[-1]

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        count = inputs[-1].local_size if inputs[-1] else 0
        return super().work(inputs, outputs)._replace(flops=count, scattered=2 * count * self.rows.dtype.itemsize)

    @property
    def can_unroll(self) -> bool:
        return self.how != "set"

    @property
    def arithmetic(self) -> tuple[str, ...]:
        return (COMBINERS[self.how],)

    def on_row(self, row: Row, *inputs: Cells) -> Cells:
        raise TypeError("A put gives a grid, of which a row has no cells.")

    def __str__(self) -> str:
        return f"{super().__str__()[:-1]}; {self.how}]"


@dataclass(frozen=True, eq=False, repr=False)
class DynamicSlice(Op):
    """`buffer, *starts -> window`, where the window spans all the dimensions that are split."""

    kind = "dynamic_slice"

    def dims(self) -> Einsum:
        labels = labels_against(self.output.shape, self.inputs[0].shape)
        return Einsum((labels, *((),) * len(labels)), (labels,))

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        work = super().work(inputs, outputs)
        return work._replace(untouched=work.read - work.written)


@dataclass(frozen=True, eq=False, repr=False)
class DynamicUpdateSlice(Op):
    """`buffer, window, *starts -> buffer`, likewise."""

    kind = "dynamic_update_slice"
    works_in_place = True

    def dims(self) -> Einsum:
        labels = labels_against(self.inputs[1].shape, self.output.shape)
        return Einsum((labels, labels, *((),) * len(labels)), (labels,))

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        work, window = super().work(inputs, outputs), inputs[1].local_size if inputs[1] else 0
        return work._replace(untouched=work.untouched - 2 * window * self.output.dtype.itemsize)
