"""How a program with loops loads from its tables, when each lane has an offset of its own.

The components of an entry, such as `pos[3 * j + c]`, are read with one load for each lane, and then transposed.
Where the lanes' entries seem to follow one another, they are all read at once. That is only a guess, which ignores
wrapping and clamping. The generated code checks it, so a wrong guess costs time and nothing else.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from autopm.backend.targets.llvm import numbers, small_tables
from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.strided import MAX_STRIDE
from autopm.backend.targets.llvm.vectors import concatenated, offsets_of
from planner.ir.ordering import operands_first
from planner.kernel.offsets import walk
from planner.kernel.program import (
    Apply,
    Buffer,
    Coordinate,
    KernelProgram,
    Literal,
    Load,
    Value,
    When,
    operands_of,
)
from planner.sharding.layout import ceil_div

# The most components that one load reads for a lane.
MAX_COMPONENTS = 4
# These usually leave their one operand that differs between lanes as it is, or move all its lanes alike.
_IGNORED = ("convert_element_type", "clamp", "min", "max", "rem", "and")


class Entry(NamedTuple):
    """Loads from one operand at nearby offsets, which are either all in range or all out of range.

    Attributes:
        start: The lowest of the offsets.
        loads: Each load, with its distance from `start`.
    """

    start: Value
    loads: dict[Load, int]


def split_constant(program: KernelProgram, offset: Value) -> tuple[Value, int]:
    """Writes an offset as a value plus a constant."""
    step = program.steps[offset]
    if isinstance(step, Apply) and step.function == "add":
        for base, other in (step.operands, step.operands[::-1]):
            if isinstance(constant := program.steps[other], Literal):
                return base, int(constant.value)
    return offset, 0


def known_factor(program: KernelProgram, value: Value, depth: int = 6) -> int:
    """A number that divides this integer."""
    step = program.steps[value]
    if isinstance(step, Literal):
        return abs(int(step.value))
    if not depth or not isinstance(step, Apply) or step.function not in ("add", "sub", "mul", "select_n"):
        return 1
    factors = [known_factor(program, each, depth - 1) for each in step.operands[step.function == "select_n" :]]
    return math.prod(factors) if step.function == "mul" else math.gcd(*factors)


@functools.lru_cache(maxsize=1)
def entries(program: KernelProgram) -> dict[Load, Entry]:
    groups: dict[tuple[int, Value, int, int], list[tuple[int, Load]]] = {}
    for step in program.steps:
        if isinstance(step, Load):
            base, constant = split_constant(program, step.offset)
            block, place = divmod(
                constant, math.gcd(known_factor(program, base), program.operands[step.operand].size)
            )
            groups.setdefault((step.operand, base, block, place // MAX_COMPONENTS), []).append((constant, step))
    found: dict[Load, Entry] = {}
    for group in groups.values():
        lowest, first = min(group, key=lambda each: each[0])
        entry = Entry(first.offset, {load: constant - lowest for constant, load in group})
        found |= dict.fromkeys(entry.loads, entry)
    return found


def usual_stride(
    program: KernelProgram, offset: Value, counter: Value | None, lanes: int, uniform: Container[Value]
) -> int | None:
    """Guesses how much an offset grows from lane to lane. The lanes are those of a `counter`, or rows."""
    strides: dict[Value, int | None] = {}
    # What a condition carries, such as the place of a ghost's page, tends to change alike in all lanes or in none.
    conditions = (each for each in walk(program.statements) if isinstance(each, When))
    usually = {carry.variable: carry.initial for each in conditions for carry in each.carries}
    for value in operands_first(
        [offset], lambda each: () if each in uniform else operands_of(program.steps[each])
    ):
        step = program.steps[value]
        if value in uniform or usually.get(value, value) in uniform:
            strides[value] = 0
        elif value == counter or (isinstance(step, Coordinate) and step.stride == 1):
            strides[value] = 1
        elif isinstance(step, Apply):
            strides[value] = _stride_of(program, step, strides, lanes)
        else:
            strides[value] = 0 if isinstance(step, Load) and strides[step.offset] == 0 else None
    return strides[offset]


def _stride_of(program: KernelProgram, step: Apply, strides: Mapping[Value, int | None], lanes: int) -> int | None:
    operands = step.operands[step.function == "select_n" :]
    own = [stride for each in operands if (stride := strides[each]) is not None]
    if len(own) < len(operands):
        return None
    if not any(own):
        return None if strides[step.operands[0]] != 0 else 0
    if step.function in ("add", "sub"):
        return own[0] + own[1] if step.function == "add" else own[0] - own[1]
    varying = set(own) - {0}
    if step.function in (*_IGNORED, "select_n"):
        return varying.pop() if len(varying) == 1 else None
    constants = [x.value for each in operands if isinstance(x := program.steps[each], Literal)]
    if not constants or step.dtype.kind not in "iu":
        return None
    if step.function == "mul":
        return varying.pop() * int(constants[0])
    return 0 if step.function == "div" and own == [1, 0] and int(constants[0]) % lanes == 0 else None


class Table:
    """An operand whose elements are real numbers. Reading returns a vector for each component of the entries."""

    def __init__(self, code: Code, pointer: str, buffer: Buffer) -> None:
        self.code, self.pointer, self.buffer, self.size = code, pointer, buffer, buffer.size
        self.element, self.align = numbers.stored_element(buffer.dtype), buffer.dtype.itemsize

    def read(self, starts: Vec, components: int, stride: int | None, mask: Vec | None) -> Sequence[Vec]:
        """Reads `components` elements from each start. The starts usually grow by `stride`, if that is given."""
        code, lanes = self.code, starts.lanes
        if stride is None or not 0 <= stride <= MAX_STRIDE:
            return self._scattered(starts, components, mask)
        length = lanes * ceil_div(stride * (lanes - 1) + components, lanes) if stride else components
        if length > self.size:
            return self._scattered(starts, components, mask)
        first = self._at_most(code.shuffle(starts, None, [0]), self.size - length)
        whole = self._load(next(offsets_of(code, first)), length)
        picks = ([stride * lane + i for lane in range(lanes)] for i in range(components))
        found = Slot(code, tuple(code.shuffle(whole, None, own) for own in picks))
        steps = code.op("mul", Vec.counting(starts.element, lanes), stride)
        is_wrong = code.op("icmp ne", starts, code.op("add", code.spread(first, lanes), steps))
        with code.when(code.reduced("or", code.op("and", is_wrong, mask) if mask else is_wrong), is_rare=True):
            found.store(tuple(self._scattered(starts, components, mask)))
        return found.load()

    def _scattered(self, starts: Vec, components: int, mask: Vec | None) -> Sequence[Vec]:
        code, lanes, width = self.code, starts.lanes, 1 << (components - 1).bit_length()
        if components == 1 and small_tables.is_small(self.buffer, starts):
            return [small_tables.looked_up(code, self.pointer, self.buffer, self._at_most(starts, self.size - 1))]
        if mask is not None:  # idle lanes would miss the cache for nothing
            starts = code.select(mask, starts, starts.constant(0))
        if width == 1 or width > min(lanes, self.size):
            offsets = list(offsets_of(code, self._at_most(starts, self.size - components)))
            cells = [[self._load(code.emit(f"add i64 {at}, {i}"), 1) for at in offsets] for i in range(components)]
            return [code.vector(self.element, *map(code.lane, own)) for own in cells]
        inside = self._at_most(starts, self.size - width)
        columns = _transposed(code, [self._load(offset, width) for offset in offsets_of(code, inside)])
        if width == components:
            return columns
        # The table's last entry was read from one element earlier, so as not to run past the end.
        is_moved = code.op("icmp ne", starts, inside)
        return [code.select(is_moved, columns[i + 1], columns[i]) for i in range(components)]

    def _at_most(self, offsets: Vec, limit: int) -> Vec:
        """Negative offsets count as large."""
        largest = 2 ** int(offsets.element[1:]) - 1
        return self.code.intrinsic("umin", offsets, offsets.constant(min(limit, largest)))

    def _load(self, offset: str, length: int) -> Vec:
        place, kind = self.code.at(self.element, self.pointer, offset), Vec("", self.element, length)
        return kind._replace(name=self.code.emit(f"load {kind.type}, ptr {place}, align {self.align}"))


def _transposed(code: Code, rows: Sequence[Vec]) -> list[Vec]:
    """Takes a short vector for each lane, and returns a vector for each of their 2 or 4 components.

    Each shuffle stays within blocks as long as those short vectors, which is the kind that CPUs do fastest.
    """
    lanes, width = len(rows), rows[0].lanes
    joined = [concatenated(code, rows[i::width]) for i in range(width)]

    def mixed(a: Vec, b: Vec, pattern: Sequence[int]) -> Vec:
        picks = [block + at % width + at // width * lanes for block in range(0, lanes, width) for at in pattern]
        return code.shuffle(a, b, picks)

    if width == 2:
        return [mixed(joined[0], joined[1], pattern) for pattern in ((0, 2), (1, 3))]
    halves = [[mixed(joined[i], joined[i + 1], each) for i in (0, 2)] for each in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(a, b, pattern) for a, b in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
