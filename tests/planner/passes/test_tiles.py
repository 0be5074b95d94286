"""Row-wise work on wide tensors runs in tiles: by default for networks, and under a memory limit for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autopm
from autopm.driver import program
from autopm.driver.executable import held_bytes
from planner.lower.tiles.loop import TileLoop
from tests.helpers import assert_same, mesh_of, noise, planned_ops
from tests.planner.passes.printed import f32

FEATURES = 32
WEIGHTS = [noise(4, FEATURES), noise(FEATURES, FEATURES) / 8, noise(FEATURES, 3) / 8]


def network(weights, rows):
    return jnp.tanh(jnp.tanh(rows @ weights[0]) @ weights[1]) @ weights[2]


def summed(weights, rows):
    return (network(weights, rows) ** 2).sum()


def coupled(weights, rows):
    """The backward pass can start only when the forward pass has seen all rows."""
    return jnp.sin(network(weights, rows).cumsum(0)).sum()


def loops(run, *args):
    return [op for op in planned_ops(run, *args) if isinstance(op, TileLoop)]


def within(share, fn, *args, mesh):
    """Checks the result under a limit that is a share of the memory without one. Returns the loops over tiles."""
    limit = share * autopm.parallelize(fn, mesh_of(*mesh)).plan(*args).peak_bytes
    run = assert_same(fn, *args, mesh=mesh, memory_limit=limit)
    assert held_bytes(run.lower(*args).compile()) <= limit
    return loops(run, *args)


@pytest.mark.parametrize(
    ("loss", "limit", "count"), [(summed, None, 1), (coupled, None, 0), (coupled, "16GiB", 2)]
)
def test_a_network_is_tiled_and_recomputed_only_under_a_limit(loss, limit, count):
    args = [f32(4, 128), f32(128, 128), f32(128, 3)], f32(2048**3, 4)
    run = autopm.parallelize(jax.grad(loss), autopm.ProcessMesh((8, 8)), memory_limit=limit)
    assert len(loops(run, *args)) == count
    plan = run.plan(*args)
    assert (plan.peak_bytes <= 2**34) == bool(count)
    assert autopm.plan_from_json(plan.to_json()) == plan
    assert all(("loop over tiles" in text) == bool(count) for text in (str(plan), plan.to_html()))


@pytest.mark.parametrize("shape", [(2003,), (10, 9, 23)])
@pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
def test_padding_and_an_overlapping_last_tile_count_for_nothing(shape, monkeypatch):
    def fn(weights, rows):
        hidden = jnp.tanh(rows @ weights[0]) @ weights[1]
        return jax.value_and_grad(summed, (0, 1))(weights, rows), hidden.reshape(*shape, -1).max(0)

    monkeypatch.setattr(program, "CPU_TILE", 16)
    args = WEIGHTS, noise(*shape, 4)
    assert loops(assert_same(fn, *args), *args)


def test_under_a_limit_the_backward_loop_recomputes_the_activations():
    def loss(weights, rows):
        return jnp.sin(jax.checkpoint(network)(weights, rows).cumsum(0)).sum()

    assert len(within(0.4, jax.grad(loss), WEIGHTS, noise(8192, 4), mesh=(2,))) == 2


def test_a_network_in_every_time_step():
    def loss(weights, rows):
        def step(rows, _):
            return rows + 0.1 * jnp.roll(network(weights, rows), 1, 0).sum(-1, keepdims=True), None

        return (lax.scan(step, rows, length=3)[0] ** 2).sum()

    assert within(0.2, jax.grad(loss), WEIGHTS, noise(8192, 4), mesh=(1,))


@pytest.mark.parametrize("mesh", [(1,), pytest.param((3,), marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::autopm.PlanWarning")
def test_the_edges_of_a_graph_network(mesh):
    def loss(weights, nodes, i, j):
        edges = jnp.tanh(jnp.tanh(nodes[i] - nodes[j]) @ weights) @ weights
        return jnp.sin(jax.ops.segment_sum(edges, i, len(nodes))).sum()

    edges = np.random.default_rng(0).integers(0, 600, (2, 9001), np.int32)
    assert within(0.6, jax.grad(loss, (0, 1)), noise(8, 8), noise(600, 8), *edges, mesh=mesh)


def test_under_a_limit_other_wide_work_is_tiled_too():
    def third_smallest(x):
        return jnp.sort(jnp.sin(x[:, None] * jnp.arange(40)), 1)[:, 2]

    assert within(0.3, third_smallest, noise(4096), mesh=(2,))
