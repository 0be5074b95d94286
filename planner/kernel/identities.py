"""Identities by which a row program drops needless steps, and rounds as `jit` does.

An index wrapped by `% n` is in bounds, yet NumPy's negative indices and the gather's mode would test it
three more times, for every corner. Neither XLA nor LLVM sees that; the bounds kept here do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from planner.ir.exact import EXACT
from planner.ir.tensor import category
from planner.kernel.program import Apply, Coordinate, Instruction, Literal, Value


class Identities:
    """Watches a growing list of `steps`, and adds to it through `literal` and `apply`."""

    def __init__(
        self,
        steps: Sequence[Instruction],
        literal: Callable[[Any, Any], Value],
        apply: Callable[..., Value],
        merges_constants: bool,
    ) -> None:
        self._steps, self._literal, self._apply, self._merges_constants = steps, literal, apply, merges_constants
        self._bounds: dict[Value, tuple[int, int]] = {}

    def _known(self, value: Value) -> Any:
        return step.value if isinstance(step := self._steps[value], Literal) else None

    def _range(self, value: Value) -> tuple[float, float]:
        return self._bounds.get(value, (-math.inf, math.inf))

    def _operands(self, value: Value, function: str) -> tuple[Value, ...]:
        step = self._steps[value]
        return (
            step.operands if isinstance(step, Apply) and step.function == function and not step.primitive else ()
        )

    def _compares_with_zero(self, flag: Value, function: str) -> Value | None:
        operands = self._operands(flag, function)
        return operands[0] if operands and self._known(operands[1]) == 0 else None

    def simplified(self, step: Apply) -> Value | None:
        """A value that equals the step, and takes less work."""
        function, operands = step.function, step.operands
        if function == "select_n" and (which := self._known(operands[0])) is not None:
            return operands[1 + min(max(int(which), 0), len(operands) - 2)]
        if function == "convert_element_type" and self._steps[operands[0]].dtype == step.dtype:
            return operands[0]
        if all(category(self._steps[each].dtype) in ("bool", "int", "uint") for each in operands):
            return self._of_integers(step)
        return self._of_floats(step) if step.dtype in (np.float32, np.float64) else None

    def _of_integers(self, step: Apply) -> Value | None:
        function, first, last = step.function, step.operands[0], step.operands[-1]
        known = list(map(self._known, step.operands))
        if function in EXACT and all(each is not None for each in known):
            with np.errstate(all="ignore"):
                return self._literal(EXACT[function](*known), step.dtype)
        if function == "lt" and self._range(first)[0] >= self._range(last)[1]:
            return self._literal(False, bool)
        if function == "eq" and first == last:
            return self._literal(True, bool)
        if function == "clamp":
            low, high = self._range(step.operands[1])
            return step.operands[1] if self._range(first)[1] <= low and high <= self._range(last)[0] else None
        is_flag = self._steps[first].dtype == bool
        neutral = {"add": 0, "or": 0, "mul": 1, "div": 1} | ({"and": 1, "ne": 0} if is_flag else {})
        if function in neutral and known[-1] == neutral[function]:
            return first
        if function in neutral and function != "div" and known[0] == neutral[function]:
            return last
        if function == "and" and (tested := self._compares_with_zero(first, "lt")) is not None:
            return first if self._compares_with_zero(last, "ne") == tested else None
        return None

    def _of_floats(self, step: Apply) -> Value | None:
        """XLA multiplies by the reciprocal of a constant, and older ones merge constants that follow each other.

        That decides in which cell `floor(i * spacing / spacing)` lies, so a kernel does the same.
        """
        if step.function not in ("add", "sub", "mul", "div"):
            return None
        function, (x, by) = step.function, step.operands
        if function in ("add", "mul") and self._known(by) is None and self._known(x) is not None:
            return self._apply(function, by, x)
        if (constant := self._known(by)) is None or self._known(x) is not None:
            return None
        with np.errstate(all="ignore"):
            if function in ("mul", "div") and constant == 1:
                return x
            if function in ("sub", "div"):
                function, constant = ("add", -constant) if function == "sub" else ("mul", 1 / constant)
                return self._apply(function, x, self._literal(constant, step.dtype))
            earlier = self._operands(x, function) if self._merges_constants else ()
            if earlier and (other := self._known(earlier[1])) is not None:
                return self._apply(
                    function, earlier[0], self._literal(EXACT[function](other, constant), step.dtype)
                )
        return None

    def learn(self, value: Value) -> None:
        """Notes the bounds of a new step, where they are known."""
        step = self._steps[value]
        if category(step.dtype) not in ("int", "uint"):
            return
        if isinstance(step, Literal):
            self._bounds[value] = int(step.value), int(step.value)
        elif isinstance(step, Coordinate):
            self._bounds[value] = 0, step.size - 1
        elif isinstance(step, Apply) and category(step.dtype) == "int" and (bounds := self._derived(step)):
            self._bounds[value] = int(bounds[0]), int(bounds[1])

    def _derived(self, step: Apply) -> tuple[float, float] | None:
        low, high = self._range(step.operands[-1])
        if step.function == "rem" and 0 < low == high:
            return 1 - high, high - 1
        if step.function == "and" and 0 <= low == high:
            return 0, high
        if step.function == "convert_element_type" and step.dtype.kind == "i":
            return (low, high) if np.iinfo(step.dtype).min <= low <= high <= np.iinfo(step.dtype).max else None
        if step.function == "select_n" and len(step.operands) == 3:  # x < 0 ? x + n : x
            flag, x, shifted = step.operands
            terms = self._operands(shifted, "add")
            if self._compares_with_zero(flag, "lt") == x and terms[:1] == (x,) and (by := self._known(terms[1])):
                low, high = self._range(x)
                return (0, max(high, int(by) - 1)) if low + int(by) >= 0 and high < math.inf else None
        return None
