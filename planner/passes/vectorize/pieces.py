"""Joins the same work on the slices of an array into that work on the whole array.

A Python loop over slices of the particles cuts across the devices' blocks, so each slice would have to be
redistributed. The whole array keeps its layout, and needs one kernel instead of one for each slice.

Each piece is widened to the whole array by itself. Since equal ops are shared, two pieces do the same work exactly
if they widen to the same tensors.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from planner.comm.movement import Segment, compose
from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Graph, Op
from planner.ir.rowwise import NotRowWise, ancestors, counts_corners, put_dims
from planner.ir.tensor import Tensor, is_inexact
from planner.passes.rewriting import Context, graph_pass, rewritten, use_counts
from planner.passes.vectorize.widening import CROWDED, Widening
from planner.sharding.layout import Shape


@graph_pass
def join_pieces(graph: Graph, context: Context) -> Graph:
    """`concatenate([f(x[:5]), f(x[5:])])` becomes `f(x)`, and paints of the slices of an array become one paint.

    The slices may be contiguous or strided, and the paints may follow each other or be summed. Exact, up to the
    order of a sum's terms, if the work is row-wise and the slices cover the array once.
    """
    uses = use_counts(graph)

    def rule(builder: Builder, op: Op) -> list[Tensor] | None:
        joined = None
        if isinstance(op, ops.Move) and len(op.segments) > 1:
            joined = _joined_concatenation(builder, op, uses)
        elif (how := _combiner(op)) and not _is_partial_sum(graph, op, uses):
            joined = _Sum(builder, op, how, uses).joined()
        return [joined] if joined else None

    return rewritten(graph, context, rule)


class _Window(NamedTuple):
    """The rows of an array that a piece stands for.

    Attributes:
        rows: Their indices.
        total: The number of rows in the whole array.
    """

    rows: range
    total: int

    @classmethod
    def of(cls, start: int, length: int, step: int, count: int, factor: int = 1) -> _Window:
        """From a slice of a dimension in which each index holds `factor` rows. Then `step` must be 1."""
        return cls(range(start * factor, (start + length * step) * factor, step), count * factor)


def _cover(windows: Sequence[_Window]) -> bool:
    """Whether several windows have each row of one array exactly once between them."""
    count, step = windows[0].total, windows[0].rows.step
    if len(windows) < 2 or step < 1 or any((each.total, each.rows.step) != (count, step) for each in windows):
        return False
    # For each remainder modulo the step, the first row that no window has had so far.
    following = list(range(min(step, count)))
    for rows in sorted((each.rows for each in windows), key=lambda rows: rows.start):
        if following[rows.start % step] != rows.start:
            return False
        following[rows.start % step] += len(rows) * step
    return min(following) >= count


def _rows_per_index(folded: Shape, axis: int, flat: Shape, dim: int) -> int | None:
    """How many rows along `dim` of one shape make up one index along `axis` of another shape of the same array."""
    starts_together = math.prod(folded[:axis]) == math.prod(flat[:dim])
    return flat[dim] // folded[axis] if starts_together and flat[dim] % folded[axis] == 0 else None


def _as_slice(builder: Builder, tensor: Tensor, dim: int) -> tuple[Tensor, _Window] | None:
    """If the tensor's rows are a slice of an array, that array and the window.

    The slice may have been reshaped, as in `x.reshape(256, -1, 3)[i]` or `lattice[a:b].reshape(-1, 3)`.
    """
    reshape = builder.produced_by(tensor, ops.Reshape)
    op = builder.produced_by(reshape.inputs[0] if reshape else tensor, ops.Move)
    if not op or not tensor.size or len(op.segments) != 1 or op.fill:
        return None
    (source,), (segment,) = op.inputs, op.segments
    factor = _rows_per_index(op.output.shape, op.axis, tensor.shape, dim) if reshape else int(op.axis == dim)
    if not factor or (factor > 1 and segment.step != 1):
        return None
    if factor > 1 and counts_corners(builder.producers, builder.scale, source, op.axis):
        return None  # the corners of one particle are better left together than made rows of their own
    return source, _Window.of(segment.start, segment.length, segment.step, source.shape[op.axis], factor)


def _widening(builder: Builder, window: _Window) -> Widening:
    """Widens work on this window of some arrays to the whole arrays."""

    def leaf(tensor: Tensor, dim: int | None) -> Tensor | None:
        if dim is None:
            return tensor
        found = _as_slice(builder, tensor, dim)
        is_ours = found and found[1] == window
        return make.reshape(builder, found[0], widen.widened_shape(tensor, dim)) if found and is_ours else None

    widen = Widening(builder, window.total, leaf)
    return widen


def _windows(builder: Builder, tensor: Tensor, dim: int) -> list[_Window]:
    """The windows of the slices that the tensor's rows come from, with the furthest upstream first."""
    found = (_as_slice(builder, each.tensor, each.dim) for each in ancestors(builder.producers, tensor, dim))
    return list(dict.fromkeys(each[1] for each in found if each))[::-1]


def _widened_piece(builder: Builder, op: ops.Move, piece: Tensor, segment: Segment) -> tuple[Tensor, _Window]:
    """Widens a piece that a move places in its result to that whole result, and returns the piece's window too.

    Raises:
        NotRowWise: If the piece is not row-wise work on the same window of other arrays, or widens to too much.
    """
    if (segment.start, segment.length, segment.step) != (0, piece.shape[op.axis], 1) or not piece.size:
        raise NotRowWise
    dim, factor = op.axis, 1
    if (reshape := builder.produced_by(piece, ops.Reshape)) and segment.to_step == 1:
        flat = reshape.inputs[0]
        for own in (own for own, size in enumerate(flat.shape) if size > 1):
            if found := _rows_per_index(piece.shape, op.axis, flat.shape, own):
                piece, dim, factor = flat, own, found
                break
    window = _Window.of(segment.to, segment.length, segment.to_step, op.output.shape[op.axis], factor)
    if builder.scale.is_small(window.total) or window not in _windows(builder, piece, dim):
        raise NotRowWise
    widen = _widening(builder, window)
    whole = widen(piece, dim)
    # A stack of a vector's components looks like a stack of pieces, and only paints and reads gain from joining.
    if not widen.is_affordable or (factor > 1 and not widen.reads_a_grid):
        raise NotRowWise
    return make.reshape(builder, whole, op.output.shape), window


def _joined_concatenation(builder: Builder, op: ops.Move, uses: Counter[Tensor]) -> Tensor | None:
    """Joins the pieces of a concatenation, or those that were written into an array one after another."""
    pending, wholes, windows = [(op.inputs[each.source], each) for each in op.segments], set(), []
    try:
        while pending:
            piece, segment = pending.pop()
            inner = builder.produced_by(piece, ops.Move)
            is_nested = inner and inner.axis == op.axis and len(inner.inputs) > 1 and uses[piece] <= 1
            if inner and is_nested and all(each.to_step == 1 for each in inner.segments):
                pending += [(inner.inputs[s.source], s) for s in compose(segment, inner.segments) if s.length]
                continue
            whole, window = _widened_piece(builder, op, piece, segment)
            wholes.add(whole)
            windows.append(window)
            if len(wholes) > 1:
                return None
    except NotRowWise:
        return None
    return wholes.pop() if windows and _cover(windows) else None


def _combiner(op: Op) -> str:
    """How the op combines its terms into an array, such as "sum", or "" if it is no such op."""
    if isinstance(op, ops.Put):
        return "" if op.how == "set" else op.how
    is_addition = isinstance(op, ops.Elementwise) and op.function in ("add", "add_any")
    is_sum = isinstance(op, ops.Reduce) and op.how == "sum" and len(op.axes) == 1
    return "sum" if is_addition or is_sum else ""


def _is_partial_sum(graph: Graph, op: Op, uses: Counter[Tensor]) -> bool:
    """Whether the op is an inner node of a larger sum. A sum is examined only once, at its root."""
    if uses[op.output] != 1 or not graph.users.get(op.output):
        return False
    (user,) = graph.users[op.output]
    if isinstance(user, ops.Reduce) or _combiner(user) != _combiner(op) or user.output.shape != op.output.shape:
        return False
    return not isinstance(user, ops.Put) or user.inputs[0] is op.output


class _Sum:
    """A tree of additions and puts, taken apart into its terms. A chain of puts may also take maxima and the like.

    Attributes:
        parts: The puts and the arrays padded with zeros. These might be pieces.
        grids: The terms, apart from zeros, that some put adds into.
        others: The remaining terms apart from zeros, each with the shape to which it broadcasts.
        chains: The number of separate chains of puts.
    """

    def __init__(self, builder: Builder, root: Op, how: str, uses: Counter[Tensor]) -> None:
        self.builder, self.root, self.how = builder, root, how
        self.parts: list[ops.Put | ops.Move] = []
        self.grids: list[tuple[Tensor, Shape]] = []
        self.others: list[tuple[Tensor, Shape]] = []
        self.chains = 0
        # Each op, with whether its result goes into a put as the grid.
        pending = [(root, False)] if self._terms(root) is not None else []
        while pending:
            op, is_grid = pending.pop()
            if isinstance(op, ops.Put | ops.Move):
                self.parts.append(op)
            if isinstance(op, ops.Put):
                self.chains, is_grid = self.chains + (not is_grid), True
            for term in self._terms(op) or ():
                if how == "sum" and builder.uniform_value(term) == 0:
                    continue
                # A partial sum that is used elsewhere has to be computed anyway.
                is_whole = term.size == root.output.size
                inner = builder.producers.get(term) if uses[term] == 1 and is_whole else None
                if inner and self._terms(inner) is not None:
                    pending.append((inner, is_grid))
                else:
                    shape = term.shape if is_whole else op.output.shape
                    (self.grids if is_grid else self.others).append((term, shape))

    def _terms(self, op: Op) -> Sequence[Tensor] | None:
        """The op's operands that are terms of the sum, or `None` if the op cannot be a node of the tree."""
        if isinstance(op, ops.Reshape):
            return op.inputs
        if isinstance(op, ops.Move):
            is_padding = op.fill and self.builder.uniform_value(op.fill) == 0 and len(op.segments) == 1
            return () if is_padding and self.how == "sum" else None
        if _combiner(op) != self.how:
            return None
        if isinstance(op, ops.Reduce):
            stack = self.builder.produced_by(op.inputs[0], ops.Move)
            pieces = stack.pieces if stack and (stack.axis,) == op.axes else None
            return pieces if pieces and all(piece.size == op.output.size for piece in pieces) else None
        return op.inputs[:1] if isinstance(op, ops.Put) else op.inputs

    def joined(self) -> Tensor | None:
        """The same sum with each complete set of pieces as one term, or `None` if there is no such set."""
        if len(self.parts) < 2:
            return None
        groups: dict[tuple[Hashable, tuple[Tensor, ...]], dict[Op, _Window]] = {}
        for part in reversed(self.parts):
            if found := self._widened(part):
                kind = (part.passed, part.output.type) if isinstance(part, ops.Put) else None
                groups.setdefault((kind, found[0]), {})[part] = found[1]
        complete = {key: group for key, group in groups.items() if _cover(list(group.values()))}
        if not complete:
            return None
        terms = {next(iter(group)): whole for (_, whole), group in complete.items()}
        in_groups = {part for group in complete.values() for part in group}
        for part in reversed(self.parts):
            if part not in in_groups:
                terms[part] = part.inputs[1:] if isinstance(part, ops.Put) else part.outputs
        puts = {part: operands for part, operands in terms.items() if isinstance(part, ops.Put)}
        if self.chains > 1 and any(_needs_partial_sums(put, operands[-1]) for put, operands in puts.items()):
            return None
        return self._total(puts, [(each[0], each[0].shape) for part, each in terms.items() if part not in puts])

    def _widened(self, part: ops.Put | ops.Move) -> tuple[tuple[Tensor, ...], _Window] | None:
        """If the part is a piece, the whole and its window. A put's whole is its indices, mask and values."""
        builder = self.builder
        if isinstance(part, ops.Move):
            with contextlib.suppress(NotRowWise):
                whole, window = _widened_piece(builder, part, part.inputs[0], part.segments[0])
                return (whole,), window
            return None
        index = part.inputs[1]
        # The particles are along the longest dimension, unless a piece has fewer of them than corners.
        for dim in sorted(range(index.ndim), key=lambda dim: -index.shape[dim])[:2]:
            for window in _windows(builder, index, dim):
                with contextlib.suppress(NotRowWise), builder.at(Place.of(part)):
                    widen = _widening(builder, window)
                    operands = tuple(widen.operands(part, put_dims(part, dim)))
                    if widen.is_affordable and len(window.rows) == part.rows.shape[dim]:
                        return operands, window
        return None

    def _total(self, puts: Mapping[ops.Put, Sequence[Tensor]], arrays: Sequence[tuple[Tensor, Shape]]) -> Tensor:
        """Adds the terms up. Those that no put went into come last, lest they swamp the puts' small values."""
        builder, result = self.builder, self.root.output

        def spread(terms: Sequence[tuple[Tensor, Shape]]) -> list[Tensor]:
            return [make.reshape(builder, make.spread(builder, x, shape), result.shape) for x, shape in terms]

        def added(terms: Sequence[Tensor]) -> Tensor:
            return functools.reduce(functools.partial(make.apply, builder, "add"), terms)

        painted = spread(self.grids)
        for put, operands in puts.items():
            grid = make.reshape(builder, added(painted or [make.full(builder, 0, result.type)]), put.output.shape)
            painted = [make.reshape(builder, builder.add(put, [grid, *operands], [grid.type])[0], result.shape)]
        return added([*painted, *spread([*arrays, *self.others])])


def _needs_partial_sums(put: ops.Put, values: Tensor) -> bool:
    """Whether adding all these values into one grid would be much less accurate than adding up several grids."""
    is_crowded = max(values.shape, default=1) > CROWDED * put.output.size
    return is_inexact(values.dtype) and (values.dtype.itemsize < 4 or is_crowded)
