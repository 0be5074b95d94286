"""Simplifies scans, and unrolls the short ones that belong inside a particle kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.exact import EXACT
from planner.ir.graph import Graph, Op
from planner.ir.rowwise import is_unrollable, origins
from planner.ir.tensor import Tensor, category
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.counters import counters_of
from planner.sharding.scale import MAX_CORNERS, SHORT, Scale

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


@rewrites(ops.Loop)
def unroll_stencils(builder: Builder, op: ops.Loop) -> Sequence[Tensor] | None:
    """A loop over the corners of a paint or read is unrolled, so that they share one kernel and one halo exchange.

    It may be a scan, a `while` loop that counts, or several of those inside each other. Exact up to the order
    in which a paint adds its terms.
    """
    scan = _as_scan(builder, op)
    return _unrolled(builder, scan) if scan and _is_over_corners(builder, scan) else None


def _as_scan(builder: Builder, op: Op) -> ops.Scan | None:
    """The op if it is a scan, or an equal scan if it is a `while` loop that counts a few steps to a constant."""
    if not isinstance(op, ops.While):
        return op if isinstance(op, ops.Scan) else None
    test, step = op.bodies
    comparison = builder.applied(test.outputs[0], "lt", "le", "gt", "ge", "ne")
    if comparison is None:
        return None
    scan = ops.Scan(op.carries, 0, inputs=op.inputs, outputs=op.outputs, bodies=(step,), effectful=op.effectful)
    values = {tensor: builder.values[tensor] for tensor in comparison.inputs if tensor in builder.values}
    counters = counters_of(builder, scan)
    for tested, port, start, end in zip(test.inputs, step.inputs, op.inputs, step.outputs):
        if port in counters:
            first, by = counters[port]
            values[tested] = (first + by * np.arange(MAX_CORNERS + 1)).astype(port.dtype)
        elif end is port and not port.ndim and start in builder.values:
            values[tested] = builder.values[start]
    if not all(tensor in values for tensor in comparison.inputs):
        return None
    continues = EXACT[comparison.function](*(values[tensor] for tensor in comparison.inputs))
    length = int(np.argmin(continues))
    return scan.but(length=length) if length else None


def _unrolled(builder: Builder, op: ops.Scan) -> list[Tensor]:
    (body,), state = op.bodies, list(op.inputs[: op.carries])
    stacks: list[dict[int, Tensor]] = [{} for _ in op.outputs[op.carries :]]
    for iteration in range(op.length)[:: -1 if op.reverse else 1]:
        xs = zip(op.inputs[op.carries :], body.inputs[op.carries :])
        elements = [make.reshape(builder, make.sliced(builder, x, 0, iteration, 1), port.shape) for x, port in xs]
        results = _one_iteration(builder, body, [*state, *elements])
        state = results[: op.carries]
        for stack, y in zip(stacks, results[op.carries :]):
            stack[iteration] = make.reshape(builder, y, (1, *y.shape))
    return [*state, *(make.concatenate(builder, [stack[at] for at in range(op.length)], 0) for stack in stacks)]


def _one_iteration(builder: Builder, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Adds a copy of the body, with its own loops unrolled, and without the barriers of `jax.checkpoint`.

    Those would put each corner in a kernel of its own, and a kernel recomputes what is too wide to store anyway.
    """
    copies = dict(zip(body.inputs, inputs, strict=True))
    for op in body.ops:
        if isinstance(op, ops.Barrier):
            results = [copies.get(tensor, tensor) for tensor in op.inputs]
        elif isinstance(op, ops.Elementwise) and op.function == "add_any" and len(body.users[op.inputs[1]]) == 1:
            with builder.at(Place.of(op)):
                results = [_sum_of_paints(builder, *(copies.get(tensor, tensor) for tensor in op.inputs))]
        else:
            results = builder.inline(Graph((), (op,), op.outputs), (), copies)
        if isinstance(op, ops.Loop) and (inner := _as_scan(builder, builder.scopes[-1].ops[-1])):
            builder.scopes[-1].ops.pop()
            results = _unrolled(builder, inner)
        copies.update(zip(op.outputs, results))
    return [copies.get(tensor, tensor) for tensor in body.outputs]


def _sum_of_paints(builder: Builder, grid: Tensor, other: Tensor) -> Tensor:
    """Adds two grids. If the second was painted from zero, its corners are painted onto the first instead.

    In a gradient each inner loop paints a grid of its own, which would need a halo exchange of its own.
    """
    puts, start = list[ops.Put](), other
    while (put := builder.produced_by(start, ops.Put)) and put.how == "sum":
        puts, start = [put, *puts], put.inputs[0]
    if not puts or builder.uniform_value(start) != 0 or grid.type != other.type:
        return make.apply(builder, "add_any", grid, other)
    for put in puts:
        (grid,) = builder.add(put, [grid, *put.inputs[1:]], [grid.type])
    return grid


def _is_over_corners(builder: Builder, op: ops.Scan) -> bool:
    """Whether the scan runs over corners, and not over time steps or chunks of particles.

    It then has few iterations, each of which paints or reads a few cells for each particle. The indices may depend
    on the loop's counters and its xs, but on no other carry.
    """
    (body,), scale = op.bodies, builder.scale
    trips = {
        each: count
        for each, count in body.walk(op.length)
        if isinstance(each, ops.Indexing) and scale.is_large(each.inputs[0].size)
    }
    accesses = list(trips)
    if not accesses or op.effectful or sum(trips.values()) > MAX_CORNERS:
        return False
    if not all(_may_surround_corners(each, scale) for each, _ in body.walk()):
        return False
    # Inside another loop each iteration may have few rows, although all iterations together have many.
    is_wide = [math.prod(size for size in each.rows.shape if size <= SHORT) >= 8 for each in accesses]
    if any(is_wide) or not (len(builder.scopes) > 1 or all(scale.is_large(each.rows.size) for each in accesses)):
        return False
    evolving = _evolving(op, set(), scale)
    indices = (each.inputs[isinstance(each, ops.Put) : 1 + len(each.indices)] for each in accesses)
    choices = (each.inputs for each, _ in body.walk() if isinstance(each, ops.Cond))
    return all(map(evolving.isdisjoint, (*indices, *choices))) and not _is_over_chunks(builder, op, accesses)


def _may_surround_corners(op: Op, scale: Scale) -> bool:
    """Whether a loop over corners may hold the op: it fits in a kernel, picks an offset, or is control flow."""
    is_on_offsets = not any(scale.is_large(tensor.size) for tensor in (*op.reads, *op.outputs))
    is_on_offsets = is_on_offsets and isinstance(op, ops.Bind) and not op.primitive.has_bodies
    return is_unrollable(op) or is_on_offsets or isinstance(op, ops.Barrier | ops.Cond | ops.Scan)


def _evolving(op: Op, known: set[Tensor], scale: Scale) -> set[Tensor]:
    """Adds to `known` the tensors in the op's bodies that depend on those, or on a carry other than a counter."""
    for body in op.bodies:
        if isinstance(op, ops.Scan):
            for i, (port, given) in enumerate(zip(body.inputs, op.inputs)):
                is_counter = scale.is_small(port.size) and category(port.dtype) in ("int", "uint")
                if given in known or (i < op.carries and not is_counter):
                    known.add(port)
        for each in body.ops:
            _evolving(each, known, scale)
            if isinstance(each, ops.Barrier):
                known.update(new for old, new in zip(each.inputs, each.outputs) if old in known)
            elif not known.isdisjoint(each.reads):
                known.update(each.outputs)
    return known


def _is_over_chunks(builder: Builder, op: ops.Scan, accesses: Sequence[ops.Indexing]) -> bool:
    """Whether each iteration has particles of its own, which it picks from a longer array or receives as xs."""
    rows = max(size for each in accesses for size in (1, *each.rows.shape))
    if any(isinstance(each, ops.Take) and [index.size for index in each.indices] == [rows] for each in accesses):
        return True
    # Stacked corners lead back to a stack or to a few offsets, and chunks to a reshape or an argument. An inner
    # loop may take its chunks in any shape.
    is_nest = any(isinstance(each, ops.Scan) for each, _ in op.bodies[0].walk())
    stacks = [x for x in op.inputs[op.carries :] if is_nest or (rows > SHORT and rows in x.shape[1:])]
    return any(
        not builder.scale.is_small(origin.tensor.size) and not isinstance(origin.producer, ops.Move)
        for x in stacks
        for origin in origins(builder.producers, x, 0)
    )
