"""The kernel for rows that need more ghosts than the buffer holds, as when all particles are in one cell.

No attempt at such a row could ever be complete. So this kernel stops a row at the first page that it misses, saves
the row's variables, and goes on from there in the next round. For that the program is cut into *steps*, each of
which happens entirely or not at all, and which one loop runs in the order that the original statements would.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from planner.comm.pages import Paging
from planner.ir.ops.arithmetic import COMBINERS
from planner.kernel.builder import Kernel
from planner.kernel.offsets import walk
from planner.kernel.program import (
    Buffer,
    Carry,
    Column,
    Coordinate,
    Fetch,
    Loop,
    Memory,
    Read,
    Statement,
    Update,
    Value,
    Variable,
    When,
    While,
    Write,
    index_type,
    operands_of,
)
from planner.lower.nests.paged import PagedBuilder

# The name of the operand that holds the number of the first row of the batch.
FIRST_ROW = "first row"
_INT = np.dtype(np.int32)
# Keys for the two variables that the old program lacks: the number of the next step, and whether the row goes on.
_NEXT, _RUNS = -1, -2


@dataclass(frozen=True)
class Saved:
    """Names an array in which the rows of a batch keep something from round to round. It starts as zeros."""

    what: Hashable


def stepping_kernel(source: Kernel, pagings: Mapping[int, Paging], batch: int) -> Kernel:
    """The kernel for `batch` consecutive rows. A row that becomes complete leaves its place ready for another."""
    return _Stepping(source, pagings, batch).build()


def pages_per_step(source: Kernel, pagings: Mapping[int, Paging]) -> Counter[int]:
    """For each split array, a bound on the pages that one step of one row needs."""
    builder = PagedBuilder(source, pagings)
    accesses = [(builder.table_of(value), builder.operands(value)) for value in range(len(source.program.steps))]
    for each in walk(source.program.statements):
        if isinstance(each, Update):
            accesses.append((builder.grid_of(each), (builder.offsets.unmasked(each.offset),)))
    entries = set()
    for position, offset in accesses:
        if position is not None:
            entry, _ = builder.split(position, *offset)
            entries.add((position, frozenset(entry.terms.items()), entry.constant))
    return Counter(position for position, *_ in entries)


@dataclass
class _Step:
    """A part of the old program that happens entirely or not at all, in the order of these attributes.

    Attributes:
        effects: The statements that change memory.
        fetched: A read of memory.
        started: The carries that get their initial values.
        updated: The carries that get their next values.
        reset: A counter that becomes zero.
        advanced: A counter that grows by one.
        test: The statement whose condition, or whose counter and trip count, decides what comes next.
        then: The number of the next step.
        otherwise: The number of the next step if the test fails.
    """

    effects: list[Write | Update] = field(default_factory=list)
    fetched: Value | None = None
    started: Sequence[Carry] = ()
    updated: Sequence[Carry] = ()
    reset: Value | None = None
    advanced: Value | None = None
    test: Loop | When | While | None = None
    then: int = 0
    otherwise: int = 0


def _cut(statements: Sequence[Statement], steps: list[_Step]) -> None:
    """Adds the statements to the last step, and to as many new ones as it takes."""

    def start_step() -> _Step:
        steps[-1].then = len(steps)
        steps.append(_Step())
        return steps[-1]

    for each in statements:
        if isinstance(each, Write | Update):
            steps[-1].effects.append(each)
        elif isinstance(each, Fetch):
            steps[-1].fetched = each.value
            start_step()
        elif isinstance(each, Loop | When | While):
            counter = each.counter if isinstance(each, Loop) else None
            steps[-1].started, steps[-1].reset = each.carries, counter
            number, head = len(steps), steps[-1] if isinstance(each, When) else start_step()
            head.test = each
            start_step()
            _cut(each.body, steps)
            last = steps[-1]
            last.updated, last.advanced, head.otherwise = each.carries, counter, len(steps)
            start_step()
            if not isinstance(each, When):
                last.then = number


class _Stepping(PagedBuilder):
    """Builds one while loop that has a condition for each step.

    Attributes:
        batch: The number of rows.
        member: The row's position in the batch.
        state: The present value of each old variable or read, and of `_NEXT` and `_RUNS`.
    """

    def __init__(self, source: Kernel, pagings: Mapping[int, Paging], batch: int) -> None:
        super().__init__(source, pagings)
        index = index_type(self.old.rows)
        self.batch, self.member = batch, self.add(Coordinate(index, 1, batch))
        self.row = self.apply("add", self.load(FIRST_ROW, Buffer(index, (1,)), self.literal(0, _INT)), self.member)
        self.state: dict[Value, Value] = {}

    def component(self, name: Hashable, buffer: Buffer, step: Column) -> Value:
        indices = self.literal(step.before, _INT), self.row, self.literal(step.after, _INT)
        return self.load(name, Buffer(buffer.dtype, (buffer.size,)), self.offset(indices, buffer.shape))

    def build(self) -> Kernel:
        _cut(self.old.statements, steps := [_Step()])
        steps[-1].then = len(steps)
        variables = enumerate(self.old.steps)
        types = {_NEXT: _INT} | {i: step.dtype for i, step in variables if isinstance(step, Variable | Read)}
        places = self._places(types)
        reads = {key: self.add(Read(types[key], *place, len(self.steps))) for key, place in places.items()}
        initial = reads | {_RUNS: self.literal(True, bool)}
        carried = {key: self.variable(self.dtype(value)) for key, value in initial.items()}
        self.state = dict(carried)
        body = tuple(self._step(number, step) for number, step in enumerate(steps))
        self.state[_RUNS] = self.all_of([self.state[_RUNS], self.by("lt", self.state[_NEXT], len(steps))])
        loop = While(
            carried[_RUNS], body, tuple(Carry(carried[key], initial[key], self.state[key]) for key in carried)
        )
        is_complete = self.by("eq", carried[_NEXT], len(steps))
        carried[_NEXT] = self.where(is_complete, self.literal(0, _INT), carried[_NEXT])
        saves = (Write(*place, carried[key]) for key, place in places.items())
        statements: list[Statement] = [*map(Fetch, reads.values()), loop, *saves]
        statements.append(When(is_complete, (self.completion(),)))
        return self.finished(self.batch, statements, None if self.old.guard is None else self.copy(self.old.guard))

    def _places(self, types: Mapping[Value, np.dtype]) -> dict[Value, tuple[Memory, Value]]:
        """Where each variable is saved. Those of one type share an array."""
        places = {}
        for dtype in dict.fromkeys(types.values()):
            own = [key for key in types if types[key] == dtype]
            memory = self.output(Saved(dtype.name), Buffer(dtype, (self.batch * len(own),)))
            for i, key in enumerate(own):
                places[key] = memory, self.offset([self.member, self.literal(i, _INT)], (self.batch, len(own)))
        return places

    def _lasting(self, memory: Memory, offset: Value) -> tuple[Memory, Value]:
        """Moves a place in scratch memory into an output, which lasts from round to round."""
        if memory.space != "scratch":
            return memory, offset
        buffer = self.old.buffer(memory)
        saved = self.output(Saved(memory), Buffer(buffer.dtype, (self.batch * buffer.size,)))
        moved = self.offset([self.member, offset], (self.batch, buffer.size))
        is_inside = self.all_of([self.by("ge", offset, 0), self.by("lt", offset, buffer.size)])
        return saved, self.where(is_inside, moved, self.like(-1, moved))

    def _step(self, number: int, step: _Step) -> Statement:
        self.new = dict(self.state)
        requests, is_complete = self._checks(step)
        effects: list[Statement] = []
        for each in map(self.effect, step.effects):
            assert isinstance(each, Write | Update)
            memory, offset = self._lasting(each.memory, each.offset)
            effects.append(each._replace(memory=memory, offset=offset))
        changes = self._changes(step)
        if step.fetched is not None and isinstance(old := self.old.steps[step.fetched], Read):
            place = self._lasting(old.memory, self.copy(old.offset))
            changes[step.fetched] = self.add(Read(old.dtype, *place, len(self.steps)))
            effects.append(Fetch(changes[step.fetched]))
        inner = tuple(Carry(self.variable(self.dtype(new)), self.state[key], new) for key, new in changes.items())
        changes = {key: carry.variable for key, carry in zip(changes, inner)} | {_RUNS: is_complete}
        outer = tuple(Carry(self.variable(self.dtype(new)), self.state[key], new) for key, new in changes.items())
        is_due = self.all_of([self.state[_RUNS], self.by("eq", self.state[_NEXT], number)])
        self.state |= {key: carry.variable for key, carry in zip(changes, outer)}
        return When(is_due, (*requests, When(is_complete, tuple(effects), inner)), outer)

    def _changes(self, step: _Step) -> dict[Value, Value]:
        """The values that variables have after a step."""
        changes = {carry.variable: self.copy(carry.initial) for carry in step.started}
        for variable, _, update, how in step.updated:
            new = self.copy(update)
            changes[variable] = self.apply(COMBINERS[how], self.state[variable], new) if how else new
        if step.reset is not None:
            changes[step.reset] = self.like(0, self.state[step.reset])
        if step.advanced is not None:
            changes[step.advanced] = self.by("add", self.state[step.advanced], 1)
        changes[_NEXT] = self.literal(step.then, _INT)
        if step.test:
            holds = self.copy(_control(step.test))
            if isinstance(step.test, Loop):
                holds = self.apply("lt", self.state[step.test.counter], holds)
            changes[_NEXT] = self.where(holds, changes[_NEXT], self.literal(step.otherwise, _INT))
        return changes

    def _checks(self, step: _Step) -> tuple[list[Statement], Value]:
        """The statements that ask for a step's missing pages, and whether there are none."""
        values = [value for each in step.effects for value in (each.offset, each.value)]
        values += [*(carry.initial for carry in step.started), *(carry.update for carry in step.updated)]
        values += operands_of(self.old.steps[step.fetched]) if step.fetched is not None else ()
        values += [_control(step.test)] if step.test else []
        accesses = [(self.table_of(load), self.operands(load)[0]) for load in self.paged_loads(values)]
        accesses += [(self.grid_of(each), self.offsets.unmasked(each.offset)) for each in step.effects]
        requests, held = {}, []
        for position, offset in accesses:
            if position is not None:
                place, before = self.place(position, offset), map(self.place_of_load, self.paged_loads([offset]))
                is_missing = self.all_of(
                    [*(each.is_held for each in before if each), self.apply("not", place.is_held)]
                )
                requests[position, place.page] = When(is_missing, (self.request(position, place.page),))
                held.append(place.is_held)
        return list(requests.values()), self.all_of(held)


def _control(statement: Loop | When | While) -> Value:
    return statement.stop if isinstance(statement, Loop) else statement.condition
