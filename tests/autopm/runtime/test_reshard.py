"""A reshard between any two layouts keeps the data."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from autopm.runtime.reshard import run_reshard_step
from planner.comm.reshard import steps_between
from planner.sharding.mesh import ProcessMesh
from tests.helpers import mesh_of
from tests.layouts import MESHES, held_indices, random_layout, real_slots

SHAPES = [(24,), (7,), (8, 12), (5, 18), (3, 1), (4, 6, 8), (7, 4, 9), (16, 3, 2, 4)]


def random_pairs(sizes, count):
    rng, mesh = np.random.default_rng(sizes), ProcessMesh(sizes)
    for i in range(count):
        yield tuple(random_layout(rng, mesh, SHAPES[i % len(SHAPES)])[0] for _ in range(2))


def affordable_pairs(sizes, direct=16, routed=2):
    """Routing, the last resort, takes long to compile."""
    groups = [], []
    for pair in random_pairs(sizes, 200):
        if steps := steps_between(*pair):
            groups[steps[-1].kind == "route"].append(pair)
    return groups[0][:direct] + groups[1][:routed]


def blocks(layout):
    """Each device's block of the numbers from 1 on, with NaN for padding."""
    whole = np.arange(1, math.prod(layout.shape) + 1, dtype=np.float32).reshape(layout.shape)
    stack = np.full((layout.mesh.size, *layout.local_shape), np.nan, np.float32)
    for device, block in enumerate(stack):
        held = held_indices(layout.mesh, layout.shape, layout.splits, device)
        block[np.ix_(*real_slots(layout, device))] = whole[np.ix_(*held)]
    return stack


def assert_resharded(pairs, stacks):
    """All pairs share one compilation."""

    def per_device(stacks):
        results = []
        for pair, (block,) in zip(pairs, stacks):
            for step in steps_between(*pair):
                block = run_reshard_step(block, step, is_cpu=len(results) % 2 == 0)
            results.append(block[None])
        return results

    mesh = mesh_of(*pairs[0][0].mesh.shape)
    spec = P(mesh.axis_names)
    results = jax.jit(jax.shard_map(per_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(stacks)
    for (source, target), got in zip(pairs, results, strict=True):
        want = blocks(target)
        assert got.shape == want.shape
        real = ~np.isnan(want)
        np.testing.assert_array_equal(np.asarray(got)[real], want[real], f"{source!r} to {target!r}")


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_any_reshard_keeps_the_data(sizes):
    pairs = affordable_pairs(sizes)
    assert_resharded(pairs, [blocks(source) for source, _ in pairs])


def test_a_partial_value_is_summed_on_the_way():
    pairs, stacks = [], []
    for source, target in affordable_pairs((2, 2, 2), routed=0):
        if idle := [axis for axis in range(3) if axis not in source.axes]:
            shares = np.array([1 + source.replica_id(device) for device in range(8)], np.float32)
            shares[shares == 1] -= sum(range(source.replicas + 1)) - 1  # they add up to one
            pairs.append((source.awaiting("sum", idle), target))
            stacks.append((blocks(source).T * shares).T)
    assert_resharded(pairs, stacks)


def test_the_random_pairs_take_every_kind_of_step():
    steps = (step for sizes in MESHES for pair in affordable_pairs(sizes) for step in steps_between(*pair))
    assert {step.kind for step in steps} == {"slice", "all_to_all", "permute", "all_gather", "route"}


@pytest.mark.parametrize("sizes", [*MESHES, (8, 8), (3, 4, 5)], ids=str)
def test_steps_join_up_and_never_gather_on_the_way_to_a_layout_without_replicas(sizes):
    for source, target in random_pairs(sizes, 200):
        steps = steps_between(source, target)
        assert [source, *(step.target for step in steps)] == [*(step.source for step in steps), target]
        assert target.replicas > 1 or all(step.target.replicas <= source.replicas for step in steps)
