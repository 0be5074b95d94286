"""Index arithmetic for writing into part of a dataset."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from autopm.io.requests import Window
from planner.sharding.layout import Shape

# A part of a dataset: for each of its dimensions, one index or a range of them. Everything is within bounds.
Region = tuple[int | range, ...]
Index = tuple[int | slice, ...]


def within(shape: Shape, index: Sequence[Any], name: str) -> Region:
    """Returns the region that the user's index selects in a dataset of this shape. `name` is that of the array."""

    def error(problem: str) -> ValueError:
        return ValueError(f"The region {index} of {name} {problem}. Its target has the shape {shape}.")

    given = [each for each in index if each is not ...]
    if len(given) > len(shape) or len(index) - len(given) > 1:
        raise error("has too many entries")
    gap = next((dim for dim, each in enumerate(index) if each is ...), len(index))
    region: list[int | range] = []
    for each, size in zip([*given[:gap], *[slice(None)] * (len(shape) - len(given)), *given[gap:]], shape):
        if isinstance(each, int):
            if not -size <= each < size:
                raise error("is out of bounds")
            region.append(each % size)
        elif each.step is not None and each.step < 1:
            raise error("has a step that is not positive")
        elif isinstance(each, Window):
            region.append(span := range(each.start, each.start + each.size * each.step, each.step))
            if span and not 0 <= span[0] <= span[-1] < size:
                raise error("is out of bounds")
        else:
            region.append(range(size)[each])
    return tuple(region)


def shape_of(region: Region) -> Shape:
    return tuple(len(each) for each in region if isinstance(each, range))


def index_of(region: Region, part: Sequence[slice]) -> Index:
    """Returns the index into the dataset of a part of the region, which must not be empty."""
    rest = iter(part)
    spans = (each[next(rest)] if isinstance(each, range) else each for each in region)
    return tuple(
        each if isinstance(each, int) else slice(each[0], each[-1] + 1, each.step if each.step > 1 else None)
        for each in spans
    )


def cut_chunks(index: Index, chunks: Shape, shape: Shape) -> list[Hashable]:
    """Returns `(dimension, chunk number)` for each face of a box that cuts through chunks.

    Two boxes that do not overlap but touch the same chunk have such a pair in common. A box with a step cuts every
    chunk between its ends.
    """
    found: list[Hashable] = []
    for dim, (each, chunk, size) in enumerate(zip(index, chunks, shape)):
        span = slice(each, each + 1) if isinstance(each, int) else each
        ends = range(span.start, span.stop, span.step) if span.step else ()
        found += {(dim, at // chunk) for at in ends}
        found += [(dim, edge // chunk) for edge in (span.start, span.stop) if edge % chunk and edge < size]
    return found
