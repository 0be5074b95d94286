"""Orders independent FFTs, so that their buffers are not live at the same time."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def serialize_ffts(graph: Graph, context: Context) -> Graph:
    """Under a tight memory limit, make each large FFT wait for the one before it.

    Exact always: only the order of execution changes.
    """
    return _with_barriers(graph, context, {}) if context.memory_policy.is_lean else graph


def _with_barriers(graph: Graph, context: Context, outer: dict[Tensor, Tensor]) -> Graph:
    """`outer` maps tensors of enclosing graphs to their replacements, which have passed through a barrier."""
    builder, env = Builder(context.scale), dict(outer)
    previous: Tensor | None = None
    dependents: set[Tensor] = set()  # the tensors that depend on the previous FFT
    for op in graph.ops:
        is_large_fft = isinstance(op, ops.Fft) and context.scale.is_large(op.output.size)
        if is_large_fft and previous and op.inputs[0] not in dependents:
            pair = [previous, op.inputs[0]]
            with builder.at(Place.of(op)):
                ordered = builder.add(ops.Barrier(), [env.get(t, t) for t in pair], [t.type for t in pair])
            env.update(zip(pair, ordered))
        bodies = tuple(_with_barriers(body, context, env) for body in op.bodies)
        builder.scopes[0].ops.append(op.but(inputs=tuple(map(env.get, op.inputs, op.inputs)), bodies=bodies))
        if is_large_fft:
            previous, dependents = op.output, {op.output}
        elif not dependents.isdisjoint(op.reads):
            dependents.update(op.outputs)
    return builder.scopes[0].graph(graph.inputs, [env.get(tensor, tensor) for tensor in graph.outputs])
