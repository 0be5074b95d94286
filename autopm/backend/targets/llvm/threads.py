"""A parallel loop on XLA's own thread pool.

The calling thread takes tasks just as the workers do, and then waits only for tasks that have already started. So
the loop ends even if the pool is busy with other devices. A worker may start after the loop has ended, so the
shared state is on the heap and has a reference count.
"""

from __future__ import annotations

from autopm.backend.targets.llvm import ffi
from autopm.backend.targets.llvm.code import Code

PARALLEL_LOOP = "autopm_parallel_loop"
# The shared words: the next task, the number of finished tasks, the reference count, and the arguments.
_SHARED = ("next", "done", "references", "tasks", "work", "job")


def parallel_loop() -> Code:
    """Defines `PARALLEL_LOOP(frame, work, job, tasks, threads)`, which calls `work(job, i)` for each task i."""
    code = Code()

    def field(name: str) -> str:
        return code.at("i64", "%shared", _SHARED.index(name))

    def add(name: str, amount: int) -> str:
        return code.emit(f"atomicrmw add ptr {field(name)}, i64 {amount} acq_rel")

    with code.function("internal void @take_tasks(ptr %shared) noinline"):
        tasks, work, job = (
            code.emit(f"load {kind}, ptr {field(name)}") for kind, name in zip(("i64", "ptr", "ptr"), _SHARED[3:])
        )
        with code.repeat([("i64", add("next", 1))], lambda task: code.emit(f"icmp slt i64 {task}, {tasks}")) as (
            (task,),
            following,
        ):
            code.do(f"call void {work}(ptr {job}, i64 {task})")
            add("done", 1)
            following.append(add("next", 1))
    with (
        code.function("internal void @release(ptr %shared) noinline"),
        code.when(code.emit(f"icmp eq i64 {add('references', -1)}, 1")),
    ):
        code.call("void", "free", "ptr %shared")
    with code.function("internal void @worker(ptr %shared)"):
        code.do("call void @take_tasks(ptr %shared)\ncall void @release(ptr %shared)")
    with code.function(f"void @{PARALLEL_LOOP}(ptr %frame, ptr %work, ptr %job, i64 %tasks, i64 %threads)"):
        code.do(f"%shared = bitcast ptr {code.call('ptr', 'malloc', f'i64 {8 * len(_SHARED)}')} to ptr")
        for name, value in zip(_SHARED, ("i64 0", "i64 0", "i64 %threads", "i64 %tasks", "ptr %work", "ptr %job")):
            code.do(f"store {value}, ptr {field(name)}")
        with (
            code.count(1, "%threads"),
            code.when(code.emit(f"xor i1 {ffi.schedule(code, '@worker', '%shared')}, true")),
        ):
            add("references", -1)
        code.do("call void @take_tasks(ptr %shared)")

        def is_busy() -> str:
            done = code.emit(f"load atomic i64, ptr {field('done')} acquire, align 8")
            return code.emit(f"icmp slt i64 {done}, %tasks")

        with code.repeat([], is_busy):
            code.call("i32", "sched_yield")
        code.do("call void @release(ptr %shared)")
    return code
