"""Row-wise analysis: which dimension of an op's operands holds the same rows as a dimension of its result.

A *row* is one index of a dimension, usually one particle. An op is *row-wise* along a dimension if each row of its
result depends only on the same row of its operands, and on operands that all rows share. `pos * 2`,
`weights.sum(1)` and `grid[cells]` are row-wise along dimension 0, and `jnp.roll(pos, 1, 0)` is not.

Row-wise work gives the same values however its rows are grouped. The passes in `planner/passes/vectorize/` use
that to join chunks, slices and corners.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor
from planner.sharding.scale import MAX_CORNERS, Scale

# Rows are followed back through a chain of at most this many ops, which keeps recursion within Python's limit.
MAX_DEPTH = 200

# For each of several tensors, the dimension that holds the rows, or `None` if all rows share the tensor.
RowDims = Sequence[int | None]


class NotRowWise(Exception):
    """Some op mixes the rows, or depends on their number or their positions."""


def is_unrollable(op: Op) -> bool:
    """Whether a particle kernel can do the op for one row at a time, without storing its result."""
    return isinstance(op, RowOp) and op.can_unroll


def row_dims(op: Op, position: int, dim: int | None) -> tuple[RowDims, RowDims]:
    """The row dimensions of all inputs and of all outputs, given that output `position` has its rows along `dim`.

    Raises:
        NotRowWise: If the op is not row-wise along that dimension.
    """
    if dim is None:
        return [None] * len(op.inputs), [None] * len(op.outputs)
    if isinstance(op, ops.Reshape):
        source, result = op.inputs[0].shape, op.output.shape
        before = [size for size in result[:dim] if size != 1]
        for own, size in enumerate(source):
            if size == result[dim] and [size for size in source[:own] if size != 1] == before:
                return [own], [dim]
    elif isinstance(op, ops.Indexing):
        along = op.passed[dim] if isinstance(op, ops.Put) else dim
        if along is not None:
            in_grid = op.passed.index(along) if along in op.passed else None
            return [in_grid, *_dims_after_the_grid(op, along, op.output.shape[dim])], [dim]
    elif op.is_resizable and (einsum := op.einsum):
        label = einsum.outputs[position][dim]
        if label is not None and label not in einsum.blocked and all(label in o for o in einsum.outputs):
            return dims_of(label, einsum.inputs), dims_of(label, einsum.outputs)
    raise NotRowWise


def dims_of(label: object, tensors: Sequence[Sequence[object]]) -> RowDims:
    """Where each tensor has an einsum label, given the labels of each."""
    return [labels.index(label) if label in labels else None for labels in tensors]


def put_dims(op: ops.Put, dim: int = 0) -> RowDims:
    """The row dimensions of a put's indices, mask and values, if the values have their rows along `dim`.

    Raises:
        NotRowWise: Unless all rows go into the same grid, and their order does not matter.
    """
    if dim >= op.rows.ndim or dim in op.passed or op.how == "set":
        raise NotRowWise
    return _dims_after_the_grid(op, dim, op.rows.shape[dim])


def _dims_after_the_grid(op: Op, dim: int, size: int) -> RowDims:
    return [dim if tensor.shape[dim] == size else None for tensor in op.inputs[1:]]


def before_barriers(producers: Mapping[Tensor, Op], tensor: Tensor) -> Tensor:
    """The same value before it passed through the barriers of `jax.checkpoint`.

    A checkpoint around row-wise work can be ignored, since a kernel recomputes whatever is too wide to store.
    """
    while isinstance(op := producers.get(tensor), ops.Barrier):
        tensor = op.inputs[op.outputs.index(tensor)]
    return tensor


class Ancestor(NamedTuple):
    """A tensor that some rows are computed from, row by row.

    Attributes:
        tensor: The tensor.
        dim: Its dimension that holds those rows.
        producer: The op that defines it, or `None` for an input of a graph.
        is_origin: Whether the rows start here, because there is no producer or it is not row-wise.
    """

    tensor: Tensor
    dim: int
    producer: Op | None
    is_origin: bool


def ancestors(producers: Mapping[Tensor, Op], tensor: Tensor, dim: int) -> Iterator[Ancestor]:
    """The tensor and everything that its rows along `dim` are computed from, each once, depth first.

    To keep planning time linear, the search gives up after `MAX_DEPTH` tensors, and reports the rest as inputs.
    """
    pending, seen = [(tensor, dim)], set[tuple[Tensor, int]]()
    while pending:
        tensor, dim = pending.pop()
        tensor = before_barriers(producers, tensor)
        if (tensor, dim) in seen:
            continue
        seen.add((tensor, dim))
        op, is_origin = producers.get(tensor) if len(seen) <= MAX_DEPTH else None, True
        if op is not None:
            try:
                dims, _ = row_dims(op, op.outputs.index(tensor), dim)
            except NotRowWise:
                pass
            else:
                pending += [(source, own) for source, own in zip(op.inputs, dims) if own is not None]
                is_origin = False
        yield Ancestor(tensor, dim, op, is_origin)


def origins(producers: Mapping[Tensor, Op], tensor: Tensor, dim: int) -> Iterator[Ancestor]:
    """The ancestors at which the rows start: inputs, slices, concatenations, FFTs and so on."""
    return (each for each in ancestors(producers, tensor, dim) if each.is_origin)


def merged_dims(reshape: Op, dim: int) -> list[int]:
    """The dimensions of a reshape's operand that overlap `dim` of its result, apart from those of size 1."""
    source, result = reshape.inputs[0].shape, reshape.output.shape
    inner, outer = math.prod(result[dim + 1 :]), math.prod(result[dim:])
    strides = [math.prod(source[own + 1 :]) for own in range(len(source))]
    return [own for own, size in enumerate(source) if size > 1 and inner / size < strides[own] < outer]


def share_rows(producers: Mapping[Tensor, Op], tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors are all computed row by row from one tensor, along their longest dimensions."""
    first, *others = (
        {each[:2] for each in ancestors(producers, x, x.shape.index(max(x.shape)))} for x in dict.fromkeys(tensors)
    )
    return bool(first.intersection(*others))


def counts_corners(producers: Mapping[Tensor, Op], scale: Scale, tensor: Tensor, dim: int) -> bool:
    """Whether a dimension runs over variants of each particle, such as the corners of its cell.

    It does if no large array supplies different data along it. It then comes from a broadcast against a small
    array of offsets, or from stacking arrays that were computed from the same particles.
    """
    pending = [(tensor, dim)]
    for tensor, dim in pending:
        if tensor.shape[dim] == 1:
            continue
        if tensor.shape[dim] > MAX_CORNERS:
            return False
        for origin, own, op, _ in origins(producers, tensor, dim):
            if scale.is_small(origin.size):
                continue
            if isinstance(op, ops.Reshape):
                found = [(op.inputs[0], each) for each in merged_dims(op, own)]
            elif isinstance(op, ops.Move) and share_rows(producers, op.sources):
                # A source that supplies only one index has no variation of its own along the dimension.
                lengths = (sum(s.length for s in op.segments if s.source == i) for i in range(len(op.sources)))
                found = [(source, own) for source, length in zip(op.sources, lengths) if length > 1]
            else:
                return False
            pending += [each for each in found if each not in pending]
    return True
