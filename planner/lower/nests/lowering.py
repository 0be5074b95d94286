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
from planner.lower.nests.launch import NestLaunch
from planner.lower.nests.local_rows import local_kernel
from planner.lower.particles.region import MIN_TILES, CountOnce
from planner.passes.rewriting import Context, graph_pass
from planner.sharding.layout import ceil_div


@functools.partial(graph_pass, required=True)
def launch_loop_nests(graph: Graph, context: Context) -> Graph:
    """Each loop nest gets the kernel for a device's own rows.

    Exact: every row runs the same program as before.
    """
    if not any(isinstance(op, LoopNest) for op, _ in graph.walk()):
        return graph
    lowered: list[Op] = []
    for op in graph.ops:
        if isinstance(op, LoopNest):
            lowered += _launched(op, context)
        elif op.bodies and not isinstance(op, Launch):
            lowered.append(op.but(bodies=tuple(launch_loop_nests(body, context) for body in op.bodies)))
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
    launch = NestLaunch(
        nest.grids,
        nest.steps_per_row,
        _xla_tile(kernel.program, context),
        kernel=kernel,
        name=nest.name,
        note=nest.note,
        implementation=nest.implementation,
        implementation_index=nest.implementation_index,
    )
    yield on_behalf_of(nest, launch, inputs, nest.outputs)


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
