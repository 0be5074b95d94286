"""The kernel IR: the program for one *row* of an iteration space, which may be a particle, a cell or a tile.

Values are typed scalars in single assignment. Each is an instruction in the program's `steps`, and refers to
earlier ones by their numbers. Most instructions are pure, so a target computes them wherever they are first
needed. What has an order is in the program's `statements`: loops, conditions, and reads and writes of memory that
changes.

Programs compare by value and name no tensor, so ops that do the same work have equal programs, and are compiled
once.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from planner.ir.primitive import Primitive
from planner.ir.tensor import Tensor, type_name
from planner.sharding.layout import index_type as index_type

Value = int


class Buffer(NamedTuple):
    """The type of an array in memory. It is flat, or of shape (components before, rows, components after)."""

    dtype: Any
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return type_name(self.dtype.name, self.shape)


@dataclass(frozen=True)
class Literal:
    """A constant. It is stored as bytes, so that -0 does not equal +0."""

    dtype: Any
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]

    def __str__(self) -> str:
        return repr(self.value.item())


@dataclass(frozen=True)
class Coordinate:
    """One digit of the row's number: `row // stride % size`."""

    dtype: Any
    stride: int
    size: int

    def __str__(self) -> str:
        return f"row // {self.stride} % {self.size}"


@dataclass(frozen=True)
class Column:
    """One of the row's own values in an operand: `operand[before, row, after]`."""

    dtype: Any
    operand: int
    before: int
    after: int

    def __str__(self) -> str:
        return f"in{self.operand}[{self.before}, row, {self.after}]"


@dataclass(frozen=True)
class Load:
    """`operand[offset]`. An offset that is out of range is safe: it reads some other element."""

    dtype: Any
    operand: int
    offset: Value

    def __str__(self) -> str:
        return f"in{self.operand}[%{self.offset}]"


@dataclass(frozen=True)
class Apply:
    """An elementwise function, as in `ops.Elementwise`."""

    dtype: Any
    function: str
    operands: tuple[Value, ...]
    primitive: Primitive | None = None

    def __str__(self) -> str:
        params = self.primitive.params if self.primitive else {}
        shown = "".join(f" {name}={value}" for name, value in params.items() if value is not None)
        return " ".join([self.function, *(f"%{operand}" for operand in self.operands)]) + shown


class Memory(NamedTuple):
    """Buffer number `number` among the program's "operands", "outputs", "scratch" or "paints"."""

    space: str
    number: int

    def __str__(self) -> str:
        return f"{self.space}{self.number}"


@dataclass(frozen=True)
class Variable:
    """The counter of a `Loop`, or a value that a `Loop` or `When` carries. `number` tells variables apart."""

    dtype: Any
    number: int

    def __str__(self) -> str:
        return "variable"


@dataclass(frozen=True)
class Read:
    """`memory[offset]`, at the time of this value's `Fetch` statement. The offset must be in range."""

    dtype: Any
    memory: Memory
    offset: Value
    number: int

    def __str__(self) -> str:
        return f"{self.memory}[%{self.offset}]"


Instruction = Literal | Coordinate | Column | Load | Apply | Variable | Read


class Fetch(NamedTuple):
    """Carries out the `Read` instruction that has this number."""

    value: Value


class Write(NamedTuple):
    """`memory[offset] = value`. The offset must be in range."""

    memory: Memory
    offset: Value
    value: Value


class Update(NamedTuple):
    """Combines `value` into `memory[offset]`, unless the offset is out of range.

    `how` is a way to combine, or "set". A row's updates by one statement happen in the order of its iterations, in
    a parallel loop too. Only the grid of one of the program's `paints` may be updated by several rows, and then
    `how` is that paint's.
    """

    memory: Memory
    offset: Value
    value: Value
    how: str


class Prefetch(NamedTuple):
    """A hint that `memory[offset]` will soon be read. The offset may be out of range."""

    memory: Memory
    offset: Value


class Carry(NamedTuple):
    """A variable that a loop or a condition updates. Afterwards it keeps its last value.

    Attributes:
        variable: The `Variable`.
        initial: Its value before the first iteration.
        update: Its value after each iteration or, for a reduction, the term that is combined with it.
        how: For a reduction, the way to combine, such as "sum". Its term depends on no carry of the same loop.
            Once the term can be computed, the body may read the variable: it is the *running total* of the earlier
            iterations.
    """

    variable: Value
    initial: Value
    update: Value
    how: str = ""


class Loop(NamedTuple):
    """`for counter in range(stop): body`. The trip count may differ from row to row, and may be negative.

    If it `is_parallel`, no iteration reads what another writes and all carries are reductions, so a target may run
    several iterations at once, in the lanes of a vector.
    """

    counter: Value
    stop: Value
    body: tuple[Statement, ...]
    carries: tuple[Carry, ...] = ()
    is_parallel: bool = False


class When(NamedTuple):
    """`if condition: body`. The carries keep their initial values if the condition is false."""

    condition: Value
    body: tuple[Statement, ...]
    carries: tuple[Carry, ...] = ()


class While(NamedTuple):
    """`while condition: body`. The condition is the variable of one of the carries."""

    condition: Value
    body: tuple[Statement, ...]
    carries: tuple[Carry, ...]


Statement = Fetch | Write | Update | Prefetch | Loop | When | While


class Store(NamedTuple):
    """Each row writes its `values` to its own place in a result, in row-major order."""

    buffer: Buffer
    values: tuple[Value, ...]


class Paint(NamedTuple):
    """Each row combines its `values` into a flat grid. An offset that is out of range is dropped.

    `how` is a way to combine, or "set" where no two offsets are equal. `Update` statements may add more values.
    """

    buffer: Buffer
    how: str
    offsets: tuple[Value, ...]
    values: tuple[Value, ...]


def operands_of(step: Instruction) -> tuple[Value, ...]:
    return step.operands if isinstance(step, Apply) else (step.offset,) if isinstance(step, Load | Read) else ()


def values_used(statements: Sequence[Statement]) -> Iterator[Value]:
    """The values that these statements, and those nested in them, refer to."""
    for each in statements:
        match each:
            case Fetch():
                yield each.value
            case Write() | Update():
                yield from (each.offset, each.value)
            case Prefetch():
                yield each.offset
            case Loop() | When() | While():
                yield from (each.stop, each.counter) if isinstance(each, Loop) else (each.condition,)
                yield from values_used(each.body)
                yield from (value for carry in each.carries for value in carry[:3])


@functools.cache
def _short_name(dtype: Any) -> str:
    return type_name(dtype.name, ()).removesuffix("[]")


def flat(tensor: Tensor) -> Buffer:
    """A device's block of the tensor, as a flat buffer."""
    return Buffer(tensor.dtype, (tensor.layout.local_size,))


@dataclass(frozen=True)
class KernelProgram:
    """Takes the operands and a grid for each paint. Returns an array for each store, the grids, and the outputs.

    Attributes:
        rows: How many rows there are. They may run in any order, or at the same time.
        operands: The arrays that it reads.
        steps: The instructions. A value is a position in this list.
        stores: The results to which each row writes its own values.
        paints: The grids into which rows combine values.
        guard: If given, rows for which this is false run no statements and may be skipped altogether. They paint
            nothing, and nobody uses what they store. It depends on no statement.
        statements: What each row does in order, before it stores and paints.
        outputs: The results that statements fill. No two rows may write to one element, and what none
            writes is undefined.
        scratch: The working memory of one row. Its contents are undefined when the row starts.
        aliases: Pairs of an operand's number and the position of a store or an output among the `results`. A
            target may write a store over its operand, which has the same shape and is read only by `Column`
            instructions. Such a program has no paints, since a target may evaluate a row a second time to paint
            it. An output starts with the contents of its operand, which the program does not read otherwise.
    """

    rows: int
    operands: tuple[Buffer, ...]
    steps: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    paints: tuple[Paint, ...]
    guard: Value | None = None
    statements: tuple[Statement, ...] = ()
    outputs: tuple[Buffer, ...] = ()
    scratch: tuple[Buffer, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()

    def buffer(self, memory: Memory) -> Buffer:
        found = getattr(self, memory.space)[memory.number]
        return found.buffer if memory.space == "paints" else found

    @property
    def results(self) -> list[Buffer]:
        return [*(store.buffer for store in self.stores), *(paint.buffer for paint in self.paints), *self.outputs]

    @property
    def in_place(self) -> dict[int, int]:
        """Maps the position of each argument that is updated in place to the position of that result."""
        grids = {len(self.operands) + i: len(self.stores) + i for i in range(len(self.paints))}
        return grids | dict(self.aliases)

    @property
    def digest(self) -> str:
        """A hash of the program that is the same in every process."""
        return hashlib.sha256(self._text.encode()).hexdigest()[:24]

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"for {self.rows} rows of {', '.join(f'in{i}: {each}' for i, each in enumerate(self.operands))}"
        for number, step in enumerate(self.steps):
            yield f"%{number}: {_short_name(step.dtype)} = {step}"
        for space in ("outputs", "scratch"):
            yield from (f"{Memory(space, i)}: {each}" for i, each in enumerate(getattr(self, space)))
        yield from _statement_lines(self.statements)
        if self.guard is not None:
            yield f"only if %{self.guard}"
        for buffer, values in self.stores:
            yield f"store {buffer}: {' '.join(f'%{value}' for value in values)}"
        for operand, store in self.aliases:
            yield f"result {store} overwrites in{operand}"
        for buffer, how, offsets, values in self.paints:
            yield f"{how} into {buffer}: {', '.join(f'%{value} at %{at}' for at, value in zip(offsets, values))}"


def _statement_lines(statements: Sequence[Statement]) -> Iterator[str]:
    for each in statements:
        match each:
            case Fetch():
                yield f"fetch %{each.value}"
            case Write():
                yield f"{each.memory}[%{each.offset}] = %{each.value}"
            case Update():
                yield f"{each.memory}[%{each.offset}] {each.how}= %{each.value}"
            case Prefetch():
                yield f"prefetch {each.memory}[%{each.offset}]"
            case Loop() | When() | While():
                yield from (f"%{carry.variable} = %{carry.initial}" for carry in each.carries)
                if isinstance(each, Loop):
                    yield f"{'parallel ' * each.is_parallel}for %{each.counter} in range(%{each.stop}):"
                else:
                    yield f"{'if' if isinstance(each, When) else 'while'} %{each.condition}:"
                yield from (f"  {line}" for line in _statement_lines(each.body))
                yield from (f"  %{carry.variable} {carry.how}= %{carry.update}" for carry in each.carries)
