"""Finds the work that a mask makes needless, such as the force from an empty slot of a neighbour table.

A mask is tried by assuming that it is false, or true, and simplifying. The values that become trivial then need to
be computed only where it is not. This is exact, because `where` and `and` discard their other operand, NaN or not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from planner.ir.ordering import operands_first
from planner.kernel.program import Apply, Load, Value
from planner.passes.nests.expressions import Expressions, Fold

# What a load, a division or a transcendental function costs, and a whole loop, in simple instructions.
SLOW_COST, LOOP_COST = 8, 200
SLOW_FUNCTIONS = frozenset(
    "atan2 cos div erf erfc exp expm1 log log1p logistic pow rem rsqrt sin sqrt tan tanh".split()  # noqa: SIM905
)
# A branch must save this many instructions to be worth its mispredictions.
BRANCH_COST = 24


class Shortcut(NamedTuple):
    """Some values need real work only where `mask` equals `holds`.

    Attributes:
        mask: A boolean.
        holds: Its value where the work is needed.
        otherwise: For each of the values, the simpler one that it equals elsewhere.
        saving: The instructions that are saved there.
    """

    mask: Value
    holds: bool
    otherwise: dict[Value, Value]
    saving: int


class Costs:
    """Counts the instructions of one iteration of a loop.

    Attributes:
        varying: The variables that change from one iteration to the next, or `None` outside all loops.
        done: The values that have been computed already.
    """

    def __init__(self, code: Expressions, varying: Collection[Value] | None, done: Collection[Value]) -> None:
        self.code, self.varying, self.done = code, varying, done

    def operands(self, value: Value) -> Sequence[Value]:
        """The operands that are computed in the same iteration. Those of a fold count as part of it."""
        return () if self.code.fold(value) or self.is_ready(value) else self.code.operands(value)

    def is_ready(self, value: Value) -> bool:
        return value in self.done or (self.varying is not None and self.code.free(value).isdisjoint(self.varying))

    def cone(self, values: Sequence[Value], known: Collection[Value] = ()) -> list[Value]:
        return list(operands_first(values, self.operands, known))

    def of(self, cone: Collection[Value]) -> int:
        return sum(step_cost(self.code.steps[each]) for each in cone if not self.is_ready(each))


def step_cost(step: object) -> int:
    if isinstance(step, Load) or (isinstance(step, Apply) and step.function in SLOW_FUNCTIONS):
        return SLOW_COST
    return LOOP_COST if isinstance(step, Fold) else int(isinstance(step, Apply))


def best_shortcut(costs: Costs, values: Sequence[Value]) -> Shortcut | None:
    """The shortcut that saves most on the way to these values, if any is worth a branch."""
    code, cone = costs.code, costs.cone(values)
    total, best = costs.of(cone), None
    for mask, holds in dict.fromkeys(_candidates(costs, cone)) if total > BRANCH_COST else ():
        before = set(costs.cone([mask]))
        if total - costs.of(before) <= (best.saving if best else BRANCH_COST):
            continue
        simpler, old = dict(zip(cone, code.substituted(cone, {mask: code.literal(not holds, bool)}))), set(cone)
        is_trivial = {each for each, new in simpler.items() if new != each and (new in old or costs.is_ready(new))}
        is_trivial |= {each for each, new in simpler.items() if new != each and code.known(new) is not None}
        outside = costs.cone(values, is_trivial)
        used = (*values, *(operand for each in outside for operand in costs.operands(each)))
        otherwise = {each: simpler[each] for each in used if each in is_trivial and each != mask}
        saving = total - costs.of({*outside, *before, *costs.cone(list(otherwise.values()))})
        if saving > (best.saving if best else BRANCH_COST):
            best = Shortcut(mask, holds, otherwise, saving)
    return best


def _candidates(costs: Costs, cone: Sequence[Value]) -> Iterator[tuple[Value, bool]]:
    """The booleans that decide whether an operand is needed, each with the value for which it is."""
    code = costs.code
    for value in cone:
        if costs.is_ready(value):
            continue
        if len(cases := code.arguments(value, "select_n")) == 3 and code.dtype(cases[0]) == np.bool_:
            mask, if_false, if_true = cases
            # A correction such as `where(i < 0, i + n, i)` needs all the work in either case.
            if if_false not in code.operands(if_true) and if_true not in code.operands(if_false):
                yield from ((mask, holds) for holds in (True, False) if code.known(cases[1 + holds]) is None)
        elif code.dtype(value) == np.bool_:
            yield from ((mask, True) for mask in code.arguments(value, "and"))
            yield from ((mask, False) for mask in code.arguments(value, "or"))
