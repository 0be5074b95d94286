"""The program for one row: typed scalars in single assignment, which every back end reads.

A step refers to earlier ones by their numbers. Programs compare by value and name no tensor, so
regions that do the same work have equal programs, and are compiled once.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from planner.ir.primitive import Primitive
from planner.ir.tensor import type_name

Value = int


class Buffer(NamedTuple):
    """Flat, or of shape (components before, rows, components after)."""

    dtype: Any
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return type_name(self.dtype.name, self.shape)


@dataclass(frozen=True)
class Literal:
    """A constant, by its bytes, so that -0 is not +0."""

    dtype: Any
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]

    def __str__(self) -> str:
        return repr(self.value.item())


@dataclass(frozen=True)
class Coordinate:
    """`row // stride % size`."""

    dtype: Any
    stride: int
    size: int

    def __str__(self) -> str:
        return f"row // {self.stride} % {self.size}"


@dataclass(frozen=True)
class Column:
    """`operand[before, row, after]`."""

    dtype: Any
    operand: int
    before: int
    after: int

    def __str__(self) -> str:
        return f"in{self.operand}[{self.before}, row, {self.after}]"


@dataclass(frozen=True)
class Load:
    """`operand[offset]`. An offset that is out of range reads some element that is not."""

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


Instruction = Literal | Coordinate | Column | Load | Apply


class Store(NamedTuple):
    """Each row writes its `values` to its own place in a result, in row-major order."""

    buffer: Buffer
    values: tuple[Value, ...]


class Paint(NamedTuple):
    """Each row combines its `values` into a flat grid. An offset that is out of range is dropped.

    `how` is a way to combine, or "set" where no two offsets are equal.
    """

    buffer: Buffer
    how: str
    offsets: tuple[Value, ...]
    values: tuple[Value, ...]


def operands_of(step: Instruction) -> tuple[Value, ...]:
    return step.operands if isinstance(step, Apply) else (step.offset,) if isinstance(step, Load) else ()


@functools.cache
def _short_name(dtype: Any) -> str:
    return type_name(dtype.name, ()).removesuffix("[]")


def index_type(size: int) -> np.dtype:
    """The integers that can count so many elements."""
    return np.dtype(np.int32 if size < 2**31 else np.int64)


@dataclass(frozen=True)
class KernelProgram:
    """Takes the `operands` and a grid for each paint; gives a result for each store, then the grids.

    Rows for which the `guard` is false may be skipped: they paint nothing, and nobody uses what they store.
    """

    rows: int
    operands: tuple[Buffer, ...]
    steps: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    paints: tuple[Paint, ...]
    guard: Value | None = None

    @property
    def results(self) -> list[Buffer]:
        return [*(store.buffer for store in self.stores), *(paint.buffer for paint in self.paints)]

    @property
    def digest(self) -> str:
        """The same in every process."""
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
        if self.guard is not None:
            yield f"only if %{self.guard}"
        for buffer, values in self.stores:
            yield f"store {buffer}: {' '.join(f'%{value}' for value in values)}"
        for buffer, how, offsets, values in self.paints:
            yield f"{how} into {buffer}: {', '.join(f'%{value} at %{at}' for at, value in zip(offsets, values))}"
