"""Rewrites the ops that would force a wide tensor into memory, although the program does not need it there."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from planner.comm.movement import Segment
from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.tensor import Tensor, Type
from planner.kernel.program import index_type
from planner.passes.nests.families import WIDE
from planner.passes.nests.shapes import row_run
from planner.passes.rewriting import Context, graph_pass, rewrites, rewritten, use_counts
from planner.sharding.reductions import accumulator, identity


@graph_pass
def shrink_scatters(graph: Graph, context: Context) -> Graph:
    """A scatter of which only the first part is kept, as in `zeros.at[slot].set(x)[:, :k]`, writes only that part.

    Neighbour lists are compacted in this way. Always exact: the values that are now dropped were never read.
    """
    if not any(isinstance(op, ops.Put) for op, _ in graph.walk()):
        return graph
    uses = use_counts(graph)

    def rule(builder: Builder, op: Op) -> Sequence[Tensor] | None:
        if not isinstance(op, ops.Move) or op.fill or op.segments != (Segment(0, 0, 0, op.output.shape[op.axis]),):
            return None
        found = _shortened(builder, uses, op.inputs[0], op.axis, op.output.shape[op.axis])
        return [found] if found else None

    return rewritten(graph, context, rule, ops.Move)


def _shortened(builder: Builder, uses: Counter[Tensor], tensor: Tensor, axis: int, length: int) -> Tensor | None:
    """The start of a tensor along an axis, if only scatters that nothing else reads compute it."""
    op = builder.producers.get(tensor) if uses[tensor] == 1 else None
    kind = Type((*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]), tensor.dtype)
    if isinstance(op, ops.Put) and axis in op.indexed and op in builder.scopes[-1].ops:
        with builder.at(Place.of(op)):
            grid, *indices, valid, values = op.inputs
            index = indices[position := op.indexed.index(axis)]
            last = make.scalar(builder, length - 1, index.dtype)
            valid = make.apply(builder, "and", valid, make.apply(builder, "le", index, last))
            indices[position] = make.apply(builder, "min", index, last)
            start = _shortened(builder, uses, grid, axis, length) or make.sliced(builder, grid, axis, 0, length)
            return builder.add(op, [start, *indices, valid, values], [kind])[0]
    if isinstance(op, ops.Reshape) and tensor.shape[axis] in (source := op.inputs[0].shape):
        own = source.index(tensor.shape[axis])
        if math.prod(source[:own]) == math.prod(tensor.shape[:axis]):
            found = _shortened(builder, uses, op.inputs[0], own, length)
            return found and make.reshape(builder, found, kind.shape)
    is_unary = isinstance(op, ops.Elementwise) and len(op.inputs) == 1
    if op and (is_unary or (isinstance(op, ops.Move) and op.axis != axis and not op.fill)):
        pieces = [found for each in op.inputs if (found := _shortened(builder, uses, each, axis, length))]
        return builder.add(op, pieces, [kind])[0] if len(pieces) == len(op.inputs) else None
    return None


@rewrites(ops.Put)
def gather_repeated_rows(builder: Builder, op: ops.Put) -> Tensor | None:
    """`x.at[i].set(rows)` becomes a gather from `rows`, if those are wide and repeat the rows of a smaller tensor.

    Cell lists hand each cell's candidates to its particles in this way. A scatter's result is always stored, and a
    gather's is not. Always exact: each place reads the last row that would have been written there.
    """
    grid, index, *_, valid, values = op.inputs
    is_by_rows = op.passed == (None, *range(1, values.ndim)) and index.shape[:1] == values.shape[:1] == (
        index.size,
    )
    if (
        op.how != "set"
        or not is_by_rows
        or valid.size != math.prod(valid.shape[:1])
        or values.size < WIDE * index.size
    ):
        return None
    if not is_repeated(builder.producers, values) or builder.uniform_value(values) is not None:
        return None
    places = Type(grid.shape[:1], index_type(index.size))
    written = [make.reshape(builder, x, (x.size,)) for x in (index, valid)]
    numbers = make.iota(builder, places.dtype, (index.size,), 0)
    (last,) = builder.add(ops.Put((None,), "max"), [make.full(builder, -1, places), *written, numbers], [places])
    last = make.reshape(builder, last, (*places.shape, *(1,) * (grid.ndim - 1)))
    zero = make.scalar(builder, 0, places.dtype)
    found = make.take(builder, values, [make.apply(builder, "max", last, zero)], op.passed, grid.shape)
    return make.where(builder, make.apply(builder, "ge", last, zero), found, grid)


def is_repeated(producers: Mapping[Tensor, Op], tensor: Tensor) -> bool:
    """Whether the tensor is a broadcast, in any shape."""
    while isinstance(op := producers.get(tensor), ops.Reshape):
        tensor = op.inputs[0]
    return isinstance(op, ops.Broadcast)


def by_rows(builder: Builder, op: ops.Cumulative, rows: int) -> Tensor | None:
    """A running total through a flattened tensor becomes one within each row, and one of the rows' totals."""
    (x,), run = op.inputs, row_run(op.output.shape, rows)
    if not run or run.extra == 1 or run[:2] != (0, 1) or op.axis or op.reverse or accumulator(x.dtype) != x.dtype:
        return None
    folded = make.reshape(builder, x, (rows, run.extra, *x.shape[1:]))
    (within,) = builder.add(op.but(axis=1), [folded], [folded.type])
    totals = make.reduce(builder, folded, [1], op.how)
    (ends,) = builder.add(op, [totals], [totals.type])
    starts = make.padded(builder, ends, builder.constant(identity(op.how, x.dtype)), 0, 1, rows)
    starts = make.reshape(builder, starts, (rows, 1, *x.shape[1:]))
    return make.reshape(builder, make.apply(builder, ops.COMBINERS[op.how], starts, within), x.shape)


def from_identity(builder: Builder, op: ops.Put) -> Tensor:
    """Scatters into an empty grid, and combines that with the given one.

    The gradient of a pair energy adds the reactions to each row's own force. It would have to wait for all of
    those, and so compute every pair a second time.
    """
    grid, *per_row = op.inputs
    empty = make.full(builder, identity(op.how, grid.dtype), grid.type)
    return make.apply(builder, ops.COMBINERS[op.how], grid, builder.add(op, [empty, *per_row], [grid.type])[0])
