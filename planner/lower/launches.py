"""Gives every particle region the kernel that it launches."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from planner.ir.graph import Graph, Op
from planner.ir.inserted import on_behalf_of, placed_like
from planner.kernel.launch import Launch
from planner.lower.particles.local_rows import LocalRows
from planner.lower.particles.region import CountOnce, Region
from planner.passes.rewriting import Context, graph_pass


@functools.partial(graph_pass, required=True)
def build_region_kernels(graph: Graph, context: Context) -> Graph:
    """Each region gets its kernel, and the tensor from which each of its painted grids starts.

    Exact: the kernel computes what the region's body does.
    """
    built: list[Op] = []
    for op in graph.ops:
        if isinstance(op, Region):
            built += _with_kernel(op)
        elif op.bodies and not isinstance(op, Launch):
            built.append(op.but(bodies=tuple(build_region_kernels(body, context) for body in op.bodies)))
        else:
            built.append(op)
    return Graph(graph.inputs, tuple(built), graph.outputs)


def _with_kernel(region: Region) -> Iterator[Op]:
    # Routing the strays evaluates the body, so a region that has strays got its kernel there.
    kernel = region.kernel or LocalRows(region).kernel()
    inputs, initial = list(region.inputs), {}
    for grid, puts in region.painted_grids.items():
        start = puts[0].inputs[0]
        if grid.layout.partial:
            count_once = CountOnce(grid.layout.partial, grid.layout.reduction)
            once = on_behalf_of(region, count_once, [start], [placed_like(start, start.layout)])
            yield once
            inputs.append(start := once.output)
        initial[grid] = start
    yield region.but(inputs=tuple(inputs), kernel=kernel, initial=initial)
