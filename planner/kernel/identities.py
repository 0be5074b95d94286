"""Algebraic identities that remove needless instructions from a kernel, and make it round as `jit` does.

An index that was wrapped by `% n` is in bounds. Yet NumPy's negative indices and the gather's out-of-bounds mode
would test it three more times, for every corner. Neither XLA nor LLVM can drop those tests. The integer ranges
that are tracked here can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from planner.ir.exact import EXACT
from planner.ir.ranges import Interval, interval_of
from planner.ir.tensor import category
from planner.kernel.program import Apply, Coordinate, Instruction, Literal, Value

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Identities:
    """Simplifies the instructions that a `KernelBuilder` is about to add.

    Args:
        steps: The builder's list of instructions, which grows as the builder works.
        literal: The builder's method that adds a constant.
        apply: The builder's method that adds an elementwise function.
        merges_constants: Whether this version of XLA turns `(x * a) * b` into `x * (a * b)`, and sums likewise.
    """

    def __init__(
        self,
        steps: Sequence[Instruction],
        literal: Callable[[Any, Any], Value],
        apply: Callable[..., Value],
        merges_constants: bool,
    ) -> None:
        self._steps, self._literal, self._apply, self._merges_constants = steps, literal, apply, merges_constants
        self._ranges: dict[Value, Interval] = {}

    def simplified(self, step: Apply) -> Value | None:
        """Returns a value that equals the instruction and takes less work, or `None` if none is known."""
        function, operands = step.function, step.operands
        if function == "select_n" and (which := self._constant(operands[0])) is not None:
            return operands[1 + min(max(int(which), 0), len(operands) - 2)]
        if function == "select_n" and len(set(operands[1:])) == 1:
            return operands[1]
        if function == "convert_element_type" and self._steps[operands[0]].dtype == step.dtype:
            return operands[0]
        if all(map(self._is_integer, operands)):
            return self._simplify_integers(step)
        return self._simplify_floats(step) if step.dtype in (np.float32, np.float64) else None

    def learn(self, value: Value) -> None:
        """Records the range of a new integer instruction, if it is known."""
        step = self._steps[value]
        if category(step.dtype) not in ("int", "uint"):
            return
        if isinstance(step, Literal):
            self._ranges[value] = int(step.value), int(step.value)
        elif isinstance(step, Coordinate):
            self._ranges[value] = 0, step.size - 1
        elif (
            isinstance(step, Apply) and category(step.dtype) == "int" and all(map(self._is_integer, step.operands))
        ):
            low, high = self._range_of_wrapped_index(step) or self._range_without_overflow(step)
            if np.iinfo(step.dtype).min <= low <= high <= np.iinfo(step.dtype).max:
                self._ranges[value] = low, high

    def assume(self, value: Value, bounds: Interval) -> None:
        self._ranges[value] = bounds

    def _constant(self, value: Value) -> Any:
        return step.value if isinstance(step := self._steps[value], Literal) else None

    def _is_integer(self, value: Value) -> bool:
        return category(self._steps[value].dtype) in ("bool", "int", "uint")

    def range_of(self, value: Value) -> Interval:
        """The least and the greatest value that an integer or a boolean can have."""
        if value in self._ranges:
            return self._ranges[value]
        dtype = self._steps[value].dtype
        return (0, 1) if category(dtype) == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def _operands(self, value: Value, function: str) -> tuple[Value, ...]:
        """The value's operands if it applies this function, and else none."""
        step = self._steps[value]
        is_match = isinstance(step, Apply) and step.function == function and not step.primitive
        return step.operands if isinstance(step, Apply) and is_match else ()

    def _compared_with_zero(self, flag: Value, comparison: str) -> Value | None:
        """Returns `x` if the flag is this comparison of `x` with zero."""
        operands = self._operands(flag, comparison)
        return operands[0] if operands and self._constant(operands[1]) == 0 else None

    def _simplify_integers(self, step: Apply) -> Value | None:
        function, first, last = step.function, step.operands[0], step.operands[-1]
        constants = list(map(self._constant, step.operands))
        if function in EXACT and all(each is not None for each in constants):
            with np.errstate(all="ignore"):
                return self._literal(EXACT[function](*constants), step.dtype)
        if function == "eq" and first == last:
            return self._literal(True, bool)
        if function in _COMPARISONS:
            low, high = interval_of(function, self.range_of(first), self.range_of(last))
            if low == high:
                return self._literal(bool(low), bool)
        if function == "clamp":
            low, high = self.range_of(step.operands[1])
            return step.operands[1] if self.range_of(first)[1] <= low and high <= self.range_of(last)[0] else None
        if function == "rem" and self.range_of(first)[0] >= 0 and self.range_of(first)[1] < self.range_of(last)[0]:
            return first
        if function in ("div", "rem") and (parts := self._divided(first, int(constants[-1] or 0))):
            return parts[function == "rem"]
        if function == "add" and (whole := self._rejoined(first, last)) is not None:
            return whole
        if function == "convert_element_type" and (inner := self._operands(first, function)):
            is_widening = np.can_cast(self._steps[inner[0]].dtype, self._steps[first].dtype)
            return inner[0] if is_widening and self._steps[inner[0]].dtype == step.dtype else None
        is_flag = self._steps[first].dtype == bool
        absorbing = {"mul": 0, "and": 0} | ({"or": 1} if is_flag else {})
        if function in absorbing and any(each is not None and each == absorbing[function] for each in constants):
            return self._literal(absorbing[function], step.dtype)
        neutral = {"add": 0, "or": 0, "mul": 1, "div": 1} | ({"and": 1, "ne": 0} if is_flag else {})
        if function in neutral and constants[-1] == neutral[function]:
            return first
        if function in neutral and function != "div" and constants[0] == neutral[function]:
            return last
        # `x < 0 and x != 0` is `x < 0`. It occurs in `jnp.remainder`.
        if function == "and" and (x := self._compared_with_zero(first, "lt")) is not None:
            return first if self._compared_with_zero(last, "ne") == x else None
        return None

    def _divided(self, x: Value, n: int) -> tuple[Value, Value] | None:
        """The quotient and the remainder of `x = a * n + b`, if `a` is known to be natural and `b` below `n`."""
        if n <= 1 or x not in self._ranges or self._ranges[x][0] < 0:
            return None
        quotient, rest = self._multiples(x, n)
        low, high = self.range_of(rest)
        return (quotient, rest) if 0 <= low <= high < n and self.range_of(quotient)[0] >= 0 else None

    def _multiples(self, x: Value, n: int) -> tuple[Value, Value]:
        """Writes `x` as `a * n + b`, and returns `a` and `b`. All terms that `n` divides go into `a`."""
        dtype = self._steps[x].dtype
        zero = self._literal(0, dtype)
        if (constant := self._constant(x)) is not None:
            return self._literal(int(constant) // n, dtype), self._literal(int(constant) % n, dtype)
        if x not in self._ranges:  # it may have wrapped around
            return zero, x
        if terms := self._operands(x, "add"):
            (a, b), (c, d) = (self._multiples(term, n) for term in terms)
            return self._apply("add", a, c), self._apply("add", b, d)
        if (factors := self._operands(x, "mul")) and (factor := int(self._constant(factors[1]) or 0)) > 0:
            if factor % n == 0:
                return self._apply("mul", factors[0], self._literal(factor // n, dtype)), zero
            if n % factor == 0:
                a, b = self._multiples(factors[0], n // factor)
                return a, self._apply("mul", b, factors[1])
        return zero, x

    def _rejoined(self, high: Value, low: Value) -> Value | None:
        """Returns `x` if these are `x // n * n` and `x % n`."""
        factors, digit = self._operands(high, "mul"), self._operands(low, "rem")
        is_match = factors and digit and factors[1] == digit[1] and self._operands(factors[0], "div") == digit
        return digit[0] if is_match and self._constant(digit[1]) else None

    def _simplify_floats(self, step: Apply) -> Value | None:
        """Rewrites arithmetic with a constant as XLA does.

        XLA multiplies by the reciprocal of a constant instead of dividing, and older versions merge consecutive
        constants. That decides which cell `floor(i * spacing / spacing)` is, so a kernel must do the same.
        """
        if step.function not in ("add", "sub", "mul", "div"):
            return None
        function, (x, y) = step.function, step.operands
        if function in ("add", "mul") and self._constant(y) is None and self._constant(x) is not None:
            return self._apply(function, y, x)
        if (constant := self._constant(y)) is None or self._constant(x) is not None:
            return None
        with np.errstate(all="ignore"):
            if function in ("mul", "div") and constant == 1:
                return x
            if function in ("sub", "div"):
                function, constant = ("add", -constant) if function == "sub" else ("mul", 1 / constant)
                return self._apply(function, x, self._literal(constant, step.dtype))
            inner = self._operands(x, function) if self._merges_constants else ()
            if inner and (other := self._constant(inner[1])) is not None:
                merged = self._literal(EXACT[function](other, constant), step.dtype)
                return self._apply(function, inner[0], merged)
        return None

    def _range_without_overflow(self, step: Apply) -> Interval:
        ranges = [self.range_of(each) for each in step.operands]
        return ranges[0] if step.function == "convert_element_type" else interval_of(step.function, *ranges)

    def _range_of_wrapped_index(self, step: Apply) -> Interval | None:
        """The range of `where(x < 0, x + n, x)`, which is narrower than that of its two cases together."""
        if step.function != "select_n" or len(step.operands) != 3:
            return None
        flag, x, shifted = step.operands
        terms = self._operands(shifted, "add")
        if self._compared_with_zero(flag, "lt") != x or terms[:1] != (x,) or not (n := self._constant(terms[1])):
            return None
        low, high = self.range_of(x)
        return (0, max(high, int(n) - 1)) if n > 0 and low + int(n) >= 0 else None
