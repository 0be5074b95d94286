"""Binomial checkpointing (Griewank and Walther, 2000): the fewest steps done again for so many slots."""

from __future__ import annotations

import bisect
import functools
import math
from typing import NamedTuple


class Schedule(NamedTuple):
    """The first sweep stores the states before the steps `stored`. Then steps are reversed, the last one first.

    For each, `runs` has the stored states on the way to it: it starts from the first, and stores the others.
    A state's slot is how many earlier ones are stored with it, and `depths` has that of each run's first.
    """

    stored: list[int]
    runs: list[list[int]]
    depths: list[int]


@functools.lru_cache(2**16)
def repeats(steps: int, slots: int) -> int:
    """How many steps are taken to reach each of so many states, the last first. The first state has a slot."""
    sweeps = bisect.bisect_left(range(steps), steps, key=lambda count: math.comb(slots + count, count))
    return sweeps and sweeps * steps - math.comb(slots + sweeps, sweeps - 1)


def _first_stop(steps: int, slots: int) -> int:
    """How far to go before the next state is stored. The cost is convex in that."""

    def cost(stop: int) -> int:
        return stop + repeats(steps - stop, slots - 1) + repeats(stop, slots)

    return 1 + bisect.bisect_left(range(1, steps - 1), True, key=lambda stop: cost(stop + 1) >= cost(stop))


def schedule(steps: int, slots: int) -> Schedule:
    """The first sweep has to reach the end anyway, so the end counts as one more state."""
    stack, runs, depths = [0], [], []
    for target in range(steps, -1, -1):
        while stack[-1] > target:
            stack.pop()
        depth = len(stack) - 1
        while len(stack) < slots and stack[-1] + 1 < target:
            if (stop := stack[-1] + _first_stop(target - stack[-1] + 1, slots - len(stack) + 1)) == target:
                break
            stack.append(stop)
        runs.append(stack[depth:])
        depths.append(depth)
    return Schedule(runs[0], runs[:0:-1], depths[:0:-1])
