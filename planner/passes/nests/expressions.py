"""Scalar expressions in which a whole loop is one value.

A kernel program has statements in a fixed order. That order is best chosen last, once all that a row computes is
known: the three components of a force should share one loop, and so should the sum over a row's neighbours and the
reactions on them. Until then a loop is a pure value, a `Fold`, and a scatter is a `Change`.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.ordering import operands_first
from planner.ir.tensor import is_inexact
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Apply, Load, Value, Variable, operands_of
from planner.sharding.reductions import identity

# One nest has at most this many expressions, which bounds the time that planning and compiling take.
MAX_EXPRESSIONS = 100_000


class Unfusable(Exception):
    """The op cannot be computed for one row at a time, or only at a much higher cost. It is left to XLA."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self.op = op


class Recurrence(NamedTuple):
    """A variable of a `Fold`, with its value before the first iteration and after each."""

    variable: Value
    initial: Value
    update: Value


@dataclass(frozen=True)
class Fold:
    """A loop, as the final value of its first recurrence or as the effects of all its iterations.

    Attributes:
        dtype: The type of that value.
        counter: The variable that counts the iterations.
        stop: The trip count or, for a while loop, the condition in terms of the variables.
        recurrences: Its variables.
        effects: The `Change`s that each iteration makes, and the inner folds that make some.
        is_while: Whether it is a while loop.
        is_prefix: Whether it stands for one of the running totals of a longer loop, as an element of `cumsum`
            does.
        is_ordered: Whether its terms must be combined in the order of the iterations.
        origin: The op that it comes from.
    """

    dtype: Any
    counter: Value
    stop: Value
    recurrences: tuple[Recurrence, ...] = ()
    effects: tuple[Value, ...] = ()
    is_while: bool = False
    is_prefix: bool = False
    is_ordered: bool = False
    origin: Op = field(kw_only=True, compare=False)

    @property
    def bound(self) -> set[Value]:
        return {self.counter, *(each.variable for each in self.recurrences)}

    @property
    def outside(self) -> list[Value]:
        """The values that are computed once, before the loop."""
        return [*(each.initial for each in self.recurrences), *([] if self.is_while else [self.stop])]

    @property
    def inside(self) -> list[Value]:
        """The values that are computed in each iteration."""
        return [*(each.update for each in self.recurrences), *self.effects, *([self.stop] * self.is_while)]


@dataclass(frozen=True)
class Change:
    """Combines a value into an element of the array named `target`, or writes it there if `how` is empty."""

    dtype: Any
    target: Hashable
    offset: Value
    value: Value
    how: str = ""


class Expressions(KernelBuilder):
    """A kernel builder whose values may also be `Fold`s and `Change`s, until they are scheduled."""

    steps: list[Any]

    def __init__(self, merges_constants: bool) -> None:
        super().__init__(merges_constants)
        self._free: dict[Value, frozenset[Value]] = {}

    def node(self, step: Any) -> Value:
        if isinstance(step, Fold) and len(self.steps) > MAX_EXPRESSIONS:
            raise Unfusable(step.origin)
        return self.add(step)

    def fold(self, value: Value) -> Fold | None:
        return step if isinstance(step := self.steps[value], Fold) else None

    def arguments(self, value: Value, *functions: str) -> tuple[Value, ...]:
        """The value's operands if it applies one of these functions, and otherwise none."""
        step = self.steps[value]
        return step.operands if isinstance(step, Apply) and step.function in functions else ()

    def operands(self, value: Value) -> Sequence[Value]:
        if isinstance(step := self.steps[value], Fold):
            return [*step.outside, *step.inside]
        return (step.offset, step.value) if isinstance(step, Change) else operands_of(step)

    def reachable(self, values: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
        """These values and all that they depend on, inside folds too, each after its operands."""
        return list(operands_first(values, self.operands, known))

    def free(self, *values: Value) -> frozenset[Value]:
        """The variables that these values depend on, apart from those that folds among them bind."""
        for each in operands_first(values, self.operands, self._free):
            step = self.steps[each]
            if isinstance(step, Fold):
                self._free[each] = self._union(step.inside) - step.bound | self._union(step.outside)
            else:
                self._free[each] = (
                    frozenset([each]) if isinstance(step, Variable) else self._union(self.operands(each))
                )
        return self._union(values)

    def _union(self, values: Iterable[Value]) -> frozenset[Value]:
        return frozenset().union(*(self._free[each] for each in values))

    def substituted(self, values: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
        """The same values with some of what they depend on replaced, and simplified again."""
        if not replacements:
            return list(values)
        new, oldest = dict(replacements), min(replacements)

        def operands(value: Value) -> Sequence[Value]:
            if value < oldest:  # a value is younger than its operands
                return ()
            fold = self.fold(value)
            return fold.outside if fold and not fold.bound.isdisjoint(replacements) else self.operands(value)

        for value in operands_first(values, operands, new):
            step = self.steps[value]
            if isinstance(step, Fold) and value > oldest:
                if step.bound.isdisjoint(replacements):
                    inside = [new[each] for each in step.inside]
                else:  # inside the fold, its own variables hide those that are being replaced
                    visible = {old: to for old, to in replacements.items() if old not in step.bound}
                    inside = self.substituted(step.inside, visible)
                parts = dict(zip(step.inside, inside))
                recurrences = tuple(Recurrence(x, new[first], parts[then]) for x, first, then in step.recurrences)
                stop, effects = (
                    (parts if step.is_while else new)[step.stop],
                    tuple(map(parts.__getitem__, step.effects)),
                )
                new[value] = self.node(replace(step, stop=stop, recurrences=recurrences, effects=effects))
            elif all(new[each] == each for each in operands(value)):
                new[value] = value
            elif isinstance(step, Apply) and is_inexact(step.dtype) and step.function != "select_n":
                # An identity such as `x / 3 = x * (1 / 3)` would make this nest round unlike another.
                new[value] = self.add(replace(step, operands=tuple(new[each] for each in step.operands)))
            elif isinstance(step, Apply):
                given = (new[each] for each in step.operands)
                new[value] = self.apply(step.function, *given, dtype=step.dtype, primitive=step.primitive)
            elif isinstance(step, Load):
                new[value] = self.add(replace(step, offset=new[step.offset]))
            else:
                new[value] = self.node(replace(step, offset=new[step.offset], value=new[step.value]))
        return [new[each] for each in values]

    def closure(self, values: Iterable[Value], recurrences: Iterable[Recurrence]) -> tuple[Recurrence, ...]:
        """Those of the recurrences that the values depend on, directly or through others."""
        by_variable = {each.variable: each for each in recurrences}
        found = sorted(self.free(*values) & by_variable.keys())
        for variable in found:
            found += sorted(self.free(by_variable[variable].update) & by_variable.keys() - set(found))
        return tuple(by_variable[each] for each in found)

    def final(self, loop: Fold, variable: Value) -> Value:
        """The value of one of a loop's variables after its last iteration."""
        needed = self.closure([variable, *([loop.stop] * loop.is_while)], loop.recurrences)
        recurrences = tuple(sorted(needed, key=lambda each: each.variable != variable))
        return self.node(replace(loop, dtype=self.dtype(variable), recurrences=recurrences, effects=()))

    def repeated(self, loop: Fold, effects: Sequence[Value]) -> Value:
        """The loop that has these effects in each iteration."""
        recurrences = self.closure(effects, loop.recurrences)
        return self.node(replace(loop, dtype=np.dtype(bool), recurrences=recurrences, effects=tuple(effects)))

    def combined(self, how: str, *terms: Value) -> Value:
        return functools.reduce(functools.partial(self.apply, ops.COMBINERS[how]), terms)

    def neutral(self, how: str, dtype: Any) -> Value:
        return self.literal(identity(how, dtype), dtype)

    def joined(self, digits: Sequence[Value], shape: Sequence[int], dtype: Any) -> Value:
        """The row-major position of an element, in Horner's form, which the simplifier can take apart again."""
        total = self.literal(0, dtype)
        for digit, size in zip(digits, shape, strict=True):
            if size > 1:
                total = self.apply("add", self.by("mul", total, size), self.convert(digit, dtype))
        return total

    def split(self, position: Value, shape: Sequence[int]) -> list[Value]:
        """The indices of the element at this row-major position. It is the inverse of `joined`."""
        first = next((dim for dim, size in enumerate(shape) if size > 1), None)
        digits = []
        for dim, size in reversed(list(enumerate(shape))):
            digit = (
                self.like(0, position)
                if size == 1
                else position
                if dim == first
                else self.by("rem", position, size)
            )
            digits.append(self.convert(digit, np.int32) if size < 2**31 else digit)
            position = position if dim == first else self.by("div", position, size)
        return digits[::-1]
