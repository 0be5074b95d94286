"""How a vector of rows reads and writes memory: its own columns, and gathers from grids.

Addresses have 64 bits. A load clamps its offset, so no index, however wild, reads out of bounds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from planner.kernel.program import Buffer, Column, KernelProgram, Load, Value

# Up to so many components a row are read and written as one vector, and shuffled.
INTERLEAVED = 8
# Particles walk along more rows of a grid at once than a CPU foresees, and it then loses track of their own
# arrays too. So it is told what lies this far on in both, if they are too large to be in its cache.
PREFETCH_BYTES, CACHED_CELLS, CACHE_LINE = 1024, 2**17, 64


class RowMemory(ABC):
    """The memory accesses of the `lanes` rows from number `first` on.

    `pointers` has the program's operands, then its results.
    """

    def __init__(
        self, code: Code, program: KernelProgram, pointers: Sequence[str], first: str, lanes: int
    ) -> None:
        self.code, self.program, self.first, self.lanes = code, program, first, lanes
        self.operands, results = pointers[: len(program.operands)], pointers[len(program.operands) :]
        self.stored, self.grids = results[: len(program.stores)], results[len(program.stores) :]
        # The values that have been computed. One that is the same for all these rows has one lane.
        self._values: dict[Value, Number] = {}
        self._loaded: dict[Load, Number] = {}
        self._starts: dict[tuple[str, int], str] = {}
        self._loads: dict[Value, list[Load]] = {}
        for step in program.steps:
            if isinstance(step, Load):
                self._loads.setdefault(step.offset, []).append(step)

    @abstractmethod
    def value(self, value: Value) -> Number:
        """Computes a value, with a lane for each row."""

    def rows(self, element: str = "i64", start: str | None = None) -> Vec:
        """The rows' numbers, or as many that count up from another `start`."""
        code = self.code
        first = code.cast("trunc", code.vector("i64", start or self.first), element)
        steps = Vec(f"<{', '.join(f'{element} {lane}' for lane in range(self.lanes))}>", element, self.lanes)
        return code.op("add", code.spread(first, self.lanes), steps)

    def _own(self, pointer: str, buffer: Buffer, before: int) -> tuple[str, Vec]:
        """Where the rows' components start, and the type of them all as one vector."""
        _, rows, after = buffer.shape
        count, element = after * numbers.parts(buffer.dtype), numbers.stored_element(buffer.dtype)
        if (pointer, before) not in self._starts:
            row = self.code.emit(f"add i64 {self.first}, {before * rows}")
            start = self._starts[pointer, before] = self.code.at(f"[{count} x {element}]", pointer, row)
            if count <= INTERLEAVED:
                self._prefetch(buffer, start, self.lanes * after * buffer.dtype.itemsize)
        return self._starts[pointer, before], Vec("poison", element, self.lanes * count)

    def _column(self, step: Column) -> Number:
        code, dtype, parts = self.code, step.dtype, numbers.parts(step.dtype)
        start, wide = self._own(self.operands[step.operand], self.program.operands[step.operand], step.before)
        count = wide.lanes // self.lanes
        if count > INTERLEAVED or self.lanes == 1:
            offsets = code.op("add", code.op("mul", self.rows("i32", "0"), count // parts), step.after)
            return self._gathered([(start, dtype)], offsets)[0]
        wide = wide._replace(name=code.emit(f"load {wide.type}, ptr {start}, align {numbers.alignment(dtype)}"))
        picked = (
            code.shuffle(wide, None, range(step.after * parts + part, wide.lanes, count)) for part in range(parts)
        )
        return tuple(numbers.from_memory(code, each, dtype) for each in picked)

    def _load(self, step: Load) -> Number:
        """All grids that are read at one offset are read together, so that each lane of it is fetched once."""
        buffers = self.program.operands
        if step not in self._loaded:
            (at,), size = self._values[step.offset], buffers[step.operand].size
            alike = [each for each in self._loads[step.offset] if buffers[each.operand].size == size]
            for each in alike:
                self.expect(self.operands[each.operand], buffers[each.operand], at)
            grids = [(self.operands[each.operand], each.dtype) for each in alike]
            inside = self.code.intrinsic("umin", at, at.constant(size - 1))
            self._loaded.update(zip(alike, self._gathered(grids, inside)))
        return self._loaded[step]

    def _gathered(self, grids: Sequence[tuple[str, Any]], offsets: Vec) -> list[Number]:
        """From each (pointer, dtype), lane by lane, which is faster than a vector's gather."""
        code = self.code
        found: list[list[list[str]]] = [[[] for _ in range(numbers.parts(dtype))] for _, dtype in grids]
        for offset in self._lanes(offsets):
            for (base, dtype), parts in zip(grids, found):
                element, align = numbers.stored_element(dtype), numbers.alignment(dtype)
                for part, lanes in enumerate(parts):
                    place = self._address(base, dtype, offset, part)
                    lanes.append(code.emit(f"load {element}, ptr {place}, align {align}"))
        return [
            tuple(numbers.from_memory(code, code.vector(numbers.stored_element(dtype), *x), dtype) for x in parts)
            for (_, dtype), parts in zip(grids, found)
        ]

    def _lanes(self, offsets: Vec) -> Iterator[str]:
        """With 64 bits. They go by the stack, since taking a vector apart is dearer than loading its lanes."""
        code, element = self.code, offsets.element
        if offsets.lanes == 1:
            yield self._widened(code.lane(offsets), element)
            return
        place = code.stack(offsets.type)
        code.do(f"store {offsets}, ptr {place}")
        for lane in range(offsets.lanes):
            yield self._widened(
                code.emit(f"load volatile {element}, ptr {code.at(element, place, lane)}"), element
            )

    def _widened(self, offset: str, element: str) -> str:
        return offset if element == "i64" else self.code.emit(f"zext {element} {offset} to i64")

    def expect(self, base: str, grid: Buffer, offsets: Vec) -> None:
        """Says that later rows will want the cells beyond these."""
        if offsets.lanes > 1:
            self._prefetch(grid, self.address(base, grid.dtype, offsets))

    def _prefetch(self, buffer: Buffer, place: str, length: int = 1) -> None:
        """So many bytes further on from this place. Only a hint, which touches no memory, wherever it points."""
        if self.lanes > 1 and buffer.size > CACHED_CELLS:
            for distance in range(PREFETCH_BYTES, PREFETCH_BYTES + length, CACHE_LINE):
                ahead = self.code.at("i8", place, distance)
                self.code.call("void", "llvm.prefetch.p0", f"ptr {ahead}", "i32 0", "i32 3", "i32 1")

    def address(self, base: str, dtype: Any, offsets: Vec, part: int = 0) -> str:
        """Of a part of the element at the offset in the first lane, which is not negative."""
        return self._address(base, dtype, self._widened(self.code.lane(offsets), offsets.element), part)

    def _address(self, base: str, dtype: Any, offset: str, part: int) -> str:
        element = numbers.stored_element(dtype)
        start = self.code.at(f"[{numbers.parts(dtype)} x {element}]", base, offset)
        return self.code.at(element, start, part) if part else start

    def store_all(self) -> None:
        code = self.code
        for pointer, (buffer, values) in zip(self.stored, self.program.stores):
            before, _, after = buffer.shape
            align = numbers.alignment(buffer.dtype)
            for i in range(before):
                own = (part for value in values[i * after : (i + 1) * after] for part in self.value(value))
                vectors = [numbers.to_memory(code, part, buffer.dtype) for part in own]
                start, wide = self._own(pointer, buffer, i)
                if len(vectors) <= INTERLEAVED and self.lanes > 1:
                    code.do(f"store {self._interleaved(vectors, wide)}, ptr {start}, align {align}")
                    continue
                for lane in range(self.lanes):
                    for j, vector in enumerate(vectors):
                        place = code.at(wide.element, start, lane * len(vectors) + j)
                        code.do(f"store {wide.element} {code.lane(vector, lane)}, ptr {place}, align {align}")

    def _interleaved(self, vectors: Sequence[Vec], wide: Vec) -> Vec:
        count, places = len(vectors), range(wide.lanes)
        for j, vector in enumerate(vectors):
            spaced = self.code.shuffle(vector, None, [at // count if at % count == j else None for at in places])
            wide = self.code.shuffle(wide, spaced, [at + wide.lanes * (at % count == j) for at in places])
        return wide
