"""How the threads of a CPU carry out the `Update` statements of a shared grid, without races.

A thread lists its updates in a *log*, which takes a few vector stores. It *replays* the log, entry by entry, when
that is full or its task ends. It first waits until all earlier tasks have replayed theirs. So each cell gets its
terms in the same order on every run, and for any number of threads.

Only one thread replays at a time. So for a small grid that gets many updates, such as a histogram, each task
replays into a *copy* of its own without waiting, and only the copies are combined in order.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from autopm.backend.targets import loops
from autopm.backend.targets.llvm import numbers
from autopm.backend.targets.llvm.code import Code, Slot, Vec
from autopm.backend.targets.llvm.memory import CACHE_LINE
from autopm.backend.targets.llvm.numbers import Number
from autopm.backend.targets.llvm.reductions import Reduction
from autopm.backend.targets.llvm.strided import Access, StridedAccess
from autopm.backend.targets.llvm.updates import combine_into, update_groups
from autopm.backend.targets.llvm.vectors import compressed, count_set
from planner.ir.tensor import category
from planner.kernel.program import KernelProgram, Loop, Memory, Statement, Update, When, While, index_type
from planner.sharding.layout import ceil_div

# The most bytes of one log, and of one copy.
LOG_BYTES, COPY_BYTES = 2**18, 2**20
# A copy is worth having if a task updates its cells this many times on average, and this many tasks are left.
COPY_REUSE, COPY_TASKS = 2, 16
# The replay prefetches the cell of the entry that is this far ahead. A log has this much room behind its last
# entry, which is also enough for the whole vector that is stored there.
AHEAD = 32
# A copy is combined with the grid this many cells at a time.
COPY_LANES = 8


class SharedGrid:
    """One thread's way to the grid of paint number `number`.

    Attributes:
        components: How many consecutive cells each entry of the log updates.
        is_ordered: Whether the order of the tasks matters, as it does if there is rounding. If not, a lock does.
        has_copy: Whether each task has a copy.
        task_rows: The fewest rows that a task should have if there is a copy, and else the most.
        bytes: The memory that a thread needs.
    """

    def __init__(self, code: Code, program: KernelProgram, number: int) -> None:
        self._code, self._program, self._memory = code, program, Memory("paints", number)
        self._name, paint = f"replay{number}", program.paints[number]
        self._how, self._dtype, self._size = paint.how, paint.buffer.dtype, paint.buffer.size
        self.is_ordered = paint.how in ("sum", "prod") and category(self._dtype) in ("float", "complex")
        groups = list(self._groups(program.statements, 1)) + [(1, len(paint.offsets))] * bool(paint.offsets)
        widths = {width for width, _ in groups}
        self.components = widths.pop() if len(widths) == 1 else 1
        updates = max(sum(width * times for width, times in groups), 1)

        # The log has an array of offsets, and one for each part of each component.
        index, parts = index_type(self._size), self.components * numbers.parts(self._dtype)
        self._elements = [numbers.element(index), *[numbers.stored_element(self._dtype)] * parts]
        sizes = [index.itemsize, *[numbers.alignment(self._dtype)] * parts]
        self._capacity = max(LOG_BYTES // sum(sizes), 1)
        lines = (ceil_div((self._capacity + AHEAD) * size, CACHE_LINE) for size in sizes)
        *self._starts, self._copy_start = (CACHE_LINE * each for each in itertools.accumulate(lines, initial=0))

        copy_rows, copy_bytes = ceil_div(COPY_REUSE * self._size, updates), self._size * self._dtype.itemsize
        has_neutral = paint.how == "sum" or (paint.how != "set" and numbers.parts(self._dtype) == 1)
        self.has_copy = has_neutral and copy_bytes <= COPY_BYTES and copy_rows * COPY_TASKS <= program.rows
        self.task_rows = copy_rows if self.has_copy else self._capacity * self.components // (2 * updates)
        self.bytes = self._copy_start + copy_bytes * self.has_copy

    def _groups(self, statements: Sequence[Statement], times: int) -> Iterator[tuple[int, int]]:
        """For each group of this grid's updates, its length and an estimate of how often a row runs it."""
        for first, *others in update_groups(self._program, statements):
            if isinstance(first, Loop | When | While):
                yield from self._groups(first.body, times * loops.usual_trips(self._program, first))
            elif isinstance(first, Update) and first.memory == self._memory:
                yield 1 + len(others), times

    def _places(self, log: str, entry: str) -> list[str]:
        code = self._code
        return [code.at(kind, code.at("i8", log, at), entry) for kind, at in zip(self._elements, self._starts)]

    def define_replay(self) -> None:
        """Defines the function that makes a log's first `count` updates in the cells of a grid or a copy."""
        code, dtype, parts = self._code, self._dtype, numbers.parts(self._dtype)
        head = f"internal void @{self._name}(ptr noalias %cells, ptr %log, i64 %count) noinline"
        with code.function(head), code.count(0, "%count") as entry:

            def loaded(kind: str, place: str) -> Vec:
                return code.vector(kind, code.emit(f"load {kind}, ptr {place}"))

            offset, *values = map(loaded, self._elements, places := self._places("%log", entry))
            if self._size * dtype.itemsize > LOG_BYTES:
                later = loaded(offset.element, code.at(offset.element, places[0], AHEAD))
                cell = code.at(f"[{dtype.itemsize} x i8]", "%cells", code.lane(code.cast("zext", later, "i64")))
                code.call("void", "llvm.prefetch.p0", f"ptr {cell}", "i32 1", "i32 3", "i32 1")
            for i in range(self.components):
                number = tuple(numbers.from_memory(code, x, dtype) for x in values[i * parts : (i + 1) * parts])
                start = code.at(f"[{dtype.itemsize} x i8]", "%cells", i)
                combine_into(Access(code, start, dtype, offset), self._how, number)

    @contextlib.contextmanager
    def opened(self, grid: str, memory: str, turn: str, lock: str, task: str) -> Iterator[None]:
        """The block is the task's work, and may `update` the grid.

        Args:
            grid: The pointer to the grid.
            memory: The pointer to this thread's `bytes`.
            turn: The pointer to the number of the earliest task that has not ended.
            lock: The pointer to a word that is 1 while a thread updates a grid that needs no order.
            task: The task's number.
        """
        code = self._code
        self._grid, self._log, self._turn, self._lock, self._task = grid, memory, turn, lock, task
        self._copy = code.at("i8", memory, self._copy_start)
        self._count = Slot(code, (Vec("zeroinitializer", "i64", 1),))
        if self.has_copy:
            for (copy,) in self._cell_vectors(self._copy):
                copy.write(Reduction(code, self._how, self._dtype).neutral(copy.offsets.lanes), None)
        yield
        self._replay()
        if self.has_copy:
            with self._alone():
                for cells, copy in self._cell_vectors(grid, self._copy):
                    combine_into(cells, self._how, copy.read(None))

    def update(self, offsets: Vec, components: Sequence[Number], mask: Vec) -> None:
        """Logs, for each lane of the mask, these values for the consecutive cells from its offset on."""
        code, index = self._code, self._elements[0]
        offsets = code.cast("zext" if int(index[1:]) > int(offsets.element[1:]) else "trunc", offsets, index)
        for first in range(0, len(components), self.components):
            (count,), parts = self._count.load(), itertools.chain(*components[first : first + self.components])
            vectors = [code.op("add", offsets, first), *(numbers.to_memory(code, x, self._dtype) for x in parts)]
            for vector, place in zip(vectors, self._places(self._log, code.lane(count)), strict=True):
                code.do(f"store {compressed(code, vector, mask)}, ptr {place}, align 1")
            count = code.op("add", count, code.vector("i64", count_set(code, mask)))
            self._count.store((count,))
            with code.when(code.lane(code.op("icmp uge", count, self._capacity)), is_rare=True):
                self._replay()

    def _replay(self) -> None:
        code, (count,) = self._code, self._count.load()
        with contextlib.nullcontext() if self.has_copy else self._alone():
            cells = self._copy if self.has_copy else self._grid
            code.do(f"call void @{self._name}(ptr {cells}, ptr {self._log}, i64 {code.lane(count)})")
        self._count.store((count.constant(0),))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The block runs once it is this task's turn, or once it has the lock."""
        code = self._code

        def must_wait() -> str:
            if self.is_ordered:
                turn = code.emit(f"load atomic i64, ptr {self._turn} acquire, align 8")
                return code.emit(f"icmp ne i64 {turn}, {self._task}")
            return code.emit(f"icmp ne i64 {code.emit(f'atomicrmw xchg ptr {self._lock}, i64 1 acquire')}, 0")

        with code.repeat([], must_wait):
            code.call("i32", "sched_yield")
        yield
        if not self.is_ordered:
            code.do(f"store atomic i64 0, ptr {self._lock} release, align 8")

    def _cell_vectors(self, *pointers: str) -> Iterator[list[Access]]:
        """Loops over all cells of arrays of the grid's size: in vectors, and then one by one."""
        code, whole = self._code, self._size - self._size % COPY_LANES
        for start, stop, lanes in ((0, whole, COPY_LANES), (whole, self._size, 1)):
            with code.count(start, stop, lanes) as cell:
                places = (code.at(f"[{self._dtype.itemsize} x i8]", each, cell) for each in pointers)
                yield [StridedAccess(code, place, self._dtype, range(lanes)) for place in places]
