"""Indexing a short dimension with constants, as in `x[..., (2, 0)]`, is static movement.

As a move it goes row by row, so it joins particle regions; as a take its operand would be stored whole.
"""

from __future__ import annotations

from typing import NamedTuple

from autopm.runtime.blocks import is_key
from autopm.tracing import ops, pointwise
from autopm.tracing.builder import Builder
from autopm.tracing.importer import expand
from planner.candidates import SHORT
from planner.graph import Tensor
from planner.layout import Shape
from planner.movement import Segment

# As many as the components of 27 corners.
MAX_CHOSEN = 81


class Picks(NamedTuple):
    """The `indices` along `dim`. With the other dimensions whole they make rows of this `shape`."""

    dim: int
    indices: tuple[int, ...]
    shape: Shape

    @property
    def is_distinct(self) -> bool:
        return len(set(self.indices)) == len(self.indices)


def chosen(builder: Builder, grid: Tensor, vectors: Tensor, access: pointwise.Access) -> Picks | None:
    if len(access.addressed) != 1 or vectors not in builder.values or is_key(grid.dtype):
        return None
    (dim,), indices, count = access.addressed, builder.values[vectors].ravel().tolist(), len(access.point_dims)
    in_place = (*range(dim), None, *range(dim + count, len(access.rows)))
    whole = (*grid.shape[:dim], 1, *grid.shape[dim + 1 :])
    if (access.row_dims, access.sizes, access.point_dims) != (in_place, whole, tuple(range(dim, dim + count))):
        return None
    few = grid.shape[dim] <= SHORT and 0 < len(indices) <= MAX_CHOSEN
    return (
        Picks(dim, tuple(indices), access.rows)
        if few and 0 <= min(indices) <= max(indices) < grid.shape[dim]
        else None
    )


def picked(builder: Builder, grid: Tensor, picks: Picks) -> Tensor:
    segments = [Segment(0, index, to, 1) for to, index in enumerate(picks.indices)]
    return ops.reshape(builder, ops.move(builder, [grid], picks.dim, len(segments), segments), picks.shape)


def updated(builder: Builder, grid: Tensor, values: Tensor, picks: Picks, how: str) -> Tensor:
    dim, indices, _ = picks
    (new,) = expand(builder, pointwise.merged, picked(builder, grid, picks), values, how=how)
    new = ops.reshape(builder, new, (*grid.shape[:dim], len(indices), *grid.shape[dim + 1 :]))
    segments = [
        Segment(1, indices.index(to), to, 1) if to in indices else Segment(0, to, to, 1)
        for to in range(grid.shape[dim])
    ]
    return ops.move(builder, [grid, new], dim, grid.shape[dim], segments)
