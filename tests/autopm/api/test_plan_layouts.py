import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopm
from tests.helpers import mesh_of
from tests.planned import corpus_plan, smooth_plan

MESH = autopm.ProcessMesh((4, 2))


@settings(max_examples=60)
@given(st.permutations("xyz"), st.lists(st.integers(-1, 2), min_size=3, max_size=3), st.integers(1, 3))
def test_layouts_agree_with_jax(names, dims, blocks):
    mesh, shape = mesh_of(2, 2, 2), (8 * blocks, 8, 16)
    spec = P(*(tuple(name for name, at in zip(names, dims) if at == dim) or None for dim in range(3)))
    layout = autopm.Layout.from_partition_spec(mesh, shape, spec)
    sharding, seen = NamedSharding(mesh, spec), []
    assert NamedSharding(mesh, layout.to_partition_spec()).is_equivalent_to(sharding, 3)
    assert layout.local_shape == sharding.shard_shape(shape)
    for number, device in enumerate(mesh.devices.flat):
        theirs = [
            slice(*index.indices(size)[:2])
            for index, size in zip(sharding.devices_indices_map(shape)[device], shape)
        ]
        assert list(layout.slices(number)) == theirs
        assert layout.replica_id(number) == seen.count(theirs)
        seen.append(theirs)


def test_uneven_blocks_are_padded():
    layout = autopm.Layout.from_partition_spec(MESH, (9, 5), P("x"))
    assert layout.local_shape == (3, 5) and layout.to_partition_spec() == P("x")
    assert layout.slices(4) == (slice(6, 9), slice(0, 5)) and layout.slices(7)[0] == slice(9, 9)


def test_layouts_are_values():
    layout, planned = (
        autopm.Layout.from_partition_spec(MESH, [16] * 3, P("x", "y", None)),
        smooth_plan().arguments[0],
    )
    assert len({layout, planned.tensor.layout, pickle.loads(pickle.dumps(layout))}) == 1
    assert planned.tensor.layout.to_partition_spec() == P("x", "y")
    assert layout != autopm.Layout.from_partition_spec(MESH, [16] * 3, P("y", "x"))


def test_factors_and_partial_sums_have_no_spec():
    layouts = [tensor.layout for op in corpus_plan("corpus.nbody").ops for tensor in op.outputs]
    with pytest.raises(ValueError, match="contiguous"):
        next(each for each in layouts if "(" in str(each)).to_partition_spec()
    with pytest.raises(ValueError, match="awaits a sum"):
        next(each for each in layouts if each.partial).to_partition_spec()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        (P("q"), "not an axis"),
        (P("x", "x"), "twice"),
        (P(None, None, "x"), "3 entries"),
        ([0, 1], "PartitionSpec"),
    ],
)
def test_bad_specs_are_refused(spec, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        autopm.Layout.from_partition_spec(MESH, (8, 8), spec)
