"""Paints one vector of rows on a CPU.

Offsets and values are computed in vectors and spilled to the stack. Rows may hit the same cell, so they are then
painted one after another. Their order is fixed, so each cell gets its terms in the same order on every run.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from autopm.backend.targets.llvm import adjacency, arithmetic, numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.memory import CELLS_PER_PREFETCH, RowMemory
from autopm.backend.targets.llvm.vectors import each_set_lane, interleaved, lane_bits, splat
from planner.ir.ops import COMBINERS
from planner.kernel.program import Paint

# A row with more corners than this paints them in a loop, which keeps the code small.
MAX_UNROLLED_CORNERS = 64
# A vector of rows is painted without a loop over its lanes if that takes no more updates than this.
MAX_UNROLLED_UPDATES = 64
# This many other rows are painted between one row and the next, if they paint pairs of cells.
ROWS_BETWEEN = 3


def paint_rows(
    body: RowMemory, grid: str, paint: Paint, is_new: Vec | None, cells: tuple[str, str] | None
) -> None:
    """Combines the values of the body's rows into the grid.

    Args:
        body: The vector of rows.
        grid: The pointer to the grid.
        paint: What to paint.
        is_new: Which lanes to paint, or `None` for all.
        cells: The start and the length of the run of cells that may be written, or `None` for the whole grid.
    """
    code, dtype = body.code, paint.buffer.dtype
    groups = _corner_groups(body, paint)
    corners = [corner for group in groups for corner in group]
    offsets = {corner: body.value(paint.offsets[corner])[0] for corner in corners}
    values = {
        corner: [numbers.to_memory(code, part, dtype) for part in body.value(paint.values[corner])]
        for corner in corners
    }
    is_inside = {corner: _is_inside(code, offsets[corner], paint.buffer.size, cells) for corner in corners}
    is_wanted = _fold(code, "or", [*is_inside.values()])
    if is_new is not None:
        is_wanted = code.op("and", is_wanted, is_new)

    # A regular row has all its corners inside and its pairs adjacent, so it needs no further test.
    has_fast_path = body.lanes > 1 and len(corners) <= MAX_UNROLLED_CORNERS
    if has_fast_path:
        adjacent = [
            code.op("icmp eq", code.op("add", offsets[group[0]], 1), offsets[group[1]])
            for group in groups
            if len(group) == 2
        ]
        is_regular = _fold(code, "and", [*is_inside.values(), *adjacent])
        regular_bits = lane_bits(code, is_regular)
        group_offsets = _spill(code, [offsets[group[0]] for group in groups])
        group_values = [
            [_spill(code, [interleaved(code, part)]) for part in zip(*(values[corner] for corner in group))]
            for group in groups
        ]
        ahead = body.prefetch_distance(paint.buffer, paint.offsets)

    def paint_regular(lane: str, number: int = 0) -> None:
        """Unrolled code passes the lane's `number` too, so that only some lanes prefetch."""
        for at, group in enumerate(groups):
            offset = _reload(code, group_offsets, code.emit(f"add i64 {lane}, {at * body.lanes}"))
            start = code.emit(f"mul i64 {lane}, {len(group)}")
            if number * len(group) % CELLS_PER_PREFETCH == 0:
                body.prefetch(paint.buffer, body.address(grid, dtype, offset), ahead)
            _update(body, grid, paint, offset, [_reload(code, x, start, len(group)) for x in group_values[at]])

    def paint_irregular(lane: str) -> None:
        with code.count(0, len(corners)) as corner:
            index = code.emit(f"add i64 {lane}, {code.emit(f'mul i64 {corner}, {body.lanes}')}")
            offset = _reload(code, corner_offsets, index)
            with code.when(code.lane(code.op("icmp sge", offset, 0))):
                _update(body, grid, paint, offset, [_reload(code, part, index) for part in corner_values])

    order = _lane_order(body.lanes) if has_fast_path and len(groups) < len(corners) else range(body.lanes)
    needs_loop = "true"
    if (
        order != range(body.lanes)
        and body.lanes * len(groups) <= MAX_UNROLLED_UPDATES
        and body.program.guard is None
    ):
        are_all_regular = code.reduced("and", code.op("and", is_wanted, is_regular))
        needs_loop = code.emit(f"xor i1 {are_all_regular}, true")
        with code.when(are_all_regular):
            for number in order:
                paint_regular(str(number), number)
    with code.when(needs_loop):
        # These spills are made only here, since most vectors do not need them.
        dropped = offsets[corners[0]].constant(-1)
        corner_offsets = _spill(code, [code.select(is_inside[each], offsets[each], dropped) for each in corners])
        corner_values = [_spill(code, part) for part in zip(*values.values())]
        with each_set_lane(code, code.shuffle(is_wanted, None, order)) as (turn, _, _):
            lane = turn if order == range(body.lanes) else _entry(code, order, turn)
            if has_fast_path:
                is_fast = code.emit(f"trunc i64 {code.emit(f'lshr i64 {regular_bits}, {lane}')} to i1")
                with code.when(is_fast):
                    paint_regular(lane)
                with code.when(code.emit(f"xor i1 {is_fast}, true")):
                    paint_irregular(lane)
            else:
                paint_irregular(lane)


def _lane_order(lanes: int) -> Sequence[int]:
    """The order in which to paint rows that update pairs of cells, such as 0, 4, 8, 12, 1, 5, … for 16 lanes.

    Neighbouring rows often update overlapping pairs. A CPU cannot forward half of a store to a load, so the load
    waits until the store has reached the cache. In this order other rows are painted meanwhile.
    """
    step = lanes // (ROWS_BETWEEN + 1)
    return [lane for first in range(step) for lane in range(first, lanes, step)] if step > 1 else range(lanes)


def _entry(code: Code, order: Sequence[int], position: str) -> str:
    """`order[position]`, for at most 16 numbers below 16, which fit in one word."""
    word = sum(number << 4 * at for at, number in enumerate(order))
    shifted = code.emit(f"lshr i64 {word}, {code.emit(f'shl i64 {position}, 2')}")
    return code.emit(f"and i64 {shifted}, 15")


def _corner_groups(body: RowMemory, paint: Paint) -> list[tuple[int, ...]]:
    """The numbers of the paint's corners, in the order of painting, with usually adjacent ones in pairs."""
    corner_at = {offset: corner for corner, offset in enumerate(paint.offsets)}
    if len(corner_at) < len(paint.offsets) or numbers.parts(paint.buffer.dtype) > 1:
        return [(corner,) for corner in range(len(paint.offsets))]
    return [tuple(corner_at[each] for each in group) for group in adjacency.paired(body.program, paint.offsets)]


def _is_inside(code: Code, offsets: Vec, size: int, cells: tuple[str, str] | None) -> Vec:
    if cells is None:
        return code.op("icmp ult", offsets, size)
    start, length = (splat(code, each, offsets) for each in cells)
    return code.op("icmp ult", code.op("sub", offsets, start), length)


def _fold(code: Code, instruction: str, vectors: Sequence[Vec]) -> Vec:
    return functools.reduce(functools.partial(code.op, instruction), vectors)


def _spill(code: Code, vectors: Sequence[Vec]) -> tuple[str, str]:
    """Stores the vectors on the stack, one after another. Returns the pointer and the type of their elements."""
    element, lanes = vectors[0].element, vectors[0].lanes
    pointer = code.stack(f"[{len(vectors) * lanes} x {element}]")
    for i, vector in enumerate(vectors):
        code.do(f"store {vector}, ptr {code.at(element, pointer, i * lanes)}")
    return pointer, element


def _reload(code: Code, spilled: tuple[str, str], index: str, lanes: int = 1) -> Vec:
    pointer, element = spilled
    return Vec(code.emit(f"load <{lanes} x {element}>, ptr {code.at(element, pointer, index)}"), element, lanes)


def _update(body: RowMemory, grid: str, paint: Paint, offset: Vec, parts: Sequence[Vec]) -> None:
    """Combines a number into the cell at this offset. If it has two lanes, the second goes into the next cell."""
    code, dtype, align = body.code, paint.buffer.dtype, numbers.alignment(paint.buffer.dtype)
    places = [body.address(grid, dtype, offset, part) for part in range(len(parts))]
    if paint.how != "set":
        old = [
            x._replace(name=code.emit(f"load {x.type}, ptr {at}, align {align}")) for at, x in zip(places, parts)
        ]
        terms = (tuple(numbers.from_memory(code, part, dtype) for part in each) for each in (old, parts))
        combined = arithmetic.basic(code, COMBINERS[paint.how], dtype, *terms)
        parts = [numbers.to_memory(code, part, dtype) for part in combined]
    for place, part in zip(places, parts):
        code.do(f"store {part}, ptr {place}, align {align}")
