"""Loops, conditions and reductions of the kernel IR give the same on every target."""

import jax
import numpy as np
import pytest

from autopm.backend.targets.cpu import CpuTarget, when_compiled
from autopm.backend.targets.llvm import ptx
from autopm.backend.targets.xla import XlaTarget
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Coordinate, Paint, Store

F32, I32 = np.dtype("f4"), np.dtype("i4")
ROWS = 45


@pytest.fixture(params=["xla", "one thread", "three threads", "gpu"])
def run(request, written_as):
    target = XlaTarget(8)
    if request.param != "xla":
        written_as(request.param)
        target = CpuTarget()

    def call(kernel, arrays):
        given = [arrays[name] for name in (*kernel.operands, *kernel.paints)]
        results = jax.jit(lambda *own: when_compiled(target.run(kernel.program, own)))(*given)
        return dict(zip((*kernel.stores, *kernel.paints), map(np.ravel, results)))

    return call


def ragged_sums():
    """Each row sums the even entries among its first `count`, and counts the pairs of them, in nested loops."""
    builder, column = KernelBuilder(), Buffer(I32, (1, ROWS, 1))
    count, zero = builder.column("count", column), builder.literal(0, I32)
    with builder.loop(count) as k:
        entry, pairs = builder.load("table", Buffer(I32, (20,)), k), builder.carry(zero)
        with builder.when(builder.by("eq", builder.by("rem", builder.apply("add", entry, count), 2), 0)):
            kept = builder.carry(zero)
            builder.update(kept, entry)
        with builder.loop(builder.apply("sub", count, k)):
            later = builder.reduce("sum", pairs, builder.literal(1, I32))
        builder.update(pairs, later)
        total = builder.reduce("sum", zero, kept)
    paints = {"grid": Paint(Buffer(I32, (20,)), "sum", (count,), (total,))}
    return builder.kernel(ROWS, {"total": Store(column, (total,)), "pairs": Store(column, (pairs,))}, paints)


def test_each_row_has_its_own_trip_count(run):
    rng = np.random.default_rng(0)
    count, table = rng.integers(-2, 20, ROWS, I32), rng.integers(0, 100, 20, I32)
    got = run(ragged_sums(), {"count": count.reshape(1, -1, 1), "table": table, "grid": np.zeros(20, I32)})
    trips = np.maximum(count, 0)
    totals = [sum(x for x in table[:n] if (x + n) % 2 == 0) for n in trips]
    np.testing.assert_array_equal(got["total"], totals)
    np.testing.assert_array_equal(got["pairs"], trips * (trips + 1) // 2)
    np.testing.assert_array_equal(got["grid"], np.bincount(trips, totals, 20))


def strided_copies(scale, divisor):
    """Each of three rows copies 32 entries through scratch memory, and writes the positive ones and the sum."""
    builder, length = KernelBuilder(), 32
    row, stop = builder.add(Coordinate(I32, 1, 3)), builder.literal(length, I32)
    source, scratch = builder.operand("source", Buffer(F32, (400,))), builder.scratch(Buffer(F32, (length,)))
    copies, sums = builder.output("copies", Buffer(F32, (6 * length,))), builder.output("sums", Buffer(F32, (3,)))
    with builder.loop(stop, is_parallel=True) as k:
        at = builder.by("div", builder.by("add", builder.by("mul", k, scale), 1), divisor)
        builder.write(scratch, k, builder.read(source, builder.apply("add", row, at)))
    with builder.loop(builder.literal(6 * length, I32), is_parallel=True) as k:
        is_own = builder.apply("eq", builder.by("div", k, 2 * length), row)
        with builder.when(is_own):
            builder.write(copies, k, builder.literal(0, F32))
    with builder.loop(stop, is_parallel=True) as k:
        value = builder.read(scratch, k)
        with builder.when(builder.by("gt", value, 0)):
            builder.write(
                copies, builder.apply("add", builder.by("mul", row, 2 * length), builder.by("mul", k, 2)), value
            )
        total = builder.reduce("sum", builder.literal(1, F32), value)
    builder.write(sums, row, total)
    return builder.kernel(3, {}, {})


@pytest.mark.parametrize(("scale", "divisor"), [(1, 1), (3, 1), (11, 1), (1, 2), (1, 3)])
@pytest.mark.parametrize("target", [XlaTarget(8), CpuTarget()], ids=["xla", "cpu"])
def test_parallel_loops_at_any_stride(target, scale, divisor):
    source, program = (
        np.random.default_rng(0).integers(-9, 9, 400).astype(F32),
        strided_copies(scale, divisor).program,
    )
    copies, sums = jax.jit(lambda x: when_compiled(target.run(program, [x])))(source)
    picked = source[np.arange(3)[:, None] + (scale * np.arange(32) + 1) // divisor]
    np.testing.assert_array_equal(copies, np.stack([np.maximum(picked, 0), 0 * picked], -1).ravel())
    np.testing.assert_array_equal(sums, 1 + picked.sum(1))


def test_both_kinds_of_program_compile_to_ptx():
    assert all("bra" in ptx.assembly(kernel.program) for kernel in (ragged_sums(), strided_copies(3, 2)))


def test_a_value_that_escapes_its_loop_is_refused():
    builder = KernelBuilder()
    with builder.loop(builder.literal(3, I32)) as k:
        pass
    program = builder.kernel(ROWS, {"k": Store(Buffer(I32, (1, ROWS, 1)), (k,))}, {}).program
    with pytest.raises(ValueError, match="outside the statement that defines it"):
        ptx.assembly(program)
