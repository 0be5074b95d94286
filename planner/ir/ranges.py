"""Bounds on values, as far as they are known while planning.

`interval_of` has the interval arithmetic for elementwise functions. The index analysis, the overflow check and the
simplifier of kernels all use it.

A `Range` adds what the overflow check needs to tell an index from a hash. It sees an integer as a sum of *digits*,
each an unknown times a constant stride. The flat cell id `(x * n + y) * n + z` has three digits, with strides n²,
n and 1. It is a *numbering*, since its digits leave no wide gaps, unlike those of `x * 73856093 + y * 19349663`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# A numbering may leave gaps, as `particle * 3` does: a stride may be this many times the span of the lower digits.
WIDEST_GAP = 1024
# No grid is assumed to be longer than this along one axis.
LONGEST_AXIS = 2**17
# A digit that spans no more than this is taken for a stencil's offset, and merges with one of the same stride.
STENCIL_SPAN = 8


# The least and the greatest value, both included. Either may be infinite.
Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)


def interval_of(function: str, *operands: Interval) -> Interval:
    """Bounds on an elementwise function of integers, from bounds on its operands.

    For example, `interval_of("rem", (0, math.inf), (16, 16))` is `(0, 15)`. Booleans count as 0 and 1. The bounds
    hold provided that the result does not wrap, which the caller must check against the result's dtype.
    """
    rule = _INTERVAL_RULES.get(function)
    return rule(*operands) if rule else UNBOUNDED


def _difference(x: Interval, y: Interval) -> Interval:
    return x[0] - y[1], x[1] - y[0]


def _product(x: Interval, y: Interval) -> Interval:
    ends = [a * b if a and b else 0 for a in x for b in y]  # 0 × ∞ is 0 here
    return min(ends), max(ends)


def _quotient(x: Interval, y: Interval) -> Interval:
    """XLA's division rounds towards zero."""
    if y[0] <= 0 or math.isinf(y[1]):
        return UNBOUNDED
    ends = [a if math.isinf(a) else abs(a) // b * (1 if a > 0 else -1) for a in x for b in y]
    return min(ends), max(ends)


def _remainder(x: Interval, y: Interval) -> Interval:
    """XLA's remainder has the sign of the dividend."""
    return (max(min(x[0], 0), 1 - y[1]), min(max(x[1], 0), y[1] - 1)) if y[0] > 0 else UNBOUNDED


def _bitwise_and(x: Interval, y: Interval) -> Interval:
    masks = [high for low, high in (x, y) if low >= 0]
    return (0, min(masks)) if masks else UNBOUNDED


def _comparison(holds: Callable[[float, float], bool]) -> Callable[[Interval, Interval], Interval]:
    def rule(x: Interval, y: Interval) -> Interval:
        low, high = _difference(x, y)
        # The answer can only change where the difference is zero.
        answers = [int(holds(difference, 0)) for difference in (low, min(max(low, 0), high), high)]
        return min(answers), max(answers)

    return rule


def _selection(which: Interval, *cases: Interval) -> Interval:
    first, last = (int(min(max(end, 0), len(cases) - 1)) for end in which)
    return min(low for low, _ in cases[first : last + 1]), max(high for _, high in cases[first : last + 1])


_INTERVAL_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": _difference,
    "neg": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    "mul": _product,
    "div": _quotient,
    "rem": _remainder,
    "and": _bitwise_and,
    "min": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "max": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "clamp": lambda low, x, high: (min(max(low[0], x[0]), high[0]), min(max(low[1], x[1]), high[1])),
    "select_n": _selection,
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}


class Digit(NamedTuple):
    """One term of an integer: an unknown times a constant.

    Attributes:
        stride: The constant.
        span: The difference between the unknown's greatest and least values. It may be infinite.
    """

    stride: int
    span: float


@dataclass(frozen=True)
class Range:
    """What is known about the elements of a tensor, as they would be if nothing overflowed. By default, nothing.

    Attributes:
        low: A lower bound.
        high: An upper bound.
        digits: The terms that an integer is the sum of, in order of their strides.
        is_tight: Whether the program is assumed to reach the bounds, as with `arange(n)` or `x % n`.
        is_count: Whether the value comes from a sum of many terms.
        is_hash: Whether its bits are meant to be arbitrary, so that overflow is intended.
        total: A bound on the sum of all elements. For a histogram that is far below `size * high`.
    """

    low: float = -math.inf
    high: float = math.inf
    digits: tuple[Digit, ...] = (Digit(1, math.inf),)
    is_tight: bool = False
    is_count: bool = False
    is_hash: bool = False
    total: float = math.inf

    @classmethod
    def between(cls, low: float, high: float, is_tight: bool = False, is_count: bool = False) -> Range:
        if math.isnan(high - low):
            return cls()
        return cls(low, high, (Digit(1, high - low),) * (high > low), is_tight, is_count)

    @classmethod
    def of(cls, values: np.ndarray) -> Range:
        """The range of a constant array. Evenly spaced integers count as one digit."""
        distinct = np.unique(values).tolist()
        if not distinct or not all(map(math.isfinite, (distinct[0], distinct[-1]))):
            return cls()
        steps = {b - a for a, b in zip(distinct, distinct[1:])}  # noqa: RUF007
        found = cls.between(distinct[0], distinct[-1], is_tight=len(steps) < 2)
        is_digit = len(steps) == 1 and values.dtype.kind in "iu"
        return replace(found, digits=(Digit(steps.pop(), len(distinct) - 1),)) if is_digit else found

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    @property
    def constant(self) -> float | None:
        return self.low if self.low == self.high else None

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.high - self.low)

    @property
    def loosened(self) -> Range:
        """The range of a selection from the elements, which may leave some out and repeat others."""
        return replace(self, is_tight=self.constant is not None, total=math.inf)

    def fits(self, dtype: np.dtype) -> bool:
        return np.iinfo(dtype).min <= self.low and self.high <= np.iinfo(dtype).max

    def plus(self, other: Range) -> Range:
        digits: list[Digit] = []
        for digit in sorted((*self.digits, *other.digits)):
            if digits and digits[-1].stride == digit.stride and digits[-1].span <= STENCIL_SPAN:
                digit = Digit(digit.stride, digit.span + digits.pop().span)
            elif digits and digits[-1].stride == digit.stride and math.isinf(digit.span):
                digits.pop()
            digits.append(digit)
        # Digits that overlap may cancel, as in `i - i // n * n`.
        is_tight = self.is_tight and other.is_tight and not overlap(digits, slack=2)
        low, high = self.low + other.low, self.high + other.high
        if len(digits) > 2 * STENCIL_SPAN:  # a long sum is not a numbering, so its digits can be forgotten
            digits = [Digit(1, high - low)]
        return Range(low, high, tuple(digits), is_tight, self.is_count or other.is_count)

    def scaled(self, factor: float) -> Range:
        if not factor:
            return Range.between(0, 0, is_tight=True)
        low, high = sorted((self.low * factor, self.high * factor))
        strides = (max(digit.stride * int(abs(factor)), 1) for digit in self.digits)
        digits = tuple(Digit(stride, digit.span) for stride, digit in zip(strides, self.digits))
        return Range(low, high, digits, self.is_tight, self.is_count and abs(factor) <= LONGEST_AXIS)

    def times(self, other: Range) -> Range:
        if not (self.is_bounded and other.is_bounded):
            return Range()
        return Range.between(
            *interval_of("mul", self.interval, other.interval), is_count=self.is_count or other.is_count
        )

    def as_a_numbering(self) -> float | None:
        """How many numbers the value spans if it is a numbering, and otherwise `None`.

        A digit of unknown span is assumed to fill the gap up to the next stride. The last one is assumed to be as
        long as the one before it.
        """
        covered, length = 1.0, 1.0
        for digit, following in zip(self.digits, (*self.digits[1:], None)):
            if digit.stride > WIDEST_GAP * covered:
                return None
            if math.isfinite(digit.span):
                length = digit.span + 1
            elif following and (length := following.stride / digit.stride) > LONGEST_AXIS:
                return None
            covered += digit.stride * (length - 1)
        return covered


def overlap(digits: Sequence[Digit], slack: float = 1) -> bool:
    """Whether the digits of known span below some stride can add up to `slack` times that stride."""
    covered = 0.0
    for stride, span in sorted(digits):
        if covered >= slack * stride:
            return True
        covered += stride * span if math.isfinite(span) else 0
    return False


def hull(ranges: Sequence[Range]) -> Range:
    """The range of a value that may come from any of these ranges."""
    if len(set(ranges)) == 1:
        return replace(ranges[0], total=math.inf)
    if any(each.is_hash for each in ranges):
        return Range(is_hash=True)
    low, high = min(each.low for each in ranges), max(each.high for each in ranges)
    return Range.between(low, high, is_count=any(each.is_count for each in ranges))
