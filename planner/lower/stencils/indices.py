"""Where a stencil reads a tensor, as a function of the cell that it computes.

Every tensor counts as periodic, so a roll is a plain shift of an index. Slices, pads and concatenations are shifts
that hold for an interval of cells, and restriction and prolongation multiply and divide an index.

`planner/ir/affine.py` has another job. It finds out which values an integer array holds, as sums over several
counters. An index here follows one coordinate, but may be divided and wraps around, which no affine form does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planner.comm.movement import Segment
from planner.sharding.layout import Shape, ceil_div
from planner.sharding.scale import SHORT

# A stencil reaches at most this many cells from its centre in one op.
MAX_REACH = 8
# The components of a cell are unrolled, so there may be at most this many.
MAX_COMPONENTS = 64


class NotAStencil(Exception):
    """The cells that an op reads are not a fixed neighbourhood of the cell that it computes."""


class Index(NamedTuple):
    """`(scale * i + offset) // divisor`, modulo the size of the dimension that it indexes.

    Attributes:
        axis: Which of the computed cell's coordinates `i` is.
        start: The first `i` for which the value is used.
        stop: One more than the last such `i`.
    """

    axis: int
    start: int
    stop: int
    scale: int = 1
    offset: int = 0
    divisor: int = 1

    def at(self, i: int) -> int:
        """The value for one `i`, before it is wrapped around."""
        return (self.scale * i + self.offset) // self.divisor

    def first_reaching(self, value: int) -> int:
        """The least `i` for which `at(i) >= value`."""
        return ceil_div(value * self.divisor - self.offset, self.scale)

    def wraps(self, size: int) -> bool:
        return self.at(self.start) < 0 or self.at(self.stop - 1) >= size

    @property
    def formula(self) -> tuple[int, int, int, int]:
        """All but the interval in which it is used."""
        return self.axis, self.scale, self.offset, self.divisor


# For each dimension of a tensor, a fixed index or one that follows the cell.
Element = tuple[int | Index, ...]


@functools.lru_cache(1024)
def spatial_dims(shape: Shape) -> tuple[int, ...]:
    """The dimensions that a stencil loops over. The others are the short ones, a cell's *components*."""
    longest = max(shape, default=0)
    dims = tuple(dim for dim, size in enumerate(shape) if size > 1 and (size > SHORT or 2 * size > longest))
    if math.prod(shape) > MAX_COMPONENTS * math.prod(shape[dim] for dim in dims):
        return tuple(dim for dim, size in enumerate(shape) if size > 1)
    return dims


def canonical(index: Index, size: int) -> int | Index:
    """The same index into a dimension of this size, in lowest terms and with the offset nearest to zero."""
    common = math.gcd(index.scale, index.divisor)
    scale, offset, divisor = index.scale // common, index.offset // common, index.divisor // common
    # An index for a single cell stays symbolic: the slice of an edge is then a neighbour like any other.
    if (size == 1 or (divisor == 1 and scale % size == 0)) and index.stop - index.start > 1:
        return offset % size
    period = size * divisor
    return index._replace(scale=scale, offset=(offset + period // 2) % period - period // 2, divisor=divisor)


def fixed(index: int | Index, size: int) -> int | Index:
    """The index as a number, if it has only one value."""
    if isinstance(index, Index) and index.at(index.start) == index.at(index.stop - 1):
        return index.at(index.start) % size
    return index


class Condition(NamedTuple):
    """The cell's coordinate `axis` is in `range(start, stop)`, and `multiple` is a multiple of `modulus`."""

    axis: int
    start: int
    stop: int
    multiple: Index | None = None
    modulus: int = 1


class Piece(NamedTuple):
    """Under any of the `conditions`, a move reads its source number `source` at `position`."""

    source: int
    position: int | Index
    conditions: tuple[Condition, ...]


def pieces_of_move(
    index: int | Index, size: int, segments: Sequence[Segment], source_sizes: Sequence[int]
) -> tuple[list[Piece], bool]:
    """Where a move into a dimension of `size` finds the element at `index`, and whether it finds one for every
    cell.

    The two segments of a roll give one piece, since they are the same shift of a periodic source.
    """
    if isinstance(index, int):
        found = [Piece(each.source, i, ()) for each in segments if (i := _source_of(each, index)) is not None]
        return found, bool(found)
    laps = range(index.at(index.start) // size, index.at(index.stop - 1) // size + 1)
    parts = _by_value(index, size, segments) if len(laps) > 3 else _by_interval(index, size, segments, laps)
    alike: dict[tuple[int, object], list[tuple[int | Index, Condition]]] = {}
    for source, at, condition in parts:
        at = at if isinstance(at, int) else canonical(at, source_sizes[source])
        alike.setdefault((source, at if isinstance(at, int) else at.formula), []).append((at, condition))
    pieces, covered = [], 0
    for (source, _), own in alike.items():
        at, conditions = own[0][0], tuple(condition for _, condition in own)
        if isinstance(at, Index):
            at = at._replace(
                start=min(each.start for each in conditions), stop=max(each.stop for each in conditions)
            )
        pieces.append(Piece(source, at, conditions))
        covered += sum(each.stop - each.start for each in conditions if each.multiple is None)
    return pieces, covered == index.stop - index.start or sum(each.length for each in segments) == size


def _source_of(segment: Segment, position: int) -> int | None:
    count, rest = divmod(position - segment.to, segment.to_step)
    return segment.start + count * segment.step if not rest and 0 <= count < segment.length else None


_Parts = Iterator[tuple[int, int | Index, Condition]]


def _by_value(index: Index, size: int, segments: Sequence[Segment]) -> _Parts:
    """For an index that runs through a short dimension again and again, as `i % 2` does."""
    if size > MAX_COMPONENTS:
        raise NotAStencil
    for value in range(size):
        distance = index._replace(offset=index.offset - value * index.divisor)
        for each in segments:
            if (at := _source_of(each, value)) is not None:
                yield each.source, at, Condition(index.axis, index.start, index.stop, distance, size)


def _by_interval(index: Index, size: int, segments: Sequence[Segment], laps: range) -> _Parts:
    forward = [part for each in segments for part in _forward(each)]
    for lap in laps:
        for source, first, to, length, step, to_step in forward:
            to += lap * size
            start = max(index.start, index.first_reaching(to))
            stop = min(index.stop, index.first_reaching(to + (length - 1) * to_step + 1))
            if start >= stop:
                continue
            distance = index._replace(start=start, stop=stop, offset=index.offset - to * index.divisor)
            condition = Condition(index.axis, start, stop)
            if to_step > 1 and (index.divisor > 1 or index.scale % to_step):
                condition = condition._replace(multiple=distance, modulus=to_step)
            elif distance.offset % to_step:
                continue
            divisor = index.divisor * to_step
            if step > 1 and divisor > 1:
                raise NotAStencil
            offset = distance.offset * step + first * divisor
            yield source, Index(index.axis, start, stop, index.scale * step, offset, divisor), condition


def _forward(segment: Segment) -> list[Segment]:
    """A short reversed segment, as in a reflecting boundary, becomes one segment for each of its elements."""
    if segment.step > 0:
        return [segment]
    if segment.length > MAX_REACH:
        raise NotAStencil
    return [segment.part(i, i + 1)._replace(step=1, to_step=1) for i in range(segment.length)]


def is_local(segment: Segment, size: int, source_size: int) -> bool:
    """Whether a segment along a spatial dimension takes each element from near its own place."""
    if segment.length <= MAX_REACH:  # part of a boundary, which may come from either end
        is_at_edge = min(segment.start, source_size - segment.start) <= 2 * MAX_REACH
        return is_at_edge and min(segment.to, size - segment.to) <= 2 * MAX_REACH
    if segment.step < 1 or max(segment.step, segment.to_step) > SHORT:
        return False
    shift = (segment.start - segment.to * segment.step // segment.to_step) % source_size
    excess = size * segment.step // segment.to_step - source_size
    return min(shift, source_size - shift) <= MAX_REACH and abs(excess) <= 2 * MAX_REACH


@functools.lru_cache(1024)
def reshape_groups(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of dimensions in the two shapes that hold the same elements. Those of size 1 are in none."""
    sides = [[dim for dim, size in enumerate(shape) if size > 1] for shape in (source, target)]
    groups = []
    while sides[0]:
        before, after = [sides[0].pop(0)], [sides[1].pop(0)]
        while excess := math.prod(source[dim] for dim in before) - math.prod(target[dim] for dim in after):
            (after if excess > 0 else before).append(sides[excess > 0].pop(0))
        groups.append((before, after))
    return groups


def before_reshape(element: Element, source: Shape, target: Shape) -> Element:
    """The element of a reshape's operand that becomes this element of its result."""
    found: list[int | Index] = [0] * len(source)
    for before, after in reshape_groups(source, target):
        flat = element[after[0]]
        for dim in after[1:]:
            flat = _with_digit(flat, fixed(element[dim], target[dim]), target[dim])
        for position, dim in enumerate(before):
            stride = math.prod(source[each] for each in before[position + 1 :])
            if isinstance(flat, int):
                found[dim] = flat // stride % source[dim]
            else:
                found[dim] = canonical(flat._replace(divisor=flat.divisor * stride), source[dim])
    return tuple(found)


def _with_digit(high: int | Index, digit: int | Index, base: int) -> int | Index:
    """`high * base + digit`."""
    if isinstance(high, int) and isinstance(digit, int):
        return high * base + digit
    if isinstance(high, Index) and isinstance(digit, int) and high.divisor == 1:
        return high._replace(scale=high.scale * base, offset=high.offset * base + digit)
    if isinstance(high, Index) and isinstance(digit, Index) and high.divisor == base:
        # These may be the quotient and the remainder of one index.
        whole = high._replace(divisor=1)
        if isinstance(rest := canonical(whole, base), Index) and rest.formula == digit.formula:
            return whole
    raise NotAStencil
