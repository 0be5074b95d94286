"""Reductions over the lanes of a vector."""

from __future__ import annotations

from typing import Any

from autopm.backend.targets.llvm import arithmetic, numbers
from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.numbers import Number
from planner.ir.ops import COMBINERS
from planner.sharding.reductions import identity


def selected(code: Code, mask: Vec | None, number: Number, otherwise: Number) -> Number:
    return number if mask is None else tuple(code.select(mask, *parts) for parts in zip(number, otherwise))


class Reduction:
    """Combines numbers of one dtype in one way, such as "sum"."""

    def __init__(self, code: Code, how: str, dtype: Any) -> None:
        self.code, self.how, self.dtype = code, how, dtype

    def combined(self, first: Number, second: Number) -> Number:
        return arithmetic.basic(self.code, COMBINERS[self.how], self.dtype, first, second)

    def neutral(self, lanes: int) -> Number:
        """The number that changes no other. For a sum of floats that is -0, since -0 + 0 is 0."""
        number = numbers.literal(identity(self.how, self.dtype), self.dtype, lanes)
        is_float_sum = self.how == "sum" and number[0].element in ("float", "double")
        return tuple(part.constant(-0.0) for part in number) if is_float_sum else number

    def subtotals(self, number: Number, lanes: int) -> Number:
        """A vector whose `total` is this number of one lane."""
        picks = [0] + [1] * (lanes - 1)
        return tuple(self.code.shuffle(*parts, picks) for parts in zip(number, self.neutral(1)))

    def total(self, number: Number) -> Number:
        while (half := number[0].lanes // 2) > 0:
            low, high = (tuple(self.code.shuffle(x, None, range(i, i + half)) for x in number) for i in (0, half))
            number = self.combined(low, high)
        return number

    def scanned(self, terms: Number) -> tuple[Number, Number]:
        """For each lane the total of the lanes before it, and the total of all lanes."""
        lanes = terms[0].lanes

        def shifted(number: Number, by: int) -> Number:
            picks = range(lanes - by, 2 * lanes - by)
            return tuple(self.code.shuffle(*parts, picks) for parts in zip(self.neutral(lanes), number))

        for level in range(lanes.bit_length() - 1):
            terms = self.combined(shifted(terms, 2**level), terms)
        return shifted(terms, 1), tuple(self.code.shuffle(part, None, [lanes - 1]) for part in terms)

    def carry_over(self, subtotal: Slot, total: Slot) -> None:
        """Adds a subtotal of floats to the total. What is lost by rounding stays in the subtotal."""
        code, low, high = self.code, subtotal.load(), total.load()
        total.store(new := self.combined(high, low))
        moved = arithmetic.basic(code, "sub", self.dtype, new, high)
        lost = arithmetic.basic(code, "sub", self.dtype, low, moved)
        # An infinite total leaves NaN here, which is dropped.
        is_kept = [code.op("fcmp olt", code.intrinsic("fabs", part), float("inf")) for part in lost]
        subtotal.store(tuple(code.select(flag, x, x.constant(-0.0)) for flag, x in zip(is_kept, lost)))
