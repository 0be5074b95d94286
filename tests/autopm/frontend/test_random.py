import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.extend.random import threefry2x32_p

import autopm
from autopm.runtime import blocks
from autopm.runtime.random import hashed_positions
from planner.sharding.layout import Layout
from tests.cases import UNEVEN, assert_scales, check, cut, ways
from tests.helpers import collectives, mesh_of, noise


@pytest.mark.parametrize("mesh", [(1,), (2, 2), (4, 2), (8,)])
def test_one_key_gives_identical_bits_on_any_mesh(mesh, monkeypatch):
    # Poison between a product and a sum would keep XLA from fusing them, which changes the last bit.
    monkeypatch.setenv("AUTOPM_POISON", "0")

    def cases(key):
        draws = (random.normal(key, (12, 10, 6), dtype) for dtype in (np.float32, np.float64))
        return {str(x.dtype): cut(x, mesh).view(f"uint{8 * x.dtype.itemsize}") for x in draws}

    check(cases, random.key(3), mesh=mesh)


def test_noise_is_made_where_it_is_needed():
    run = autopm.parallelize(lambda key: random.normal(key, (16, 16, 16)), mesh_of(4, 2))
    assert collectives(run, random.key(0)) == []


@pytest.mark.slow
def test_distributions_are_exact_and_split(mesh=UNEVEN):
    def cases(key, x):
        x, shape = cut(x, mesh), x.shape
        keys = cut(random.split(key, shape), mesh)
        each = jax.vmap(jax.vmap(lambda key, i: random.uniform(random.fold_in(key, i), (2,))))
        return {
            "bytes": random.bits(key, shape, np.uint8),
            "randint": random.randint(key, shape, -5, 900),
            "gamma": random.gamma(key, x**2),
            "a key for each row": jax.vmap(random.loggamma)(keys[:, 0], x**2),
            "poisson": random.poisson(key, 9 * x**2),
            "permutation": random.permutation(key, x.ravel()),
            "a key for each particle": each(keys, (9 * x**2).astype(int)),
            "moved keys": jnp.roll(keys, 3, 0)[::-1],
            "raw key": random.uniform(random.key_data(key), shape),
        }

    args = random.key(1), noise(23, 19)
    assert ways(check(cases, *args, mesh=mesh), args, "gamma") == {"local"}


@pytest.mark.parametrize("draw", [random.gamma, random.poisson, random.permutation])
def test_a_device_holds_its_share(draw):
    assert_scales(lambda x: draw(random.key(0), x), (2**28,))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "threefry2x32"])
def test_other_generators_are_gathered_and_reported(impl):
    def draw(key):
        return random.uniform(key, (16, 16, 16))

    key = random.key(2, impl=impl)
    with jax.threefry_partitionable(False):
        with pytest.warns(autopm.ReplicationWarning, match="random_bits"):
            got = autopm.parallelize(draw, mesh_of(2, 2))(key)
        np.testing.assert_array_equal(got, jax.jit(draw)(key))


def test_counters_run_past_32_bits_without_x64(monkeypatch):
    """The last block of an array of 10¹¹ elements, against counters worked out in 64 bits."""
    mesh, shape = autopm.ProcessMesh((1024, 1024)), (4096, 5120, 4999)
    layout, key = Layout.blocks(mesh, shape, [(0,), (1,), ()]), random.key(5)
    monkeypatch.setattr(blocks, "position", lambda *_: np.int32(1023))
    with jax.enable_x64(False):
        got = jax.jit(lambda key: hashed_positions(key, layout))(key)
    counts = np.ravel_multi_index(np.ix_(range(4092, 4096), range(5115, 5120), range(4999)), shape)
    operands = np.broadcast_arrays(
        *np.asarray(random.key_data(key)), (counts >> 32).astype("u4"), counts.astype("u4")
    )
    assert counts.min() > 2**32
    np.testing.assert_array_equal(got, threefry2x32_p.bind(*operands))


def test_numbers_without_a_key_are_the_same_on_all_devices():
    run = autopm.parallelize(lambda x: x[:2] + jax.lax.rng_uniform(0.0, 1.0, (2,)), mesh_of(2, 2))
    assert len({np.asarray(shard.data).tobytes() for shard in run(np.zeros(64)).addressable_shards}) == 1
