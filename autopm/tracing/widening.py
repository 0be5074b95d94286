"""Work that goes row by row can be done again at any number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from autopm.rules.registry import Type
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from planner.candidates import SHORT
from planner.graph import Op, Tensor
from planner.layout import Shape
from planner.signature import Einsum, Indexing, Reshape
from planner.views import MAX_WIDTH

# Rows are followed back through at most this many ops in a line.
MAX_DEPTH = 200
# These neither have the number of rows in their parameters nor ask which row they are at.
WIDENABLE_KINDS = frozenset(
    {"elementwise", "bind", "broadcast", "transpose", "move", "reduce", "take", "dot", "cumulative", "sort"}
)
# What the user's own code does with other shapes, or when called less often, is not known.
OPAQUE_KINDS = ("callback", "from_host", "sharded_operator", "host_operator", "global")

Dims = Sequence[int | None]


class NotByRows(Exception):
    pass


class Widening:
    """Repeats row-by-row ops on `count` rows. `leaf` gives a tensor's full form, or `None` to look further."""

    def __init__(self, builder: Builder, count: int, leaf: Callable[[Tensor, int | None], Tensor | None]) -> None:
        self._builder, self._count, self._leaf = builder, count, leaf
        self._done: dict[tuple[Tensor, int | None], Tensor] = {}
        self._depth, self._largest, self._is_tiled = 0, 0, False

    def __call__(self, tensor: Tensor, dim: int | None) -> Tensor:
        """`dim` is the dimension of the rows, or `None` for a tensor that all rows share."""
        tensor = before_barriers(self._builder, tensor)
        if (tensor, dim) not in self._done:
            if self._depth >= MAX_DEPTH:
                raise NotByRows
            self._depth += 1
            try:
                self._done[tensor, dim] = self._leaf(tensor, dim) or self._remade(tensor, dim)
            finally:
                self._depth -= 1
            self._largest = max(self._largest, math.prod(self._resized(tensor, dim)))
        return self._done[tensor, dim]

    def operands(self, op: Op, dims: Dims) -> list[Tensor]:
        """The op's last inputs, as many as there are `dims`."""
        reads_a_grid = len(dims) < len(op.inputs) or dims[:1] == [None]
        self._is_tiled |= isinstance(op.signature, Indexing) and reads_a_grid
        return list(map(self, op.inputs[len(op.inputs) - len(dims) :], dims))

    @property
    def is_affordable(self) -> bool:
        """Chunks save memory. A region's tiles save it too, unless rows are as wide as in a sum over pairs."""
        width = MAX_WIDTH if self._is_tiled else SHORT
        return self._largest <= max(self._builder.scale.largest, self._count * width)

    def _resized(self, tensor: Tensor, dim: int | None) -> Shape:
        return tuple(self._count if other == dim else size for other, size in enumerate(tensor.shape))

    def _remade(self, tensor: Tensor, dim: int | None) -> Tensor:
        builder, op = self._builder, self._builder.makers.get(tensor)
        if dim is not None and (value := builder.values.get(tensor)) is not None:
            if value.tobytes() != value.take([0] * value.shape[dim], dim).tobytes():
                raise NotByRows
            # Undo the folding of a broadcast, so that a short piece comes out as a long one does.
            dims = [
                d for d in range(value.ndim) if value.tobytes() != value.take([0] * value.shape[d], d).tobytes()
            ]
            core = value[tuple(slice(None) if d in dims else 0 for d in range(value.ndim))]
            return ops.broadcast(builder, builder.constant(core), self._resized(tensor, dim), dims)
        if op is None or op.bodies or op.effectful or op.kind in OPAQUE_KINDS:
            raise NotByRows
        position = op.outputs.index(tensor)
        inputs, outputs = row_dims(op, position, dim)
        shapes = list(map(self._resized, op.outputs, outputs))
        return repeated(builder, op, self.operands(op, inputs), shapes)[position]


def before_barriers(builder: Builder, tensor: Tensor) -> Tensor:
    """A checkpoint around a chunk has no more to do: a region computes again what is too wide to keep."""
    while op := builder.made_by(tensor, "barrier"):
        tensor = op.inputs[op.outputs.index(tensor)]
    return tensor


def repeated(builder: Builder, op: Op, inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> Sequence[Tensor]:
    if op.kind == "reshape":
        return [ops.reshape(builder, inputs[0], shapes[0])]
    if op.kind == "broadcast":
        return [ops.broadcast(builder, inputs[0], shapes[0], op.params["dims"])]
    results = [Type(shape, tensor.dtype) for shape, tensor in zip(shapes, op.outputs)]
    return builder.add(
        op.kind, inputs, results, op.signature, op.params, name=op.name, source=op.source, origin=op.origin
    )


def row_dims(op: Op, position: int, dim: int | None) -> tuple[Dims, Dims]:
    """Where each input and each output has the rows that output `position` has along `dim`."""
    signature = op.signature
    if dim is None:
        return [None] * len(op.inputs), [None] * len(op.outputs)
    if isinstance(signature, Reshape):
        source, result = op.inputs[0].shape, op.output.shape
        before = [size for size in result[:dim] if size != 1]
        for own, size in enumerate(source):
            if size == result[dim] and [size for size in source[:own] if size != 1] == before:
                return [own], [dim]
    elif isinstance(signature, Indexing):
        along = signature.passed[dim] if signature.combine else dim
        if along is not None:
            in_grid = signature.passed.index(along) if along in signature.passed else None
            return [in_grid, *_per_row_dims(op, along, op.output.shape[dim])], [dim]
    elif isinstance(signature, Einsum) and op.kind in WIDENABLE_KINDS:
        label = signature.outputs[position][dim]
        if label is not None and label not in signature.blocked and all(label in o for o in signature.outputs):
            return dims_of(label, signature.inputs), dims_of(label, signature.outputs)
    raise NotByRows


def dims_of(label: object, tensors: Sequence[Sequence[object]]) -> Dims:
    return [labels.index(label) if label in labels else None for labels in tensors]


def put_dims(op: Op, dim: int = 0) -> Dims:
    """For the indices, mask and values of a put whose rows all go to one grid."""
    assert isinstance(op.signature, Indexing)
    rows = op.inputs[-1].shape
    if dim >= len(rows) or dim in op.signature.passed or op.signature.combine == "set":
        raise NotByRows
    return _per_row_dims(op, dim, rows[dim])


def _per_row_dims(op: Op, dim: int, size: int) -> Dims:
    return [dim if tensor.shape[dim] == size else None for tensor in op.inputs[1:]]
