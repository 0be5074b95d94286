"""A row program on one vector of rows. The host and the GPU share this, and differ in how they paint.

Addresses have 64 bits. A load clamps its offset, so no index, however wild, reads out of bounds.
"""

from __future__ import annotations

from typing import assert_never

from autopm.backend.targets.llvm import arithmetic, numbers
from autopm.backend.targets.llvm.code import Vec
from autopm.backend.targets.llvm.memory import RowMemory
from autopm.backend.targets.llvm.numbers import Number
from planner.kernel.program import (
    Apply,
    Column,
    Coordinate,
    Instruction,
    Literal,
    Load,
    Value,
    operands_of,
)


class Body(RowMemory):
    """Only what is asked for is worked out."""

    def value(self, value: Value) -> Number:
        """With a lane for each row."""
        stack = [value]
        while stack:
            step = self.program.steps[stack[-1]]
            if waiting := [each for each in operands_of(step) if each not in self._values]:
                stack += reversed(waiting)
            elif (number := stack.pop()) not in self._values:
                self._values[number] = self._evaluate(step)
        return tuple(self.code.spread(part, self.lanes) for part in self._values[value])

    def _evaluate(self, step: Instruction) -> Number:
        match step:
            case Literal():
                return numbers.literal(step.value, step.dtype)
            case Coordinate():
                return (self._coordinate(step),)
            case Column():
                return self._column(step)
            case Load():
                return self._load(step)
            case Apply(operands=operands):
                dtypes = [self.program.steps[each].dtype for each in operands]
                return arithmetic.applied(self.code, step, dtypes, [self._values[each] for each in operands])
        assert_never(step)

    def _coordinate(self, step: Coordinate) -> Vec:
        code, element = self.code, numbers.element(step.dtype)
        if step.stride == 1 and step.size % self.lanes == 0:
            return self.rows(element, code.emit(f"urem i64 {self.first}, {step.size}"))
        is_shared = step.stride % self.lanes == 0
        rows = code.cast("trunc", code.vector("i64", self.first), element) if is_shared else self.rows(element)
        return code.op("urem", code.op("udiv", rows, step.stride), step.size)
