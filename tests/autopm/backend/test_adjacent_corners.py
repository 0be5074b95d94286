"""Corners that are read and painted in pairs, and the rows for which that guess is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from autopm.backend.targets.llvm import adjacency
from planner.kernel.builder import KernelBuilder
from planner.kernel.program import Buffer, Paint
from tests.helpers import mesh_of, planned_ops


def paint_of(widths, shape):
    builder, f32 = KernelBuilder(), np.dtype("float32")
    x = [builder.column("x", Buffer(f32, (1, 64, len(shape))), after=dim) for dim in range(len(shape))]

    def cell(dim, step):
        corner = builder.by("add", builder.apply("floor", x[dim]), step)
        return builder.by("rem", builder.convert(corner, np.int32), shape[dim])

    offsets = [builder.offset([cell(*each) for each in enumerate(steps)], shape) for steps in np.ndindex(widths)]
    paint = Paint(Buffer(f32, (int(np.prod(shape)),)), "sum", tuple(offsets), (x[0],) * len(offsets))
    return builder.kernel(64, {}, {"grid": paint}).program


@pytest.mark.parametrize(
    ("widths", "groups", "strides"),
    [
        ((2, 2), [(0, 1), (2, 3)], {1, 7, 8}),
        ((1, 3), [(0, 1), (2,)], {1, 2}),
        ((3, 1), [(0,), (1,), (2,)], {7, 14}),
    ],
)
def test_corners_pair_up_along_the_last_dimension(widths, groups, strides):
    program = paint_of(widths, (5, 7))
    offsets = program.paints[0].offsets
    assert [tuple(map(offsets.index, each)) for each in adjacency.paired(program, offsets)] == groups
    assert adjacency.strides(program, offsets) == strides


def test_corners_that_come_from_a_floor_division_pair_up():
    def paint(x):
        cell = ((x[:, None] + jnp.arange(2.0)) % 64 // 1.0).astype(int)
        return jnp.zeros(64).at[cell].add(1)

    (region,) = [op for op in planned_ops(autopm.parallelize(paint, mesh_of(1)), np.ones(4096)) if op.bodies]
    offsets = region.kernel.program.paints[0].offsets
    assert adjacency.paired(region.kernel.program, offsets) == [offsets]


@pytest.mark.parametrize("way", ["one thread", "three threads"])
@pytest.mark.parametrize("size", [2, 13])
def test_pairs_that_wrap_are_clamped_or_fall_outside(way, size, written_as):
    written_as(way)
    at = np.random.default_rng(0).integers(-size - 3, size + 3, 203)

    def fn(grid, at):
        results = []
        for dtype in ("bool", "int8", "bfloat16", "float32", "float64"):
            cells = grid.astype(dtype)
            for first, second in (
                (at % size, (at + 1) % size),
                (at.clip(0, size - 1), (at + 1).clip(0, size - 1)),
            ):
                results += [cells[first], cells[second]]
        corners = at[:, None] + np.arange(3)
        weights = corners % 5 + 1
        for dtype in ("int8", "float32", "float64"):
            blank = jnp.zeros(size, dtype)
            results += [blank.at[each].add(weights.astype(dtype)) for each in (corners, corners % size)]
        return results

    grid = np.arange(size) * 5 % 7
    for got, want in zip(autopm.parallelize(fn, mesh_of(1))(grid, at), jax.jit(fn)(grid, at), strict=True):
        np.testing.assert_array_equal(got, want)


def test_rows_painted_out_of_order_give_the_same_bits_on_any_number_of_threads(written_as):
    cells, weights = np.arange(403) // 3, np.random.default_rng(0).normal(size=(403, 2)).astype("float32")

    def paint(way):
        written_as(way)

        def fn(at, weights):
            return jnp.zeros(101, weights.dtype).at[(at[:, None] + np.arange(2)) % 101].add(weights)

        return autopm.parallelize(fn, mesh_of(1))(cells, weights), jax.jit(fn)(cells, weights)

    (one, want), (three, _) = paint("one thread"), paint("three threads")
    np.testing.assert_array_equal(one, three)
    np.testing.assert_allclose(one, want, atol=1e-5)


def test_lookups_in_tables_that_fit_in_registers(written_as):
    written_as("one thread")
    at = np.random.default_rng(0).integers(-140, 140, 2003, np.int32)
    tables = [
        (np.arange(size) * 7 + 1).astype(dtype) for size in (48, 70, 100, 129) for dtype in ("float32", "int32")
    ]

    def fn(tables, at):
        return [table[table[at].astype("int32") % table.size] for table in tables]

    for got, want in zip(autopm.parallelize(fn, mesh_of(1))(tables, at), jax.jit(fn)(tables, at), strict=True):
        np.testing.assert_array_equal(got, want)
