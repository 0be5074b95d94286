"""A P3M simulation of dark matter, followed by friends-of-friends. It draws the haloes and their mass function.

    python examples/p3m.py
    srun python examples/p3m.py -n 512 --box 500 --steps 200

The simulation is plain JAX for one device: only `main` calls autopm. Lengths are in units of the mean distance
between particles, so n³ particles fill a box of side n.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import neighbours
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.scipy.special import erfc
from matplotlib.figure import Figure
from rich.progress import Progress

import autopm
from autopm.demo import simulation
from autopm.demo.simulation import Particles, Universe

REFINEMENT = 2  # cells of the mesh for each particle along a side
SPLIT = 1.25 / REFINEMENT  # the scale at which pairs take over from the mesh
CUTOFF = 4.5 * SPLIT  # beyond it, pairs would add under 2% to the force between two particles
SOFTENING = 0.08
LINK = 0.2  # the linking length of friends-of-friends
FEWEST = 20  # particles in a halo
CRITICAL_DENSITY = 2.775e11  # in solar masses / h for each (Mpc/h)³


# Gravity. The field g obeys div g = -δ, so one particle pulls with 1 / (4π r²).


def density(position: Array, n: int) -> Array:
    """The density on the mesh, in units of its mean if there are n³ particles."""
    side = REFINEMENT * n
    cells, shares = simulation.cloud(REFINEMENT * position, side)
    return jnp.zeros((side,) * 3, position.dtype).at[cells].add(REFINEMENT**3 * shares)


def long_range(position: Array, n: int) -> Array:
    """The force from the mesh, smoothed on the scale `SPLIT`."""
    side = REFINEMENT * n
    wx, wy, wz = (jnp.sinc(k / (2 * jnp.pi)) ** 2 for k in simulation.wavevectors(side))
    smoothing = jnp.exp(-simulation.k_squared(side) * (REFINEMENT * SPLIT) ** 2)
    # Painting and reading each blur the field by the cloud-in-cell window.
    fields = simulation.gravity(jnp.fft.rfftn(density(position, n)) * smoothing / (wx * wy * wz) ** 2)
    return jnp.stack([simulation.read(field, REFINEMENT * position) for field in fields], axis=-1) / REFINEMENT


def pair_forces(position: Array, n: int, softening: float) -> Array:
    """The part of the force that the smoothing has removed, summed over the neighbours of each particle."""

    def add(total: Array, _: Array, offset: Array) -> Array:
        r2 = (offset**2).sum()
        is_near = (r2 > 0) & (r2 < CUTOFF**2)
        u = jnp.sqrt(jnp.where(is_near, r2, 1)) / (2 * SPLIT)
        share = erfc(u) + 2 / np.pi**0.5 * u * jnp.exp(-(u**2))
        return total + jnp.where(is_near, share * lax.rsqrt(r2 + softening**2) ** 3, 0) * offset

    cells = neighbours.cell_list(position, n, CUTOFF)
    return neighbours.unsorted(cells, neighbours.over_neighbours(cells, add, jnp.zeros_like(position))) / (
        4 * np.pi
    )


# JAX differentiates a loop whose length is data only in forward mode. That is enough here: the force is the
# gradient of an energy, so its Jacobian is symmetric, and the forward derivative is also the backward one.
short_range = jax.custom_vjp(pair_forces, nondiff_argnums=(1, 2))
short_range.defvjp(
    lambda position, n, softening: (pair_forces(position, n, softening), position),
    lambda n, softening, position, cotangent: (
        jax.jvp(lambda x: pair_forces(x, n, softening), (position,), (cotangent,))[1],
    ),
)


def force(position: Array, n: int, softening: float = SOFTENING) -> Array:
    return long_range(position, n) + short_range(position, n, softening)


# The simulation


def evolve(key: Array, universe: Universe, n: int, steps: int, report: Callable | None = None) -> Particles:
    """Today's particles, with shape (n³, 3). `report` is called on the host with the number of steps done."""
    times = jnp.linspace(simulation.START, 1.0, steps + 1)

    def step(particles: Particles, i: Array) -> tuple[Particles, None]:
        """Drifts, kicks and drifts, with factors that give exact linear growth at any step size."""
        position, momentum = particles
        a0, a1 = times[i], times[i + 1]
        before, midway, after = (simulation.growth(universe, a) for a in (a0, (a0 + a1) / 2, a1))
        old, new = (simulation.growth_momentum(universe, a) for a in (a0, a1))
        position += momentum * ((midway - before) / old)
        momentum += force(position, n) * ((new - old) / midway)
        position += momentum * ((after - midway) / new)
        if report:
            jax.debug.callback(report, i + 1)
        return Particles(position, momentum), None

    first = jax.tree.map(lambda x: x.reshape(-1, 3), simulation.initial_conditions(key, universe, n))
    return lax.scan(step, first, jnp.arange(steps))[0]


def mass_bins(n: int) -> np.ndarray:
    """The numbers of particles at which the mass function is measured."""
    return np.geomspace(FEWEST, max(n**3 / 8, 2 * FEWEST), 40).round()


def summarise(position: Array, n: int) -> dict[str, Array]:
    """The projected density, the largest haloes, and the number of haloes above each of `mass_bins`."""
    root = neighbours.friends_of_friends(position, n, LINK)
    members = neighbours.group_members(root)
    largest, rows = lax.top_k(members, 200)
    return {
        "projection": density(position, n).mean(-1),
        "members": largest,
        "centre": neighbours.group_centre(position, root, n)[rows],
        "above": (members[:, None] >= mass_bins(n)).sum(0),
    }


def simulate(
    key: Array, universe: Universe, n: int, steps: int, report: Callable | None = None
) -> dict[str, Array]:
    return summarise(evolve(key, universe, n, steps, report).position, n)


# The picture


def sheth_tormen(universe: Universe, mass: np.ndarray) -> np.ndarray:
    """The number of haloes above each mass in a (Mpc/h)³, by the fit of Sheth and Tormen."""
    mean_density, masses = CRITICAL_DENSITY * universe.omega_m, np.geomspace(mass[0], 1e17, 300)
    k = np.geomspace(1e-3, 1e3, 2000)
    x = k * (3 * masses[:, None] / (4 * np.pi * mean_density)) ** (1 / 3)
    sphere, power = 3 * (np.sin(x) - x * np.cos(x)) / x**3, np.asarray(simulation.linear_power(universe, k))
    sigma = np.sqrt(np.trapezoid(k**3 * power * sphere**2, np.log(k)) / (2 * np.pi**2))
    nu = 0.707 * (1.686 / sigma) ** 2
    share = 0.322 * np.sqrt(2 * nu / np.pi) * (1 + nu**-0.3) * np.exp(-nu / 2)
    in_bin = mean_density / masses * share * -np.gradient(np.log(sigma))
    return np.interp(np.log(mass), np.log(masses), np.cumsum(in_bin[::-1])[::-1])


def draw(found: dict[str, np.ndarray], universe: Universe, n: int, path: Path) -> None:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    sky, counts = figure.subplots(1, 2)
    box, is_halo = universe.box, found["members"] >= FEWEST
    sky.imshow(np.log(found["projection"].T + 0.3), origin="lower", extent=(0, box, 0, box), cmap="magma")
    x, y, _ = found["centre"][is_halo].T * box / n
    sky.scatter(x, y, 3 * found["members"][is_halo] ** (2 / 3), "none", edgecolors="cyan", linewidths=0.6)
    sky.set(title="Projected density and the largest haloes", xlabel="Mpc/h", xlim=(0, box), ylim=(0, box))

    mass = mass_bins(n) * CRITICAL_DENSITY * universe.omega_m * (box / n) ** 3
    shown = np.arange(len(mass)) < max(np.count_nonzero(found["above"]), 2)
    above = found["above"][shown]
    counts.loglog(mass[shown], sheth_tormen(universe, mass[shown]), color="grey", label="Sheth and Tormen")
    counts.errorbar(mass[shown], above / box**3, np.sqrt(above) / box**3, fmt="o", label="Friends-of-friends")
    counts.set(title="Mass function", xlabel="M (solar masses / h)", ylabel="haloes above M in a (Mpc/h)³")
    counts.tick_params(which="minor", labelbottom=False, labelleft=False)
    counts.legend(frameon=False)
    figure.savefig(path, dpi=100)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-n", type=int, default=32, help="particles per side")
    parser.add_argument("--box", type=float, default=64.0, help="the side of the box in Mpc/h")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("haloes.png"))
    options = parser.parse_args()
    if options.n < 3 * CUTOFF:
        parser.error(f"-n must be at least {np.ceil(3 * CUTOFF):.0f}, three times the reach of the pair force")
    if not (options.box > 0 and options.steps > 0):
        parser.error("--box and --steps must be positive")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent} for --output")
    return options


def main(options: argparse.Namespace) -> None:
    mesh, universe = autopm.cluster_mesh(), Universe(box=options.box)
    with Progress(disable=jax.process_index() != 0) as progress:
        task = progress.add_task("Compiling", total=options.steps)

        def report(done: np.ndarray) -> None:
            doing = "Simulating" if done < options.steps else "Finding haloes"
            progress.update(task, completed=int(done), description=doing)

        run = autopm.parallelize(
            functools.partial(simulate, n=options.n, steps=options.steps, report=report), mesh
        )
        found = multihost_utils.process_allgather(run(jax.random.key(0), universe), tiled=True)
    if jax.process_index() == 0:
        draw(found, universe, options.n, options.output)
        print(f"Found {found['above'][0]} haloes, the largest of {found['members'][0]} particles.", end=" ")
        print(f"Wrote {options.output}.")


if __name__ == "__main__":
    main(parse())
