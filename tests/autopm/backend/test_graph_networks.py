"""Messages along edges: their arithmetic fuses into a kernel, and their matrix products stay with XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from planner.ir import ops
from planner.lower.nests.ghosts import GhostNest
from planner.lower.particles.region import Region
from tests.helpers import assert_same, mesh_of, noise, planned_ops

NODES = 256
EDGES = tuple(np.random.default_rng(0).integers(0, NODES, (2, 2048), np.int32))


def loss(nodes, weights, i, j):
    edges = nodes[i] - nodes[j]
    edges = jnp.tanh(jnp.concatenate([edges, nodes[i], nodes[j]], -1) @ weights)
    return (jax.ops.segment_sum(edges, i, NODES) ** 2).sum()


def arguments(features):
    return noise(NODES, features), noise(3 * features, features) / features, *EDGES


@pytest.mark.parametrize("features", [4, 8, 32])
def test_on_one_device_a_network_is_left_to_xla(features):
    run = autopm.parallelize(jax.grad(loss, (0, 1)), mesh_of(1))
    assert not any(isinstance(op, Region) for op in planned_ops(run, *arguments(features)))


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_no_kernel_unrolls_a_matrix_product(kernels):
    run = assert_same(jax.grad(loss, (0, 1)), *arguments(8), mesh=(2,), kernels=kernels)
    planned = planned_ops(run, *arguments(8))
    inside = [op for region in planned if isinstance(region, Region) for op in region.bodies[0].ops]
    assert any(isinstance(op, GhostNest if kernels == "auto" else Region) for op in planned)
    assert not any(isinstance(op, ops.Dot) for op in inside)
    assert sum(isinstance(op, ops.Dot) for op in planned) == 3


@pytest.mark.parametrize("features", [3, 16])
def test_messages_without_a_network_are_never_stored(features):
    def messages(nodes, i, j):
        return jax.ops.segment_sum((nodes[j] - nodes[i]) ** 3, i, NODES)

    nodes = noise(NODES, features)
    plan = assert_same(messages, nodes, *EDGES, mesh=(1,)).plan(nodes, *EDGES)
    assert plan.peak_bytes < nodes[EDGES[0]].nbytes
