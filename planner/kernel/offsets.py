"""What can be known of the offsets at which a kernel program reads its tables and updates its grids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planner.ir.ordering import operands_first
from planner.ir.ranges import UNBOUNDED, Interval, interval_of
from planner.ir.tensor import category
from planner.kernel.program import (
    Apply,
    KernelProgram,
    Literal,
    Load,
    Loop,
    Memory,
    Read,
    Statement,
    Update,
    Value,
    When,
    While,
    operands_of,
)


class Sum(NamedTuple):
    """`constant + sum(factor * value for value, factor in terms.items())`."""

    terms: dict[Value, int]
    constant: int


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Yields the statements, each before those that are nested in it."""
    for each in statements:
        yield each
        if isinstance(each, Loop | When | While):
            yield from walk(each.body)


class Offsets:
    """Answers questions about one program's offsets."""

    def __init__(self, program: KernelProgram) -> None:
        self.program, self.steps = program, program.steps
        self._stops = {each.counter: each.stop for each in walk(program.statements) if isinstance(each, Loop)}
        self._ranges: dict[Value, Interval] = {}

    def loaded(self, operand: int) -> list[Value]:
        """The offsets at which an operand is read."""
        memory = Memory("operands", operand)
        loads = [each.offset for each in self.steps if isinstance(each, Load) and each.operand == operand]
        return loads + [each.offset for each in self.steps if isinstance(each, Read) and each.memory == memory]

    def painted(self, paint: int) -> list[Value]:
        """The offsets at which a paint's grid is updated, without their masks."""
        updates = (each for each in walk(self.program.statements) if isinstance(each, Update))
        offsets = [each.offset for each in updates if each.memory == Memory("paints", paint)]
        return list(map(self.unmasked, (*offsets, *self.program.paints[paint].offsets)))

    def unmasked(self, offset: Value) -> Value:
        """Returns `x` if the offset is `where(mask, x, -1)`, and otherwise the offset."""
        while isinstance(step := self.steps[offset], Apply) and step.function == "select_n":
            cases = [case for case in step.operands[1:] if self.range_of(case)[1] >= 0]
            if len(cases) != 1:
                break
            (offset,) = cases
        return offset

    def is_same_for_all_rows(self, offset: Value) -> bool:
        """Whether the offset runs through a loop's counter and depends on nothing else, as in an all-pairs sum."""
        steps = [(each, self.steps[each]) for each in operands_first([offset], self._operands)]
        is_plain = all(isinstance(step, Apply | Literal) or each in self._stops for each, step in steps)
        return is_plain and any(each in self._stops for each, _ in steps)

    def _operands(self, value: Value) -> tuple[Value, ...]:
        return operands_of(self.steps[value])

    def range_of(self, value: Value) -> Interval:
        """The least and the greatest that an integer can be."""

        def operands(each: Value) -> tuple[Value, ...]:
            return (self._stops[each],) if each in self._stops else self._operands(each)

        for each in operands_first([value], operands, self._ranges):
            self._ranges[each] = self._range(each)
        return self._ranges[value]

    def _range(self, value: Value) -> Interval:
        step = self.steps[value]
        if category(step.dtype) not in ("int", "uint"):
            return (0, 1) if step.dtype == bool else UNBOUNDED
        low, high = UNBOUNDED
        if isinstance(step, Literal):
            low = high = int(step.value)
        elif value in self._stops:
            low, high = 0, max(self._ranges[self._stops[value]][1] - 1, 0)
        elif isinstance(step, Apply):
            ranges = [self._ranges[each] for each in step.operands]
            low, high = (
                ranges[0] if step.function == "convert_element_type" else interval_of(step.function, *ranges)
            )
        limits = np.iinfo(step.dtype)
        return (low, high) if limits.min <= low <= high <= limits.max else (limits.min, limits.max)

    def as_sum(self, offset: Value) -> Sum:
        """Multiplies out the additions, and the multiplications by constants, that end in this offset."""

        def parts(value: Value) -> dict[Value, int]:
            step = self.steps[value]
            if isinstance(step, Apply) and step.function == "add":
                return Counter(step.operands)
            is_product = isinstance(step, Apply) and step.function == "mul"
            if is_product and isinstance(factor := self.steps[operands_of(step)[1]], Literal):
                return {operands_of(step)[0]: int(factor.value)}
            return {}

        terms, constant = {offset: 1}, 0
        for value in reversed(list(operands_first([offset], parts))):
            if isinstance(step := self.steps[value], Literal):
                constant += terms.pop(value) * int(step.value)
            elif own := parts(value):
                factor = terms.pop(value)
                terms |= {each: terms.get(each, 0) + factor * weight for each, weight in own.items()}
        return Sum(terms, constant)

    def split(self, offset: Value, width: int) -> tuple[Sum, Sum] | None:
        """Writes the offset as `entry * width + component`, if the component is known to be below the width."""
        terms, constant = self.as_sum(offset)
        entry = {value: factor // width for value, factor in terms.items() if factor % width == 0}
        component = {value: factor for value, factor in terms.items() if factor % width}
        ends = [sorted(factor * end for end in self.range_of(value)) for value, factor in component.items()]
        low, high = (constant % width + sum(each[side] for each in ends) for side in (0, 1))
        return (
            (Sum(entry, constant // width), Sum(component, constant % width)) if 0 <= low <= high < width else None
        )

    def entry_width(self, offsets: Sequence[Value], run: int, most: int) -> int:
        """The largest width, up to `most`, that divides `run` and by which all these offsets can be split."""
        factors = {factor for offset in offsets for factor in self.as_sum(offset).terms.values()}
        widths = sorted((each for each in factors if 1 < each <= most and run % each == 0), reverse=True)
        return next((width for width in widths if all(self.split(offset, width) for offset in offsets)), 1)
