"""Builds kernel programs. Equal instructions are shared, and each kernel gets only those that it needs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from planner.ir.ordering import operands_first
from planner.ir.primitive import Primitive
from planner.kernel.identities import Identities
from planner.kernel.program import (
    Apply,
    Buffer,
    Carry,
    Column,
    Fetch,
    Instruction,
    KernelProgram,
    Literal,
    Load,
    Loop,
    Memory,
    Paint,
    Prefetch,
    Read,
    Statement,
    Store,
    Update,
    Value,
    Variable,
    When,
    While,
    Write,
    index_type,
    operands_of,
    values_used,
)
from planner.sharding.layout import Shape
from planner.sharding.mesh import Axes

_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Position:
    """Names an operand that holds this device's position along some mesh axes.

    For a stray that was sent here, the plain position is that of the device that it came from, and the one that
    `is_abroad` is that of the device that serves it.
    """

    axes: Axes
    is_abroad: bool = False


@dataclass(frozen=True)
class Table:
    """Names an operand that holds these constants."""

    dtype: Any
    bits: bytes


class Kernel(NamedTuple):
    """A program, and the names of the arrays that it reads, stores and paints."""

    program: KernelProgram
    operands: tuple[Hashable, ...]
    stores: tuple[Hashable, ...]
    paints: tuple[Hashable, ...]


@dataclass
class Block:
    """The body of a loop or condition while it is being built."""

    statements: list[Statement] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    is_parallel: bool = False


class KernelBuilder:
    """Each method adds an instruction and returns its value, unless an equal or simpler one exists already.

    This sums `table[k]` for `k` below a row's own `count`:

        with builder.loop(count) as k:
            total = builder.reduce("sum", builder.literal(0, np.float32), builder.load("table", buffer, k))

    A value that depends on a loop's counter, or on a `read` in its body, must not be used after the loop.
    """

    def __init__(self, merges_constants: bool = False) -> None:
        self.steps: list[Instruction] = []
        self._numbers: dict[Instruction, Value] = {}
        self._applied: dict[Hashable, Value] = {}
        self._operands: dict[tuple[Hashable, Buffer], int] = {}
        self._outputs: dict[Hashable, Buffer] = {}
        self._scratch: list[Buffer] = []
        self._blocks = [Block()]
        self._identities = Identities(self.steps, self.literal, self.apply, merges_constants)

    def add(self, step: Instruction) -> Value:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            self._identities.learn(len(self.steps) - 1)
        return self._numbers[step]

    def dtype(self, value: Value) -> Any:
        return self.steps[value].dtype

    def known(self, value: Value) -> Any:
        """The value as a NumPy scalar if it is a constant, and otherwise `None`."""
        return step.value if isinstance(step := self.steps[value], Literal) else None

    def literal(self, value: Any, dtype: Any) -> Value:
        return self.add(Literal(np.dtype(dtype), np.asarray(value).astype(dtype).tobytes()))

    def variable(self, dtype: Any) -> Value:
        return self.add(Variable(np.dtype(dtype), len(self.steps)))

    def counter(self, stop: Value) -> Value:
        """A new variable that is known to be in `range(stop)`."""
        counter = self.variable(self.dtype(stop))
        self.assume_below(counter, int(self._identities.range_of(stop)[1]))
        return counter

    def assume_below(self, value: Value, stop: int) -> None:
        """Promises that an integer is in `range(stop)`, which may simplify what is computed from it afterwards."""
        self._identities.assume(value, (0, max(stop - 1, 0)))

    def like(self, value: Any, other: Value) -> Value:
        """A constant of the same type as `other`."""
        return self.literal(value, self.dtype(other))

    def apply(
        self, function: str, *operands: Value, dtype: Any = None, primitive: Primitive | None = None
    ) -> Value:
        if dtype is None:
            dtype = np.dtype(bool) if function in _TESTS else self.dtype(operands[-1])
        if (key := (dtype, function, operands, primitive)) not in self._applied:
            step = Apply(*key)
            simpler = None if primitive else self._identities.simplified(step)
            self._applied[key] = self.add(step) if simpler is None else simpler
        return self._applied[key]

    def by(self, function: str, x: Value, constant: int) -> Value:
        """Applies a binary function to `x` and a constant."""
        return self.apply(function, x, self.like(constant, x))

    def convert(self, x: Value, dtype: Any) -> Value:
        return self.apply("convert_element_type", x, dtype=np.dtype(dtype))

    def where(self, mask: Value, x: Value, otherwise: Value) -> Value:
        return self.apply("select_n", mask, otherwise, x)

    def all_of(self, masks: Iterable[Value]) -> Value:
        return functools.reduce(
            functools.partial(self.apply, "and"), dict.fromkeys(masks), self.literal(True, bool)
        )

    def any_of(self, masks: Iterable[Value]) -> Value:
        return functools.reduce(
            functools.partial(self.apply, "or"), dict.fromkeys(masks), self.literal(False, bool)
        )

    def digit(self, number: Value, stride: int, size: int, count: int) -> Value:
        """`number // stride % size`, for a number below `count`."""
        high = self.by("div", number, stride)
        return high if stride * size >= count else self.by("rem", high, size)

    def offset(self, indices: Sequence[Value], shape: Shape) -> Value:
        """The row-major position of an element. Constants are added last, so that neighbours share the rest."""
        dtype, constant = index_type(math.prod(shape)), 0
        total = self.literal(0, dtype)
        for dim, index in enumerate(indices):
            stride = math.prod(shape[dim + 1 :])
            if (fixed := self.known(index)) is not None:
                constant += int(fixed) * stride
            else:
                total = self.apply("add", total, self.by("mul", self.convert(index, dtype), stride))
        return self.by("add", total, constant)

    def column(self, name: Hashable, buffer: Buffer, before: int = 0, after: int = 0) -> Value:
        return self.add(Column(buffer.dtype, self._operand(name, buffer), before, after))

    def load(self, name: Hashable, buffer: Buffer, offset: Value) -> Value:
        return self.add(Load(buffer.dtype, self._operand(name, buffer), offset))

    def position(self, axes: Axes, is_abroad: bool = False) -> Value:
        zero = self.literal(0, np.int32)
        return self.load(Position(axes, is_abroad), Buffer(np.dtype(np.int32), (1,)), zero) if axes else zero

    def operand(self, name: Hashable, buffer: Buffer) -> Memory:
        return Memory("operands", self._operand(name, buffer))

    def output(self, name: Hashable, buffer: Buffer) -> Memory:
        self._outputs.setdefault(name, buffer)
        return Memory("outputs", list(self._outputs).index(name))

    def scratch(self, buffer: Buffer) -> Memory:
        self._scratch.append(buffer)
        return Memory("scratch", len(self._scratch) - 1)

    def read(self, memory: Memory, offset: Value) -> Value:
        buffers = {
            "operands": [buffer for _, buffer in self._operands],
            "outputs": list(self._outputs.values()),
            "scratch": self._scratch,
        }
        value = self.add(Read(buffers[memory.space][memory.number].dtype, memory, offset, len(self.steps)))
        self._blocks[-1].statements.append(Fetch(value))
        return value

    def write(self, memory: Memory, offset: Value, value: Value) -> None:
        self._blocks[-1].statements.append(Write(memory, offset, value))

    def combine(self, memory: Memory, offset: Value, value: Value, how: str) -> None:
        """Adds an `Update`. `Memory("paints", i)` is the grid of paint number `i` of the finished kernel."""
        self._blocks[-1].statements.append(Update(memory, offset, value, how))

    def prefetch(self, memory: Memory, offset: Value) -> None:
        self._blocks[-1].statements.append(Prefetch(memory, offset))

    @contextlib.contextmanager
    def loop(self, stop: Value, is_parallel: bool = False) -> Iterator[Value]:
        """What is added inside the `with` runs `stop` times. Yields the counter, which has the type of `stop`."""
        counter = self.counter(stop)
        self._blocks.append(block := Block(is_parallel=is_parallel))
        yield counter
        self._blocks.pop()
        loop = Loop(counter, stop, tuple(block.statements), tuple(block.carries), block.is_parallel)
        self._blocks[-1].statements.append(loop)

    def make_parallel(self) -> None:
        """Declares the innermost loop parallel, where that is known only once its body is built."""
        self._blocks[-1].is_parallel = True

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """What is added inside the `with` runs only if the condition holds."""
        self._blocks.append(block := Block())
        yield
        self._blocks.pop()
        if self.known(condition) is None or block.carries:
            self._blocks[-1].statements.append(When(condition, tuple(block.statements), tuple(block.carries)))
        elif self.known(condition):
            self._blocks[-1].statements += block.statements

    @contextlib.contextmanager
    def repeat(self, starts: Value) -> Iterator[Value]:
        """A while loop. Yields its condition: a carry that begins as `starts`, and that the body must `update`."""
        self._blocks.append(block := Block())
        yield (condition := self.carry(starts))
        self._blocks.pop()
        self._blocks[-1].statements.append(While(condition, tuple(block.statements), tuple(block.carries)))

    def carry(self, initial: Value) -> Value:
        """A variable of the innermost loop or condition, to be given its next value by `update`."""
        variable = self.variable(self.dtype(initial))
        self._blocks[-1].carries.append(Carry(variable, initial, variable))
        return variable

    def update(self, variable: Value, value: Value, how: str = "") -> None:
        carries = self._blocks[-1].carries
        position = [carry.variable for carry in carries].index(variable)
        carries[position] = carries[position]._replace(update=value, how=how)

    def reduce(self, how: str, initial: Value, term: Value) -> Value:
        """Combines a term from each iteration of the innermost loop. The result may be used after that loop."""
        self.update(total := self.carry(initial), term, how)
        return total

    @property
    def operand_names(self) -> list[Hashable]:
        return [name for name, _ in self._operands]

    def _operand(self, name: Hashable, buffer: Buffer) -> int:
        return self._operands.setdefault((name, buffer), len(self._operands))

    def needed(self, values: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
        """The values that these depend on, each after its operands, in an order set by their structure alone."""
        return list(operands_first(values, lambda value: () if value in stop else operands_of(self.steps[value])))

    def kernel(
        self,
        rows: int,
        stores: Mapping[Hashable, Store],
        paints: Mapping[Hashable, Paint],
        given: Mapping[Value, Value] | None = None,
        guard: Value | None = None,
    ) -> Kernel:
        """The program that runs the statements so far and computes these results.

        `given` maps values that another kernel has computed to the columns that hold them.
        """
        given = dict(given or {})
        guards = [] if guard is None else [guard]
        statements = self._blocks[0].statements
        order = self.needed([*guards, *values_used(statements), *written(stores.values(), paints.values())], given)
        given |= self._tabled([value for value in order if value not in given])
        operands: dict[int, int] = {}
        numbers: dict[Value, int] = {}
        steps: list[Instruction] = []

        def renumbered(memory: Memory) -> Memory:
            if memory.space != "operands":
                return memory
            return memory._replace(number=operands.setdefault(memory.number, len(operands)))

        def place(value: Value) -> int:
            if value not in numbers:
                step = self.steps[given.get(value, value)]
                if isinstance(step, Apply):
                    step = replace(step, operands=tuple(map(place, step.operands)))
                if isinstance(step, Variable | Read):
                    step = replace(step, number=len(steps))
                if isinstance(step, Read):
                    step = replace(step, memory=renumbered(step.memory))
                if isinstance(step, Load | Read):
                    step = replace(step, offset=place(step.offset))
                if isinstance(step, Column | Load):
                    step = replace(step, operand=operands.setdefault(step.operand, len(operands)))
                numbers[value] = len(steps)
                steps.append(step)
            return numbers[value]

        for value in order:
            place(value)
        named = [list(self._operands)[operand] for operand in operands]
        program = KernelProgram(
            rows,
            tuple(buffer for _, buffer in named),
            tuple(steps),
            tuple(each._replace(values=tuple(map(place, each.values))) for each in stores.values()),
            tuple(
                each._replace(offsets=tuple(map(place, each.offsets)), values=tuple(map(place, each.values)))
                for each in paints.values()
            ),
            None if guard is None else place(guard),
            _renumbered(statements, place, renumbered),
            tuple(self._outputs.values()),
            tuple(self._scratch),
        )
        return Kernel(program, tuple(name for name, _ in named), (*stores, *self._outputs), tuple(paints))

    def _tabled(self, values: Sequence[Value]) -> dict[Value, Value]:
        """Moves constants such as a time step into an operand, so kernels that differ only in them are equal."""
        tabled = {}
        for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
            own = [
                v
                for v in values
                if self.dtype(v) == dtype and (x := self.known(v)) is not None and not _is_plain(x)
            ]
            name = Table(dtype, np.array([self.known(value) for value in own], dtype).tobytes())
            for at, value in enumerate(own):
                tabled[value] = self.load(name, Buffer(dtype, (len(own),)), self.literal(at, np.int32))
        return tabled


def _renumbered(
    statements: Sequence[Statement], place: Callable[[Value], Value], renumbered: Callable[[Memory], Memory]
) -> tuple[Statement, ...]:
    def one(each: Statement) -> Statement:
        if isinstance(each, Fetch):
            return Fetch(place(each.value))
        if isinstance(each, Write | Update):
            return each._replace(offset=place(each.offset), value=place(each.value))
        if isinstance(each, Prefetch):
            return Prefetch(renumbered(each.memory), place(each.offset))
        body = _renumbered(each.body, place, renumbered)
        carries = tuple(Carry(place(c.variable), place(c.initial), place(c.update), c.how) for c in each.carries)
        if isinstance(each, When | While):
            return type(each)(place(each.condition), body, carries)
        return Loop(place(each.counter), place(each.stop), body, carries, each.is_parallel)

    return tuple(map(one, statements))


def _is_plain(value: Any) -> bool:
    """Whether a constant stays in the program. A NaN does not, since it could lose its payload there."""
    return bool(np.isinf(value)) or (not np.isnan(value) and (2 * float(value)).is_integer())


def written(stores: Iterable[Store], paints: Iterable[Paint]) -> list[Value]:
    stored = [value for store in stores for value in store.values]
    return [*stored, *(value for paint in paints for value in (*paint.offsets, *paint.values))]
