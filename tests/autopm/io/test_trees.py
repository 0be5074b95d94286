"""Trees go to HDF5 and Zarr, in full or in part, and nothing that goes wrong costs an earlier file."""

import contextlib
import errno
import os
import signal
import stat
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autopm
from autopm.io import drafts, formats, requests, writing
from planner.ir.tensor import Source
from tests.helpers import assert_close, mesh_of, noise

h5py, zarr = map(pytest.importorskip, ("h5py", "zarr"))
from tests.autopm.io.reading_back import load, load_one  # noqa: E402

GRID, POINTS = noise(8, 6, 4), noise(40, 3)
EARLIER = {"earlier": np.arange(3)}
trees = pytest.mark.parametrize("path", ["snap.h5", "snap.zarr"])
all_formats = pytest.mark.parametrize("path", ["snap.npy", "snap.h5", "snap.zarr"])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sharded(data, *spec):
    return jax.device_put(data, jax.NamedSharding(mesh_of(4, 2), P(*spec)))


class State(NamedTuple):
    position: object
    grids: object


@trees
def test_a_tree_becomes_groups_and_datasets_and_replaces_the_file(path):
    autopm.store(EARLIER, path)
    padded = autopm.parallelize(jnp.negative, mesh_of(4, 2), uneven="pad")(POINTS[:37])
    records = np.rec.fromarrays([np.arange(3), np.ones(3)], names="id,mass")
    grids = [sharded(GRID * 1j, "x", "y"), sharded(GRID > 0, None, "y"), None]
    autopm.store({"é {0}": State(padded, grids), "a/b": 1.5, "a": {"none": np.zeros((0, 3)), "c": records}}, path)
    assert_close(
        load(path),
        {
            "é {0}": {"position": -POINTS[:37], "grids": {"0": GRID * 1j, "1": GRID > 0}},
            "a": {"b": np.array(1.5), "none": np.zeros((0, 3)), "c": {"id": np.arange(3), "mass": np.ones(3)}},
        },
    )
    assert os.listdir() == [path]


@all_formats
@pytest.mark.parametrize("rows", [None, 40, 23, 2, 0])
def test_valid_rows_are_dealt_to_files(path, rows):
    paths = [f"{i}{path}" for i in range(3)]
    autopm.store(sharded(POINTS, ("x", "y")), paths, rows=rows)
    assert_close(list(map(load_one, paths)), np.array_split(POINTS[:rows], 3))


def test_rows_fill_datasets_in_order_and_each_array_can_have_its_count():
    with h5py.File("x.h5", "w") as file:
        parts = [file.create_dataset(str(i), (size, 3), float) for i, size in enumerate([7, 0, 33])]
        autopm.store(sharded(POINTS, "x"), parts)
        assert_close(np.concatenate(parts), POINTS)
        autopm.store(sharded(-POINTS, "x"), parts, rows=jnp.int32(9))
        assert_close(np.concatenate(parts), np.concatenate([-POINTS[:9], POINTS[9:]]))
        with pytest.raises(ValueError, match=r"\(40, 3\), but its targets have \[\(7, 3\), \(0, 3\)\]"):
            autopm.store(POINTS, parts[:2])
    autopm.store({"haloes": POINTS, "grid": GRID}, "x.h5", rows={"haloes": 5, "grid": None})
    assert_close(load("x.h5"), {"haloes": POINTS[:5], "grid": GRID})


@pytest.mark.parametrize("path", ["x.npy", "fortran.npy", "x.h5", "x.zarr"])
def test_a_region_is_written_as_numpy_would(path):
    expected = np.zeros((3, 16, 6, 8), ">f8", order="F" if "fortran" in path else "C")
    np.save(path, expected) if "fortran" in path else autopm.store(expected, path)
    for count, region in enumerate([np.s_[1, 2:10, :, :4], np.s_[-1, ::2, ..., 1::2], np.s_[0, 8:, :, -4:]]):
        autopm.store(sharded(GRID + count, "x", "y"), path, regions=region)
        expected[region] = GRID + count
    autopm.store([GRID[0, 0], 7.0], [path, path], regions=[(0, jax.ds(jnp.int32(2), 4), 0, 0), (0, 0, 0, 0)])
    expected[0, 2:6, 0, 0], expected[0, 0, 0, 0] = GRID[0, 0], 7
    for region in [(3,), (0, 0, 0, 0, 0), np.s_[0, 12:20, :, :4], np.s_[0, ::-2, :, :4], (0, jax.ds(12, 8))]:
        with pytest.raises(ValueError, match="region"):
            autopm.store(GRID, path, regions=region)
    np.testing.assert_array_equal(load_one(path), expected)


@pytest.mark.parametrize("kind", ["map", "compound", "group"])
def test_a_dict_fills_the_fields_or_datasets_of_an_open_target(kind):
    dtype = np.dtype([("pos", "f8", 4), ("name", "S3"), ("id", "i8")])
    tree = {"pos": GRID.reshape(48, 4), "id": np.arange(48)}
    with h5py.File("x.h5", "w") as file:
        file.update({name: 0 * value for name, value in tree.items()} | {"records": np.zeros(48, dtype)})
        target = {"map": np.memmap("x", dtype, "w+", shape=48), "compound": file["records"], "group": file}[kind]
        autopm.store({"pos": sharded(tree["pos"], "x", "y"), "id": sharded(tree["id"], "y")}, target)
        assert_close({name: np.array(target[name]) for name in tree}, tree)
        with pytest.raises(ValueError, match="no dataset or field 'mass'"):
            autopm.store({"mass": tree["id"]}, target)


@trees
@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"a/b": GRID, "a": {"b": GRID}}, {}, "same path"),
        ({"a/b": GRID, "a": GRID}, {}, "same path"),
        ({"../up": GRID}, {}, "another key"),
        ({"": GRID}, {}, "another key"),
        ({}, {}, "no array"),
        ({"code": "gadget"}, {}, "arrays of numbers"),
        (GRID.astype(jnp.bfloat16), {}, "cannot hold bfloat16"),
        (GRID, {"rows": 9}, "has overflowed"),
        (GRID, {"rows": -1}, "has 8 rows"),
        (GRID, {"rows": 2.0}, "one integer"),
        ([GRID, POINTS], {"rows": 2}, "arrays of one length"),
        (GRID, {"regions": (np.arange(2),)}, "integers and slices"),
        (GRID, {"regions": (0,)}, "no dataset or field 'data'|give the array a name"),
        (GRID, {"fields": {"step": 1}}, "no path uses them"),
        (GRID, {"fields": {"step": GRID}}, "single numbers"),
    ],
)
def test_bad_input_harms_no_file(path, arrays, options, message):
    autopm.store(EARLIER, path)
    with pytest.raises((ValueError, TypeError), match=message):
        autopm.store(arrays, path, **options)
    assert_close(load(path), EARLIER)
    assert os.listdir() == [path]


def test_names_of_every_kind():
    long = [f"{'é' * 100}{i}.h5" for i in range(2)]
    autopm.store([1, 2, 3, 4, 5], ["{step}.npy", *long, b"UPPER.HDF5", "slash.zarr/"])
    autopm.store(6, "{{{name}}}-{step:02d}.npy", fields={"name": "a", "step": np.int8(3)})
    assert sorted(os.listdir()) == sorted(["{step}.npy", *long, "UPPER.HDF5", "slash.zarr", "{a}-03.npy"])
    with pytest.raises(ValueError, match=r"test_trees.py:\d+: store cannot fill in .*KeyError: 'steps'"):
        autopm.store(1, "{steps}.npy", fields={"step": 1})
    with pytest.raises(ValueError, match="inside a Zarr folder"):
        autopm.store([1, 2], ["slash.zarr", "slash.zarr/inner.npy"])
    with pytest.raises(FileNotFoundError, match="Create it first"):
        autopm.store(1, "new.zarr", regions=0)


@all_formats
def test_a_link_stays_and_permissions_are_kept(path, monkeypatch):
    os.mkdir("scratch")
    os.symlink(real := Path("scratch", path), path)
    autopm.store(POINTS, path)
    real.chmod(mode := 0o700 if real.is_dir() else 0o600)
    modes, publish = [], drafts.Draft.publish
    monkeypatch.setattr(drafts.Draft, "publish", lambda own: modes.append(own.path.stat().st_mode) or publish(own))
    autopm.store(GRID, path)
    assert_close(load_one(real), GRID)
    assert os.path.islink(path) and os.listdir("scratch") == [path]
    assert [stat.S_IMODE(each) for each in (*modes, real.stat().st_mode)] == [mode, mode]
    with pytest.raises(ValueError, match="same path"):
        autopm.store([GRID, GRID], [path, real])
    monkeypatch.setattr(os, "access", lambda *_: False)  # As for a file that is read-only, unless one is root.
    with pytest.raises(PermissionError, match="Permission denied"):
        autopm.store(POINTS, path)
    assert_close(load_one(real), GRID)


@all_formats
def test_something_else_at_the_path_is_not_replaced(path):
    os.mkdir(path)
    Path(path, "thesis.tex").write_text("years of work")
    with pytest.raises(ValueError, match="exists and is not"):
        autopm.store(GRID, path)
    assert Path(path, "thesis.tex").read_text() == "years of work" and os.listdir() == [path]


@contextlib.contextmanager
def files_limited_to(size):
    """Makes the system refuse larger files, as it does when a disk is full."""
    resource = pytest.importorskip("resource")
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@all_formats
@pytest.mark.parametrize("room", [0, 1000, 20_000])
def test_a_full_disk_keeps_the_earlier_files(path, room):
    autopm.store([GRID, GRID], paths := [f"small-{path}", path])
    large = sharded(noise(64, 64, 16), "x", "y")
    with pytest.raises(OSError, match=r"Cannot store .* Any earlier file"), files_limited_to(room):
        autopm.store([1.0, large], paths)
    assert_close(list(map(load_one, paths)), [GRID, GRID])
    assert sorted(os.listdir()) == sorted(paths)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_if_one_path_cannot_be_replaced_none_is(can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(drafts, "_exchange", lambda *_: False)
    autopm.store([POINTS] * 3, paths := ["a.zarr", "b.h5", "c.npy"])
    autopm.store([GRID] * 3, paths)
    replace = os.replace

    def refusing(source, target):
        if Path(target).name == "c.npy":
            raise OSError(errno.EPERM, "")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    with pytest.raises(PermissionError, match=r"c\.npy"):
        autopm.store([POINTS] * 4, ["new.h5", *paths])
    assert_close(list(map(load_one, paths)), [GRID] * 3)
    assert sorted(os.listdir()) == paths


@all_formats
def test_the_path_is_whole_after_every_operation_on_files(path, monkeypatch):
    """That is what a kill at that moment would leave."""
    autopm.store(-GRID, path)
    is_new = []

    def then_looking(operation):
        def wrapped(*args, **kwargs):
            result = operation(*args, **kwargs)
            if threading.current_thread() is threading.main_thread():  # Zarr cannot be called from its own.
                if not os.path.exists(path):  # This file system cannot swap two folders.
                    (earlier,) = Path().glob(".snap.zarr.*.earlier")
                found = load_one(path) if os.path.exists(path) else zarr.open(earlier, mode="r")[...]
                is_new.append(np.array_equal(found, GRID))
                assert is_new[-1] or np.array_equal(found, -GRID)
            return result

        return wrapped

    for name in ("mkdir", "chmod", "fsync", "link", "rename", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, then_looking(getattr(os, name)))
    autopm.store(sharded(GRID, "x", "y"), path)
    assert is_new == sorted(is_new) and set(is_new) == {False, True}


def test_a_folder_that_a_killed_run_had_moved_aside_is_put_back():
    autopm.store(EARLIER, "x.zarr")
    os.rename("x.zarr", ".x.zarr.00000000-1-000000000000.earlier")
    os.mkdir(draft := ".x.zarr.00000000-1-000000000000.partial")
    os.utime(draft, (0, 0))
    with pytest.raises(OSError), files_limited_to(0):
        autopm.store(GRID, "x.zarr")
    assert_close(load("x.zarr"), EARLIER)
    assert os.listdir() == ["x.zarr"]


def test_a_leftover_that_cannot_be_deleted_is_not_in_the_way(monkeypatch):
    os.mkdir(draft := ".x.zarr.00000000-1-000000000000.partial")
    os.utime(draft, (0, 0))
    monkeypatch.setattr(drafts, "_remove", lambda _: None)
    autopm.store(GRID, "x.zarr")
    assert_close(load("x.zarr"), GRID)


@all_formats
def test_a_draft_that_is_deleted_while_in_use_is_never_published(path, monkeypatch):
    autopm.store(POINTS, path)
    opened, calls = type(formats.format_of(path)).opened, []

    def deleting(self, draft, *args):
        found = opened(self, draft, *args)
        if len(calls) == 7:
            drafts._remove(draft)
        calls.append(draft)
        return found

    monkeypatch.setattr(type(formats.format_of(path)), "opened", deleting)
    with pytest.raises(OSError, match="Cannot store"):
        autopm.store(sharded(GRID, "x", "y"), path)
    assert_close(load_one(path), POINTS)


@pytest.mark.parametrize(
    ("targets", "turns"),
    [
        ("x.npy", [0, 0, 0, 0]),
        ("x.zarr", [0, 0, 0, 0]),
        ("x.h5", [0, 1, 2, 3]),
        ([f"{i}.h5" for i in range(8)], [0, 0, 0, 0]),
        ([f"{i}.h5" for i in range(5)], [0, 1, 0, 1]),
        (["0.zarr", "1.zarr", "2.zarr"], [0, 0, 1, 0]),
        (contextlib.nullcontext, [0, 1, 2, 3]),
    ],
)
def test_processes_take_turns_only_where_they_share_a_file_or_a_chunk(targets, turns):
    request, *_ = requests.parse(np.zeros(40), targets, None, None, None, Source())
    blocks = [writing.Block(i, (slice(10 * i, 10 * i + 10),)) for i in range(4)]
    call = writing.Writing(request, [], [blocks], drafts.new_call_id(), 4)
    assert call.turns(range(4)) == turns and call.turns([0] * 4) == [0, 1, 2, 3]


def test_a_missing_library_is_named_when_the_function_is_traced(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"autopm\[hdf5\]"):
        jax.eval_shape(lambda x: autopm.store(x, "x.h5"), GRID)
