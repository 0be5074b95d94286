"""The gradient of a scan with pair forces stores no pair, even without a memory limit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from bench.corpus import _pm, pairs, verlet
from tests.helpers import assert_same, mesh_of, noise
from tests.planner.passes.printed import f32

STEPS = 4


def direct(x):
    d = x - x[:, None]
    return (d * ((d * d).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)


def from_energy(x):
    return jax.grad(lambda x: lax.rsqrt(0.1 + ((x[:, None] - x) ** 2).sum(-1)).sum())(x)


def with_substeps(x):
    return lax.fori_loop(0, 2, lambda _, x: x + 0.01 * direct(x), x)


def gradient(force):
    return jax.grad(lambda x: jnp.sin(lax.fori_loop(0, STEPS, lambda _, x: x + 0.01 * force(x), x)).sum())


def cell_list():
    force, (displacement,) = pairs.build(16)
    return gradient(lambda x: force(x).reshape(x.shape)), displacement


def neighbour_list():
    simulate, (pos, vel) = verlet.build(16)
    return jax.grad(lambda pos: simulate(pos, vel)[1]), pos


CASES = {
    **{
        force.__name__: lambda f=force: (gradient(f), f32(4096, 3))
        for force in (direct, from_energy, with_substeps)
    },
    "cell list": cell_list,
    "neighbour list": neighbour_list,
}


@pytest.mark.parametrize("case", CASES)
def test_the_memory_is_that_of_a_few_positions_for_each_step(case):
    fn, x = CASES[case]()
    plan = autopm.parallelize(fn, mesh_of(1)).plan(x)
    assert plan.peak_bytes < 50 * x.size * np.dtype(x.dtype).itemsize


@pytest.mark.parametrize("force", [from_energy, with_substeps])
def test_the_gradient_is_the_same(force):
    assert_same(gradient(force), 3 * noise(128, 3), mesh=(1,))


def test_a_gradient_without_pairs_keeps_its_plan(monkeypatch):
    def force(x):
        pos = (_pm.lattice(x.shape[:3]) + x).reshape(-1, 3)
        return x * _pm.paint(pos, x.shape[:3])[..., None].astype(x.dtype)

    def plan():
        return autopm.parallelize(gradient(force), autopm.ProcessMesh((2, 2))).plan(f32(32, 32, 32, 3))

    with_pass = plan()
    monkeypatch.setenv("AUTOPM_SKIP_PASSES", "recompute_pairs")
    assert plan() == with_pass
