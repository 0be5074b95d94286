"""Meets a memory limit: gives up as little time for it as will do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from planner.analysis.memory import Peak
from planner.ir.findings import Alive
from planner.ir.tensor import Source
from planner.passes.rewriting import MemoryPolicy
from planner.pipeline import Optimised, Partition

# With fewer checkpoints than this a run takes so long that all other means come first.
FEW_SLOTS = 3


class Attempt(NamedTuple):
    optimised: Optimised
    partition: Partition
    peak: Peak

    @property
    def peak_bytes(self) -> int:
        return self.peak.bytes


def as_compiled(
    limit: float, plan: Callable[[MemoryPolicy], Attempt], steps: int, measure: Callable[[Attempt], int]
) -> Attempt:
    """As `within`, but the plan is measured, and XLA's figure decides. If it needs more, more is given up."""
    unforeseen = 0

    def corrected(memory_policy: MemoryPolicy) -> Attempt:
        found = plan(memory_policy)
        return found._replace(peak=found.peak.with_more(unforeseen))

    while (best := within(limit, corrected, steps)).peak_bytes <= limit:
        if (held := measure(best)) <= limit:
            return best
        unforeseen += held - best.peak_bytes
    # The estimate counts what XLA may store. Where XLA fuses it after all, the plan fits.
    if not unforeseen and best.peak.is_doubtful and (held := measure(best)) <= limit:
        return best._replace(peak=Peak(held, (Alive(Source(), held, "as XLA counts it"),)))
    return best


def within(limit: float, plan: Callable[[MemoryPolicy], Attempt], steps: int) -> Attempt:
    """The first plan that fits, from the fastest on, or else the leanest. No loop has more `steps`."""
    again, tried = MemoryPolicy(recomputes=True), list[Attempt]()
    lean = replace(again, is_lean=True)
    ladder = [MemoryPolicy(), replace(again, keeps_grids=True), again, replace(again, slots=FEW_SLOTS)]
    for memory_policy in (
        *ladder,
        MemoryPolicy(is_lean=True),
        replace(lean, slots=FEW_SLOTS),
        replace(lean, slots=1),
    ):
        tried.append(plan(memory_policy))
        if tried[-1].peak_bytes <= limit:
            most = FEW_SLOTS if memory_policy.slots == 1 else steps
            return _with_most_slots(limit, plan, memory_policy, most) if memory_policy.slots else tried[-1]
    return min(tried, key=lambda each: each.peak_bytes)


def _with_most_slots(
    limit: float, plan: Callable[[MemoryPolicy], Attempt], memory_policy: MemoryPolicy, too_many: int
) -> Attempt:
    """Each slot takes about the same room, so a line through the last two plans finds the number."""
    assert memory_policy.slots
    slots, best = memory_policy.slots, plan(memory_policy)
    guess = slots + 1
    while slots < guess < too_many:
        found = plan(replace(memory_policy, slots=guess))
        each = (found.peak_bytes - best.peak_bytes) / (guess - slots)
        if found.peak_bytes <= limit:
            slots, best = guess, found
        else:
            too_many = guess
        guess = min(slots + int((limit - best.peak_bytes) / each) if each > 0 else 2 * slots, too_many - 1)
    return best
