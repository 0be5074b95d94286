"""The same work on slices that make up an array becomes that work on the array, which keeps its locality."""

from __future__ import annotations

from collections.abc import Sequence

from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.widening import MAX_DEPTH, NotByRows, Widening, before_barriers, put_dims, repeated, row_dims
from planner.graph import Op, Tensor


def _from_slices(builder: Builder, start: int, length: int, count: int) -> Widening:
    """Widens work on rows `start` to `start + length` of arrays that have `count`."""

    def leaf(tensor: Tensor, own: int | None) -> Tensor | None:
        if own is None:
            return tensor
        if op := builder.made_by(tensor, "move"):
            exchange, sources, _ = ops.moves(op)
            if (
                exchange.dim == own
                and exchange.segments == ((0, start, 0, length, 1, 1),)
                and sources[0].shape[own] == count
            ):
                return sources[0]
        return None

    return Widening(builder, count, leaf)


def _window(builder: Builder, tensor: Tensor, dim: int) -> tuple[int, int] | None:
    """The first row and the full count of some slice that the tensor's rows come from."""
    stack = [(tensor, dim)]
    seen: set[tuple[Tensor, int]] = set()
    while stack and len(seen) < MAX_DEPTH:
        tensor, dim = stack.pop()
        op = builder.makers.get(tensor := before_barriers(builder, tensor))
        if op is None or (tensor, dim) in seen:
            continue
        seen.add((tensor, dim))
        if op.kind == "move" and (found := ops.moves(op))[0].dim == dim:
            return found[0].segments[0].start, found[1][0].shape[dim]
        try:
            dims, _ = row_dims(op, op.outputs.index(tensor), dim)
        except NotByRows:
            continue
        stack += [(source, own) for source, own in zip(op.inputs, dims) if own is not None]
    return None


def joined(builder: Builder, pieces: Sequence[Tensor], dim: int) -> Tensor | None:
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


def put_pieces(builder: Builder, like: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Adds a put. If it and those before it cover the slices of an array, one put of the array replaces them."""
    (result,) = repeated(builder, like, inputs, [inputs[0].shape])
    return merged_puts(builder, result) or result


def merged_puts(builder: Builder, result: Tensor) -> Tensor | None:
    last = builder.makers[result]
    chain: list[tuple[tuple[int, int], Op]] = []
    grid = result
    while len(chain) < MAX_DEPTH and (op := builder.made_by(grid, "put")) and op.signature == last.signature:
        if op.inputs[1].ndim == 0 or not (window := _window(builder, op.inputs[1], 0)):
            return None
        chain.append((window, op))
        grid = op.inputs[0]
        if (covered := sum(each.inputs[-1].shape[0] for _, each in chain)) >= window[1]:
            break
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
    return repeated(builder, last, [grid, *whole], [grid.shape])[0]
