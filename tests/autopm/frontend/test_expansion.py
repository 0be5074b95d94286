"""Programs that hold more than `jax.lax`: references, their own maps, settings and libraries' primitives."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.interpreters import mlir

import autopm
from tests.helpers import assert_close, assert_same, mesh_of, noise

GRID = noise(12, 12, 12)


def screened(u):
    return 7 * u - sum(jnp.roll(u, step, axis) for axis in range(3) for step in (-1, 1))


def test_a_primitive_that_is_lowered_through_jax_is_split():
    smooth = jax.extend.core.Primitive("smooth")
    smooth.def_abstract_eval(lambda x: x)
    mlir.register_lowering(smooth, mlir.lower_fun(screened, multiple_results=False))
    assert_same(smooth.bind, GRID, strict=True)
    assert_same(lambda x: lax.map(smooth.bind, x.reshape(-1, 2, 2, 2)), GRID, strict=True)


def test_local_references():
    def sweep(u):
        total = jax.new_ref(u)
        lax.fori_loop(0, 3, lambda i, _: total.__setitem__(i, total[i] + total[i + 1]), None)
        return total[...]

    assert_same(sweep, GRID, strict=True)
    with pytest.raises(TypeError, match="mutable reference"):
        autopm.parallelize(lambda ref: ref[...], mesh_of(2))(jax.new_ref(jnp.zeros(8)))


def test_a_map_of_the_user_over_one_device():
    def step(u):
        ring = lax.ppermute(u, "x", [(0, 0)])
        return screened(ring) + lax.psum(u.mean(), "x") + lax.axis_index("x") + lax.all_gather(u, "x", tiled=True)

    def mapped(step, devices):
        return jax.shard_map(step, mesh=mesh_of(devices), in_specs=jax.P("x"), out_specs=jax.P("x"))

    assert_same(mapped(step, 1), GRID, strict=True)
    with pytest.raises(NotImplementedError, match=r"test_expansion.py.*over 2 devices"):
        autopm.parallelize(lambda u: mapped(jnp.sin, 2)(u), mesh_of(2, 2))(GRID)


def test_double_precision_inside_a_single_precision_program():
    def excess(x):
        with jax.enable_x64(True):
            raised = x.astype("float64") + 2**30
            return (raised - raised.min()).astype(x.dtype)

    def counted(x):
        with jax.enable_x64(True):
            return ((x.astype("int64") << 33).sum(0) >> 33).astype("int32")

    with jax.enable_x64(False):
        assert_same(excess, GRID.astype("float32"))
        assert_same(counted, np.arange(512, dtype="int32").reshape(8, 8, 8))


@pytest.mark.filterwarnings("ignore:.*random_bits has no rule")
def test_the_older_random_stream_inside_a_program():
    def fields(key):
        with jax.threefry_partitionable(False):
            older = jax.random.uniform(key, (7, 8, 9))
        return older, jax.random.uniform(key, (7, 8, 9))

    older, newer = assert_same(fields, jax.random.key(3))(jax.random.key(3))
    assert not np.allclose(older, newer)


def test_the_precision_of_a_product_is_kept():
    def product(x):
        with jax.default_matmul_precision("highest"):
            return x @ x

    assert "HIGHEST" in autopm.parallelize(product, mesh_of(2)).lower(noise(2, 16, 16, dtype="float32")).as_text()


def test_a_sparse_product():
    def product(values, places, x):
        return sparse.BCOO((values, places), shape=(600, 600)) @ x

    assert_same(
        product, noise(3000), np.random.default_rng(0).integers(0, 600, (3000, 2)), noise(600), strict=True
    )


def test_a_linear_solver_of_lineax():
    lineax = pytest.importorskip("lineax")

    def solve(source):
        operator = lineax.FunctionLinearOperator(screened, source, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, source, lineax.CG(1e-13, 1e-13)).value

    assert_close(autopm.parallelize(solve, mesh_of(2, 2), strict=True)(screened(GRID)), GRID)


def test_a_fixed_point_of_optimistix():
    optimistix = pytest.importorskip("optimistix")

    def relax(source):
        solver = optimistix.FixedPointIteration(1e-13, 1e-13)
        return optimistix.fixed_point(lambda u, _: u + (source - screened(u)) / 7, solver, source).value

    assert_close(autopm.parallelize(relax, mesh_of(2, 2), strict=True)(screened(GRID)), GRID)


@pytest.mark.parametrize("solver", ["Bosh3", pytest.param("Kvaerno3", marks=pytest.mark.slow)])
def test_an_adaptive_solve_of_diffrax_for_each_particle(solver):
    diffrax = pytest.importorskip("diffrax")

    def decay(rate):
        term, steps = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.PIDController(1e-6, 1e-8)
        return diffrax.diffeqsolve(term, getattr(diffrax, solver)(), 0, 1, 0.1, 1.0, stepsize_controller=steps).ys

    rates = np.linspace(0.1, 2, 600)
    got = autopm.parallelize(jax.vmap(decay), mesh_of(2, 2), strict=True)(rates)
    np.testing.assert_allclose(got[:, 0], np.exp(-rates), 1e-4)
