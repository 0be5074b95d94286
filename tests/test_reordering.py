"""Sorted particles give the results of one device, however a program looks at their order."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import autopm
from autopm.backend import reorders
from tests.helpers import assert_close, assert_same, mesh_of, noise

# No mesh divides this many particles, so their results are replicated with a warning.
SIDE, STEPS, COUNT = 12, 3, 1403
pytestmark = pytest.mark.filterwarnings("ignore:.*does not divide it")


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("AUTOPM_FORCE_REORDER", "1")
    monkeypatch.setenv("AUTOPM_TINY_BUFFERS", "1")


def particles(count=COUNT, side=SIDE, seed=0):
    return np.random.default_rng(seed).uniform(0, side, (count, 3)), noise(count, 3, seed=seed + 1)


def cells(pos, side=SIDE):
    return tuple(jnp.floor(pos).astype(np.int32).T % side)


def paint(pos, mass=1.0, side=SIDE):
    return jnp.zeros((side,) * 3).at[cells(pos, side)].add(mass * jnp.cos(pos).sum(1))


def advance(pos, vel, mass=1.0, side=SIDE):
    vel = vel + 0.01 * jnp.roll(paint(pos, mass, side), 1, 0)[cells(pos, side)][:, None]
    return pos + vel, vel


def evolve(pos, vel, steps=STEPS, side=SIDE):
    return lax.scan(lambda state, _: (advance(*state, side=side), None), (pos, vel), length=steps)[0]


def kinds(fn, *args, mesh=(2, 2), **options):
    """How often the plan may sort, and how often it may restore the order: outside all loops, and inside one."""
    ops = autopm.parallelize(fn, mesh_of(*mesh), **options).plan(*args).ops
    restores = [op.parent is None for op in ops if op.kind == "permute_rows"]
    return sum(op.kind == "reorder" for op in ops), sum(restores), len(restores) - sum(restores)


def with_row_numbers(pos, vel):
    charge = jnp.where(jnp.arange(len(pos)) % 3 == 0, -2.0, 1.0)

    def step(state, key):
        pos, vel = advance(*state, charge)
        kicks = jax.random.normal(key, vel.shape) + jax.random.uniform(key, vel.T.shape).T
        by_key = jax.vmap(jax.random.uniform)(jax.random.split(key, len(pos)))
        return (pos, vel + 0.1 * kicks * by_key[:, None]), jnp.argmax(vel[:, 0])

    return lax.scan(step, (pos, vel), jax.random.split(jax.random.key(0), STEPS))


def with_tracers(pos, vel):
    def step(state, _):
        pos, vel = advance(*state)
        chosen = jnp.argmin(vel[:, 1]) + jnp.array([0, 5, 700])
        return (pos, vel.at[chosen].mul(0.5)), (pos[:4], vel[-7::3], pos[chosen % len(pos)])

    return lax.scan(step, (pos, vel), length=STEPS)


def with_whole_arrays(pos, vel):
    partner = (jnp.arange(len(pos)) * 7 + 3) % len(pos)

    def step(state, drag):
        pos, vel = advance(*state)
        vel = vel * drag + 0.01 * (pos[partner] + jnp.roll(vel, 1, 0)) + 1e-4 * jnp.cumsum(vel, 0)
        return (pos, vel), pos

    return lax.scan(step, (pos, vel), 1 + 0.01 * jnp.stack([vel] * STEPS))


def with_nested_control(pos, vel):
    mass = 1 + vel[:, 0] ** 2

    def step(state):
        i, pos, vel, age, phase = state
        pos, vel = advance(pos, vel, mass)
        vel = lax.cond(i % 2 == 0, lambda: vel / mass[:, None], lambda: vel[::-1])
        vel = lax.fori_loop(0, i, lambda _, vel: 0.9 * vel + 1e-3 * pos, vel)
        return i + 1, pos, vel, age + (vel[:, 0] > 0), phase * jnp.exp(1j * pos[:, 2])

    start = 0, pos, vel, jnp.zeros(len(pos), np.int8), jnp.ones(len(pos), complex)
    _, pos, vel, *rest = lax.while_loop(lambda state: (state[0] < 3) & (state[2][3, 0] < 1e9), step, start)
    return *evolve(pos, vel, 2), *rest, paint(pos, mass)


def loss(pos, vel, wrap=lambda step: step):
    mass = 1 + vel[:, 0] ** 2
    end, _ = lax.scan(wrap(lambda state, _: (advance(*state, mass), None)), (pos, vel), length=STEPS)
    return (paint(end[0]) ** 2).sum() + (end[1] * vel).sum()


@pytest.mark.parametrize("fn", [with_row_numbers, with_tracers, with_whole_arrays, with_nested_control])
@pytest.mark.parametrize("mesh", [(1,), pytest.param((3,), marks=pytest.mark.slow)])
def test_no_program_can_see_the_order(forced, fn, mesh):
    run = assert_same(fn, *particles(), mesh=mesh)
    assert any(op.kind == "reorder" for op in run.plan(*particles()).ops)


def test_a_lattice_is_still_known_when_it_comes_from_a_checkpoint():
    def total(displacement):
        pos = (jnp.indices((32,) * 3).transpose(1, 2, 3, 0) + displacement).reshape(-1, 3)
        return (paint(evolve(pos, 0.1 * pos, 32, 32)[0], side=32) ** 2).sum()

    x = jax.ShapeDtypeStruct((32, 32, 32, 3), float)
    run = autopm.parallelize(jax.grad(total), autopm.ProcessMesh((2,)), memory_limit=32 * 4 * x.size)
    assert run._prepare([x], {}).program.optimised.context.memory_policy.slots
    assert "reorder" not in {op.kind for op in run.plan(x).ops}


def test_a_carried_stack_keeps_its_layout_in_memory(forced):
    def fn(pos, vel):
        def step(i, state):
            pos, vel = advance(state[0], state[1] + 0.1 * state[2][(i + 1) % 3])
            return pos, vel, lax.dynamic_update_index_in_dim(state[2], vel, i % 3, 0)

        return lax.fori_loop(0, 5, step, (pos, vel, jnp.zeros((3, *vel.shape))))

    args = particles(1400)
    text = assert_same(fn, *args, mesh=(2,)).lower(*args).compile().as_text()
    carried = {
        each for line in text.splitlines() if " while(" in line for each in re.findall(r"\[3,700,3\]\{.*?\}", line)
    }
    assert carried == {"[3,700,3]{2,1,0}"}


def test_a_lattice_in_uneven_pencils_is_sorted_around_its_padding(forced):
    def fn(displacement):
        return evolve(
            (jnp.indices((11,) * 3).transpose(1, 2, 3, 0) + displacement).reshape(-1, 3),
            0.5 * jnp.ones((11**3, 3)),
        )

    assert_same(fn, 3 * noise(11, 11, 11, 3), mesh=(3, 2), halo=1)


@pytest.mark.slow
def test_a_callback_gets_the_users_order(forced):
    seen = []

    def fn(pos, vel):
        def step(state, i):
            lax.cond(
                i == 2, lambda: io_callback(lambda pos: seen.append(np.array(pos)), None, state[0]), lambda: None
            )
            return advance(*state), None

        return lax.scan(step, (pos, vel), jnp.arange(STEPS))[0]

    assert_same(fn, *particles(), mesh=(2,))
    jax.effects_barrier()
    assert_close(*seen)


@pytest.mark.parametrize("wrap", [pytest.param(lambda step: step, marks=pytest.mark.slow), jax.checkpoint])
def test_a_gradient_retraces_the_orders(forced, wrap):
    gradient = jax.grad(lambda pos, vel: loss(pos, vel, wrap), (0, 1))
    assert_same(gradient, *particles(), mesh=(3,))
    sorts, _, restores_in_loops = kinds(gradient, *particles())
    assert (sorts, restores_in_loops) == (1, 1)


def test_each_member_of_a_batch_has_its_own_order(forced):
    batch = [np.stack(each) for each in zip(*(particles(seed=seed) for seed in range(3)))]
    assert_same(jax.vmap(evolve), *batch, mesh=(2,))
    assert kinds(jax.vmap(evolve), *batch)[0] == 1


def test_only_loops_that_gain_are_given_a_sort(monkeypatch):
    monkeypatch.setattr("tests.test_reordering.STEPS", 8)
    args = particles(2048)

    def from_lattice(displacement):
        pos = (jnp.indices((SIDE,) * 3).transpose(1, 2, 3, 0) + displacement).reshape(-1, 3)
        return evolve(pos, 0 * pos, 8)

    assert kinds(lambda *state: evolve(*state, 8), *args) == (1, 1, 0)
    assert kinds(lambda *state: paint(evolve(*state, 8)[0]), *args) == (1, 0, 0)
    assert kinds(with_tracers, *args)[0] == 1
    assert kinds(lambda *state: evolve(*state, 2), *args) == (0, 0, 0)
    assert kinds(with_whole_arrays, *args) == (0, 0, 0)
    assert kinds(from_lattice, noise(SIDE, SIDE, SIDE, 3)) == (0, 0, 0)
    assert kinds(from_lattice, noise(SIDE, SIDE, SIDE, 3), reach=30.0)[0] == 1


def test_sorting_leaves_no_strays_and_shows_in_the_plan():
    pos, vel = particles(50_000, 64)
    run = autopm.parallelize(lambda pos, vel: evolve(pos, vel, 6, 64), mesh_of(4))
    assert run.profile(pos, 0.1 * vel).strays == 0
    assert "sorts by cell when it pays, about" in str(run.plan(pos, vel))


@pytest.mark.parametrize(
    ("disorder", "sorts"),
    [
        ([0] * 12, []),
        ([2.5] + [0] * 11, [0]),
        ([2.5] * 12, [0]),
        ([0] + [1.5] * 3 + [0] * 8, [3]),
        ([0] * 9 + [1.5] * 3, []),
    ],
)
def test_a_sort_is_due_when_disorder_has_cost_as_much(disorder, sorts):
    history, found = jnp.zeros(4, np.float32), []
    for step, each in enumerate(disorder):
        history, is_due = reorders.decided(len(disorder), False, history, np.float32(each))
        found += [step] * bool(is_due)
    assert found == sorts


def neighbour_list(pos, empty, side=6, slots=8):
    """The particles in each one's own cell and in the next three. An unused slot holds `empty`."""
    key = jnp.ravel_multi_index(cells(pos, side), (side,) * 3, mode="clip")
    order = jnp.argsort(key)
    slot = jnp.arange(len(pos)) - jnp.searchsorted(key[order], key[order])
    table = jnp.full((side**3, slots), empty).at[key[order], slot].set(order, mode="drop")
    other = table[(key[:, None] + jnp.arange(4)) % side**3].reshape(len(pos), -1)
    is_near = (((pos[other] - pos[:, None]) ** 2).sum(-1) < 4) & (other != jnp.arange(len(pos))[:, None])
    slot = jnp.where(is_near, jnp.cumsum(is_near, 1) - 1, 12)
    return jnp.full((len(pos), 12), empty).at[jnp.arange(len(pos))[:, None], slot].set(other, mode="drop")


def relax(pos, empty, weight=lambda listed: 1.0):
    """Unused slots are not masked, so the result depends on which particle a wrapped or clamped marker reads."""
    listed = neighbour_list(pos, empty)
    force = jax.grad(lambda pos: (weight(listed) / (1 + ((pos[listed] - pos[:, None]) ** 2).sum(-1))).sum())
    return lax.fori_loop(0, 3, lambda _, pos: pos - 0.01 * force(pos), pos), listed


LISTS = {
    "count marks unused slots": (lambda pos: relax(pos, len(pos))[0], True),
    "-1 marks unused slots": (lambda pos: relax(pos, -1)[0], True),
    "a particle marks unused slots": (lambda pos: relax(pos, 7)[0], False),
    "the list is returned": (lambda pos: relax(pos, -1), True),
    "half of the pairs count": (lambda pos: relax(pos, -1, lambda j: j < jnp.arange(len(j))[:, None])[0], False),
    "numbers give the species": (lambda pos: relax(pos, -1, lambda j: 1.0 + (j < 100))[0], False),
}


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("mesh", [(1,), pytest.param((3,), marks=pytest.mark.slow)])
def test_particles_get_new_numbers_only_if_nothing_can_tell(name, mesh):
    (fn, is_renumbered), (pos, _) = LISTS[name], particles(701, 6)
    ops = assert_same(fn, pos, mesh=mesh).plan(pos).ops
    in_loop = [op.parent is not None for op in ops if op.kind == "permute_rows"]
    assert in_loop and any(in_loop) != is_renumbered


def with_a_carried_list(pos, listed, loop="scan", seen=lambda listed: 0):
    """As in jax-md: the list is an argument, is rebuilt under a `cond`, and is returned."""

    def step(state, i):
        pos, listed = state
        listed = lax.cond(i % 20 == 1, lambda: neighbour_list(pos, len(pos)), lambda: listed)
        force = jax.grad(lambda pos: (1 / (1 + ((pos[listed] - pos[:, None]) ** 2).sum(-1))).sum())
        return (pos - 0.001 * force(pos), listed), seen(listed)

    if isinstance(loop, str):
        return lax.scan(step, (pos, listed), jnp.arange(4))
    return lax.while_loop(lambda s: s[1] < loop, lambda s: (step(*s)[0], s[1] + 1), ((pos, listed), 0))


CARRIED = {
    "scan": (with_a_carried_list, True),
    "a while loop that never rebuilds": (lambda *args: with_a_carried_list(*args, loop=1), True),
    "its numbers are seen": (lambda *args: with_a_carried_list(*args, seen=lambda listed: listed[5]), False),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "scan")) for x in CARRIED])
def test_a_carried_list_takes_its_order_along(name):
    (fn, is_renumbered), (pos, _) = CARRIED[name], particles(701, 6)
    listed = np.random.default_rng(0).integers(-701, 800, (701, 12))
    ops = assert_same(fn, pos, listed, mesh=(3,)).plan(pos, listed).ops
    restores = [op for op in ops if op.kind == "permute_rows" and op.outputs[-1].shape == listed.shape]
    assert restores and all(op.parent is None for op in restores) == is_renumbered


@pytest.mark.slow
def test_a_rebuilt_list_needs_few_ghosts_again():
    """The list that is passed in reaches everywhere. Its pages must not be fetched for ever."""
    pos, _ = particles(4096, 6)
    listed = np.random.default_rng(0).integers(0, 4096, (4096, 12))
    run = autopm.parallelize(lambda pos, listed, steps: with_a_carried_list(pos, listed, steps), mesh_of(3))

    def ghosts(steps):
        return sum(max(each.ghosts) for each in run.profile(pos, listed, steps).exchanges)

    assert ghosts(20) - ghosts(19) < ghosts(1) / 2


def test_particles_that_are_in_order_are_not_moved_for_their_neighbours():
    pos, _ = particles(701, 6)
    fn, _ = LISTS["-1 marks unused slots"]
    assert_same(fn, pos[np.lexsort(np.floor(pos).T[::-1])], mesh=(1,))


def test_a_crowded_block_is_lent_to_the_devices_that_have_its_particles():
    def fn(pos):
        density = jnp.zeros((32,) * 3).at[cells(pos, 32)].add(pos[:, 0])
        return density, jnp.sin(density)[cells(pos, 32)] + pos[:, 1]

    pos = np.concatenate([16 + particles(7000, 8)[0], particles(1000, 32)[0]])[
        np.random.default_rng(0).permutation(8000)
    ]
    run = assert_same(fn, pos, mesh=(4,), halo=1)
    sites = run.profile(pos).sites
    assert all(site.strays and max(site.load) < 1.2 * np.mean(site.load) for site in sites), sites


@pytest.mark.slow
def test_a_gradient_within_a_memory_limit(forced):
    def fn(pos, vel):
        return (paint(evolve(pos, vel, 8)[0]) ** 2).sum()

    gradient, args = jax.grad(fn), particles(2048)
    unlimited = autopm.parallelize(gradient, mesh_of(2)).plan(*args).peak_bytes
    assert assert_same(gradient, *args, mesh=(2,), memory_limit=int(0.8 * unlimited)).plan(*args).savings


def test_a_profile_counts_the_bytes_of_sorting():
    """Three quarters of the particles change device, and come back. Messages are not full."""
    pos, vel = particles(2**15, 32)
    run = autopm.parallelize(lambda pos, vel: evolve(pos, vel / 100, 8, 32), mesh_of(4), halo=2)

    def sent(pos):
        return sum(each.sent_bytes for each in run.profile(pos, vel).transfers if each.kind == "reordering")

    least = 2 * (3 / 4) * (pos.nbytes + vel.nbytes) / 4
    assert least < sent(pos) < 2 * least
    assert sent(pos[np.argsort(pos[:, 0])]) == 0
