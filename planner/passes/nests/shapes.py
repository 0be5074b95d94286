"""Finds the rows in a tensor's shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from planner.sharding.layout import Shape
from planner.sharding.scale import SHORT, long_dims

# A first dimension holds the rows if it is this long, and no other is this many times as long.
MIN_ROWS = 32


class RowRun(NamedTuple):
    """Adjacent dimensions that number the rows. A flat `(rows * k,)` has `extra = k` elements for each."""

    start: int
    stop: int
    extra: int

    def inner(self, shape: Sequence[int]) -> Shape:
        """The shape of one row."""
        return (*shape[: self.start], self.extra, *shape[self.stop :])


def row_run(shape: Sequence[int], rows: int) -> RowRun | None:
    """The first dimensions that have this many elements together, or else the fewest that have a multiple."""
    spans = ((start, stop) for start in range(len(shape) + 1) for stop in range(start, len(shape) + 1))
    sizes = {(start, stop): math.prod(shape[start:stop]) for start, stop in spans}
    runs = [RowRun(*span, size // rows) for span, size in sizes.items() if size % rows == 0]
    return min(runs, key=lambda run: (run.extra > 1, run.stop - run.start), default=None)


def long_size(shape: Sequence[int]) -> int:
    """The number of rows that a shape suggests by itself."""
    return math.prod(shape[dim] for dim in long_dims(shape))


def is_grid(shape: Sequence[int]) -> bool:
    """Whether a shape has three long dimensions of similar sizes."""
    long = [size for size in shape if size > SHORT]
    return len(long) == 3 and max(long) <= 8 * min(long)


def rows_of_list(shape: Sequence[int], entries: int) -> int | None:
    """The number of rows, if indices of this shape into a table of `entries` list several for each row.

    A row usually has an entry itself, and a table may have one more that stands for no particle. Otherwise the
    rows are a lattice of cells, or the first dimension unless that is very short.
    """
    shape = [size for size in shape if size > 1]
    if len(shape) < 2:
        return None
    second, longest = sorted(shape)[-2:]
    for rows in (entries, entries - 1):
        is_side_of_grid = len(shape) > 2 and rows <= longest <= 2 * second
        if rows > SHORT and (run := row_run(shape, rows)) and run.extra == 1 and not is_side_of_grid:
            return rows
    is_lattice = len(shape) > 3 and max(shape[:3]) <= 2 * min(shape[:3])
    if is_lattice or (len(shape) == 3 and longest <= 2 * second):
        rows = math.prod(shape[:3])
    else:
        rows = shape[0] if shape[0] >= MIN_ROWS and longest <= MIN_ROWS * shape[0] else longest
    return rows if rows <= 64 * entries else None
