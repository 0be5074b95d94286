"""Which way a device finds its strays and ranks their messages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from autopm.backend.kernels.llvm import host, numbers, serial
from autopm.backend.kernels.llvm.code import Code
from autopm.runtime import routing, strays
from planner.kernel.program import index_type


def methods(is_native_cpu: bool) -> tuple[strays.Search, routing.Ranker]:
    """Generated scalar loops where a CPU runs generated code anyway, and else XLA's own ops, with no loop."""
    if is_native_cpu:
        return strays.Search(counted, next_batch), ranks
    return strays.Search(strays.counted, strays.next_batch), routing.ranks_by_sorting


def counted(flags: Array) -> tuple[Array, Array]:
    index = index_type(len(flags))
    return flags, _call(serial.count, (len(flags), numbers.element(index)), [((), index)], flags)[0]


def next_batch(flags: Array, start: Array, rows: int, batch: int) -> Sequence[Array]:
    sizes = rows, numbers.element(start.dtype), batch
    return _call(serial.walk, sizes, [((batch,), start.dtype), ((), start.dtype)], flags, start)


def ranks(owners: Array, parts: int) -> Sequence[Array]:
    types = [(shape, np.int32) for shape in (owners.shape, (), (parts + 1,))]
    return _call(serial.rank, (len(owners), parts), types, owners)[:2]


def _call(
    write: Callable[..., Code], sizes: tuple[Any, ...], types: Sequence[Any], *operands: Array
) -> Sequence[Array]:
    name = host.started("_".join(map(str, ("autopm", write.__name__, *sizes))), lambda: write(*sizes), sizes[0])
    return jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(*each) for each in types])(*operands)
