"""Runs a particle region: one kernel over all rows, then a loop over batches of the rows that strayed.

The loop does those rows again with their indices routed, and usually never turns.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from jax import Array

from autopm import compat
from autopm.backend.kernels import native, searching, xla
from autopm.runtime import routing, strays
from autopm.runtime.blocks import position
from autopm.runtime.indexing import counted_once
from autopm.settings import Settings
from planner.kernel.draft import Kernel, Position, Table
from planner.kernel.home import STRAYED, home_kernel
from planner.kernel.program import index_type
from planner.kernel.region import Region
from planner.kernel.strays import NUMBERS, Route, stray_stages

Arrays = dict[Hashable, Array]


def run_region(region: Region, blocks: Sequence[Array], settings: Settings) -> list[Array]:
    # Flattened before the loop over strays, or XLA would make each grid once for the kernel and once for the loop.
    arrays: Arrays = {tensor: block.reshape(-1) for tensor, block in zip(region.inputs, blocks)}
    arrays |= {grid: counted_once(arrays[puts[0].inputs[0]], grid.layout) for grid, puts in region.chains.items()}
    tensors = (*region.inputs, *region.bodies[0].tensors())
    largest = max(region.rows, *(tensor.layout.local_size for tensor in (*region.inputs, *region.outputs)))
    with compat.keeping([index_type(largest), *(tensor.dtype for tensor in tensors)]):
        arrays |= run_kernel(region, home_kernel(region), arrays, settings, region.tile)
        results = [arrays[tensor].reshape(-1) for tensor in region.outputs]
        if region.can_stray:
            results = _with_strays(region, results, arrays, settings)
    return [result.reshape(tensor.layout.local_shape) for result, tensor in zip(results, region.outputs)]


def run_kernel(region: Region, kernel: Kernel, arrays: Arrays, settings: Settings, tile: int) -> Arrays:
    """What the kernel stores and paints, by name."""
    program = kernel.program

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


def _with_strays(region: Region, results: list[Array], arrays: Arrays, settings: Settings) -> list[Array]:
    stages = stray_stages(region)
    search, rank = searching.methods(region.is_native and settings.platform == "cpu")

    def again(numbers: Array, results: list[Array]) -> list[Array]:
        own = arrays | dict(zip(region.outputs, results)) | {NUMBERS: numbers}
        for kernel, routes in stages:
            own |= run_kernel(region, kernel, own, settings, region.batch)
            for route in routes:
                own |= _routed(route, own, settings, rank)
        return [own[tensor] for tensor in region.outputs]

    return strays.in_batches(arrays[STRAYED].reshape(-1), region.batch, again, results, settings.mesh, search)


def _routed(route: Route, arrays: Arrays, settings: Settings, rank: routing.Ranker) -> Arrays:
    places = (settings.mesh, route.halo.axes, rank)
    owners, offsets = (arrays[route.name, part] for part in ("owners", "offsets"))
    grids = [arrays[grid] for grid in route.grids]
    if route.how:
        values = arrays[route.name, "values"]
        return {route.grids[0]: routing.deliver(*places, route.how, owners, offsets, grids[0], values)}
    return {(route.name, "values"): routing.fetch(*places, owners, offsets, grids)}
