"""The pass that turns each loop nest into the launch of a kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from planner.ir.graph import Graph, Op
from planner.ir.inserted import on_behalf_of, placed_like
from planner.ir.ops.arithmetic import COMBINERS
from planner.ir.tensor import category
from planner.kernel.launch import Launch
from planner.kernel.nest import LoopNest
from planner.kernel.program import Apply, KernelProgram
from planner.kernel.support import KernelSupport
from planner.lower.nests.attempts import attempt_kernel
from planner.lower.nests.ghosts import (
    GhostNest,
    expected_traffic,
    pagings_of,
    split_arrays,
    stepping_batch,
    with_capacities,
)
from planner.lower.nests.launch import NestLaunch
from planner.lower.nests.local_rows import local_kernel
from planner.lower.nests.paged import as_statements
from planner.lower.nests.schedules import with_schedules
from planner.lower.nests.stepping import pages_per_step, stepping_kernel
from planner.lower.particles.region import MIN_TILES, CountOnce
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import ceil_div

# A sample of the rows is attempted first if a row may need this many pages of one array.
SAMPLED_PAGES = 8


@functools.partial(graph_pass, required=True)
def launch_loop_nests(graph: Graph, context: Context) -> Graph:
    """Each loop nest gets the kernel for a device's own rows, and ghosts if a table or a grid is split.

    Exact: every row runs the same program as before, on the same entries, and updates grids only once.
    """
    if not any(isinstance(op, LoopNest) for op, _ in graph.walk()):
        return graph
    return with_schedules(_lowered(graph, context))


def _lowered(graph: Graph, context: Context) -> Graph:
    lowered: list[Op] = []
    for op in graph.ops:
        if isinstance(op, LoopNest):
            lowered += _launched(op, context)
        elif op.bodies and not isinstance(op, Launch):
            lowered.append(op.but(bodies=tuple(_lowered(body, context) for body in op.bodies)))
        else:
            lowered.append(op)
    return Graph(graph.inputs, tuple(lowered), graph.outputs)


def _launched(nest: LoopNest, context: Context) -> Iterator[Op]:
    inputs = list(nest.inputs)
    for position in range(-nest.grids, 0):
        if (layout := nest.outputs[position].layout).partial:
            start, count_once = inputs[position], CountOnce(layout.partial, layout.reduction)
            yield (once := on_behalf_of(nest, count_once, [start], [placed_like(start, start.layout)]))
            inputs[position] = once.output
    kernel = local_kernel(nest)
    launch = NestLaunch(nest.grids, nest.steps_per_row, _xla_tile(kernel.program, context), kernel=kernel)
    if split_arrays(nest):
        launch = _with_ghosts(nest, launch, context.tiny_buffers)
    described = {name: getattr(nest, name) for name in ("name", "note", "implementation", "implementation_index")}
    yield on_behalf_of(nest, launch.but(**described), inputs, nest.outputs)


def _with_ghosts(nest: LoopNest, plain: NestLaunch, are_tiny: bool) -> GhostNest:
    assert plain.kernel
    source = as_statements(plain.kernel)
    pagings = pagings_of(nest, source, are_tiny)
    per_step = pages_per_step(source, pagings)
    pagings = with_capacities(nest, pagings, per_step, are_tiny)
    kernel, per_row = attempt_kernel(source, pagings)
    stepping = None
    if any(each.capacity < min(per_row[i], each.remote_pages) for i, each in pagings.items()):
        stepping = stepping_kernel(source, pagings, stepping_batch(source.program.rows, pagings, per_step))
    return GhostNest(
        plain.grids,
        plain.steps_per_row,
        plain.xla_tile,
        pagings,
        stepping,
        per_step,
        samples_rows=max(per_row.values()) >= SAMPLED_PAGES,
        kernel=kernel,
        traffic=expected_traffic(nest, pagings),
    )


def _xla_tile(program: KernelProgram, context: Context) -> int | None:
    """The number of rows that XLA runs at a time, or `None` if code can be generated for the program."""
    if context.kernel_support and _can_generate(program, context.kernel_support):
        return None
    return min(program.rows, context.max_tile, ceil_div(program.rows, MIN_TILES * 32) * 32)


def _can_generate(program: KernelProgram, support: KernelSupport) -> bool:
    if any(each.dtype.name not in support.dtypes for each in (*program.steps, *program.results)):
        return False
    applied = [step for step in program.steps if isinstance(step, Apply)]
    pairs = {(step.function, category(program.steps[step.operands[0]].dtype)) for step in applied}
    combined = [(paint.how, category(paint.buffer.dtype)) for paint in program.paints if paint.how != "set"]
    pairs |= {(COMBINERS[how], kind) for how, kind in combined}
    has_no_atomic = support.platform == "cuda" and any(
        how != "sum" and kind == "complex" for how, kind in combined
    )
    inverts_complex = any(
        category(step.dtype) == "complex" and step.primitive and step.primitive.params.get("y", 0) < 0
        for step in applied
    )
    lacks_library = not support.has_library and not pairs.isdisjoint(support.library_calls)
    return pairs <= support.functions and not (has_no_atomic or inverts_complex or lacks_library)
