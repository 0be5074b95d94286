import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm.runtime.lines import stably_sorted
from planner.sharding.layout import Layout
from tests.cases import MESHES, UNEVEN, assert_memory_halves, assert_scales, check, cut, spiked, ways
from tests.helpers import mesh_of, noise


def awkward(*shape):
    """Many ties, zeros and NaN of both signs, and infinities."""
    x = spiked(noise(*shape).round())
    x.flat[[1, 5, -2]] = -np.nan, np.nan, -np.nan
    return x


@pytest.mark.parametrize("mesh", [*MESHES, (5,)])
def test_sorts_along_a_split_dimension(mesh):
    def cases(x, y):
        x, y = cut(x, mesh), cut(y, mesh)
        return {
            "bits": lax.bitcast_convert_type(jnp.sort(x), np.int64),
            "argsort": jnp.argsort(x, descending=True),
            "two keys": lax.sort((x > 0, y.astype(np.int16), y), num_keys=2),
            "fewer than the devices": cut(jnp.sort(cut(y[:3], mesh)), mesh),
            "gradient": jax.grad(lambda y: (jnp.sort(y) * jnp.arange(y.size)).sum())(y),
        }

    args = awkward(211), noise(211, seed=1)
    assert "exchange" in ways(check(cases, *args, mesh=mesh), args, "sort")


@pytest.mark.parametrize("devices", [3, 6, 7, 8])
def test_shearsort_has_phases_enough(devices):
    """A sorting network is right if it sorts zeros and ones: try every share of ones, and the worst orders."""
    rng, size = np.random.default_rng(0), 168
    shares = rng.random((400, devices)).repeat(size // devices, 1)
    lines = np.concatenate([rng.random(shares.shape) < shares, np.tri(size, dtype=bool)]).astype(np.int8)

    layout, spec = Layout.blocks(autopm.ProcessMesh([devices]), lines.shape, [(), (0,)]), jax.P(None, "x")
    run = jax.shard_map(
        lambda x: stably_sorted([x], layout, 1, 1)[0],
        mesh=mesh_of(devices),
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    np.testing.assert_array_equal(jax.jit(run)(lines), np.sort(lines))


def test_top_k(mesh=UNEVEN):
    def cases(x, distinct, lines):
        x = cut(x, mesh)
        return {
            "few": lax.top_k(x, 5),
            "many": lax.top_k(x, 400),
            "only the least": lax.top_k(jnp.where(x > 9, x, -np.nan).astype(np.float32), 3),
            "integers": lax.top_k((distinct * 2).astype(np.int8), 6),
            "lines": lax.top_k(cut(lines, mesh), 4, axis=0),
            "approximate": (lax.approx_max_k(distinct, 4), lax.approx_min_k(distinct, 4)),
            "approximate lines": lax.approx_min_k(lines, 2, reduction_dimension=0),
        }

    args = awkward(401), noise(401), noise(9, 44, dtype=np.float32)
    assert "exchange" in ways(check(cases, *args, mesh=mesh), args, "top_k")


@pytest.mark.parametrize("fn", [jnp.argsort, lambda x: lax.top_k(x, 10), lambda x: lax.top_k(x, x.size // 2)])
def test_a_device_holds_its_share(fn):
    assert_scales(fn, (2**30,))
    assert_memory_halves(lambda x: fn(jnp.sin(x)), (2**18,))


def test_a_line_longer_than_an_index_plans():
    assert_scales(jnp.sort, (2**33,))
