"""Puts particles that a program handles in chunks back together, so that they keep their locality.

Work that goes row by row can be done at any number of rows. A scan over chunks becomes its body on
all of them, and the same work on pieces that make up an array becomes that work on the array.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from autopm.rules.registry import Type
from autopm.tracing import ops
from autopm.tracing.builder import Builder
from planner.graph import Graph, Op, Tensor
from planner.signature import Einsum, Indexing, Reshape, labels_against

# Rows are followed back through at most this many ops in a line.
MAX_DEPTH = 200
WIDENABLE_KINDS = ("elementwise", "broadcast", "transpose", "move", "reduce", "take", "dot")
LINEAR = ("add", "add_any", "sub", "neg")
# What the user's own code does with other shapes, or when called less often, is not known.
OPAQUE_KINDS = ("callback", "from_host", "sharded_operator", "host_operator", "global")


class NotByRows(Exception):
    pass


class Widening:
    """Repeats row-by-row ops on `count` rows. `leaf` gives a tensor's full form, or `None` to look further."""

    def __init__(self, builder: Builder, count: int, leaf: Callable[[Tensor, int | None], Tensor | None]) -> None:
        self._builder, self._count, self._leaf = builder, count, leaf
        self._done: dict[tuple[Tensor, int | None], Tensor] = {}
        self._depth = 0

    def __call__(self, tensor: Tensor, dim: int | None) -> Tensor:
        """`dim` is the dimension of the rows, or `None` for a tensor that all rows share."""
        if (tensor, dim) not in self._done:
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise NotByRows
            self._done[tensor, dim] = self._leaf(tensor, dim) or self._remade(tensor, dim)
            self._depth -= 1
        return self._done[tensor, dim]

    def _resized(self, tensor: Tensor, dim: int | None) -> tuple[int, ...]:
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
        if dim is None:
            return self.again(op, [None] * len(op.inputs), [each.shape for each in op.outputs])[
                op.outputs.index(tensor)
            ]
        if len(op.outputs) != 1 or op.kind == "iota":
            raise NotByRows
        return self.again(op, row_dims(op, dim), [self._resized(tensor, dim)])[0]

    def again(self, op: Op, dims: Sequence[int | None], shapes: Sequence[tuple[int, ...]]) -> Sequence[Tensor]:
        return repeated(self._builder, op, list(map(self, op.inputs, dims)), shapes)


def repeated(
    builder: Builder, op: Op, inputs: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]
) -> Sequence[Tensor]:
    if op.kind == "reshape":
        return [ops.reshape(builder, inputs[0], shapes[0])]
    if op.kind == "broadcast":
        return [ops.broadcast(builder, inputs[0], shapes[0], op.params["dims"])]
    results = [Type(shape, tensor.dtype) for shape, tensor in zip(shapes, op.outputs)]
    return builder.add(
        op.kind, inputs, results, op.signature, op.params, name=op.name, source=op.source, origin=op.origin
    )


def row_dims(op: Op, dim: int) -> list[int | None]:
    """The dimension of each input that is dimension `dim` of the op's rows."""
    signature = op.signature
    if isinstance(signature, Reshape):
        source, result = op.inputs[0].shape, op.output.shape
        before = [size for size in result[:dim] if size != 1]
        for own, size in enumerate(source):
            if size == result[dim] and [size for size in source[:own] if size != 1] == before:
                return [own]
    elif isinstance(signature, Indexing):
        rows = (op.inputs[-1] if signature.combine else op.output).shape
        if dim not in signature.passed and not signature.combine:
            return [None, *(dim if dim in labels_against(t.shape, rows) else None for t in op.inputs[1:])]
    elif isinstance(signature, Einsum) and op.kind in WIDENABLE_KINDS:
        label = signature.outputs[0][dim]
        if label is not None and label not in signature.blocked:
            return [labels.index(label) if label in labels else None for labels in signature.inputs]
    raise NotByRows


def put_dims(op: Op) -> list[int | None]:
    """For the indices, mask and values of a put whose rows lie along their first dimension."""
    assert isinstance(op.signature, Indexing)
    rows = op.inputs[-1].shape
    if not rows or 0 in op.signature.passed or op.signature.combine == "set":
        raise NotByRows
    return [0 if tensor.shape[0] == rows[0] else None for tensor in op.inputs[1:]]


def over_all_chunks(
    builder: Builder, body: Graph, carries: Sequence[Tensor], xs: Sequence[Tensor]
) -> list[Tensor] | None:
    """The results of a scan whose body works row by row and whose carries only accumulate."""
    elements = dict(zip(body.inputs[len(carries) :], xs))
    sizes = [element.shape[0] for element in elements if element.ndim]
    if not sizes or max(sizes) < 2:
        return None
    length, size = xs[0].shape[0], max(sizes)
    inside = {*body.inputs, *(tensor for op in body.ops for tensor in op.outputs)}

    def leaf(tensor: Tensor, dim: int | None) -> Tensor | None:
        if tensor not in elements:
            return tensor if dim is None and tensor not in inside else None
        if dim != 0 or tensor.shape[0] != size:
            raise NotByRows
        return ops.reshape(builder, elements[tensor], (length * size, *tensor.shape[1:]))

    widen = Widening(builder, length * size, leaf)

    def accumulated(total: Tensor, carry: Tensor, start: Tensor) -> Tensor:
        op = builder.makers.get(total)
        if total is carry:
            return start
        if op and op.kind == "put" and op.inputs[-1].shape[:1] == (size,):
            rest = map(widen, op.inputs[1:], put_dims(op))
            return put_pieces(builder, op, [accumulated(op.inputs[0], carry, start), *rest])
        if op and op.kind == "elementwise" and op.params["primitive"].name in ("add", "add_any"):
            earlier, term = op.inputs[::-1] if op.inputs[1] is carry else op.inputs
            if earlier.shape == term.shape:
                return repeated(builder, op, [accumulated(earlier, carry, start), summed(term)], [total.shape])[0]
        raise NotByRows

    def summed(term: Tensor) -> Tensor:
        op = builder.makers.get(term)
        if op and op.kind == "reduce" and op.params["how"] == "sum":
            if 0 in op.params["dims"] and op.inputs[0].shape[0] == size:
                return widen.again(op, [0], [term.shape])[0]
            return repeated(builder, op, [summed(op.inputs[0])], [term.shape])[0]
        if op and (op.kind == "reshape" or (op.kind == "elementwise" and op.params["primitive"].name in LINEAR)):
            return repeated(builder, op, list(map(summed, op.inputs)), [term.shape])[0]
        raise NotByRows

    def stacked(y: Tensor) -> Tensor:
        if y.shape[:1] != (size,):
            raise NotByRows
        return ops.reshape(builder, widen(y, 0), (length, *y.shape))

    try:
        totals = list(map(accumulated, body.outputs, body.inputs, carries))
        return [*totals, *map(stacked, body.outputs[len(carries) :])]
    except NotByRows:
        return None


def _from_slices(builder: Builder, start: int, length: int, count: int) -> Widening:
    """Widens work on rows `start` to `start + length` of arrays that have `count`."""

    def leaf(tensor: Tensor, own: int | None) -> Tensor | None:
        if own is None:
            return tensor
        if op := builder.made_by(tensor, "move"):
            exchange, sources, _ = ops.moves(op)
            if (
                exchange.dim == own
                and exchange.segments == ((0, start, 0, length, 1, 1),)
                and sources[0].shape[own] == count
            ):
                return sources[0]
        return None

    return Widening(builder, count, leaf)


def _window(builder: Builder, tensor: Tensor, dim: int) -> tuple[int, int] | None:
    """The first row and the full count of some slice that the tensor's rows come from."""
    stack = [(tensor, dim)]
    seen: set[tuple[Tensor, int]] = set()
    while stack and len(seen) < MAX_DEPTH:
        tensor, dim = stack.pop()
        op = builder.makers.get(tensor)
        if op is None or len(op.outputs) != 1 or (tensor, dim) in seen:
            continue
        seen.add((tensor, dim))
        if op.kind == "move" and (found := ops.moves(op))[0].dim == dim:
            return found[0].segments[0].start, found[1][0].shape[dim]
        try:
            stack += [(source, own) for source, own in zip(op.inputs, row_dims(op, dim)) if own is not None]
        except NotByRows:
            continue
    return None


def joined(builder: Builder, pieces: Sequence[Tensor], dim: int) -> Tensor | None:
    """The concatenation of pieces that are the same work on consecutive slices, as that work on the whole."""
    count, start, wholes = sum(piece.shape[dim] for piece in pieces), 0, set()
    if builder.scale.is_small(count) or not _window(builder, pieces[0], dim):
        return None
    try:
        for piece in (piece for piece in pieces if piece.size):
            wholes.add(_from_slices(builder, start, piece.shape[dim], count)(piece, dim))
            start += piece.shape[dim]
    except NotByRows:
        return None
    return wholes.pop() if len(wholes) == 1 else None


def put_pieces(builder: Builder, like: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Adds a put. If it and those before it cover the slices of an array, one put of the array replaces them."""
    (result,) = repeated(builder, like, inputs, [inputs[0].shape])
    return merged_puts(builder, result) or result


def merged_puts(builder: Builder, result: Tensor) -> Tensor | None:
    last = builder.makers[result]
    chain: list[tuple[tuple[int, int], Op]] = []
    grid = result
    while len(chain) < MAX_DEPTH and (op := builder.made_by(grid, "put")) and op.signature == last.signature:
        if op.inputs[1].ndim == 0 or not (window := _window(builder, op.inputs[1], 0)):
            return None
        chain.append((window, op))
        grid = op.inputs[0]
        if (covered := sum(each.inputs[-1].shape[0] for _, each in chain)) >= window[1]:
            break
    else:
        return None
    try:
        wholes: dict[tuple[Tensor, ...], list[tuple[int, int]]] = {}
        for (start, count), op in chain:
            widen = _from_slices(builder, start, length := op.inputs[-1].shape[0], count)
            wholes.setdefault(tuple(map(widen, op.inputs[1:], put_dims(op))), []).append((start, start + length))
    except NotByRows:
        return None
    if len(wholes) != 1 or len(chain) < 2:
        return None
    ((whole, spans),) = wholes.items()
    starts, stops = zip(*sorted(spans))
    if (*starts, covered) != (0, *stops) or covered != whole[-1].shape[0]:
        return None
    return repeated(builder, last, [grid, *whole], [grid.shape])[0]
