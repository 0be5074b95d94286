"""Which way a device lists its strays and ranks their messages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from autopm.backend.targets.llvm import host, numbers, serial
from autopm.backend.targets.llvm.code import Code
from autopm.backend.targets.llvm.handlers import handlers
from autopm.runtime import routing, strays


def methods(is_native_cpu: bool) -> tuple[strays.Lister, routing.Ranker]:
    """Generated scalar loops where a CPU runs generated code anyway, and else XLA's sort."""
    return (listed, ranks) if is_native_cpu else (strays.listed_by_sorting, routing.ranks_by_sorting)


def listed(destinations: Array, kinds: int, index: np.dtype) -> Sequence[Array]:
    sizes = len(destinations), numbers.element(destinations.dtype), kinds, numbers.element(index)
    types = [(shape, index) for shape in (destinations.shape, (kinds + 1,), (kinds + 1,))]
    return _call(serial.order, sizes, types, destinations)[:2]


def ranks(owners: Array, parts: int) -> Sequence[Array]:
    types = [(shape, np.int32) for shape in (owners.shape, (), (parts + 1,))]
    return _call(serial.rank, (len(owners), parts), types, owners)[:2]


def _call(
    write: Callable[..., Code], sizes: tuple[Any, ...], types: Sequence[Any], *operands: Array
) -> Sequence[Array]:
    name = "_".join(map(str, ("autopm", write.__name__, *sizes)))
    handlers.start(name, lambda: write(*sizes), host.effort_for(sizes[0]).level)
    return jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(*each) for each in types])(*operands)
