"""Passes that merge two ops into one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from planner.comm.movement import compose
from planner.ir import make, ops
from planner.ir.builder import Builder
from planner.ir.graph import Op
from planner.ir.rows import RowOp
from planner.ir.tensor import Tensor, Type
from planner.passes.rewriting import rewrites


@rewrites(Op, canonicalizes=True)
def share_common_ops(builder: Builder, op: Op) -> Sequence[Tensor] | None:
    """Common subexpression elimination: `sin(x) + sin(x)` computes one sine.

    Exact for ops without effects, which give the same results for the same inputs.
    """
    return builder.earlier(op)


@rewrites(RowOp, canonicalizes=True)  # type: ignore[type-abstract]
def merge_shapes(builder: Builder, op: RowOp) -> Tensor | None:
    """Two consecutive reshapes become one, and so do two broadcasts or two transposes.

    Always exact: no element changes.
    """
    earlier = builder.producers.get(op.inputs[0]) if op.inputs else None
    match op, earlier:
        case ops.Reshape(), ops.Reshape(inputs=(x,)):
            return make.reshape(builder, x, op.output.shape)
        case ops.Reshape(), ops.Broadcast(inputs=(x,)) if x.size == 1:
            return make.broadcast(builder, make.reshape(builder, x, ()), op.output.shape, ())
        case ops.Broadcast(axes=outer), ops.Broadcast(inputs=(x,), axes=inner):
            return make.broadcast(builder, x, op.output.shape, [outer[dim] for dim in inner])
        case ops.Transpose(permutation=outer), ops.Transpose(inputs=(x,), permutation=inner):
            return make.transpose(builder, x, [inner[dim] for dim in outer])
    return None


@rewrites(ops.Move, canonicalizes=True)
def merge_moves(builder: Builder, op: ops.Move) -> Tensor | None:
    """Consecutive slices, pads and concatenations become one move, so that a roll sends only thin strips.

    A slice of a broadcast becomes a smaller broadcast. Always exact: no element changes. Long concatenations are
    left for `split_concatenations`, because `join_pieces` must see them first.
    """
    spread = builder.produced_by(op.inputs[0], ops.Broadcast)
    if spread and len(op.inputs) == 1 and op.axis not in spread.axes:
        return make.broadcast(builder, spread.inputs[0], op.output.shape, spread.axes)
    return _composed(builder, op, concatenations=False) or _reordered(builder, op)


@rewrites(ops.Move)
def split_concatenations(builder: Builder, op: ops.Move) -> Tensor | None:
    """A slice of a concatenation reads directly from the concatenated pieces.

    Always exact: no element changes.
    """
    return _composed(builder, op, concatenations=True)


def _composed(builder: Builder, op: ops.Move, concatenations: bool) -> Tensor | None:
    """The move, reading directly from the sources of earlier moves along its axis, or `None` if nothing changes.

    It reads through long concatenations only if `concatenations` is true.
    """
    numbers: dict[Tensor, int] = {}
    direct, sources, has_changed = [], op.sources, False
    for segment in op.segments:
        pieces, origins = [segment], sources
        earlier = builder.produced_by(sources[segment.source], ops.Move)
        if earlier and earlier.axis == op.axis and all(each.to_step == 1 for each in earlier.segments):
            is_long = len(earlier.sources) > 1 and not builder.scale.is_small(earlier.output.shape[op.axis])
            through = [piece for piece in compose(segment, earlier.segments) if piece.length]
            # After `x.at[a:b].set(y)`, the rest of `x` can always be read from `x` itself.
            is_untouched = len(through) == 1 and earlier.inputs[through[0].source].shape == earlier.output.shape
            is_covered = sum(piece.length for piece in through) == segment.length
            if is_covered and (concatenations or not is_long or is_untouched):
                pieces, origins, has_changed = through, earlier.sources, True
        direct += [
            piece._replace(source=numbers.setdefault(origins[piece.source], len(numbers))) for piece in pieces
        ]
    return (
        make.move(builder, list(numbers), op.axis, op.output.shape[op.axis], direct, op.fill)
        if has_changed
        else None
    )


def _reordered(builder: Builder, op: ops.Move) -> Tensor | None:
    """Sorts consecutive moves by their axes. They commute, and this brings those along the same axis together."""
    earlier = builder.produced_by(op.inputs[0], ops.Move)
    if not earlier or len(op.inputs) != 1 or len(earlier.inputs) != 1 or earlier.axis <= op.axis:
        return None
    first = make.move(builder, earlier.inputs, op.axis, op.output.shape[op.axis], op.segments)
    return make.move(builder, [first], earlier.axis, earlier.output.shape[earlier.axis], earlier.segments)


@rewrites(ops.Fft, canonicalizes=True)
def fft_in_place(builder: Builder, op: ops.Fft) -> Tensor | None:
    """An FFT runs along its axes where they are, although `jax.numpy` transposes them to the end and back.

    Always exact: a transpose commutes with an FFT along the permuted axes.
    """
    if not (moved := builder.produced_by(op.inputs[0], ops.Transpose)):
        return None
    order, (shape, dtype) = moved.permutation, op.output.type
    result = Type(tuple(shape[order.index(dim)] for dim in range(len(shape))), dtype)
    inner = make.fft(builder, moved.inputs[0], op.transform, [order[axis] for axis in op.axes], result)
    return make.transpose(builder, inner, order)


@rewrites(ops.Elementwise)
def merge_gradient_sums(builder: Builder, op: ops.Elementwise) -> Tensor | None:
    """A gradient's sum of scatters into zeros becomes one chain of puts, and its sum of padded slices one move.

    Exact up to the order of a sum and the sign of a zero. Only sums that differentiation has introduced are
    changed.
    """
    if op.function != "add_any" or op.inputs[0].shape != op.inputs[1].shape:
        return None
    a, b = op.inputs
    return _chained_puts(builder, a, b) or _chained_puts(builder, b, a) or _merged_pads(builder, a, b)


def _is_zero(builder: Builder, tensor: Tensor | None) -> bool:
    return tensor is not None and builder.uniform_value(tensor) == 0


def _chained_puts(builder: Builder, total: Tensor, term: Tensor) -> Tensor | None:
    """`total + put(zeros, ...)` becomes `put(total, ...)`."""
    put = builder.produced_by(term, ops.Put)
    if put and put.how == "sum" and _is_zero(builder, put.inputs[0]):
        return builder.add(put, [total, *put.inputs[1:]], [total.type])[0]
    return None


def _merged_pads(builder: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    """`pad(x) + pad(y)` becomes one move, if both pad with zeros and `x` and `y` land in different places."""
    one, other = builder.produced_by(a, ops.Move), builder.produced_by(b, ops.Move)
    if not (
        one and other and one.axis == other.axis and _is_zero(builder, one.fill) and _is_zero(builder, other.fill)
    ):
        return None
    renumbered = [segment._replace(source=segment.source + len(one.sources)) for segment in other.segments]
    segments = sorted([*one.segments, *renumbered], key=lambda segment: segment.to)
    if any(s.to_step != 1 for s in segments) or any(
        s.to + s.length > t.to for s, t in itertools.pairwise(segments)
    ):
        return None
    return make.move(builder, [*one.sources, *other.sources], one.axis, a.shape[one.axis], segments, one.fill)
