"""Arguments come from files and results go into them, block by block."""

import contextlib
import errno
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autopm
from autopm.api import placement, storing
from tests.helpers import assert_close, mesh_of, noise
from tests.planner.passes.printed import f32

POINTS = 16 * np.random.default_rng(0).random((1003, 3))
GRID = noise(8, 6, 4)


class Counting:
    """It has no more than an argument needs."""

    def __init__(self, data):
        self.data, self.shape, self.dtype, self.read = data, data.shape, data.dtype, []

    def __getitem__(self, index):
        self.read.append(self.data[index].size)
        return self.data[index]

    def __setitem__(self, index, block):
        self.data[index] += block


def paint(pos):
    return jnp.zeros((16, 16, 16)).at[tuple(pos.astype(int).T)].add(pos[:, 0])


@pytest.fixture(scope="module")
def painter():
    return autopm.parallelize(paint, mesh_of(2, 2))


def in_a_file(kind, data, folder):
    if kind == "hdf5":
        return (
            pytest.importorskip("h5py").File(folder / "data.h5", "w").create_dataset("x", data=data, chunks=True)
        )
    if kind == "zarr":
        stored = pytest.importorskip("zarr").create_array(
            folder / "data.zarr", shape=data.shape, dtype=data.dtype, chunks=(5,) * data.ndim
        )
        stored[...] = data
        return stored
    np.save(folder / "data.npy", np.asfortranarray(data) if kind == "fortran" else data)
    return np.load(folder / "data.npy", mmap_mode="r+")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", [pytest.param("npy", marks=pytest.mark.core), "fortran", "hdf5", "zarr"])
def test_any_file_gives_the_same(painter, kind, order, tmp_path):
    assert_close(painter(in_a_file(kind, POINTS.astype(f"{order}f8"), tmp_path)), paint(POINTS))


@pytest.mark.core
def test_a_catalogue_of_any_length_is_read_once_in_blocks(painter):
    stored = Counting(POINTS)
    assert_close(painter(stored), paint(POINTS))
    assert stored.read == [753, 753, 753, 750]
    plan = painter.plan(stored)
    assert "nothing replicated" in str(plan) and not plan.findings
    for given in (POINTS.astype(">f8"), jnp.asarray(POINTS), *jax.device_put((POINTS,), plan.in_shardings)):
        assert_close(painter(given), paint(POINTS))
    assert_close(jax.jit(painter)(POINTS), paint(POINTS))
    assert_close(painter.lower(stored).compile()(stored), paint(POINTS))


def test_a_file_under_a_gradient_and_without_a_mesh():
    def misfit(scale, data):
        return (scale * data**2).sum()

    for run in (autopm.parallelize(misfit, mesh_of(2)), autopm.parallelize(misfit)):
        assert jax.grad(run)(1.0, Counting(GRID)) == pytest.approx((GRID**2).sum())


def test_a_file_of_records_is_refused(painter):
    with pytest.raises(TypeError, match="Argument 0 of paint is a Counting, which is not an array"):
        painter(Counting(np.zeros(9, "f4,f4,f4")))


@pytest.mark.filterwarnings("ignore:.*indivisible-boundary")
def test_what_stays_whole_counts_in_the_headline():
    plan = autopm.parallelize(jnp.sum, autopm.ProcessMesh((4, 2))).plan(f32(65, 65, 65))
    assert "arrays of up to 1.0 MiB REPLICATED" in str(plan)


def test_a_grid_that_a_library_builds_on_the_host_is_reported():
    pytest.importorskip("jaxpm")
    from bench.peers import jaxpm_pk

    fn, args = jaxpm_pk.build(16)
    found = [
        each for each in autopm.validate(fn, autopm.ProcessMesh((2, 2)), *args) if each.code == "host-constant"
    ]
    assert [each.source.line for each in found] == [fn.__code__.co_firstlineno + 3]
    assert "KiB in all" in found[0].message


def sharded(data, *spec):
    return jax.device_put(data, jax.NamedSharding(mesh_of(4, 2), P(*spec)))


@pytest.mark.core
@pytest.mark.parametrize("spec", [("x", "y"), (None, None, "x"), ("y",), ()])
def test_each_block_is_stored_once(spec, tmp_path):
    added = Counting(np.zeros_like(GRID))
    arrays = {"a": sharded(GRID, *spec), "b": [sharded(GRID * 1j, *spec), jnp.int8(3), np.zeros((0, 2))]}
    paths = [tmp_path / f"{name}.npy" for name in ("complex é", "scalar", "empty")]
    autopm.store(arrays, {"a": added, "b": [str(paths[0]), *paths[1:]]})
    assert_close([added.data, *map(np.load, paths)], jax.tree.leaves(arrays))
    assert sorted(tmp_path.iterdir()) == sorted(paths)


@pytest.mark.parametrize("kind", ["fortran", "hdf5", "zarr"])
def test_it_is_stored_in_any_file(kind, tmp_path):
    target = in_a_file(kind, np.zeros(GRID.shape, ">f8"), tmp_path)
    autopm.store(sharded(GRID, "x", "y"), lambda: contextlib.nullcontext(target))
    np.testing.assert_array_equal(target[...], GRID)


@pytest.mark.parametrize(
    ("array", "target", "message"),
    [
        (GRID, np.zeros((8, 6)), r"shape \(8, 6, 4\), but its target has \(8, 6\)"),
        (GRID, np.zeros(GRID.shape, int), "int64 cannot hold"),
        (GRID, jnp.zeros(GRID.shape), "takes no slice assignment"),
        (GRID, "grid.h5", "ends in .npy"),
        (GRID, "missing/grid.npy", "Cannot store missing/grid.npy: No such file"),
        (GRID, "old.npy", "same path"),
        (GRID.astype(jnp.bfloat16), "half.npy", "cannot hold bfloat16"),
        (jax.random.key(0), "key.npy", "key_data"),
        ([GRID, GRID], "two.npy", "a target for each array"),
    ],
)
def test_a_bad_target_harms_no_file(array, target, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("old.npy", 7)
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        autopm.store([GRID, array], ["old.npy", target])
    assert np.load("old.npy") == 7 and os.listdir() == ["old.npy"]


def test_processes_open_a_file_in_turn_even_for_an_array_that_only_one_writes():
    assert storing._Job("array", GRID, contextlib.nullcontext, (0, 1)).takes_turns


def test_a_full_disk_harms_no_file_and_no_part_looks_whole(tmp_path, monkeypatch):
    np.save(tmp_path / "old.npy", 7)
    synced = []

    def sync(_):
        (draft,) = tmp_path.glob(".*")
        with pytest.raises(ValueError):  # what a process that is killed now would leave
            np.load(draft)
        synced.append(draft)
        if len(synced) == 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match=r"old.npy: No space left on device. Any earlier file"):
        autopm.store(sharded(GRID, "x", "y"), tmp_path / "old.npy")
    assert np.load(tmp_path / "old.npy") == 7 and os.listdir(tmp_path) == ["old.npy"]


@pytest.mark.parametrize(("mesh", "axis"), [((2, 4), "x"), ((4, 2), "y")])
def test_a_catalogue_that_one_axis_divides_is_never_whole(mesh, axis, monkeypatch):
    points, run, held = POINTS[:1002], autopm.parallelize(paint, mesh_of(*mesh)), []
    (sharding,) = run.plan(points).in_shardings
    assert sharding.spec == P(axis)
    padder = placement._padder

    def watched(*args):
        return lambda array: held.append(array.addressable_shards[0].data.shape) or padder(*args)(array)

    monkeypatch.setattr(placement, "_padder", watched)
    for given in (sharding, jax.NamedSharding(mesh_of(2, 2, 2), P("z"))):
        assert_close(run(jax.device_put(points, given)), paint(points))
    stored = Counting(points)
    assert_close(jax.jit(lambda: run(stored))(), paint(points))
    assert held == [(501, 3)] * 2 and stored.read == [1503] * 2
