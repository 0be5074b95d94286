"""A scan over chunks of particles becomes its body on all of them, so that they keep their locality."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from autopm.tracing import ops
from autopm.tracing.builder import Builder
from autopm.tracing.pieces import put_pieces
from autopm.tracing.widening import MAX_DEPTH, NotByRows, Widening, before_barriers, dims_of, put_dims, repeated
from planner.graph import Graph, Op, Tensor
from planner.signature import Einsum, Indexing, pointwise

# The reduction that repeating an elementwise primitive amounts to.
REDUCTIONS = {"add": "sum", "add_any": "sum", "sub": "sum", "max": "max", "min": "min", "and": "and", "or": "or"}


def over_all_chunks(
    builder: Builder, body: Graph, carries: Sequence[Tensor], xs: Sequence[Tensor]
) -> list[Tensor] | None:
    """The results of a scan whose body works row by row and whose carries only accumulate."""
    if not any(x.ndim > 1 and x.shape[1] > 1 for x in xs):
        return None
    loop = _Loop(builder, body, carries, xs)
    try:
        totals = list(map(loop.accumulated, body.outputs, body.inputs, carries))
        ys = list(map(loop.stacked, body.outputs[len(carries) :]))
    except NotByRows:
        return None
    return [*totals, *ys] if loop.widen.is_affordable else None


class _Loop:
    """Says what a tensor of the body comes to over all turns, or raises `NotByRows`."""

    def __init__(self, builder: Builder, body: Graph, carries: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        self.builder = builder
        self.elements = dict(zip(body.inputs[len(carries) :], xs))
        self.length, self.size = xs[0].shape[0], max(x.shape[1] for x in xs if x.ndim > 1)
        self.inside = {*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)}
        self.steady = {
            port: start
            for port, end, start in zip(body.inputs, body.outputs, carries)
            if before_barriers(builder, end) is port
        }
        self.widen = Widening(builder, self.length * self.size, self._leaf)
        self._patience = MAX_DEPTH

    def _leaf(self, tensor: Tensor, dim: int | None) -> Tensor | None:
        if tensor not in self.elements:
            return None if dim is not None else self.steady.get(tensor) if tensor in self.inside else tensor
        if dim != 0 or tensor.shape[0] != self.size:
            raise NotByRows
        return ops.reshape(self.builder, self.elements[tensor], (self.length * self.size, *tensor.shape[1:]))

    def _maker(self, tensor: Tensor) -> Op:
        """Only a few ops lie between the rows and a result, so a long search has failed."""
        self._patience -= 1
        op = self.builder.makers.get(before_barriers(self.builder, tensor))
        if op is None or self._patience < 0:
            raise NotByRows
        return op

    def _rows_in(self, tensor: Tensor) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape) if size == self.size]

    def accumulated(self, total: Tensor, carry: Tensor, start: Tensor, how: str = "") -> Tensor:
        """Turns may change places only if all that they add to a carry is combined in one way."""
        if before_barriers(self.builder, total) is carry:
            return start
        op = self._maker(total)
        own = op.signature.combine if isinstance(op.signature, Indexing) else REDUCTIONS.get(_primitive(op))
        if not own or how not in ("", own):
            raise NotByRows
        if op.kind == "put":
            return self._put(op, self.accumulated(op.inputs[0], carry, start, own))
        for earlier in (0,) if _primitive(op) == "sub" else (0, 1):
            with contextlib.suppress(NotByRows):
                before = self.accumulated(op.inputs[earlier], carry, start, own)
                terms = [before, self._combined(op.inputs[1 - earlier], own)]
                return repeated(self.builder, op, terms[::-1] if earlier else terms, [total.shape])[0]
        raise NotByRows

    def _put(self, op: Op, grid: Tensor) -> Tensor:
        for dim in self._rows_in(op.inputs[-1]):
            with contextlib.suppress(NotByRows):
                return put_pieces(self.builder, op, [grid, *self.widen.operands(op, put_dims(op, dim))])
        raise NotByRows

    def _combined(self, term: Tensor, how: str) -> Tensor:
        """The sum, maximum or the like of a term."""
        builder, op, shapes = self.builder, self._maker(term), [term.shape]
        if how == "sum" and builder.uniform_value(term) == 0:
            return self.widen(term, None)
        if isinstance(op.signature, Indexing) and op.signature.combine == how:
            return self._put(op, self._combined(op.inputs[0], how))
        reduces = False
        if op.kind in ("reduce", "dot") and isinstance(op.signature, Einsum) and op.signature.reduction == how:
            reduces, (first, *_), (kept,) = op.kind == "reduce", op.signature.inputs, op.signature.outputs
            for label in (first[dim] for dim in self._rows_in(op.inputs[0]) if first[dim] not in kept):
                with contextlib.suppress(NotByRows):
                    operands = self.widen.operands(op, dims_of(label, op.signature.inputs))
                    return repeated(builder, op, operands, shapes)[0]
        name = _primitive(op)
        passes = op.kind in ("reshape", "transpose") or reduces
        if passes or REDUCTIONS.get(name) == how or (name, how) == ("neg", "sum"):
            return repeated(builder, op, [self._combined(each, how) for each in op.inputs], shapes)[0]
        if how == "sum" and name in ("mul", "div") and jnp.issubdtype(term.dtype, jnp.inexact):
            for at in (1,) if name == "div" else (0, 1):
                factor = builder.uniform_value(op.inputs[at])
                if factor is not None and factor != 0 and np.isfinite(factor):
                    terms = [self._combined(op.inputs[1 - at], how), self.widen(op.inputs[at], None)]
                    return repeated(builder, op, terms if at else terms[::-1], shapes)[0]
        raise NotByRows

    def stacked(self, y: Tensor) -> Tensor:
        builder, shape = self.builder, (self.length, *y.shape)
        for dim in self._rows_in(y):
            with contextlib.suppress(NotByRows):
                apart = ops.reshape(builder, self.widen(y, dim), (*y.shape[:dim], self.length, *y.shape[dim:]))
                return ops.transpose(builder, apart, [dim, *(d for d in range(apart.ndim) if d != dim)])
        if not y.ndim:
            with contextlib.suppress(NotByRows):
                return ops.broadcast(builder, self.widen(y, None), shape, ())
        op = self._maker(y)
        if op.kind == "reduce":
            return ops.reduce(
                builder, self.stacked(op.inputs[0]), [d + 1 for d in op.params["dims"]], op.params["how"]
            )
        if op.kind == "elementwise" and len(op.outputs) == 1 and not y.ndim:
            operands, signature = list(map(self.stacked, op.inputs)), pointwise([shape] * len(op.inputs), shape)
            return repeated(builder, op.but(signature=signature), operands, [shape])[0]
        raise NotByRows


def _primitive(op: Op) -> str:
    return op.params["primitive"].name if op.kind == "elementwise" else ""
