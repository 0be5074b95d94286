"""Layouts against JAX's own account of a sharding, and against their definition where JAX has none."""

import math
import pickle

import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from autopm.frontend.specs import parse_spec
from autopm.meshes import partition_spec
from planner.ir.tensor import Source
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from tests.helpers import mesh_of
from tests.layouts import MESHES, held_indices, random_layout, real_slots


def indices(layout, device):
    runs = (each if isinstance(each, list) else [each] for each in layout.slices(device))
    return [[i for run in own for i in range(run.start, run.stop)] for own in runs]


def random_shape(rng):
    return tuple(rng.choice([1, 3, 4, 7, 8, 12, 18, 24], rng.integers(1, 4)).tolist())


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_even_layouts_agree_with_devices_indices_map(sizes):
    rng, devices, mesh = np.random.default_rng(sizes), mesh_of(*sizes), ProcessMesh(sizes)
    for _ in range(100):
        rank = rng.integers(1, 5)
        owners = {int(axis): rng.integers(-1, rank) for axis in rng.permutation(mesh.ndim)}
        axes = [tuple(axis for axis, owner in owners.items() if owner == dim) for dim in range(rank)]
        shape = tuple(mesh.parts(own) * int(rng.integers(1, 4)) for own in axes)
        sharding = NamedSharding(devices, P(*(mesh.names(own) or None for own in axes)))
        layout, errors = parse_spec(sharding.spec, shape, mesh, "a test", Source())
        assert (layout, errors) == (Layout.blocks(mesh, shape, axes), [])
        assert layout.is_even and layout.local_shape == sharding.shard_shape(shape)
        assert NamedSharding(devices, partition_spec(layout)).is_equivalent_to(sharding, len(shape))
        theirs, seen = sharding.devices_indices_map(shape), []
        for number, device in enumerate(devices.devices.flat):
            assert indices(layout, number) == [list(range(n)[cut]) for n, cut in zip(shape, theirs[device])]
            assert layout.replica_id(number) == seen.count(theirs[device])
            seen.append(theirs[device])
        assert layout.replicas == seen.count(seen[0])


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_any_layout_deals_each_element_to_each_replica_once(sizes):
    rng, mesh = np.random.default_rng(sizes), ProcessMesh(sizes)
    for _ in range(100):
        shape = random_shape(rng)
        layout, splits = random_layout(rng, mesh, shape)
        holders = np.zeros((layout.replicas, *shape), int)
        for device in range(mesh.size):
            held = held_indices(mesh, shape, splits, device)
            if all(map(len, held)):
                assert indices(layout, device) == [own.tolist() for own in held], layout
            assert list(map(len, real_slots(layout, device))) == list(map(len, held))
            holders[layout.replica_id(device)][np.ix_(*indices(layout, device))] += 1
        assert (holders == 1).all(), layout
        again = pickle.loads(pickle.dumps(layout.with_splits(layout.splits)))
        assert (again, hash(again)) == (layout, hash(layout))


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_a_reshaped_layout_holds_the_same_elements(sizes):
    rng, mesh, kept = np.random.default_rng(sizes), ProcessMesh(sizes), 0
    for _ in range(100):
        shape = random_shape(rng)
        layout, _ = random_layout(rng, mesh, shape)
        whole = np.arange(math.prod(shape))
        assert layout.reshaped(whole.shape) is not None
        for other in filter(None, map(layout.reshaped, [whole.shape, shape[::-1]])):
            kept += 1
            for device in range(mesh.size):
                before, after = (
                    whole.reshape(each.shape)[np.ix_(*indices(each, device))] for each in (layout, other)
                )
                assert before.ravel().tolist() == after.ravel().tolist(), (layout, other)
    assert kept > 100


def test_a_split_of_length_one_is_not_traced_back_to_a_layout_that_leads_elsewhere():
    mesh = ProcessMesh((3, 2))
    assert Layout.blocks(mesh, (16, 16, 1), [(1,), (), (0,)]).before_reshape((16, 16)) is None
    usual = Layout.blocks(mesh, (16, 16, 1), [(1,), (0,), ()])
    assert usual.before_reshape((16, 16)) == Layout.blocks(mesh, (16, 16), [(1,), (0,)])
