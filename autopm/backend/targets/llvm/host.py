"""A row program as machine code for this CPU, behind a typed FFI handler.

Each cell gets its terms in the order of the rows, so the answer is the same on every run and for any
number of threads. With several threads, a first pass stores the rows' results and notes which *bands* of
the grids each tile of rows paints. Then each band is painted by one thread, from the tiles that touch it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autopm.backend.targets.llvm import arithmetic, ffi, numbers
from autopm.backend.targets.llvm.body import Body
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.handlers import features, handlers
from autopm.backend.targets.llvm.threads import PARALLEL_LOOP
from planner.ir.ops import COMBINERS
from planner.kernel.program import KernelProgram, Paint
from planner.sharding.layout import ceil_div

# A thread is worth starting for so many rows, and a band worth having for so many cells.
THREAD_ROWS, BAND_CELLS = 2**14, 2**10
# A tile's bands are the bits of a word, and these words lie on the stack.
MAX_BANDS, MAX_TILES, TILE_VECTORS = 32, 4096, 32
# The corners of a row are painted in a loop if there are more than this.
UNROLLED = 27


class Effort(NamedTuple):
    """From so many `rows` on, a kernel has up to these `lanes`, and LLVM's level of optimisation."""

    rows: int
    lanes: int
    level: int


# For few rows, good code takes longer to make than it gains.
EFFORTS = (Effort(2**16, 16, 2), Effort(2**10, 4, 1), Effort(0, 1, 0))


def target(program: KernelProgram, devices: int) -> str:
    """Starts to compile the program, for a process that runs so many `devices`, and gives its handler's name."""
    level = effort_for(program.rows).level
    return handlers.start(name_of(program, devices), lambda: Writer(program, threads_for(devices)).module(), level)


def name_of(program: KernelProgram, devices: int) -> str:
    """It says nothing of this machine, so all processes of a job, and JAX's compilation cache, agree on it."""
    return f"autopm_{program.digest}_{devices}"


def effort_for(rows: int) -> Effort:
    return next(each for each in EFFORTS if rows >= each.rows)


def threads_for(devices: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // devices, 1)


class Writer:
    """A *job* is an array of pointers: to the program's operands and results, and to the tiles' bands."""

    def __init__(self, program: KernelProgram, threads: int) -> None:
        self.code, self.program = Code(), program
        self.buffers = len(program.operands) + len(program.results)
        # Strays lie in groups of 8 slots, which a guard skips if they are empty.
        widest = 16 if features().get("avx512f") and program.guard is None else 8
        self.lanes = min(effort_for(program.rows).lanes, widest)
        self.vectors = ceil_div(program.rows, self.lanes)
        limits = [
            program.rows // THREAD_ROWS,
            *(min(each.buffer.size // BAND_CELLS, MAX_BANDS) for each in program.paints),
        ]
        self.threads = max(min(threads, *limits), 1)
        self.tile = max(TILE_VECTORS, ceil_div(self.vectors, MAX_TILES))
        self.tiles = max(self.vectors // self.tile, 1)

    def module(self) -> Code:
        code, program = self.code, self.program
        passes = self._serial() if self.threads == 1 else self._parallel()
        with ffi.handler(code, len(program.operands), len(program.results)) as pointers:
            job = code.stack(f"[{self.buffers + 1} x ptr]")
            for i, pointer in enumerate(
                [*pointers, code.stack(f"[{self.tiles if self.threads > 1 else 1} x i32]")]
            ):
                code.do(f"store ptr {pointer}, ptr {code.at('ptr', job, i)}")
            for name, tasks in passes.items():
                if self.threads > 1:
                    counts = f"i64 {tasks}", f"i64 {self.threads}"
                    code.call("void", PARALLEL_LOOP, "ptr %frame", f"ptr @{name}", f"ptr {job}", *counts)
                else:
                    code.do(f"call void @{name}(ptr {job}, i64 0)")
        return code

    def _serial(self) -> dict[str, int]:
        with self._task("all") as (pointers, _), self._rows(pointers, 0, self.vectors) as body:
            body.store_all()
            self._paint_all(body)
        return {"all": 1}

    def _parallel(self) -> dict[str, int]:
        code = self.code
        with self._task("survey") as (pointers, bands):
            touched = Vec(code.stack(f"<{self.lanes} x i32>"), "i32", self.lanes)
            code.do(f"store {touched.constant(0)}, ptr {touched.name}")
            with self._rows(pointers, *self._span("%task")) as body:
                body.store_all()
                bits = touched._replace(name=code.emit(f"load {touched.type}, ptr {touched.name}"))
                for paint in self.program.paints:
                    for offsets in map(body.value, dict.fromkeys(paint.offsets)):
                        bits = code.op("or", bits, code.op("shl", bits.constant(1), self._band(paint, offsets[0])))
                code.do(f"store {bits}, ptr {touched.name}")
            bits = touched._replace(name=code.emit(f"load {touched.type}, ptr {touched.name}"))
            code.do(f"store i32 {code.reduced('or', bits)}, ptr {code.at('i32', bands, '%task')}")
        if not self.program.paints:
            return {"survey": self.tiles}
        with self._task("paint") as (pointers, bands), code.count(0, self.tiles) as tile:
            band, word = (
                code.emit("trunc i64 %task to i32"),
                code.emit(f"load i32, ptr {code.at('i32', bands, tile)}"),
            )
            is_touched = code.emit(f"trunc i32 {code.emit(f'lshr i32 {word}, {band}')} to i1")
            with code.when(is_touched), self._rows(pointers, *self._span(tile)) as body:
                self._paint_all(body, code.spread(code.vector("i32", band), self.lanes))
        return {"survey": self.tiles, "paint": self.threads}

    @contextlib.contextmanager
    def _task(self, name: str) -> Iterator[tuple[list[str], str]]:
        """Defines `name(job, task)`. No result overlaps another buffer, which lets loads leave the loop."""
        code, pointers = self.code, [f"%buffer{i}" for i in range(self.buffers + 1)]
        signature = ", ".join(f"ptr noalias {pointer}" for pointer in pointers)
        with code.function(f"internal void @{name}_rows({signature}, i64 %task) noinline"):
            yield pointers[:-1], pointers[-1]
        with code.function(f"internal void @{name}(ptr %job, i64 %task)"):
            loaded = [code.emit(f"load ptr, ptr {code.at('ptr', '%job', i)}") for i in range(len(pointers))]
            code.do(f"call void @{name}_rows({', '.join(f'ptr {each}' for each in loaded)}, i64 %task)")

    def _span(self, tile: str) -> tuple[str, str]:
        """The vectors of a tile. The last one has the rest too."""
        code = self.code
        first, is_last = (
            code.emit(f"mul i64 {tile}, {self.tile}"),
            code.emit(f"icmp eq i64 {tile}, {self.tiles - 1}"),
        )
        return first, code.emit(
            f"select i1 {is_last}, i64 {self.vectors}, i64 {code.emit(f'add i64 {first}, {self.tile}')}"
        )

    @contextlib.contextmanager
    def _rows(self, pointers: Sequence[str], first: int | str, stop: int | str) -> Iterator[Body]:
        """The last vector overlaps the one before it rather than run past the end: `repeated` lanes are old."""
        code = self.code
        with code.count(first, stop) as vector:
            start, self.repeated = code.emit(f"mul i64 {vector}, {self.lanes}"), "0"
            if self.program.rows % self.lanes:
                inside = code.call("i64", "llvm.smin.i64", f"i64 {start}", f"i64 {self.program.rows - self.lanes}")
                start, self.repeated = inside, code.emit(f"sub i64 {start}, {inside}")
            body, guard = Body(code, self.program, pointers, start, self.lanes), self.program.guard
            with (
                contextlib.nullcontext() if guard is None else code.when(code.reduced("or", body.value(guard)[0]))
            ):
                yield body

    def _band(self, paint: Paint, offsets: Vec) -> Vec:
        """Bands are runs of cells of about equal length. An offset that will be dropped counts for the last."""
        code, size = self.code, paint.buffer.size
        shift = max(size.bit_length() - 10, 0)
        coarse = code.op("lshr", code.intrinsic("umin", offsets, offsets.constant(size - 1)), shift)
        return code.op(
            "lshr",
            code.op("mul", code.cast("trunc", coarse, "i32"), (self.threads << 20) // ((size - 1 >> shift) + 1)),
            20,
        )

    def _paint_all(self, body: Body, band: Vec | None = None) -> None:
        """Offsets and values are worked out in vectors, then painted one by one from the stack."""
        code = self.code
        for grid, paint in zip(body.grids, self.program.paints):
            dtype, count = paint.buffer.dtype, len(paint.offsets)
            offsets = [body.value(each)[0] for each in paint.offsets]
            if band:
                offsets = [
                    code.select(code.op("icmp eq", self._band(paint, x), band), x, x.constant(-1)) for x in offsets
                ]
            for each in offsets[:UNROLLED]:
                body.expect(grid, paint.buffer, each)
            parts = zip(*([numbers.to_memory(code, x, dtype) for x in body.value(each)] for each in paint.values))
            spilled = [self._spilled(vectors) for vectors in (offsets, *parts)]
            with code.count(self.repeated, self.lanes) as lane:
                if count <= UNROLLED:
                    for corner in range(count):
                        self._paint_one(
                            body, grid, paint, spilled, code.emit(f"add i64 {lane}, {corner * self.lanes}")
                        )
                    continue
                with code.count(0, count) as turn:
                    index = code.emit(f"add i64 {lane}, {code.emit(f'mul i64 {turn}, {self.lanes}')}")
                    self._paint_one(body, grid, paint, spilled, index)

    def _spilled(self, vectors: Sequence[Vec]) -> Vec:
        """A vector of one lane, whose name is that of the place where they lie."""
        place = self.code.stack(f"[{len(vectors) * self.lanes} x {vectors[0].element}]")
        for i, vector in enumerate(vectors):
            self.code.do(f"store {vector}, ptr {self.code.at(vector.element, place, i * self.lanes)}")
        return Vec(place, vectors[0].element, 1)

    def _paint_one(self, body: Body, grid: str, paint: Paint, spilled: Sequence[Vec], index: str) -> None:
        code, dtype = self.code, paint.buffer.dtype

        def loaded(place: str, element: str) -> Vec:
            return code.vector(element, code.emit(f"load {element}, ptr {place}"))

        offset, *new = (loaded(code.at(each.element, each.name, index), each.element) for each in spilled)
        with code.when(code.lane(code.op("icmp ult", offset, paint.buffer.size))):
            places = [body.address(grid, dtype, offset, part) for part in range(len(new))]
            if paint.how != "set":
                old = [loaded(place, new[0].element) for place in places]
                terms = (tuple(numbers.from_memory(code, part, dtype) for part in each) for each in (old, new))
                new = [
                    numbers.to_memory(code, x, dtype)
                    for x in arithmetic.basic(code, COMBINERS[paint.how], dtype, *terms)
                ]
            for place, part in zip(places, new):
                code.do(f"store {part.element} {code.lane(part)}, ptr {place}")
