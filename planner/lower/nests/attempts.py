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
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from planner.comm.pages import Paging
from planner.ir.ordering import operands_first
from planner.ir.tensor import is_inexact
from planner.kernel.builder import Kernel
from planner.kernel.offsets import walk
from planner.kernel.program import (
    Carry,
    Coordinate,
    Fetch,
    Load,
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
from planner.lower.nests.paged import FLAG, PagedBuilder, is_painting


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
        statements: Its statements so far.
        shifts: What those statements have looked up, for each pair of a split array's position and a page.
    """

    is_loop: bool
    runs: float
    statements: list[Statement] = field(default_factory=list)
    shifts: dict[tuple[int, Value], Value] = field(default_factory=dict)


class _Attempts(PagedBuilder):
    """Copies the program's statements, with or without their checks and their effects.

    Attributes:
        checks: Whether missing pages are being asked for. If not, the row is known to be complete.
        writes: Whether the statements that change the row's own memory are being copied.
        paints: Whether those that update grids are.
        bodies: The bodies around the next statement, the outermost first.
        validity: For each old value so far, whether it is valid.
        depths: For each old value so far, the outermost of the bodies in which it can be computed.
        pages_per_row: As in `Attempt`.
    """

    def __init__(self, source: Kernel, pagings: Mapping[int, Paging]) -> None:
        super().__init__(source, pagings)
        self.row = self.add(Coordinate(index_type(self.old.rows), 1, self.old.rows))
        self.true = self.literal(True, bool)
        self.checks = self.writes = self.paints = True
        self.bodies = [_Body(False, 1)]
        self.validity: dict[Value, Value] = {}
        self.depths: dict[Value, int] = {}
        self.pages_per_row: dict[int, float] = dict.fromkeys(pagings, 0)
        for buffer in self.old.scratch:
            self.scratch(buffer)

    def build(self) -> Attempt:
        statements, top = self.old.statements, self.bodies[0].statements
        painting = (i for i, each in enumerate(statements) if any(map(is_painting, walk([each]))))
        first = next(painting, len(statements))
        # A row that reads or accumulates in its own memory can only be repeated from its start.
        has_memory = any(map(_uses_memory, walk(statements[first:])))
        first = 0 if has_memory else first
        top.append(self.completion())
        self._copy_all(statements[:first])

        known, self.writes, self.paints = dict(self.new), has_memory, False
        self._copy_all(statements[first:])
        is_complete = self._is_complete()

        self.new, self.checks, self.writes, self.paints = known, False, True, True
        self.bodies.append(last := _Body(False, 1))
        self._copy_all(statements[first:])
        top.append(When(is_complete, tuple(last.statements)))
        guard = None if self.old.guard is None else self.copy(self.old.guard)
        return Attempt(self.finished(self.old.rows, top, guard), self.pages_per_row)

    def _is_complete(self) -> Value:
        """Whether the row has missed no page so far."""
        flag = self.add(Read(FLAG, self.done, self.row, len(self.steps)))
        self.bodies[-1].statements.append(Fetch(flag))
        return self.by("ne", flag, 0)

    def copied(self, value: Value) -> Value:
        operands, place = self.operands(value), self.place_of_load(value)
        self.depths[value] = max((self.depths[each] for each in operands), default=0)
        are_valid = [*(self.validity[each] for each in operands), *([place.is_held] if place else [])]
        self.validity[value] = self.all_of(are_valid) if self.checks else self.true
        return super().copied(value)

    def _with_validity(self, value: Value) -> tuple[Value, Value]:
        return self.copy(value), self.validity[value] if self.checks else self.true

    def shift(self, position: int, page: Value, origins: Iterable[Value]) -> Value:
        """Looks in the directory only for another device's page, and outside all loops that keep to one page."""
        for body in self.bodies:
            if (position, page) in body.shifts:
                return body.shifts[position, page]
        depth, outermost = len(self.bodies) - 1, max((self.depths[each] for each in origins), default=0)
        while depth > outermost and self.bodies[depth].is_loop:
            depth -= 1
        body, paging, remote = self.bodies[depth], self.pagings[position], super().shift(position, page, origins)
        first = self.by("mul", self.position(paging.axes), paging.own_pages)
        is_remote = self.by("ge", self.convert(self.apply("sub", page, first), np.uint32), paging.own_pages)
        own = self.by("mul", self.convert(first, self.dtype(remote)), -paging.entries)
        statements: tuple[Statement, ...] = ()
        if self.checks:
            is_missing = self.all_of(
                [*(self.validity[each] for each in origins), self.by("lt", self.slot(position, page), 0)]
            )
            giving_up = Update(self.done, self.row, self.literal(0, FLAG), "set")
            statements = (When(is_missing, (self.request(position, page), giving_up)),)
            self.pages_per_row[position] += body.runs
        if depth and self._is_listed(origins):
            statements, remote = self._sparing_the_ends(position, page, statements, remote)
        shift = body.shifts[position, page] = self.variable(self.dtype(remote))
        body.statements.append(When(is_remote, statements, (Carry(shift, own, remote),)))
        return shift

    def _is_listed(self, origins: Iterable[Value]) -> bool:
        """Whether these old values depend on a load that is repeated in each iteration of the innermost loop."""
        loop = max(depth for depth, body in enumerate(self.bodies) if body.is_loop or not depth)
        loads = (each for each in operands_first(origins, self.operands) if isinstance(self.old.steps[each], Load))
        return any(self.depths[each] >= loop > 0 for each in loads)

    def _sparing_the_ends(
        self, position: int, page: Value, statements: tuple[Statement, ...], shift: Value
    ) -> tuple[tuple[Statement, ...], Value]:
        """Wraps a lookup so that it is skipped for the array's first and last page, once the device has them.

        The unused slots of a list point there. Nearly every vector of neighbours has some, and would otherwise
        look up all its lanes in the directory.
        """
        known, is_other = self.like(0, shift), []
        for end in self.end_pages(position):
            is_held = self.by("ge", self.slot(position, end), 0)
            is_other.append(self.apply("ne", page, self.where(is_held, end, self.like(-1, end))))
            known = self.where(is_other[-1], known, super().shift(position, end, ()))
        found = self.variable(self.dtype(shift))
        return (When(self.all_of(is_other), statements, (Carry(found, known, shift),)),), found

    def _define(self, old: Value, new: Value, is_valid: Value) -> None:
        self.new[old], self.validity[old], self.depths[old] = new, is_valid, len(self.bodies) - 1

    def _copy_all(self, statements: Iterable[Statement]) -> None:
        for each in statements:
            if isinstance(each, Fetch):
                self._fetch(each.value)
            elif isinstance(each, Write | Update):
                effect = self.effect(each)
                if self.paints if is_painting(each) else self.writes:
                    self.bodies[-1].statements.append(effect)
            elif isinstance(each, Loop | When | While):
                self._nested(each)

    def _fetch(self, value: Value) -> None:
        """Memory is valid only as long as the row has missed nothing."""
        step = self.old.steps[value]
        assert isinstance(step, Read)
        read = self.add(Read(step.dtype, step.memory, self.copy(step.offset), len(self.steps)))
        self.bodies[-1].statements.append(Fetch(read))
        self._define(value, read, self._is_complete() if self.checks else self.true)

    def _nested(self, old: Loop | When | While) -> None:
        """Copies a loop or a condition. Each carry gets a *flag*: a second carry that says whether it is valid."""
        initials = {carry.variable: self._with_validity(carry.initial) for carry in old.carries}
        runs = 1.0
        if isinstance(old, Loop):
            control, may_enter = self._with_validity(old.stop)
            runs = max(self.offsets.range_of(old.stop)[1], 0)
        elif isinstance(old, While):
            (control, may_enter), runs = initials[old.condition], math.inf
            initials[old.condition] = self.all_of([control, may_enter]), may_enter
        else:
            control, may_enter = self._with_validity(old.condition)
            self._check_early(old)

        outside, outer = dict(self.new), self.bodies[-1]
        self.bodies.append(body := _Body(not isinstance(old, When), outer.runs * runs))
        if isinstance(old, Loop):
            self._define(old.counter, counter := self.variable(self.dtype(control)), self.true)
        variables = {
            each: (self.variable(self.dtype(new)), self.variable(bool)) for each, (new, _) in initials.items()
        }
        for each, (variable, flag) in variables.items():
            self._define(each, variable, flag)
        self._copy_all(old.body)
        updates = {carry.variable: self._with_validity(carry.update) for carry in old.carries}
        self.bodies.pop()
        self.new = outside

        may_go_on = may_enter
        if isinstance(old, While):
            goes_on, may_go_on = updates[old.condition]
            updates[old.condition] = self.all_of([goes_on, may_go_on]), may_go_on
        carries, flags, statements = [], [], tuple(body.statements)
        for each, _, _, how in old.carries:
            (variable, flag), (initial, was_valid), (update, is_valid) = (
                variables[each],
                initials[each],
                updates[each],
            )
            self._define(each, variable, flag)
            carries.append(Carry(variable, initial, update, how))
            validities = self.all_of([was_valid, may_enter]), self.all_of([is_valid, may_go_on])
            flags.append(Carry(flag, *validities, "and" if how else ""))

        if isinstance(old, Loop):
            is_parallel = old.is_parallel and self._are_reductions(flags, carries, statements)
            flags = flags if is_parallel else list(map(self._as_plain_carry, flags))
            stop = self.where(may_enter, control, self.like(0, control))
            outer.statements.append(Loop(counter, stop, statements, (*carries, *flags), is_parallel))
        elif isinstance(old, While):
            outer.statements.append(While(self.new[old.condition], statements, (*carries, *flags)))
        else:
            may_run = self.true if all(isinstance(each, Write | Update) for each in statements) else may_enter
            outer.statements.append(When(self.all_of([control, may_run]), statements, (*carries, *flags)))

    def _are_reductions(self, flags: Sequence[Carry], carries: Sequence[Carry], body: Sequence[Statement]) -> bool:
        """Whether the terms of a parallel loop's flags are independent of its running totals, as they must be."""
        needed = dependencies(self.steps, body, self.all_of(flag.update for flag in flags))
        return needed.isdisjoint(carry.variable for carry in (*carries, *flags))

    def _as_plain_carry(self, flag: Carry) -> Carry:
        return flag._replace(update=self.all_of([flag.variable, flag.update]), how="") if flag.how else flag

    def _check_early(self, when: When) -> None:
        """In a search for missing pages, asks for those of a body whether it runs or not, to spare its test."""
        effects = [each for each in when.body if isinstance(each, Write | Update)]
        is_costly = any(is_inexact(self.old.steps[each].dtype) for each in self.paged_loads([when.condition]))
        if self.paints or not is_costly or len(effects) < len(when.body):
            return
        loads = self.paged_loads(carry.update for carry in when.carries)
        needed = operands_first([*loads, *values_used(effects)], self.operands)
        if {carry.variable for carry in when.carries}.isdisjoint(needed):
            for load in loads:
                self.copy(load)
            for each in effects:
                self.effect(each)


def _uses_memory(statement: Statement) -> bool:
    accumulates = isinstance(statement, Update) and statement.how != "set" and not is_painting(statement)
    return accumulates or isinstance(statement, Fetch)
