"""The P3M example: its force, its groups and its gradient, each against an independent method."""

import itertools
import re

import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.special import erfc

import autopm
from tests import jobs
from tests.examples import example
from tests.helpers import mesh_of, noise

neighbours, p3m = example("neighbours"), example("p3m")
N = 10
MESHES = [(1,), pytest.param((2, 2), marks=pytest.mark.slow), pytest.param((3,), marks=pytest.mark.slow)]


def clustered(count):
    """Points in no order. A third lie in a clump across a corner of the box, and some are outside the box."""
    rng = np.random.default_rng(0)
    return np.where(rng.random((count, 1)) < 1 / 3, rng.normal(0, 0.7, (count, 3)), rng.uniform(0, N, (count, 3)))


def ewald_force(position):
    """The periodic force, summed directly over all pairs and over Fourier modes. Both sums converge to 1e-6."""
    alpha, offset = 8 / N, position - position[:, None]
    offset -= N * np.round(offset / N)
    r = np.linalg.norm(offset, axis=-1) + np.eye(len(position))
    near = ((erfc(alpha * r) + 2 * alpha * r / np.sqrt(np.pi) * np.exp(-((alpha * r) ** 2))) / r**3)[..., None]
    k = 2 * np.pi / N * np.array([m for m in itertools.product(range(-10, 11), repeat=3) if any(m)])
    k2, waves = (k**2).sum(1), np.exp(1j * position @ k.T)
    far = (waves.conj() * waves.sum(0)).imag * np.exp(-k2 / (4 * alpha**2)) / k2 @ k / N**3
    return (near * offset).sum(1) / (4 * np.pi) + far


@pytest.mark.parametrize("mesh", MESHES)
def test_the_force_is_that_of_an_ewald_sum(mesh):
    position = clustered(300)
    got = autopm.parallelize(lambda x: p3m.force(x, N, softening=0.0), mesh_of(*mesh))(position)
    want = ewald_force(position)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert np.median(errors) < 0.01 and errors.max() < 0.03


@pytest.mark.parametrize("mesh", MESHES)
def test_the_groups_are_those_of_scipy(mesh):
    def groups(position):
        root = neighbours.friends_of_friends(position, N, 0.6)
        return root, neighbours.group_members(root), neighbours.group_centre(position, root, N)

    position = clustered(1200)
    root, members, centre = map(np.asarray, autopm.parallelize(groups, mesh_of(*mesh))(position))
    tree = KDTree(position % N, boxsize=N)
    count, label = connected_components(tree.sparse_distance_matrix(tree, 0.6))
    assert len(set(root)) == count and np.array_equal(label[root], label)
    np.testing.assert_array_equal(members[root], np.bincount(label)[label])
    clump = position[root == members.argmax()]
    assert len(clump) > 300
    np.testing.assert_allclose(centre[members.argmax()], ((clump + N / 2) % N - N / 2).mean(0) % N)


@pytest.mark.parametrize("mesh", MESHES)
def test_the_gradient_of_the_force_is_that_of_finite_differences(mesh):
    position, weights, direction, h = clustered(300), noise(300, 3, seed=1), noise(300, 3, seed=2), 1e-7
    loss = jax.value_and_grad(lambda x: (p3m.force(x, N) * weights).sum())
    run = autopm.parallelize(loss, mesh_of(*mesh))
    slope = (run(position + h * direction)[0] - run(position - h * direction)[0]) / (2 * h)
    np.testing.assert_allclose(np.vdot(run(position)[1], direction), slope, rtol=1e-6)


@pytest.mark.slow
def test_the_gradient_of_a_simulation_is_that_of_finite_differences():
    def loss(sigma8):
        particles = p3m.evolve(jax.random.key(0), p3m.Universe(box=20.0, sigma8=sigma8), N, steps=3)
        return (particles.momentum**2).mean()

    run, h = autopm.parallelize(jax.value_and_grad(loss), mesh_of(2)), 1e-8
    np.testing.assert_allclose(run(0.8)[1], (run(0.8 + h)[0] - run(0.8 - h)[0]) / (2 * h), rtol=1e-5)


@pytest.mark.slow
def test_the_script_finds_haloes_and_draws_them(tmp_path):
    words = [jobs.ROOT / "examples" / "p3m.py", "-n", 16, "--box", 32, "--steps", 10]
    (said,) = jobs.finish(tmp_path, [words], [jobs.environment(2)])
    assert int(re.search(r"Found (\d+) haloes", said)[1]) >= 3
    assert (tmp_path / "haloes.png").read_bytes().startswith(b"\x89PNG")
