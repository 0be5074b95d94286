"""The survey example: from the files of a snapshot to a stored catalogue."""

import functools
import re

import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

import autopm
from tests import jobs
from tests.examples import example
from tests.helpers import assert_close, mesh_of

h5py = pytest.importorskip("h5py")
survey = example("survey")
BOX = 50.0


def contents(path):
    with h5py.File(path) as file:
        return {group: {name: data[...] for name, data in file[group].items()} for group in file}


@pytest.mark.slow
def test_the_catalogue_has_scipys_haloes_and_equals_that_of_one_device(tmp_path):
    rng = np.random.default_rng(0)
    clumps = [rng.normal(rng.uniform(0, BOX, 3), 0.2, (size, 3)) for size in (15, 25, 40, 90, 300)]
    position = rng.permutation(np.concatenate([*clumps, rng.uniform(0, BOX, (3600, 3))]) % BOX)
    files = [{"Coordinates": part, "Velocities": 300 * np.sin(part)} for part in np.split(position, [999, 1500])]
    for name, compiled in (("one", jax.jit), ("many", autopm.parallelize(mesh=mesh_of(2, 2)))):
        run = compiled(functools.partial(survey.analyse, box=BOX, output=tmp_path / f"{name}.h5"))
        jax.block_until_ready(run(jax.random.key(0), files))
    jax.effects_barrier()
    got, want = contents(tmp_path / "many.h5"), contents(tmp_path / "one.h5")
    assert_close([got["haloes"], got["galaxies"]], [want["haloes"], want["galaxies"]])
    for name, values in want["multipoles"].items():  # their weights are in float32
        np.testing.assert_allclose(got["multipoles"][name], values, atol=1e-4 * np.nanmax(np.abs(values)))

    tree = KDTree(position, boxsize=BOX)
    _, label = connected_components(tree.sparse_distance_matrix(tree, 0.2 * BOX / len(position) ** (1 / 3)))
    assert sorted(got["haloes"]["members"]) == sorted(size for size in np.bincount(label) if size >= 20)
    assert (
        len(got["galaxies"]["position"])
        > got["galaxies"]["is_central"].sum()
        == len(got["haloes"]["members"])
        == 4
    )


def test_the_multipoles_are_those_of_a_direct_sum_over_galaxies():
    rng, side, count = np.random.default_rng(0), 40, 200
    position = rng.normal(10, 3, (count + 30, 3)).astype(np.float32)  # the last rows are padding
    velocity = rng.normal(0, 500, position.shape).astype(np.float32)
    run = autopm.parallelize(lambda table, count: survey.multipoles(table, count, BOX, side), mesh_of(1))
    got = run({"position": position, "velocity": velocity}, count)

    seen = (position + velocity * [0, 0, 1 / 100])[:count]
    m = np.indices((7, 7, 7)).reshape(3, -1).T - 3
    for shell in range(3):
        k = 2 * np.pi / BOX * m[np.ceil(np.linalg.norm(m, axis=1)) == shell + 1]
        power = BOX**3 * (np.abs(np.exp(1j * seen @ k.T).mean(0)) ** 2 - 1 / count)
        mu = k[:, 2] / np.linalg.norm(k, axis=1)
        assert got["k"][shell] == pytest.approx(np.linalg.norm(k, axis=1).mean(), rel=1e-5)
        for order, name in ((0, "monopole"), (2, "quadrupole"), (4, "hexadecapole")):
            want = (2 * order + 1) * (power * np.polynomial.Legendre.basis(order)(mu)).mean()
            assert abs(got[name][shell] - want) < 0.01 * power.mean()


@pytest.mark.slow
def test_the_script_makes_a_snapshot_and_analyses_it_in_two_processes(tmp_path):
    words = [jobs.ROOT / "examples" / "survey.py", "run", "-n", 16, "--box", 32]
    said, _ = jobs.finish(tmp_path, [words] * 2, jobs.slurm_tasks(2))
    haloes, galaxies = map(int, re.search(r"Found (\d+) haloes and (\d+) galaxies", said).groups())
    stored = contents(tmp_path / "run" / "catalogue.h5")
    assert len(stored["galaxies"]["position"]) == galaxies > len(stored["haloes"]["members"]) == haloes > 2
    assert len(list((tmp_path / "run").glob("snapshot.*.h5"))) == survey.FILES


def test_it_plans_for_64_h100s_with_nothing_replicated():
    analyse = survey.build(16)[0]
    files = jax.eval_shape(lambda: survey.build(2048)[1][1])
    run = autopm.parallelize(functools.partial(analyse, box=4096.0), autopm.ProcessMesh((8, 8), hardware="h100"))
    plan = run.plan(jax.random.key(1), files)
    assert not plan.findings and plan.peak_bytes < 56 * 2**30
