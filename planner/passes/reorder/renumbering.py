"""Tells whether a loop nest would notice if the particles were given other numbers.

A cell table or a neighbour list holds the numbers of particles. If the particles are sorted, and those numbers are
changed to match, then `pos[listed]` reads the same values as before, from entries that are close together.

The first and the last particle keep their numbers, and so does every value that is not a particle's number. So a
marker for "no particle", such as -1 or the number of particles, stays what it is, and reads the same entry when it
is wrapped or clamped.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from planner.ir.tensor import category
from planner.kernel.nest import LoopNest
from planner.kernel.program import (
    Apply,
    Carry,
    Column,
    Literal,
    Load,
    Loop,
    Memory,
    Read,
    Statement,
    Update,
    Value,
    When,
    While,
    Write,
    operands_of,
)


def is_kept(value: int, count: int) -> bool:
    """Whether a constant means the same however `count` particles are numbered, also after an index is wrapped."""
    return value in (-1, 0) or value >= count - 1 or value <= -count


class Renumbered(NamedTuple):
    """What else must change if a nest gets new numbers in some of its inputs.

    Attributes:
        tables: The positions of the inputs, tables or grids, that must have their rows sorted.
        outputs: The positions of the outputs that then hold new numbers.
    """

    tables: frozenset[int]
    outputs: frozenset[int]


class _Address(NamedTuple):
    """The value `number * width + component`, or a negative one that stands for no entry."""

    width: int
    component: int


# A particle's number, or a value that `is_kept`. It is also an address in a table of width 1.
_NUMBER = _Address(1, 0)
# Such a number plus the number of particles. It may only replace a negative number.
_WRAPPED = _Address(0, 0)


class _Noticed(Exception):
    """The kernel does something that depends on how the particles are numbered."""


def renumbered(nest: LoopNest, inputs: Collection[int]) -> Renumbered | None:
    """What follows if the inputs at these positions hold new numbers. `None` if a result might change."""
    try:
        return _Analysis(nest, inputs).result()
    except _Noticed:
        return None


class _Analysis:
    """Follows the numbers through a kernel.

    Attributes:
        kinds: What each value that depends on the numbering is.
    """

    def __init__(self, nest: LoopNest, inputs: Collection[int]) -> None:
        self.nest, self.inputs, self.program = nest, inputs, nest.kernel.program
        self.kinds: dict[Value, _Address] = {}
        self.statements = list(_nested(self.program.statements))
        self.carries = [
            c for each in self.statements if isinstance(each, Loop | When | While) for c in each.carries
        ]

    def result(self) -> Renumbered:
        known = -1
        while known < len(self.kinds):
            known = len(self.kinds)
            for value in range(len(self.program.steps)):
                if kind := self._kind(value):
                    self.kinds[value] = kind
            self.kinds |= {c.variable: _NUMBER for c in self.carries if {c.initial, c.update} & self.kinds.keys()}
        for carry in self.carries:
            self._check_carry(carry)
        for value, step in enumerate(self.program.steps):
            if isinstance(step, Apply) and not self.kinds.keys().isdisjoint(step.operands):
                self._check(step, value)
        _require(not any(isinstance(each, Loop) and each.stop in self.kinds for each in self.statements))
        return Renumbered(self._tables(), self._outputs())

    def _constant(self, value: Value) -> int | None:
        step = self.program.steps[value]
        return int(step.value) if isinstance(step, Literal) and category(step.dtype) in ("int", "uint") else None

    def _is_number(self, value: Value) -> bool:
        constant = self._constant(value)
        return self.kinds.get(value) == _NUMBER or (constant is not None and is_kept(constant, self.nest.rows))

    def _kind(self, value: Value) -> _Address | None:
        """What the value would be if its step is one that `_check` accepts."""
        step = self.program.steps[value]
        if isinstance(step, Load | Column):
            return _NUMBER if self.nest.kernel.operands[step.operand] in self.inputs else None
        if isinstance(step, Read) and step.memory.space == "operands":
            return _NUMBER if self.nest.kernel.operands[step.memory.number] in self.inputs else None
        own = [self.kinds[each] for each in operands_of(step) if each in self.kinds]
        if not isinstance(step, Apply) or not own or step.dtype == bool:
            return None
        constant = self._constant(step.operands[-1]) or 0
        if step.function == "mul":
            return _Address(constant, 0)
        if step.function == "add":
            return _WRAPPED if own[0] == _NUMBER else own[0]._replace(component=own[0].component + constant)
        return own[0]

    def _check(self, step: Apply, value: Value) -> None:
        count, operands, kinds = self.nest.rows, step.operands, self.kinds
        constants = [own for each in operands if (own := self._constant(each)) is not None]
        if step.function == "select_n":
            self._check_choice(step, kinds.get(value, _NUMBER))
        elif step.function in ("mul", "add"):
            _require(operands[0] in kinds and len(constants) == 1)
            kind, (constant,) = kinds[operands[0]], constants
            if step.function == "mul":
                _require(kind == _NUMBER and constant > 1)
            else:
                _require(constant == count if kind == _NUMBER else 0 <= kind.component + constant < kind.width)
        elif step.function == "convert_element_type":
            _require(category(step.dtype) == "int" and step.dtype.itemsize >= 4 and kinds[value] != _WRAPPED)
            _require(step.dtype.itemsize >= self.program.steps[operands[0]].dtype.itemsize or count < 2**31)
        else:
            _require(all(kinds.get(each, _NUMBER) == _NUMBER for each in operands))
            if step.function in ("eq", "ne"):
                _require(all(map(self._is_number, operands)))
            else:
                # These tell all the numbers that change from the constants, but not from each other.
                _require(step.function in ("lt", "le", "gt", "ge", "min", "max", "clamp"))
                _require(len(constants) == len(operands) - 1 and all(is_kept(each, count) for each in constants))
                _require(step.function != "clamp" or operands[1] in kinds)

    def _check_choice(self, step: Apply, kind: _Address) -> None:
        test, *cases = step.operands
        _require(test not in self.kinds)
        if len(cases) == 2 and self.kinds.get(cases[1]) == _WRAPPED:
            is_negative, wrapped = self.program.steps[test], self.program.steps[cases[1]]
            _require(self.kinds.get(cases[0]) == _NUMBER and operands_of(wrapped)[0] == cases[0])
            _require(isinstance(is_negative, Apply) and is_negative.function == "lt")
            number, zero = operands_of(is_negative)
            _require(number == cases[0] and self._constant(zero) == 0)
        elif kind == _NUMBER:
            _require(all(map(self._is_number, cases)))
        else:
            _require(kind != _WRAPPED and all(self.kinds.get(x) == kind or self._constant(x) == -1 for x in cases))

    def _check_carry(self, carry: Carry) -> None:
        if carry.variable in self.kinds:
            _require(not carry.how and self._is_number(carry.initial) and self._is_number(carry.update))

    def _tables(self) -> frozenset[int]:
        """The inputs that are reached by number. They must be reached in no other way."""
        nest, program, names = self.nest, self.program, self.nest.kernel.operands
        accesses = [(names[step.operand], step.offset) for step in program.steps if isinstance(step, Load)]
        accesses += [
            (self._input_of(step.memory), step.offset) for step in program.steps if isinstance(step, Read)
        ]
        accesses += [(self._input_of(each.memory), each.offset) for each in self._writes()]
        for number, paint in enumerate(program.paints):
            accesses += [(self._input_of(Memory("paints", number)), offset) for offset in paint.offsets]
        tables = {name for name, offset in accesses if offset in self.kinds}
        found = set()
        for name in tables:
            if not isinstance(name, int) or name < nest.row_inputs or nest.inputs[name].shape[:1] != (nest.rows,):
                raise _Noticed
            widths = {self.kinds.get(offset, _WRAPPED).width for other, offset in accesses if other == name}
            _require(widths == {nest.inputs[name].size // nest.rows})
            found.add(name)
        return frozenset(found)

    def _input_of(self, memory: Memory) -> object:
        """The position of the input that this memory is, if it is one."""
        kernel = self.nest.kernel
        if memory.space == "paints":
            return kernel.paints[memory.number] + len(self.nest.inputs) - len(self.nest.outputs)  # type: ignore[operator]
        return kernel.operands[memory.number] if memory.space == "operands" else None

    def _writes(self) -> list[Write | Update]:
        return [each for each in self.statements if isinstance(each, Write | Update)]

    def _outputs(self) -> frozenset[int]:
        """The row outputs that get numbers. They must get nothing else."""
        program, names = self.program, self.nest.kernel.stores
        written = {name: list(store.values) for name, store in zip(names, program.stores)}
        _require(not any(value in self.kinds for paint in program.paints for value in paint.values))
        read_back = {step.memory for step in program.steps if isinstance(step, Read)}
        for each in self._writes():
            is_plain = each.memory not in read_back and (isinstance(each, Write) or each.how == "set")
            if each.memory.space == "outputs":
                own = written.setdefault(names[len(program.stores) + each.memory.number], [])
                own.append(each.value if is_plain else -1)
            _require(each.value not in self.kinds or (is_plain and each.memory.space == "outputs"))
        numbered = {name: own for name, own in written.items() if not self.kinds.keys().isdisjoint(own)}
        _require(all(value >= 0 and self._is_number(value) for own in numbered.values() for value in own))
        return frozenset(name for name in numbered if isinstance(name, int))


def _nested(statements: Sequence[Statement]) -> Iterator[Statement]:
    for each in statements:
        yield each
        if isinstance(each, Loop | When | While):
            yield from _nested(each.body)


def _require(condition: bool) -> None:
    if not condition:
        raise _Noticed
