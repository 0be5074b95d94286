"""What a scan need not carry, and scans that are faster unrolled."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.rowwise import is_unrollable, origins
from planner.ir.tensor import Tensor
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.counters import counters_of
from planner.sharding.scale import MAX_CORNERS, SHORT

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
        elif (spread := builder.produced_by(x, ops.Broadcast)) and 0 not in spread.axes:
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


@rewrites(ops.Scan)
def unroll_stencils(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A scan over the corners of a stencil is written out, so that they share one region and one halo exchange.

    Always exact: the turns and their order stay.
    """
    if not _is_over_corners(builder, op):
        return None
    (body,), state = op.bodies, list(op.inputs[: op.carries])
    stacks: list[dict[int, Tensor]] = [{} for _ in op.outputs[op.carries :]]
    for turn in range(op.length)[:: -1 if op.reverse else 1]:
        xs = zip(op.inputs[op.carries :], body.inputs[op.carries :])
        elements = [make.reshape(builder, make.sliced(builder, x, 0, turn, 1), port.shape) for x, port in xs]
        results = builder.inline(body, [*state, *elements])
        state = results[: op.carries]
        for stack, y in zip(stacks, results[op.carries :]):
            stack[turn] = make.reshape(builder, y, (1, *y.shape))
    return [*state, *(make.concatenate(builder, [stack[at] for at in range(op.length)], 0) for stack in stacks)]


def _is_over_corners(builder: Builder, op: ops.Scan) -> bool:
    """Few turns paint or read a few cells a row, at places that follow from the turn's number and small arrays."""
    (body,), scale = op.bodies, builder.scale
    visits = [each for each in body.ops if isinstance(each, ops.Indexing) and scale.is_large(each.inputs[0].size)]
    if not visits or op.effectful or op.length * len(visits) > MAX_CORNERS:
        return False
    if not all(map(is_unrollable, body.ops)):
        return False
    # Within another loop a turn may have few rows, and yet all of them together be many.
    is_wide = [math.prod(size for size in each.rows.shape if size <= SHORT) >= 8 for each in visits]
    if any(is_wide) or not (len(builder.scopes) > 1 or all(scale.is_large(each.rows.size) for each in visits)):
        return False
    counters = counters_of(builder, op)
    moving = {port for port in body.inputs[: op.carries] if port not in counters}
    for each in body.ops:
        if not moving.isdisjoint(each.inputs):
            moving.update(each.outputs)
    places = (each.inputs[isinstance(each, ops.Put) : 1 + len(each.indices)] for each in visits)
    return all(map(moving.isdisjoint, places)) and not _is_over_chunks(builder, op, visits)


def _is_over_chunks(builder: Builder, op: ops.Scan, visits: Sequence[ops.Indexing]) -> bool:
    """Whether each turn has particles of its own: it takes them from a longer array, or they come with it."""
    rows = max(size for each in visits for size in (1, *each.rows.shape))
    if any(isinstance(each, ops.Take) and [index.size for index in each.indices] == [rows] for each in visits):
        return True
    # Stacked corners lead back to a stack or to a few offsets, and chunks to a reshape or an argument.
    stacks = [x for x in op.inputs[op.carries :] if rows > SHORT and rows in x.shape[1:]]
    return any(
        not builder.scale.is_small(origin.tensor.size) and not isinstance(origin.producer, ops.Move)
        for x in stacks
        for origin in origins(builder.producers, x, 0)
    )
