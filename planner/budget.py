"""Meets a memory limit: gives up as little time for it as will do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from planner.passes.rewriting import Thrift

# With fewer checkpoints than this a run takes so long that all other means come first.
FEW_SLOTS = 3


class Attempt(Protocol):
    @property
    def peak_bytes(self) -> int: ...


Planned = TypeVar("Planned", bound=Attempt)


def within(limit: float, plan: Callable[[Thrift], Planned], steps: int) -> Planned:
    """The first plan that fits, from the fastest on, or else the leanest. No loop has more `steps`."""
    again, tried = Thrift(recomputes=True), list[Planned]()
    lean = replace(again, is_lean=True)
    ladder = [Thrift(), replace(again, keeps_grids=True), again, replace(again, slots=FEW_SLOTS)]
    for thrift in (*ladder, Thrift(is_lean=True), replace(lean, slots=FEW_SLOTS), replace(lean, slots=1)):
        tried.append(plan(thrift))
        if tried[-1].peak_bytes <= limit:
            most = FEW_SLOTS if thrift.slots == 1 else steps
            return _with_most_slots(limit, plan, thrift, most) if thrift.slots else tried[-1]
    return min(tried, key=lambda each: each.peak_bytes)


def _with_most_slots(limit: float, plan: Callable[[Thrift], Planned], thrift: Thrift, too_many: int) -> Planned:
    """Each slot takes about the same room, so a line through the last two plans finds the number."""
    assert thrift.slots
    slots, best = thrift.slots, plan(thrift)
    guess = slots + 1
    while slots < guess < too_many:
        found = plan(replace(thrift, slots=guess))
        each = (found.peak_bytes - best.peak_bytes) / (guess - slots)
        if found.peak_bytes <= limit:
            slots, best = guess, found
        else:
            too_many = guess
        guess = min(slots + int((limit - best.peak_bytes) / each) if each > 0 else 2 * slots, too_many - 1)
    return best
