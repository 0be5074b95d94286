"""Chains of BlackJAX and NumPyro over a field and a parameter, with a whole step as the parallel function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from tests.helpers import assert_close, mesh_of, noise

SHAPE = (8, 12, 10)
SIZE = np.prod(SHAPE)
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::autopm.PlanWarning")


def predicted(field, amplitude):
    return amplitude * jnp.tanh(field + jnp.roll(field, 1, 1))


def log_density(position, data):
    residual = predicted(position["field"], position["amplitude"]) - data
    return -((position["field"] ** 2).sum() + (position["amplitude"] - 1) ** 2 + (residual**2).sum()) / 2


def blackjax_chain(name, shape):
    """Returns `init(key, data) -> state` and `step(state, data) -> state`."""
    blackjax = pytest.importorskip("blackjax")
    options = {"hmc": {"num_integration_steps": 3}, "nuts": {"max_num_doublings": 3}}[name]

    def init(key, data):
        position = {"amplitude": 1.0 + 0 * data.sum(), "field": jax.random.normal(key, shape)}
        inverse_mass = 1 + jax.random.uniform(key, (data.size + 1,))
        return key, blackjax.hmc.init(position, functools.partial(log_density, data=data)), inverse_mass

    def step(carry, data):
        (key, now), (state, inverse_mass) = jax.random.split(carry[0]), carry[1:]
        sampler = getattr(blackjax, name)(functools.partial(log_density, data=data), 0.02, inverse_mass, **options)
        return key, sampler.step(now, state)[0], inverse_mass

    return init, step


def numpyro_chain(name, shape):
    numpyro = pytest.importorskip("numpyro")
    normal = numpyro.distributions.Normal

    def model(data):
        field = numpyro.sample("field", normal().expand(shape).to_event())
        amplitude = numpyro.sample("amplitude", numpyro.distributions.LogNormal(0, 0.1))
        numpyro.sample("data", normal(predicted(field, amplitude)).to_event(), obs=data)

    kernel = getattr(numpyro.infer, name)(model, step_size=0.01, max_tree_depth=3)
    return (
        lambda key, data: kernel.init(key, 30, model_args=(data,), model_kwargs={}),
        lambda state, data: kernel.sample(state, (data,), {}),
    )


CHAINS = [
    pytest.param(blackjax_chain, "hmc"),
    pytest.param(blackjax_chain, "nuts", marks=pytest.mark.slow),
    pytest.param(numpyro_chain, "NUTS"),
]


@pytest.mark.parametrize(("chain", "name"), CHAINS)
def test_a_chain_stays_split_and_equals_one_device(chain, name):
    (init, step), data = chain(name, SHAPE), noise(*SHAPE)
    parallel = functools.partial(autopm.parallelize, mesh=mesh_of(2, 2), uneven="pad")
    start = want = jax.jit(init)(KEY, data)
    got, run = parallel(init)(KEY, data), parallel(step)
    for _ in range(3):
        got, want = run(got, data), jax.jit(step)(want, data)
    large = [leaf for leaf in jax.tree.leaves(got) if leaf.size >= SIZE]
    assert any(isinstance(leaf, autopm.Padded) for leaf in large)
    assert all(shard.data.size <= SIZE // 4 + 1 for leaf in large for shard in leaf.addressable_shards)
    assert_close(jax.tree.map(lambda x: np.asarray(x) if isinstance(x, autopm.Padded) else x, got), want)
    fields = [next(leaf for leaf in jax.tree.leaves(each) if leaf.shape == SHAPE) for each in (start, want)]
    assert not np.allclose(*fields)


@pytest.mark.parametrize(("chain", "name"), CHAINS)
def test_a_step_plans_for_more_devices_than_slabs(chain, name):
    shape = (128, 128, 128)
    (init, step), data = chain(name, shape), jax.ShapeDtypeStruct(shape, float)
    run = autopm.parallelize(step, autopm.ProcessMesh((16, 16)), uneven="pad")
    assert run.plan(jax.eval_shape(init, KEY, data), data).peak_bytes < 70 * data.size * 8 / 256


def test_a_parallel_density_inside_a_samplers_jit_is_warned_of():
    blackjax = pytest.importorskip("blackjax")
    density = autopm.parallelize(log_density, mesh_of(2, 2))
    position = {"amplitude": jnp.ones(()), "field": noise(*SHAPE)}

    def step(position, data):
        sampler = blackjax.hmc(functools.partial(density, data=data), 0.02, jnp.ones(SIZE + 1), 3)
        return sampler.step(KEY, sampler.init(position))

    with pytest.warns(autopm.PlanWarning, match=r"961 numbers.*whole step"):
        jax.jit(step).lower(position, noise(*SHAPE))
