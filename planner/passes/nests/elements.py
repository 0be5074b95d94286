"""Writes one element of a tensor as a scalar expression of the elements of stored tensors.

For example, element `(row, 0)` of `(pos[j] - pos[:, None]).sum(1)` becomes a `Fold` over k of
`pos[j[row, k], 0] - pos[row, 0]`. Nothing here depends on which dimension holds the rows: a stored tensor is a row
input if its index turns out to be the row's own, and a table otherwise.

Each rule is a generator that yields the elements that it needs and is sent their values. So a long chain of ops
does not overflow Python's stack.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.kernel.program import Buffer, Coordinate, Value, index_type
from planner.passes.nests.expressions import MAX_EXPRESSIONS, Expressions, Fold, Recurrence, Unfusable
from planner.sharding.reductions import accumulator

# The last dimensions are unrolled for as long as they have no more elements than this together.
MAX_UNROLLED = 9
# A row input of up to this many components is read by columns.
MAX_COLUMNS = 32
# The name of the row input that holds each row's number.
ROW_NUMBERS = "row numbers"

Index = tuple[Value, ...]
Element = tuple[Tensor, Index]
Steps = Generator[Element, Value, Any]


class RowInput(NamedTuple):
    """Names a stored tensor of which each row reads only its own part. Its rows start at dimension `dim`."""

    tensor: Tensor
    dim: int


class Space(NamedTuple):
    """The iterations over some dimensions.

    Attributes:
        loops: A fold without a body for each dimension that is not unrolled, the outermost first.
        points: The indices of each element that one iteration of the innermost loop visits.
    """

    loops: list[Fold]
    points: list[Index]


class Elements:
    """Evaluates elements for one row of a nest.

    Attributes:
        rows: The number of rows.
        inlined: The producer of each tensor that is computed where it is needed. All others are stored.
        constants: The values of the small constants.
        ordered: The ops whose terms must be combined in order, so that every nest gets the same bits.
        code: The expressions.
        row: The row's number.
        rules: The rule for each class of op. `Recurrences` adds those for loops.
        ports: For each input of a loop's body, the rule that gives its elements.
    """

    def __init__(
        self,
        rows: int,
        inlined: Mapping[Tensor, Op],
        constants: Mapping[Tensor, np.ndarray],
        ordered: Container[Op],
        merges_constants: bool,
    ) -> None:
        self.rows, self.inlined, self.constants, self.ordered = rows, inlined, constants, ordered
        self.code = Expressions(merges_constants)
        self.zero = self.code.literal(0, np.int32)
        self.row = self.code.column(ROW_NUMBERS, Buffer(index_type(rows), (1, rows, 1))) if rows > 1 else self.zero
        self.code.assume_below(self.row, rows)
        self.rules: dict[type[Op], Callable[[Any, Tensor, Index], Steps]] = {
            kind: getattr(self, name) for kind, name in _RULES.items()
        }
        self.ports: dict[Tensor, Callable[[Index], Steps]] = {}
        self._values: dict[Element, Value] = {}
        self._variables: dict[Hashable, Value] = {}

    def run(self, steps: Steps) -> Any:
        """Runs a rule to its end, computing the elements that it asks for, and returns its result."""
        stack: list[tuple[Element | None, Steps]] = [(None, steps)]
        value: Any = None
        while stack:
            try:
                wanted = stack[-1][1].send(value)
            except StopIteration as done:
                value = done.value
                if element := stack.pop()[0]:
                    self._values[element] = value
            else:
                if (value := self._values.get(wanted)) is None:
                    stack.append((wanted, self._element(*wanted)))
        return value

    def _element(self, tensor: Tensor, at: Index) -> Steps:
        if tensor in self.ports:
            return (yield from self.ports[tensor](at))
        if (op := self.inlined.get(tensor)) is None:
            return self.stored(tensor, at)
        if len(self.code.steps) > MAX_EXPRESSIONS:
            raise Unfusable(op)
        rule = next(self.rules[kind] for kind in type(op).__mro__ if kind in self.rules)
        return (yield from rule(op, tensor, at))

    def stored(self, tensor: Tensor, at: Index) -> Value:
        """Loads an element from memory."""
        code = self.code
        if (constant := self.constants.get(tensor)) is not None and None not in (
            at_known := [*map(code.known, at)]
        ):
            return code.literal(constant[tuple(at_known)], tensor.dtype)
        if (own := self.own_place(tensor, at)) is None:
            offset = code.joined(at, tensor.shape, index_type(tensor.size))
            return code.load(tensor, Buffer(tensor.dtype, (tensor.size,)), offset)
        name, within, width = RowInput(tensor, own[0]), own[1], tensor.size // self.rows
        if width <= MAX_COLUMNS and (column := code.known(within)) is not None:
            return code.column(name, Buffer(tensor.dtype, (1, self.rows, width)), 0, int(column))
        return code.load(name, Buffer(tensor.dtype, (tensor.size,)), self.in_row(within, width))

    def own_place(self, tensor: Tensor, at: Index) -> tuple[int, Value] | None:
        """If the element is in this row, the dimension at which the rows start and its position in the row."""
        code, dtype = self.code, index_type(tensor.size)
        for dim in range(tensor.ndim if self.rows > 1 else 0):
            after, rest = divmod(math.prod(tensor.shape[dim:]), self.rows)
            if not rest:
                row, within = code.split(code.joined(at[dim:], tensor.shape[dim:], dtype), (self.rows, after))
                if row == self.row:
                    shape = (*tensor.shape[:dim], after)
                    return dim, code.joined([*at[:dim], within], shape, index_type(math.prod(shape)))
        return None

    def in_row(self, within: Value, width: int) -> Value:
        """The offset of one of the row's own elements in a flat row input or output."""
        dtype = index_type(self.rows * width)
        row = self.code.add(Coordinate(index_type(self.rows), 1, self.rows))
        return self.code.joined([row, within], (self.rows, width), dtype)

    def variable(self, key: Hashable, dtype: Any) -> Value:
        """The variable that has this key. Expressions that use the same variables can share their work."""
        if key not in self._variables:
            self._variables[key] = self.code.variable(dtype)
        return self._variables[key]

    def loop(self, op: Op, key: Hashable, size: int) -> Fold:
        """A loop of `size` iterations on behalf of an op, as yet without a body."""
        stop = self.code.literal(size, index_type(size))
        counter = self.variable((op, key, size), index_type(size))
        self.code.assume_below(counter, size)
        return Fold(np.dtype(bool), counter, stop, is_ordered=op in self.ordered, origin=op)

    def space(self, op: Op, shape: Sequence[int], key: Hashable = (), looped: Sequence[int] = ()) -> Space:
        """Unrolls the last dimensions that are short and not among `looped`, and loops over the others."""
        loops: list[Fold] = []
        choices: list[list[Value]] = []
        unrolled = 1
        for dim, size in reversed(list(enumerate(shape))):
            if size == 1 or (unrolled * size <= MAX_UNROLLED and dim not in looped):
                unrolled *= size
                choices.append([self.code.literal(i, np.int32) for i in range(size)])
            else:
                loops.append(self.loop(op, (key, dim), size))
                choices.append([loops[-1].counter])
        return Space(loops[::-1], list(itertools.product(*choices[::-1])))

    def broadcast(self, tensor: Tensor, at: Index) -> Element:
        """The element of an operand that goes with the element `at` of an elementwise result."""
        return tensor, tuple(self.zero if size == 1 else index for size, index in zip(tensor.shape, at))

    def _elementwise(self, op: ops.Elementwise, result: Tensor, at: Index) -> Steps:
        operands = []
        for tensor in op.inputs:
            operands.append((yield self.broadcast(tensor, at)))
        return self.code.apply(op.function, *operands, dtype=result.dtype, primitive=op.primitive)

    def _copy(self, op: Op, result: Tensor, at: Index) -> Steps:
        return (yield op.inputs[0], at)

    def _iota(self, op: Op, result: Tensor, at: Index) -> Steps:
        yield from ()
        return self.code.convert(at[0], result.dtype)

    def _broadcast(self, op: ops.Broadcast, result: Tensor, at: Index) -> Steps:
        return (yield self.broadcast(op.inputs[0], tuple(at[axis] for axis in op.axes)))

    def _transpose(self, op: ops.Transpose, result: Tensor, at: Index) -> Steps:
        return (yield op.inputs[0], tuple(at[op.permutation.index(dim)] for dim in range(len(at))))

    def _reshape(self, op: Op, result: Tensor, at: Index) -> Steps:
        return (yield op.inputs[0], self.reshaped(at, result.shape, op.inputs[0].shape))

    def reshaped(self, at: Sequence[Value], shape: Sequence[int], target: Sequence[int]) -> Index:
        """The index of the same element after a reshape. Only dimensions that are merged or split interact."""
        found: list[Value] = []
        for own, others in _groups(shape, target):
            dtype = index_type(math.prod(shape[own]))
            found += self.code.split(self.code.joined(at[own], shape[own], dtype), target[others])
        return tuple(found)

    def _move(self, op: ops.Move, result: Tensor, at: Index) -> Steps:
        code, index = self.code, at[op.axis]
        lengths = {(each.length, each.to_step, each.to % each.length) for each in op.segments}
        # Equal pieces are told apart by a quotient, by which the loop over this dimension will be split.
        is_tiled = len(op.segments) > 1 and lengths == {(op.segments[0].length, 1, 0)}
        # For each source, whether the element comes from it, and from which index.
        sources: dict[int, tuple[Value, Value]] = {}
        for source, start, to, length, step, to_step in op.segments:
            if is_tiled:
                piece, place = code.split(index, (-(-result.shape[op.axis] // length), length))
                is_inside = code.by("eq", piece, to // length)
            else:
                distance = code.by("add", index, -to)
                bounds = [code.by("ge", distance, 0), code.by("le", distance, (length - 1) * to_step)]
                if to_step > 1:
                    bounds.append(code.by("eq", code.by("rem", distance, to_step), 0))
                is_inside, place = code.all_of(bounds), code.by("div", distance, to_step)
                place = code.apply("clamp", code.like(0, place), place, code.like(length - 1, place))
            if (known := code.known(is_inside)) is None or known:
                own = code.convert(place, index_type(op.inputs[source].shape[op.axis]))
                own = code.by("add", code.by("mul", own, step), start)
                earlier, other = sources.get(source, (is_inside, own))
                sources[source] = code.any_of([earlier, is_inside]), code.where(is_inside, own, other)
        value = (yield op.fill, ()) if op.fill else None
        for source, (is_inside, own) in sources.items():
            found = yield op.inputs[source], (*at[: op.axis], own, *at[op.axis + 1 :])
            value = found if value is None else code.where(is_inside, found, value)
        # An index that no segment covers is out of range, and only occurs in a case that a `where` discards.
        return code.literal(0, result.dtype) if value is None else value

    def cell(self, op: ops.Indexing, at: Index) -> Steps:
        """The index into the grid of a take or a put, for the element `at` of its rows."""
        indices, cell = iter(op.indices), []
        for along, size in zip(op.passed, op.inputs[0].shape):
            index = (yield self.broadcast(next(indices), at)) if along is None else at[along]
            cell.append(self.zero if size == 1 else index)
        return tuple(cell)

    def _take(self, op: ops.Take, result: Tensor, at: Index) -> Steps:
        return (yield op.inputs[0], (yield from self.cell(op, at)))

    def _window_starts(self, buffer: Tensor, window: Tensor, starts: Sequence[Tensor]) -> Steps:
        code, found = self.code, []
        for start, size, length in zip(starts, buffer.shape, window.shape):
            given = yield start, ()
            last = min(size - length, np.iinfo(start.dtype).max)
            clamped = code.apply("clamp", code.like(0, given), given, code.like(last, given))
            found.append(code.convert(clamped, index_type(size)) if last else code.literal(0, index_type(size)))
        return found

    def _dynamic_slice(self, op: Op, result: Tensor, at: Index) -> Steps:
        code, (buffer, *starts) = self.code, op.inputs
        starts_at = yield from self._window_starts(buffer, result, starts)
        return (
            yield (
                buffer,
                tuple(code.apply("add", code.convert(i, code.dtype(x)), x) for i, x in zip(at, starts_at)),
            )
        )

    def _contraction(self, op: ops.Reduce | ops.Dot, result: Tensor, at: Index) -> Steps:
        summed = contracted_sizes(op)
        total = yield from self.contracted(op, at, list(summed.values()), lambda point: point)
        return self.code.convert(total, result.dtype)

    def contracted(
        self, op: ops.Reduce | ops.Dot, at: Index, shape: Sequence[int], place: Callable[[Index], Index]
    ) -> Steps:
        """Reduces the op's terms over `shape`. `place` turns a point into indices of the reduced dimensions."""
        assert op.einsum
        code, space, dtype = self.code, self.space(op, shape), accumulator(op.output.dtype)
        terms = []
        for point in space.points:
            labelled = dict(zip((*op.einsum.outputs[0], *contracted_sizes(op)), (*at, *place(point)), strict=True))
            factors = []
            for tensor, labels in zip(op.inputs, op.einsum.inputs):
                factors.append(code.convert((yield tensor, tuple(map(labelled.__getitem__, labels))), dtype))
            terms.append(code.combined("and" if op.how == "or" else "prod", *factors))
        totals = [self.variable((op, at, level), dtype) for level in range(len(space.loops))]
        value = code.combined(op.how, *totals[-1:], code.combined(op.how, *terms))
        for level, loop in reversed(list(enumerate(space.loops))):
            initial = totals[level - 1] if level else code.neutral(op.how, dtype)
            value = code.final(_with(loop, Recurrence(totals[level], initial, value)), totals[level])
        return value

    def _cumulative(self, op: ops.Cumulative, result: Tensor, at: Index) -> Steps:
        code, size, dtype = self.code, result.shape[op.axis], accumulator(result.dtype)

        def term(index: Value) -> Steps:
            index = code.by("add", code.by("mul", index, -1), size - 1) if op.reverse else index
            return code.convert((yield op.inputs[0], (*at[: op.axis], index, *at[op.axis + 1 :])), dtype)

        last = code.by("add", code.by("mul", at[op.axis], -1), size - 1) if op.reverse else at[op.axis]
        if size <= MAX_UNROLLED:
            total = yield from term(self.zero)
            for i in range(1, size):
                longer = code.combined(op.how, total, (yield from term(code.literal(i, np.int32))))
                total = code.where(code.by("ge", last, i), longer, total)
            return code.convert(total, result.dtype)
        loop = self.loop(op, (), size)
        total = self.variable((op, at[: op.axis], at[op.axis + 1 :]), dtype)
        update = code.combined(op.how, total, (yield from term(loop.counter)))
        loop = _with(loop, Recurrence(total, code.neutral(op.how, dtype), update))
        return code.convert(code.final(prefix(loop, code.by("add", last, 1)), total), result.dtype)

    def _cond(self, op: Op, result: Tensor, at: Index) -> Steps:
        code, which, cases = self.code, (yield op.inputs[0], ()), []
        for body in op.bodies:
            cases.append((yield body.outputs[op.outputs.index(result)], at))
        value, which = cases[0], code.convert(which, np.int32)
        for number, case in enumerate(cases[1:], 1):
            value = code.where(code.by("ge", which, number), case, value)
        return value


_RULES: dict[type[Op], str] = {
    ops.Elementwise: "_elementwise",
    ops.Copy: "_copy",
    ops.Iota: "_iota",
    ops.Broadcast: "_broadcast",
    ops.Transpose: "_transpose",
    ops.Reshape: "_reshape",
    ops.Move: "_move",
    ops.Take: "_take",
    ops.DynamicSlice: "_dynamic_slice",
    ops.Reduce: "_contraction",
    ops.Dot: "_contraction",
    ops.Cumulative: "_cumulative",
    ops.Cond: "_cond",
}
# The classes of op whose elements can be written as expressions, besides loops.
EXPRESSIBLE = tuple(_RULES)


def contracted_sizes(op: Op) -> dict[Hashable, int]:
    """The size of each dimension that a reduction or a tensor product reduces, by its einsum label."""
    assert op.einsum
    sizes = dict(zip(op.einsum.inputs[0], op.inputs[0].shape))
    return {label: size for label, size in sizes.items() if label not in op.einsum.outputs[0]}


def prefix(loop: Fold, iterations: Value) -> Fold:
    """The first iterations of a loop."""
    return replace(loop, stop=iterations, is_prefix=True)


def _with(loop: Fold, recurrence: Recurrence) -> Fold:
    return replace(loop, recurrences=(recurrence,))


def _groups(shape: Sequence[int], target: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes of equal size into the shortest runs of dimensions that have equal sizes."""
    cuts = [{math.prod(each[:dim]): dim for dim in range(len(each) + 1)} for each in (shape, target)]
    common = [(0, 0), *((cuts[0][size], cuts[1][size]) for size in cuts[0] if size in cuts[1])]
    for (a, b), (c, d) in itertools.pairwise(common):
        yield slice(a, c), slice(b, d)
