"""Ways in which published codes write a paint, a read or a stencil get the plan of the plainest way."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from bench.corpus import _pm
from tests.helpers import assert_same, noise
from tests.planner.passes.printed import around, assert_keeps, f32

N = 16
CUBE = (N, N, N)
WIDE = np.array(list(itertools.product(range(4), repeat=3)))


def positions(displacement):
    return (_pm.lattice(displacement.shape[:3]) + displacement).reshape(-1, 3)


def cells(pos, n=N):
    return tuple(jnp.floor(pos).astype(int).T % n)


def scan_over_corners(d):
    pos = positions(d)

    def add(grid, offset):
        return grid.at[cells(pos + offset, len(d))].add((pos - offset).prod(-1)), None

    grid = lax.scan(add, jnp.zeros(d.shape[:3]), _pm.CORNERS, reverse=True)[0]
    return lax.map(lambda offset: grid[cells(pos + offset, len(d))], _pm.CORNERS).sum(0).reshape(grid.shape)


def nested_counters(d):
    def add(i, j, grid):
        return grid.at[cells(positions(d) + jnp.array([i, j, 0]), len(d))].add(i - j)

    return lax.fori_loop(-1, 2, lambda i, g: lax.fori_loop(0, 2, lambda j, g: add(i, j, g), g), d[..., 0])


def stacked_corners(d):
    cell, weight = _pm.cic(positions(d), d.shape[:3])
    stacks = tuple(each.T for each in cell), weight.T
    return lax.scan(lambda grid, x: (grid.at[x[0]].add(x[1]), None), jnp.zeros(d.shape[:3]), stacks)[0]


def single_particles(d):
    pos = positions(d)

    def add(i, grid):
        return lax.fori_loop(0, 2, lambda j, g: g.at[cells(pos[i] + j, len(d))].add(pos[i, 0]), grid)

    grid = lax.fori_loop(0, len(pos), add, jnp.zeros(d.shape[:3]))
    read = lax.fori_loop(0, len(pos), lambda i, out: out.at[i].set(grid[cells(pos[i], len(d))]), pos[:, 0])
    return read.reshape(grid.shape)


def counted_chunks(d):
    pos, size = positions(d), len(d) ** 3 // 8

    def chunk(start):
        return lax.dynamic_slice_in_dim(pos, start, size)

    def add(i, grid):
        cell, weight = _pm.cic(chunk(i * size), grid.shape)
        return grid.at[cell].add(weight * (i * size + jnp.arange(size) > 7)[:, None])

    def read(out, start):
        return lax.dynamic_update_slice_in_dim(out, _pm.read(grid, chunk(start)), start, 0), None

    grid = lax.fori_loop(0, 8, add, jnp.zeros(d.shape[:3]))
    return lax.scan(read, jnp.zeros(len(pos)), jnp.arange(8) * size)[0].reshape(grid.shape)


def padded_chunks(d):
    count, size = len(d) ** 3, len(d) ** 3 // 5 + 1
    pos = jnp.pad(positions(d), ((0, 5 * size - count), (0, 0)), constant_values=1.5).reshape(5, size, 3)

    def add(grid, chunk):
        cell, weight = _pm.cic(chunk[0], grid.shape)
        return grid.at[cell].add(weight * chunk[1][:, None]), None

    masses = jnp.where(jnp.arange(5 * size) < count, 1.0, 0.25).reshape(5, size)
    grid = lax.scan(add, jnp.zeros(d.shape[:3]), (pos, masses))[0]
    return lax.map(lambda chunk: _pm.read(grid, chunk), pos).ravel()[:count].reshape(grid.shape)


def corners_first(d):
    pos = positions(d)
    lines = jnp.stack([jnp.floor(pos).astype(int) + i for i in range(-1, 3)]) % len(d)
    weights = jnp.stack([pos * i for i in range(4)])
    cell = tuple(lines[WIDE[:, dim], :, dim] for dim in range(3))
    return jnp.zeros(d.shape[:3]).at[cell].add(weights[WIDE[:, 0], :, 0] * weights[WIDE[:, 1], :, 2])


PATTERNS = [
    scan_over_corners,
    nested_counters,
    stacked_corners,
    single_particles,
    counted_chunks,
    padded_chunks,
    corners_first,
]


def plan_of(fn, *args, mesh=(4, 4), **options):
    with jax.enable_x64(False):
        return autopm.parallelize(fn, autopm.ProcessMesh(mesh), **options).plan(*args)


@pytest.mark.parametrize("fn", PATTERNS)
def test_a_pattern_gets_the_plain_plan(fn):
    plan = plan_of(fn, f32(64, 64, 64, 3), halo=3)
    plain = plan_of(
        lambda d: _pm.read(_pm.paint(positions(d), (64,) * 3), positions(d)).sum(), f32(64, 64, 64, 3), halo=3
    )
    assert plan.moved_bytes <= 1.02 * plain.moved_bytes
    assert plan.peak_bytes <= 1.5 * plain.peak_bytes
    assert {op.trips for op in plan.ops} == {1}


@pytest.mark.parametrize("fn", PATTERNS)
def test_a_pattern_gives_the_same_answer(fn):
    assert_same(fn, 2 * noise(*CUBE, 3), halo=2)


def test_the_gradient_of_picked_components():
    assert_same(
        jax.grad(lambda x: (x[np.array([0, 2, 2, 0]), :, np.array([1, 1, 1, 0])] ** 3).sum()), noise(3, 99, 2)
    )


@pytest.mark.parametrize(
    "start",
    [lambda i: 100 * i + 50, lambda i: 50 * i, lambda i: 300 - 100 * i],
    ids=["the last is clamped", "they overlap", "backwards"],
)
def test_slices_that_do_not_follow_each_other_stay_a_loop(start):
    def loop(x):
        def add(i, grid):
            return grid.at[lax.dynamic_slice_in_dim(x, start(i), 100).astype(int)].add(1.0)

        return lax.fori_loop(0, 4, add, x)

    assert_keeps(around("loop_to_scan", loop, f32(400)))


def test_a_counter_and_a_part_that_no_iteration_sets_come_out_right():
    def loop(x):
        def step(state, _):
            i, out = state
            return (
                i + 1,
                lax.dynamic_update_slice_in_dim(
                    out, lax.dynamic_slice_in_dim(x, 50 * i, 50, 1) * 2, 50 * i + 3, 1
                ),
            ), None

        return lax.scan(step, (1, -x), length=6)[0]

    run = assert_same(loop, noise(2, 400))
    assert "scan" not in [op.kind for op in run.plan(noise(2, 400)).ops]


def test_steps_in_time_are_no_corners():
    def advect(field, x):
        return lax.fori_loop(0, 4, lambda _, x: x + field[x.astype(int)], x)

    assert_keeps(around("unroll_stencils", advect, f32(400), f32(400)))


def over_all_indices(f):
    def one(i, j, k):
        return f[(i + 1) % len(f), j, k] - f[i - 1, j, k] * f[i, j + 1, k] + f[j, i, k]

    return jax.vmap(one)(*jnp.indices(f.shape).reshape(3, -1)).reshape(f.shape)


def over_flat_numbers(f):
    def one(number):
        at = jnp.array(jnp.unravel_index(number, f.shape))
        return f[tuple((at + np.array([[1, 0, 0], [0, -1, 0], [0, 0, 1]])).T % len(f))].prod()

    return jax.vmap(one)(jnp.arange(f.size)).reshape(f.shape)


def over_inner_windows(f):
    line = jnp.arange(len(f) - 2)
    window = jax.vmap(lambda i, j: lax.dynamic_slice(f, (i, j, 0), (3, 2, len(f))).sum((0, 1)), (None, 0))
    return jnp.pad(jax.vmap(window, (0, None))(line, line), ((1, 1), (1, 1), (0, 0)))


@pytest.mark.parametrize("stencil", [over_all_indices, over_flat_numbers, over_inner_windows])
def test_a_stencil_by_indices_sends_strips(stencil):
    assert_same(lambda f: jax.vjp(stencil, f)[1](f)[0] + stencil(f), noise(*CUBE))
    assert not [op for op in plan_of(stencil, f32(512, 512, 512)).ops if op.kind in ("take", "region")]


@pytest.mark.filterwarnings("ignore:.*replicated-tensor")
def test_a_map_of_the_sky_is_whole_only_while_it_is_small():
    def shell(d):
        x, y, z = (positions(d) - len(d) / 2).T
        row, column = (jnp.arctan2(*pair) / np.pi * 2 * len(d) for pair in ((jnp.hypot(x, y), z), (y, x)))
        return jnp.zeros((2 * len(d), 4 * len(d))).at[row.astype(int), column.astype(int)].add(1.0)

    assert assert_same(shell, noise(*CUBE, 3)).profile(noise(*CUBE, 3)).strays == 0
    assert "stray_exchange" in [op.kind for op in plan_of(shell, f32(32, 32, 32, 3), mesh=(8, 8)).ops]


def test_an_fft_of_what_a_loop_does_not_change_leaves_it():
    def smooth(x, kernel):
        return lax.fori_loop(0, 5, lambda _, x: jnp.fft.irfftn(jnp.fft.rfftn(x) * abs(jnp.fft.rfftn(kernel))), x)

    def too_many(x, kernels):
        return lax.fori_loop(0, 5, lambda _, x: (jnp.fft.fft(kernels) * x).real.sum(0), x)

    run = assert_same(smooth, noise(*CUBE), noise(*CUBE, seed=1) / N**2)
    assert {op.trips for op in run.plan(noise(*CUBE), noise(*CUBE)).ops if op.kind == "fft"} == {1, 5}
    assert_keeps(around("hoist_invariants", too_many, f32(64, 64), f32(8, 64, 64)))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_many_of_the_largest_are_picked_before_they_are_sorted(dtype):
    x = np.round(abs(noise(2, 2000)) * 9).astype(dtype)
    x[0, ::97] = np.nan if dtype == np.float32 else 255
    assert_same(lambda x: lax.top_k(x, 400), x)
    assert plan_of(lambda x: lax.top_k(x.ravel(), 10**6), f32(1024, 1024, 1024), mesh=(8, 8)).moved_bytes < 2**23
