"""Work that goes row by row can be done again at any number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, Type
from planner.sharding.layout import Shape
from planner.sharding.scale import MAX_WIDTH, SHORT

# Rows are followed back through at most this many ops in a line.
MAX_DEPTH = 200

Dims = Sequence[int | None]


class NotByRows(Exception):
    pass


class Widening:
    """Repeats row-by-row ops on `count` rows. `leaf` gives a tensor's full form, or `None` to look further."""

    def __init__(self, builder: Builder, count: int, leaf: Callable[[Tensor, int | None], Tensor | None]) -> None:
        self._builder, self._count, self._leaf = builder, count, leaf
        self._done: dict[tuple[Tensor, int | None], Tensor] = {}
        self._depth, self._largest, self._stored, self.reads_a_grid = 0, 0, 0, False

    def __call__(self, tensor: Tensor, dim: int | None) -> Tensor:
        """`dim` is the dimension of the rows, or `None` for a tensor that all rows share."""
        tensor = before_barriers(self._builder, tensor)
        if (tensor, dim) not in self._done:
            if self._depth >= MAX_DEPTH:
                raise NotByRows
            self._depth += 1
            try:
                self._done[tensor, dim] = self._leaf(tensor, dim) or self._remade(tensor, dim)
            finally:
                self._depth -= 1
            self._largest = max(self._largest, math.prod(self._resized(tensor, dim)))
        return self._done[tensor, dim]

    def operands(self, op: Op, dims: Dims) -> list[Tensor]:
        """The op's last inputs, as many as there are `dims`."""
        reads_a_grid = len(dims) < len(op.inputs) or dims[:1] == [None]
        self.reads_a_grid |= isinstance(op, ops.Indexing) and reads_a_grid
        operands = list(map(self, op.inputs[len(op.inputs) - len(dims) :], dims))
        if not (isinstance(op, RowOp) and op.can_unroll):
            self._stored = max(
                [self._stored, *(each.size for each, dim in zip(operands, dims) if dim is not None)]
            )
        return operands

    @property
    def is_affordable(self) -> bool:
        """Chunks save memory. A region's tiles save it too, for the ops that it can unroll, up to its width."""
        narrow, wide = (max(self._builder.scale.largest, self._count * width) for width in (SHORT, MAX_WIDTH))
        return self._stored <= narrow and self._largest <= (wide if self.reads_a_grid else narrow)

    def _resized(self, tensor: Tensor, dim: int | None) -> Shape:
        return tuple(self._count if other == dim else size for other, size in enumerate(tensor.shape))

    def _remade(self, tensor: Tensor, dim: int | None) -> Tensor:
        builder, op = self._builder, self._builder.producers.get(tensor)
        if dim is not None and (value := builder.values.get(tensor)) is not None:
            if value.tobytes() != value.take([0] * value.shape[dim], dim).tobytes():
                raise NotByRows
            # Undo the folding of a broadcast, so that a short piece comes out as a long one does.
            dims = [
                d for d in range(value.ndim) if value.tobytes() != value.take([0] * value.shape[d], d).tobytes()
            ]
            core = value[tuple(slice(None) if d in dims else 0 for d in range(value.ndim))]
            return make.broadcast(builder, builder.constant(core), self._resized(tensor, dim), dims)
        if (
            op is None
            or op.bodies
            or op.effectful
            or op.calls_host
            or isinstance(op, ops.FromHost | ops.UsersOperator)
        ):
            raise NotByRows
        position = op.outputs.index(tensor)
        inputs, outputs = row_dims(op, position, dim)
        shapes = list(map(self._resized, op.outputs, outputs))
        if not (isinstance(op, RowOp) and op.can_unroll) and dim is not None:
            self._stored = max(self._stored, *map(math.prod, shapes))
        return repeated(builder, op, self.operands(op, inputs), shapes)[position]


def before_barriers(builder: Builder, tensor: Tensor) -> Tensor:
    """A checkpoint around a chunk has no more to do: a region computes again what is too wide to keep."""
    while op := builder.produced_by(tensor, ops.Barrier):
        tensor = op.inputs[op.outputs.index(tensor)]
    return tensor


def repeated(builder: Builder, op: Op, inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> Sequence[Tensor]:
    """The op again, on other inputs and with results of other shapes."""
    if isinstance(op, ops.Reshape):
        return [make.reshape(builder, inputs[0], shapes[0])]
    if isinstance(op, ops.Broadcast):
        return [make.broadcast(builder, inputs[0], shapes[0], op.axes)]
    return builder.add(op, inputs, [Type(shape, tensor.dtype) for shape, tensor in zip(shapes, op.outputs)])


def row_dims(op: Op, position: int, dim: int | None) -> tuple[Dims, Dims]:
    """Where each input and each output has the rows that output `position` has along `dim`."""
    if dim is None:
        return [None] * len(op.inputs), [None] * len(op.outputs)
    if isinstance(op, ops.Reshape):
        source, result = op.inputs[0].shape, op.output.shape
        before = [size for size in result[:dim] if size != 1]
        for own, size in enumerate(source):
            if size == result[dim] and [size for size in source[:own] if size != 1] == before:
                return [own], [dim]
    elif isinstance(op, ops.Indexing):
        along = op.passed[dim] if isinstance(op, ops.Put) else dim
        if along is not None:
            in_grid = op.passed.index(along) if along in op.passed else None
            return [in_grid, *_per_row_dims(op, along, op.output.shape[dim])], [dim]
    elif op.is_resizable and (einsum := op.einsum):
        label = einsum.outputs[position][dim]
        if label is not None and label not in einsum.blocked and all(label in o for o in einsum.outputs):
            return dims_of(label, einsum.inputs), dims_of(label, einsum.outputs)
    raise NotByRows


def dims_of(label: object, tensors: Sequence[Sequence[object]]) -> Dims:
    return [labels.index(label) if label in labels else None for labels in tensors]


def put_dims(op: ops.Put, dim: int = 0) -> Dims:
    """For the indices, mask and values of a put whose rows all go to one grid."""
    rows = op.inputs[-1].shape
    if dim >= len(rows) or dim in op.passed or op.how == "set":
        raise NotByRows
    return _per_row_dims(op, dim, rows[dim])


def _per_row_dims(op: Op, dim: int, size: int) -> Dims:
    return [dim if tensor.shape[dim] == size else None for tensor in op.inputs[1:]]
