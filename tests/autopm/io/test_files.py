"""Arguments come from files and results go into them, block by block."""

import contextlib
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autopm
from autopm.driver import placement
from autopm.io import drafts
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
@pytest.mark.parametrize("kind", ["npy", "fortran", "hdf5", "zarr"])
def test_any_file_gives_the_same(painter, kind, order, tmp_path):
    assert_close(painter(in_a_file(kind, POINTS.astype(f"{order}f8"), tmp_path)), paint(POINTS))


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


def test_a_file_of_text_is_refused(painter):
    with pytest.raises(TypeError, match="Argument 0 of paint is a Counting, which is not an array"):
        painter(Counting(np.zeros(9, "S4")))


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
        (GRID, "grid.txt", "ends in .npy"),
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


def test_of_two_writers_one_wins_whole(tmp_path):
    path, fields = tmp_path / "out.npy", [sharded(np.full((64, 64, 8), value), "x", "y") for value in (1.0, 2.0)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(8):
            list(pool.map(autopm.store, fields, [path] * 2))
            assert np.unique(np.load(path)).tolist() in ([1], [2]) and os.listdir(tmp_path) == ["out.npy"]


def test_only_the_drafts_of_dead_writers_are_removed(tmp_path):
    dead = subprocess.check_output([sys.executable, "-c", "import os; print(os.getpid())"], text=True).strip()
    host, _, token = drafts.new_call_id().split("-")
    writers = {
        "dead": f"{host}-{dead}",
        "alive": f"{host}-{os.getpid()}",
        "far": "00000000-1",
        "old": "00000000-2",
    }
    left = {name: tmp_path / f".out[1].npy.{writer}-{token}.partial" for name, writer in writers.items()}
    for draft in left.values():
        draft.touch()
    os.utime(left["old"], (0, 0))
    autopm.store(GRID, tmp_path / "out[1].npy")
    assert [name for name, draft in left.items() if draft.exists()] == ["alive", "far"]


def test_no_descriptor_can_read_and_blocks_are_written_under_a_lock(tmp_path, monkeypatch):
    """Otherwise Linux's NFS client writes whole pages."""
    fcntl, modes, locks, lock = pytest.importorskip("fcntl"), [], [], os.lockf
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))
    monkeypatch.setattr(os, "lockf", lambda *args: locks.append(args[2]) or lock(*args))
    autopm.store(sharded(GRID, "x", "y"), tmp_path / "out.npy")
    assert (modes, locks) == ([os.O_WRONLY] * 10, [1] * 8)


class Lazy(Counting):
    """As dask's and xarray's arrays, which take an assignment and keep it to themselves."""

    __array_ufunc__ = None


@pytest.mark.parametrize("kind", ["npy", "hdf5", "zarr"])
def test_what_would_not_reach_storage_is_refused(kind, tmp_path):
    stack = in_a_file(kind, np.zeros((2, *GRID.shape)), tmp_path)
    copies = [stack[1]]
    if kind == "npy":
        copies = [stack[1].copy(), stack[[1]][0], np.load(stack.filename, mmap_mode="c")[1], Lazy(stack[1])]
        autopm.store([GRID, -GRID], [stack[0], np.asarray(stack)[1]])
        np.testing.assert_array_equal(np.load(stack.filename), [GRID, -GRID])
    for copy in copies:
        for target in (copy, lambda copy=copy: contextlib.nullcontext(copy)):
            with pytest.raises(TypeError, match=r"test_files.py:\d+ .* nothing would reach storage"):
                autopm.store(GRID, target)


@pytest.mark.parametrize(
    ("dtype", "target", "fitting", "changed"),
    [
        ("uint32", "int32", 2**31 - 1, 2**31),
        ("int64", ">i4", -(2**31), 2**32),
        ("int32", "uint64", 7, -1),
        ("int32", "float32", 2**24, 2**24 + 1),
        ("int64", "float64", 2**62, 2**53 + 1),
        ("float64", "float32", np.inf, 1e300),
        ("float32", "float16", 0.5, 1e5),
    ],
)
def test_no_value_changes_on_its_way_out(dtype, target, fitting, changed, tmp_path):
    stored, values = in_a_file("hdf5", np.zeros(GRID.shape, target), tmp_path), np.full(GRID.shape, fitting, dtype)
    autopm.store(sharded(values, "x", "y"), stored)
    with pytest.raises(ValueError, match="would change in its target"):
        autopm.store(
            sharded(
                np.where(GRID.max() == GRID, np.array(changed, dtype), 0 * (values > 0).astype(dtype)), "x", "y"
            ),
            stored,
        )
    np.testing.assert_array_equal(stored[...], values)


@pytest.mark.parametrize(("fitting", "changed"), [(2**31 - 1, 2**32), (np.uint64(2**32 - 1), 2**63), (0.5, 1e300)])
@pytest.mark.parametrize("source", [Counting, np.asarray])
def test_no_value_changes_on_its_way_in(source, fitting, changed):
    with jax.enable_x64(False):
        for run in (autopm.parallelize(jnp.max, mesh_of(2, 2)), autopm.parallelize(jnp.max)):
            values = np.full(1003, fitting)
            assert run(source(values)).item() == fitting
            values[-1] = changed
            for call in (run, lambda x, run=run: jax.jit(lambda: run(x))()):
                with pytest.raises(ValueError, match=r"test_files.py:\d+: .* would change as .*x64.*float32"):
                    call(source(values))


def test_packed_and_masked_data_are_refused(tmp_path):
    run, packed = autopm.parallelize(jnp.sum, mesh_of(2, 2)), Counting(GRID)
    packed.dtype = np.dtype("int16")
    with pytest.raises(ValueError, match="as packed data do"):
        run(packed)
    assert run(Counting(np.ma.masked_greater(GRID, 99))) == pytest.approx(GRID.sum())
    masked = np.ma.masked_less(POINTS, 1)
    for call in (
        lambda: run(Counting(masked)),
        lambda: run(masked),
        lambda: autopm.store(masked, tmp_path / "x.npy"),
    ):
        with pytest.raises(ValueError, match="masked"):
            call()


def test_a_callback_cannot_narrow_its_result():
    with jax.enable_x64(False):
        assert autopm.runtime.host.checked([np.int64(9)], [jax.ShapeDtypeStruct((), "int32")]) == [9]
        with pytest.raises(ValueError, match="would change as int32"):
            autopm.runtime.host.checked([np.int64(2**40)], [jax.ShapeDtypeStruct((), "int32")])


def test_a_dataset_of_parallel_hdf5_is_not_flushed():
    target = Counting(np.zeros_like(GRID))
    target.file, target.flush = SimpleNamespace(driver="mpio"), lambda: pytest.fail("parallel HDF5 refuses this")
    autopm.store(sharded(GRID, "x", "y"), target)
    np.testing.assert_array_equal(target.data, GRID)


def test_a_zarr_array_with_irregular_chunks(tmp_path):
    zarr = pytest.importorskip("zarr", minversion="3.2")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        target = zarr.create_array(
            tmp_path / "x.zarr", shape=GRID.shape, dtype=float, chunks=[[3, 5], [6], [1, 3]]
        )
        autopm.store(sharded(GRID, "x", "y"), target)
        assert_close(autopm.parallelize(jnp.sin, mesh_of(2, 2))(target), np.sin(GRID))
