"""Widening: repeating row-wise work that was written for a chunk of rows on any other number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Op
from planner.ir.rowwise import MAX_DEPTH, NotRowWise, RowDims, before_barriers, is_unrollable, row_dims
from planner.ir.tensor import Tensor, Type
from planner.sharding.layout import Shape
from planner.sharding.scale import MAX_WIDTH, SHORT

# Chunks that are summed separately keep a float sum accurate. That matters once each cell of a grid receives more
# than this many rows on average.
CROWDED = 64


class Widening:
    """Adds the ops that compute a tensor for `count` rows, by copying those that compute it for fewer.

    `widen(tensor, dim)` returns the widened tensor, or raises `NotRowWise`. It follows the rows back until `leaf`
    supplies the widened form of some ancestor. `leaf(tensor, dim)` returns `None` to have the producer copied.

    Attributes:
        reads_a_grid: Whether the work so far includes a paint or a read of a grid that all rows share.
    """

    def __init__(self, builder: Builder, count: int, leaf: Callable[[Tensor, int | None], Tensor | None]) -> None:
        self._builder, self._count, self._leaf = builder, count, leaf
        self._done: dict[tuple[Tensor, int | None], Tensor] = {}
        self._depth = 0
        # The sizes of the largest widened tensor, and of the largest that no kernel can avoid storing.
        self._largest, self._largest_stored = 0, 0
        self.reads_a_grid = False

    def __call__(self, tensor: Tensor, dim: int | None) -> Tensor:
        """`dim` is the dimension of the rows, or `None` for a tensor that all rows share."""
        tensor = before_barriers(self._builder.producers, tensor)
        if (tensor, dim) not in self._done:
            if self._depth >= MAX_DEPTH:
                raise NotRowWise
            self._depth += 1
            try:
                self._done[tensor, dim] = self._leaf(tensor, dim) or self._copy_producer(tensor, dim)
            finally:
                self._depth -= 1
            self._largest = max(self._largest, math.prod(self.widened_shape(tensor, dim)))
        return self._done[tensor, dim]

    def operands(self, op: Op, dims: RowDims) -> list[Tensor]:
        """Widens the op's last inputs, as many as there are `dims`. For a put that leaves out the grid."""
        shares_first_input = len(dims) < len(op.inputs) or dims[:1] == [None]
        self.reads_a_grid |= isinstance(op, ops.Indexing) and shares_first_input
        operands = list(map(self, op.inputs[len(op.inputs) - len(dims) :], dims))
        if not is_unrollable(op):
            sizes = (each.size for each, dim in zip(operands, dims) if dim is not None)
            self._largest_stored = max([self._largest_stored, *sizes])
        return operands

    @property
    def is_affordable(self) -> bool:
        """Whether the widened work needs little more memory than the program does already.

        Users write chunks to save memory. A kernel saves it as well, since it holds only a few rows at a time. But
        kernels form only around paints and reads, hold only unrollable ops, and limit the width of a row.
        """
        narrow, wide = (max(self._builder.scale.largest, self._count * width) for width in (SHORT, MAX_WIDTH))
        return self._largest_stored <= narrow and self._largest <= (wide if self.reads_a_grid else narrow)

    def widened_shape(self, tensor: Tensor, dim: int | None) -> Shape:
        return tuple(self._count if other == dim else size for other, size in enumerate(tensor.shape))

    def _copy_producer(self, tensor: Tensor, dim: int | None) -> Tensor:
        builder, op = self._builder, self._builder.producers.get(tensor)
        if dim is not None and (value := builder.values.get(tensor)) is not None:
            if _varies(value, dim):
                raise NotRowWise
            # Undo the constant folding of a broadcast, so that a short piece widens to the same ops as a long one.
            dims = [each for each in range(value.ndim) if _varies(value, each)]
            core = value[tuple(slice(None) if each in dims else 0 for each in range(value.ndim))]
            return make.broadcast(builder, builder.constant(core), self.widened_shape(tensor, dim), dims)
        if op is None or op.bodies or op.effectful or op.calls_host:
            raise NotRowWise
        if isinstance(op, ops.FromHost | ops.UsersOperator):
            raise NotRowWise
        position = op.outputs.index(tensor)
        inputs, outputs = row_dims(op, position, dim)
        shapes = list(map(self.widened_shape, op.outputs, outputs))
        if not is_unrollable(op) and dim is not None:
            self._largest_stored = max(self._largest_stored, *map(math.prod, shapes))
        return repeated(builder, op, self.operands(op, inputs), shapes)[position]


def _varies(value: np.ndarray, dim: int) -> bool:
    """Whether any bit of the array changes along the dimension."""
    return value.tobytes() != value.take([0] * value.shape[dim], dim).tobytes()


def repeated(builder: Builder, op: Op, inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> Sequence[Tensor]:
    """Adds a copy of the op that has other inputs, and results of other shapes."""
    if isinstance(op, ops.Reshape):
        return [make.reshape(builder, inputs[0], shapes[0])]
    if isinstance(op, ops.Broadcast):
        return [make.broadcast(builder, inputs[0], shapes[0], op.axes)]
    return builder.add(op, inputs, [Type(shape, tensor.dtype) for shape, tensor in zip(shapes, op.outputs)])
