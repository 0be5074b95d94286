"""The demo's simulation in 20 steps to the present, with cells of 0.25 Mpc/h, and its power spectrum."""

import jax

from autopm.demo.simulation import Universe, simulate


def build(n):
    return lambda key: simulate(key, Universe(box=n / 4), n, steps=20)["power"], (jax.random.key(0),)
