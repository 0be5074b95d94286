"""Turns reads and writes at indices that are known while planning into slices, pads and concatenations."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.comm.movement import Segment, canonical_segments
from planner.ir import make, ops
from planner.ir.affine import AffineIndex, AffineIndices, Counter, Unknown, flattened
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import rewrites
from planner.sharding.scale import MAX_WIDTH, SHORT


class _Selection(NamedTuple):
    """The elements that one known index picks along one dimension of the grid.

    Attributes:
        dim: That dimension of the grid.
        segments: The move that picks them.
        length: How many it picks.
        row_dims: The dimensions of the rows along which the index varies.
    """

    dim: int
    segments: tuple[Segment, ...]
    length: int
    row_dims: tuple[int, ...]

    @property
    def inverted(self) -> list[Segment]:
        """The move that puts them back."""
        return [segment._replace(start=segment.to, to=segment.start) for segment in self.segments]


@rewrites(ops.Indexing)  # type: ignore[type-abstract]
def static_indexing(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """`x[..., (2, 0)]`, and a window at a known start, become moves, which need no routing and are row-wise.

    Exact if each index varies along dimensions of its own. For a put, the indices must also be in bounds and name
    no place twice. Indices that pick among a particle's components, as in `weights[corners, :, 0]`, may be
    arbitrary for a take or for a put that adds.
    """
    return _along_separate_dims(builder, op) or _among_components(builder, op)


def _among_components(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """Handles arbitrary known indices into short dimensions.

    Those dimensions are flattened into one. A take then picks along it, and a put adds up the values for each
    place.
    """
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

    def picked(x: Tensor, positions: np.ndarray) -> Tensor:
        return make.move(
            builder, [x], 0, len(positions), [Segment(0, int(at), to, 1) for to, at in enumerate(positions)]
        )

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
                functools.partial(_combined, builder, how="sum"), terms, make.sliced(builder, cells, 0, place, 1)
            )
        )
    return restored(make.concatenate(builder, totals, 0), grid_order, grid)


def _along_separate_dims(builder: Builder, op: ops.Indexing) -> Tensor | None:
    """Handles indices that each vary along dimensions of their own, with one move for each index."""
    grid, rows = op.inputs[0], op.rows
    found = [_known_selection(builder, dim, index, grid.shape[dim]) for dim, index in zip(op.indexed, op.indices)]
    selections = list(filter(None, found))
    if len(selections) < len(found) or not rows.size:
        return None
    by_dim: dict[int, tuple[int, ...]] = {
        dim: (along,) for dim, along in enumerate(op.passed) if along is not None
    }
    by_dim |= {each.dim: each.row_dims for each in selections}
    order = [along for dim in range(grid.ndim) for along in by_dim[dim]]
    if len(set(order)) < len(order):
        return None
    are_components = all(grid.shape[each.dim] <= SHORT for each in selections)
    order += [dim for dim in range(rows.ndim) if dim not in order]
    if isinstance(op, ops.Put):
        distinct = all(len(_positions(each)) == each.length for each in selections)
        window = tuple(math.prod(rows.shape[along] for along in by_dim[dim]) for dim in range(grid.ndim))
        sets_a_run = op.how == "set" and len(selections) == 1 and not builder.scale.is_small(selections[0].length)
        worthwhile = are_components or sets_a_run or builder.scale.is_large(rows.size)
        if not (
            distinct and worthwhile and math.prod(window) == rows.size and builder.uniform_value(op.inputs[-2])
        ):
            return None
        values = make.reshape(builder, make.transpose(builder, rows, order), window)
        return (_with_components if are_components else _with_window)(builder, grid, values, selections, op.how)
    if not are_components and builder.scale.is_small(rows.size):
        return None
    used = {along for own in by_dim.values() for along in own}
    shape = [rows.shape[dim] if dim in used else 1 for dim in order]
    found_rows = make.reshape(builder, _selected(builder, grid, selections), shape)
    return make.spread(builder, make.transpose(builder, found_rows, np.argsort(order).tolist()), rows.shape)


def _known_selection(builder: Builder, dim: int, index: Tensor, extent: int) -> _Selection | None:
    """What the index picks, if it is a consecutive run, or a small constant into a short dimension."""
    row_dims = tuple(along for along, size in enumerate(index.shape) if size > 1)
    if (start := _start_of_run(builder, index)) is not None:
        return _Selection(dim, (Segment(0, start, 0, index.size),), index.size, row_dims)
    if index not in builder.values or extent > SHORT or index.size > MAX_WIDTH:
        return None
    segments = canonical_segments([Segment(0, int(at), to, 1) for to, at in enumerate(builder.values[index].flat)])
    return _Selection(dim, segments, index.size, row_dims)


def _start_of_run(builder: Builder, index: Tensor) -> int | None:
    """The first of the indices, if they are known to count up by one in row-major order."""
    if (value := builder.values.get(index)) is not None:
        return int(value.flat[0]) if value.size and (np.diff(value.ravel()) == 1).all() else None
    at = [AffineIndex.of(Counter(dim, size)) for dim, size in enumerate(index.shape)]
    try:
        offset = AffineIndices(builder).at(index, at) + flattened(at, index.shape) * -1
    except Unknown:
        return None
    return None if offset.terms else offset.constant


def _positions(selection: _Selection) -> set[int] | range:
    runs = [range(segment.start, segment.start + segment.length) for segment in selection.segments]
    return runs[0] if len(runs) == 1 else {place for run in runs for place in run}


def _selected(builder: Builder, grid: Tensor, selections: Sequence[_Selection]) -> Tensor:
    for each in selections:
        grid = make.move(builder, [grid], each.dim, each.length, each.segments)
    return grid


def _combined(builder: Builder, old: Tensor, new: Tensor, how: str) -> Tensor:
    return new if how == "set" else make.apply(builder, ops.COMBINERS[how], old, new)


def _with_components(
    builder: Builder, grid: Tensor, values: Tensor, selections: Sequence[_Selection], how: str
) -> Tensor:
    """Takes the selected components out, combines them with the values, and puts them back among the others."""
    if not selections:
        return _combined(builder, grid, values, how)
    first, size = selections[0], grid.shape[selections[0].dim]
    new = _with_components(builder, _selected(builder, grid, [first]), values, selections[1:], how)
    kept = [Segment(0, at, at, 1) for at in range(size) if at not in _positions(first)]
    return make.move(
        builder, [grid, new], first.dim, size, [*kept, *(s._replace(source=1) for s in first.inverted)]
    )


def _with_window(
    builder: Builder, grid: Tensor, values: Tensor, selections: Sequence[_Selection], how: str
) -> Tensor:
    """Writes the values into a window of the grid. Only the values are sent, and the grid stays where it is."""
    if how == "set" and len(selections) == 1 and len(selections[0].segments) == 1:
        # This is a concatenation, in which `join_pieces` can recognise an array that is filled slice by slice.
        dim, (window,) = selections[0].dim, selections[0].inverted
        size, stop = grid.shape[dim], window.to + window.length
        kept = [Segment(0, 0, 0, window.to), Segment(0, stop, stop, size - stop)]
        return make.move(builder, [grid, values], dim, size, [*kept, window._replace(source=1)])
    inside = make.full(builder, True, Type((1,) * grid.ndim, np.dtype(bool)))
    for each in selections:
        size = grid.shape[each.dim]
        values = make.move(builder, [values], each.dim, size, each.inverted, make.scalar(builder, 0, values.dtype))
        line = Type(tuple(each.length if dim == each.dim else 1 for dim in range(grid.ndim)), inside.dtype)
        outside = make.scalar(builder, False, bool)
        covered = make.move(builder, [make.full(builder, True, line)], each.dim, size, each.inverted, outside)
        inside = make.apply(builder, "and", inside, covered)
    return make.where(builder, inside, _combined(builder, grid, values, how), grid)
