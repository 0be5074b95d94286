"""Regions write a loop's next carries over the old ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from bench.corpus import _pm
from planner.lower.particles.region import Region
from tests.helpers import assert_close, mesh_of, noise, planned_ops

# No device's share of these rows is a whole number of vectors.
SHAPE = (18, 15, 15)


def overwritten(run, *args):
    return [len(op.overwrites) for op in planned_ops(run, *args) if isinstance(op, Region) and op.overwrites]


def looped(step):
    def evolve(field, pos, vel):
        return jax.lax.scan(lambda state, _: (step(*state), None), (field, pos, vel), length=3)[0]

    return evolve


def kick_and_drift(field, pos, vel):
    vel = vel + _pm.read(field, pos)[..., None]
    return field, pos + vel, vel


def read_twice(field, pos, vel):
    vel = vel + _pm.read(field, pos + 4 * _pm.read(field, pos)[..., None])[..., None]
    return field, pos + vel, vel


def arguments():
    return noise(*SHAPE), np.asarray(_pm.lattice(SHAPE)) + noise(*SHAPE, 3), 2 * noise(*SHAPE, 3)


@pytest.mark.parametrize(
    ("step", "way", "devices"),
    [
        (kick_and_drift, "one thread", 2),
        (kick_and_drift, "gpu", 1),
        (read_twice, "three threads", 2),
    ],
)
def test_carries_are_updated_in_place(step, way, devices, written_as):
    written_as(way)
    run = autopm.parallelize(looped(step), mesh_of(devices), halo=1)
    assert overwritten(run, *arguments()) == [2]
    assert_close(run(*arguments()), jax.jit(looped(step))(*arguments()))


def test_the_compiled_loop_copies_no_particles():
    run = autopm.parallelize(looped(kick_and_drift), mesh_of(2), halo=1)
    loops = run.lower(*arguments()).compile().as_text().partition("\nENTRY")[0]
    sizes = [np.prod(list(map(int, shape.split(",")))) for shape in re.findall(r"\[([\d,]+)\]\S* copy\(", loops)]
    assert np.prod(SHAPE) * 3 // 2 not in sizes


def test_a_carry_that_other_rows_read_is_not_overwritten():
    def smooth(x, index):
        return jax.lax.fori_loop(0, 3, lambda _, x: x + x[(index + x.astype(int)) % len(x)], x)

    args = 9 * noise(4099), np.arange(4099)[::-1]
    run = autopm.parallelize(smooth, mesh_of(1))
    assert any(isinstance(op, Region) for op in planned_ops(run, *args))
    assert overwritten(run, *args) == []
    assert_close(run(*args), jax.jit(smooth)(*args))


def test_a_carry_that_is_needed_afterwards_is_not_overwritten():
    def step(field, pos, vel):
        moved = pos + _pm.read(field, pos)[..., None]
        return field + jnp.sum(pos * moved.mean()), moved, vel

    assert overwritten(autopm.parallelize(looped(step), mesh_of(2)), *arguments()) == []
