"""The main kernel of a nest with ghosts. It attempts each row with the pages that the device has.

A row that misses a page asks for it and goes on, so that one attempt finds as many missing pages as it can. But it
is then *incomplete*, and will be run again:

- What it loads from the missing page is not *valid*, and nor is anything that is computed from that. A row asks
  for no page at an invalid offset, and enters no loop whose trip count or condition is invalid.
- It must not have updated a grid. So statements that do so run twice: first only to look for missing pages, and
  then, if there were none, for their effects.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.comm.pages import Paging
from planner.ir.ordering import operands_first
from planner.ir.tensor import is_inexact
from planner.kernel.builder import Kernel
from planner.kernel.offsets import walk
from planner.kernel.program import (
    Carry,
    Coordinate,
    Fetch,
    Loop,
    Read,
    Statement,
    Update,
    Value,
    When,
    While,
    Write,
    index_type,
    values_used,
)
from planner.kernel.pruning import dependencies
from planner.lower.nests.paged import PagedBuilder, Place, is_painting


class Attempt(NamedTuple):
    """The kernel, and for each split array the most pages that one row can ask for, which may be infinite."""

    kernel: Kernel
    pages_per_row: Mapping[int, float]


def attempt_kernel(source: Kernel, pagings: Mapping[int, Paging]) -> Attempt:
    return _Attempts(source, pagings).build()


@dataclass
class _Body:
    """The new body of a loop or a condition, while it is being built.

    Attributes:
        is_loop: Whether it is that of a loop.
        runs: The most times that it runs for one row.
        is_complete: Whether no page has been missed in this run of it so far.
        was_complete: Whether none was missed in its earlier iterations.
        statements: Its statements so far.
        checked: The old values, and the pages, that have been checked by those statements.
    """

    is_loop: bool
    runs: float
    is_complete: Value
    was_complete: Value
    statements: list[Statement] = field(default_factory=list)
    checked: set[Hashable] = field(default_factory=set)


class _Attempts(PagedBuilder):
    """Copies the program's statements, with or without their checks and their effects.

    Attributes:
        checks: Whether pages are being checked. If not, the row is known to be complete.
        writes: Whether statements that change the row's own memory are being copied.
        bodies: The bodies around the next statement, the outermost first.
        validity: For each old value so far, whether it is valid.
        depths: For each old value so far, the outermost of the bodies in which it can be computed.
        pages_per_row: As in `Attempt`.
    """

    def __init__(self, source: Kernel, pagings: Mapping[int, Paging]) -> None:
        super().__init__(source, pagings)
        self.row = self.add(Coordinate(index_type(self.old.rows), 1, self.old.rows))
        self.true = self.literal(True, bool)
        self.checks = self.writes = True
        self.bodies = [_Body(False, 1, self.true, self.true)]
        self.validity: dict[Value, Value] = {}
        self.depths: dict[Value, int] = {}
        self.pages_per_row: dict[int, float] = dict.fromkeys(pagings, 0)
        for buffer in self.old.scratch:
            self.scratch(buffer)

    def build(self) -> Attempt:
        statements, top = self.old.statements, self.bodies[0]
        first = next(
            (i for i, each in enumerate(statements) if any(map(is_painting, walk([each])))), len(statements)
        )
        # A row that reads or accumulates in its own memory can only be repeated from its start.
        has_memory = any(_uses_memory(each) for each in walk(statements[first:]))
        first = 0 if has_memory else first
        self.copy_all(statements[:first])
        known, self.writes = dict(self.new), has_memory
        self.copy_all(statements[first:], paints=False)
        self.new, self.checks, self.writes = known, False, True
        self.bodies.append(last := _Body(False, 1, self.true, self.true))
        self.copy_all(statements[first:])
        whole = [*top.statements, When(top.is_complete, (*last.statements, self.completion()))]
        guard = None if self.old.guard is None else self.copy(self.old.guard)
        return Attempt(self.finished(self.old.rows, whole, guard), self.pages_per_row)

    def is_valid(self, value: Value) -> Value:
        """Whether an old value is valid. Asks for the pages that it needs, unless earlier statements have."""
        if not self.checks:
            return self.true
        checked = set[Hashable]().union(*(body.checked for body in self.bodies))
        for each in operands_first([value], self.operands, checked):
            if operands := self.operands(each):
                self.depths[each] = max(self.depths.get(operand, 0) for operand in operands)
                self.validity[each] = self.all_of(self.validity.get(operand, self.true) for operand in operands)
            if place := self.place_of_load(each):
                self._check(place, operands[0])
                self.validity[each] = self.all_of([self.validity[each], place.is_held])
            self.bodies[-1].checked.add(each)
        return self.validity.get(value, self.true)

    def _check(self, place: Place, offset: Value) -> None:
        """Asks for the page of an old offset, outside all loops in which that page stays the same."""
        entry = self.split(place.input, offset)[0].terms
        depth, body = max((self.depths.get(each, 0) for each in entry), default=0), len(self.bodies) - 1
        while body > depth and self.bodies[body].is_loop:
            body -= 1
        if any((place.input, place.page) in each.checked for each in self.bodies):
            return
        are_valid = (self.validity.get(each, self.true) for each in entry)
        is_missing, own = self.all_of([*are_valid, self.apply("not", place.is_held)]), self.bodies[body]
        own.checked.add((place.input, place.page))
        own.statements.append(self.request(place, is_missing))
        own.is_complete = self.all_of([own.is_complete, self.apply("not", is_missing)])
        self.pages_per_row[place.input] += own.runs

    def _check_effect(self, statement: Write | Update) -> None:
        """The page of an update is asked for even if it is masked off, so that its mask need not be computed."""
        if (position := self.grid_of(statement)) is not None and self.checks:
            self.is_valid(offset := self.offsets.unmasked(statement.offset))
            self._check(self.place(position, offset), offset)
        self.is_valid(statement.offset)
        self.is_valid(statement.value)

    def _define(self, old: Value, new: Value, is_valid: Value) -> None:
        self.new[old], self.validity[old], self.depths[old] = new, is_valid, len(self.bodies) - 1

    def copy_all(self, statements: Iterable[Statement], paints: bool = True) -> None:
        for each in statements:
            if isinstance(each, Fetch):
                self._fetch(each.value)
            elif isinstance(each, Write | Update):
                self._check_effect(each)
                if paints if is_painting(each) else self.writes:
                    self.bodies[-1].statements.append(self.effect(each))
            elif isinstance(each, Loop | When | While):
                self._nested(each, paints)

    def _fetch(self, value: Value) -> None:
        """Memory is valid only as long as the row has missed nothing."""
        step = self.old.steps[value]
        assert isinstance(step, Read)
        self.is_valid(step.offset)
        read = self.add(Read(step.dtype, step.memory, self.copy(step.offset), len(self.steps)))
        self.bodies[-1].statements.append(Fetch(read))
        self._define(
            value, read, self.all_of(x for each in self.bodies for x in (each.is_complete, each.was_complete))
        )

    def _nested(self, old: Loop | When | While, paints: bool) -> None:
        """Copies a loop or a condition. Each carry gets a second one for its validity, and so does the body."""
        outer, is_parallel = self.bodies[-1], isinstance(old, Loop) and old.is_parallel
        initials = [self.is_valid(carry.initial) for carry in old.carries]
        control = old.stop if isinstance(old, Loop) else old.condition
        if isinstance(old, While):
            control = next(carry.initial for carry in old.carries if carry.variable == old.condition)
        may_enter, runs = self.is_valid(control), math.inf if isinstance(old, While) else 1.0
        entering = self.copy(control)
        if isinstance(old, Loop):
            entering = self.where(may_enter, entering, self.like(0, entering))
            runs = max(self.offsets.range_of(old.stop)[1], 0)
        elif not paints and isinstance(old, When):
            self._check_early(old)
        was_complete = self.variable(bool)
        body = _Body(not isinstance(old, When), outer.runs * runs, self.true, self.true)
        if body.is_loop and not is_parallel:
            body.was_complete = was_complete
        self.bodies.append(body)
        if isinstance(old, Loop):
            self._define(old.counter, self.variable(self.dtype(entering)), self.true)
        for carry in old.carries:
            is_valid = self.variable(bool) if self.checks else self.true
            self._define(carry.variable, self.variable(self.old.steps[carry.variable].dtype), is_valid)
        self.copy_all(old.body, paints)
        updates = [self.is_valid(carry.update) for carry in old.carries]
        self.bodies.pop()

        may_go_on = may_enter
        if isinstance(old, While):
            may_go_on = next(
                valid for carry, valid in zip(old.carries, updates) if carry.variable == old.condition
            )
        carries, flags = [], [Carry(was_complete, self.true, body.is_complete, "and")]
        for carry, was_valid, is_valid in zip(old.carries, initials, updates):
            initial, update = self.copy(carry.initial), self.copy(carry.update)
            if isinstance(old, While) and carry.variable == old.condition:
                initial, update = self.all_of([initial, may_enter]), self.all_of([update, may_go_on])
            carries.append(Carry(self.new[carry.variable], initial, update, carry.how))
            if self.checks:
                validities = self.all_of([was_valid, may_enter]), self.all_of([is_valid, may_go_on])
                flags.append(Carry(self.validity[carry.variable], *validities, "and" if carry.how else ""))
            self.depths[carry.variable] = len(self.bodies) - 1
        if is_parallel:
            # The term of a reduction must not depend on a running total.
            needed = dependencies(self.steps, body.statements, self.all_of(flag.update for flag in flags))
            is_parallel = needed.isdisjoint(carry.variable for carry in (*carries, *flags))
        carries += flags if is_parallel else map(self._as_plain_carry, flags)
        if body.is_complete != self.true:
            outer.is_complete = self.all_of([outer.is_complete, was_complete])

        statements = tuple(body.statements)
        if isinstance(old, Loop):
            outer.statements.append(Loop(self.new[old.counter], entering, statements, tuple(carries), is_parallel))
        elif isinstance(old, While):
            outer.statements.append(While(self.new[old.condition], statements, tuple(carries)))
        else:
            is_harmless = body.is_complete == self.true and not any(
                isinstance(x, Loop | While) for x in walk(old.body)
            )
            condition = entering if is_harmless else self.all_of([entering, may_enter])
            outer.statements.append(When(condition, statements, tuple(carries)))

    def _as_plain_carry(self, flag: Carry) -> Carry:
        return flag._replace(update=self.all_of([flag.variable, flag.update]), how="") if flag.how else flag

    def _check_early(self, when: When) -> None:
        """Asks for a body's pages whether it runs or not, if that saves computing a condition such as a cutoff."""
        effects = [each for each in when.body if isinstance(each, Write | Update)]
        values = [*values_used(effects), *(carry.update for carry in when.carries)]
        is_costly = any(is_inexact(self.old.steps[each].dtype) for each in self.paged_loads([when.condition]))
        if not is_costly or len(effects) < len(when.body):
            return
        own, loads = {carry.variable for carry in when.carries}, self.paged_loads(values)
        if own.isdisjoint(operands_first([*loads, *values_used(effects)], self.operands)):
            for load in loads:
                self.is_valid(load)
            for each in effects:
                self._check_effect(each)


def _uses_memory(statement: Statement) -> bool:
    accumulates = isinstance(statement, Update) and statement.how != "set" and not is_painting(statement)
    return accumulates or isinstance(statement, Fetch)
