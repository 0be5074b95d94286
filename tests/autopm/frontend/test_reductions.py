import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cases import MESHES, UNEVEN, assert_scales, check, cut, spiked, ways
from tests.helpers import noise


def test_padding_never_counts(mesh=UNEVEN):
    def cases(x, wild):
        x, wild = cut(x, mesh), cut(wild, mesh)
        whole = (9 * x).astype(np.int16)
        return {
            "sum": (x.sum(), wild.sum(0), (x + 1j).sum(1), whole.sum(dtype=np.int16)),
            "prod": ((1 + x / 9).prod(), (whole | 1).prod(0)),
            "extremes": ((-(x**2)).max(), (x**2).min(1), wild.max(0), wild.min(), whole.max()),
            "logic": ((x > -9).all(), (x > 2).any(0), lax.reduce_xor(whole, (0, 1)), lax.reduce_and(whole, (0,))),
            "own": lax.reduce(x, 0.0, lambda a, b: jnp.hypot(a, b), (0,)),
            "gradient of tied maxima": jax.grad(lambda x: x.round().max())(x) + jax.grad(jnp.max)(x.round()),
        }

    check(cases, noise(17, 13, 3), spiked(noise(17, 13, 3)), mesh=mesh)


@pytest.mark.parametrize("mesh", MESHES)
def test_argmax_takes_the_first_tie_or_nan(mesh):
    def cases(x, wild):
        x, wild = cut(x, mesh), cut(wild, mesh)
        return {
            "ties": (x.argmax(), x.argmin(0), (x > 0).argmax(1)),
            "nan": (wild.argmax(), wild.argmin(), wild.argmax(0)),
            "all equal": (jnp.minimum(x, -np.inf).argmax(0), (0 * x).argmin()),
        }

    check(cases, noise(17, 13).round(), spiked(noise(17, 13)), mesh=mesh)


@pytest.mark.parametrize("mesh", MESHES)
def test_products(mesh):
    def cases(x, y):
        x, y = cut(x, mesh), cut(y, mesh)
        return {
            "inner": jnp.vdot(x, y),
            "moments": jnp.einsum("ija,ijb->ab", x, y),
            "rotation": x @ y[0, :3],
            "batched": jnp.einsum("ija,ika->ijk", x, y),
            "matrices": x[..., 0].T @ y[..., 1],
            "logic": (x[..., 0] > 1) @ (y[..., 0] > 1).T,
        }

    args = noise(17, 13, 3), noise(17, 13, 3, seed=1)
    assert "partial" in ways(check(cases, *args, mesh=mesh), args, "dot")


def test_a_device_holds_its_share():
    assert_scales(lambda x: (x.argmax(0), x.var(), jnp.einsum("ijk,ijl->kl", x, x[..., :4])), (1024,) * 3)
