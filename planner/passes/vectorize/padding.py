"""Particles that were padded to whole chunks are done apart from their padding, and so keep their lattice."""

from __future__ import annotations

import contextlib

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.pieces import moves_along
from planner.passes.vectorize.widening import NotByRows, Widening, put_dims


@rewrites(RowOp)  # type: ignore[type-abstract]
def trim_padding(builder: Builder, op: RowOp) -> Tensor | None:
    """`read(pad(x))[:n]` becomes `read(x)`, and a put of `pad(x)` becomes one of `x` and one of the padding.

    Exact, up to the order of a put's terms, for work that goes row by row.
    """
    try:
        if isinstance(op, ops.Put) and op.rows.ndim and builder.scale.is_large(op.rows.size):
            return _put_apart(builder, op)
        is_slice = isinstance(op, ops.Move) and len(op.inputs) == len(op.segments) == 1
        return _sliced_first(builder, op) if isinstance(op, ops.Move) and is_slice else None
    except NotByRows:
        return None


def _unpadded(builder: Builder, tensor: Tensor, dim: int) -> int | None:
    """How many of the tensor's first rows come from an array that a few more were added to."""
    for op in moves_along(builder, tensor, dim):
        first, size = op.segments[0], op.output.shape[op.axis]
        is_whole = first == Segment(first.source, 0, 0, op.inputs[first.source].shape[op.axis])
        if is_whole and size / 2 < first.length < size and not builder.scale.is_small(first.length):
            return first.length
    return None


class _Span(Widening):
    """Does work again for `count` rows from `start` on. What does not go row by row is sliced."""

    def __init__(self, builder: Builder, start: int, count: int) -> None:
        super().__init__(builder, count, lambda tensor, dim: tensor if dim is None else None)
        self._start = start

    def _remade(self, tensor: Tensor, dim: int | None) -> Tensor:
        builder = self._builder
        assert dim is not None
        if builder.produced_by(tensor, ops.Iota) and tensor.dtype.kind == "i":
            numbers = make.iota(builder, tensor.dtype, (self._count,), 0)
            return make.apply(builder, "add", numbers, make.scalar(builder, self._start, tensor.dtype))
        pad = builder.produced_by(tensor, ops.Move)
        if (
            pad
            and pad.fill
            and pad.axis == dim
            and all(s.to + s.length * s.to_step <= self._start for s in pad.segments)
        ):
            return make.broadcast(builder, pad.fill, self._resized(tensor, dim), ())
        if isinstance(builder.producers.get(tensor), RowOp):
            with contextlib.suppress(NotByRows):
                return super()._remade(tensor, dim)
        return make.sliced(builder, tensor, dim, self._start, self._count)


def _put_apart(builder: Builder, op: ops.Put) -> Tensor | None:
    dims, grid = put_dims(op), op.inputs[0]
    if dims[0] is None or (count := _unpadded(builder, op.indices[0], 0)) is None:
        return None
    for start, stop in ((0, count), (count, op.rows.shape[0])):
        (grid,) = builder.add(op, [grid, *_Span(builder, start, stop - start).operands(op, dims)], [grid.type])
    return grid


def _sliced_first(builder: Builder, op: ops.Move) -> Tensor | None:
    count = op.output.shape[op.axis]
    if op.segments[0] != Segment(0, 0, 0, count) or _unpadded(builder, op.inputs[0], op.axis) != count:
        return None
    span = _Span(builder, 0, count)
    rows = span(op.inputs[0], op.axis)
    return rows if span.reads_a_grid else None
