import jax
import jax.numpy as jnp
import jaxdecomp
import pytest
from jax import lax

import autopm
from tests.cases import UNEVEN, assert_scales, check, cut, spiked
from tests.helpers import assert_same, collectives, mesh_of, noise


def fourier_pad(k, size):
    """By corner blocks, as initial-condition codes do it."""
    half, wide = k.shape[0] // 2, jnp.zeros((size, size, k.shape[2]), k.dtype)
    for rows in (slice(half), slice(-half, None)):
        for columns in (slice(half), slice(-half, None)):
            wide = wide.at[rows, columns].set(k[rows, columns])
    return wide


def fourier_crop(k, half):
    k = jnp.concatenate([k[:half], k[-half:]])
    return jnp.concatenate([k[:, :half], k[:, -half:]], 1)


MOVES = {
    "roll": lambda x: jnp.roll(x, (1, -2), (0, 1)),
    "far roll": lambda x: jnp.roll(x, 9, 0),
    "wrapped pad": lambda x: jnp.pad(x, ((2, 2), (4, 0), (0, 0)), "wrap"),
    "constant pad": lambda x: jnp.pad(x, ((1, 3), (0, 4), (1, 1)), constant_values=7),
    "spread and cropped": lambda x: lax.pad(x, 2.0, ((-1, 2, 1), (3, -3, 0), (0, 0, 0))),
    "strided": lambda x: x[1::2, 2:],
    "reversed": lambda x: x[::-1, -2::-2],
    "concatenated": lambda x: jnp.concatenate([x, 2 * x[:4], x[-4:]]),
    "fftshift": jnp.fft.fftshift,
    "fourier pad": lambda x: fourier_pad(x, 24),
    "fourier crop": lambda x: fourier_crop(x, 6),
    "zero mode": lambda x: x.at[0, 0, 0].set(0),
    "zero mode through ravel": lambda x: x.ravel().at[0].set(0).reshape(x.shape),
    "column": lambda x: x.at[..., 1].add(x[..., 0]),
    "plane": lambda x: x.at[-3].set(x[2]),
}


def test_static_movement(mesh=UNEVEN):
    def cases(x):
        return {name: cut(move(cut(x, mesh)), mesh) for name, move in MOVES.items()}

    check(cases, spiked(noise(17, 13, 3)), mesh=mesh)


@pytest.mark.slow
def test_gradients_of_static_movement():
    def cases(x):
        return {name: jax.grad(lambda x, f=f: jnp.sin(f(cut(x, UNEVEN))).sum())(x) for name, f in MOVES.items()}

    check(cases, noise(17, 13, 3), mesh=UNEVEN)


@pytest.mark.parametrize(
    "name", ["roll", "reversed", "fftshift", "zero mode", "zero mode through ravel", "column"]
)
def test_only_strips_travel(name):
    run = autopm.parallelize(lambda x: cut(MOVES[name](cut(x, (2, 2))), (2, 2)), mesh_of(2, 2))
    assert set(collectives(run, noise(16, 16, 16))) <= {"collective-permute"}


@pytest.mark.parametrize("name", ["roll", "wrapped pad", "strided", "fftshift", "concatenated", "plane"])
def test_a_device_holds_its_share(name):
    assert_scales(lambda x: (MOVES[name](x) ** 2).sum(), (1024,) * 3)


def test_jaxdecomp_halo_exchange_is_as_on_one_device():
    assert_same(lambda x: jaxdecomp.halo_exchange(x + 1, (2, 2), (True, True)), noise(16, 16, 8))


def test_an_empty_argument_and_result():
    assert_same(lambda x: (x[:3], x.sum()), noise(8, 0), mesh=(4, 2))
