"""Work that is the same in every turn of a loop is done once, before it."""

from __future__ import annotations

from collections.abc import Sequence

from planner.ir import ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op, needed
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites


@rewrites(ops.Loop)
def hoist_invariants(builder: Builder, op: ops.Loop) -> Sequence[Tensor] | None:
    """A transform or a paint of what a loop does not change moves out of it, with its transposes and halos.

    Exact for ops that have no effects and always end. What is kept for the loop may be no larger than its carries.
    """
    *tests, step = op.bodies
    hoisted = _worth_hoisting(builder, step)
    staying = tuple(each for each in step.ops if each not in hoisted)
    made = {tensor for each in hoisted for tensor in each.outputs}
    kept = made & {*(tensor for each in staying for tensor in each.reads), *step.outputs}
    if not hoisted or sum(t.nbytes for t in kept) > sum(t.nbytes for t in op.inputs[: op.carries]):
        return None
    for each in hoisted:
        builder.scopes[-1].ops.append(each)
    return builder.append(op.but(bodies=(*tests, Graph(step.inputs, staying, step.outputs))))


def _worth_hoisting(builder: Builder, body: Graph) -> dict[Op, None]:
    """The steady ops that communicate, what they need, and what follows from them unless it grows."""
    moving, dear, steady = set(body.inputs), set[Tensor](), []
    for op in body.ops:
        is_plain = isinstance(op, RowOp | ops.Fft | ops.Sort)
        if op.effectful or not is_plain or not moving.isdisjoint(op.inputs):
            moving.update(op.outputs)
            continue
        steady.append(op)
        is_large = any(builder.scale.is_large(tensor.size) for tensor in op.inputs)
        if (is_large and isinstance(op, ops.Fft | ops.Put | ops.Sort)) or not dear.isdisjoint(op.inputs):
            dear.update(op.outputs)
    wanted = {
        *(t for op in body.ops if not moving.isdisjoint(op.outputs) or op.effectful for t in op.reads),
        *body.outputs,
    }
    for op in reversed(steady):
        grows = op.is_fusible and op.output.nbytes > sum(t.nbytes for t in op.inputs if t in dear)
        if not wanted.isdisjoint(op.outputs) and (grows or dear.isdisjoint(op.outputs)):
            wanted = wanted - set(op.outputs) | set(op.inputs)
    return dict.fromkeys(needed(steady, list(wanted & dear)))
