"""Indices that are known while planning are static movement."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.comm.movement import Segment, tidy
from planner.ir import make, ops
from planner.ir.affine import AffineIndex, AffineIndices, Counter, Unknown, flattened
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import rewrites
from planner.sharding.scale import MAX_WIDTH, SHORT


class _Picks(NamedTuple):
    """Along grid dimension `dim`, these `segments` of `length` elements, which run along the `row_dims`."""

    dim: int
    segments: tuple[Segment, ...]
    length: int
    row_dims: tuple[int, ...]

    @property
    def inverted(self) -> list[Segment]:
        return [segment._replace(start=segment.to, to=segment.start) for segment in self.segments]


@rewrites(ops.Indexing)  # type: ignore[type-abstract]
def static_indexing(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """`x[..., (2, 0)]`, and a window at a known start, become moves, which send strips and work row by row.

    Exact if each index runs along dimensions of its own and, for a put, is valid and names no place twice.
    Among a row's components the indices may be any, as in `weights[corners, :, 0]`, if a put adds.
    """
    return _along_each(builder, op) or _among_components(builder, op)


def _among_components(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """The indexed dimensions become one, along which each row picks, or adds up what goes to each place."""
    grid, rows, sizes = op.inputs[0], op.rows, [op.inputs[0].shape[dim] for dim in op.indexed]
    passed = [(dim, along) for dim, along in enumerate(op.passed) if along is not None]
    inner = [dim for dim in range(rows.ndim) if dim not in op.passed]
    shape = [size if dim in inner else 1 for dim, size in enumerate(rows.shape)]
    if (
        max(sizes) > SHORT
        or max(math.prod(sizes), math.prod(shape)) > MAX_WIDTH
        or builder.scale.is_small(grid.size)
    ):
        return None
    if not rows.size or any(x not in builder.values or np.greater(x.shape, shape).any() for x in op.indices):
        return None
    places = np.ravel_multi_index([np.broadcast_to(builder.values[x], shape).ravel() for x in op.indices], sizes)
    grid_order, row_order = [*op.indexed, *(dim for dim, _ in passed)], [*inner, *(along for _, along in passed)]

    def flat(x: Tensor, order: Sequence[int], count: int) -> Tensor:
        return make.reshape(
            builder, make.transpose(builder, x, order), [count, *(grid.shape[d] for d, _ in passed)]
        )

    def restored(x: Tensor, order: Sequence[int], like: Tensor) -> Tensor:
        apart = make.reshape(builder, x, [like.shape[dim] for dim in order])
        return make.transpose(builder, apart, np.argsort(order).tolist())

    def picked(x: Tensor, picks: np.ndarray) -> Tensor:
        return make.move(builder, [x], 0, len(picks), [Segment(0, int(at), to, 1) for to, at in enumerate(picks)])

    cells = flat(grid, grid_order, math.prod(sizes))
    if not isinstance(op, ops.Put):
        return restored(picked(cells, places), row_order, rows)
    if op.how != "sum" or not builder.uniform_value(op.inputs[-2]):
        return None
    values, totals = flat(rows, row_order, len(places)), []
    for place in range(cells.shape[0]):
        terms = (make.sliced(builder, values, 0, at, 1) for at in np.flatnonzero(places == place).tolist())
        totals.append(
            functools.reduce(
                functools.partial(_merged, builder, how="sum"), terms, make.sliced(builder, cells, 0, place, 1)
            )
        )
    return restored(make.concatenate(builder, totals, 0), grid_order, grid)


def _along_each(builder: Builder, op: ops.Indexing) -> Tensor | None:
    grid, rows = op.inputs[0], op.rows
    found = [_known(builder, dim, index, grid.shape[dim]) for dim, index in zip(op.indexed, op.indices)]
    picks = list(filter(None, found))
    if len(picks) < len(found) or not rows.size:
        return None
    by_dim: dict[int, tuple[int, ...]] = {
        dim: (along,) for dim, along in enumerate(op.passed) if along is not None
    }
    by_dim |= {each.dim: each.row_dims for each in picks}
    order = [along for dim in range(grid.ndim) for along in by_dim[dim]]
    if len(set(order)) < len(order):
        return None
    are_components = all(grid.shape[each.dim] <= SHORT for each in picks)
    order += [dim for dim in range(rows.ndim) if dim not in order]
    if isinstance(op, ops.Put):
        distinct = all(len(_places(each)) == each.length for each in picks)
        window = tuple(math.prod(rows.shape[along] for along in by_dim[dim]) for dim in range(grid.ndim))
        worthwhile = are_components or builder.scale.is_large(rows.size)
        if not (
            distinct and worthwhile and math.prod(window) == rows.size and builder.uniform_value(op.inputs[-2])
        ):
            return None
        values = make.reshape(builder, make.transpose(builder, rows, order), window)
        return (_updated if are_components else _placed)(builder, grid, values, picks, op.how)
    if not are_components and builder.scale.is_small(rows.size):
        return None
    used = {along for own in by_dim.values() for along in own}
    shape = [rows.shape[dim] if dim in used else 1 for dim in order]
    found_rows = make.reshape(builder, _picked(builder, grid, picks), shape)
    return make.spread(builder, make.transpose(builder, found_rows, np.argsort(order).tolist()), rows.shape)


def _known(builder: Builder, dim: int, index: Tensor, extent: int) -> _Picks | None:
    row_dims = tuple(along for along, size in enumerate(index.shape) if size > 1)
    if (start := _start_of_run(builder, index)) is not None:
        return _Picks(dim, (Segment(0, start, 0, index.size),), index.size, row_dims)
    if index not in builder.values or extent > SHORT or index.size > MAX_WIDTH:
        return None
    segments = tidy([Segment(0, int(at), to, 1) for to, at in enumerate(builder.values[index].flat)])
    return _Picks(dim, segments, index.size, row_dims)


def _start_of_run(builder: Builder, index: Tensor) -> int | None:
    """The first of the indices, if they are known to count up by one."""
    if (value := builder.values.get(index)) is not None:
        return int(value.flat[0]) if value.size and (np.diff(value.ravel()) == 1).all() else None
    at = [AffineIndex.of(Counter(dim, size)) for dim, size in enumerate(index.shape)]
    try:
        offset = AffineIndices(builder).at(index, at) + flattened(at, index.shape) * -1
    except Unknown:
        return None
    return None if offset.terms else offset.constant


def _places(picks: _Picks) -> set[int] | range:
    runs = [range(segment.start, segment.start + segment.length) for segment in picks.segments]
    return runs[0] if len(runs) == 1 else {place for run in runs for place in run}


def _picked(builder: Builder, grid: Tensor, picks: Sequence[_Picks]) -> Tensor:
    for each in picks:
        grid = make.move(builder, [grid], each.dim, each.length, each.segments)
    return grid


def _merged(builder: Builder, old: Tensor, new: Tensor, how: str) -> Tensor:
    return new if how == "set" else make.apply(builder, ops.COMBINERS[how], old, new)


def _updated(builder: Builder, grid: Tensor, values: Tensor, picks: Sequence[_Picks], how: str) -> Tensor:
    """Takes the components out, changes them, and puts them back among the others."""
    if not picks:
        return _merged(builder, grid, values, how)
    first, size = picks[0], grid.shape[picks[0].dim]
    new = _updated(builder, _picked(builder, grid, [first]), values, picks[1:], how)
    kept = [Segment(0, at, at, 1) for at in range(size) if at not in _places(first)]
    return make.move(
        builder, [grid, new], first.dim, size, [*kept, *(s._replace(source=1) for s in first.inverted)]
    )


def _placed(builder: Builder, grid: Tensor, values: Tensor, picks: Sequence[_Picks], how: str) -> Tensor:
    """Pads the window out to the grid, so that it travels only one way."""
    if how == "set" and len(picks) == 1 and len(picks[0].segments) == 1:
        # This is a concatenation, in which `join_pieces` can recognise an array that is filled slice by slice.
        dim, (window,) = picks[0].dim, picks[0].inverted
        size, stop = grid.shape[dim], window.to + window.length
        kept = [Segment(0, 0, 0, window.to), Segment(0, stop, stop, size - stop)]
        return make.move(builder, [grid, values], dim, size, [*kept, window._replace(source=1)])
    inside = make.full(builder, True, Type((1,) * grid.ndim, np.dtype(bool)))
    for each in picks:
        size = grid.shape[each.dim]
        values = make.move(builder, [values], each.dim, size, each.inverted, make.scalar(builder, 0, values.dtype))
        line = Type(tuple(each.length if dim == each.dim else 1 for dim in range(grid.ndim)), inside.dtype)
        outside = make.scalar(builder, False, bool)
        covered = make.move(builder, [make.full(builder, True, line)], each.dim, size, each.inverted, outside)
        inside = make.apply(builder, "and", inside, covered)
    return make.where(builder, inside, _merged(builder, grid, values, how), grid)
