"""32-bit indices and counts that must wrap are errors, those that might are checked, and hashes are left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry2x32_p

import autopm
from autopm.runtime import blocks, random
from planner.sharding.layout import Layout
from tests.helpers import assert_same, mesh_of
from tests.planner.passes.printed import f32, i32

pytestmark = pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
CLUSTER, POSITIONS = autopm.ProcessMesh((8, 8)), f32(2**30, 3)


@pytest.fixture(autouse=True)
def without_x64():
    with jax.enable_x64(False):
        yield


def verdict(fn, arg):
    if errors := [each for each in autopm.validate(fn, CLUSTER, arg) if each.severity == "error"]:
        assert {(each.code, each.source.file) for each in errors} == {("integer-overflow", __file__)}
        return "error"
    return "check" if any(op.kind == "check" for op in autopm.parallelize(fn, CLUSTER).plan(arg).ops) else "fine"


def cells(pos, n):
    return pos.astype(int) % n


def flat(cell, n):
    return (cell[:, 0] * n + cell[:, 1]) * n + cell[:, 2]


def packed(cell, bits):
    return cell[:, 0] << 2 * bits | cell[:, 1] << bits | cell[:, 2]


def from_lines(n):
    return (jnp.arange(n)[:, None, None] * n + jnp.arange(n)[:, None]) * n + jnp.arange(n)


def count_steps(plane, n, count):
    return lax.fori_loop(0, n, lambda _, state: (jnp.sin(state[0]), state[1] + count(state[0])), (plane, 0))[1]


def wrapped_by_hand(cell, n):
    return jnp.where(cell >= n, cell - n, cell)


def mixed(number):
    return (number ^ (number >> 16)) * 0x45D9F3B


# Each is right for a grid of n = 1024, and this is what it is for one of 2048.
OF_POSITIONS = {
    "sorted by cell": ("error", lambda pos, n: jnp.argsort(flat(cells(pos, n), n))),
    "clipped": ("error", lambda pos, n: flat(jnp.clip(pos.astype(int), 0, n - 1), n)),
    "wrapped as floats": ("error", lambda pos, n: flat(jnp.floor(pos % 500.0 / 500.0 * n).astype(int), n)),
    "masked": ("error", lambda pos, n: flat(pos.astype(int) & (n - 1), n)),
    "coarsened": ("error", lambda pos, n: flat(cells(pos, 4 * n) // 4, n)),
    "by a dot": ("error", lambda pos, n: cells(pos, n) @ jnp.array([n * n, n, 1])),
    "by a sum": ("error", lambda pos, n: (cells(pos, n) * np.array([n * n, n, 1])).sum(-1)),
    "by shifts": ("error", lambda pos, n: packed(cells(pos, n), n.bit_length() - 1)),
    "with a sentinel": ("error", lambda pos, n: jnp.where(pos[:, 0] > 0, flat(cells(pos, n), n), -1)),
    "of unknown cells": ("check", lambda pos, n: flat(pos.astype(int), n)),
    "wrapped by hand": ("check", lambda pos, n: flat(wrapped_by_hand(cells(pos, n) + 1, n), n)),
    "a sum of primes": ("fine", lambda pos, n: cells(pos, n) @ np.array([73856093, 19349663, 83492791])),
    "a bucket": ("fine", lambda pos, n: flat(cells(pos, n), n) % 4093),
    "mixed bits": ("fine", lambda pos, n: mixed(flat(cells(pos, n), n))),
    "Knuth's hash": ("fine", lambda pos, n: jnp.arange(len(pos), dtype="u4") * np.uint32(2654435761) / 2.0**32),
    "unsigned": ("fine", lambda pos, n: flat(cells(pos, 1600), 1600).astype("u4")),
    "a cell list": ("fine", lambda pos, n: jnp.bincount(flat(cells(pos, 512), 512), length=512**3).cumsum()),
    "after an argmax": ("fine", lambda pos, n: pos[:, 0].argmax() + 1),
}
OF_A_GRID = {
    "arange": ("error", lambda grid, n: jnp.arange(grid.size).reshape(grid.shape) * grid),
    "argmax": ("error", lambda grid, n: grid.argmax()),
    "from lines": ("error", lambda grid, n: from_lines(n)),
    "in a scan": ("error", lambda grid, n: lax.scan(lambda i, _: (i + 1, i * n * n + jnp.arange(n * n)), 0, grid)),
    "ones": ("error", lambda grid, n: jnp.ones(grid.shape, int).sum()),
    "a mask": ("check", lambda grid, n: (grid > 0).sum()),
    "cumsum": ("check", lambda grid, n: jnp.cumsum(grid.ravel() > 0)),
    "a histogram": ("check", lambda grid, n: jnp.bincount(grid.astype(int).ravel(), length=9)),
    "over steps": ("check", lambda grid, n: count_steps(grid[0], n, lambda x: (x > 0).sum())),
    "sizes over steps": ("check", lambda grid, n: count_steps(grid[0], n, jnp.size)),
    "along one dimension": ("fine", lambda grid, n: ((grid > 0).sum((0, 1)), grid.argmax(0), grid.sum())),
    "a checksum": ("fine", lambda grid, n: grid.view("i4").sum()),
    "randint": ("fine", lambda grid, n: jax.random.randint(jax.random.key(0), grid.shape, 0, 10**7)),
}


@pytest.mark.parametrize("name", [*OF_POSITIONS, *OF_A_GRID])
def test_at_a_size_that_cannot_be_tested(name):
    want, fn = (OF_POSITIONS | OF_A_GRID)[name]
    found = [
        verdict(lambda x, n=n: fn(x, n), f32(n, n, n) if name in OF_A_GRID else POSITIONS) for n in (1024, 2048)
    ]
    assert found == ["fine", want]


def test_generators_and_string_hashes_in_loops_may_wrap():
    assert verdict(lambda x: lax.fori_loop(0, 99, lambda _, x: x * 1664525 + 1013904223, x), i32(2**20)) == "fine"
    assert verdict(lambda x: lax.scan(lambda h, x: (h * 31 + x % 256, None), 0, x)[0], i32(2**20)) == "fine"


def test_a_small_negative_number_may_be_made_unsigned():
    run = autopm.parallelize(lambda x: jnp.maximum(jnp.arange(-9, 55).astype("uint32"), x), mesh_of(2))
    np.testing.assert_array_equal(run(np.zeros(64, np.uint32)), np.arange(-9, 55).astype(np.uint32))


def test_jaxs_own_index_arithmetic_needs_no_check():
    def fn(x):
        whole = (9 * x).astype(int) % 5
        found = jnp.unique(x, True, True, True, size=999), jnp.nonzero(x.reshape(2**11, -1), size=2**20)
        others = jnp.repeat(x, whole, total_repeat_length=2**22), jnp.compress(x > 0, x, size=99), jnp.median(x)
        counts = jnp.histogram(x, 99), jnp.histogramdd(x.reshape(-1, 2), 99), jnp.searchsorted(x, x, method="sort")
        return found, others, counts, lax.top_k(x, 2**18), jax.random.permutation(jax.random.key(0), x)

    assert verdict(fn, f32(2**22)) == "fine"


def test_bounds_that_outgrow_every_type_do_no_harm():
    def fn(x):
        whole, real = x % 7, x % 7.0
        for _ in range(60):
            whole, real = whole * 1664525 + 1, real * 1e30 + 1
        return whole, real.astype(int) * 3, (x % 7).astype("int4") + 1

    assert verdict(fn, i32(4096)) == "fine"


def test_the_error_says_how_to_keep_floats_at_32_bits_and_x64_mends_it():
    run, grid = autopm.parallelize(jnp.argmax, CLUSTER), f32(2048, 2048, 2048)
    with pytest.raises(OverflowError, match=r"argmax numbers 8,589,934,592 elements in int32.*x64.*jnp.float32"):
        run.lower(grid)
    with jax.enable_x64(True):
        assert not run.plan(grid).findings


def test_a_checked_program_lowers_without_devices():
    assert (
        "callback"
        not in autopm.parallelize(lambda x: (x > 0).sum(), CLUSTER).lower(f32(2048, 2048, 2048)).as_text()
    )


def weights(x):
    return (x > 0) * 2**12 * 2**8


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: weights(x).sum(),
        lambda x: weights(x).cumsum(),
        lambda x: weights(x).reshape(8, -1).sum(1)[jnp.argsort(x[:8])].cumsum(),
        lambda x: jnp.zeros(8, int).at[x.astype(int)].add(weights(x)),
        lambda x: lax.scan(lambda total, row: (total + weights(jnp.sort(row)).sum(), total), 0, x.reshape(8, -1)),
        lambda x: jnp.argsort(flat(jnp.stack([2047 * (x > 0).sum() / x.size + 0 * x] * 3, 1).astype(int), 2048)),
    ],
)
def test_what_might_wrap_works_until_it_does(fn):
    run = assert_same(fn, np.float32(np.arange(4096) < 1000))
    with pytest.raises(autopm.IntegerOverflowError, match=r"test_overflow.py:\d+: .* has overflowed in int32"):
        run(np.ones(4096, "float32"))


def test_a_check_holds_under_jit_and_grad_and_refuses_export():
    run = autopm.parallelize(lambda x: (x * x).sum() / weights(x).sum(), mesh_of(2, 2))
    few, many = np.float32(np.arange(4096) < 1000), np.ones(4096, "float32")
    np.testing.assert_allclose(jax.jit(jax.grad(run))(few), 2 * few / (1000 * 2**20), rtol=1e-6)
    with pytest.raises(autopm.IntegerOverflowError):
        jax.grad(run)(many)
    with pytest.raises(Exception, match="has overflowed"):
        jax.jit(run)(many).block_until_ready()
    # JAX raises the error again, at exit too, until these devices have run another callback.
    autopm.parallelize(lambda x: jax.debug.callback(float, x.sum()), mesh_of(2, 2))(few)
    jax.effects_barrier()
    with pytest.raises(ValueError, match="an export cannot"):
        jax.export.export(run)(few)


def test_positions_past_two_to_the_32_on_the_last_device(monkeypatch):
    """One block of a vast array is made, as that device would make it."""
    layout, key = Layout.blocks(autopm.ProcessMesh((2**20,)), (2**33 + 2**20,), [(0,)]), jax.random.key(7)
    monkeypatch.setattr(blocks, "position", lambda *_: jnp.int32(2**20 - 1))
    want = np.arange(layout.shape[0] - 8193, layout.shape[0])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(blocks.global_index(layout, 0, np.int64), want)
        words = (np.full(want.shape, each, "u4") for each in (*jax.random.key_data(key), want >> 32, want % 2**32))
        np.testing.assert_array_equal(random.hashed_positions(key, layout), threefry2x32_p.bind(*words))


@pytest.mark.slow
def test_a_mask_of_more_than_two_to_the_31_cells():
    run = autopm.parallelize(lambda rows: (rows[:, None] & jnp.ones(2**15, bool)).sum(), mesh_of(2))
    assert run(np.arange(2**16 + 8) < 2**16 - 1) == 2**31 - 2**15
    with pytest.raises(OverflowError, match="A sum has overflowed"):
        run(np.ones(2**16 + 8, bool))
