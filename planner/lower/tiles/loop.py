"""The op that loops over tiles of rows, and how its body is made from ops on whole blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.inserted import on_behalf_of, placed_like
from planner.ir.tensor import Tensor
from planner.lower.particles.region import CountOnce
from planner.lower.tiles.rows import RowSplit
from planner.sharding.layout import Layout, Split, ceil_div


class TileResult(NamedTuple):
    """How the tiles' results make up one output of a `TileLoop`.

    Attributes:
        dim: The dimension along which they are put side by side, or `None` if they all have the output's shape.
        reduction: In that case, how they are combined, such as "sum". It is empty for a grid that the body takes
            as an input and returns with one more tile painted.
    """

    dim: int | None
    reduction: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class TileLoop(Op):
    """`*rows, *grids -> *results`: runs its body on one tile of each device's rows after another.

    The body takes a mask, a tile of each of the `rows`, and the grids. It captures what all rows share, such as
    weights. The last tile ends at the block's end, so it may overlap the one before. The mask is false for rows
    that are repeated in that way, and for padding.

    Attributes:
        row_dims: For each input that has rows, their dimension.
        results: What to do with each result of the body.
        rows: The layout of the rows, as that of a vector.
        tile: The number of rows in a tile.
    """

    row_dims: tuple[int, ...]
    results: tuple[TileResult, ...]
    rows: Layout
    tile: int
    kind = "tile_loop"
    works_in_place = True

    @property
    def trips(self) -> int:
        return ceil_div(self.rows.local_size, self.tile)

    def __str__(self) -> str:
        return f"tile_loop[{self.trips} tiles of {self.tile}]"


def rows_of(op: Op, split: RowSplit) -> Layout:
    """The layout of the op's rows, as that of a vector."""
    ports = zip((*op.inputs, *op.outputs), (*split.inputs, *split.outputs))
    layout, dim = next((tensor.layout, dim) for tensor, dim in ports if dim is not None)
    return Layout.of(layout.mesh, [layout.shape[dim]], (each._replace(dim=0) for each in layout.splits_of(dim)))


def tile_loop(
    steps: Mapping[Op, RowSplit], by_rows: Mapping[Op, Sequence[Tensor]], outputs: Sequence[Tensor], tile: int
) -> list[Op]:
    """Returns a loop that computes the `outputs` by these steps, preceded by any ops that prepare its grids.

    `by_rows` has, for each step, the inputs that it takes from other steps and not from memory.
    """
    lead = next((op for op in steps if isinstance(op, ops.Dot)), next(iter(steps)))
    body = _Body(rows_of(lead, steps[lead]), tile, lead)
    for op, split in steps.items():
        body.add(op, split, by_rows[op])
    starts, preparation = [], []
    for put in (body.painted[tensor] for tensor in outputs if tensor in body.painted):
        start, partial = put.inputs[0], put.output.layout.partial
        if partial:
            count_once = CountOnce(partial, put.output.layout.reduction)
            preparation.append(on_behalf_of(put, count_once, [start], [placed_like(start, start.layout)]))
        starts.append(preparation[-1].output if partial else start)
    ports = (body.mask, *body.loaded.values(), *(body.grids[tensor] for tensor in outputs if tensor in body.grids))
    loop = TileLoop(
        row_dims=tuple(dim for _, dim in body.loaded),
        results=tuple(body.results[tensor] for tensor in outputs),
        rows=body.rows,
        tile=tile,
        bodies=(Graph(ports, tuple(body.ops), tuple(body.computed[tensor] for tensor in outputs)),),
        name="loop over tiles",
    )
    loop = loop.but(note=f"runs in {loop.trips} tiles of {tile} rows")
    return [*preparation, on_behalf_of(lead, loop, [*(tensor for tensor, _ in body.loaded), *starts], outputs)]


class _Body:
    """Collects copies of ops that work on one tile.

    A tile's tensors have layouts without padding along the rows, so no lowering masks them there. Instead, the
    operands of each op that combines rows are masked here.

    Attributes:
        mask: The body's input that says which rows count.
        loaded: Its input for each tensor that is read from memory, and the dimension of the rows in that.
        computed: The tile's counterpart of each result of the ops so far.
        results: How each of those makes up the whole tensor.
        painted: The put that defines each result that is a painted grid.
        grids: The body's input for each such grid.
    """

    def __init__(self, rows: Layout, tile: int, lead: Op) -> None:
        self.rows, self._length, self._lead = rows, tile * rows.mesh.parts(rows.axes), lead
        self._needs_mask = rows.is_padded(0) or rows.local_size % tile != 0
        layout = self._tile_layout(rows, 0)
        self.mask = Tensor(layout.shape, np.dtype(bool), layout)
        self.ops: list[Op] = []
        self.loaded: dict[tuple[Tensor, int], Tensor] = {}
        self.computed: dict[Tensor, Tensor] = {}
        self.results: dict[Tensor, TileResult] = {}
        self.painted: dict[Tensor, Op] = {}
        self.grids: dict[Tensor, Tensor] = {}

    def _tile_layout(self, layout: Layout, dim: int) -> Layout:
        shape = (*layout.shape[:dim], self._length, *layout.shape[dim + 1 :])
        splits = [
            *(each for each in layout.splits if each.dim != dim),
            Split(dim, 1, self._length, self.rows.axes),
        ]
        return Layout.of(layout.mesh, shape, splits).awaiting(layout.reduction, layout.partial)

    def _load(self, tensor: Tensor, dim: int) -> Tensor:
        return self.loaded.setdefault((tensor, dim), placed_like(tensor, self._tile_layout(tensor.layout, dim)))

    def add(self, op: Op, split: RowSplit, by_rows: Sequence[Tensor]) -> None:
        inputs = [
            tensor if dim is None else self.computed[tensor] if tensor in by_rows else self._load(tensor, dim)
            for tensor, dim in zip(op.inputs, split.inputs)
        ]
        outputs = [
            placed_like(tensor, tensor.layout if dim is None else self._tile_layout(tensor.layout, dim))
            for tensor, dim in zip(op.outputs, split.outputs)
        ]
        self.results |= {tensor: TileResult(dim) for tensor, dim in zip(op.outputs, split.outputs)}
        if isinstance(op, ops.Indexing) and self.rows.is_padded(0):
            # An index in the padding is garbage, and could name a device that does not exist.
            for i in range(1, 1 + len(op.indices)):
                inputs[i] = self._masked(inputs[i], split.inputs[i], "sum")
        if split.outputs[0] is None and isinstance(op, ops.Put):
            self.painted[op.output] = op
            inputs[0] = self.grids[op.output] = placed_like(op.output, op.inputs[0].layout)
            inputs[-2] = self._valid(inputs[-2], split.inputs[-1], inputs[-1])
            outputs = [placed_like(op.output, op.output.layout.settled)]
        elif split.outputs[0] is None:
            assert isinstance(op, ops.Reduce | ops.Dot)
            self.results[op.output] = TileResult(None, op.how)
            inputs = [self._masked(tensor, dim, op.how) for tensor, dim in zip(inputs, split.inputs)]
        self.ops.append(op.but(inputs=tuple(inputs), outputs=tuple(outputs)))
        self.computed.update(zip(op.outputs, outputs))

    def _insert(self, op: Op, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
        self.ops.append(on_behalf_of(self._lead, op, inputs, [result]))
        return result

    def _spread_mask(self, layout: Layout, dim: int) -> Tensor:
        return self._insert(ops.Broadcast((dim,)), [self.mask], placed_like(self.mask, layout))

    def _masked(self, tensor: Tensor, dim: int | None, how: str) -> Tensor:
        """The tensor with the identity of a reduction in the rows that do not count."""
        if dim is None or not self._needs_mask:
            return tensor
        identity = self._insert(ops.Identity(how), [], placed_like(tensor, tensor.layout))
        operands = [self._spread_mask(tensor.layout, dim), identity, tensor]
        return self._insert(ops.Elementwise("select_n"), operands, placed_like(tensor, tensor.layout))

    def _valid(self, valid: Tensor, dim: int | None, values: Tensor) -> Tensor:
        """A put's mask, without the rows that do not count."""
        if dim is None or not self._needs_mask:
            return valid
        shape = [self._length if each == dim else size for each, size in enumerate(valid.shape)]
        layout = Layout.of(self.rows.mesh, shape, (each for each in values.layout.splits if shape[each.dim] > 1))
        operands = [valid, self._spread_mask(layout, dim)]
        return self._insert(ops.Elementwise("and"), operands, placed_like(valid, layout))
