"""Decides which ops may run a second time. Effects, callbacks and random draws without a key may not."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from planner.ir import ops
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor


def repeatable(op: Op) -> Op | None:
    """The op without any effects that its results do not depend on, or `None` if it must run only once."""
    if not op.bodies:
        must_run_once = (
            op.effectful or op.calls_host or isinstance(op, ops.FromHost | ops.KeylessUniform | ops.Offload)
        )
        return None if must_run_once else op
    bodies = []
    for body in op.bodies:
        steps, stored = ops_to_recompute(body.ops, body.outputs, ())
        if stored:
            return None
        bodies.append(Graph(body.inputs, steps, body.outputs))
    return op.but(bodies=tuple(bodies), effectful=False)


def ops_to_recompute(
    steps: Sequence[Op], results: Sequence[Tensor], kept: Collection[Op]
) -> tuple[tuple[Op, ...], list[Tensor]]:
    """The ops that recompute the results, and the tensors that must be stored for them.

    Those are the results of the `kept` ops and of ops that must run only once.
    """
    live, repeated, stored = set(results), [], []
    for op in reversed(steps):
        if wanted := [tensor for tensor in op.outputs if tensor in live]:
            if op not in kept and (without_effects := repeatable(op)):
                repeated.append(without_effects)
                live.update(without_effects.reads)
            else:
                stored += wanted
    return tuple(reversed(repeated)), stored
