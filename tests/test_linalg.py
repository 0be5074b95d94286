import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.cases import assert_scales, check, cut, ways
from tests.helpers import noise


@pytest.mark.core
def test_batches_of_matrices_are_split():
    def cases(a, b):
        a = cut(a, (1,))
        positive = a @ a.mT + jnp.eye(3)
        return {
            "cholesky": jnp.linalg.cholesky(positive),
            "eigh": jnp.linalg.eigvalsh(positive),
            "eig": jnp.linalg.eigvals(a),
            "svd": tuple(jnp.linalg.svd(a)),
            "qr": tuple(jnp.linalg.qr(a)),
            "solve": jnp.linalg.solve(a, b),
            "tridiagonal": lax.linalg.tridiagonal_solve(
                a[:, 0].at[:, 0].set(0), 9 + a[:, 1], a[:, 2].at[:, 2].set(0), b
            ),
            "many sides": lax.linalg.triangular_solve(positive[0], b.reshape(-1, 3)),
            "gradient": jax.grad(lambda m: jnp.linalg.eigvalsh(m)[:, 0].sum())(positive),
        }

    args = noise(101, 3, 3), noise(101, 3, 2, seed=1)
    run = check(cases, *args, mesh=(3,))
    assert ways(run, args, "linalg") == {"local"}


def test_the_tidal_tensor_of_a_grid_stays_split():
    assert_scales(jnp.linalg.eigvalsh, (512, 512, 512, 3, 3))
