"""Loops over chunks of particles are put back together, so that particles stay near their cells."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from bench.corpus import _pm
from tests.helpers import assert_same, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary")
SHAPE, SIZE = (16, 16, 16), 1024
GRID, DISPLACEMENT = noise(*SHAPE, seed=1), 0.3 * noise(16**3, 3)


def chunks(pos):
    return pos.reshape(-1, SIZE, 3)


def nearest(pos):
    """One cell a particle, which compiles faster than eight."""
    return tuple(jnp.moveaxis(jnp.floor(pos).astype(jnp.int32) % 16, -1, 0)), jnp.cos(pos).sum(-1)


def read(grid, pos):
    cell, weight = nearest(pos)
    return grid[cell] * weight


def deposit(grid, pos):
    cell, weight = nearest(pos)
    return grid.at[cell].add(weight), None


def mapped(fn):
    return lambda grid, pos: lax.map(lambda chunk: fn(grid, chunk), chunks(pos))


def folded(fn, start):
    return lambda grid, pos: lax.scan(lambda total, chunk: (fn(total, grid, chunk), None), start, chunks(pos))[0]


def gradient(fn):
    return jax.grad(lambda grid, pos: jnp.sin(fn(grid, pos)).sum(), (0, 1))


def by_index(grid, pos):
    def step(i, state):
        chunk = lax.dynamic_slice_in_dim(pos, i * SIZE, SIZE)
        found = lax.dynamic_update_slice_in_dim(state[1], read(grid, chunk), i * SIZE, 0)
        return deposit(state[0], chunk)[0], found

    return lax.fori_loop(0, len(pos) // SIZE, step, (grid, jnp.zeros(len(pos))))


def padded(grid, pos):
    pos, mass = jnp.pad(pos, ((0, 904), (0, 0))), jnp.pad(jnp.ones(len(pos)), (0, 904))

    def step(total, chunk):
        cell, weight = nearest(chunk[0])
        return total.at[cell].add(weight * chunk[1]), read(grid, chunk[0])

    total, found = lax.scan(step, grid, (pos.reshape(-1, 1000, 3), mass.reshape(-1, 1000)))
    return total, found.ravel()[:-904]


LOOPS = {
    "components picked": mapped(lambda g, p: read(g, p[:, (2, 0, 1)][:, (1, 2, 0)])),
    "components added to": mapped(lambda g, p: read(g, p.at[:, np.array([2, 0])].add(0.1 * jnp.sin(p[:, :2])))),
    "components sorted and summed": mapped(
        lambda g, p: read(g, p)[:, None] * jnp.argsort(p) * jnp.cumsum(p, 1) * jnp.sort(p)
    ),
    "a component a particle": mapped(
        lambda g, p: read(g, p) * jnp.take_along_axis(p, p.argmax(1)[:, None], 1)[:, 0]
    ),
    "a grid a chunk": folded(
        lambda total, g, p: total + 2 * deposit(jnp.zeros(SHAPE), p)[0] / 3, jnp.zeros(SHAPE)
    ),
    "a mean": folded(lambda total, g, p: total - read(g, p).mean(), 0.0),
    "a product of matrices": folded(lambda total, g, p: total + read(g, p) @ p, jnp.zeros(3)),
    "a maximum": folded(lambda peak, g, p: jnp.maximum(peak, read(g, p).max()), -jnp.inf),
    "a sum for each chunk": mapped(lambda g, p: read(g, p).sum()),
    "components first": mapped(lambda g, p: (read(g, p)[:, None] * p).T),
    "batch_size": lambda g, p: lax.map(lambda one: read(g, one[None])[0], p, batch_size=1000),
    "gradient of reads": gradient(mapped(read)),
    "gradient of paints": gradient(lambda g, p: lax.scan(deposit, g, chunks(p))[0]),
    "gradient with checkpoints": gradient(lambda g, p: lax.scan(jax.checkpoint(deposit), g, chunks(p))[0]),
    "a mean for each chunk": mapped(lambda g, p: read(g, p).mean()),
    "components picked, with a remainder": lambda g, p: jnp.concatenate(
        [read(g, part[:, (2, 0, 1)][:, (1, 2, 0)]) for part in (p[:5], p[5:])]
    ),
}


def on_a_lattice(loop):
    return lambda grid, displacement: loop(grid, _pm.lattice(SHAPE).reshape(-1, 3) + displacement)


@pytest.mark.parametrize("name", LOOPS)
def test_the_loop_is_gone_and_particles_stay_in_place(name):
    run = assert_same(on_a_lattice(LOOPS[name]), GRID, DISPLACEMENT, halo=3)
    planned = planned_ops(run, GRID, DISPLACEMENT)
    assert not any(op.kind == "scan" or (op.kind == "move" and op.traffic) for op in planned)


@pytest.mark.parametrize("name", ["components picked, with a remainder", "gradient with checkpoints"])
def test_none_strays(name):
    run = autopm.parallelize(on_a_lattice(LOOPS[name]), mesh_of(2, 2), halo=3)
    assert run.profile(GRID, DISPLACEMENT).strays == 0


@pytest.mark.parametrize("name", ["components picked", pytest.param("a maximum", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_gradients_on_uneven_blocks(name):
    """Their plans split the components, and so slices of length 1, which a reshape may put in several places."""
    assert_same(gradient(on_a_lattice(LOOPS[name])), GRID, DISPLACEMENT, mesh=(3, 2), halo=1)


@pytest.mark.parametrize("loop", [by_index, padded])
def test_other_loops_are_exact(loop):
    assert_same(on_a_lattice(loop), GRID, DISPLACEMENT, halo=3)


@pytest.mark.parametrize(
    "step",
    [
        lambda total, x, at: total.at[at].add(x).at[at].max(x),
        lambda total, x, at: total.at[at].min(x) + x.sum(),
        lambda total, x, at: jnp.maximum(total - x.sum(), x.max()),
        lambda total, x, at: x.sum() - total,
        lambda total, x, at: total + jnp.ones(40).at[at].add(x),
        lambda total, x, at: total + at.sum() // 7,
    ],
)
def test_iterations_that_do_not_commute_keep_their_order(step):
    def fn(values, places):
        return lax.scan(lambda total, chunk: (step(total, *chunk), None), jnp.zeros(40), (values, places))[0]

    assert_same(fn, noise(6, 200), np.random.default_rng(0).integers(0, 40, (6, 200)))


@pytest.mark.parametrize("batch_size", [256, None])
def test_a_sum_over_pairs_is_not_widened_to_all_pairs(batch_size):
    def potential(pos, centres):
        return lax.map(lambda one: jnp.sort(((one - centres) ** 2).sum(-1))[1], pos, batch_size=batch_size)

    args = jax.ShapeDtypeStruct((2**22, 3), float), jax.ShapeDtypeStruct((1000, 3), float)
    with warnings.catch_warnings(action="ignore"):
        plan = autopm.parallelize(potential, autopm.ProcessMesh((4,))).plan(*args)
    assert plan.peak_bytes < 3 * 8 * args[0].size


@pytest.mark.parametrize("how", ["set", "add", "subtract", "multiply", "min"])
def test_components_by_constant_indices(how):
    def fn(x, y):
        written = [getattr(x.at[:, np.array(at)], how)(y) for at in ([2, 0], [-1, 1], [0, 3])]
        return written, x[:, np.array([[2, 2], [0, -1]])], x.at[:, np.array([1, 1])].add(y), x[:, np.array([7])]

    assert_same(fn, noise(50, 3, 10), noise(50, 2, 10, seed=1), mesh=(3, 2))
