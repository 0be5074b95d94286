"""Gathers, scatters and slices at indices that are computed at run time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.costs import Work
from planner.comm.halo import Halo
from planner.ir.dims import Einsum, labels_against
from planner.ir.graph import Op
from planner.ir.ops.arithmetic import COMBINERS
from planner.ir.rows import Row, RowOp, RowValues
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Indexing(RowOp):
    """The base class of ops that read or write a grid, their first input, at indices that are all within bounds.

    The values that are read or written are called the *rows*. The index tensors have the rank of the rows, and
    broadcast against them.

    Attributes:
        passed: For each dimension of the grid, the dimension of the rows that runs along it, or `None` if the next
            index tensor addresses it. `table[i, :]` for a vector `i` has `(None, 1)`.
        halo: The grid's halo, if an indexed dimension is split and strays are routed. It is set when the graph is
            given layouts, and the first input is then the block together with its halo.
    """

    passed: tuple[int | None, ...]
    halo: Halo | None = dataclasses.field(default=None, kw_only=True)
    can_split = True
    is_resizable = True

    @property
    def indexed(self) -> tuple[int, ...]:
        """The dimensions of the grid that are addressed by index tensors."""
        return tuple(dim for dim, along in enumerate(self.passed) if along is None)

    @property
    def indices(self) -> tuple[Tensor, ...]:
        """The index tensors, one for each of the `indexed` dimensions."""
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
    """`grid, *indices -> rows`: a gather. `Take((None, None))` is `grid[i, j]`."""

    kind = "take"
    absorbs_operands = True

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        """A read from a grid is scattered. One from a small table is not, since the table stays in the cache."""
        work = super().work(inputs, outputs)
        return work._replace(flops=outputs[0].local_size, scattered=work.written if self.grid_dims else 0)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        return row.read(inputs)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Take):
    """A `Take` from a table that is small enough for every device to hold all of it."""

    grid_dims = ()

    def dims(self) -> Einsum:
        shape = self.output.shape
        indices = (labels_against(index.shape, shape) for index in self.indices)
        return Einsum((self.passed, *indices), (tuple(range(len(shape))),))


@dataclass(frozen=True, eq=False, repr=False)
class Put(Indexing):
    """`grid, *indices, valid, values -> grid`: a scatter. `Put((None, None), "sum")` is `grid.at[i,
    j].add(values)`.

    Values for which `valid` is false are dropped.

    Attributes:
        how: A key of `COMBINERS`, or "set".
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
        return () if self.how == "set" else (COMBINERS[self.how],)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        raise TypeError("A put gives a grid, of which a row has no cells.")

    def __str__(self) -> str:
        return f"{super().__str__()[:-1]}; {self.how}]"


@dataclass(frozen=True, eq=False, repr=False)
class DynamicSlice(Op):
    """`buffer, *starts -> window`, as in `lax.dynamic_slice`. Only dimensions taken in full can be split."""

    kind = "dynamic_slice"

    def dims(self) -> Einsum:
        labels = labels_against(self.output.shape, self.inputs[0].shape)
        return Einsum((labels, *((),) * len(labels)), (labels,))

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        work = super().work(inputs, outputs)
        return work._replace(untouched=work.read - work.written)


@dataclass(frozen=True, eq=False, repr=False)
class DynamicUpdateSlice(Op):
    """`buffer, window, *starts -> buffer`. Only the dimensions that are updated in full can be split."""

    kind = "dynamic_update_slice"
    works_in_place = True

    def dims(self) -> Einsum:
        labels = labels_against(self.inputs[1].shape, self.output.shape)
        return Einsum((labels, labels, *((),) * len(labels)), (labels,))

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        work, window = super().work(inputs, outputs), inputs[1].local_size if inputs[1] else 0
        return work._replace(untouched=work.untouched - 2 * window * self.output.dtype.itemsize)
