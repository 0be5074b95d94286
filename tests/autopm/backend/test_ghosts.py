"""Loops over neighbours keep their tables and grids split: the answers with buffers of any size, and the costs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm.driver.executable import held_bytes
from tests.helpers import assert_same, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*indivisible-boundary:autopm.PlanWarning")

K = 12


def nearby(rows, reach=6):
    """A list in which each row has neighbours with nearly its own number, and `rows` in its empty slots."""
    rng = np.random.default_rng(1)
    listed = (np.arange(rows)[:, None] + rng.integers(-reach, reach + 1, (rows, K))) % rows
    return np.where(rng.random((rows, K)) < 0.8, listed, rows).astype(np.int32)


def energy(pos, listed):
    squares = ((pos[listed] - pos[:, None]) ** 2).sum(-1)
    return jnp.where((listed < len(pos)) & (squares < 6), jnp.exp(-squares), 0).sum()


def steps(pos, listed, count=4):
    return lax.fori_loop(0, count, lambda _, pos: pos - 0.01 * jax.grad(energy)(pos, listed), pos)


def ranges(pos, starts):
    def one(x, cell):
        add = lambda j, total: total + jnp.sin(pos[j] - x)  # noqa: E731
        return lax.fori_loop(starts[cell], starts[cell + 1], add, jnp.zeros(3))

    return jax.vmap(one)(pos, jnp.arange(len(pos)) * 7 % (len(starts) - 1))


def roots(parents):
    """Follows each chain to its end. On the garbage of a missing page, this loop need not end."""
    climb = lambda state: (parents[state[0]], state[1] + 1)  # noqa: E731
    return jax.vmap(lambda i: lax.while_loop(lambda s: parents[s[0]] != s[0], climb, (i, 0)))(parents)


def ghost_nests(run, *args):
    return [op for op in planned_ops(run, *args) if op.kind == "ghost_nest"]


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setenv("AUTOPM_TINY_BUFFERS", "1")


@pytest.mark.parametrize("mesh, rows, kernels", [((2,), 64, "auto"), ((3, 2), 101, "auto"), ((3,), 50, "xla")])
def test_reactions_count_once_when_ghosts_overflow(tiny, mesh, rows, kernels):
    args = noise(rows, 3), nearby(rows, reach=12)
    run = assert_same(jax.grad(energy), *args, mesh=mesh, kernels=kernels)
    (nest,) = ghost_nests(run, *args)
    assert len(nest.pagings) == 2


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_a_row_may_need_more_than_the_buffer_holds(tiny, kernels):
    starts = np.array([0, 1, 1, 60, 62, 64], np.int32)
    run = assert_same(ranges, noise(64, 3), starts, mesh=(2,), kernels=kernels)
    assert ghost_nests(run, noise(64, 3), starts)[0].stepping


def test_a_row_that_misses_a_page_does_not_loop_on_garbage(tiny):
    parents = np.minimum(np.arange(90) + np.random.default_rng(0).integers(1, 20, 90), 89).astype(np.int32)
    assert ghost_nests(assert_same(roots, parents, mesh=(2,)), parents)


def test_a_schedule_saves_the_rounds_of_later_iterations():
    args = noise(2048, 3), nearby(2048)
    run = assert_same(steps, *args, mesh=(4,))
    (exchange,) = run.profile(*args).exchanges
    first = autopm.parallelize(jax.grad(energy), mesh_of(4)).profile(*args).exchanges[0]
    assert first.rounds > 1 and exchange.rounds == first.rounds + 3
    assert max(exchange.load) < 4.2 * 512 and 0 < exchange.sent_bytes < 4 * 2 * args[0].nbytes / 4


def test_a_stale_schedule_costs_only_time():
    def rebuilt(pos, listed):
        def step(state, i):
            pos, listed = state
            listed = lax.cond(i == 2, lambda: (listed * 5 + 77) % len(pos), lambda: listed)
            return (lax.cond(i == 1, lambda: pos, lambda: steps(pos, listed, 2)), listed), None

        return lax.scan(step, (pos, listed), jnp.arange(4))[0][0]

    args = noise(256, 3), nearby(256)
    assert all(nest.has_schedule for nest in ghost_nests(assert_same(rebuilt, *args), *args))


def test_a_table_in_pencils_and_a_batch_of_tables():
    def smoothed(field, listed):
        pos = field.reshape(-1, 3)
        return (pos[listed] * pos[:, None]).sum(1).reshape(field.shape) + jnp.roll(field, 1, 0)

    field = noise(2, 6, 6, 6, 3)
    run = assert_same(jax.vmap(smoothed, (0, None)), field, nearby(216, 40), mesh=(3, 2))
    assert ghost_nests(run, field, nearby(216, 40))


def test_memory_falls_with_the_number_of_devices():
    def peak(*mesh):
        args = jax.ShapeDtypeStruct((2**30, 3), np.float32), jax.ShapeDtypeStruct((2**30, K), np.int32)
        plan = autopm.parallelize(steps, autopm.ProcessMesh(mesh)).plan(*args)
        assert not plan.findings and "ghost exchange" in str(plan)
        return plan.peak_bytes

    assert peak(16, 16) < 1.1 * peak(8, 8) / 4


def test_a_few_rows_leave_a_large_grid_split():
    def deposit(grid, centres, radii):
        add = lambda k, grid: grid.at[(centres + 37 * k) % len(grid)].add(jnp.where(k < radii, 1.0, 0))  # noqa: E731
        return lax.fori_loop(0, 40, add, grid)

    args = noise(4096), np.arange(64) * 61, np.arange(64) % 40
    assert not assert_same(deposit, *args).plan(*args).findings


def test_ghosts_fit_a_memory_limit_under_grad():
    loss = lambda pos, listed: (steps(pos, listed, 12) ** 2).sum()  # noqa: E731
    args = noise(4096, 3), nearby(4096)
    limit = int(0.9 * autopm.parallelize(jax.grad(loss), mesh_of(4)).plan(*args).peak_bytes)
    run = assert_same(jax.grad(loss), *args, mesh=(4,), memory_limit=limit)
    assert ghost_nests(run, *args) and held_bytes(run.lower(*args).compile()) <= limit


def edges_of(count, degree, is_shuffled=False):
    """Each particle receives from the next few, and a few edges at the end are padding."""
    receivers = np.repeat(np.arange(count), degree)
    senders = (receivers + np.tile(np.arange(1, degree + 1), count)) % count
    senders = np.random.default_rng(0).permutation(count)[senders] if is_shuffled else senders
    return [np.append(each, [count] * 8).astype(np.int32) for each in (senders, receivers)]


def edge_forces(pos, senders, receivers):
    offset = pos[senders] - pos[receivers]
    return jax.ops.segment_sum(offset * jnp.exp(-(offset**2).sum(-1, keepdims=True)), receivers, len(pos))


def edge_energy(pos, senders, receivers):
    return jnp.where(receivers < len(pos), jnp.exp(-((pos[senders] - pos[receivers]) ** 2).sum(-1)), 0).sum()


def message_passing(nodes, senders, receivers):
    weights = jnp.cos(jnp.arange(32.0 * 16).reshape(32, 16))
    messages = jnp.tanh(jnp.concatenate([nodes[senders], nodes[receivers]], 1) @ weights)
    return (jax.ops.segment_sum(messages, receivers, len(nodes)) ** 2).sum()


@pytest.mark.parametrize(
    "fn, features, mesh",
    [(edge_forces, 3, (3,)), (jax.grad(edge_energy), 3, (4, 2)), (jax.grad(message_passing), 16, (2,))],
)
def test_edges_share_their_ghosts(fn, features, mesh):
    args = noise(1536, features), *edges_of(1536, 20)
    profile = assert_same(fn, *args, mesh=mesh).profile(*args)
    assert {each.kind for each in profile.transfers} == {"ghosts"}
    assert all(max(each.ghosts) < 1536 / 4 for each in profile.exchanges)


def test_a_short_list_of_neighbours_has_ghosts():
    args = noise(1536, 3), nearby(1536)[:, :6]
    assert ghost_nests(assert_same(jax.grad(energy), *args, mesh=(2,)), *args)


def test_edges_travel_as_strays_if_their_ghosts_would_not_fit():
    pos, ordered, shuffled = noise(4096, 3), edges_of(4096, 3), edges_of(4096, 3, is_shuffled=True)
    run = assert_same(edge_forces, pos, *ordered, mesh=(4, 2))
    np.testing.assert_allclose(run(pos, *shuffled), edge_forces(jnp.asarray(pos), *shuffled), atol=1e-5)
    kinds = [{each.kind for each in run.profile(pos, *edges).transfers} for edges in (ordered, shuffled)]
    assert kinds == [{"ghosts"}, {"strays"}]


def test_the_memory_for_edges_falls_with_the_number_of_devices():
    def peak(*mesh):
        edges = [jax.ShapeDtypeStruct((2**30,), np.int32)] * 2
        run = autopm.parallelize(jax.grad(edge_energy), autopm.ProcessMesh(mesh))
        plan = run.plan(jax.ShapeDtypeStruct((2**26, 3), np.float32), *edges)
        assert not plan.findings and "ghost exchange" in str(plan)
        return plan.peak_bytes

    assert peak(16, 16) < 1.1 * peak(8, 8) / 4
