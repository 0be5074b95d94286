"""Simplifies scans, and unrolls the short ones that belong inside a particle kernel."""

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

# A binary search of a table with 2**16 entries takes this many iterations.
MAX_SEARCH_ITERATIONS = 17


@rewrites(ops.Scan)
def simplify_scans(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A scan of one iteration becomes its body, and the body of any other reads invariant values from outside.

    The invariant values are the carries that the body returns unchanged, and the xs whose elements are all equal.
    Always exact: each iteration sees the same values as before.
    """
    (body,), count = op.bodies, op.carries
    if op.length == 1:
        firsts = [make.reshape(builder, x, port.shape) for x, port in zip(op.inputs, body.inputs)]
        return [
            make.reshape(builder, y, stack.shape) for y, stack in zip(builder.inline(body, firsts), op.outputs)
        ]
    invariant = {i: op.inputs[i] for i in range(count) if body.outputs[i] is body.inputs[i]}
    for i, x in enumerate(op.inputs[count:], count):
        if (value := builder.uniform_value(x)) is not None:
            invariant[i] = make.full(builder, value, body.inputs[i].type)
        elif (spread := builder.produced_by(x, ops.Broadcast)) and 0 not in spread.axes:
            invariant[i] = make.broadcast(
                builder, spread.inputs[0], x.shape[1:], [axis - 1 for axis in spread.axes]
            )
    if not invariant:
        return None
    varying = [i for i in range(len(op.inputs)) if i not in invariant]
    kept = [i for i in range(len(op.outputs)) if i >= count or i not in invariant]
    with builder.scope() as scope:
        ports = [invariant.get(i) or Tensor(*port.type) for i, port in enumerate(body.inputs)]
        results = builder.inline(body, ports)
        body = scope.graph([ports[i] for i in varying], [results[i] for i in kept])
    simpler = op.but(bodies=(body,), carries=sum(i < count for i in varying))
    outputs = dict(
        zip(kept, builder.add(simpler, [op.inputs[i] for i in varying], [op.outputs[i].type for i in kept]))
    )
    return [outputs.get(i) or op.inputs[i] for i in range(len(op.outputs))]


@rewrites(ops.Scan)
def unroll_searches(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A short scan of arithmetic and table lookups, as in `searchsorted`, is unrolled to fit in one kernel.

    Always exact: the iterations and their order are unchanged.
    """
    (body,) = op.bodies
    lookups = [each for each in body.ops if isinstance(each, ops.Lookup)]
    has_only_carries = len(op.inputs) == len(op.outputs) == op.carries
    if not lookups or not has_only_carries or op.length > MAX_SEARCH_ITERATIONS:
        return None
    if not all(each.is_fusible or each in lookups for each in body.ops):
        return None
    return functools.reduce(lambda state, _: builder.inline(body, state), range(op.length), list(op.inputs))


@rewrites(ops.Scan)
def unroll_stencils(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """A scan over the corners of a paint or read is unrolled, so that they share one kernel and one halo exchange.

    Always exact: the iterations and their order are unchanged.
    """
    if not _is_over_corners(builder, op):
        return None
    (body,), state = op.bodies, list(op.inputs[: op.carries])
    stacks: list[dict[int, Tensor]] = [{} for _ in op.outputs[op.carries :]]
    for iteration in range(op.length)[:: -1 if op.reverse else 1]:
        xs = zip(op.inputs[op.carries :], body.inputs[op.carries :])
        elements = [make.reshape(builder, make.sliced(builder, x, 0, iteration, 1), port.shape) for x, port in xs]
        results = builder.inline(body, [*state, *elements])
        state = results[: op.carries]
        for stack, y in zip(stacks, results[op.carries :]):
            stack[iteration] = make.reshape(builder, y, (1, *y.shape))
    return [*state, *(make.concatenate(builder, [stack[at] for at in range(op.length)], 0) for stack in stacks)]


def _is_over_corners(builder: Builder, op: ops.Scan) -> bool:
    """Whether the scan runs over corners, and not over time steps or chunks of particles.

    It then has few iterations, each of which paints or reads a few cells for each particle. The indices may depend
    on the loop's counter and its xs, but on no other carry.
    """
    (body,), scale = op.bodies, builder.scale
    accesses = [
        each for each in body.ops if isinstance(each, ops.Indexing) and scale.is_large(each.inputs[0].size)
    ]
    if not accesses or op.effectful or op.length * len(accesses) > MAX_CORNERS:
        return False
    if not all(map(is_unrollable, body.ops)):
        return False
    # Inside another loop each iteration may have few rows, although all iterations together have many.
    is_wide = [math.prod(size for size in each.rows.shape if size <= SHORT) >= 8 for each in accesses]
    if any(is_wide) or not (len(builder.scopes) > 1 or all(scale.is_large(each.rows.size) for each in accesses)):
        return False
    counters = counters_of(builder, op)
    from_carries = {port for port in body.inputs[: op.carries] if port not in counters}
    for each in body.ops:
        if not from_carries.isdisjoint(each.inputs):
            from_carries.update(each.outputs)
    indices = (each.inputs[isinstance(each, ops.Put) : 1 + len(each.indices)] for each in accesses)
    return all(map(from_carries.isdisjoint, indices)) and not _is_over_chunks(builder, op, accesses)


def _is_over_chunks(builder: Builder, op: ops.Scan, accesses: Sequence[ops.Indexing]) -> bool:
    """Whether each iteration has particles of its own, which it picks from a longer array or receives as xs."""
    rows = max(size for each in accesses for size in (1, *each.rows.shape))
    if any(isinstance(each, ops.Take) and [index.size for index in each.indices] == [rows] for each in accesses):
        return True
    # Stacked corners lead back to a stack or to a few offsets, and chunks to a reshape or an argument.
    stacks = [x for x in op.inputs[op.carries :] if rows > SHORT and rows in x.shape[1:]]
    return any(
        not builder.scale.is_small(origin.tensor.size) and not isinstance(origin.producer, ops.Move)
        for x in stacks
        for origin in origins(builder.producers, x, 0)
    )
