"""Replaces a scan over chunks of particles by its body on all particles at once.

Users write chunks to save memory on one device. On many devices each chunk is stored on only a few of them, so it
would have to be redistributed, far from its part of the grid. A kernel saves the same memory without chunks.
"""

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

# For each elementwise function, the reduction that a loop computes by applying it to a carry again and again.
REDUCTIONS = {"add": "sum", "add_any": "sum", "sub": "sum", "max": "max", "min": "min", "and": "and", "or": "or"}


@rewrites(ops.Scan)
def unchunk(builder: Builder, op: ops.Scan) -> Sequence[Tensor] | None:
    """`lax.map(f, x.reshape(-1, 1000, 3))` becomes `f(x)`, and a scan that paints chunks becomes one paint.

    Exact, up to the order of terms, if the body is row-wise and each carry is combined in only one way, such as by
    adding. A sum of the chunks' own sums is computed in double precision, to keep its accuracy. If the rows are
    too wide to process all at once, the scan stays, but each chunk takes rows from all devices.
    """
    return all_chunks_at_once(builder, op)


def all_chunks_at_once(builder: Builder, op: ops.Scan, any_width: bool = False) -> Sequence[Tensor] | None:
    """Adds what replaces the scan and returns its results, or returns `None` if `unchunk` does not apply.

    With `any_width`, all rows are taken at once however large their tensors become.
    """
    (body,), carries, xs = op.bodies, op.inputs[: op.carries], op.inputs[op.carries :]
    if op.effectful or not any(x.ndim > 1 and x.shape[1] > 1 for x in xs):
        return None
    loop = _ChunkedLoop(builder, body, carries, xs)
    try:
        totals = list(map(loop.accumulated, body.outputs, body.inputs, carries))
        ys = list(map(loop.stacked, body.outputs[len(carries) :]))
    except NotRowWise:
        return None
    if any_width or loop.widen.is_affordable:
        return [*totals, *ys]
    is_row_wise = all(x.shape[1:2] == (loop.size,) for x in xs) and loop.stacks_rows
    is_row_wise &= all(category(y.dtype) != "key" for y in ys)
    return _with_interleaved_chunks(builder, op, loop.size) if is_row_wise else None


def _with_interleaved_chunks(builder: Builder, op: ops.Scan, size: int) -> Sequence[Tensor]:
    """The same loop with row i in chunk `i % length`, so that each chunk has some rows on every device."""

    (body,), length, count = op.bodies, op.length, op.carries
    xs = [make.reshape(builder, x, (size, length, *x.shape[2:])) for x in op.inputs[count:]]
    stacks = [make.full(builder, 0, Type((size, length, *y.shape[1:]), y.dtype)) for y in body.outputs[count:]]
    carries = [*op.inputs[:count], *stacks]
    # The loop slices its inputs and updates its results in place, since xs and ys would be transposed copies.
    with builder.scope() as scope:
        ports, iteration = [Tensor(*each.type) for each in carries], Tensor((), np.dtype(np.int32))
        results_inside = builder.inline(
            body, [*ports[:count], *(make.element(builder, x, iteration, 1) for x in xs)]
        )
        filled = (
            make.with_element(builder, stack, y, iteration, 1)
            for stack, y in zip(ports[count:], results_inside[count:])
        )
        body = scope.graph([*ports, iteration], [*results_inside[:count], *filled])
    loop, iterations = (
        op.but(bodies=(body,), carries=len(carries)),
        make.iota(builder, iteration.dtype, (length,), 0),
    )
    results = builder.add(loop, [*carries, iterations], [each.type for each in carries])
    return [*results[:count], *(make.reshape(builder, y, (length, size, *y.shape[2:])) for y in results[count:])]


class _ChunkedLoop:
    """Computes what the tensors of a scan's body amount to over all iterations, or raises `NotRowWise`.

    Attributes:
        elements: For each of the body's inputs that is not a carry, the stacked array that it is an element of.
        length: The trip count.
        size: The number of rows in a chunk.
        inside: The tensors that the body defines.
        invariant: For each carry that the body returns unchanged, its initial value.
        widen: Computes a tensor of the body for the rows of all chunks.
        stacks_rows: Whether all results that were stacked so far have the chunk's rows as their first dimension.
    """

    def __init__(self, builder: Builder, body: Graph, carries: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        self.builder = builder
        self.elements = dict(zip(body.inputs[len(carries) :], xs))
        self.length, self.size = xs[0].shape[0], max(x.shape[1] for x in xs if x.ndim > 1)
        self.inside = {*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)}
        self.invariant = {
            port: start
            for port, end, start in zip(body.inputs, body.outputs, carries)
            if before_barriers(builder.producers, end) is port
        }
        self.widen = Widening(builder, self.length * self.size, self._leaf)
        self._steps_left = MAX_DEPTH
        self.stacks_rows = True

    def _leaf(self, tensor: Tensor, dim: int | None) -> Tensor | None:
        if tensor not in self.elements:
            return None if dim is not None else self.invariant.get(tensor) if tensor in self.inside else tensor
        if dim != 0 or tensor.shape[0] != self.size:
            raise NotRowWise
        return make.reshape(self.builder, self.elements[tensor], (self.length * self.size, *tensor.shape[1:]))

    def _producer(self, tensor: Tensor) -> Op:
        """The tensor's producer. Only a few ops lie between the rows and a result, so a long search gives up."""
        self._steps_left -= 1
        op = self.builder.producers.get(before_barriers(self.builder.producers, tensor))
        if op is None or self._steps_left < 0:
            raise NotRowWise
        return op

    def _possible_row_dims(self, tensor: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape) if size == self.size]

    def accumulated(self, total: Tensor, carry: Tensor, start: Tensor, how: str = "") -> Tensor:
        """The final value of a carry, which has the value `start` before the loop and `total` after an iteration.

        Iterations may be reordered only if all that they contribute is combined in one way, which is `how` if
        given.
        """
        if before_barriers(self.builder.producers, total) is carry:
            return start
        op = self._producer(total)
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
        """The dtype in which a sum over all rows keeps the range and accuracy that it had in chunks."""
        if REDUCTIONS[_function(op)] != "sum" or not is_inexact(term.dtype):
            return term.dtype
        is_sparse = self.length * self.size <= CROWDED * term.size
        if _function(op) == "add_any" and is_sparse and term.dtype.itemsize >= 4:
            return term.dtype
        return np.dtype(np.complex128 if category(term.dtype) == "complex" else np.float64)

    def _put(self, op: ops.Put, grid: Tensor) -> Tensor:
        """Adds one put of the rows of all chunks into the grid."""
        for dim in self._possible_row_dims(op.rows):
            with contextlib.suppress(NotRowWise):
                *where, values = self.widen.operands(op, put_dims(op, dim))
                return self.builder.add(
                    op, [grid, *where, make.convert(self.builder, values, grid.dtype)], [grid.type]
                )[0]
        raise NotRowWise

    def _combined(self, term: Tensor, how: str, dtype: np.dtype) -> Tensor:
        """The reduction `how` of a term over all iterations, in `dtype`."""
        builder, op = self.builder, self._producer(term)

        def with_operands(operands: Sequence[Tensor]) -> Tensor:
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
            for label in (first[dim] for dim in self._possible_row_dims(op.inputs[0]) if first[dim] not in kept):
                with contextlib.suppress(NotRowWise):
                    return with_operands(self.widen.operands(op, dims_of(label, einsum.inputs)))
        name = _function(op)
        commutes = isinstance(op, ops.Reshape | ops.Transpose) or (isinstance(op, ops.Reduce) and op.how == how)
        if commutes or REDUCTIONS.get(name) == how or (name, how) == ("neg", "sum"):
            return with_operands([self._combined(each, how, dtype) for each in op.inputs])
        if how == "sum" and name in ("mul", "div") and is_inexact(term.dtype):
            for at in (1,) if name == "div" else (0, 1):
                factor = builder.uniform_value(op.inputs[at])
                if factor is not None and factor != 0 and np.isfinite(factor) and factor.dtype == term.dtype:
                    terms = [self._combined(op.inputs[1 - at], how, dtype), self.widen(op.inputs[at], None)]
                    return with_operands(terms if at else terms[::-1])
        raise NotRowWise

    def stacked(self, y: Tensor) -> Tensor:
        """The stack of the values that one of the body's results has in all iterations."""
        builder, shape = self.builder, (self.length, *y.shape)
        for dim in self._possible_row_dims(y):
            with contextlib.suppress(NotRowWise):
                by_chunk = make.reshape(builder, self.widen(y, dim), (*y.shape[:dim], self.length, *y.shape[dim:]))
                self.stacks_rows &= dim == 0
                return make.transpose(builder, by_chunk, [dim, *(d for d in range(by_chunk.ndim) if d != dim)])
        self.stacks_rows = False
        if not y.ndim:
            with contextlib.suppress(NotRowWise):
                return make.broadcast(builder, self.widen(y, None), shape, ())
        op = self._producer(y)
        if isinstance(op, ops.Reduce) or (isinstance(op, ops.Elementwise) and not y.ndim):
            return repeated(builder, op.batched(), list(map(self.stacked, op.inputs)), [shape])[0]
        raise NotRowWise


def _function(op: Op) -> str:
    return op.function if isinstance(op, ops.Elementwise) else ""
