"""Real processes over gloo. One job of each shape runs all the scenarios of process_script.py."""

import functools
import importlib
import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopm
from autopm import meshes
from autopm.cluster import agreement
from autopm.demo import simulation
from tests import jobs
from tests.helpers import assert_close, planned_ops

CORPUS = ("nbody", "runaway", "inference")
SCENARIOS = (
    *CORPUS,
    "links",
    "placement",
    "effects",
    "disagreements",
    "planning_alone",
    "memory_limit",
    "absence",
)
DEMO = ["-c", "import sys, autopm.cli; sys.exit(autopm.cli.main())", "demo", "-n", "16", "--steps", "2"]
# Under pytest-xdist's `--dist loadgroup`, the tests that share a job share a worker.
shared = pytest.mark.xdist_group("processes")


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)], ids="{} processes".format)
def job(request, tmp_path_factory):
    count, folder, port = request.param, tmp_path_factory.mktemp("job"), jobs.free_port()
    said = jobs.finish(
        folder,
        [["-m", "tests.process_script", port, count, i, *SCENARIOS] for i in range(count)],
        [jobs.environment(4 // count, PYTHONHASHSEED=i) for i in range(count)],
    )
    seen = [json.loads((folder / f"seen-{i}.json").read_text()) for i in range(count)]
    return SimpleNamespace(
        count=count, folder=folder, said=said, **{name: [each[name] for each in seen] for name in SCENARIOS}
    )


@functools.cache
def on_one_device(name):
    fn, args = importlib.import_module(f"bench.corpus.{name}").build(16)
    return jax.tree.leaves(jax.jit(fn)(*args))


@shared
@pytest.mark.parametrize("name", CORPUS)
def test_same_answer_as_one_device_with_only_own_blocks(job, name):
    for i in range(job.count):
        with np.load(job.folder / f"{name}-{i}.npz") as saved:
            assert_close(list(saved.values()), on_one_device(name))
    assert getattr(job, name) == [1 / job.count] * job.count


@shared
def test_arguments_and_constants_come_from_anywhere(job):
    for seen in job.placement:
        assert max(seen["errors"]) < 1e-12
        assert seen["shares"] == [1 / job.count] * 2
    assert "full rematerialization" not in "".join(job.said)  # XLA's word for gathering an array to move it


@shared
def test_effects_happen_once_in_the_job(job):
    assert [total for each in job.effects for total in each["seen"]] == [16**3]
    assert "".join(job.said).count("printed 4096") == 1
    assert all(each["values"] == [8] for each in job.effects)


@shared
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("op", r"0 has sin at process_script.py:\d+, and process \d has cos at process_script.py:\d+"),
        ("nested", r"0 has sin .* has cos"),
        ("shape", r"f64\[16,16,16\], .* f64\[8,16,16\]"),
        ("scalar", r"the constant 2.5 .* the constant 3.5"),
        ("table", r"values of a constant of shape \(16, 16, 16\)"),
        ("option", r"halo=2, .* halo=3"),
        ("seed", r"value of argument leaf 0"),
        ("later seed", r"value of argument leaf 0"),
        ("large argument", r"value of argument leaf 0"),
        ("trips", r"process_script.py:\d+"),
    ],
)
def test_every_process_is_told_of_a_difference(job, case, message):
    (said,) = {each[case].partition("cannot run: ")[2] for each in job.disagreements}
    assert f"processes 0 and {job.count - 1} traced different programs" in said
    assert re.search(message, said)


@shared
def test_the_job_goes_on_after_a_difference_and_one_process_may_plan_alone(job):
    assert all(each["none"] is None for each in job.disagreements)
    assert job.planning_alone == [pytest.approx(16**3)] * job.count


@shared
def test_a_memory_limit_holds_as_compiled(job):
    assert max(job.memory_limit) <= 1


@shared
def test_a_process_that_never_calls_is_named(job):
    assert "process 1 did not call it within 2 s" in job.absence[0]


@shared
def test_links_that_leave_a_process_are_dearer(job):
    dear = meshes.BETWEEN_PROCESSES
    assert job.links == [[dear, 1 if job.count == 2 else dear]] * job.count


def test_links_that_leave_a_host_cost_most():
    devices = [SimpleNamespace(process_index=i // 2, slice_index=i // 4) for i in range(8)]
    costs = meshes.link_costs(np.array(devices).reshape(2, 2, 2))
    assert costs[0] > costs[1] > costs[2] == 1


@pytest.mark.parametrize("slow", [0, 1])
def test_the_heavier_transposes_stay_on_fast_links(slow):
    mesh = autopm.ProcessMesh((16, 16), link_costs=[8 if axis == slow else 1 for axis in (0, 1)])
    run = autopm.parallelize(lambda x: jnp.abs(jnp.fft.rfftn(x)).max(), mesh)
    ops = planned_ops(run, jax.ShapeDtypeStruct((32, 32, 32), np.float32))
    sent = [sum(size for op in ops for size, _, axes in op.traffic if axis in axes) for axis in (0, 1)]
    assert 0 < 1.5 * sent[slow] < sent[1 - slow]


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "inf"])
def test_a_bad_wait_is_refused(text, monkeypatch):
    monkeypatch.setenv(agreement.WAIT_VARIABLE, text)
    with pytest.raises(ValueError, match=agreement.WAIT_VARIABLE):
        agreement._wait_seconds()


def assert_demo_ran(said, folder, devices):
    assert said.count(f"on {devices} CPU devices in 2 processes") == 1
    assert float(re.search(r"Difference from one device +(\S+)", said)[1]) < 1e-10
    assert (folder / "cosmic-web.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_demo_with_an_explicit_coordinator(tmp_path):
    words = [*DEMO, "--coordinator", f"127.0.0.1:{jobs.free_port()}", "--processes", 2, "--process-id"]
    said = jobs.finish(tmp_path, [[*words, i] for i in range(2)], [jobs.environment(2)] * 2)
    assert_demo_ran("".join(said), tmp_path, 4)


@pytest.mark.slow
def test_demo_under_slurm(tmp_path):
    assert_demo_ran("".join(jobs.finish(tmp_path, [DEMO] * 2, jobs.slurm_tasks(2))), tmp_path, 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI or MPICH")
def test_demo_under_mpirun(tmp_path):
    version, options = subprocess.check_output(["mpirun", "--version"], text=True), ["-launcher", "fork"]
    if "Open MPI) 4" not in version:
        pytest.importorskip("mpi4py")
    if "Open MPI" in version:
        options = ["--host", "localhost:2", "--bind-to", "none", *["--allow-run-as-root"] * (os.geteuid() == 0)]
    command = ["mpirun", "-n", "2", *options, sys.executable, *DEMO]
    done = subprocess.run(
        command,
        env=jobs.environment(JAX_COORDINATOR_PORT=jobs.free_port()),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=jobs.PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert_demo_ran(done.stdout, tmp_path, 2)


@pytest.mark.parametrize(
    ("count", "hosts"), [(20_003, 1), (20_003, 2), pytest.param(20_000_003, 1, marks=pytest.mark.slow)]
)
def test_two_processes_paint_a_catalogue_from_files_and_store_the_grid(count, hosts, tmp_path, monkeypatch):
    h5py, zarr = map(pytest.importorskip, ("h5py", "zarr"))
    from tests.file_script import SHAPE, paint

    monkeypatch.chdir(tmp_path)
    points = 64 * np.random.default_rng(0).random((count, 3), np.float32)
    np.save("points.npy", points.astype(">f4"))
    with h5py.File("points.h5", "w") as file:
        file["points"] = points
    zarr.create_array("points.zarr", data=points, chunks=(count // 30, 3))
    zarr.create_array("grid.zarr", shape=SHAPE, dtype=float, chunks=SHAPE)  # both write its one chunk
    np.save("ids.npy", np.arange(4096) << 20)  # only the second process's half outgrows 32 bits
    script = [["-m", "tests.file_script"]] * 2
    if hosts == 1:
        jobs.finish(tmp_path, script, jobs.slurm_tasks(2, devices=2))
    else:
        with jobs.two_hosts() as (addresses, prefixes):
            job = {"PMI_SIZE": 2, "JAX_COORDINATOR_ADDRESS": f"{addresses[0]}:7000"}
            jobs.finish(tmp_path, script, [jobs.environment(2, PMI_RANK=i, **job) for i in range(2)], prefixes)
    with h5py.File("grid.h5") as file:
        grids = [np.load("grid.npy"), file["grid"][...], zarr.open_array("grid.zarr")[...]]
    assert_close(grids, [jax.jit(paint)(points)] * 3)
    for i in range(2):
        seen = json.loads((tmp_path / f"seen-{i}.json").read_text())
        assert seen["shares"] == [pytest.approx(0.5, abs=0.001)] * 3
        assert seen["rows"] == [[0, 0], [1, 1]]
        assert "would corrupt the HDF5 file" in seen["open"]
        assert "its target has (64, 64)" in seen["shape"]
        assert seen["map"] is None if hosts == 1 else "write over each other's part of a page" in seen["map"]
        assert "holds the int64 2147483648, which would change as int32" in seen["ids"]
        assert "process 0 did not call it within 1 s" in seen["late"]


@pytest.mark.slow
def test_a_killed_run_ends_and_resumes_on_another_mesh(tmp_path):
    steps, folder = 100, tmp_path / "run"
    np.save(tmp_path / "noise.npy", noise := np.random.default_rng(0).normal(size=(16, 16, 16)))
    example = [jobs.ROOT / "examples" / "long_run.py", folder, "--initial", "noise.npy", "--steps", steps]
    with jobs.Job(tmp_path, [[*example, "--every", 1]] * 2, jobs.slurm_tasks(2, devices=2)) as job:
        deadline = time.monotonic() + jobs.PATIENCE
        while not (folder / "position-00003.npy").exists():
            assert time.monotonic() < deadline and all(p.poll() is None for p in job.processes), job.said()
            time.sleep(0.02)
        job.processes[1].kill()
        assert all(job.wait())

    (said,) = jobs.finish(tmp_path, [[*example, "--mesh", 1, 3, "--every", steps]], [jobs.environment(3)])
    assert 1 < int(re.search(r"Resuming after step (\d+)", said)[1]) < steps
    own = runpy.run_path(str(example[0]))
    universe, times = simulation.Universe(box=1000.0), np.linspace(simulation.START, 1.0, steps + 1)
    expected = jax.jit(own["begin"])(noise, universe)
    for a0, a1 in itertools.pairwise(times):
        expected = jax.jit(own["advance"])(expected, universe, a0, a1)
    assert_close({part: np.load(path) for part, path in own["snapshot"](folder, steps).items()}, expected)
    assert expected["light_cone"].mean() == pytest.approx(1, abs=0.02)

    with jobs.Job(tmp_path, [[*example, "--box", 8]], [jobs.environment()]) as job:
        assert job.wait() == [1] and "Choose another folder" in job.said()[0]


@pytest.mark.slow
def test_the_reconstruction_finds_the_initial_conditions(tmp_path):
    pytest.importorskip("optax")
    words = [jobs.ROOT / "examples" / "reconstruct.py", "-n", 16, "--steps", 2, "--iterations", 60]
    (said,) = jobs.finish(tmp_path, [words], [jobs.environment(2)])
    assert float(re.search(r"correlate by (\d\.\d+)", said)[1]) > 0.6
    assert (tmp_path / "reconstruction.png").read_bytes().startswith(b"\x89PNG")
