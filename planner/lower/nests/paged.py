"""What the two kernels of a nest with ghosts have in common: they reach split arrays through directories.

Both copy the nest's program into a new builder. Values of that program are called *old*, and those of the builder
*new*. Row outputs are written in place, since a row that is complete is not run again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from planner.comm.pages import Paging, flat_factors
from planner.ir.ordering import operands_first
from planner.kernel.builder import Kernel, KernelBuilder
from planner.kernel.offsets import Offsets, Sum
from planner.kernel.program import (
    Apply,
    Buffer,
    Column,
    Coordinate,
    Fetch,
    Instruction,
    Literal,
    Load,
    Loop,
    Memory,
    Paint,
    Prefetch,
    Read,
    Statement,
    Update,
    Value,
    When,
    While,
    Write,
    index_type,
    operands_of,
)
from planner.kernel.pruning import pruned

# The names of the flags that say which rows are to be run, and which are complete.
ACTIVE, DONE = "active", "done"
FLAG = np.dtype(np.uint8)


@dataclass(frozen=True)
class Directory:
    """Names the directory of the input at this position. It has each page's slot in the buffer, or -1."""

    input: int


@dataclass(frozen=True)
class Wanted:
    """Names the flags of the pages that rows have missed in the input at this position."""

    input: int


@dataclass(frozen=True)
class Result:
    """Names the row output at this position."""

    output: int


class Place(NamedTuple):
    """Where an element of a split array is, as new values.

    Attributes:
        input: The position of the array among the nest's inputs.
        page: The number of the element's page.
        is_held: Whether the device has that page.
        offset: If so, the element's offset in the buffer.
    """

    input: int
    page: Value
    is_held: Value
    offset: Value


def as_statements(kernel: Kernel) -> Kernel:
    """The same kernel without stores, a paint's own offsets, prefetches, or reads of operands as statements.

    A store becomes an output that is written, the offsets become updates, and the reads become loads.
    """
    program, stored = kernel.program, len(kernel.program.stores)
    steps = [
        Load(step.dtype, step.memory.number, step.offset)
        if isinstance(step, Read) and step.memory.space == "operands"
        else step
        for step in program.steps
    ]

    def add(step: Instruction) -> Value:
        steps.append(step)
        return len(steps) - 1

    def without_hints(statements: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(
            each._replace(body=without_hints(each.body)) if isinstance(each, Loop | When | While) else each
            for each in statements
            if not isinstance(each, Prefetch)
            and not (isinstance(each, Fetch) and isinstance(steps[each.value], Load))
        )

    statements = list(without_hints(program.statements))
    for number, (buffer, values) in enumerate(program.stores, len(program.outputs)):
        dtype = index_type(buffer.size)
        width, row = (
            add(Literal(dtype, dtype.type(len(values)).tobytes())),
            add(Coordinate(dtype, 1, program.rows)),
        )
        first = add(Apply(dtype, "mul", (row, width)))
        for i, value in enumerate(values):
            offset = add(Apply(dtype, "add", (first, add(Literal(dtype, dtype.type(i).tobytes())))))
            statements.append(Write(Memory("outputs", number), offset, value))
    for number, paint in enumerate(program.paints):
        statements += [
            Update(Memory("paints", number), *each, paint.how) for each in zip(paint.offsets, paint.values)
        ]
    program = replace(
        program,
        steps=tuple(steps),
        statements=tuple(statements),
        stores=(),
        paints=tuple(paint._replace(offsets=(), values=()) for paint in program.paints),
        outputs=(*program.outputs, *(Buffer(buffer.dtype, (buffer.size,)) for buffer, _ in program.stores)),
    )
    return kernel._replace(program=program, stores=kernel.stores[stored:] + kernel.stores[:stored])


class PagedBuilder(KernelBuilder):
    """Copies the values of a kernel that `as_statements` has returned.

    Attributes:
        source: That kernel. It names its grids, like its tables, by their positions among the nest's inputs.
        old: Its program.
        pagings: The pages of each split table or grid, by its position among the inputs.
        offsets: The analysis of its offsets.
        new: The copy of each old value so far. A subclass enters those of variables and reads.
        done: The flags of the rows that are complete.
        row: The new value of the row's number.
    """

    row: Value

    def __init__(self, source: Kernel, pagings: Mapping[int, Paging]) -> None:
        super().__init__()
        self.source, self.old, self.pagings = source, source.program, pagings
        self.offsets = Offsets(self.old)
        self.new: dict[Value, Value] = {}
        for name, buffer in zip(source.stores, self.old.outputs):
            assert isinstance(name, int)
            self.output(Result(name), buffer)
        self.done = self.output(DONE, Buffer(FLAG, (self.old.rows,)))
        self._wanted = {i: self.output(Wanted(i), Buffer(FLAG, (each.pages,))) for i, each in pagings.items()}

    def operands(self, value: Value) -> tuple[Value, ...]:
        """What an old value is computed from. A read has been carried out by its own statement."""
        return () if isinstance(step := self.old.steps[value], Read) else operands_of(step)

    def copy(self, value: Value) -> Value:
        """The new value of an old one."""
        for each in operands_first([value], self.operands, self.new):
            self.new[each] = self.copied(each)
        return self.new[value]

    def copied(self, value: Value) -> Value:
        """Copies one old value, whose operands have been copied."""
        match step := self.old.steps[value]:
            case Apply():
                return self.add(replace(step, operands=tuple(self.new[each] for each in step.operands)))
            case Coordinate():
                return self.convert(self.row, step.dtype)
            case Column():
                return self.component(self.source.operands[step.operand], self.old.operands[step.operand], step)
            case Load():
                name, buffer = self.source.operands[step.operand], self.old.operands[step.operand]
                if place := self.place_of_load(value):
                    return self.load(name, self._buffer(place.input, buffer), place.offset)
                return self.load(name, buffer, self.new[step.offset])
        assert isinstance(step, Literal), f"%{value} is used outside the statement that defines it:\n{self.old}"
        return self.add(step)

    def component(self, name: Hashable, buffer: Buffer, step: Column) -> Value:
        return self.column(name, buffer, step.before, step.after)

    def _buffer(self, position: Hashable, whole: Buffer) -> Buffer:
        if not isinstance(position, int) or position not in self.pagings:
            return whole
        return Buffer(whole.dtype, (self.pagings[position].slots * self.pagings[position].page_size,))

    def table_of(self, value: Value) -> int | None:
        """The position of the split table that an old value is loaded from, if it is."""
        name = self.source.operands[step.operand] if isinstance(step := self.old.steps[value], Load) else None
        return name if isinstance(name, int) and name in self.pagings else None

    def grid_of(self, statement: Statement) -> int | None:
        """The position of the split grid that an old statement updates, if it does."""
        name = self.source.paints[statement.memory.number] if is_painting(statement) else None  # type: ignore[union-attr]
        return name if isinstance(name, int) and name in self.pagings else None

    def place_of_load(self, value: Value) -> Place | None:
        position = self.table_of(value)
        return None if position is None else self.place(position, *self.operands(value))

    def split(self, position: int, offset: Value) -> tuple[Sum, Sum]:
        """The entry and the component at an old offset into a split array."""
        parts = self.offsets.split(offset, self.pagings[position].width)
        assert parts, "The width of an entry was chosen to suit all offsets."
        return parts

    def place(self, position: int, offset: Value) -> Place:
        """Translates an old offset. One that is out of range stands for the last entry."""
        paging, parts = self.pagings[position], self.split(position, offset)
        size = math.prod(paging.layout.shape)
        entry = self.convert(self._summed(parts[0], index_type(size)), _entry_type(size))
        number = self._renumbered(self.by("min", entry, size // paging.width - 1), paging)
        page = self.convert(self.by("div", number, paging.entries), np.int32)
        # In a narrower type the number and the shift may both wrap around, and still have the right sum.
        index = index_type(paging.slots * paging.page_size)
        held = self.apply("add", self.convert(number, index), self.shift(position, page, parts[0].terms))
        offset = self.apply("add", self.by("mul", held, paging.width), self._summed(parts[1], index))
        return Place(position, page, self.by("ge", held, 0), offset)

    def shift(self, position: int, page: Value, origins: Iterable[Value]) -> Value:
        """How many entries further on a page is in the buffer than among all pages.

        `origins` are the old values from which the page was computed.
        """
        paging = self.pagings[position]
        index = index_type(paging.slots * paging.page_size)
        slot = self.convert(self.slot(position, page), index)
        return self.by("mul", self.apply("sub", slot, self.convert(page, index)), paging.entries)

    def end_pages(self, position: int) -> list[Value]:
        """The pages of the first and the last entry."""
        paging = self.pagings[position]
        size = math.prod(paging.layout.shape)
        entries = (self.literal(entry, _entry_type(size)) for entry in (0, size // paging.width - 1))
        return [
            self.convert(self.by("div", self._renumbered(x, paging), paging.entries), np.int32) for x in entries
        ]

    def slot(self, position: int, page: Value) -> Value:
        return self.load(Directory(position), Buffer(np.dtype(np.int32), (self.pagings[position].pages,)), page)

    def _summed(self, parts: Sum, dtype: np.dtype) -> Value:
        terms = (
            self.by("mul", self.convert(self.copy(value), dtype), factor) for value, factor in parts.terms.items()
        )
        total = functools.reduce(functools.partial(self.apply, "add"), terms, self.literal(0, dtype))
        return self.by("add", total, parts.constant)

    def _renumbered(self, entry: Value, paging: Paging) -> Value:
        """The number of an entry if the devices' blocks follow one another, each padded to whole pages."""
        *factors, run = flat_factors(paging.layout)
        count, own = factors[0].stride * factors[0].size // paging.width, run.size // paging.width
        is_in_order = len(factors) == 1 and factors[0].block * own % paging.entries == 0
        if is_in_order:
            return entry
        owner = local = self.like(0, entry)
        for stride, size, axes, block in factors:
            digit = self.digit(entry, stride // paging.width, size, count)
            if axes:
                owner = self.apply(
                    "add", self.by("mul", owner, paging.mesh.parts(axes)), self.by("div", digit, block)
                )
            if block > 1:
                local = self.apply(
                    "add", self.by("mul", local, block), self.by("rem", digit, block) if axes else digit
                )
        if own > 1:
            local = self.apply("add", self.by("mul", local, own), self.by("rem", entry, own))
        return self.apply("add", self.by("mul", owner, paging.own_pages * paging.entries), local)

    def _masked_like(self, old: Value, offset: Value, size: int) -> Value:
        """The new `offset`, or -1 where the `old` one is outside a grid of this size.

        It keeps the old offset's own masks, which an entry's components share, so that they are updated together.
        """
        step, nowhere = self.old.steps[old], self.like(-1, offset)
        if self.offsets.unmasked(old) != old:
            flag, *cases = operands_of(step)
            masked = (
                self._masked_like(x, offset, size) if self.offsets.range_of(x)[1] >= 0 else nowhere for x in cases
            )
            return self.apply("select_n", self.copy(flag), *masked)
        (low, high), new = self.offsets.range_of(old), self.copy(old)
        tests = [self.by("ge", new, 0)] if low < 0 else []
        tests += [self.by("lt", new, size)] if high >= size else []
        return self.where(self.all_of(tests), offset, nowhere)

    def request(self, position: int, page: Value) -> Statement:
        """The statement that asks for a page. Rows may race to set one flag, since they all write the same."""
        return Update(self._wanted[position], page, self.literal(1, FLAG), "set")

    def effect(self, statement: Write | Update) -> Statement:
        """Copies a statement that changes memory."""
        if (position := self.grid_of(statement)) is None:
            return statement._replace(offset=self.copy(statement.offset), value=self.copy(statement.value))
        assert isinstance(statement, Update)
        offset = self.place(position, self.offsets.unmasked(statement.offset)).offset
        offset = self._masked_like(statement.offset, offset, self.old.buffer(statement.memory).size)
        return statement._replace(offset=offset, value=self.copy(statement.value))

    def completion(self) -> Statement:
        """The statement that marks the row as complete."""
        return Write(self.done, self.row, self.literal(1, FLAG))

    def finished(self, rows: int, statements: Sequence[Statement], guard: Value | None) -> Kernel:
        """The kernel that runs these statements for the active rows. Its outputs are updated in place."""
        is_active = self.by("ne", self.load(ACTIVE, Buffer(FLAG, (self.old.rows,)), self.row), 0)
        paints: dict[Hashable, Paint] = {
            name: paint._replace(buffer=self._buffer(name, paint.buffer))
            for name, paint in zip(self.source.paints, self.old.paints)
        }
        self._blocks[0].statements = list(pruned(self.steps, statements))
        kernel = self.kernel(rows, {}, paints, guard=self.all_of([is_active, *([] if guard is None else [guard])]))
        program = kernel.program
        aliases = tuple((len(program.operands) + i, len(paints) + i) for i in range(len(program.outputs)))
        program = replace(program, operands=program.operands + program.outputs, aliases=aliases)
        return kernel._replace(program=program, operands=kernel.operands + kernel.stores)

    def paged_loads(self, values: Iterable[Value]) -> list[Value]:
        """The loads from split tables that these old values depend on, each after those that it depends on."""
        return [each for each in operands_first(values, self.operands) if self.table_of(each) is not None]


def _entry_type(size: int) -> np.dtype:
    """The type of an entry's number in an array of this size. It is unsigned, so that -1 counts as large."""
    return np.dtype(f"uint{8 * index_type(size).itemsize}")


def is_painting(statement: Statement) -> bool:
    return isinstance(statement, Update) and statement.memory.space == "paints"
