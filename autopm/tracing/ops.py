"""Constructors of the basic ops. Each gives the simplest form that it can see, often no op at all."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autopm.rules.registry import Type
from autopm.tracing.builder import Builder
from planner.graph import Op, Tensor
from planner.layout import Shape
from planner.movement import Move, Segment, compose, tidy
from planner.signature import Einsum, Reshape


def reshape(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    result = Type(tuple(map(int, shape)), x.dtype)
    if earlier := builder.made_by(x, "reshape"):
        (x,) = earlier.inputs
    if x.shape == result.shape:
        return x
    if (spread := builder.made_by(x, "broadcast")) and spread.inputs[0].size == 1:
        return broadcast(builder, reshape(builder, spread.inputs[0], ()), result.shape, ())
    folded = builder.folded(lambda value: value.reshape(result.shape), [x], result)
    return folded or builder.add("reshape", [x], [result], Reshape())[0]


def broadcast(builder: Builder, x: Tensor, shape: Shape, dims: Sequence[int]) -> Tensor:
    """Dimension i of `x` becomes dimension `dims[i]`; `dims` rises."""
    if x.size == math.prod(shape) and x.size:
        return reshape(builder, x, shape)
    if earlier := builder.made_by(x, "broadcast"):
        x, dims = earlier.inputs[0], [dims[dim] for dim in earlier.params["dims"]]
    result = Type(shape, x.dtype)
    spaced = [x.shape[dims.index(dim)] if dim in dims else 1 for dim in range(len(shape))]
    labels = tuple(dim if size == shape[dim] else None for dim, size in zip(dims, x.shape))
    signature = Einsum((labels,), (tuple(range(len(shape))),))
    folded = builder.folded(lambda value: value.reshape(spaced), [x], result)
    return folded or builder.add("broadcast", [x], [result], signature, {"dims": tuple(dims)})[0]


def transpose(builder: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    if earlier := builder.made_by(x, "transpose"):
        x, order = earlier.inputs[0], [earlier.params["order"][dim] for dim in order]
    order = tuple(map(int, order))
    if order == tuple(range(x.ndim)):
        return x
    result = Type(tuple(x.shape[dim] for dim in order), x.dtype)
    signature = Einsum((tuple(range(x.ndim)),), (order,))
    folded = builder.folded(lambda value: value.transpose(order), [x], result)
    return folded or builder.add("transpose", [x], [result], signature, {"order": order})[0]


def reduce(builder: Builder, x: Tensor, dims: Sequence[int], how: str) -> Tensor:
    if not dims:
        return x
    kept = tuple(dim for dim in range(x.ndim) if dim not in dims)
    signature = Einsum((tuple(range(x.ndim)),), (kept,), how)
    result = Type(tuple(x.shape[dim] for dim in kept), x.dtype)
    return builder.add("reduce", [x], [result], signature, {"how": how, "dims": tuple(dims)})[0]


def moves(op: Op) -> tuple[Move, list[Tensor], Tensor | None]:
    """A move op's exchange, its sources and its fill."""
    assert isinstance(op.signature, Einsum) and isinstance(op.signature.exchange, Move)
    sources = [tensor for tensor in op.inputs if tensor.ndim]
    return op.signature.exchange, sources, op.inputs[-1] if len(sources) < len(op.inputs) else None


def move(
    builder: Builder,
    sources: Sequence[Tensor],
    dim: int,
    size: int,
    segments: Sequence[Segment],
    fill: Tensor | None = None,
) -> Tensor:
    """Rearranges along `dim`. Moves of moves become one, so that a roll sends only strips."""
    shape = tuple(size if other == dim else extent for other, extent in enumerate(sources[0].shape))
    result = Type(shape, sources[0].dtype)
    segments = tidy(segments)
    if sum(segment.length for segment in segments) == size:
        fill = None
    if not segments:
        return broadcast(builder, fill, shape, ()) if fill else builder.add("empty", [], [result], None)[0]
    sources, segments = _seen_through(builder, sources, dim, segments)
    if len(sources) == 1 and sources[0].shape == shape and segments == (Segment(0, 0, 0, size),):
        return sources[0]
    inputs = [*sources, *([fill] if fill else [])]
    if folded := builder.folded(lambda *values: moved_values(values, dim, shape, segments), inputs, result):
        return folded
    if not fill and (swapped := _swapped(builder, sources, dim, size, segments)):
        return swapped
    labels = tuple(range(len(shape)))
    signature = Einsum(tuple(labels[: t.ndim] for t in inputs), (labels,), "", (dim,), Move(dim, segments))
    return builder.add("move", inputs, [result], signature)[0]


def _seen_through(
    builder: Builder, sources: Sequence[Tensor], dim: int, segments: Sequence[Segment]
) -> tuple[list[Tensor], tuple[Segment, ...]]:
    numbers: dict[Tensor, int] = {}
    direct = []
    for segment in segments:
        pieces, origins = [segment], sources
        if earlier := builder.made_by(sources[segment.source], "move"):
            exchange, inner, _ = moves(earlier)
            if exchange.dim == dim and all(each.to_step == 1 for each in exchange.segments):
                through = [piece for piece in compose(segment, exchange.segments) if piece.length]
                if sum(piece.length for piece in through) == segment.length:
                    pieces, origins = through, inner
        direct += [
            piece._replace(source=numbers.setdefault(origins[piece.source], len(numbers))) for piece in pieces
        ]
    return list(numbers), tidy(direct)


def _swapped(
    builder: Builder, sources: Sequence[Tensor], dim: int, size: int, segments: Sequence[Segment]
) -> Tensor | None:
    """Moves along different dimensions commute. In rising order, those along the same one meet."""
    if len(sources) != 1 or not (earlier := builder.made_by(sources[0], "move")):
        return None
    exchange, inner, fill = moves(earlier)
    if fill or len(inner) != 1 or exchange.dim <= dim:
        return None
    first = move(builder, inner, dim, size, segments)
    return move(builder, [first], exchange.dim, earlier.output.shape[exchange.dim], exchange.segments)


def moved_values(values: Sequence[np.ndarray], dim: int, shape: Shape, segments: Sequence[Segment]) -> np.ndarray:
    result = np.full(shape, 0 if values[-1].ndim else values[-1], values[0].dtype)
    for source, start, to, length, step, to_step in segments:
        strip = values[source].take(start + step * np.arange(length), dim)
        result[(slice(None),) * dim + (to + to_step * np.arange(length),)] = strip
    return result


def sliced(builder: Builder, x: Tensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    return move(builder, [x], dim, int(length), [Segment(0, int(start), 0, int(length), int(step))])


def concatenate(builder: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    segments, size = [], 0
    for i, part in enumerate(parts):
        segments.append(Segment(i, 0, size, part.shape[dim]))
        size += part.shape[dim]
    return move(builder, parts, dim, size, segments)


def padded(builder: Builder, x: Tensor, fill: Tensor, dim: int, low: int, size: int, spacing: int = 1) -> Tensor:
    """`x` from index `low` on, which may be negative, in a dimension of `size`."""
    segment = Segment(0, 0, int(low), x.shape[dim], 1, int(spacing)).landing_in(0, size)
    return move(builder, [x], dim, size, [segment], fill)
