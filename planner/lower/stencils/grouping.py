"""Decides which stages share a kernel.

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
from planner.lower.stencils.stages import Stage, Stages

# A kernel has at most this many stages, which bounds the time to compile it.
MAX_STAGES = 12
# The border between two kernels is tried up to this many stages earlier than where it first fell.
MAX_SHIFT = 3

Run = tuple[Stage, ...]


def group(found: Stages) -> tuple[list[Nest], list[Stage]]:
    """Cuts each chain into nests. If some stages do not even fit in a nest of their own, returns those instead."""
    chains: dict[Hashable, list[Stage]] = defaultdict(list)
    readers: dict[Tensor, set[Stage]] = defaultdict(set)
    for stage in found.stages:
        chains[stage.chain].append(stage)
        for access in stage.reads:
            readers[access.tensor].add(stage)

    @functools.cache
    def nest(run: Run) -> Nest:
        stored = (tensor for stage in run for tensor in stage.tensors)
        return Nest(run, [each for each in stored if each in found.for_xla or not readers[each].issubset(run)])

    @functools.cache
    def cost(run: Run) -> float:
        try:
            is_too_long = len(run) > MAX_STAGES or (len(run) > 1 and nest(run).reaches_past_neighbours)
            return math.inf if is_too_long else nest(run).cost()
        except NotAStencil:
            return math.inf

    def cut(stages: Sequence[Stage]) -> list[Run]:
        """Each stage joins the run before it if that is cheaper than a run of its own."""
        runs: list[Run] = []
        for stage in stages:
            if runs and cost((*runs[-1], stage)) < cost(runs[-1]) + cost((stage,)):
                runs[-1] = (*runs[-1], stage)
            else:
                runs.append((stage,))
        return runs

    def rebalance(runs: list[Run]) -> list[Run]:
        """Hands the last stages of a run to the next one, where that is cheaper. It starts at the chain's end."""
        for i in reversed(range(len(runs) - 1)):
            both, border = runs[i] + runs[i + 1], len(runs[i])
            borders = range(border, max(border - MAX_SHIFT, 1) - 1, -1)
            best = min(borders, key=lambda at: cost(both[:at]) + cost(both[at:]))
            runs[i : i + 2] = both[:best], both[best:]
        return runs

    if failed := [stage for stage in found.stages if cost((stage,)) == math.inf]:
        return [], failed
    return [nest(run) for stages in chains.values() for run in rebalance(cut(stages))], []
