"""What is known about whole numbers inside a region, so that needless checks are never emitted.

An index wrapped by `% n` is in bounds, yet NumPy's negative indices and the gather's mode would
test it three more times, for every corner. XLA does not see that; these few identities do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from autopm.rules.elementwise import EXACT

Vector = Any  # an array with an entry for each row, or a scalar


def _is(vector: Vector, value: int) -> bool:
    return isinstance(vector, np.generic) and vector == value


class Ranges:
    """Vectors are known by identity, so whoever uses this keeps them alive."""

    def __init__(self) -> None:
        self._bounds: dict[int, tuple[int, int]] = {}
        self._made: dict[int, tuple[str, Sequence[Vector]]] = {}

    def bounds(self, vector: Vector) -> tuple[float, float]:
        if isinstance(vector, np.generic):
            return int(vector), int(vector)
        return self._bounds.get(id(vector), (-np.inf, np.inf))

    def _operands(self, vector: Vector, name: str) -> Sequence[Vector]:
        made, operands = self._made.get(id(vector), ("", ()))
        return operands if made == name else ()

    def _is_test(self, flag: Vector, name: str, x: Vector) -> bool:
        """Whether `flag` compares `x` with zero."""
        operands = self._operands(flag, name)
        return bool(operands) and operands[0] is x and _is(operands[1], 0)

    def simplified(self, name: str, operands: Sequence[Vector], dtype: Any) -> Vector | None:
        """The result of an elementwise primitive, if it needs no work."""
        first = operands[0]
        if name == "select_n" and isinstance(first, np.generic):
            return operands[1 + min(max(int(first), 0), len(operands) - 2)]
        if any(getattr(operand.dtype, "kind", "") not in ("b", "i", "u") for operand in operands):
            return None
        if name in EXACT and all(isinstance(operand, np.generic) for operand in operands):
            operands = [each.astype(dtype) for each in operands] if name == "mul" else operands
            with np.errstate(all="ignore"):
                return np.asarray(EXACT[name](*operands)).astype(dtype)[()]
        last = operands[-1]
        if name == "lt" and self.bounds(first)[0] >= self.bounds(last)[1]:
            return np.False_
        if name == "eq" and first is last:
            return np.True_
        if name == "clamp":
            low, high = self.bounds(operands[1])
            return operands[1] if self.bounds(first)[1] <= low and high <= self.bounds(last)[0] else None
        if (name == "add" or (name == "ne" and first.dtype == bool)) and _is(last, 0):
            return first
        if name == "and" and first.dtype == bool:
            tested = self._operands(first, "lt")
            if _is(last, 1) or (tested and _is(tested[1], 0) and self._is_test(last, "ne", tested[0])):
                return first
            return last if _is(first, 1) else None
        return None

    def learn(self, result: Vector, name: str, operands: Sequence[Vector]) -> None:
        self._made[id(result)] = name, operands
        if getattr(result.dtype, "kind", "") != "i" or getattr(operands[-1].dtype, "kind", "") != "i":
            return
        low, high = self.bounds(operands[-1])
        if name == "rem" and 0 < low == high:
            self._bounds[id(result)] = 1 - int(high), int(high) - 1
        elif (
            name == "convert_element_type"
            and np.iinfo(result.dtype).min <= low <= high <= np.iinfo(result.dtype).max
        ):
            self._bounds[id(result)] = int(low), int(high)
        elif name == "select_n" and len(operands) == 3:
            flag, x, shifted = operands
            terms = self._operands(shifted, "add")
            if self._is_test(flag, "lt", x) and terms and terms[0] is x and isinstance(terms[1], np.generic):
                low, high = self.bounds(x)
                if low + int(terms[1]) >= 0:
                    self._bounds[id(result)] = 0, int(max(high, int(terms[1]) - 1))
