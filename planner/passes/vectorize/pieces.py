"""The same work on slices that make up an array becomes that work on the array, which keeps its locality."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planner.comm.movement import Segment
from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.widening import MAX_DEPTH, NotByRows, Widening, before_barriers, put_dims, row_dims


@rewrites(RowOp)  # type: ignore[type-abstract]
def join_pieces(builder: Builder, op: RowOp) -> Tensor | None:
    """`concatenate([f(x[:5]), f(x[5:])])` becomes `f(x)`, and puts of the slices of an array become one put.

    Exact, up to the order of a put's terms, if `f` works row by row and the slices cover the array once.
    """
    if isinstance(op, ops.Move) and len(op.segments) > 1 and (pieces := op.pieces):
        return _joined(builder, pieces, op.axis)
    return _merged_puts(builder, op) if isinstance(op, ops.Put) else None


def _from_slices(builder: Builder, start: int, length: int, count: int) -> Widening:
    """Widens work on rows `start` to `start + length` of arrays that have `count`."""

    def leaf(tensor: Tensor, own: int | None) -> Tensor | None:
        if own is None:
            return tensor
        op = builder.produced_by(tensor, ops.Move)
        is_slice = op and (op.axis, op.segments) == (own, (Segment(0, start, 0, length),)) and not op.fill
        return op.inputs[0] if op and is_slice and op.inputs[0].shape[own] == count else None

    return Widening(builder, count, leaf)


def _window(builder: Builder, tensor: Tensor, dim: int) -> tuple[int, int] | None:
    """The first row and the full count of some slice that the tensor's rows come from."""
    return next(
        ((op.segments[0].start, op.inputs[0].shape[op.axis]) for op in moves_along(builder, tensor, dim)), None
    )


def moves_along(builder: Builder, tensor: Tensor, dim: int) -> Iterator[ops.Move]:
    """The nearest slices, pads and concatenations that the tensor's rows come from."""
    stack = [(tensor, dim)]
    seen: set[tuple[Tensor, int]] = set()
    while stack and len(seen) < MAX_DEPTH:
        tensor, dim = stack.pop()
        op = builder.producers.get(tensor := before_barriers(builder, tensor))
        if op is None or (tensor, dim) in seen:
            continue
        seen.add((tensor, dim))
        if isinstance(op, ops.Move) and op.axis == dim:
            yield op
            continue
        try:
            dims, _ = row_dims(op, op.outputs.index(tensor), dim)
        except NotByRows:
            continue
        stack += [(source, own) for source, own in zip(op.inputs, dims) if own is not None]


def _joined(builder: Builder, pieces: Sequence[Tensor], dim: int) -> Tensor | None:
    """The concatenation of pieces that are the same work on consecutive slices, as that work on the whole."""
    count, start, wholes = sum(piece.shape[dim] for piece in pieces), 0, set()
    if builder.scale.is_small(count) or not _window(builder, pieces[0], dim):
        return None
    try:
        for piece in (piece for piece in pieces if piece.size):
            widen = _from_slices(builder, start, piece.shape[dim], count)
            wholes.add(widen(piece, dim))
            if not widen.is_affordable:
                return None
            start += piece.shape[dim]
    except NotByRows:
        return None
    return wholes.pop() if len(wholes) == 1 else None


def _merged_puts(builder: Builder, last: ops.Put) -> Tensor | None:
    """If a put and those before it cover the slices of an array, one put of the array replaces them."""
    chain: list[tuple[tuple[int, int], ops.Put]] = []
    op: ops.Put | None = last
    while op and len(chain) < MAX_DEPTH and op.attributes == last.attributes:
        if op.inputs[1].ndim == 0 or not (window := _window(builder, op.inputs[1], 0)):
            return None
        chain.append((window, op))
        grid = op.inputs[0]
        if (covered := sum(each.inputs[-1].shape[0] for _, each in chain)) >= window[1]:
            break
        op = builder.produced_by(grid, ops.Put)
    else:
        return None
    try:
        wholes: dict[tuple[Tensor, ...], list[tuple[int, int]]] = {}
        for (start, count), op in chain:
            widen = _from_slices(builder, start, length := op.inputs[-1].shape[0], count)
            wholes.setdefault(tuple(widen.operands(op, put_dims(op))), []).append((start, start + length))
            if not widen.is_affordable:
                return None
    except NotByRows:
        return None
    if len(wholes) != 1 or len(chain) < 2:
        return None
    ((whole, spans),) = wholes.items()
    starts, stops = zip(*sorted(spans))
    if (*starts, covered) != (0, *stops) or covered != whole[-1].shape[0]:
        return None
    return builder.add(last, [grid, *whole], [grid.type])[0]
