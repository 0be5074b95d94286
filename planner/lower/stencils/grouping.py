"""Decides which sweeps share a kernel.

Sharing saves a trip through main memory and a halo exchange, but widens the margins that each tile computes again.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from planner.ir.tensor import Tensor
from planner.lower.stencils.indices import NotAStencil
from planner.lower.stencils.nest import Nest
from planner.lower.stencils.sweeps import Sweep, Sweeps

# A kernel has at most this many sweeps, which bounds the time to compile it.
MAX_SWEEPS = 12
# The border between two kernels is tried up to this many sweeps earlier than where it first fell.
MAX_SHIFT = 3

Run = tuple[Sweep, ...]


def group(found: Sweeps) -> tuple[list[Nest], list[Sweep]]:
    """Cuts each chain into nests. If some sweeps do not even fit in a nest of their own, returns those instead."""
    chains: dict[Hashable, list[Sweep]] = defaultdict(list)
    readers: dict[Tensor, set[Sweep]] = defaultdict(set)
    for sweep in found.sweeps:
        chains[sweep.chain].append(sweep)
        for access in sweep.reads:
            readers[access.tensor].add(sweep)

    @functools.cache
    def nest(run: Run) -> Nest:
        stored = (tensor for sweep in run for tensor in sweep.tensors)
        return Nest(run, [each for each in stored if each in found.for_xla or not readers[each].issubset(run)])

    @functools.cache
    def cost(run: Run) -> float:
        try:
            is_too_long = len(run) > MAX_SWEEPS or (len(run) > 1 and nest(run).reaches_past_neighbours)
            return math.inf if is_too_long else nest(run).cost()
        except NotAStencil:
            return math.inf

    def cut(sweeps: Sequence[Sweep]) -> list[Run]:
        """Each sweep joins the run before it if that is cheaper than a run of its own."""
        runs: list[Run] = []
        for sweep in sweeps:
            if runs and cost((*runs[-1], sweep)) < cost(runs[-1]) + cost((sweep,)):
                runs[-1] = (*runs[-1], sweep)
            else:
                runs.append((sweep,))
        return runs

    def rebalance(runs: list[Run]) -> list[Run]:
        """Hands the last sweeps of a run to the next one, where that is cheaper. It starts at the chain's end."""
        for i in reversed(range(len(runs) - 1)):
            both, border = runs[i] + runs[i + 1], len(runs[i])
            borders = range(border, max(border - MAX_SHIFT, 1) - 1, -1)
            best = min(borders, key=lambda at: cost(both[:at]) + cost(both[at:]))
            runs[i : i + 2] = both[:best], both[best:]
        return runs

    if failed := [sweep for sweep in found.sweeps if cost((sweep,)) == math.inf]:
        return [], failed
    return [nest(run) for sweeps in chains.values() for run in rebalance(cut(sweeps))], []
