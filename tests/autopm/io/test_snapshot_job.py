"""Two real processes go from a snapshot in 16 files to a catalogue, and are killed on the way."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from itertools import product

import jax
import numpy as np
import pytest

import autopm
from tests import jobs
from tests.helpers import assert_close

h5py, zarr = map(pytest.importorskip, ("h5py", "zarr"))
from tests import snapshot_script  # noqa: E402
from tests.autopm.io.reading_back import load  # noqa: E402

pytestmark = pytest.mark.xdist_group("snapshot job")
PARTICLES, EARLIER = 5003, {"earlier": np.arange(3)}
SCRIPT = ["-W", "error::UserWarning", "-m", "tests.snapshot_script"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the snapshot, and in `out` the files that one device writes."""
    folder, random = tmp_path_factory.mktemp("snapshot"), np.random.default_rng(0)
    stops = [0, *np.sort(random.integers(0, PARTICLES, snapshot_script.FILES - 1)), PARTICLES]
    for i in range(snapshot_script.FILES):
        ids = np.arange(stops[i], stops[i + 1]) + 2**40
        with h5py.File(folder / f"ic.{i}.h5", "w") as file:
            file.update(pos=random.uniform(0, 16, (len(ids), 3)), vel=random.normal(size=(len(ids), 3)), id=ids)
    (folder / "out").mkdir()
    with contextlib.chdir(folder):
        snapshot_script.write_all(
            jax.jit(snapshot_script.evolve), jax.tree.map(np.asarray, snapshot_script.snapshot())
        )
    (folder / "first" / "out").mkdir(parents=True)
    for path in (folder / "out").iterdir():
        autopm.store(EARLIER, folder / "first" / "out" / path.name)
    shutil.copytree(folder / "first", folder / "second")
    return folder


def are_new(folder, run):
    """Asserts that each file of a run is either as it was or as one device writes it, and says which."""
    found = []
    for expected in (folder / "out").iterdir():
        path = folder / run / "out" / expected.name
        if not path.exists():  # A file system that cannot swap two folders keeps the earlier one aside.
            (aside,) = path.parent.glob(f".{path.name}.*.earlier")
            path = shutil.copytree(aside, folder / path.name)
        found.append("earlier" not in (contents := load(path)))
        assert_close(contents, load(expected) if found[-1] else EARLIER)
    return found


def assert_finished(folder):
    assert all(are_new(folder, "first"))
    assert sorted(os.listdir(folder / "first" / "out")) == sorted(os.listdir(folder / "out"))


def run_and_kill(prepared, folder, victim, share):
    shutil.copytree(prepared, folder, dirs_exist_ok=True)
    with jobs.Job(folder, [[*SCRIPT, victim, share]] * 2, jobs.slurm_tasks(2, devices=2)) as job:
        assert job.processes[victim].wait(jobs.PATIENCE) == -signal.SIGKILL, job.said()
        with contextlib.suppress(subprocess.TimeoutExpired):  # The other has time to do harm before it is ended.
            job.processes[1 - victim].wait(2)
    assert_finished(folder)
    return are_new(folder, "second")


def test_it_equals_one_device_holds_no_whole_array_and_survives_a_kill(prepared, tmp_path):
    assert set(run_and_kill(prepared, tmp_path, victim=1, share=0.5)) == {False, True}
    assert 0 < len(load(tmp_path / "out" / "catalogue.h5")["id"]) < PARTICLES
    for process in range(2):
        seen = json.loads((tmp_path / f"seen-{process}.json").read_text())
        assert seen["read"] == pytest.approx(7 * PARTICLES / 2, rel=0.05)
        assert (seen["largest_block"], seen["held"]) == (3 * 1251, 2 * 1251)
        assert ["The second disk is full" in error for error in seen["errors"]] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "percent"), [*product([0], range(0, 101, 4)), *product([1], range(0, 101, 20))]
)
def test_a_kill_at_any_point_leaves_only_whole_files(prepared, victim, percent, tmp_path):
    are_new = run_and_kill(prepared, tmp_path, victim, percent / 100)
    assert percent or not any(are_new)


@pytest.mark.slow
def test_the_next_run_clears_away_what_a_killed_one_has_left(prepared, tmp_path):
    run_and_kill(prepared, tmp_path, victim=0, share=0.2)
    assert any(name.endswith(".partial") for name in os.listdir(tmp_path / "second" / "out"))
    shutil.rmtree(tmp_path / "first")
    os.rename(tmp_path / "second", tmp_path / "first")
    jobs.finish(tmp_path, [SCRIPT] * 2, jobs.slurm_tasks(2, devices=2))
    assert_finished(tmp_path)
