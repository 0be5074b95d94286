"""Programs, reduced from random ones, on which autopm once went wrong. tests/test_fuzz.py runs them all."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autopm import shard_tensor as shard
from planner.passes.rewriting import MemoryPolicy
from tests.fuzz.comparison import EXACT, GRADIENT, SUMMED, Settings, Tolerance
from tests.fuzz.library import chunked, paint, read, score, through_a_shard_map

REGRESSIONS = {}


def regression(*args, tolerance=EXACT, **settings):
    """Registers a function with its arguments and its `Settings`."""

    def register(fn):
        REGRESSIONS[fn.__name__] = (
            fn,
            args,
            Settings(**settings),
            GRADIENT if "gradient" in settings else tolerance,
        )
        return fn

    return register


def quarters(*shape, dtype="float64"):
    """Multiples of 1/4 between -3 and 3, whose sums are exact."""
    return (np.random.default_rng(shape).integers(-12, 13, shape) / 4).astype(dtype)


def wild(*shape, dtype="float64"):
    """The same, with NaN and both infinities in a tenth of the places."""
    x = quarters(*shape, dtype=dtype)
    x.flat[1::30], x.flat[12::30], x.flat[23::30] = np.nan, np.inf, -np.inf
    return x


def indices(*shape, below, dtype="int64"):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def positions(count, grid, dtype="float64"):
    """Multiples of 1/2, anywhere in the grid or just outside it."""
    return (indices(count, len(grid), below=2 * np.array(grid) + 4) / 2 - 1).astype(dtype)


def whole_number(row):
    return jnp.clip(jnp.nan_to_num(row.sum()), -9, 9).astype("int32")


def doubled_while_positive(row):
    """Its loop would never end for a row that takes the other branch."""

    def loop(row):
        return lax.while_loop(lambda c: c[0] < 9, lambda c: (2 * c[0], -c[1]), (whole_number(row), row))[1]

    return lax.cond(whole_number(row) > 0, loop, lambda row: row, row)


# Empty arrays


@regression(np.zeros((4, 0, 24, 1), "int16"), np.array([-1, 0, 23, 0]), mesh=(2, 2), halo=3, kernels="xla")
def an_empty_result_stays_replicated(x, starts):
    total = shard(x.sum((0, 3), keepdims=True), [-1, -1, (0, 1), -1])
    return [lax.dynamic_update_slice(jnp.roll(total, (5, -5, -3), (0, 1, 2)), total, list(starts))]


@regression(np.zeros((0, 11, 6), "float32"), mesh=(3,), halo=0, kernels="xla", gradient="outside")
def the_gradient_of_an_empty_array(x):
    x = shard(x, [-1, 0, -1])
    return score(jnp.fft.fftshift(x, 2), jnp.diagonal(x))


@regression(indices(3, 0, 8, 1, 6, below=9), indices(1, 7, 0, 3, below=9), mesh=(5,), halo=1)
def a_contraction_over_an_empty_dimension(x, y):
    return [lax.dot_general(x, shard(y, [-1, 0, -1, -1]), (((0, 1), (3, 2)), ((3,), (0,))))]


# Windows, gathers and scatters


@regression(np.array([-np.inf, 0.25, np.inf]), np.zeros(1, "uint32"), np.array([np.inf]), mesh=(5,), halo=0)
def an_update_with_fewer_elements_than_devices(x, start, update):
    x = lax.dynamic_update_slice(lax.cumsum(x, 0, reverse=True), shard(update, [0]), list(start))
    return [jax.checkpoint(lambda x: x + jnp.roll(x, 3))(x)]


@regression(quarters(216), quarters(3), np.array([39], "int16"), mesh=(4,), halo=3, kernels="xla")
def a_dynamic_slice_of_everything_at_a_sharded_start(x, tail, start):
    joined = shard(jnp.concatenate([x, -x, tail]), [0])
    return [shard(lax.dynamic_slice(joined, list(shard(start, [0])), joined.shape), [0])]


@regression(quarters(62), indices(8, 8, 2, below=(9, 62)), quarters(8, 2, 2, 8), mesh=(2,), halo=0)
def overlapping_windows_are_set_in_the_order_of_one_device(row, starts, windows):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    return [lax.scatter(jnp.broadcast_to(row, (8, 62)), shard(starts, [0, -1, -1]), windows, numbers, mode="clip")]


@regression(quarters(12, 1, 8), quarters(2, 1, 2, 216), mesh=(2, 3), halo=2, gradient="inside")
def the_gradient_of_overlapping_windows_goes_to_the_one_that_was_kept(x, windows):
    starts = indices(1, 216, 2, below=(8, 12), dtype="int32")
    numbers = lax.ScatterDimensionNumbers((0, 2), (), (2, 0), (1,), (0,))
    return score(lax.scatter(x, starts, windows, numbers, mode="clip"))


@regression(
    wild(1, 6, 1, 4), np.array([[1, 0], [2**62 - 1, 0], [2**32 + 2, 0], [-1, 0]] * 16), mesh=(2, 4), halo=0
)
def a_filling_gather_narrows_its_indices_as_jax_does(x, starts):
    rows = lax.gather(x, starts, lax.GatherDimensionNumbers((1,), (0, 1, 2), (1, 3)), (1, 1, 1, 4), mode="fill")
    return [shard(jnp.tile(rows, (2, 1)), [(0, 1), -1])]


@regression(indices(5, 4, 4, below=9, dtype="uint8"), indices(3, 2, 8, 2, below=(5, 2)), mesh=(2, 4), halo=0)
def strays_whose_index_vectors_are_sharded(x, starts):
    starts, numbers = shard(starts, [1, -1, -1, 0]), lax.GatherDimensionNumbers((0, 2), (1,), (1, 2))
    return [shard(x.all((0, 1)), [(0, 1)]), lax.gather(x, starts, numbers, (2, 1, 4), mode="fill", fill_value=1)]


@regression(wild(8, 24), wild(16, 2, 1, 5, 1), mesh=(2, 2), halo=0, gradient="inside")
def the_gradient_of_a_scattered_maximum_with_nan(x, windows):
    starts = indices(16, 5, 1, 2, below=(25, 8), dtype="uint8")
    return score(lax.scatter_max(x, starts, windows, lax.ScatterDimensionNumbers((1, 2), (), (1, 0)), mode="clip"))


@regression(wild(97, dtype="float32"), np.full((1, 1, 1), -1, "float32"), mesh=(2,), tolerance=SUMMED)
def a_padded_convolution_of_a_pooled_vector(x, kernel):
    pooled = shard(lax.reduce_window(shard(x, [0]), -np.inf, lax.max, (3,), (1,), ((1, 0),)), [0])
    total = lax.scan(lambda total, item: (total + item, None), jnp.zeros((), x.dtype), pooled)[0]
    return [jnp.clip(total, 0, 2), lax.conv_general_dilated(pooled[None, None], kernel, (1,), ((2, 0),))]


@regression(quarters(12, 16, 1, 6), mesh=(2, 2), halo=3, gradient="inside")
def the_gradient_of_a_maximum_over_windows_that_are_mostly_padding(x):
    padding = ((0, 0), (0, 0), (2, 2), (1, 2))
    return score(lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3, 3), (3, 3, 1, 2), padding))


# Maps over rows, and users' own shard_maps


@regression(wild(192, 4), mesh=(2, 2), halo=3, kernels="xla")
def a_map_whose_rows_have_their_own_trip_counts(x):
    x = lax.map(lambda row: lax.fori_loop(0, whole_number(row), lambda _, c: -c, row), x)
    return [lax.reduce_window(x, np.inf, lax.min, (3, 1), (3, 1), "VALID")]


@regression(wild(4, 8), np.array([7, 3, 7, 2, 6, 3, 0]), mesh=(1, 4), halo=1)
def a_mapped_branch_does_not_run_for_the_other_rows(x, rows):
    mapped = lax.map(doubled_while_positive, shard(x, [0, 1]).reshape(-1, 4))
    return [jnp.take(shard(mapped, [-1, 1]), rows, 0, mode="wrap")]


@regression(wild(1, 16, 6, 21, dtype="float32"), mesh=(3, 2), halo=1)
def a_map_beside_a_shard_map_of_the_same_array(x):
    return [lax.map(doubled_while_positive, x.ravel()), through_a_shard_map(x)]


@regression(quarters(16, 4), quarters(64, 2, 2), mesh=(8,), halo=0, gradient="outside")
def the_gradient_of_a_map_whose_rows_widen(x, windows):
    starts, numbers = indices(64, 1, below=16, dtype="uint32"), lax.ScatterDimensionNumbers((1, 2), (), (0,))
    x = lax.scatter_sub(shard(x, [0, -1]), starts, windows, numbers, mode="clip")
    return score(lax.map(lambda item: jnp.broadcast_to(item, 12).max(), x.ravel()))


@regression(indices(12, 24, below=9, dtype="int16"), mesh=(8,), halo=1)
def a_small_loop_whose_operands_come_from_a_shard_map(x):
    total = through_a_shard_map(shard(x, [0, -1]).sum(keepdims=True))
    return [lax.scan(lambda c, row: (c - row.sum() + 1, row[::-1]), jnp.zeros((), total.dtype), total)[1]]


@regression(quarters(2, 5, 6), positions(480, (2, 5, 6)), mesh=(2, 3), halo=2, kernels="xla", tolerance=SUMMED)
def a_chunked_paint_onto_the_result_of_a_shard_map(grid, x):
    grid = through_a_shard_map(shard(grid, [0, 1, -1])) + shard(grid[:, :1], [0, -1, 1])
    return [chunked(lambda grid, x: (paint(grid, x, True, "int32"), None), grid, x, 235, True)[0]]


# Masks and zeros. Where XLA leaves NaN × False or the sign of a zero open, only the values are compared.


@regression(wild(215), np.int32(99), mesh=(3, 2), halo=1)
def nan_times_a_visible_mask_is_zero(x, seed):
    return [x * jax.vmap(jax.random.bernoulli)(jax.random.split(jax.random.key(seed), len(x)))]


@regression(quarters(216), mesh=(5,), halo=3, kernels="xla", tolerance=SUMMED)
def products_with_constant_masks(x):
    x, constant = shard(x, [0]), shard(jnp.asarray(quarters(216)), [0])
    drawn = jax.vmap(jax.random.bernoulli)(jax.random.split(jax.random.key(58), len(x)))
    return [x * drawn, constant * (constant > 0).astype(x.dtype)]


@regression(quarters(35, 2), -quarters(35, 2)[::-1], mesh=(2, 3), tolerance=SUMMED)
def products_with_masks_in_control_flow_that_runs_once(x, y):
    mask = (shard(y, [0, 1]) > 0).astype(x.dtype)
    looped = lax.fori_loop(0, 1, lambda _, c: c * mask, x)
    branched = lax.cond(y.size > 0, lambda c: c * mask, jnp.negative, x)
    return [looped, shard(branched, [1, 0]), lax.map(lambda pair: pair[0] * pair[1], (x[:1], mask[:1]))]


@regression(quarters(8, 24, 3), positions(48, (8, 24, 3)), mesh=(2, 2), halo=0, kernels="xla", tolerance=SUMMED)
def a_read_of_negative_zeros(grid, x):
    return [read(shard(jnp.where(grid > 1, -0.0, grid), [-1, (1, 0), -1]), x, True, "int32")]


@regression(wild(16, 1, 5), positions(80, (16, 1, 5)), mesh=(2,), halo=1, tolerance=SUMMED)
def a_paint_onto_negative_zeros_and_nan(grid, x):
    return [paint(-grid, shard(x, [0, -1]), True, "int32")]


@regression(quarters(1, 7, 2, 3), mesh=(8,), halo=0, kernels="xla", tolerance=Tolerance(768))
def a_branch_cut_sees_the_imaginary_zero_of_the_mean_mode(x):
    x, axes = shard(x, [-1, 0, -1, -1]), (3, 2, 0)
    is_mean = sum(lax.broadcasted_iota("int32", x.shape, axis) for axis in axes) == 0
    roots = jnp.where(is_mean, jnp.sqrt(jnp.fft.fftn(x - 16, axes=axes)), 0)
    return [jnp.fft.ifftn(roots, axes=axes)]


@regression(quarters(11, 4), quarters(31, 22), mesh=(2, 4), halo=0, tolerance=SUMMED)
def a_scatter_onto_the_rows_of_a_reversed_scan(x, windows):
    def step(count, row):
        return count + 1, lax.switch(whole_number(row), [jnp.negative, jnp.flip, jnp.zeros_like], row)

    rows = lax.scan(step, 0, x.reshape(-1, 2), reverse=True)[1]
    starts = shard(jnp.zeros((31, 1), "int16"), [(0, 1), -1])
    return [lax.scatter_add(rows.T, starts, windows, lax.ScatterDimensionNumbers((1,), (0,), (0,)))]


# Gradients with strays


@regression(quarters(16, 1), positions(16, (16, 1)), mesh=(5,), halo=1, kernels="xla", gradient="outside")
def the_gradient_of_a_read_from_a_grid_one_cell_wide(grid, x):
    return score(read(grid, x, True, "int16"))


@regression(
    quarters(5, 3, 16),
    mesh=(2, 2),
    halo=(2, 0, 1),
    reach=3.0,
    gradient="outside",
    memory_policy=MemoryPolicy(True, False, 3, False),
)
def a_round_of_strays_has_a_slot_even_where_none_is_expected(x):
    x = lax.fori_loop(0, 1, lambda _, c: jnp.flip(c, 2) - c, shard(x, [0, 1, -1]))
    i, j, k = jnp.indices(x.shape)
    return score(x[jnp.abs(i - 1), (j + 1) % 3, k] - x[(i + 1) % 5, (j - 3) % 3, jnp.clip(k - 3, 0, 15)])


@regression(quarters(1, 2, 16), positions(32, (1, 2, 16)), mesh=(3, 1), halo=3, kernels="xla", gradient="inside")
def the_gradient_of_reads_in_padded_chunks(grid, x):
    chunks = jnp.pad(x, ((0, 3), (0, 0)), constant_values=-7).reshape(-1, 7, 3)
    values, i = lax.map(lambda x: read(grid, x, True, "int32"), chunks).ravel()[:32], jnp.arange(32)
    return score(values[i * 3 % 32] - values[31 - i])
