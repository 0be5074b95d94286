"""Builds the `LoopNest` that computes some roots."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.ir import make, ops
from planner.ir.builder import Builder, Place
from planner.ir.graph import Op
from planner.ir.ordering import operands_first
from planner.ir.tensor import Tensor, Type
from planner.kernel.builder import Kernel, Table
from planner.kernel.nest import LoopNest
from planner.kernel.program import (
    Buffer,
    KernelProgram,
    Literal,
    Loop,
    Memory,
    Paint,
    Statement,
    Store,
    Value,
    When,
    While,
    index_type,
    operands_of,
    values_used,
)
from planner.passes.nests.accumulators import Accumulation
from planner.passes.nests.elements import ROW_NUMBERS, Elements, Index, RowInput, Steps, contracted_sizes
from planner.passes.nests.expressions import Change, Fold, Unfusable
from planner.passes.nests.recurrences import Recurrences
from planner.passes.nests.scheduling import Scheduler
from planner.passes.nests.shapes import RowRun, row_run
from planner.sharding.layout import NOWHERE, Shape
from planner.sharding.reductions import accumulator, identity

# Gives the offset of a cell in the array that a scatter updates.
Offsets = Callable[[Index], Value]


class Root(NamedTuple):
    """A result that a nest stores.

    Attributes:
        op: Its producer.
        tensor: The result.
        rows: The number of rows.
        accumulation: What is scattered into it, if it is a grid.
    """

    op: Op
    tensor: Tensor
    rows: int
    accumulation: Accumulation | None = None

    @property
    def sums_rows(self) -> bool:
        """Whether it reduces the rows. The nest then stores each row's total, and XLA reduces those."""
        return isinstance(self.op, ops.Reduce | ops.Dot) and row_run(self.tensor.shape, self.rows) is None


class Rows:
    """Writes the expressions for what one row stores and scatters.

    Attributes:
        stored: The values of each narrow result.
        outputs: The buffer of each result that a row writes in loops, or updates.
        grids: The way to combine for each grid that several rows update.
        dims: For each result that is not such a grid, the dimension at which its rows start.
        writes: The effects that write the outputs.
        updates: The effects that come after those.
    """

    def __init__(self, elements: Elements) -> None:
        self.elements, self.code, self.rows = elements, elements.code, elements.rows
        self.recurrences = Recurrences(elements)
        self.outputs: dict[Tensor, Buffer] = {}
        self.grids: dict[Tensor, str] = {}
        self.dims: dict[Tensor, int] = {}
        self.writes: list[Value] = []
        self.updates: list[Value] = []
        self.stored: dict[Tensor, list[Value]] = {}

    def add(self, root: Root) -> None:
        rule = self._scatter if root.accumulation else self._row_totals if root.sums_rows else self._elements
        self.elements.run(rule(root))

    def _placed(self, point: Index, shape: Sequence[int], run: RowRun) -> Index:
        """The index in a tensor of an element of this row."""
        digits = self.elements.reshaped(
            (self.elements.row, point[run.start]), (self.rows, run.extra), shape[run.start : run.stop]
        )
        return (*point[: run.start], *digits, *point[run.start + 1 :])

    def _in_loops(self, loops: Sequence[Fold], effects: list[Value]) -> list[Value]:
        return functools.reduce(lambda inner, loop: [self.code.repeated(loop, inner)], reversed(loops), effects)

    def _write(self, root: Root, shape: Shape, dtype: np.dtype, value_at: Callable[[Index], Steps]) -> Steps:
        """Stores a row of this shape."""
        code, space, width = self.code, self.elements.space(root.op, shape, "stored"), math.prod(shape)
        values = []
        for point in space.points:
            values.append((yield from value_at(point)))
        if not space.loops and not root.accumulation:
            self.stored[root.tensor] = values
            return
        self.outputs[root.tensor] = Buffer(dtype, (self.rows * width,))
        offsets = (
            self.elements.in_row(code.joined(each, shape, index_type(width)), width) for each in space.points
        )
        changes = [code.node(Change(np.dtype(bool), root.tensor, *each)) for each in zip(offsets, values)]
        self.writes += self._in_loops(space.loops, changes)

    def _elements(self, root: Root, source: Tensor | None = None, run: RowRun | None = None) -> Steps:
        shape = root.tensor.shape
        own = run or row_run(shape, self.rows)
        assert own

        def value_at(point: Index) -> Steps:
            return (yield source or root.tensor, self._placed(point, shape, own))

        self.dims[root.tensor] = own.start
        yield from self._write(root, own.inner(shape), root.tensor.dtype, value_at)

    def _row_totals(self, root: Root) -> Steps:
        op, sizes = root.op, list(contracted_sizes(root.op).values())
        run = row_run(sizes, self.rows)
        assert run and isinstance(op, ops.Reduce | ops.Dot)
        place = functools.partial(self._placed, shape=sizes, run=run)
        dtype = accumulator(root.tensor.dtype)
        yield from self._write(
            root, root.tensor.shape, dtype, lambda at: self.elements.contracted(op, at, run.inner(sizes), place)
        )

    def own_dim(self, root: Root) -> Steps:
        """If each row scatters only into its own part of the grid, the dimension at which the rows start."""
        dims: set[int | None] = set()

        def note(cell: Index) -> Value:
            own = self.elements.own_place(root.tensor, cell)
            dims.add(own and own[0])
            return self.elements.zero

        yield from self._changes(root, note)
        return dims.pop() if len(dims) == 1 else None

    def _scatter(self, root: Root) -> Steps:
        assert root.accumulation
        code, grid, dim = self.code, root.tensor, (yield from self.own_dim(root))

        def offset_of(cell: Index) -> Value:
            if dim is None:
                return code.joined(cell, grid.shape, index_type(grid.size))
            own = self.elements.own_place(grid, cell)
            assert own
            return self.elements.in_row(own[1], grid.size // self.rows)

        if dim is not None:
            run = row_run(grid.shape[dim:], self.rows)
            if not run or run.start:
                run = RowRun(0, grid.ndim - dim, math.prod(grid.shape[dim:]) // self.rows)
            yield from self._elements(root, root.accumulation.start, RowRun(dim, dim + run.stop, run.extra))
        elif root.accumulation.how == "set":  # the order of the rows would matter
            raise Unfusable(root.op)
        else:
            self.grids[grid] = root.accumulation.how
        self.updates += yield from self._changes(root, offset_of)

    def _changes(self, root: Root, offset_of: Offsets) -> Steps:
        assert root.accumulation
        loop = self.recurrences.entered(root.op) if isinstance(root.op, ops.Loop) else None
        effects: list[Value] = []
        for number in range(len(root.accumulation.parts)):
            effects += yield from self._part(root, number, offset_of)
        if loop is None:
            return effects
        assert isinstance(root.op, ops.Loop)
        recurrences = yield from self.recurrences.recurrences(root.op, effects, frozenset())
        loop, effects = self.recurrences.simplified(replace(loop, recurrences=recurrences), effects)
        return [self.code.repeated(loop, effects)]

    def _part(self, root: Root, number: int, offset_of: Offsets) -> Steps:
        """The changes by one put, or by a tensor that is combined with the grid element by element."""
        assert root.accumulation
        code, elements, how = self.code, self.elements, root.accumulation.how
        part = root.accumulation.parts[number]
        if isinstance(part, Tensor):
            anywhere = tuple(elements.variable(("any", dim), np.int32) for dim in range(part.ndim))
            if (known := code.known((yield part, anywhere))) is not None and known == identity(how, part.dtype):
                return []
        op, values = (root.op, part) if isinstance(part, Tensor) else (part, part.rows)
        if (run := row_run(values.shape, self.rows)) is None:
            raise Unfusable(root.op)
        # The loops are this part's own, or two equal parts would become one effect.
        looped = _colliding_dims(part, run) if isinstance(part, ops.Put) and how == "set" else []
        space = elements.space(op, run.inner(values.shape), (root.tensor, number), looped)
        changes = []
        for point in space.points:
            at = self._placed(point, values.shape, run)
            if isinstance(part, Tensor):
                offset, value = offset_of(at), (yield values, at)
            else:
                offset = offset_of((yield from elements.cell(part, at)))
                valid = yield elements.broadcast(part.inputs[-2], at)
                offset = code.where(valid, offset, code.like(NOWHERE, offset))
                value = code.where(valid, (yield values, at), code.literal(0, values.dtype))
            changes.append(code.node(Change(np.dtype(bool), root.tensor, offset, value, how)))
        return self._in_loops(space.loops, changes)

    def kernel(self) -> Kernel:
        """Schedules the expressions. The kernel names its arrays by tensors, `RowInput`s and `ROW_NUMBERS`."""
        code = self.code
        memories: dict[Hashable, Memory] = {
            name: code.output(name, buffer) for name, buffer in self.outputs.items()
        }
        memories |= {grid: Memory("paints", number) for number, grid in enumerate(self.grids)}
        scheduler = Scheduler(code, memories)
        filled = [
            each for each in self.writes if self._targets(each) & set().union(*map(self._targets, self.updates))
        ]
        scheduler.run(filled)
        values = [value for own in self.stored.values() for value in own]
        results = iter(
            scheduler.run([*values, *(each for each in self.writes if each not in filled), *self.updates])
        )
        stores: dict[Hashable, Store] = {
            name: Store(Buffer(code.dtype(own[0]), (1, self.rows, len(own))), tuple(next(results) for _ in own))
            for name, own in self.stored.items()
        }
        paints: dict[Hashable, Paint] = {
            grid: Paint(Buffer(grid.dtype, (grid.size,)), how, (), ()) for grid, how in self.grids.items()
        }
        return code.kernel(self.rows, stores, paints)

    def _targets(self, effect: Value) -> set[Hashable]:
        step = self.code.steps[effect]
        return {step.target} if isinstance(step, Change) else set().union(*map(self._targets, step.effects))


def _colliding_dims(put: ops.Put, run: RowRun) -> list[int]:
    """The dimensions of a row along which two writes may hit one place.

    They are never unrolled, because only the updates of one statement are certain to keep their order.
    """
    others = [dim for dim in range(put.rows.ndim) if dim not in put.passed and not run.start <= dim < run.stop]
    return [run.start, *(dim if dim < run.start else dim - (run.stop - run.start) + 1 for dim in others)]


def nest_ops(builder: Builder, roots: Sequence[Root], elements: Elements, lead: Op) -> None:
    """Adds the nest for these roots, between the reshapes of its row inputs and outputs. They define the roots."""
    rows, count = Rows(elements), elements.rows
    for root in roots:
        rows.add(root)
    kernel = rows.kernel()
    builder.place = Place.of(lead)
    names = [name for name in dict.fromkeys(kernel.operands) if not isinstance(name, Table)]
    tables = [name for name in names if isinstance(name, Tensor)]
    by_row = [name for name in names if not isinstance(name, Tensor)] or [ROW_NUMBERS]
    inputs = [
        _as_rows(builder, name.tensor, name.dim, count)
        if isinstance(name, RowInput)
        else make.iota(builder, index_type(count), (count, 1), 0)
        for name in by_row
    ]
    by_result = {root.tensor: root for root in roots}
    starts = [each.start for grid in rows.grids if (each := by_result[grid].accumulation)]
    results = [*kernel.stores, *kernel.paints]
    program = kernel.program
    buffers = (*(store.buffer for store in program.stores), *program.outputs)
    types = [*(Type((count, each.size // count), each.dtype) for each in buffers), *(x.type for x in starts)]
    positions = {name: number for number, name in enumerate((*by_row, *tables))}
    numbered = Kernel(
        program,
        tuple(positions.get(name, name) for name in kernel.operands),
        tuple(map(results.index, kernel.stores)),
        tuple(map(results.index, kernel.paints)),
    )
    nest = LoopNest(numbered, len(inputs), len(starts), _steps(program, program.statements) + len(program.steps))
    with builder.at(builder.place._replace(name="loop nest")):
        outputs = builder.add(nest, [*inputs, *tables, *starts], types)
    finished: dict[Tensor, Tensor] = {}
    for name, output in zip(results, outputs):
        assert isinstance(name, Tensor)
        op = by_result[name].op
        builder.place = Place.of(op)
        if name in rows.dims:
            output = _from_rows(builder, output, name.shape, rows.dims[name])
        elif name not in rows.grids:
            assert isinstance(op, ops.Reduce | ops.Dot)
            totals = make.reshape(builder, output, (count, *name.shape))
            output = make.convert(builder, make.reduce(builder, totals, [0], op.how), name.dtype)
        finished[output] = name
    scope = builder.scopes[0]
    scope.ops[:] = [op.but(outputs=tuple(finished.get(x, x) for x in op.outputs)) for op in scope.ops]


def _as_rows(builder: Builder, tensor: Tensor, dim: int, rows: int) -> Tensor:
    """The tensor in the shape `(rows, width)`, given that its rows start at this dimension."""
    if (before := math.prod(tensor.shape[:dim])) > 1:
        folded = make.reshape(builder, tensor, (before, rows, tensor.size // rows // before))
        tensor = make.transpose(builder, folded, (1, 0, 2))
    return make.reshape(builder, tensor, (rows, tensor.size // rows))


def _from_rows(builder: Builder, tensor: Tensor, shape: Shape, dim: int) -> Tensor:
    """The inverse of `_as_rows`."""
    if (before := math.prod(shape[:dim])) > 1:
        folded = make.reshape(builder, tensor, (tensor.shape[0], before, tensor.shape[1] // before))
        tensor = make.transpose(builder, folded, (1, 0, 2))
    return make.reshape(builder, tensor, shape)


def _steps(program: KernelProgram, statements: Sequence[Statement]) -> int:
    """About how many instructions the loops among these statements run."""
    total = 0
    for each in statements:
        if isinstance(each, When):
            total += _steps(program, each.body)
        elif isinstance(each, Loop | While):
            stop = program.steps[each.stop] if isinstance(each, Loop) else None
            trips = int(stop.value) if isinstance(stop, Literal) else ops.WHILE_TRIPS
            own = operands_first(values_used([each]), lambda value: operands_of(program.steps[value]))
            total += trips * (_steps(program, each.body) or len(list(own)))
    return total
