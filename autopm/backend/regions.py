"""Runs a particle region: one kernel over all rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax import Array

from autopm import compat
from autopm.backend.targets import native, xla
from autopm.runtime.blocks import position
from autopm.runtime.indexing import counted_once
from autopm.settings import Settings
from planner.kernel.builder import Kernel, Position, Table
from planner.kernel.program import index_type
from planner.lower.particles.home import DESTINATIONS, home_kernel
from planner.lower.particles.region import Region

Arrays = dict[Hashable, Array]


def run_region(region: Region, blocks: Sequence[Array], settings: Settings) -> list[Array]:
    arrays: Arrays = dict(zip(region.inputs, blocks))
    arrays |= {grid: counted_once(arrays[puts[0].inputs[0]], grid.layout) for grid, puts in region.chains.items()}
    with with_types_of(region):
        arrays |= run_kernel(region, home_kernel(region), arrays, settings, region.tile)
    names = (*region.results, DESTINATIONS)
    return [arrays[name].reshape(tensor.layout.local_shape) for name, tensor in zip(names, region.outputs)]


def with_types_of(region: Region) -> AbstractContextManager[Any]:
    tensors = (*region.inputs, *region.bodies[0].tensors())
    largest = max(region.rows, *(tensor.layout.local_size for tensor in (*region.inputs, *region.outputs)))
    return compat.keeping([index_type(largest), *(tensor.dtype for tensor in tensors)])


def run_kernel(region: Region, kernel: Kernel, arrays: Arrays, settings: Settings, tile: int) -> Arrays:
    """What the kernel stores and paints, by name."""
    program = kernel.program
    if not program.results:
        return {}

    def operand(name: Hashable) -> Array:
        if isinstance(name, Position):
            return position(settings.mesh, name.axes)
        return np.frombuffer(name.bits, name.dtype) if isinstance(name, Table) else arrays[name]  # type: ignore[return-value]

    with compat.keeping(step.dtype for step in program.steps):
        buffers = (*program.operands, *(paint.buffer for paint in program.paints))
        given = [
            operand(name).reshape(each.shape) for name, each in zip((*kernel.operands, *kernel.paints), buffers)
        ]
        results = native.run(program, given, settings) if region.is_native else xla.run(program, tile, *given)
    return dict(zip((*kernel.stores, *kernel.paints), results, strict=True))
