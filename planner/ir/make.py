"""Shorthands that add the basic ops to a builder, and work out the types of their results.

For example, `make.transpose(builder, x, (1, 0))` returns the transposed tensor. An op that would change nothing is
not added, and its operand is returned instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from planner.comm.movement import Segment, canonical_segments
from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor, Type
from planner.sharding.layout import Shape

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def apply(builder: Builder, function: str, *operands: Tensor, dtype: Any = None) -> Tensor:
    """Applies an elementwise function. Without a `dtype`, the result has the last operand's, or is boolean."""
    if dtype is None:
        dtype = np.dtype(bool) if function in _COMPARISONS else operands[-1].dtype
    shape = np.broadcast_shapes(*(tensor.shape for tensor in operands))
    return builder.add(ops.Elementwise(function), operands, [Type(shape, dtype)])[0]


def convert(builder: Builder, x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else apply(builder, "convert_element_type", x, dtype=np.dtype(dtype))


def scalar(builder: Builder, value: Any, dtype: Any) -> Tensor:
    return builder.constant(np.asarray(value, dtype))


def full(builder: Builder, value: Any, kind: Type) -> Tensor:
    return broadcast(builder, scalar(builder, value, kind.dtype), kind.shape, ())


def scaled(builder: Builder, x: Tensor, factor: Any) -> Tensor:
    return x if factor == 1 else apply(builder, "mul", x, scalar(builder, factor, x.dtype))


def where(builder: Builder, mask: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    shape = np.broadcast_shapes(mask.shape, x.shape, otherwise.shape)
    return apply(builder, "select_n", *(spread(builder, each, shape) for each in (mask, otherwise, x)))


def iota(builder: Builder, dtype: Any, shape: Shape, dim: int) -> Tensor:
    """A tensor of this shape whose elements are their indices along `dim`."""
    (line,) = builder.add(ops.Iota(), [], [Type((shape[dim],), np.dtype(dtype))])
    return broadcast(builder, line, shape, [dim])


def reshape(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(map(int, shape))
    return x if x.shape == shape else builder.add(ops.Reshape(), [x], [Type(shape, x.dtype)])[0]


def broadcast(builder: Builder, x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """Broadcasts so that dimension i of `x` becomes dimension `axes[i]`. The axes must be in increasing order."""
    if x.size == math.prod(shape) and x.size:
        return reshape(builder, x, shape)
    return builder.add(ops.Broadcast(tuple(axes)), [x], [Type(shape, x.dtype)])[0]


def spread(builder: Builder, x: Tensor, shape: Shape) -> Tensor:
    """Broadcasts a scalar, or a tensor of the same rank, to `shape`."""
    return x if x.shape == shape else broadcast(builder, x, shape, range(x.ndim))


def transpose(builder: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    order = tuple(map(int, order))
    if order == tuple(range(x.ndim)):
        return x
    return builder.add(ops.Transpose(order), [x], [Type(tuple(x.shape[dim] for dim in order), x.dtype)])[0]


def reduce(builder: Builder, x: Tensor, axes: Sequence[int], how: str) -> Tensor:
    shape = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
    return builder.add(ops.Reduce(how, tuple(axes)), [x], [Type(shape, x.dtype)])[0] if axes else x


def take(
    builder: Builder, grid: Tensor, indices: Sequence[Tensor], passed: Sequence[int | None], rows: Shape
) -> Tensor:
    """Reads the grid at in-bounds indices, into a result of shape `rows`. `ops.Indexing` explains `passed`."""
    op = ops.Lookup if builder.scale.is_small(grid.size) else ops.Take
    return builder.add(op(tuple(passed)), [grid, *indices], [Type(rows, grid.dtype)])[0]


def fft(builder: Builder, x: Tensor, transform: str, axes: Sequence[int], result: Type) -> Tensor:
    """An FFT along these axes. Their order matters only in that a real FFT halves the last of them."""
    axes = (*sorted(axes[:-1]), axes[-1]) if transform in ("rfft", "irfft") else tuple(sorted(axes))
    with builder.at(builder.place._replace(name=transform)):
        return builder.add(ops.Fft(transform, axes), [x], [result])[0]


def move(
    builder: Builder,
    sources: Sequence[Tensor],
    dim: int,
    size: int,
    segments: Sequence[Segment],
    fill: Tensor | None = None,
) -> Tensor:
    """Copies segments of the sources into a tensor that has `size` elements along `dim`.

    Places that no segment covers get the scalar `fill`.
    """
    shape = tuple(size if other == dim else extent for other, extent in enumerate(sources[0].shape))
    result, segments = Type(shape, sources[0].dtype), canonical_segments(segments)
    if sum(segment.length for segment in segments) == size:
        fill = None
    if not segments:
        return broadcast(builder, fill, shape, ()) if fill else builder.add(ops.Empty(), [], [result])[0]
    used = list(dict.fromkeys(sources[segment.source] for segment in segments))
    segments = canonical_segments(
        [segment._replace(source=used.index(sources[segment.source])) for segment in segments]
    )
    if used[0].shape == shape and segments == (Segment(0, 0, 0, size),):
        return used[0]
    return builder.add(ops.Move(dim, segments), [*used, *([fill] if fill else [])], [result])[0]


def sliced(builder: Builder, x: Tensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    return move(builder, [x], dim, int(length), [Segment(0, int(start), 0, int(length), int(step))])


def concatenate(builder: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    segments, size = [], 0
    for i, part in enumerate(parts):
        segments.append(Segment(i, 0, size, part.shape[dim]))
        size += part.shape[dim]
    return move(builder, parts, dim, size, segments)


def padded(builder: Builder, x: Tensor, fill: Tensor, dim: int, low: int, size: int, spacing: int = 1) -> Tensor:
    """Places `x` at index `low` of a dimension of `size`, with its elements `spacing` apart. The rest is `fill`.

    Elements that fall outside are cut off, so `low` may be negative.
    """
    segment = Segment(0, 0, int(low), x.shape[dim], 1, int(spacing)).landing_in(0, size)
    return move(builder, [x], dim, size, [segment], fill)


def _starts(builder: Builder, stack: Tensor, index: Tensor, dim: int) -> list[Tensor]:
    return [index if each == dim else scalar(builder, 0, index.dtype) for each in range(stack.ndim)]


def element(builder: Builder, stack: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """`stack[index]` along `dim`, for a computed scalar index. That dimension cannot be sharded."""
    before, after = stack.shape[:dim], stack.shape[dim + 1 :]
    window = Type((*before, 1, *after), stack.dtype)
    (found,) = builder.add(ops.DynamicSlice(), [stack, *_starts(builder, stack, index, dim)], [window])
    return reshape(builder, found, (*before, *after))


def with_element(builder: Builder, stack: Tensor, x: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """`stack.at[index].set(x)` along `dim`, for a computed scalar index."""
    window = reshape(builder, x, (*x.shape[:dim], 1, *x.shape[dim:]))
    return builder.add(
        ops.DynamicUpdateSlice(), [stack, window, *_starts(builder, stack, index, dim)], [stack.type]
    )[0]
