"""Which way a device lists its strays and ranks their messages."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax import Array

from autopm.backend.targets.cpu import CpuTarget
from autopm.runtime import routing, strays
from planner.kernel import counting


def methods(is_native_cpu: bool) -> tuple[strays.Lister, routing.Ranker]:
    """Generated scalar loops where a CPU runs generated code anyway, and else XLA's sort."""
    return (listed, ranks) if is_native_cpu else (strays.listed_by_sorting, routing.ranks_by_sorting)


def listed(destinations: Array, kinds: int, index: np.dtype) -> Sequence[Array]:
    program = counting.list_by_destination(len(destinations), destinations.dtype, kinds, index)
    return CpuTarget().run(program, [destinations])


def ranks(owners: Array, parts: int) -> Sequence[Array]:
    found, largest = CpuTarget().run(counting.rank_by_owner(len(owners), parts), [owners])
    return found, largest.reshape(())
