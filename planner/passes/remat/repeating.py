"""Which of a body's ops may run a second time. An effect, a callback or a keyless draw may not."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor


def silenced(op: Op) -> Op | None:
    """The op without effects that its results do not depend on, or `None` if it cannot be repeated."""
    if not op.bodies:
        is_once = op.effectful or op.calls_host or isinstance(op, ops.FromHost | ops.KeylessUniform | ops.Offload)
        return None if is_once else op
    bodies = []
    for body in op.bodies:
        steps, given = leading_to(body.ops, body.outputs, ())
        if given:
            return None
        bodies.append(Graph(body.inputs, steps, body.outputs))
    return op.but(bodies=tuple(bodies), effectful=False)


def leading_to(
    steps: Sequence[Op], results: Sequence[Tensor], kept: Collection[Op]
) -> tuple[tuple[Op, ...], list[Tensor]]:
    """The ops that make the results again, and what must be stored for them: from `kept` or unrepeatable ops."""
    live, again, stored = set(results), [], []
    for op in reversed(steps):
        if wanted := [tensor for tensor in op.outputs if tensor in live]:
            if op not in kept and (quiet := silenced(op)):
                again.append(quiet)
                live.update(quiet.reads)
            else:
                stored += wanted
    return tuple(reversed(again)), stored
