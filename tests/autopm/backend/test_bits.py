"""Ops that only move data keep every bit: of subnormal numbers, signalling NaNs, and IDs packed into floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from tests.helpers import mesh_of

ROWS = 512
ORDER = np.random.default_rng(0).permutation(ROWS).astype("int32")


def awkward(dtype, *shape):
    """Zeros, subnormal numbers, infinities and both kinds of NaN, of either sign."""
    part = jnp.finfo(dtype).dtype
    words, bits, rng = np.dtype(f"u{part.itemsize}"), 8 * part.itemsize, np.random.default_rng(0)
    kinds = np.array([0, 1 << bits - 1, np.array(np.inf).astype(part).view(words), (1 << bits) - 64], words)
    count = np.prod(shape) * dtype.itemsize // part.itemsize
    return (rng.choice(kinds, count) | rng.integers(0, 64, count).astype(words)).view(dtype).reshape(shape)


def moves(x, grid, order):
    cells = order % 8, order // 8 % 8, order // 64
    chunks = order.reshape(8, -1), x.reshape(8, -1, 3)
    return {
        "set": jnp.zeros_like(x).at[order].set(x),
        "set twice": x.at[order[:200] // 2].set(x[:200]),
        "set in a grid": grid.at[cells].set(x[:, 0]),
        "set in chunks": lax.scan(lambda y, own: (y.at[own[0]].set(own[1]), None), x, chunks)[0],
        "update a slice": lax.dynamic_update_slice(x, x[:300], (order[0] % 100, np.int32(0))),
        "read": jnp.where(order > 9, grid[cells], x[:, 1]),
        "roll": jnp.roll(grid, (3, 5), (0, 1)),
        "transpose": autopm.shard_tensor(autopm.shard_tensor(grid, [0, 1, -1]), [-1, 0, 1]),
        "sort": lax.sort((order, x[:, 0]), num_keys=1)[1],
    }


def as_bytes(x):
    return np.ascontiguousarray(x).view(np.uint8)


@pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [
        ("float32", "native"),
        ("float16", "native"),
        *(pytest.param(dtype, "native", marks=pytest.mark.slow) for dtype in ("complex64", "bfloat16")),
        pytest.param("float64", "xla", marks=pytest.mark.slow),
    ],
)
def test_every_bit_is_kept(dtype, kernels):
    dtype = jnp.dtype(dtype)
    x, grid = awkward(dtype, ROWS, 3), awkward(dtype, 8, 8, 8)
    want = jax.jit(moves)(x, grid, ORDER)
    if dtype.name == "bfloat16" and want["set"][ORDER].tobytes() != x.tobytes():
        pytest.skip("this XLA changes bfloat16's NaNs on one device too")
    got = autopm.parallelize(moves, mesh_of(3, 2), kernels=kernels, halo=1)(x, grid, ORDER)
    assert [name for name in want if not np.array_equal(as_bytes(got[name]), as_bytes(want[name]))] == []
    assert np.array_equal(as_bytes(np.asarray(got["set"])[ORDER]), as_bytes(x))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn"])
def test_the_narrowest_floats_are_set(dtype):
    x = np.resize([-0.0, 0.5, 3, -6], ROWS).astype(jnp.dtype(dtype))
    got = autopm.parallelize(lambda x, order: x.at[order].set(x), mesh_of(2))(x, ORDER)
    assert np.asarray(got)[ORDER].tobytes() == x.tobytes()
