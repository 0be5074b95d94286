"""Compiles a kernel program to machine code for this CPU, behind a typed FFI handler.

Each cell receives its terms in a fixed order, so the result is the same on every run and for any number
of threads. To keep that order with several threads, a kernel that paints runs in two phases:

1. The *survey* splits the rows into tiles. It writes the rows' own results, and notes which *bands* (runs of
   consecutive cells) of the grids each tile paints.
2. Each band is then painted by one thread, from the tiles that touch it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autopm.backend.targets.llvm import ffi
from autopm.backend.targets.llvm.body import Body
from autopm.backend.targets.llvm.code import Code, Vec
from autopm.backend.targets.llvm.handlers import features, handlers
from autopm.backend.targets.llvm.painting import paint_rows
from autopm.backend.targets.llvm.threads import PARALLEL_LOOP
from autopm.backend.targets.llvm.vectors import splat
from planner.kernel.program import KernelProgram, Paint
from planner.sharding.layout import ceil_div

# The fewest rows for which a thread is worth starting, and the fewest cells for which a band is worth having.
THREAD_ROWS, BAND_CELLS = 2**14, 2**10
# The bands that a tile touches are the bits of one word, and these words are kept on the stack.
MAX_BANDS, MAX_TILES = 32, 4096
# A tile has at least this many vectors of rows.
TILE_VECTORS = 32
# Where tiles can be long, there are this many for each thread. Neighbouring rows read the same cells, so long
# tiles find more of them in their core's cache.
TILES_PER_THREAD = 16


class Effort(NamedTuple):
    """How much work goes into compiling a kernel.

    Attributes:
        rows: The fewest rows for which this effort is made.
        lanes: The most rows that are computed at once, as the lanes of a vector.
        level: LLVM's optimisation level.
    """

    rows: int
    lanes: int
    level: int


# For few rows, optimised code takes longer to compile than it saves.
EFFORTS = (Effort(2**16, 16, 2), Effort(2**10, 4, 1), Effort(0, 1, 0))


def target(program: KernelProgram, devices: int) -> str:
    """Starts compiling the program for a process that runs this many `devices`, and returns its handler's name."""
    level = effort_for(program.rows).level
    return handlers.start(name_of(program, devices), lambda: Writer(program, threads_for(devices)).module(), level)


def name_of(program: KernelProgram, devices: int) -> str:
    """The handler's name. It does not depend on the machine, so all processes and JAX's cache agree on it."""
    return f"autopm_{program.digest}_{devices}"


def effort_for(rows: int) -> Effort:
    return next(each for each in EFFORTS if rows >= each.rows)


def threads_for(devices: int) -> int:
    """Each device's share of the cores that this process may use."""
    return max(cores() // devices, 1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def vectors_of(code: Code, tile: str, each: int, tiles: int, vectors: int) -> tuple[str, str]:
    """The first vector of a tile, and the one after its last. The last tile also takes the remainder."""
    first = code.emit(f"mul i64 {tile}, {each}")
    stop = code.emit(f"add i64 {first}, {each}")
    is_last = code.emit(f"icmp eq i64 {tile}, {tiles - 1}")
    return first, code.emit(f"select i1 {is_last}, i64 {vectors}, i64 {stop}")


def rows_of(code: Code, vector: str, lanes: int, rows: int) -> tuple[str, Vec | None]:
    """The first row of a vector, and which of its lanes are new (`None` for all).

    The last vector overlaps the one before it, so as not to run past the end. Only its new lanes may paint, run
    statements, or update a buffer in place.
    """
    start = code.emit(f"mul i64 {vector}, {lanes}")
    if rows % lanes == 0:
        return start, None
    inside = code.call("i64", "llvm.smin.i64", f"i64 {start}", f"i64 {rows - lanes}")
    counting, overlap = Vec.counting("i32", lanes), code.emit(f"sub i64 {start}, {inside}")
    return inside, code.op("icmp uge", counting, splat(code, overlap, counting))


class Writer:
    """Writes the LLVM module of one kernel.

    Each phase is a function `phase(job, task)`. The *job* is an array of pointers: to the program's operands, to
    its results, and to the words that hold the tiles' bands. The *task* is the number of a tile or of a band.
    """

    def __init__(self, program: KernelProgram, threads: int) -> None:
        self.code, self.program = Code(), program
        self.buffers = len(program.operands) + len(program.results)
        # Strays are stored in groups of 8 slots, and the guard skips a group that is empty.
        widest = 16 if features().get("avx512f") and program.guard is None else 8
        self.lanes = min(effort_for(program.rows).lanes, widest)
        self.vectors = ceil_div(program.rows, self.lanes)
        limits = [
            program.rows // THREAD_ROWS,
            *(min(each.buffer.size // BAND_CELLS, MAX_BANDS) for each in program.paints),
        ]
        self.threads = max(min(threads, *limits), 1)
        # The survey needs short tiles. So does a guard, since the rows that pass it may all be in a few tiles.
        needs_short_tiles = program.paints or program.guard is not None
        most_tiles = MAX_TILES if needs_short_tiles else min(TILES_PER_THREAD * self.threads, MAX_TILES)
        self.tile = max(TILE_VECTORS, ceil_div(self.vectors, most_tiles))
        self.tiles = max(self.vectors // self.tile, 1)

    def module(self) -> Code:
        code, program = self.code, self.program
        phases = self._serial() if self.threads == 1 else self._parallel()
        with ffi.handler(code, len(program.operands), len(program.results)) as pointers:
            job = code.stack(f"[{self.buffers + 1} x ptr]")
            bands = code.stack(f"[{self.tiles if self.threads > 1 else 1} x i32]")
            for i, pointer in enumerate([*pointers, bands]):
                code.do(f"store ptr {pointer}, ptr {code.at('ptr', job, i)}")
            for name, tasks in phases.items():
                if self.threads > 1:
                    counts = f"i64 {tasks}", f"i64 {self.threads}"
                    code.call("void", PARALLEL_LOOP, "ptr %frame", f"ptr @{name}", f"ptr {job}", *counts)
                else:
                    code.do(f"call void @{name}(ptr {job}, i64 0)")
        return code

    def _serial(self) -> dict[str, int]:
        """Defines the only phase for one thread. Returns its name, with its number of tasks."""
        with self._phase("all") as (pointers, _), self._rows(pointers, 0, self.vectors) as (body, is_new):
            body.store_all(is_new)
            for grid, paint in zip(body.grids, self.program.paints):
                paint_rows(body, grid, paint, is_new, None)
        return {"all": 1}

    def _parallel(self) -> dict[str, int]:
        """Defines the phases for several threads. Returns their names, with their numbers of tasks."""
        code = self.code
        with self._phase("survey") as (pointers, bands):
            touched = Vec(code.stack(f"<{self.lanes} x i32>"), "i32", self.lanes)
            code.do(f"store {touched.constant(0)}, ptr {touched.name}")
            with self._rows(pointers, *self._vectors_of("%task")) as (body, is_new):
                body.store_all(is_new)
                bits = touched._replace(name=code.emit(f"load {touched.type}, ptr {touched.name}"))
                for paint in self.program.paints:
                    for offsets in map(body.value, dict.fromkeys(paint.offsets)):
                        bits = code.op("or", bits, code.op("shl", bits.constant(1), self._band(paint, offsets[0])))
                code.do(f"store {bits}, ptr {touched.name}")
            bits = touched._replace(name=code.emit(f"load {touched.type}, ptr {touched.name}"))
            code.do(f"store i32 {code.reduced('or', bits)}, ptr {code.at('i32', bands, '%task')}")
        if not self.program.paints:
            return {"survey": self.tiles}
        with self._phase("paint") as (pointers, bands), code.count(0, self.tiles) as tile:
            band = code.emit("trunc i64 %task to i32")
            word = code.emit(f"load i32, ptr {code.at('i32', bands, tile)}")
            is_touched = code.emit(f"trunc i32 {code.emit(f'lshr i32 {word}, {band}')} to i1")
            with code.when(is_touched), self._rows(pointers, *self._vectors_of(tile)) as (body, is_new):
                for grid, paint in zip(body.grids, self.program.paints):
                    paint_rows(body, grid, paint, is_new, self._cells_of(paint, "%task"))
        return {"survey": self.tiles, "paint": self.threads}

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[tuple[list[str], str]]:
        """Defines `name(job, task)`, and yields the pointers to the program's buffers and to the tiles' bands.

        No result overlaps another buffer. Saying so (`noalias`) lets LLVM move loads out of the loop.
        """
        code, pointers = self.code, [f"%buffer{i}" for i in range(self.buffers + 1)]
        signature = ", ".join(f"ptr noalias {pointer}" for pointer in pointers)
        with code.function(f"internal void @{name}_rows({signature}, i64 %task) noinline"):
            yield pointers[:-1], pointers[-1]
        with code.function(f"internal void @{name}(ptr %job, i64 %task)"):
            loaded = [code.emit(f"load ptr, ptr {code.at('ptr', '%job', i)}") for i in range(len(pointers))]
            code.do(f"call void @{name}_rows({', '.join(f'ptr {each}' for each in loaded)}, i64 %task)")

    def _vectors_of(self, tile: str) -> tuple[str, str]:
        return vectors_of(self.code, tile, self.tile, self.tiles, self.vectors)

    @contextlib.contextmanager
    def _rows(
        self, pointers: Sequence[str], first: int | str, stop: int | str
    ) -> Iterator[tuple[Body, Vec | None]]:
        """A loop over vectors of rows. Yields the body, and which of its lanes are new (`None` for all)."""
        code = self.code
        with code.count(first, stop) as vector:
            start, is_new = rows_of(code, vector, self.lanes, self.program.rows)
            body, guard = Body(code, self.program, pointers, start, self.lanes), self.program.guard
            with (
                contextlib.nullcontext() if guard is None else code.when(code.reduced("or", body.value(guard)[0]))
            ):
                yield body, is_new

    def _banding(self, paint: Paint) -> tuple[int, int]:
        """The band of a cell is `(offset >> shift) * scale >> 20`, which makes bands about equally long."""
        shift = max(paint.buffer.size.bit_length() - 10, 0)
        return shift, (self.threads << 20) // ((paint.buffer.size - 1 >> shift) + 1)

    def _band(self, paint: Paint, offsets: Vec) -> Vec:
        """The band of each offset. One that is out of range, and will be dropped, counts for the last."""
        code, (shift, scale) = self.code, self._banding(paint)
        coarse = code.op("lshr", code.intrinsic("umin", offsets, offsets.constant(paint.buffer.size - 1)), shift)
        return code.op("lshr", code.op("mul", code.cast("trunc", coarse, "i32"), scale), 20)

    def _cells_of(self, paint: Paint, band: str) -> tuple[str, str]:
        """The first cell of a band, and its number of cells. This is the inverse of `_band`."""
        code, (shift, scale) = self.code, self._banding(paint)

        def first_cell(number: Vec) -> Vec:
            coarse = code.op("udiv", code.op("add", code.op("shl", number, 20), scale - 1), scale)
            return code.intrinsic("umin", code.op("shl", coarse, shift), coarse.constant(paint.buffer.size))

        number = code.vector("i64", band)
        start, stop = first_cell(number), first_cell(code.op("add", number, 1))
        return code.lane(start), code.lane(code.op("sub", stop, start))
