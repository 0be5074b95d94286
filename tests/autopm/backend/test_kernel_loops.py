"""Loops, conditions and reductions of the kernel IR give the same on every target."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from autopm.backend.targets.cpu import CpuTarget, when_compiled
from autopm.backend.targets.llvm import ptx
from autopm.backend.targets.xla import XlaTarget
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Coordinate, Memory, Paint, Store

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
        stores = len(kernel.program.stores)
        return dict(
            zip((*kernel.stores[:stores], *kernel.paints, *kernel.stores[stores:]), map(np.ravel, results))
        )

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


def collatz():
    """Each row counts its steps to 1, and tallies their last digits, for itself and for all."""
    builder, column, shared = KernelBuilder(), Buffer(I32, (1, ROWS, 1)), Buffer(I32, (8,))
    start, zero, one = builder.column("start", column), builder.literal(0, I32), builder.literal(1, I32)
    own = builder.scratch(Buffer(I32, (4,)))
    with builder.loop(builder.literal(4, I32)) as k:
        builder.write(own, k, zero)
    with builder.repeat(builder.by("ne", start, 1)) as goes_on:
        x, steps = builder.carry(start), builder.reduce("sum", zero, one)
        is_odd = builder.by("eq", builder.by("and", x, 1), 1)
        following = builder.where(is_odd, builder.by("add", builder.by("mul", x, 3), 1), builder.by("div", x, 2))
        for memory in (own, Memory("paints", 0)):
            builder.combine(memory, builder.by("sub", builder.by("rem", x, 10), 1), one, "sum")
        builder.update(x, following)
        builder.update(goes_on, builder.by("ne", following, 1))
    stores = {"steps": Store(column, (steps,)), "twos": Store(column, (builder.read(own, one),))}
    paints = {"digits": Paint(shared, "sum", (zero,), (builder.literal(1000, I32),))}
    return builder.kernel(ROWS, stores, paints, guard=builder.by("gt", start, 0))


def test_while_loops_with_scratch_memory_under_a_guard(run):
    start = np.random.default_rng(0).integers(-5, 40, ROWS, I32)
    got = run(collatz(), {"start": start.reshape(1, -1, 1), "digits": np.zeros(8, I32)})
    paths = [[x] for x in start[start > 0]]
    for path in paths:
        while (x := path[-1]) != 1:
            path.append(3 * x + 1 if x % 2 else x // 2)
    digits = np.array([np.bincount(np.array(path[:-1], int) % 10, minlength=10) for path in paths])
    np.testing.assert_array_equal(got["steps"][start > 0], digits.sum(1))
    np.testing.assert_array_equal(got["twos"][start > 0], digits[:, 2])
    np.testing.assert_array_equal(got["digits"], digits.sum(0)[1:9] + 1000 * len(paths) * (np.arange(8) == 0))


def compaction(trips, width=12):
    """Each row lists the entries of 3 runs of a table that are multiples of 3, and adds them to a shared grid."""
    builder, column = KernelBuilder(), Buffer(I32, (1, ROWS, 1))
    zero, nowhere, count = builder.literal(0, I32), builder.literal(-1, I32), builder.column("count", column)
    row, listed = builder.add(Coordinate(I32, 1, ROWS)), builder.output("listed", Buffer(I32, (ROWS * width,)))
    first = builder.by("mul", row, width)
    with builder.loop(builder.literal(width, I32), is_parallel=True) as k:
        builder.write(listed, builder.apply("add", first, k), nowhere)
    with builder.loop(builder.literal(3, I32)) as run:
        found, largest = builder.carry(zero), builder.carry(nowhere)
        with builder.loop(count if trips is None else builder.literal(trips, I32), is_parallel=True) as k:
            at = builder.apply("add", builder.apply("mul", row, run), k)
            entry = builder.load("table", Buffer(I32, (130,)), at)
            is_kept = builder.by("eq", builder.by("rem", entry, 3), 0)
            slot, most = (
                builder.reduce("sum", found, builder.convert(is_kept, I32)),
                builder.reduce("max", largest, entry),
            )
            with builder.when(is_kept):
                place = builder.apply("add", first, builder.by("min", slot, width - 1))
                builder.combine(listed, place, entry, "set")
                builder.combine(Memory("paints", 0), entry, slot, "sum")
        builder.update(found, slot)
        builder.update(largest, most)
    stores = {"found": Store(column, (found,)), "largest": Store(column, (largest,))}
    return builder.kernel(ROWS, stores, {"grid": Paint(Buffer(I32, (50,)), "sum", (), ())})


@pytest.mark.parametrize("trips", [None, 21])
def test_running_totals_and_updates_in_order(run, trips):
    rng = np.random.default_rng(0)
    count, table = rng.integers(-2, 40, ROWS, I32), rng.integers(0, 60, 130, I32)
    got = run(compaction(trips), {"count": count.reshape(1, -1, 1), "table": table, "grid": np.zeros(50, I32)})
    listed, grid = np.full((ROWS, 12), -1), np.zeros(60, int)
    for row in range(ROWS):
        entries = [table[row * run + k] for run in range(3) for k in range(trips or count[row])]
        kept = [x for x in entries if x % 3 == 0]
        for slot, x in enumerate(kept):
            listed[row, min(slot, 11)] = x
            grid[x] += slot
        assert (got["found"][row], got["largest"][row]) == (len(kept), max(entries, default=-1))
    np.testing.assert_array_equal(got["listed"], listed.ravel())
    np.testing.assert_array_equal(got["grid"], grid[:50])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
@pytest.mark.parametrize(("components", "scale"), [(1, 1), (2, 7), (3, 1), (3, 7), (4, 0), (7, 1), (7, 7)])
def test_entries_are_read_whole_up_to_the_ends_of_their_table(dtype, components, scale, written_as):
    """Row i weighs the entries `(i + scale * k) % 41`, which are consecutive or not, and which wrap around."""
    written_as("one thread")
    table = np.random.default_rng(0).integers(-9, 9, (41, components)).astype(dtype)
    builder, totals = KernelBuilder(), []
    row = builder.add(Coordinate(I32, 1, ROWS))
    with builder.loop(builder.literal(27, I32), is_parallel=True) as k:
        entry = builder.by("rem", builder.apply("add", row, builder.by("mul", k, scale)), 41)
        for component in range(components):
            at = builder.offset([entry, builder.literal(component, I32)], table.shape)
            term = builder.convert(builder.load("table", Buffer(table.dtype, (table.size,)), at), I32)
            totals.append(builder.reduce("sum", builder.literal(0, I32), builder.apply("mul", term, k)))
    program = builder.kernel(ROWS, {"": Store(Buffer(I32, (1, ROWS, components)), tuple(totals))}, {}).program
    (got,) = jax.jit(lambda x: when_compiled(CpuTarget().run(program, [x])))(table.ravel())
    np.testing.assert_array_equal(
        got[0], np.arange(27) @ table[(np.arange(ROWS)[:, None] + scale * np.arange(27)) % 41]
    )


@pytest.mark.parametrize("entries", [5, 3000], ids=["with copies", "without"])
def test_shared_grids_have_the_same_bits_for_any_number_of_threads(entries, written_as):
    builder, rows, rng = KernelBuilder(), 1000, np.random.default_rng(0)
    listed, x = rng.integers(-1, entries + 1, (rows, 20), I32), rng.normal(size=(1, rows, 3)).astype(F32)
    row = builder.add(Coordinate(I32, 1, rows))
    with builder.loop(builder.literal(20, I32), is_parallel=True) as k:
        entry = builder.load("listed", Buffer(I32, (listed.size,)), builder.offset([row, k], listed.shape))
        for component in range(3):
            at = builder.offset([entry, builder.literal(component, I32)], (entries, 3))
            builder.combine(
                Memory("paints", 0), at, builder.column("x", Buffer(F32, x.shape), 0, component), "sum"
            )
    program = builder.kernel(rows, {}, {"grid": Paint(Buffer(F32, (3 * entries,)), "sum", (), ())}).program
    grids = []
    for way in ("one thread", "three threads"):
        written_as(way)
        call = jax.jit(lambda *own: when_compiled(CpuTarget().run(program, own)))
        grids += [call(listed.ravel(), x, np.ones(3 * entries, F32))[0] for _ in range(3)]
    assert len({np.asarray(grid).tobytes() for grid in grids}) == 1
    want = np.ones((entries + 2, 3))
    np.add.at(want, listed + 1, x[0, :, None])
    np.testing.assert_allclose(grids[0], want[1:-1].ravel(), atol=1e-6 * np.abs(want).max())


def test_an_output_in_place_keeps_what_no_row_changes(run):
    builder, flat = KernelBuilder(), Buffer(I32, (2 * ROWS,))
    row, x = builder.add(Coordinate(I32, 1, ROWS)), builder.column("x", Buffer(I32, (1, ROWS, 1)))
    builder.combine(builder.output("new", flat), builder.by("mul", row, 2), x, "sum")
    kernel = builder.kernel(ROWS, {}, {}, guard=builder.by("gt", x, 0))
    program = replace(kernel.program, operands=(*kernel.program.operands, flat), aliases=((1, 0),))
    x, old = np.random.default_rng(0).integers(-5, 5, (1, ROWS, 1), I32), np.arange(2 * ROWS, dtype=I32)
    got = run(kernel._replace(program=program, operands=("x", "old")), {"x": x, "old": old})
    np.testing.assert_array_equal(got["new"], old + np.outer(np.maximum(x, 0), [1, 0]).ravel())


@pytest.mark.parametrize("trips", [(100_003,), (3001, 33), (47, 45, 49)])
def test_long_sums_are_accurate(run, trips):
    builder, column, terms = KernelBuilder(), Buffer(F32, (1, 3, 1)), np.prod(trips)

    def summed(start, count, *inner):
        with builder.loop(builder.literal(count, I32), is_parallel=not inner):
            if not inner:
                return builder.reduce("sum", start, builder.column("x", column))
            builder.update(total := builder.carry(start), summed(total, *inner))
        return total

    total = summed(builder.literal(0, F32), *trips)
    x = np.array([0.1, -np.inf, 1 / 3], F32)
    got = run(builder.kernel(3, {"total": Store(column, (total,))}, {}), {"x": x.reshape(1, -1, 1)})
    np.testing.assert_allclose(got["total"], terms * x.astype(float), rtol=5e-7)


def test_both_kinds_of_program_compile_to_ptx():
    assert all("bra" in ptx.assembly(kernel.program) for kernel in (ragged_sums(), strided_copies(3, 2)))
    assert all("atom" in ptx.assembly(kernel.program) for kernel in (collatz(), compaction(None)))


def test_a_value_that_escapes_its_loop_is_refused():
    builder = KernelBuilder()
    with builder.loop(builder.literal(3, I32)) as k:
        pass
    program = builder.kernel(ROWS, {"k": Store(Buffer(I32, (1, ROWS, 1)), (k,))}, {}).program
    with pytest.raises(ValueError, match="outside the statement that defines it"):
        ptx.assembly(program)
