"""Carries out `Update` statements: at once in memory that one thread owns, and through a log in shared grids."""

from __future__ import annotations

from typing import Any

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.reductions import Reduction, Slot
from autopm.backend.targets.llvm.strided import Access
from autopm.backend.targets.llvm.vectors import compressed, count_set, each_set_lane, spilled
from planner.kernel.program import Paint, index_type


def update_one(code: Code, pointer: str, dtype: Any, how: str, offset: Vec, number: Number) -> None:
    cell = Access(code, pointer, dtype, offset)
    cell.write(number if how == "set" else Reduction(code, how, dtype).combined(cell.read(None), number), None)


def update_lanes(code: Code, pointer: str, dtype: Any, how: str, offsets: Vec, number: Number, mask: Vec) -> None:
    """Updates a cell for each lane of the mask. Lanes may share a cell, so they take turns."""
    if offsets.lanes == 1:
        with code.when(code.lane(mask)):
            update_one(code, pointer, dtype, how, offsets, number)
        return
    offset_in, *parts_in = (
        spilled(code, x) for x in (offsets, *(numbers.to_memory(code, x, dtype) for x in number))
    )
    with each_set_lane(code, mask) as (lane, _, _):
        own = tuple(numbers.from_memory(code, part_in(lane), dtype) for part_in in parts_in)
        update_one(code, pointer, dtype, how, offset_in(lane), own)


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
            wait_for_turn(code, "%turn", "%task")
            with code.count(0, "%count") as entry:
                offset, *parts = (
                    code.vector(kind, code.emit(f"load {kind}, ptr {place}"))
                    for kind, place in zip(self._elements, self._places(code, "%memory", entry))
                )
                number = tuple(numbers.from_memory(code, part, dtype) for part in parts)
                update_one(code, "%grid", dtype, self.paint.how, offset, number)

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


def wait_for_turn(code: Code, turn: str, task: str) -> None:
    def is_early() -> str:
        return code.emit(f"icmp ne i64 {code.emit(f'load atomic i64, ptr {turn} acquire, align 8')}, {task}")

    with code.repeat([], is_early):
        code.call("i32", "sched_yield")
