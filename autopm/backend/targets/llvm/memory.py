"""How a vector of rows reads and writes memory: its own columns, and gathers from grids.

Addresses have 64 bits. A load clamps its offset, so that no index can read out of bounds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from autopm.backend.targets.llvm import adjacency, numbers, small_tables
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.vectors import concatenated, each_set_lane, interleaved, offsets_by_stack, splat
from planner.kernel.program import Buffer, Column, Coordinate, KernelProgram, Load, Value
from planner.sharding.layout import ceil_div

# Rows with up to this many components are read and written as one wide vector, which is then shuffled.
MAX_INTERLEAVED = 8
# Particles walk along more lines of a grid at once than a CPU's prefetcher can follow, and it then loses track of
# the particles' own arrays too. So both are prefetched this far ahead, unless they are small enough for the cache.
PREFETCH_BYTES, CACHED_CELLS, CACHE_LINE = 2048, 2**17, 64
# Neighbouring rows often share a cache line, so gathers and paints prefetch only once for this many cells.
CELLS_PER_PREFETCH = 8


class RowMemory(ABC):
    """The memory accesses of the `lanes` rows from number `first` on.

    `pointers` has the program's operands, then its results.
    """

    def __init__(
        self, code: Code, program: KernelProgram, pointers: Sequence[str], first: str, lanes: int
    ) -> None:
        self.code, self.program, self.first, self.lanes = code, program, first, lanes
        self.operands, results = list(pointers[: len(program.operands)]), pointers[len(program.operands) :]
        self.stored, self.grids = (
            results[: len(program.stores)],
            results[len(program.stores) :][: len(program.paints)],
        )
        # All pointers are `noalias`, so a buffer that is updated in place is reached through only one of them.
        for operand, result in program.aliases:
            self.operands[operand] = pointers[len(program.operands) + result]
        # The values that have been computed. One that is the same for all these rows has one lane.
        self._values: dict[Value, Number] = {}
        self._loaded: dict[Load, Number] = {}
        self._starts: dict[tuple[str, int], str] = {}
        self._loads: dict[Value, list[Load]] = {}
        for step in program.steps:
            if isinstance(step, Load):
                self._loads.setdefault(step.offset, []).append(step)
        groups = adjacency.paired(program, self._loads) if lanes > 1 else []
        self._pairs = {offset: group for group in groups if len(group) == 2 for offset in group}

    @abstractmethod
    def value(self, value: Value) -> Number:
        """Computes a value, with a lane for each row."""

    def rows(self, element: str = "i64", start: str | None = None) -> Vec:
        """The numbers of the rows, or as many consecutive numbers from another `start`."""
        code = self.code
        first = code.cast("trunc", code.vector("i64", start or self.first), element)
        return code.op("add", code.spread(first, self.lanes), Vec.counting(element, self.lanes))

    def _own(self, pointer: str, buffer: Buffer, before: int) -> tuple[str, Vec]:
        """The address of these rows' components in a buffer, and the type of all of them as one vector."""
        _, rows, after = buffer.shape
        count, element = after * numbers.parts(buffer.dtype), numbers.stored_element(buffer.dtype)
        if (pointer, before) not in self._starts:
            row = self.code.emit(f"add i64 {self.first}, {before * rows}")
            start = self._starts[pointer, before] = self.code.at(f"[{count} x {element}]", pointer, row)
            if count <= MAX_INTERLEAVED:
                for line in range(0, self.lanes * after * buffer.dtype.itemsize, CACHE_LINE):
                    self.prefetch(buffer, start, PREFETCH_BYTES + line)
        return self._starts[pointer, before], Vec("poison", element, self.lanes * count)

    def _column(self, step: Column) -> Number:
        buffer = self.program.operands[step.operand]
        return self._component(self.operands[step.operand], buffer, step.before, step.after)

    def _component(self, pointer: str, buffer: Buffer, before: int, after: int) -> Number:
        """Loads `buffer[before, row, after]` for each of the rows."""
        code, dtype = self.code, buffer.dtype
        start, wide = self._own(pointer, buffer, before)
        components = wide.lanes // self.lanes // numbers.parts(dtype)
        if wide.lanes > MAX_INTERLEAVED * self.lanes or self.lanes == 1:
            offsets = code.op("add", code.op("mul", self.rows("i32", "0"), components), after)
            return self._gather([(start, dtype)], offsets_by_stack(code, offsets))[0]
        return self._strided_load(start, dtype, components, after)

    def _strided_load(self, start: str, dtype: Any, components: int, component: int) -> Number:
        """Loads `components` elements for each row as one vector, and picks one of them."""
        code, parts = self.code, numbers.parts(dtype)
        wide = Vec("", numbers.stored_element(dtype), self.lanes * components * parts)
        wide = wide._replace(name=code.emit(f"load {wide.type}, ptr {start}, align {numbers.alignment(dtype)}"))
        picks = (range(component * parts + part, wide.lanes, components * parts) for part in range(parts))
        return tuple(numbers.from_memory(code, code.shuffle(wide, None, each), dtype) for each in picks)

    def _load(self, step: Load) -> Number:
        """Reads all grids of this size that are read at this offset, so that its lanes are extracted once."""
        if step not in self._loaded:
            (at,), size = self._values[step.offset], self.program.operands[step.operand].size
            loads = [each for each in self._loads[step.offset] if self.program.operands[each.operand].size == size]
            if self._is_consecutive(step.offset, size):
                start = self.address(self.operands[step.operand], step.dtype, at)
                self._loaded[step] = self._strided_load(start, step.dtype, 1, 0)
            elif small_tables.is_small(table := self.program.operands[step.operand], at):
                inside = self.code.intrinsic("umin", at, at.constant(size - 1))
                found = small_tables.looked_up(self.code, self.operands[step.operand], table, inside)
                self._loaded[step] = (numbers.from_memory(self.code, found, step.dtype),)
            elif at.lanes > 1 and size > 1 and step in (pairable := self._pairable(loads)):
                self._load_pairs(pairable, size)
            else:
                loads = [each for each in loads if each not in self._loaded]
                grids = [(self.operands[each.operand], each.dtype) for each in loads]
                inside = self.code.intrinsic("umin", at, at.constant(size - 1))
                self._loaded.update(zip(loads, self._gather(grids, self._prefetching(loads, inside, 1))))
        return self._loaded[step]

    def _is_consecutive(self, offset: Value, size: int) -> bool:
        """Whether the lanes of this offset are known to be consecutive numbers below `size`."""
        step, lanes = self.program.steps[offset], self.lanes
        if not isinstance(step, Coordinate) or lanes == 1:
            return False
        return step.stride == 1 and step.size <= size and step.size % lanes == self.program.rows % lanes == 0

    def _pairable(self, loads: Sequence[Load]) -> list[Load]:
        """Those of these loads at one offset whose grid is also read at the adjacent offset."""
        pair = self._pairs.get(loads[0].offset)
        return [
            load
            for load in loads
            if pair
            and numbers.parts(load.dtype) == 1
            and all(Load(load.dtype, load.operand, offset) in self._loads[offset] for offset in pair)
        ]

    def _load_pairs(self, loads: Sequence[Load], size: int) -> None:
        """Reads each grid at two offsets that are usually adjacent, with one load for each row.

        The few rows in which they are not adjacent, as where the grid wraps around, are then corrected one by one.
        """
        code, pair = self.code, self._pairs[loads[0].offset]
        first, second = (self.value(offset)[0] for offset in pair)
        start = code.intrinsic("umin", first, first.constant(size - 2))
        grids = [(self.operands[load.operand], load.dtype) for load in loads]
        found: list[list[Vec]] = [[] for _ in grids]
        for offset in self._prefetching(loads, start, 2):
            for (base, dtype), lanes in zip(grids, found):
                cells, place = Vec("", numbers.stored_element(dtype), 2), self._address(base, dtype, offset, 0)
                lanes.append(
                    cells._replace(name=code.emit(f"load {cells.type}, ptr {place}, align {dtype.itemsize}"))
                )
        joined = [concatenated(code, lanes) for lanes in found]
        halves = [code.shuffle(each, None, range(half, each.lanes, 2)) for each in joined for half in range(2)]

        is_apart = code.op(
            "or", code.op("icmp ne", first, start), code.op("icmp ne", second, code.op("add", start, 1))
        )
        is_wrong = code.op("and", is_apart, code.op("icmp ult", code.intrinsic("umin", first, second), size))
        with each_set_lane(code, is_wrong, halves) as (lane, halves, corrected):
            counting = Vec.counting("i32", self.lanes)
            is_this_lane = code.op("icmp eq", counting, splat(code, lane, counting))
            offsets = [
                code.vector(x.element, code.emit(f"extractelement {x}, i64 {lane}")) for x in (first, second)
            ]
            offsets = [code.intrinsic("umin", each, each.constant(size - 1)) for each in offsets]
            places = [self.address(base, dtype, each) for base, dtype in grids for each in offsets]
            for place, half in zip(places, halves):
                cell = code.vector(half.element, code.emit(f"load {half.element}, ptr {place}"))
                corrected.append(code.select(is_this_lane, code.spread(cell, self.lanes), half))
        steps = [Load(load.dtype, load.operand, offset) for load in loads for offset in pair]
        self._loaded |= {step: (numbers.from_memory(code, half, step.dtype),) for step, half in zip(steps, halves)}

    def _gather(self, grids: Sequence[tuple[str, Any]], offsets: Iterable[str]) -> list[Number]:
        """Reads each `(pointer, dtype)` at the offsets. Scalar loads are faster than a gather instruction."""
        code = self.code
        found: list[list[list[str]]] = [[[] for _ in range(numbers.parts(dtype))] for _, dtype in grids]
        for offset in offsets:
            for (base, dtype), parts in zip(grids, found):
                element, align = numbers.stored_element(dtype), numbers.alignment(dtype)
                for part, lanes in enumerate(parts):
                    place = self._address(base, dtype, offset, part)
                    lanes.append(code.emit(f"load {element}, ptr {place}, align {align}"))
        return [
            tuple(numbers.from_memory(code, code.vector(numbers.stored_element(dtype), *x), dtype) for x in parts)
            for (_, dtype), parts in zip(grids, found)
        ]

    def _prefetching(self, loads: Sequence[Load], offsets: Vec, cells: int) -> Iterator[str]:
        """Yields the lanes of these offsets, at each of which the loads read `cells` cells, and prefetches."""
        operands = [load.operand for load in loads] if offsets.lanes > 1 else []
        read_at = [offset for offset, steps in self._loads.items() if any(x.operand in operands for x in steps)]
        distances = [self.prefetch_distance(self.program.operands[operand], read_at) for operand in operands]
        for lane, offset in enumerate(offsets_by_stack(self.code, offsets)):
            if lane * cells % CELLS_PER_PREFETCH == 0:
                for operand, distance in zip(operands, distances):
                    grid = self.program.operands[operand]
                    self.prefetch(grid, self._address(self.operands[operand], grid.dtype, offset, 0), distance)
            yield offset

    def prefetch_distance(self, grid: Buffer, offsets: Iterable[Value]) -> int:
        """How many bytes ahead to prefetch in a grid that is accessed at these offsets.

        Rows in lattice order will come to the same place in the grid's next lines. So this is a whole number of
        lines, if the offsets tell how long a line is. It is at least two, since a row's corners span one line.
        """
        strides = (stride * grid.dtype.itemsize for stride in adjacency.strides(self.program, offsets))
        line = min((stride for stride in strides if stride > CACHE_LINE), default=1)
        return max(ceil_div(PREFETCH_BYTES // 2, line), 2) * line

    def prefetch(self, buffer: Buffer, place: str, distance: int) -> None:
        """Prefetches `distance` bytes ahead of an address in a buffer. Any address is safe for a hint."""
        if self.lanes > 1 and buffer.size > CACHED_CELLS:
            ahead = self.code.at("i8", place, distance)
            self.code.call("void", "llvm.prefetch.p0", f"ptr {ahead}", "i32 0", "i32 3", "i32 1")

    def address(self, base: str, dtype: Any, offsets: Vec, part: int = 0) -> str:
        """The address of one part of the element at the first lane's offset, which must not be negative."""
        return self._address(base, dtype, self.code.lane(self.code.cast("zext", offsets, "i64")), part)

    def _address(self, base: str, dtype: Any, offset: str, part: int) -> str:
        element = numbers.stored_element(dtype)
        start = self.code.at(f"[{numbers.parts(dtype)} x {element}]", base, offset)
        return self.code.at(element, start, part) if part else start

    def store_all(self, is_new: Vec | None = None) -> None:
        """Computes the values of the program's stores, and writes them to these rows of its results.

        If `is_new` is given, the lanes in which it is false were already stored with the previous vector.
        """
        code, overwritten = self.code, dict(self.program.aliases)
        # The old values are loaded before anything is written over them.
        for number, step in enumerate(self.program.steps):
            if isinstance(step, Column) and step.operand in overwritten:
                self.value(number)
        for pointer, (buffer, values) in zip(self.stored, self.program.stores):
            before, _, after = buffer.shape
            align = numbers.alignment(buffer.dtype)
            for i in range(before):
                own = (part for value in values[i * after : (i + 1) * after] for part in self.value(value))
                if (overwritten or self.program.statements) and is_new is not None:
                    # A repeated row has run no statements, or has read its new values as if they were old. So it
                    # keeps what it has.
                    old = (part for j in range(after) for part in self._component(pointer, buffer, i, j))
                    own = (code.select(is_new, *parts) for parts in zip(own, old, strict=True))
                vectors = [numbers.to_memory(code, part, buffer.dtype) for part in own]
                start, wide = self._own(pointer, buffer, i)
                if len(vectors) <= MAX_INTERLEAVED and self.lanes > 1:
                    code.do(f"store {interleaved(code, vectors)}, ptr {start}, align {align}")
                    continue
                for lane in range(self.lanes):
                    for j, vector in enumerate(vectors):
                        place = code.at(wide.element, start, lane * len(vectors) + j)
                        code.do(f"store {wide.element} {code.lane(vector, lane)}, ptr {place}, align {align}")
