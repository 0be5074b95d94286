"""Transforms that need not overlap do not hold their buffers at the same time."""

from __future__ import annotations

from planner.ir import ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph
from planner.ir.tensor import Tensor
from planner.passes.rewriting import Context, graph_pass


@graph_pass
def serialise_transforms(graph: Graph, context: Context) -> Graph:
    """Under a tight memory limit, each large transform waits for the one before it.

    Always exact: only the order is fixed.
    """
    return _in_turn(graph, context, {}) if context.memory_policy.is_lean else graph


def _in_turn(graph: Graph, context: Context, outer: dict[Tensor, Tensor]) -> Graph:
    builder, env = Builder(context.scale), dict(outer)
    last: Tensor | None = None
    follows: set[Tensor] = set()  # from the last transform
    for op in graph.ops:
        is_transform = isinstance(op, ops.Fft) and context.scale.is_large(op.output.size)
        if is_transform and last and op.inputs[0] not in follows:
            pair = [last, op.inputs[0]]
            with builder.at(Place.of(op)):
                tied = builder.add(ops.Barrier(), [env.get(t, t) for t in pair], [t.type for t in pair])
            env.update(zip(pair, tied))
        bodies = tuple(_in_turn(body, context, env) for body in op.bodies)
        builder.scopes[0].ops.append(op.but(inputs=tuple(map(env.get, op.inputs, op.inputs)), bodies=bodies))
        if is_transform:
            last, follows = op.output, {op.output}
        elif not follows.isdisjoint(op.reads):
            follows.update(op.outputs)
    return builder.scopes[0].graph(graph.inputs, [env.get(tensor, tensor) for tensor in graph.outputs])
