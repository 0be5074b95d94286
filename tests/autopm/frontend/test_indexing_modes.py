import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from tests.cases import UNEVEN, assert_scales, check, cut, spiked
from tests.helpers import assert_close, assert_same, mesh_of, noise


def points(count, seed=0):
    """Repeated, negative and out-of-range indices into a grid of 17×13."""
    return np.random.default_rng(seed).integers(-20, 22, (count, 2)).astype(np.int16)


@pytest.mark.slow
def test_dynamic_slices_and_updates_on_any_axis(mesh=UNEVEN):
    def cases(x, starts):
        x, (near, far, negative) = cut(x, mesh), starts
        return {
            "plane": (x[near], x[:, far], x[..., negative]),
            "window": lax.dynamic_slice(x, (near, far, negative), (9, 8, 2)),
            "plane update": (x.at[near].set(x[0]), lax.dynamic_update_index_in_dim(x, x[:, 0], far, 1)),
            "window update": lax.dynamic_update_slice(x, -x[:12, :9], (negative, near, far)),
            "point update": lax.dynamic_update_slice(x, jnp.ones((1, 1, 1)), (near, near, near)),
        }

    check(cases, spiked(noise(17, 13, 3)), np.array([4, 99, -2]), mesh=mesh)


@pytest.mark.parametrize("count", [5, 301])
def test_gathers_keep_their_mode(count, mesh=UNEVEN):
    def cases(x, index):
        x = cut(x, mesh)
        numbers = lax.GatherDimensionNumbers((0, 2), (1,), (1, 0))
        return {
            "points": x.at[index[:, 0], index[:, 1], 0].get(mode="fill"),
            "rows": x.at[index[:, 0], index[:, 1]].get(mode="clip"),
            "windows": lax.gather(x, index, numbers, (2, 1, 2), mode="fill", fill_value=-1),
            "clipped windows": lax.gather(x, index, numbers, (2, 1, 2), mode="clip"),
        }

    check(cases, spiked(noise(17, 13, 3)), points(count), mesh=mesh)


@pytest.mark.parametrize("count", [5, 301])
def test_scatters_keep_their_mode_and_the_last_set_stays(count, mesh=UNEVEN):
    def cases(x, index, values):
        x = cut(x, mesh)
        at, numbers = x.at[index[:, 0], index[:, 1]], lax.ScatterDimensionNumbers((1,), (1,), (0, 1))
        return {
            "set": at.set(values),
            "min": at.min(values, mode="clip"),
            "max": at.max(values),
            "multiply": at.multiply(values),
            "windows": lax.scatter_sub(x[..., 0], index, values, numbers, mode="drop"),
        }

    check(cases, noise(17, 13, 3), points(count), spiked(noise(count, 3)), mesh=mesh)


@pytest.mark.slow
def test_gradient_of_a_set():
    def cases(x, index, values):
        def loss(x, values):
            return jnp.sin(cut(x, UNEVEN).at[index[:, 0], index[:, 1]].set(values)).sum()

        return {"both": jax.grad(loss, (0, 1))(x, values)}

    check(cases, noise(17, 13), points(200), noise(200), mesh=UNEVEN)


def test_a_device_holds_its_share():
    def shuffle(x, places):
        index = places.astype(np.int32)
        return x.at[index].set(x[::-1]), x.at[index].max(x), x[index]

    assert_scales(shuffle, (2**28,), (2**28,))


def test_a_set_of_a_few_planes():
    assert_same(lambda x, index: x[..., :7].at[index].set(1), noise(8, 12, 8), np.arange(13) % 5)


@pytest.mark.parametrize("dtype", [float, complex])
def test_zeros_keep_their_sign(dtype):
    """It decides the sign of 1/density in an empty cell. Only a sum onto negative zeros leaves the sign open."""
    places = np.random.default_rng(0).integers(0, 2048, (2, 512))

    def fn(grid, at, values):
        painted = [start.at[at[0] % 64, at[1] % 32].add(values) for start in (jnp.zeros_like(grid), grid)]
        return jnp.stack([*painted, grid.at[at[0] % 64, at[1] % 32].set(0 * values)])

    args = (0 * noise(64, 32)).astype(dtype), places, noise(512, dtype=dtype)
    got = autopm.parallelize(fn, mesh_of(2, 2), halo=1, in_specs=(["x", "y"], None, None))(*args)
    want = jax.jit(fn)(*args)
    assert_close(got, want)
    np.testing.assert_array_equal(*(np.signbit(np.asarray(x)[::2].view(float)) for x in (got, want)))
