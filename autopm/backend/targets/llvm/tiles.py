"""Machine code for a program with `outputs`, whose rows are large pieces of work, such as the tiles of a stencil.

Each row is one task for XLA's threads, and the vector lanes go to its parallel loops.
"""

from __future__ import annotations

from autopm.backend.targets.llvm import ffi
from autopm.backend.targets.llvm.body import Body
from autopm.backend.targets.llvm.code import Code
from autopm.backend.targets.llvm.handlers import features
from autopm.backend.targets.llvm.lanes import LanePlan
from autopm.backend.targets.llvm.memory import CACHE_LINE
from autopm.backend.targets.llvm.threads import PARALLEL_LOOP
from planner.kernel.program import Column, KernelProgram, Literal, Load
from planner.sharding.layout import ceil_div


def suits(program: KernelProgram) -> bool:
    """Whether the program has only outputs, and reaches its arrays by `Read` and `Write`, constants apart."""
    steps = program.steps
    gathers = (
        isinstance(x, Column) or (isinstance(x, Load) and not isinstance(steps[x.offset], Literal)) for x in steps
    )
    return bool(program.outputs) and not (program.stores or program.paints or any(gathers))


def loop_lanes(program: KernelProgram) -> int:
    """As many lanes as one register has for the widest type in memory."""
    widest = max(buffer.dtype.itemsize for buffer in (*program.operands, *program.outputs, *program.scratch))
    return (64 if features().get("avx512f") else 32) // min(max(widest, 4), 8)


def module(program: KernelProgram, threads: int) -> Code:
    """Defines the FFI handler. A *job* is an array of pointers to the program's operands and outputs."""
    code, count = Code(), len(program.operands) + len(program.outputs)
    pointers = [f"%buffer{i}" for i in range(count + len(program.scratch))]
    with code.function(f"internal void @row({', '.join(f'ptr {each}' for each in pointers)}, i64 %row) noinline"):
        Body(code, program, pointers, "%row", 1, LanePlan(program, loop_lanes(program), masks_tails=False)).run()

    with code.function("internal void @task(ptr %job, i64 %row)"):
        given = [code.emit(f"load ptr, ptr {code.at('ptr', '%job', i)}") for i in range(count)]
        starts = [0]
        for buffer in program.scratch:
            starts.append(starts[-1] + CACHE_LINE * ceil_div(buffer.size * buffer.dtype.itemsize, CACHE_LINE))
        # Scratch memory may be as large as a cache, which is too much for some threads' stacks.
        scratch = code.call("ptr", "aligned_alloc", f"i64 {CACHE_LINE}", f"i64 {max(starts[-1], CACHE_LINE)}")
        given += [code.at("i8", scratch, start) for start in starts[:-1]]
        code.do(f"call void @row({', '.join(f'ptr {each}' for each in given)}, i64 %row)")
        code.call("void", "free", f"ptr {scratch}")

    with ffi.handler(code, len(program.operands), len(program.outputs)) as buffers:
        job = code.stack(f"[{count} x ptr]")
        for i, buffer_address in enumerate(buffers):
            code.do(f"store ptr {buffer_address}, ptr {code.at('ptr', job, i)}")
        counts = f"i64 {program.rows}", f"i64 {min(threads, program.rows)}"
        code.call("void", PARALLEL_LOOP, "ptr %frame", "ptr @task", f"ptr {job}", *counts)
    return code
