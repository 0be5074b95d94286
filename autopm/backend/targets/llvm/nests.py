"""Machine code for a program whose many rows each run loops, such as those over a particle's neighbours.

The rows are split into *tasks*, which the threads take in order as they become free. The lanes of a vector go to a
row's parallel loops if these do most of the work, and to consecutive rows otherwise.
"""

from __future__ import annotations

import contextlib
import itertools

from autopm.backend.targets import loops
from autopm.backend.targets.llvm import ffi, host
from autopm.backend.targets.llvm.body import Body
from autopm.backend.targets.llvm.code import Code
from autopm.backend.targets.llvm.handlers import features, handlers
from autopm.backend.targets.llvm.lanes import LanePlan
from autopm.backend.targets.llvm.memory import CACHE_LINE
from autopm.backend.targets.llvm.shared_grids import SharedGrid
from autopm.backend.targets.llvm.threads import PARALLEL_LOOP
from planner.kernel.program import KernelProgram
from planner.sharding.layout import ceil_div

# This many instructions count as one row of a kernel without loops, in choosing the effort and the threads.
ROW_WORK = 64
# A task runs about this many instructions, unless that leaves fewer tasks than this or a shared grid objects.
TASK_WORK, MIN_TASKS = 2**19, 64
# Where a trip count is data, the estimate of the work may be far too low, which costs more than one that is too
# high. So threads are chosen for this many times as much, and a program of few instructions gets the most effort.
OPEN_LOOP_FACTOR, FEW_STEPS = 8, 200
# Each lane of rows has its own scratch memory. So lanes go to rows only if a row needs at most this many bytes.
MAX_LANE_SCRATCH = 2**14


def target(program: KernelProgram, devices: int) -> str:
    """Starts compiling the program for a process that runs this many `devices`, and returns its handler's name."""
    writer = Writer(program, host.threads_for(devices))
    return handlers.start(host.name_of(program, devices), writer.module, writer.level)


class Writer:
    """Writes the LLVM module of one kernel.

    The *job* is an array of words: pointers to the program's operands and results, the number of the next task
    that is free, the number of the task whose turn it is to replay, and a lock for the logs that need no order.
    """

    def __init__(self, program: KernelProgram, threads: int) -> None:
        self.code, self.program = Code(), program
        self.buffers = len(program.operands) + len(program.results)
        work = loops.work_by_loop(program)
        plain_rows = program.rows * ceil_div(work[None], ROW_WORK)
        effort = host.effort_for(plain_rows)
        if loops.has_open_loops(program):
            plain_rows *= OPEN_LOOP_FACTOR
            effort = host.EFFORTS[0] if len(program.steps) <= FEW_STEPS else effort
        self.level, widest = effort.level, min(effort.lanes, _register_lanes(program))

        self.plan, self.lanes = LanePlan(program, widest), 1
        in_lanes = sum(own for loop, own in work.items() if loop and loop.counter in self.plan.lanes)
        scratch = sum(each.size * each.dtype.itemsize for each in program.scratch)
        if 2 * in_lanes < work[None] and program.rows > 1 and scratch <= MAX_LANE_SCRATCH:
            self.plan, self.lanes = LanePlan(program), min(widest, 1 << program.rows.bit_length() - 1)

        self.grids = [SharedGrid(self.code, program, i) for i in range(len(program.paints))]
        most = (grid.task_rows for grid in self.grids if not grid.has_copy)
        task_rows = min(TASK_WORK // work[None], program.rows // MIN_TASKS, *most)
        task_rows = max([task_rows, *(grid.task_rows for grid in self.grids if grid.has_copy)])
        self.vectors = ceil_div(program.rows, self.lanes)
        # A last vector that overlaps the one before it must be in the same task.
        self.task_vectors = max(task_rows // self.lanes, 2 if program.rows % self.lanes else 1)
        self.tasks = max(self.vectors // self.task_vectors, 1)
        self.threads = max(min(threads, plain_rows // host.THREAD_ROWS, self.tasks), 1)

    def module(self) -> Code:
        code, program = self.code, self.program
        for grid in self.grids:
            grid.define_replay()
        self._define_task()
        self._define_thread()
        with ffi.handler(code, len(program.operands), len(program.results)) as pointers:
            job = code.stack(f"[{self.buffers + 3} x i64]")
            for i, word in enumerate([*(f"ptr {each}" for each in pointers), *["i64 0"] * 3]):
                code.do(f"store {word}, ptr {code.at('i64', job, i)}")
            if self.threads > 1:
                counts = [f"i64 {self.threads}"] * 2
                code.call("void", PARALLEL_LOOP, "ptr %frame", "ptr @thread", f"ptr {job}", *counts)
            else:
                code.do(f"call void @thread(ptr {job}, i64 0)")
        return code

    def _define_thread(self) -> None:
        """Defines `thread(job, _)`, which allocates scratch memory and logs, and takes tasks while any is left."""
        code = self.code
        sizes = [self.lanes * each.size * each.dtype.itemsize for each in self.program.scratch]
        sizes += [grid.bytes for grid in self.grids]
        starts = [0, *itertools.accumulate(CACHE_LINE * ceil_div(size, CACHE_LINE) for size in sizes)]
        with code.function("internal void @thread(ptr %job, i64 %number)"):
            memory = code.call("ptr", "aligned_alloc", f"i64 {CACHE_LINE}", f"i64 {max(starts[-1], CACHE_LINE)}")
            given = [code.emit(f"load ptr, ptr {code.at('i64', '%job', i)}") for i in range(self.buffers)]
            given += [*(code.at("i8", memory, start) for start in starts[:-1])]
            free, turn = (code.at("i64", "%job", self.buffers + i) for i in range(2))

            def take() -> str:
                return code.emit(f"atomicrmw add ptr {free}, i64 1 monotonic")

            def exists(task: str) -> str:
                return code.emit(f"icmp slt i64 {task}, {self.tasks}")

            with code.repeat([("i64", take())], exists) as ((task,), following):
                code.do(f"call void @task({', '.join(f'ptr {each}' for each in (*given, turn))}, i64 {task})")
                if any(grid.is_ordered for grid in self.grids):
                    code.do(f"store atomic i64 {code.emit(f'add i64 {task}, 1')}, ptr {turn} release, align 8")
                following.append(take())
            code.call("void", "free", f"ptr {memory}")

    def _define_task(self) -> None:
        code, program = self.code, self.program
        pointers = [f"%buffer{i}" for i in range(self.buffers + len(program.scratch))]
        memories = [f"%memory{i}" for i in range(len(self.grids))]
        shared = pointers[len(program.operands) + len(program.stores) :][: len(self.grids)]
        # Other threads write to the grids while this function runs.
        signature = ", ".join(f"ptr {'noalias ' * (each not in shared)}{each}" for each in (*pointers, *memories))
        head = f"internal void @task({signature}, ptr %turn, i64 %task) noinline"
        with code.function(head), contextlib.ExitStack() as opened:
            for grid, pointer, memory in zip(self.grids, shared, memories):
                opened.enter_context(grid.opened(pointer, memory, "%turn", code.at("i64", "%turn", 1), "%task"))
            vectors = host.vectors_of(code, "%task", self.task_vectors, self.tasks, self.vectors)
            with code.count(*vectors) as vector:
                first, is_new = host.rows_of(code, vector, self.lanes, program.rows)
                painters = [grid.update for grid in self.grids]
                Body(code, program, pointers, first, self.lanes, self.plan, painters).run(is_new)


def _register_lanes(program: KernelProgram) -> int:
    """As many lanes as one register has for the program's widest floats."""
    has_doubles = any(step.dtype.name in ("float64", "complex128") for step in program.steps)
    return (64 if features().get("avx512f") else 32) // (8 if has_doubles else 4)
