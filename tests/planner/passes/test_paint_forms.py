"""However corners and particles are arranged, a paint or a read gets the plan and the values of the plain form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from bench.corpus import _pm
from tests.helpers import assert_same, noise
from tests.planner.passes import paint_forms as forms
from tests.planner.passes.printed import around, assert_keeps, assert_rewrites, f32, i32


def in_pieces(functions, count):
    return {f"{each.__name__} of {count}": functools.partial(each, count) for each in functions}


def positions(displacement):
    return (_pm.lattice(displacement.shape[:3]) + displacement).reshape(-1, 3)


def painting(paint):
    return lambda field, displacement: paint(positions(displacement), field.shape)


def reading(read):
    return lambda field, displacement: read(field, positions(displacement)).reshape(field.shape)


def gradient(fn):
    return jax.grad(lambda field, displacement: (fn(field, displacement) ** 2 * field).sum(), (0, 1))


PAINTS = {**forms.PAINTS, **in_pieces(forms.PAINTS_IN_PIECES, 2)}
READS = {**forms.READS, **in_pieces(forms.READS_IN_PIECES, 2)}
PLAIN_PAINT, PLAIN_READ = painting(_pm.paint), reading(_pm.read)


def summary(fn, mesh=(4, 2), n=64):
    with jax.enable_x64(False):
        plan = autopm.parallelize(fn, autopm.ProcessMesh(mesh)).plan(f32(n, n, n), f32(n, n, n, 3))
    return plan.peak_bytes, plan.moved_bytes, sum(op.kind == "region" for op in plan.ops)


@functools.cache
def plain_summary(fn, differentiated=False, **options):
    return summary(gradient(fn) if differentiated else fn, **options)


@pytest.mark.parametrize("name", PAINTS)
def test_a_paint_gets_the_plain_plan(name):
    expected = plain_summary(PLAIN_PAINT)
    if name.startswith("pieces_corner_by_corner"):  # eight separate puts choose a halo of their own
        expected = summary(painting(functools.partial(forms.pieces_corner_by_corner, 1)))
    assert summary(painting(PAINTS[name])) == expected


@pytest.mark.parametrize("name", ["ravelled", "concatenated", "tiled"])
def test_a_paint_by_flat_cell_ids_gets_the_plain_plan(name):
    plain = painting(functools.partial(forms.flat_paint, forms.cic))
    assert summary(painting(forms.FLAT_PAINTS[name]), (8, 8)) == summary(plain, (8, 8))


@pytest.mark.parametrize("name", ["ravelled", "concatenated", *in_pieces(forms.READS_IN_PIECES, 2)])
def test_the_gradient_of_a_read_gets_the_plain_plan(name):
    assert summary(gradient(reading(READS[name]))) == plain_summary(PLAIN_READ, True)


@pytest.mark.parametrize("name", ["tiled", "summed_as_a_stack of 2", "strided of 2", "by_rows_of_a_reshape of 2"])
def test_the_gradient_of_a_paint_gets_the_plain_plan(name):
    assert summary(gradient(painting(PAINTS[name]))) == plain_summary(PLAIN_PAINT, True)


@pytest.mark.parametrize(
    "paint", [forms.in_turn, pytest.param(forms.summed, marks=pytest.mark.slow)], ids=["in turn", "summed"]
)
def test_a_paint_in_256_pieces_gets_the_plain_plan(paint):
    def nearest(count, pos, shape):
        """One cell for each particle, which traces several times faster."""
        grid = jnp.zeros(shape)
        for cell in jnp.array_split(pos.astype(int), count):
            grid = grid.at[cell[:, 0], cell[:, 1], cell[:, 2]].add(1.0, mode="clip", wrap_negative_indices=False)
        return grid

    paint = nearest if paint is forms.in_turn else paint
    whole, pieces = (painting(functools.partial(paint, count)) for count in (1, 256))
    assert summary(pieces, (8, 8)) == summary(whole, (8, 8))


def test_reads_into_many_slices_get_the_plain_plan():
    def read(count, field, pos):
        out, cell, size = jnp.zeros(len(pos)), pos.astype(int), len(pos) // count
        for start in range(0, len(pos), size):
            out = out.at[start : start + size].set(field[tuple(cell[start : start + size].T)])
        return out

    whole, pieces = (reading(functools.partial(read, count)) for count in (1, 64))
    assert summary(pieces) == summary(whole)


def quick_or_slow(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", quick_or_slow(PAINTS, ["tiled", "strided of 2"]))
def test_a_paint_and_its_gradient_have_the_right_values(name):
    assert_same(gradient(painting(PAINTS[name])), noise(12, 12, 12), noise(12, 12, 12, 3), halo=1)


@pytest.mark.parametrize("name", quick_or_slow(READS, ["transposed_and_ravelled", "read_into_slices of 2"]))
def test_a_read_and_its_gradient_have_the_right_values(name):
    assert_same(gradient(reading(READS[name])), noise(12, 12, 12), noise(12, 12, 12, 3), halo=1)


def test_flat_corners_in_chunks_keep_their_locality():
    def paint(pos, shape):
        def add(grid, chunk):
            x, y, z, weight = (each.ravel() for each in forms.cic(chunk, shape))
            return grid.at[x, y, z].add(weight), None

        return lax.scan(add, jnp.zeros(shape), pos.reshape(4, -1, 3))[0]

    assert summary(painting(paint)) == plain_summary(PLAIN_PAINT)


def test_work_on_flat_corners_keeps_its_values():
    """Each kind of op that is unflattened, and some that are not."""

    def fn(field, displacement):
        x, y, z, weight = forms.tiled(positions(displacement), field.shape)
        values = jnp.stack([field, -field], -1)[x, y, z] * weight[:, None]
        half = len(weight) // 2
        parts = values[half:].T, values[1:][:half], jnp.cumsum(values, 0), values[::-1]
        return values.T @ weight, values.max(0), (values * jnp.arange(2 * half)[:, None]).sum(1), parts

    assert_same(fn, noise(8, 8, 8), noise(8, 8, 8, 3), halo=1)


def test_unrelated_catalogues_are_not_taken_for_corners():
    def read(grid, first, second):
        return grid[jnp.concatenate([first, second])], grid[jnp.stack([first, second]).ravel()]

    assert_keeps(around("unflatten_corners", read, f32(400), i32(400), i32(400)))


def test_flat_corners_are_unflattened():
    def read(grid, cell):
        flat = (cell[:, None] + np.arange(2, dtype="int32")).reshape(-1, 1)
        return lax.gather(grid, flat, lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="clip")

    assert_rewrites(
        around("unflatten_corners", read, f32(64), i32(64)),
        """
        (%0: f32[64], %1: i32[64])
        %2: i32[64,1] = reshape %1
        %3: i32[1,2] = constant[[[0, 1]]]
        %4: i32[64,2] = add %2 %3
        %5: i32[128] = reshape %4
        %6: i32[] = constant[0]
        %7: i32[] = constant[63]
        %8: i32[128] = clamp %6 %5 %7
        %9: f32[128] = take[*] %0 %8
        return %9
        """,
        """
        (%0: f32[64], %1: i32[64])
        %2: i32[64,1] = reshape %1
        %3: i32[1,2] = constant[[[0, 1]]]
        %4: i32[64,2] = add %2 %3
        %5: i32[] = constant[0]
        %6: i32[] = constant[63]
        %7: i32[64,2] = clamp %5 %4 %6
        %8: f32[64,2] = take[*] %0 %7
        %9: f32[128] = reshape %8
        return %9
        """,
    )


def test_pieces_that_do_not_cover_an_array_once_keep_their_values():
    def fn(grid, cell, weight):
        def paint(part, onto=0.0):
            return (jnp.zeros_like(grid) + onto).at[cell[part]].add(weight[part])

        first, second = slice(0, 100), slice(100, 400)
        kept = paint(first, grid)
        return (
            paint(first) + paint(slice(99, 400)),
            paint(slice(0, 400, 3)) + paint(slice(1, 400, 3)),
            paint(second, paint(first, 1.0)) + paint(slice(5, 7), grid) + grid[:1] + 2,
            (kept, paint(second, kept)),
            grid.at[cell[first]].max(weight[first]).at[cell[second]].max(weight[second]) + 1,
            grid.at[cell[first]].max(weight[first]).at[cell[second]].add(weight[second]),
        )

    assert_same(fn, noise(400), np.random.default_rng(0).integers(0, 400, 400), noise(400, seed=1))


def test_crowded_histograms_keep_their_partial_sums():
    def count(bins):
        return sum(jnp.zeros(2).at[piece].add(0.3) for piece in jnp.split(bins, 2))

    assert_keeps(around("join_pieces", count, i32(4096)))
