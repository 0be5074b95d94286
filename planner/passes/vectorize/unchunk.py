"""A scan over chunks of particles becomes its body on all of them, so that they keep their locality."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.rowwise import MAX_DEPTH, NotRowWise, before_barriers, dims_of, put_dims
from planner.ir.tensor import Tensor, Type, category, is_inexact
from planner.passes.rewriting import rewrites
from planner.passes.vectorize.widening import CROWDED, Widening, repeated

# The reduction that repeating an elementwise primitive amounts to.
REDUCTIONS = {"add": "sum", "add_any": "sum", "sub": "sum", "max": "max", "min": "min", "and": "and", "or": "or"}


@rewrites(ops.Scan)
def unchunk(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """`lax.map(f, x.reshape(-1, 1000, 3))` becomes `f(x)`, and a scan that paints chunks becomes one paint.

    Exact, up to the order of terms, if the body works row by row and each carry is combined in one way only.
    A sum of the chunks' own sums is taken in double precision. A body whose rows are too wide stays a loop,
    over chunks that are drawn from all devices.
    """
    return all_chunks_at_once(builder, op)


def all_chunks_at_once(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    (body,), carries, xs = op.bodies, op.inputs[: op.carries], op.inputs[op.carries :]
    if op.effectful or not any(x.ndim > 1 and x.shape[1] > 1 for x in xs):
        return None
    loop = _Loop(builder, body, carries, xs)
    try:
        totals = list(map(loop.accumulated, body.outputs, body.inputs, carries))
        ys = list(map(loop.stacked, body.outputs[len(carries) :]))
    except NotRowWise:
        return None
    if loop.widen.is_affordable:
        return [*totals, *ys]
    is_by_rows = all(x.shape[1:2] == (loop.size,) for x in xs) and loop.stacks_rows
    is_by_rows &= all(category(y.dtype) != "key" for y in ys)
    return _dealt(builder, op, loop.size) if is_by_rows else None


def _dealt(builder: Builder, op: ops.Scan, size: int) -> Sequence[Tensor]:
    """The same loop, with the rows dealt to the chunks in turn. Each then has some of every device's own."""

    (body,), length, count = op.bodies, op.length, op.carries
    xs = [make.reshape(builder, x, (size, length, *x.shape[2:])) for x in op.inputs[count:]]
    stacks = [make.full(builder, 0, Type((size, length, *y.shape[1:]), y.dtype)) for y in body.outputs[count:]]
    carries = [*op.inputs[:count], *stacks]
    # Slices are taken and put in place, since stacks would be copies in another order.
    with builder.scope() as scope:
        ports, turn = [Tensor(*each.type) for each in carries], Tensor((), np.dtype(np.int32))
        made = builder.inline(body, [*ports[:count], *(make.element(builder, x, turn, 1) for x in xs)])
        filled = (make.with_element(builder, stack, y, turn, 1) for stack, y in zip(ports[count:], made[count:]))
        body = scope.graph([*ports, turn], [*made[:count], *filled])
    loop, turns = op.but(bodies=(body,), carries=len(carries)), make.iota(builder, turn.dtype, (length,), 0)
    results = builder.add(loop, [*carries, turns], [each.type for each in carries])
    return [*results[:count], *(make.reshape(builder, y, (length, size, *y.shape[2:])) for y in results[count:])]


class _Loop:
    """Says what a tensor of the body comes to over all turns, or raises `NotRowWise`."""

    def __init__(self, builder: Builder, body: Graph, carries: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        self.builder = builder
        self.elements = dict(zip(body.inputs[len(carries) :], xs))
        self.length, self.size = xs[0].shape[0], max(x.shape[1] for x in xs if x.ndim > 1)
        self.inside = {*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)}
        self.steady = {
            port: start
            for port, end, start in zip(body.inputs, body.outputs, carries)
            if before_barriers(builder.producers, end) is port
        }
        self.widen = Widening(builder, self.length * self.size, self._leaf)
        self._patience = MAX_DEPTH
        self.stacks_rows = True  # whether each stack so far has a turn's rows first

    def _leaf(self, tensor: Tensor, dim: int | None) -> Tensor | None:
        if tensor not in self.elements:
            return None if dim is not None else self.steady.get(tensor) if tensor in self.inside else tensor
        if dim != 0 or tensor.shape[0] != self.size:
            raise NotRowWise
        return make.reshape(self.builder, self.elements[tensor], (self.length * self.size, *tensor.shape[1:]))

    def _maker(self, tensor: Tensor) -> Op:
        """Only a few ops lie between the rows and a result, so a long search has failed."""
        self._patience -= 1
        op = self.builder.producers.get(before_barriers(self.builder.producers, tensor))
        if op is None or self._patience < 0:
            raise NotRowWise
        return op

    def _rows_in(self, tensor: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape) if size == self.size]

    def accumulated(self, total: Tensor, carry: Tensor, start: Tensor, how: str = "") -> Tensor:
        """Turns may change places only if all that they add to a carry is combined in one way."""
        if before_barriers(self.builder.producers, total) is carry:
            return start
        op = self._maker(total)
        own = op.how if isinstance(op, ops.Put) else REDUCTIONS.get(_function(op))
        if not own or how not in ("", own):
            raise NotRowWise
        if isinstance(op, ops.Put):
            return self._put(op, self.accumulated(op.inputs[0], carry, start, own))
        for earlier in (0,) if _function(op) == "sub" else (0, 1):
            with contextlib.suppress(NotRowWise):
                before, term = self.accumulated(op.inputs[earlier], carry, start, own), op.inputs[1 - earlier]
                combined = self._combined(term, own, self._accumulator(op, term))
                terms = [before, make.convert(self.builder, combined, term.dtype)]
                return repeated(self.builder, op, terms[::-1] if earlier else terms, [total.shape])[0]
        raise NotRowWise

    def _accumulator(self, op: Op, term: Tensor) -> np.dtype:
        """The type in which a term keeps, over all rows, the range and accuracy that it had over a chunk."""
        if REDUCTIONS[_function(op)] != "sum" or not is_inexact(term.dtype):
            return term.dtype
        is_sparse = self.length * self.size <= CROWDED * term.size
        if _function(op) == "add_any" and is_sparse and term.dtype.itemsize >= 4:
            return term.dtype
        return np.dtype(np.complex128 if category(term.dtype) == "complex" else np.float64)

    def _put(self, op: ops.Put, grid: Tensor) -> Tensor:
        for dim in self._rows_in(op.rows):
            with contextlib.suppress(NotRowWise):
                *where, values = self.widen.operands(op, put_dims(op, dim))
                return self.builder.add(
                    op, [grid, *where, make.convert(self.builder, values, grid.dtype)], [grid.type]
                )[0]
        raise NotRowWise

    def _combined(self, term: Tensor, how: str, dtype: np.dtype) -> Tensor:
        """The sum, maximum or the like of a term, in `dtype`."""
        builder, op = self.builder, self._maker(term)

        def again(operands: Sequence[Tensor]) -> Tensor:
            return builder.add(op, [make.convert(builder, x, dtype) for x in operands], [Type(term.shape, dtype)])[
                0
            ]

        if how == "sum" and builder.uniform_value(term) == 0:
            return make.convert(builder, self.widen(term, None), dtype)
        if isinstance(op, ops.Put) and op.how == how:
            return self._put(op, self._combined(op.inputs[0], how, dtype))
        is_plain = not isinstance(op, ops.Dot) or not op.has_algorithm
        if isinstance(op, ops.Reduce | ops.Dot) and is_plain and op.how == how and (einsum := op.einsum):
            (first, *_), (kept,) = einsum.inputs, einsum.outputs
            for label in (first[dim] for dim in self._rows_in(op.inputs[0]) if first[dim] not in kept):
                with contextlib.suppress(NotRowWise):
                    return again(self.widen.operands(op, dims_of(label, einsum.inputs)))
        name = _function(op)
        passes = isinstance(op, ops.Reshape | ops.Transpose) or (isinstance(op, ops.Reduce) and op.how == how)
        if passes or REDUCTIONS.get(name) == how or (name, how) == ("neg", "sum"):
            return again([self._combined(each, how, dtype) for each in op.inputs])
        if how == "sum" and name in ("mul", "div") and is_inexact(term.dtype):
            for at in (1,) if name == "div" else (0, 1):
                factor = builder.uniform_value(op.inputs[at])
                if factor is not None and factor != 0 and np.isfinite(factor) and factor.dtype == term.dtype:
                    terms = [self._combined(op.inputs[1 - at], how, dtype), self.widen(op.inputs[at], None)]
                    return again(terms if at else terms[::-1])
        raise NotRowWise

    def stacked(self, y: Tensor) -> Tensor:
        builder, shape = self.builder, (self.length, *y.shape)
        for dim in self._rows_in(y):
            with contextlib.suppress(NotRowWise):
                apart = make.reshape(builder, self.widen(y, dim), (*y.shape[:dim], self.length, *y.shape[dim:]))
                self.stacks_rows &= dim == 0
                return make.transpose(builder, apart, [dim, *(d for d in range(apart.ndim) if d != dim)])
        self.stacks_rows = False
        if not y.ndim:
            with contextlib.suppress(NotRowWise):
                return make.broadcast(builder, self.widen(y, None), shape, ())
        op = self._maker(y)
        if isinstance(op, ops.Reduce) or (isinstance(op, ops.Elementwise) and not y.ndim):
            return repeated(builder, op.batched(), list(map(self.stacked, op.inputs)), [shape])[0]
        raise NotRowWise


def _function(op: Op) -> str:
    return op.function if isinstance(op, ops.Elementwise) else ""
