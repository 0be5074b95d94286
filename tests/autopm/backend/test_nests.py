"""Array code over neighbours, and loops over rows, run as loop nests: the answers, and what is never stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from planner.kernel.program import Loop, When, While
from tests.helpers import assert_same, mesh_of, noise, planned_ops

pytestmark = pytest.mark.filterwarnings("ignore::autopm.PlanWarning")

N, K = 203, 24
POS = noise(N, 3)
# N stands for an empty slot.
LISTED = np.minimum(np.random.default_rng(1).integers(0, N + 60, (N, K)), N).astype(np.int32)
COUNTS = np.random.default_rng(2).integers(-2, 30, N).astype(np.int32)


def squares(pos, listed):
    return ((pos[listed] - pos[:, None]) ** 2).sum(-1)


def energy(pos, listed):
    return jnp.where(listed < N, jnp.exp(-squares(pos, listed)), 0).sum()


def masked_nan(pos, listed):
    d = pos.at[listed].get(mode="fill", fill_value=np.nan) - pos[:, None]
    return jnp.where(listed[..., None] < N, d / (0.1 + (d**2).sum(-1, keepdims=True)) ** 1.5, 0).sum(1)


def transposed(pos, listed):
    return jnp.einsum("knd,kn->dn", pos[listed.T] - pos, jnp.cos(pos[listed.T, 0]))


def chained(pos, listed):
    return pos[listed[listed[:, :11]].reshape(N, -1)].max(1)


def nearest(pos, listed):
    return jnp.take_along_axis(listed, squares(pos, listed).argmin(1)[:, None], 1)


def softmax(pos, listed):
    return (jax.nn.softmax(-squares(pos, listed))[..., None] * pos[listed]).sum(1)


def histogram(pos, listed):
    return jnp.bincount(jnp.sqrt(squares(pos, listed)).astype(int).ravel(), length=4)


def compacted(pos, listed):
    near = squares(pos, listed) < 3
    totals = jnp.cumsum(near, 1)
    slot = jnp.where(near, totals - 1, K - 1)
    return jnp.full((N, K), N).at[jnp.arange(N)[:, None], slot].set(listed)[:, :7], totals[:, -1].max()


def compacted_over_all(pos, listed):
    near, others = (squares(pos, listed) < 1).ravel(), listed.ravel()
    totals = jnp.cumsum(near)
    slot, own = jnp.where(near, totals - 1, N * K - 1), jnp.repeat(jnp.arange(N), K)
    return jnp.stack([jnp.full(N * K, N).at[slot].set(each) for each in (own, others)])[:, : 4 * N], totals[-1]


def joined(pos, listed):
    pieces = [pos[listed[:, :12], 0], pos[(listed[:, 12:] + 1) % N, 1], pos[listed[:, ::-2], 2]]
    return (jnp.concatenate(pieces, 1) * jnp.arange(36)).sum(1), jnp.pad(pieces[0], ((0, 0), (3, 20))).min(1)


def all_pairs(pos, listed):
    return jax.grad(lambda x: lax.rsqrt(0.1 + ((x[:, None] - x) ** 2).sum(-1)).sum())(pos)


def over_slots(pos, listed):
    def total(pos):
        step = lambda total, slot: (total + jnp.sin(pos[slot] * pos), None)  # noqa: E731
        return (lax.scan(step, jnp.zeros_like(pos), listed.T)[0] ** 2).sum()

    return total(pos)


def captured(pos, listed):
    friends = (squares(pos, listed) < 0.5) & (listed < N)

    def spread(state):
        lowest = jnp.minimum(state[0], jnp.where(friends, state[0][listed], N).min(1))
        return lowest, (lowest != state[0]).any()

    return lax.while_loop(lambda state: state[1], spread, (jnp.arange(N), True))[0]


WITH_LISTS = [
    energy,
    jax.grad(energy),
    masked_nan,
    transposed,
    chained,
    nearest,
    softmax,
    histogram,
    compacted,
    compacted_over_all,
    joined,
    all_pairs,
    over_slots,
    captured,
]


def ranges(pos, counts):
    def one(x, first, count):
        return lax.fori_loop(first, first + count, lambda j, total: total + jnp.tanh(pos[j % N] - x), x)

    return jax.vmap(one)(pos, jnp.arange(N, dtype=np.int32), counts)


def until_converged(pos, counts):
    def root(y):
        state = lax.while_loop(
            lambda s: abs(s[0] ** 2 - y) > 1e-6, lambda s: ((s[0] + y / s[0]) / 2, s[1] + 1), (y, 0)
        )
        return state

    return jax.vmap(jax.vmap(root))(1 + pos**2)


def nested_with_branches(pos, counts):
    def one(x, count):
        def inner(j, x):
            return lax.cond(x[0] > pos[j, 0], lambda: jnp.sin(x[::-1]), lambda: x + pos[j])

        return lax.scan(lambda x, n: (lax.fori_loop(0, count // n, inner, x), x.sum()), x, jnp.arange(1, 13))

    return jax.vmap(one)(pos, counts)


def orbits(pos, counts):
    def step(state, dt):
        x, v, time = state
        return (x + dt * v, v - dt * x / (1 + (x**2).sum(-1, keepdims=True)) * jnp.cos(time), time + dt), None

    return lax.scan(step, (pos, pos[:, ::-1], 0.0), jnp.linspace(0.01, 0.02, 40), reverse=True)[0]


WITH_LOOPS = [ranges, until_converged, nested_with_branches, orbits]


def nests_of(run, *args):
    return [op for op in planned_ops(run, *args) if op.kind in ("loop_nest", "ghost_nest")]


def statements(body):
    for each in body:
        yield each
        yield from statements(getattr(each, "body", ()))


def kernels_of(fn, *args):
    return [op.kernel.program for op in nests_of(autopm.parallelize(fn, mesh_of(1)), *args)]


@pytest.mark.parametrize("number", range(len(WITH_LISTS)), ids=[each.__name__ for each in WITH_LISTS])
def test_work_on_neighbours_stores_nothing_wide(number):
    options = [{"mesh": (1,)}, {"mesh": (2, 2)}, {"mesh": (3,), "kernels": "xla"}][number % 3]
    run = assert_same(WITH_LISTS[number], POS, LISTED, **options)
    assert nests_of(run, POS, LISTED)
    computed = planned_ops(autopm.parallelize(WITH_LISTS[number], mesh_of(1)), POS, LISTED)
    wide = [op for op in computed for x in op.outputs if x.size >= 11 * N and not op.is_fusible]
    assert not wide


@pytest.mark.parametrize("number", range(len(WITH_LOOPS)), ids=[each.__name__ for each in WITH_LOOPS])
@pytest.mark.parametrize("options", [{"mesh": (2, 2)}, {"mesh": (1,), "kernels": "xla"}], ids=["native", "xla"])
def test_a_loop_over_rows_runs_for_each_row_alone(number, options):
    run = assert_same(WITH_LOOPS[number], POS, COUNTS, **options)
    assert nests_of(run, POS, COUNTS)
    assert not [
        op
        for op in planned_ops(autopm.parallelize(WITH_LOOPS[number], mesh_of(1)), POS, COUNTS)
        if op.kind in ("scan", "while")
    ]


def test_a_force_and_its_reactions_share_one_parallel_loop():
    (program,) = kernels_of(jax.grad(energy), POS, LISTED)
    (loop,) = (each for each in statements(program.statements) if isinstance(each, Loop))
    assert loop.is_parallel and len(loop.carries) == 3 and len(program.paints) == 1


def test_work_under_a_mask_is_under_a_condition():
    (program,) = kernels_of(masked_nan, POS, LISTED)
    assert any(isinstance(each, When) for each in statements(program.statements))


def test_a_ragged_sum_is_a_parallel_loop():
    (program,) = kernels_of(ranges, POS, COUNTS)
    loops = [each for each in statements(program.statements) if isinstance(each, Loop | While)]
    assert [each.is_parallel for each in loops] == [True]


def test_a_reshaped_dimension_is_split_into_loops_again():
    (program,) = kernels_of(chained, POS, LISTED)
    loops = [each for each in statements(program.statements) if isinstance(each, Loop)]
    assert [program.steps[each.stop].value for each in loops] == [11, K]


def test_reactions_have_the_same_bits_on_every_run():
    rows = 2**15
    listed = np.random.default_rng(3).integers(0, 50, (rows, 12)).astype(np.int32)
    run = autopm.parallelize(jax.grad(lambda x, listed: jnp.sin(squares(x, listed)).sum()), mesh_of(1))
    results = {np.asarray(run(noise(rows, 3, dtype=np.float32), listed)).tobytes() for _ in range(4)}
    assert len(results) == 1


def frozen_by_hand(pos, counts):
    """The counter goes on for finished rows too, so they have no trip count of their own."""
    step = lambda state: (jnp.where(state[0] < counts, state[0] + 1, state[0]), state[1] + pos[:, 0])  # noqa: E731
    return lax.while_loop(lambda state: (state[0] < counts).any(), step, (0 * counts, pos[:, 1]))


def coupled(pos, counts):
    return lax.fori_loop(0, 40, lambda _, x: (x + x[jnp.abs(counts)]) / 2, pos)


def centred(pos, counts):
    return lax.fori_loop(0, 40, lambda _, x: jnp.sin(x - x.mean(0)), pos)


@pytest.mark.parametrize("fn", [frozen_by_hand, coupled, centred])
def test_a_loop_that_mixes_rows_stays_a_loop(fn):
    run = assert_same(fn, POS, COUNTS)
    assert [op for op in planned_ops(run, POS, COUNTS) if op.kind in ("scan", "while")]


def test_the_last_write_to_a_shared_place_wins():
    assert_same(lambda pos, listed: jnp.zeros(N).at[listed].set(squares(pos, listed)), POS, LISTED)


def test_a_recomputed_sum_equals_its_own_minimum():
    features = noise(N, 40, dtype=np.float32)
    assert_same(lambda x, listed: squares(x, listed % N).argmax(1), features, LISTED, mesh=(1,))


def attraction(d):
    return d / (1 + (d**2).sum(-1, keepdims=True))


CHUNKED = {
    "map": lambda x: lax.map(lambda one: attraction(x - one).sum(0), x),
    "batches": lambda x: lax.map(lambda one: attraction(x - one).sum(0), x, batch_size=16),
    "counted": lambda x: lax.fori_loop(0, len(x), lambda i, out: out.at[i].set(attraction(x - x[i]).sum(0)), x),
    "summed": lambda x: lax.scan(
        lambda s, part: (s + abs(attraction(x - part[:, None])).sum(), None), 0.0, x.reshape(-1, 16, 3)
    )[0],
}


@pytest.mark.parametrize("name", CHUNKED)
def test_a_loop_over_chunks_of_pairs_becomes_one_nest(name):
    x = noise(256, 3)
    kinds = [op.kind for op in planned_ops(assert_same(CHUNKED[name], x), x)]
    assert "scan" not in kinds and sum("nest" in kind for kind in kinds) == 1


def test_a_loop_over_chunks_stays_if_its_pairs_would_be_stored():
    x = noise(256, 3)
    run = assert_same(lambda x: lax.map(lambda one: jnp.sort(attraction(x - one)[:, 0])[:3], x, batch_size=16), x)
    assert max(tensor.size for op in planned_ops(run, x) for tensor in op.outputs) < 256**2


def test_rolls_of_a_table_of_cells_are_not_stored():
    def fn(pos, table):
        x = pos[table]
        others = (jnp.roll(x, shift, (0, 1, 2)) for shift in [(1, 0, 0), (-1, 1, 0), (0, 1, -1)])
        return sum(attraction(y[..., None, :, :] - x[..., None, :]).sum(-2) for y in others)

    table = np.random.default_rng(0).integers(0, N, (4, 4, 4, 12))
    assert "move" not in [op.kind for op in planned_ops(assert_same(fn, POS, table, mesh=(1,)), POS, table)]


def test_candidates_that_cells_hand_to_their_particles_are_not_stored():
    def fn(pos, table):
        shared = jnp.broadcast_to(jnp.concatenate([table, jnp.roll(table, 1, 0)], 1)[:, None], (40, 8, 16))
        listed = jnp.zeros((N + 1, 16), int).at[table.ravel()].set(shared.reshape(-1, 16))[:-1]
        return squares(pos, listed).sum(1)

    table = np.random.default_rng(0).integers(0, N + 1, (40, 8))
    stored = [op for op in planned_ops(assert_same(fn, POS, table, mesh=(1,)), POS, table) if not op.is_fusible]
    assert max(tensor.size for op in stored for tensor in op.outputs) < 16 * N


def test_rows_do_not_each_repeat_a_sum_that_they_share():
    def fn(pos, stars):
        return lax.scan(lambda x, now: (jnp.sin(x - now.mean(0)), None), pos, stars)[0]

    assert not nests_of(assert_same(fn, noise(4096, 3), noise(40, 500, 3)), noise(4096, 3), noise(40, 500, 3))


def test_a_sum_over_many_sources_for_few_targets_stores_no_pairs():
    args = noise(40, 3), noise(4096, 3)
    run = assert_same(lambda targets, sources: attraction(sources - targets[:, None]).sum(1), *args)
    assert max(tensor.size for op in planned_ops(run, *args) for tensor in op.outputs) <= 3 * 4096


@pytest.mark.parametrize("shape", [(128, 128, 128), (512, 512)])
def test_work_in_fourier_space_forms_no_nest(shape):
    def fn(field, *lines):
        k = jnp.sqrt(sum(each**2 for each in jnp.meshgrid(*lines, indexing="ij", sparse=True)))
        return jnp.fft.ifftn(jnp.fft.fftn(field) * jnp.interp(k, np.arange(128.0), np.arange(128.0) ** 2)).real

    args = [jax.ShapeDtypeStruct(each, np.float32) for each in (shape, *zip(shape))]
    assert not nests_of(autopm.parallelize(fn, mesh_of(2)), *args)


def test_a_term_that_a_loop_adds_twice_counts_twice():
    def fn(pos, listed):
        def step(grid, slot):
            term = jnp.sin(pos[slot, :1] * jnp.arange(12))
            return grid.at[slot].add(1.0) + term + term, None

        return lax.scan(step, jnp.zeros((N, 12)), jnp.tile(listed.T, (10, 1)))[0]

    assert nests_of(assert_same(fn, POS, LISTED, mesh=(1,)), POS, LISTED)
