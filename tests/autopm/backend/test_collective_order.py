"""Loops that communicate, and that do not need each other's results, must still run one after the other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm.backend import launch
from tests.helpers import assert_close, mesh_of, noise
from tests.hlo import unordered_collectives


def unrelated_loops(fields, steps):
    def relaxed(field):
        step = lambda _, x: jnp.tanh(x) / 2 + jnp.roll(x, 1, 0) / jnp.abs(x).max()  # noqa: E731
        return lax.fori_loop(0, steps, step, field)

    return [*map(relaxed, fields[:-1]), fields[-1].sum()]


def unrelated_paints(positions):
    return [jnp.zeros((16, 16)).at[tuple(pos.astype(int).T % 16)].add(pos[:, 0]) for pos in positions]


CASES = {
    "loops": (unrelated_loops, ([noise(64, 16, seed=i) / 9 for i in range(4)], 3)),
    "strays": (unrelated_paints, ([16 * noise(1024, 2, seed=i) for i in range(3)],)),
}


@pytest.mark.parametrize("name", CASES)
def test_no_collective_can_overtake_a_loop(name):
    """Under the user's own `jit`, XLA runs as much as it can at once."""
    fn, args = CASES[name]
    run = jax.jit(autopm.parallelize(fn, mesh_of(2, 2), halo=1))
    assert not unordered_collectives(run.lower(*args).compile().as_text())
    for got, want in zip(run(*args), fn(*jax.tree.map(jnp.asarray, args))):
        assert_close(np.asarray(got), want)


@pytest.mark.parametrize("name", CASES)
def test_these_programs_do_lack_an_order(name, monkeypatch):
    monkeypatch.setattr(launch, "in_one_order", lambda fn, *args: fn(*args))
    fn, args = CASES[name]
    assert unordered_collectives(autopm.parallelize(fn, mesh_of(2, 2), halo=1).lower(*args).compile().as_text())
