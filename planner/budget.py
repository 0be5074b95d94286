"""Finds the fastest plan that stays within a memory limit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from planner.analysis.memory import Peak
from planner.ir.findings import Alive
from planner.ir.tensor import Source
from planner.passes.rewriting import MemoryPolicy
from planner.pipeline import Optimised, Partition

# With fewer checkpoints than this a gradient takes so long that all other ways to save memory are tried first.
FEW_SLOTS = 3


class Attempt(NamedTuple):
    """The plan that one memory policy leads to.

    Attributes:
        optimised: The graph after the passes.
        partition: The lowered graph.
        peak: The estimate of its peak memory on one device.
    """

    optimised: Optimised
    partition: Partition
    peak: Peak

    @property
    def peak_bytes(self) -> int:
        return self.peak.bytes


def as_compiled(
    limit: float, plan: Callable[[MemoryPolicy], Attempt], steps: int, measure: Callable[[Attempt], int]
) -> Attempt:
    """Like `within`, but XLA has the last word. `measure` compiles a plan and returns the bytes that it needs.

    If that is over the limit, the search is repeated with the difference added to every estimate.
    """
    underestimate = 0

    def corrected(memory_policy: MemoryPolicy) -> Attempt:
        found = plan(memory_policy)
        return found._replace(peak=found.peak.with_more(underestimate))

    while (best := within(limit, corrected, steps)).peak_bytes <= limit:
        if (measured := measure(best)) <= limit:
            return best
        underestimate += measured - best.peak_bytes
    # The estimate includes arrays that XLA might store. If XLA fuses them after all, the plan may still fit.
    if not underestimate and best.peak.is_doubtful and (measured := measure(best)) <= limit:
        return best._replace(peak=Peak(measured, (Alive(Source(), measured, "as XLA counts it"),)))
    return best


def within(limit: float, plan: Callable[[MemoryPolicy], Attempt], steps: int) -> Attempt:
    """Tries memory policies from the fastest to the leanest, and returns the first plan whose estimate fits.

    If none fits, it returns the one that needs least. `steps` is the greatest trip count of any loop in the
    program, beyond which more checkpoints are of no use.
    """
    recomputing, tried = MemoryPolicy(recomputes=True), list[Attempt]()
    lean = replace(recomputing, is_lean=True)
    for memory_policy in (
        MemoryPolicy(),
        replace(recomputing, keeps_grids=True),
        recomputing,
        replace(recomputing, slots=FEW_SLOTS),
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
    """The plan with the most checkpoints that still fits, given a policy that fits with few.

    Each checkpoint takes about the same memory, so extrapolating from the last two plans finds the number quickly.
    """
    assert memory_policy.slots
    slots, best = memory_policy.slots, plan(memory_policy)
    guess = slots + 1
    while slots < guess < too_many:
        found = plan(replace(memory_policy, slots=guess))
        bytes_per_slot = (found.peak_bytes - best.peak_bytes) / (guess - slots)
        if found.peak_bytes <= limit:
            slots, best = guess, found
        else:
            too_many = guess
        more = int((limit - best.peak_bytes) / bytes_per_slot) if bytes_per_slot > 0 else slots
        guess = min(slots + more, too_many - 1)
    return best
