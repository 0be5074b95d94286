"""Binomial checkpointing (Griewank and Walther, 2000), which recomputes the fewest steps for a given memory.

A backward pass needs the states of the forward pass in reverse order. There is room to store only a few, in
*slots*. Any other state is recomputed from the nearest earlier one that is stored. State i comes before step i.
"""

from __future__ import annotations

import bisect
import functools
import math
from typing import NamedTuple


class Schedule(NamedTuple):
    """Which states are stored when. The backward pass visits the steps from the last to the first.

    Attributes:
        stored: The states that the forward pass stores.
        runs: For each step, the stored states on the way to it. Recomputation starts from the first, which is
            stored already, and stores the others as it passes them.
        depths: For each step, the slot of the first state of its run. The others take the slots that follow.
    """

    stored: list[int]
    runs: list[list[int]]
    depths: list[int]


@functools.lru_cache(2**16)
def repeats(steps: int, slots: int) -> int:
    """How many steps it takes to visit this many states in reverse order. The first state occupies one slot."""
    sweeps = bisect.bisect_left(range(steps), steps, key=lambda count: math.comb(slots + count, count))
    return sweeps and sweeps * steps - math.comb(slots + sweeps, sweeps - 1)


def _next_checkpoint(steps: int, slots: int) -> int:
    """How many steps to advance before storing a state. The cost is convex in this, so bisection finds it."""

    def cost(stop: int) -> int:
        return stop + repeats(steps - stop, slots - 1) + repeats(stop, slots)

    return 1 + bisect.bisect_left(range(1, steps - 1), True, key=lambda stop: cost(stop + 1) >= cost(stop))


def schedule(steps: int, slots: int) -> Schedule:
    """The best schedule. The forward pass must reach the end anyway, so the end counts as one more state."""
    stack, runs, depths = [0], [], []
    for target in range(steps, -1, -1):
        while stack[-1] > target:
            stack.pop()
        depth = len(stack) - 1
        while len(stack) < slots and stack[-1] + 1 < target:
            if (stop := stack[-1] + _next_checkpoint(target - stack[-1] + 1, slots - len(stack) + 1)) == target:
                break
            stack.append(stop)
        runs.append(stack[depth:])
        depths.append(depth)
    return Schedule(runs[0], runs[:0:-1], depths[:0:-1])
