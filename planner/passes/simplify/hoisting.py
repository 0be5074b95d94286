"""Loop-invariant code motion: work that is the same in every iteration of a loop is done once, before the loop."""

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
    """An FFT, paint or sort of values that a loop does not change moves out of the loop, with its communication.

    Exact for ops that have no effects and always terminate. The results must be stored while the loop runs, so
    nothing moves if they would be larger than the loop's carries.
    """
    *tests, step = op.bodies
    hoisted = _worth_hoisting(builder, step)
    staying = tuple(each for each in step.ops if each not in hoisted)
    hoisted_results = {tensor for each in hoisted for tensor in each.outputs}
    stored = hoisted_results & {*(tensor for each in staying for tensor in each.reads), *step.outputs}
    if not hoisted or sum(t.nbytes for t in stored) > sum(t.nbytes for t in op.inputs[: op.carries]):
        return None
    for each in hoisted:
        builder.scopes[-1].ops.append(each)
    return builder.append(op.but(bodies=(*tests, Graph(step.inputs, staying, step.outputs))))


def _worth_hoisting(builder: Builder, body: Graph) -> dict[Op, None]:
    """The invariant ops that communicate, the ops that they depend on, and the invariant work on their results.

    Later work stays in the loop if XLA can fuse it and its result is larger than its operands.
    """
    varying, expensive, invariant = set(body.inputs), set[Tensor](), []
    for op in body.ops:
        can_move = isinstance(op, RowOp | ops.Fft | ops.Sort)
        if op.effectful or not can_move or not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
            continue
        invariant.append(op)
        is_large = any(builder.scale.is_large(tensor.size) for tensor in op.inputs)
        if (is_large and isinstance(op, ops.Fft | ops.Put | ops.Sort)) or not expensive.isdisjoint(op.inputs):
            expensive.update(op.outputs)
    # Start from what the rest of the loop reads, and step back past ops that are not worth hoisting.
    wanted = {
        *(t for op in body.ops if not varying.isdisjoint(op.outputs) or op.effectful for t in op.reads),
        *body.outputs,
    }
    for op in reversed(invariant):
        grows = op.is_fusible and op.output.nbytes > sum(t.nbytes for t in op.inputs if t in expensive)
        if not wanted.isdisjoint(op.outputs) and (grows or expensive.isdisjoint(op.outputs)):
            wanted = wanted - set(op.outputs) | set(op.inputs)
    return dict.fromkeys(needed(invariant, list(wanted & expensive)))
