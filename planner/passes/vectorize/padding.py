"""Separates particles from the padding that fills up their last chunk, so that they keep their lattice."""

from __future__ import annotations

import contextlib

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.rows import RowOp
from planner.ir.rowwise import NotRowWise, origins, put_dims
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.widening import Widening


@rewrites(RowOp)  # type: ignore[type-abstract]
def trim_padding(builder: Builder, op: RowOp) -> Tensor | None:
    """`read(pad(x))[:n]` becomes `read(x)`, and a paint of `pad(x)` becomes one of `x` and one of the padding.

    Exact, up to the order of a put's terms, for row-wise work.
    """
    with contextlib.suppress(NotRowWise):
        if isinstance(op, ops.Put) and op.rows.ndim and builder.scale.is_large(op.rows.size):
            return _put_separately(builder, op)
        if isinstance(op, ops.Move) and len(op.inputs) == len(op.segments) == 1:
            return _slice_before_reading(builder, op)
    return None


def _unpadded_count(builder: Builder, tensor: Tensor, dim: int) -> int | None:
    """If the tensor's rows come from an array to which a few rows were appended, the length of that array."""
    for origin in origins(builder.producers, tensor, dim):
        if isinstance(op := origin.producer, ops.Move):
            first, size = op.segments[0], op.output.shape[op.axis]
            is_whole = first == Segment(first.source, 0, 0, op.inputs[first.source].shape[op.axis])
            if is_whole and size / 2 < first.length < size and not builder.scale.is_small(first.length):
                return first.length
    return None


class _Narrowing(Widening):
    """Repeats work for only `count` rows, from row `start` on. Whatever is not row-wise is sliced instead."""

    def __init__(self, builder: Builder, start: int, count: int) -> None:
        super().__init__(builder, count, lambda tensor, dim: tensor if dim is None else None)
        self._start = start

    def _copy_producer(self, tensor: Tensor, dim: int | None) -> Tensor:
        builder, op = self._builder, self._builder.producers.get(tensor)
        assert dim is not None
        if isinstance(op, ops.Iota) and tensor.dtype.kind == "i":
            numbers = make.iota(builder, tensor.dtype, (self._count,), 0)
            return make.apply(builder, "add", numbers, make.scalar(builder, self._start, tensor.dtype))
        if isinstance(op, ops.Move) and op.fill and op.axis == dim:
            is_all_padding = all(each.to + each.length * each.to_step <= self._start for each in op.segments)
            if is_all_padding:
                return make.broadcast(builder, op.fill, self.widened_shape(tensor, dim), ())
        if isinstance(op, RowOp):
            with contextlib.suppress(NotRowWise):
                return super()._copy_producer(tensor, dim)
        return make.sliced(builder, tensor, dim, self._start, self._count)


def _put_separately(builder: Builder, op: ops.Put) -> Tensor | None:
    dims, grid = put_dims(op), op.inputs[0]
    if dims[0] is None or (count := _unpadded_count(builder, op.indices[0], 0)) is None:
        return None
    for start, stop in ((0, count), (count, op.rows.shape[0])):
        operands = _Narrowing(builder, start, stop - start).operands(op, dims)
        (grid,) = builder.add(op, [grid, *operands], [grid.type])
    return grid


def _slice_before_reading(builder: Builder, op: ops.Move) -> Tensor | None:
    count = op.output.shape[op.axis]
    if op.segments[0] != Segment(0, 0, 0, count) or _unpadded_count(builder, op.inputs[0], op.axis) != count:
        return None
    narrow = _Narrowing(builder, 0, count)
    rows = narrow(op.inputs[0], op.axis)
    return rows if narrow.reads_a_grid else None
