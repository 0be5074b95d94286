import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.scipy.sparse import linalg as sparse

from tests.cases import assert_scales, check, cut, ways
from tests.helpers import assert_same, noise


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


def screened_laplacian(x):
    return 7 * x - sum(jnp.roll(x, step, axis) for step in (1, -1) for axis in range(3))


def with_high_level_primitives(x):
    """Recent JAX keeps `searchsorted`, `ldexp` and `einsum` whole, and does not expand them inside a solver."""
    stiffness = jnp.searchsorted(jnp.arange(4.0), lax.broadcasted_iota(x.dtype, x.shape, 0) / 4) % 2
    return screened_laplacian(x) + jnp.einsum("ijk,ijk->ijk", jnp.ldexp(1.0, stiffness), x)


def by_root(operator, b):
    def iterate(residual, x):
        return x - residual(x - residual(x) / 9) / 9

    def solve_tangent(linear, y):
        return y / 9 + (y - linear(y / 9)) / 9

    return lax.custom_root(lambda x: operator(x) - b, jnp.zeros_like(b), iterate, solve_tangent)


SOLVERS = {
    "cg": lambda operator, b: sparse.cg(operator, b, maxiter=4)[0],
    "bicgstab": lambda operator, b: sparse.bicgstab(operator, b, maxiter=4)[0],
    "gmres": lambda operator, b: sparse.gmres(operator, b, restart=3, maxiter=2)[0],
    "root": by_root,
}


@pytest.mark.parametrize(
    "solver",
    [
        "cg",
        "bicgstab",
        pytest.param("gmres", marks=pytest.mark.slow),
        "root",
    ],
)
@pytest.mark.slow
def test_iterative_solvers_and_their_gradients_are_not_gathered(solver):
    def loss(b):
        return (SOLVERS[solver](with_high_level_primitives, b) ** 2).sum()

    assert_same(jax.value_and_grad(loss), noise(16, 18, 20), strict=True)
