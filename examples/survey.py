"""From a snapshot in several HDF5 files to haloes, galaxies, their multipoles in redshift space, and a catalogue.

    python examples/survey.py survey
    autopm plan examples/survey.py:build -n 2048 --mesh 8x8 --hardware h100 --x64

It reads FOLDER/snapshot.0.h5, snapshot.1.h5 and so on. Each has the datasets PartType1/Coordinates, in Mpc/h, and
PartType1/Velocities, in km/s. If the folder has none, a small simulation writes them first. No process ever holds
a whole array. It needs h5py.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import neighbours
import numpy as np
import p3m
from jax import Array
from matplotlib.figure import Figure

import autopm
from autopm.demo import simulation

FILES, STEPS = 8, 20  # of the snapshot that the example makes for itself
BINS = 10  # of wavenumber
# A halo has a satellite for each so many of its particles.
PARTICLES_PER_SATELLITE = 60
HUBBLE = 100.0  # km/s for each Mpc/h; the snapshot is of today
COLUMNS = ("Coordinates", "Velocities")
Table = dict[str, Array]


def make_snapshot(key: Array, n: int, box: float, paths: list[Path]) -> None:
    """Runs a P3M simulation, and deals its particles to several files."""
    position, momentum = p3m.evolve(key, simulation.Universe(box=box), n, STEPS)
    particles = {"Coordinates": position % n * (box / n), "Velocities": momentum * (HUBBLE * box / n)}
    autopm.store({"PartType1": particles}, paths)


def selected(table: Table, is_kept: Array, capacity: int) -> tuple[Table, Array]:
    """The rows that are kept, padded to the fixed length that JAX needs, and their number."""
    (rows,) = jnp.nonzero(is_kept, size=capacity)
    return {name: column[rows] for name, column in table.items()}, is_kept.sum()


def populate(key: Array, position: Array, velocity: Array, box: float) -> tuple[tuple[Table, Array], ...]:
    """Finds the haloes, and gives them galaxies. Returns each of the two tables with its number of rows.

    A halo has a central galaxy, and satellites that follow some of its particles, chosen at random.
    """
    count = len(position)
    root = neighbours.friends_of_friends(position, box, p3m.LINK * box / count ** (1 / 3))
    members = neighbours.group_members(root)
    centre, drift = neighbours.group_centre(position, root, box), neighbours.group_mean(velocity, root)
    is_central, host = members >= p3m.FEWEST, members[root]
    is_chosen = jax.random.uniform(key, (count,), jnp.float32) < 1 / PARTICLES_PER_SATELLITE
    haloes = {"position": centre, "velocity": drift, "members": members}
    galaxies = {
        "position": jnp.where(is_central[:, None], centre, position),
        "velocity": jnp.where(is_central[:, None], drift, velocity),
        "host_members": host,
        "is_central": is_central,
    }
    # There cannot be more haloes than this, and there are at most about a third as many satellites.
    most = count // p3m.FEWEST + 1
    is_galaxy = is_central | (is_chosen & (host >= p3m.FEWEST))
    return selected(haloes, is_central, most), selected(galaxies, is_galaxy, 2 * most)


def multipoles(galaxies: Table, count: Array, box: float, side: int) -> Table:
    """The monopole, quadrupole and hexadecapole of the power spectrum, for an observer far along the z axis."""
    position = galaxies["position"].at[:, 2].add(galaxies["velocity"][:, 2] / HUBBLE)
    weight = (jnp.arange(len(position)) < count) / jnp.maximum(count, 1).astype(jnp.float32)
    cells, shares = simulation.cloud(position * (side / box), side)
    modes = jnp.fft.rfftn(jnp.zeros((side,) * 3, shares.dtype).at[cells].add(weight[:, None] * shares))

    kx, ky, kz = (each.astype(jnp.float32) for each in simulation.wavevectors(side))
    k = jnp.sqrt(kx**2 + ky**2 + kz**2)
    window = (jnp.sinc(kx / (2 * np.pi)) * jnp.sinc(ky / (2 * np.pi)) * jnp.sinc(kz / (2 * np.pi))) ** 2
    power = box**3 * (jnp.abs(modes / window) ** 2 - 1 / jnp.maximum(count, 1).astype(jnp.float32))
    mu2 = (kz / jnp.where(k > 0, k, 1)) ** 2
    # The shells reach half the Nyquist frequency, where aliasing is still small. One more takes all other modes.
    shell = jnp.where(k > 0, jnp.floor(k * (2 * BINS / np.pi) - 1e-3).astype(jnp.int32), BINS).clip(max=BINS)
    # A real FFT keeps one of each pair of modes, except in its first plane.
    copies = jnp.broadcast_to(jnp.where(kz > 0, 2, 1), k.shape).astype(jnp.float32)

    def mean(values: Array) -> Array:
        total, number = (jnp.zeros(BINS + 1).at[shell].add(each)[:BINS] for each in (copies * values, copies))
        return total / number

    return {
        "k": mean(k) * (side / box),
        "monopole": mean(power),
        "quadrupole": 5 * mean(power * (3 * mu2 - 1) / 2),
        "hexadecapole": 9 * mean(power * (35 * mu2**2 - 30 * mu2 + 3) / 8),
    }


def analyse(key: Array, files: list[Table], box: float, output: Path) -> tuple[Array, Array, Table]:
    """Stores the catalogue. Returns the numbers of haloes and of galaxies, and the multipoles."""
    position, velocity = (jnp.concatenate([file[name] for file in files]) for name in COLUMNS)
    (haloes, halo_count), (galaxies, galaxy_count) = populate(key, position, velocity, box)
    spectrum = multipoles(galaxies, galaxy_count, box, side=round(len(position) ** (1 / 3)))
    autopm.store(
        {"haloes": haloes, "galaxies": galaxies, "multipoles": spectrum},
        output,
        rows={"haloes": halo_count, "galaxies": galaxy_count, "multipoles": BINS},
    )
    return halo_count, galaxy_count, spectrum


def build(n: int) -> tuple[Callable, tuple]:
    """The analysis of n³ particles and its arguments, for `autopm plan`. Each file has a length of its own."""
    ends = [n**3 * i // 16 + 17 * (i % 16) for i in range(17)]
    files = [{name: jnp.zeros((int(rows), 3), jnp.float32) for name in COLUMNS} for rows in np.diff(ends)]
    return functools.partial(analyse, box=2.0 * n, output=Path("catalogue.h5")), (jax.random.key(1), files)


def draw(spectrum: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes, k = figure.subplots(), spectrum["k"]
    for name in ("monopole", "quadrupole", "hexadecapole"):
        axes.plot(k, k * spectrum[name], "o-", label=name)
    axes.set(title="Galaxies in redshift space", xlabel="k (h/Mpc)", ylabel="k P(k) in (Mpc/h)²")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "folder", type=Path, help="holds the snapshot and gets the results; all processes must see it"
    )
    parser.add_argument("--box", type=float, default=96.0, help="the side of the box in Mpc/h")
    parser.add_argument("-n", type=int, default=48, help="particles per side, if a snapshot has to be made")
    options = parser.parse_args()
    if not (options.box > 0 and options.n >= 3 * p3m.CUTOFF):
        parser.error(f"--box must be positive, and -n at least {np.ceil(3 * p3m.CUTOFF):.0f}")
    return options


def main(options: argparse.Namespace) -> None:
    mesh, folder = autopm.cluster_mesh(), options.folder
    say = print if jax.process_index() == 0 else lambda _: None
    folder.mkdir(parents=True, exist_ok=True)
    count = len(list(folder.glob("snapshot.*.h5")))
    paths = [folder / f"snapshot.{i}.h5" for i in range(count or FILES)]
    if not count:
        say(f"Simulating {options.n}³ particles, since {folder} has no snapshot.")
        autopm.parallelize(lambda key: make_snapshot(key, options.n, options.box, paths), mesh)(jax.random.key(0))

    say(f"Finding haloes and galaxies in {len(paths)} files.")
    run = autopm.parallelize(functools.partial(analyse, box=options.box, output=folder / "catalogue.h5"), mesh)
    # The rows of 2048³ particles cannot be numbered in 32 bits. The positions stay in float32.
    with contextlib.ExitStack() as stack, jax.enable_x64(True):
        try:
            groups = [stack.enter_context(h5py.File(path))["PartType1"] for path in paths]
            files = [{name: group[name] for name in COLUMNS} for group in groups]
        except (OSError, KeyError) as error:
            raise SystemExit(f"Cannot read the snapshot in {folder}: {error}") from None
        haloes, galaxies, spectrum = jax.device_get(run(jax.random.key(1), files))
    if jax.process_index() == 0:
        draw(spectrum, folder / "multipoles.png")
    say(f"Found {haloes} haloes and {galaxies} galaxies. Wrote catalogue.h5 and multipoles.png in {folder}.")


if __name__ == "__main__":
    main(parse())
