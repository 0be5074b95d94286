"""Separates corners from particles where a program has merged both into one dimension.

Users often paint with flat arrays of 8 N entries, which they make by ravelling, concatenating or repeating. In
that form a kernel cannot see that eight entries share one particle's arithmetic, so it would store all of them.
After a concatenation the solver cannot see either that the entries still follow the particles' lattice.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Graph, Op
from planner.ir.rowwise import (
    NotRowWise,
    RowDims,
    counts_corners,
    dims_of,
    merged_dims,
    origins,
    row_dims,
    share_rows,
)
from planner.ir.tensor import Tensor
from planner.passes.rewriting import Context, graph_pass, rewritten
from planner.passes.vectorize.widening import repeated
from planner.sharding.layout import Shape
from planner.sharding.scale import MAX_CORNERS, Scale

# For a tensor, others that hold the same values, each with the amount by which its dimension numbers are shifted.
_Links = dict[Tensor, list[tuple[Tensor, int]]]


class _Unflattening(NamedTuple):
    """How to rewrite one op, so that a dimension of size L becomes two, of sizes `L // inner` and `inner`.

    Attributes:
        dims: That dimension in each of the op's inputs and then its outputs, or `None` where a tensor lacks it.
        inner: The size of the second new dimension.
    """

    dims: RowDims
    inner: int


@graph_pass
def unflatten_corners(graph: Graph, context: Context) -> Graph:
    """A paint or read of flat arrays of 8 N corners becomes one of arrays of shape (N, 8) or (8, N).

    All row-wise work before and after it takes the same shape. Always exact: each op is only wrapped in reshapes,
    which then cancel.
    """
    found: dict[tuple[Tensor, ...], _Unflattening] = {}
    links: _Links | None = None
    for op, _ in graph.walk():
        if not isinstance(op, ops.Indexing) or isinstance(op, ops.Lookup) or op.outputs in found:
            continue
        for index in op.indices:
            for dim, size in enumerate(index.shape):
                if op.outputs in found or context.scale.is_small(size):
                    continue
                if inner := _inner_size(graph, context.scale, index, dim):
                    links = _links(graph) if links is None else links
                    _propagate(graph, links, index, dim, inner, found)

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        return _unflattened(builder, op, found[op.outputs]) if op.outputs in found else None

    return rewritten(graph, context, rule) if found else graph


def _inner_size(graph: Graph, scale: Scale, index: Tensor, dim: int) -> int | None:
    """If the dimension is a merger of corners and particles, the number of whichever varies faster along it."""
    producers, size = graph.producers, index.shape[dim]
    for _, own, op, _ in origins(producers, index, dim):
        if isinstance(op, ops.Move) and 1 < len(pieces := _all_pieces(producers, op)) <= MAX_CORNERS:
            if len({piece.shape for piece in pieces}) == 1 and share_rows(producers, pieces):
                return size // len(pieces)
        elif isinstance(op, ops.Reshape):
            (source,), dims = op.inputs, merged_dims(op, own)
            runs = itertools.groupby(dims, key=lambda each: counts_corners(producers, scale, source, each))
            sizes = [(is_corners, math.prod(source.shape[each] for each in run)) for is_corners, run in runs]
            if len(sizes) == 2 and sizes[0][1] * sizes[1][1] == size and dict(sizes)[True] <= MAX_CORNERS:
                return sizes[1][1]
    return None


def _all_pieces(producers: Mapping[Tensor, Op], op: ops.Move) -> list[Tensor]:
    """The tensors that a concatenation joins, with nested concatenations opened. Other moves have none."""
    pending, pieces = list(op.pieces or ()), list[Tensor]()
    while pending and len(pieces) <= MAX_CORNERS:
        inner = producers.get(piece := pending.pop())
        if isinstance(inner, ops.Move) and inner.axis == op.axis and inner.pieces:
            pending += inner.pieces
        else:
            pieces.append(piece)
    return pieces


def _propagate(
    graph: Graph,
    links: _Links,
    start: Tensor,
    start_dim: int,
    inner: int,
    found: dict[tuple[Tensor, ...], _Unflattening],
) -> None:
    """Adds to `found` all ops that are connected to the tensor by this dimension, upstream and downstream."""
    pending, seen = [(start, start_dim)], set[tuple[Tensor, int]]()
    while pending:
        tensor, dim = pending.pop()
        if (tensor, dim) in seen or tensor.shape[dim] == inner:
            continue
        seen.add((tensor, dim))
        for op in filter(None, [graph.producers.get(tensor), *graph.users.get(tensor, ())]):
            if op.outputs not in found:
                tensors = (*op.inputs, *op.outputs)
                for dims in _splittable_dims(op, inner):
                    if (tensor, dim) in zip(tensors, dims):
                        found[op.outputs] = _Unflattening(dims, inner)
                        pending += [(x, own) for x, own in zip(tensors, dims) if own is not None]
                        break
        pending += [(other, dim + shift) for other, shift in links.get(tensor, ()) if dim + shift >= 0]


def _links(graph: Graph) -> _Links:
    """The ways by which a gradient's flat indices reach its backward pass: checkpoints, and the stacks of scans.

    The values stay flat where they are stored, but the work on both sides is unflattened.
    """
    links: _Links = {}
    for op, _ in graph.walk():
        pairs: list[tuple[Tensor, Tensor]] = []
        if isinstance(op, ops.Barrier):
            pairs += zip(op.inputs, op.outputs)
        elif isinstance(op, ops.Scan):
            pairs += zip(op.inputs[op.carries :], op.bodies[0].inputs[op.carries :])
            pairs += zip(op.outputs[op.carries :], op.bodies[0].outputs[op.carries :])
        for one, other in pairs:
            links.setdefault(one, []).append((other, other.ndim - one.ndim))
            links.setdefault(other, []).append((one, one.ndim - other.ndim))
    return links


def _splittable_dims(op: Op, inner: int) -> Iterator[RowDims]:
    """For each dimension that the op could see as two, where its inputs and outputs have it."""
    if isinstance(op, ops.Move):
        lengths = [tensor.shape[op.axis] for tensor in (*op.sources, op.output)]
        ends = [number for each in op.segments for number in (each.start, each.to, each.length)]
        is_dense = all(each.step == each.to_step == 1 for each in op.segments)
        if is_dense and not any(number % inner for number in (*lengths, *ends)):
            yield [op.axis if tensor.ndim else None for tensor in (*op.inputs, op.output)]
    if isinstance(op, ops.Indexing):
        for dim, size in enumerate(op.rows.shape):
            if dim not in op.passed:
                per_row = [dim if tensor.shape[dim] == size else None for tensor in op.inputs[1:]]
                yield [None, *per_row, None if isinstance(op, ops.Put) else dim]
    elif isinstance(op, ops.Reduce | ops.Dot) and (einsum := op.einsum):
        for label in dict.fromkeys(itertools.chain(*einsum.inputs)):
            yield dims_of(label, (*einsum.inputs, *einsum.outputs))
    elif isinstance(op, ops.Elementwise | ops.Reshape | ops.Broadcast | ops.Transpose | ops.Move):
        for dim in range(op.output.ndim):
            with contextlib.suppress(NotRowWise):
                inputs, outputs = row_dims(op, 0, dim)
                yield [*inputs, *outputs]


def _unflattened(builder: Builder, op: Op, how: _Unflattening) -> list[Tensor]:
    """Adds the op on unflattened operands, and flattens its results again."""
    tensors, dims = (*op.inputs, *op.outputs), list(how.dims)
    if isinstance(op, ops.Elementwise | ops.Indexing):
        # Operands that broadcast along the dimension must gain a dimension too, to keep the rank of the rows.
        dim, first = next(each for each in dims if each is not None), int(isinstance(op, ops.Indexing))
        dims[first : len(op.inputs)] = [dim if tensor.ndim else None for tensor in op.inputs[first:]]
    elif isinstance(op, ops.Broadcast) and dims[-1] in op.axes:
        dims[0] = op.axes.index(dims[-1])
    shapes = [_split(tensor.shape, dim, how.inner) for tensor, dim in zip(tensors, dims)]
    inputs = [make.reshape(builder, x, shape) for x, shape in zip(op.inputs, shapes)]
    results = repeated(builder, _renumbered(op, dims, how.inner), inputs, shapes[len(inputs) :])
    return [make.reshape(builder, result, old.shape) for result, old in zip(results, op.outputs)]


def _split(shape: Shape, dim: int | None, inner: int) -> Shape:
    if dim is None:
        return shape
    return (*shape[:dim], *((1, 1) if shape[dim] == 1 else (shape[dim] // inner, inner)), *shape[dim + 1 :])


def _renumbered(op: Op, dims: RowDims, inner: int) -> Op:
    """The op with the dimension numbers in its attributes adjusted."""

    def adjusted(axes: Sequence[int], dim: int | None) -> tuple[int, ...]:
        if dim is None:
            return tuple(axes)
        return tuple(new for axis in axes for new in range(axis + (axis > dim), axis + (axis >= dim) + 1))

    match op:
        case ops.Broadcast():
            return op.but(axes=adjusted(op.axes, dims[-1]))
        case ops.Transpose():
            return op.but(permutation=adjusted(op.permutation, dims[0]))
        case ops.Reduce():
            return op.but(axes=adjusted(op.axes, dims[0]))
        case ops.Dot():
            contracted, batch = (tuple(map(adjusted, sides, dims)) for sides in (op.contracted, op.batch))
            return op.but(contracted=contracted, batch=batch)
        case ops.Move() if op.axis == dims[0]:
            coarse = (Segment(s.source, s.start // inner, s.to // inner, s.length // inner) for s in op.segments)
            return op.but(segments=tuple(coarse))
        case ops.Move():
            return op.but(axis=adjusted([op.axis], dims[0])[0])
        case ops.Indexing():
            passed = (along if along is None else adjusted([along], dims[1])[0] for along in op.passed)
            return op.but(passed=tuple(passed))
    return op
