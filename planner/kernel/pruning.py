"""Removes the statements and carries of a kernel that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from planner.ir.ordering import operands_first
from planner.kernel.program import (
    Fetch,
    Instruction,
    Loop,
    Statement,
    Value,
    When,
    While,
    operands_of,
    values_used,
)


def pruned(steps: Sequence[Instruction], statements: Sequence[Statement]) -> tuple[Statement, ...]:
    """Keeps the statements that change memory, and what they depend on. Loops are assumed to end."""
    return _Liveness(steps, keeps_effects=True).kept(statements)


def dependencies(steps: Sequence[Instruction], statements: Sequence[Statement], value: Value) -> set[Value]:
    """The values that this one depends on, also through the carries and conditions of the statements."""
    liveness = _Liveness(steps, keeps_effects=False)
    liveness.mark([value])
    liveness.kept(statements)
    return liveness.live


class _Liveness:
    def __init__(self, steps: Sequence[Instruction], keeps_effects: bool) -> None:
        self._steps, self._keeps_effects = steps, keeps_effects
        self.live: set[Value] = set()

    def mark(self, values: Iterable[Value]) -> None:
        self.live.update(list(operands_first(values, lambda value: operands_of(self._steps[value]), self.live)))

    def kept(self, statements: Sequence[Statement]) -> tuple[Statement, ...]:
        """One carry may keep another alive, so this repeats until no more values are found to be live."""
        while True:
            count, kept = len(self.live), self._once(statements)
            if len(self.live) == count:
                return kept

    def _once(self, statements: Sequence[Statement]) -> tuple[Statement, ...]:
        kept: list[Statement] = []
        for each in reversed(statements):
            if isinstance(each, Loop | When | While):
                carries = tuple(carry for carry in each.carries if carry.variable in self.live)
                self.mark(value for carry in carries for value in (carry.initial, carry.update))
                if (body := self._once(each.body)) or carries:
                    self.mark([each.stop if isinstance(each, Loop) else each.condition])
                    kept.append(each._replace(body=body, carries=carries))
            elif each.value in self.live if isinstance(each, Fetch) else self._keeps_effects:
                self.mark(values_used([each]))
                kept.append(each)
        return tuple(reversed(kept))
