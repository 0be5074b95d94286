"""What a scan need not carry, and scans that are faster unrolled."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites

# A binary search of a table with 2**16 entries takes so many turns.
UNROLLED_TURNS = 17


@rewrites(ops.Scan)
def simplify_scans(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A scan of one turn becomes its body. Unchanged carries, and xs that repeat, are read from outside.

    Always exact: each turn sees the values that it saw before.
    """
    (body,), count = op.bodies, op.carries
    if op.length == 1:
        firsts = [make.reshape(builder, x, port.shape) for x, port in zip(op.inputs, body.inputs)]
        return [
            make.reshape(builder, y, stack.shape) for y, stack in zip(builder.inline(body, firsts), op.outputs)
        ]
    steady = {i: op.inputs[i] for i in range(count) if body.outputs[i] is body.inputs[i]}
    for i, x in enumerate(op.inputs[count:], count):
        if (value := builder.uniform_value(x)) is not None:
            steady[i] = make.full(builder, value, body.inputs[i].type)
        elif (spread := builder.made_by(x, ops.Broadcast)) and 0 not in spread.axes:
            steady[i] = make.broadcast(builder, spread.inputs[0], x.shape[1:], [axis - 1 for axis in spread.axes])
    if not steady:
        return None
    varying = [i for i in range(len(op.inputs)) if i not in steady]
    kept = [i for i in range(len(op.outputs)) if i >= count or i not in steady]
    with builder.scope() as scope:
        ports = [steady.get(i) or Tensor(*port.type) for i, port in enumerate(body.inputs)]
        results = builder.inline(body, ports)
        body = scope.graph([ports[i] for i in varying], [results[i] for i in kept])
    leaner = op.but(bodies=(body,), carries=sum(i < count for i in varying))
    made = dict(
        zip(kept, builder.add(leaner, [op.inputs[i] for i in varying], [op.outputs[i].type for i in kept]))
    )
    return [made.get(i) or op.inputs[i] for i in range(len(op.outputs))]


@rewrites(ops.Scan)
def unroll_searches(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A few turns of arithmetic and lookups, as in `searchsorted`, are written out, for a region to hold.

    Always exact: the turns and their order stay.
    """
    (body,) = op.bodies
    lookups = [each for each in body.ops if isinstance(each, ops.Lookup)]
    has_only_carries = len(op.inputs) == len(op.outputs) == op.carries
    if not lookups or not has_only_carries or op.length > UNROLLED_TURNS:
        return None
    if not all(each.is_fusible or each in lookups for each in body.ops):
        return None
    return functools.reduce(lambda state, _: builder.inline(body, state), range(op.length), list(op.inputs))
