"""Finds the collectives that turn one layout into another.

On the way a device's block grows only if the target layout is replicated. A *digit* is one factor of a dimension,
as `planner/sharding/layout.py` explains.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, Split, ceil_div, digits_fit, in_order
from planner.sharding.mesh import Axes

# For a reduction that XLA has no all-reduce for, blocks of up to this size are simply all-gathered.
MAX_GATHERED = 1024


class ReshardStep(NamedTuple):
    """One step from a layout to the next.

    Attributes:
        kind: "all_reduce", "slice", "all_to_all", "permute", "all_gather" or "route". A slice sends nothing. A
            route fetches each element from its owner, and is the last resort.
        source: The layout before the step.
        target: The layout after it.
        axes: The mesh axes that take part.
        removed: The split that an all-gather or an all-to-all undoes.
        added: The split that a slice or an all-to-all makes.
    """

    kind: str
    source: Layout
    target: Layout
    axes: Axes
    removed: Split | None = None
    added: Split | None = None

    def traffic(self, itemsize: int, category: str = "") -> tuple[Traffic, ...]:
        """Return what the step sends, including the padding of uneven blocks.

        `category` is that of the dtype, such as "float". The solver leaves it out, and so prices every all-reduce
        as a sum.
        """
        if self.kind == "all_reduce" and category:
            return (self._all_reduce_traffic(itemsize, category),)
        if self.kind == "slice":
            return ()
        size = self.target.local_size
        if self.removed:
            parts = self.source.mesh.parts(self.axes)
            size = size // self.removed.size * ceil_div(self.removed.size, parts) * parts
        if self.kind == "route":
            return (Traffic(size * (itemsize + 4), 3, self.axes),)
        return (Traffic(size * itemsize, 1, self.axes),)

    def _all_reduce_traffic(self, itemsize: int, category: str) -> Traffic:
        how, size = self.source.reduction, self.target.local_size
        if how in ("sum", "select") or (category == "bool" and how != "xor"):
            return Traffic(size * itemsize, 1, self.axes)
        if how in ("max", "min") and category != "complex":
            # Each float is sent together with a flag for NaN.
            return Traffic(size * itemsize * (2 if category == "float" else 1), 1, self.axes)
        # XLA has no such all-reduce, so every block goes to every device: all at once, or one after another.
        parts = self.source.mesh.parts(self.axes)
        return Traffic(parts * size * itemsize, 1 if size <= MAX_GATHERED else parts, self.axes)


@lru_cache(maxsize=2**15)
def steps_between(source: Layout, target: Layout) -> tuple[ReshardStep, ...]:
    """Return the steps from `source` to `target`. A pending reduction is done first."""
    first = (ReshardStep("all_reduce", source, source.settled, source.partial),) if source.partial else ()
    source = source.settled
    direct = _direct(source, target, detours=len(source.splits))
    return (*first, *(direct if direct is not None else [ReshardStep("route", source, target, source.axes)]))


def _direct(layout: Layout, target: Layout, detours: int) -> list[ReshardStep] | None:
    """Return steps that need no routing and at most this many detours, or `None` if none are found."""
    steps = []
    while layout != target:
        if step := next(_advances(layout, target), None):
            steps.append(step)
            layout = step.target
            continue
        for step in _detours(layout, target) if detours else ():
            if (rest := _direct(step.target, target, detours - 1)) is not None:
                return [*steps, step, *rest]
            break
        return None
    return steps


def _splits_not_in(layout: Layout, other: Layout) -> Iterator[tuple[Split, tuple[Split, ...]]]:
    """Yield the splits of `layout` that `other` lacks, each as a single split and the splits that it stands for.

    Adjacent even splits are also yielded merged into one digit, and first, since that digit moves in a single
    step.
    """
    splits = [split for split in layout.splits if split not in other.splits]
    for length in range(len(splits), 0, -1):
        for start in range(len(splits) - length + 1):
            run = tuple(splits[start : start + length])
            axes = tuple(axis for split in run for axis in split.axes)
            merged = Split(run[0].dim, run[-1].stride, run[0].size * run[0].stride // run[-1].stride, axes)
            if length == 1 or (merged.size and layout.with_splits([merged]).splits == run):
                yield merged, run


def _changed(layout: Layout, without: tuple[Split, ...], added: tuple[Split, ...]) -> Layout:
    return layout.with_splits([*(split for split in layout.splits if split not in without), *added])


def _advances(layout: Layout, target: Layout) -> Iterator[ReshardStep]:
    """Yield the steps that bring `layout` closer to `target`. Those that shrink the block come first."""
    spare = list(_splits_not_in(layout, target))
    missing = [new for new, _ in _splits_not_in(target, layout) if digits_fit(layout.shape, (*layout.splits, new))]
    for new in missing:
        if set(new.axes).isdisjoint(layout.axes):
            yield ReshardStep("slice", layout, _changed(layout, (), (new,)), new.axes, added=new)
    for new in missing:
        for old, run in spare:
            if old.axes == new.axes:
                yield ReshardStep("all_to_all", layout, _changed(layout, run, (new,)), new.axes, old, new)
    if _pattern(layout) == _pattern(target) and set(layout.axes) == set(target.axes):
        yield ReshardStep("permute", layout, target, layout.axes)
    for old, run in spare:
        if set(old.axes).isdisjoint(target.axes):
            yield ReshardStep("all_gather", layout, _changed(layout, run, ()), old.axes, removed=old)


def _pattern(layout: Layout) -> list[tuple[int, ...]]:
    """Return how a layout cuts the tensor, regardless of which device gets which block."""
    return [(s.dim, s.stride, s.size, layout.mesh.parts(s.axes)) for s in in_order(layout.splits)]


def _detours(layout: Layout, target: Layout) -> Iterator[ReshardStep]:
    """Yield steps that move a split out of the way, onto a dimension that neither layout splits."""
    for old, run in _splits_not_in(layout, target):
        for dim, size in enumerate(layout.shape):
            idle = not layout.splits_of(dim) and not target.splits_of(dim)
            if idle and size >= layout.mesh.parts(old.axes):
                new = Split(dim, 1, size, old.axes)
                yield ReshardStep("all_to_all", layout, _changed(layout, run, (new,)), old.axes, old, new)
