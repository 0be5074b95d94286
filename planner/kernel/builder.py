"""Collects the steps of row programs, sharing equal ones, and cuts kernels out of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from planner.ir.primitive import Primitive
from planner.kernel.identities import Identities
from planner.kernel.program import (
    Apply,
    Buffer,
    Column,
    Instruction,
    KernelProgram,
    Literal,
    Load,
    Paint,
    Store,
    Value,
    index_type,
    operands_of,
)
from planner.sharding.layout import Shape
from planner.sharding.mesh import Axes

_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Position:
    """Names an operand that holds this device's place along some mesh axes.

    It `is_abroad` in a row that has travelled here, whose own place is that of its home.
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


class KernelBuilder:
    """`builder.apply("add", x, builder.like(1, x))` adds a step, unless an equal or simpler one will do."""

    def __init__(self, merges_constants: bool = False) -> None:
        self.steps: list[Instruction] = []
        self._numbers: dict[Instruction, Value] = {}
        self._applied: dict[Hashable, Value] = {}
        self._operands: dict[tuple[Hashable, Buffer], int] = {}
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
        """The NumPy scalar that it is, or `None`."""
        return step.value if isinstance(step := self.steps[value], Literal) else None

    def literal(self, value: Any, dtype: Any) -> Value:
        return self.add(Literal(np.dtype(dtype), np.asarray(value).astype(dtype).tobytes()))

    def like(self, value: Any, other: Value) -> Value:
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
        """The row-major position, in terms that neighbouring corners share."""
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

    @property
    def operand_names(self) -> list[Hashable]:
        return [name for name, _ in self._operands]

    def _operand(self, name: Hashable, buffer: Buffer) -> int:
        return self._operands.setdefault((name, buffer), len(self._operands))

    def needed(self, values: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
        """The steps that these depend on, each after its operands, in an order set by their structure alone."""
        done: dict[Value, None] = {}
        stack = list(values)[::-1]
        while stack:
            step = self.steps[stack[-1]]
            waiting = [] if stack[-1] in stop else [each for each in operands_of(step) if each not in done]
            if waiting:
                stack += reversed(waiting)
            else:
                done[stack.pop()] = None
        return list(done)

    def kernel(
        self,
        rows: int,
        stores: Mapping[Hashable, Store],
        paints: Mapping[Hashable, Paint],
        given: Mapping[Value, Value] | None = None,
        guard: Value | None = None,
    ) -> Kernel:
        """The program for these results alone. `given` has columns that stand for values made elsewhere."""
        given = dict(given or {})
        guards = [] if guard is None else [guard]
        order = self.needed([*guards, *written(stores.values(), paints.values())], given)
        given |= self._tabled([value for value in order if value not in given])
        operands: dict[int, int] = {}
        numbers: dict[Value, int] = {}
        steps: list[Instruction] = []

        def place(value: Value) -> int:
            if value not in numbers:
                step = self.steps[given.get(value, value)]
                if isinstance(step, Apply):
                    step = replace(step, operands=tuple(map(place, step.operands)))
                if isinstance(step, Load):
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
            *map(place, guards),
        )
        return Kernel(program, tuple(name for name, _ in named), tuple(stores), tuple(paints))

    def _tabled(self, values: Sequence[Value]) -> dict[Value, Value]:
        """Constants such as a step's length become an operand, so steps that differ in them share a kernel."""
        tabled = {}
        for dtype in map(np.dtype, (np.float32, np.float64)):
            own = [
                v
                for v in values
                if self.dtype(v) == dtype and (x := self.known(v)) is not None and not _is_plain(x)
            ]
            name = Table(dtype, np.array([self.known(value) for value in own], dtype).tobytes())
            for at, value in enumerate(own):
                tabled[value] = self.load(name, Buffer(dtype, (len(own),)), self.literal(at, np.int32))
        return tabled


def _is_plain(value: Any) -> bool:
    """A NaN is not, since it may lose its payload when it is written out as a constant."""
    return bool(np.isinf(value)) or (not np.isnan(value) and (2 * float(value)).is_integer())


def written(stores: Iterable[Store], paints: Iterable[Paint]) -> list[Value]:
    stored = [value for store in stores for value in store.values]
    return [*stored, *(value for paint in paints for value in (*paint.offsets, *paint.values))]
