"""JAX's transformations of a parallel function."""

import jax
import jax.numpy as jnp
import pytest

import autopm
from bench.corpus import _pm, nbody
from tests.helpers import assert_close, assert_same, mesh_of, noise

X, V = noise(8, 6, 4), noise(8, 6, 4, seed=1)


def blur(x, gain, steps):
    return jnp.tanh(gain * jnp.fft.irfftn(jnp.fft.rfftn(x) ** 2 / 50, x.shape)) * steps, steps + 1


def loss_of(fn):
    return lambda x, gain=0.7: (fn(x, gain, 2)[0] ** 2).sum()


TRANSFORMS = {
    "grad": lambda fn: jax.value_and_grad(loss_of(fn), (0, 1))(X, 0.7),
    "jit of grad": lambda fn: jax.jit(jax.grad(loss_of(fn)))(X),
    "grad of jit": lambda fn: jax.grad(jax.jit(loss_of(fn)))(X),
    "jvp": lambda fn: jax.jvp(lambda x: fn(x, 0.7, 2)[0], [X], [V]),
    "vjp": lambda fn: jax.vjp(lambda x: fn(x, 0.7, 2)[0], X)[1](V),
    "linearize": lambda fn: jax.linearize(loss_of(fn), X)[1](V),
    "vmap": lambda fn: jax.vmap(fn, (3, 0, None))(jnp.stack([X, V], -1), jnp.array([0.5, 0.7]), 2),
    "vmap of grad": lambda fn: jax.vmap(jax.grad(loss_of(fn)))(jnp.stack([X, V])),
    "grad of vmap": lambda fn: jax.grad(lambda x: jax.vmap(loss_of(fn))(x).sum())(jnp.stack([X, V])),
    "checkpoint": lambda fn: jax.grad(jax.checkpoint(loss_of(fn)))(X),
    "scan": lambda fn: jax.grad(lambda x: jax.lax.scan(lambda x, g: fn(x, g, 1), x, jnp.ones(3))[0].sum())(X),
    "hessian-vector": lambda fn: jax.jvp(jax.grad(loss_of(fn)), [X], [V]),
    "grad of grad": lambda fn: jax.grad(lambda x: jnp.vdot(jax.grad(loss_of(fn))(x), V))(X),
    "grad of jvp": lambda fn: jax.grad(lambda x, v: jax.jvp(loss_of(fn), [x], [v])[1], (0, 1))(X, V),
    "hessian": lambda fn: jax.hessian(lambda gain: loss_of(fn)(X, gain))(0.7),
}


@pytest.fixture(scope="module")
def run():
    return autopm.parallelize(blur, mesh_of(2, 2))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_as_on_one_device(run, name):
    assert_close(TRANSFORMS[name](run), TRANSFORMS[name](jax.jit(blur)))


def test_gradients_stay_sharded(run):
    assert jax.grad(loss_of(run))(X).addressable_shards[0].data.size == X.size // 4


def test_custom_rules_are_kept_with_their_while_loops():
    def settle(x):
        return jax.lax.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y / 2, x)

    @jax.custom_vjp
    def backward(x):
        return settle(x)

    @jax.custom_jvp
    def forward(x):
        return settle(x)

    backward.defvjp(lambda x: (settle(x), x), lambda x, g: (settle(g * x),))
    forward.defjvp(lambda x, t: (settle(x[0]), 3 * t[0]))

    def loss(x):
        return (backward(x) * forward(x)).sum()

    assert_same(jax.grad(loss), X)
    assert_close(jax.grad(autopm.parallelize(loss, mesh_of(2, 2)))(X), jax.grad(loss)(X))


def through_jaxdecomp(x, gain, steps):
    """The FFT has a derivative, but expands to a primitive that has none."""
    jaxdecomp = pytest.importorskip("jaxdecomp")
    smooth = jaxdecomp.pifft3d(jaxdecomp.pfft3d(x.astype(complex)) ** 2 / 50).real
    return gain * jnp.interp(smooth, jnp.linspace(-3, 3, 5), jnp.arange(5.0) ** 2), steps


@pytest.mark.parametrize("name", ["grad", "jvp", "grad of vmap"])
@pytest.mark.slow
def test_high_level_primitives_keep_their_rules(name):
    run = autopm.parallelize(through_jaxdecomp, mesh_of(2, 2), strict=True)
    assert_close(TRANSFORMS[name](run), TRANSFORMS[name](jax.jit(through_jaxdecomp)))


def test_high_level_primitives_keep_their_rules_in_an_operator():
    plain = lambda x: through_jaxdecomp(x, 1.0, 0)[0]  # noqa: E731
    operator = autopm.Operator(plain)
    operator.def_global(in_specs=[["x", "y", None]], out_specs=[["x", "y", None]])(lambda _, x: plain(x))
    run = autopm.parallelize(lambda x, *_: [operator(x)], mesh_of(2, 2))
    assert_close(TRANSFORMS["jvp"](run), TRANSFORMS["jvp"](lambda x, *_: [plain(x)]))


def test_nested_calls_and_closed_over_tracers(run):
    assert_close(autopm.parallelize(jax.grad(loss_of(run)), mesh_of(4))(X), jax.grad(loss_of(blur))(X))

    def outer(wrap, gain):
        return wrap(lambda x: loss_of(blur)(x, gain))(X)

    got = jax.grad(outer, 1)(lambda fn: autopm.parallelize(fn, mesh_of(2, 2)), 0.7)
    assert_close(got, jax.grad(outer, 1)(jax.jit, 0.7))


def test_a_donated_argument_survives_for_the_gradient():
    run = autopm.parallelize(jnp.sin, mesh_of(2), donate_argnums=0)
    assert_close(jax.grad(lambda x: run(x).sum())(run(X)), jnp.cos(jnp.sin(X)))


def test_members_of_a_batch_leave_a_while_loop_in_their_own_time():
    def halve(x):
        return jax.lax.while_loop(lambda s: abs(s[0]).max() > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    assert_same(jax.vmap(halve), jnp.stack([X, 100 * V]))


@pytest.mark.slow
def test_the_gradient_of_a_simulation_in_the_same_memory():
    def loss(field, amplitude):
        return _pm.paint(nbody.evolve(field, amplitude, steps=2)[0], field.shape).var()

    args, mesh = (noise(16, 16, 16), 0.8), mesh_of(2, 2)
    outside = jax.jit(jax.grad(autopm.parallelize(loss, mesh), (0, 1))).lower(*args).compile()
    inside = autopm.parallelize(jax.grad(loss, (0, 1)), mesh).lower(*args).compile()
    assert_close(outside(*args), jax.jit(jax.grad(loss, (0, 1)))(*args))
    assert outside.memory_analysis().temp_size_in_bytes < 1.3 * inside.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_a_batch_of_diffrax_solves_is_not_gathered():
    diffrax = pytest.importorskip("diffrax")

    def solve(y):
        term, saved = diffrax.ODETerm(lambda t, y, _: jnp.sin(y)), diffrax.SaveAt(ts=jnp.array([0.5, 1.0]))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.25, y, saveat=saved).ys

    batch = noise(2, 16, 16, 8)
    run = autopm.parallelize(solve, mesh_of(2, 2), strict=True)
    assert_close(jax.vmap(run)(batch), jax.jit(jax.vmap(solve))(batch))


def test_a_density_inside_a_sampler_gathers_nothing_when_its_argument_is_flattened():
    def density(field):
        return (jnp.roll(field, (1, 1), (0, 1)) * field).sum()

    run = autopm.parallelize(density, mesh_of(4, 2))
    flat = jax.jit(jax.value_and_grad(lambda vector: run(vector.reshape(16, 64, 64))))
    vector = noise(16 * 64 * 64)
    assert run.plan(vector.reshape(16, 64, 64)).in_shardings[0].spec[1:]
    assert "all-gather" not in flat.lower(vector).compile().as_text()
    assert_close(flat(vector), jax.value_and_grad(lambda vector: density(vector.reshape(16, 64, 64)))(vector))


def test_a_function_whose_arguments_nothing_flattens_keeps_its_pencils():
    run = autopm.parallelize(lambda field: (jnp.roll(field, (1, 1), (0, 1)) * field).sum(), mesh_of(4, 2))
    field = noise(16, 64, 64)
    assert jax.jit(run).lower(field).compile().input_shardings[0][0].shard_shape(field.shape)[0] > 16 // 8


@pytest.mark.parametrize(("shape", "others"), [((16, 8, 8), 2), ((6, 8, 8), 0)], ids=["joined", "no slabs"])
def test_flattening_that_gathers_is_warned_of_once(shape, others):
    run = autopm.parallelize(lambda field: (jnp.sin(field) ** 2).sum(), mesh_of(2, 2))

    def density(vector):
        return run(vector[others:].reshape(shape)) + vector[:others].sum()

    with pytest.warns(autopm.PlanWarning, match=r"test_transforms.py:\d+: .*gathers.*whole step") as caught:
        jax.jit(jax.value_and_grad(density)).lower(noise(others + noise(*shape).size))
    assert len({str(each.message) for each in caught}) == len(caught) == 1


def test_a_large_constant_inside_an_outer_jit_is_warned_of():
    data = noise(16, 16, 16)
    with pytest.warns(autopm.PlanWarning, match=r"test_transforms.py:\d+: .* closes over f64\[16,16,16\]"):
        jax.jit(autopm.parallelize(lambda x: x * data, mesh_of(2))).lower(data)
