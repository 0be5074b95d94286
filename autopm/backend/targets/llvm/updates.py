"""Carries out `Update` statements: at once in memory that one thread owns, and through a log in shared grids."""

from __future__ import annotations

from typing import Any

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.reductions import Reduction
from autopm.backend.targets.llvm.strided import Access, StridedAccess
from autopm.backend.targets.llvm.vectors import compressed, count_set, each_set_lane, offsets_of, spilled, splat
from planner.ir.tensor import category
from planner.kernel.program import Paint, index_type


def _update(cells: Access, how: str, number: Number, mask: Vec | None = None) -> None:
    if how != "set":
        number = Reduction(cells.code, how, cells.dtype).combined(cells.read(mask), number)
    cells.write(number, mask)


def update_lanes(code: Code, pointer: str, dtype: Any, how: str, offsets: Vec, number: Number, mask: Vec) -> None:
    """Updates a cell for each lane of the mask. Lanes may share a cell, so they take turns."""
    if offsets.lanes == 1:
        with code.when(code.lane(mask)):
            _update(Access(code, pointer, dtype, offsets), how, number)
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
        _update(StridedAccess(code, start, dtype, range(offsets.lanes)), how, own, is_filled)
    with code.when(are_apart):
        offset_in, *parts_in = (spilled(code, x) for x in (offsets, *parts))
        with each_set_lane(code, mask) as (lane, _, _):
            own = tuple(numbers.from_memory(code, part_in(lane), dtype) for part_in in parts_in)
            _update(Access(code, pointer, dtype, offset_in(lane)), how, own)


class Log:
    """One thread's list of the updates that it has yet to make in a shared grid.

    Args:
        paint: The grid.
        name: The name of the function that replays the log.
        capacity: The number of entries at which it is replayed.
    """

    # A whole vector is stored behind the last entry.
    _SLACK = 64

    def __init__(self, paint: Paint, name: str, capacity: int) -> None:
        self.paint, self.name, self.capacity = paint, name, capacity
        dtype = paint.buffer.dtype
        # Only rounding makes the order matter. For other logs, the word `turn` is only a lock.
        self.is_ordered = paint.how in ("sum", "prod") and category(dtype) in ("float", "complex")
        # An entry has an offset and the parts of a value. Each has an array of its own.
        self._elements = [numbers.element(index_type(paint.buffer.size))]
        self._elements += [numbers.stored_element(dtype)] * numbers.parts(dtype)
        self._offset_bytes = (capacity + self._SLACK) * index_type(paint.buffer.size).itemsize
        self._part_bytes = (capacity + self._SLACK) * numbers.alignment(dtype)
        self.bytes = self._offset_bytes + self._part_bytes * numbers.parts(dtype)

    def _places(self, code: Code, memory: str, entry: str) -> list[str]:
        starts = [0, self._offset_bytes, self._offset_bytes + self._part_bytes]
        return [code.at(kind, code.at("i8", memory, start), entry) for kind, start in zip(self._elements, starts)]

    def define(self, code: Code) -> None:
        """Defines `name(grid, memory, count, turn, task)`, which waits for the task's turn and replays the log."""
        dtype, parameters = (
            self.paint.buffer.dtype,
            "ptr noalias %grid, ptr %memory, i64 %count, ptr %turn, i64 %task",
        )
        with code.function(f"internal void @{self.name}({parameters}) noinline"):
            with code.repeat([], lambda: self._must_wait(code)):
                code.call("i32", "sched_yield")
            with code.count(0, "%count") as entry:
                offset, *parts = (
                    code.vector(kind, code.emit(f"load {kind}, ptr {place}"))
                    for kind, place in zip(self._elements, self._places(code, "%memory", entry))
                )
                number = tuple(numbers.from_memory(code, part, dtype) for part in parts)
                _update(Access(code, "%grid", dtype, offset), self.paint.how, number)
            if not self.is_ordered:
                code.do("store atomic i64 0, ptr %turn release, align 8")

    def _must_wait(self, code: Code) -> str:
        if self.is_ordered:
            return code.emit(f"icmp ne i64 {code.emit('load atomic i64, ptr %turn acquire, align 8')}, %task")
        return code.emit(f"icmp ne i64 {code.emit('atomicrmw xchg ptr %turn, i64 1 acquire')}, 0")

    def open(self, code: Code, grid: str, memory: str, turn: str, task: str) -> None:
        """Starts an empty log in `memory`, inside the function that is being written."""
        self._code, self._grid, self._memory, self._turn, self._task = code, grid, memory, turn, task
        self._count = Slot(code, (Vec("zeroinitializer", "i64", 1),))

    def append(self, offsets: Vec, number: Number, mask: Vec) -> None:
        code, (count,) = self._code, self._count.load()
        vectors = [resized(code, offsets, self._elements[0])]
        vectors += [numbers.to_memory(code, part, self.paint.buffer.dtype) for part in number]
        for vector, place in zip(vectors, self._places(code, self._memory, code.lane(count))):
            code.do(f"store {compressed(code, vector, mask)}, ptr {place}, align 1")
        count = code.op("add", count, code.vector("i64", count_set(code, mask)))
        self._count.store((count,))
        with code.when(code.lane(code.op("icmp uge", count, self.capacity)), is_rare=True):
            self.replay()

    def replay(self) -> None:
        code, (count,) = self._code, self._count.load()
        arguments = (
            f"ptr {self._grid}, ptr {self._memory}, i64 {code.lane(count)}, ptr {self._turn}, i64 {self._task}"
        )
        code.do(f"call void @{self.name}({arguments})")
        self._count.store((count.constant(0),))


def resized(code: Code, offsets: Vec, element: str) -> Vec:
    """Offsets that are not negative, as integers of another width."""
    return code.cast("zext" if int(element[1:]) > int(offsets.element[1:]) else "trunc", offsets, element)
