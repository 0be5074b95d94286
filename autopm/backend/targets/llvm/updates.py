"""Groups `Update` statements, and carries them out in memory that one thread owns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from autopm.backend.targets.llvm import gathers, numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.reductions import Reduction
from autopm.backend.targets.llvm.strided import Access, StridedAccess
from autopm.backend.targets.llvm.vectors import compressed, count_set, each_set_lane, offsets_of, spilled, splat
from planner.kernel.program import Apply, KernelProgram, Literal, Statement, Update, Value

# The most updates in a group.
MAX_GROUP = 16


def update_groups(program: KernelProgram, statements: Sequence[Statement]) -> Iterator[list[Statement]]:
    """Yields the statements in order. The updates of one entry's components in a shared grid come together.

    Their offsets are consecutive, and are either all in range or all out of range.
    """
    group: list[Statement] = []
    for each in statements:
        if group and (len(group) == MAX_GROUP or not _is_next_component(program, group[-1], each)):
            yield group
            group = []
        group.append(each)
    if group:
        yield group


def _is_next_component(program: KernelProgram, first: Statement, second: Statement) -> bool:
    if not (isinstance(first, Update) and isinstance(second, Update)):
        return False
    if first.memory != second.memory or first.memory.space != "paints":
        return False
    (flags, base, constant), following = (_unmasked(program, each.offset) for each in (first, second))
    block = math.gcd(gathers.known_factor(program, base), program.buffer(first.memory).size)
    return following == (flags, base, constant + 1) and (constant + 1) % block != 0


def _unmasked(program: KernelProgram, offset: Value) -> tuple[list[tuple[Value, int]], Value, int]:
    """Writes an offset as `base + constant`, or a negative number if any of some flags picks that case."""
    flags = []
    while isinstance(step := program.steps[offset], Apply) and step.function == "select_n":
        flag, *cases = step.operands
        kept = [x for x in cases if not (isinstance(case := program.steps[x], Literal) and case.value < 0)]
        if len(cases) != 2 or len(kept) != 1:
            break
        flags.append((flag, cases.index(offset := kept[0])))
    return flags, *gathers.split_constant(program, offset)


def combine_into(cells: Access, how: str, number: Number, mask: Vec | None = None) -> None:
    if how != "set":
        number = Reduction(cells.code, how, cells.dtype).combined(cells.read(mask), number)
    cells.write(number, mask)


def update_lanes(code: Code, pointer: str, dtype: Any, how: str, offsets: Vec, number: Number, mask: Vec) -> None:
    """Updates a cell for each lane of the mask. Lanes may share a cell, so they take turns."""
    if offsets.lanes == 1:
        with code.when(code.lane(mask)):
            combine_into(Access(code, pointer, dtype, offsets), how, number)
        return

    # Often the active lanes have consecutive cells, as when a row lists its neighbours. One store does those.
    packed, counting = compressed(code, offsets, mask), Vec.counting(offsets.element, offsets.lanes)
    first = code.shuffle(packed, None, [0])
    is_filled = code.op("icmp slt", counting, splat(code, count_set(code, mask), counting))
    is_apart = code.op("icmp ne", packed, code.op("add", code.spread(first, offsets.lanes), counting))
    are_apart = code.reduced("or", code.op("and", is_apart, is_filled))
    parts = [numbers.to_memory(code, part, dtype) for part in number]
    with code.when(code.emit(f"xor i1 {are_apart}, true")):
        start = code.at(f"[{dtype.itemsize} x i8]", pointer, next(offsets_of(code, first)))
        own = tuple(numbers.from_memory(code, compressed(code, part, mask), dtype) for part in parts)
        combine_into(StridedAccess(code, start, dtype, range(offsets.lanes)), how, own, is_filled)
    with code.when(are_apart):
        offset_in, *parts_in = (spilled(code, x) for x in (offsets, *parts))
        with each_set_lane(code, mask) as (lane, _, _):
            own = tuple(numbers.from_memory(code, part_in(lane), dtype) for part_in in parts_in)
            combine_into(Access(code, pointer, dtype, offset_in(lane)), how, own)
