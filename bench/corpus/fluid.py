"""Steps of isothermal gas on a periodic grid, by finite volumes: limited slopes, and a flux through each face."""

import jax
import jax.numpy as jnp

from . import _pm


def limited(q, axis):
    behind, ahead = q - jnp.roll(q, 1, axis), jnp.roll(q, -1, axis) - q
    return jnp.where(behind * ahead > 0, jnp.where(abs(behind) < abs(ahead), behind, ahead), 0)


def flux(state, axis):
    density, *momenta = state
    speed = momenta[axis] / density
    carried = [momenta[axis], *(each * speed + density * (i == axis) for i, each in enumerate(momenta))]
    return carried, abs(speed) + 1


def change(state, axis):
    slopes = [limited(q, axis) for q in state]
    left = [q + slope / 2 for q, slope in zip(state, slopes)]
    right = [jnp.roll(q - slope / 2, -1, axis) for q, slope in zip(state, slopes)]
    (ours, fast), (theirs, faster) = flux(left, axis), flux(right, axis)
    faces = [(a + b - jnp.maximum(fast, faster) * (r - q)) / 2 for a, b, q, r in zip(ours, theirs, left, right)]
    return [jnp.roll(face, 1, axis) - face for face in faces]


def build(n):
    def step(_, state):
        changes = [change(state, axis) for axis in range(3)]
        return [q + 0.1 * sum(own) for q, *own in zip(state, *changes)]

    noise = [0.1 * _pm.white_noise((n, n, n), seed) for seed in range(4)]
    return lambda *state: jax.lax.fori_loop(0, 3, step, list(state)), (1 + noise[0], *noise[1:])
