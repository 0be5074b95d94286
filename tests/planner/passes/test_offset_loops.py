"""Every way of writing a loop over the cells around a particle gets the plan of the Python loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from bench.corpus import _pm
from tests.helpers import assert_same, noise
from tests.planner.passes.printed import f32

OFFSETS = np.indices((3, 2, 2)).reshape(3, -1).T - 1
COUNT = len(OFFSETS)


def offset(i):
    return jnp.asarray(OFFSETS)[i]


def nested(step, state):
    def line(a, b, state):
        return lax.fori_loop(-1, 1, lambda c, state: step(state, jnp.array([a, b, c])), state)

    return lax.fori_loop(-1, 2, lambda a, state: lax.fori_loop(-1, 1, functools.partial(line, a), state), state)


def counting(first, by, continues):
    def loop(step, state):
        def body(carry):
            return by(carry[0]), step(carry[1], offset(carry[0]))

        return lax.while_loop(lambda carry: continues(carry[0]), body, (first, state))[1]

    return loop


def skipping(step, state):
    def body(i, state):
        return lax.cond(i < COUNT, lambda: step(state, offset(i)), lambda: state)

    return lax.fori_loop(0, COUNT + 1, body, state)


LOOPS = {
    "table": lambda step, state: lax.fori_loop(0, COUNT, lambda i, state: step(state, offset(i)), state),
    "nested": nested,
    "checkpoint": lambda step, state: lax.scan(jax.checkpoint(lambda *x: (step(*x), None)), state, OFFSETS)[0],
    "skipping": skipping,
    "up": counting(0, lambda i: i + 1, lambda i: i < COUNT),
    "down": counting(COUNT - 1, lambda i: i - 1, lambda i: i >= 0),
    "traced bound": lambda step, state: lax.fori_loop(
        0, jnp.asarray(COUNT) + 0, lambda i, state: step(state, offset(i)), state
    ),
}


def read_by(loop):
    def read(field, displacement):
        pos = (_pm.lattice(field.shape) + displacement).reshape(-1, 3)

        def step(total, offset):
            cell = jnp.round(pos) + offset
            return total + field[tuple(cell.astype(int).T % len(field))] * ((pos - cell) ** 2).sum(-1)

        return loop(step, 0 * pos[:, 0])

    return read


def gradient_by(loop):
    return jax.grad(lambda *args: (read_by(loop)(*args) ** 2).sum())


def moved(fn):
    return autopm.parallelize(fn, autopm.ProcessMesh((4, 4))).plan(f32(64, 64, 64), f32(64, 64, 64, 3)).moved_bytes


@functools.cache
def moved_unrolled(make):
    return moved(make(lambda step, state: functools.reduce(step, OFFSETS, state)))


@pytest.mark.parametrize(
    ("make", "loop"),
    [*((read_by, name) for name in LOOPS), *((gradient_by, name) for name in ("table", "nested", "checkpoint"))],
)
def test_the_offsets_share_one_halo_exchange(make, loop):
    assert moved(make(LOOPS[loop])) == moved_unrolled(make)


@pytest.mark.parametrize(("make", "loop"), [(gradient_by, "nested"), (read_by, "down"), (read_by, "skipping")])
def test_the_unrolled_loop_gives_the_same_result(make, loop):
    assert_same(make(LOOPS[loop]), noise(12, 12, 12), noise(12, 12, 12, 3), mesh=(1,))
