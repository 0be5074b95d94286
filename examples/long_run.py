"""A long simulation from a file of initial conditions, with snapshots and a light cone.

    python examples/long_run.py run
    srun python examples/long_run.py "$SCRATCH/run" --initial noise.npy

If it is interrupted, run it again, on any mesh, and it resumes from its last snapshot. No process ever holds a
whole array.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from rich.progress import track

import autopm
from autopm.demo import simulation

PARTS = ("position", "momentum", "light_cone")
HUBBLE_DISTANCE = 2997.92458  # Mpc/h


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where snapshots go; all processes must see it")
    parser.add_argument("--initial", type=Path, help="a cube of white noise in a .npy file (default: random)")
    parser.add_argument("-n", type=int, default=64, help="cells and particles per side, without --initial")
    parser.add_argument("--box", type=float, default=1000.0, help="the side of the box in Mpc/h")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=10, help="steps between snapshots")
    parser.add_argument(
        "--mesh", type=int, nargs=2, help="devices along x and y (default: hosts, devices per host)"
    )
    options = parser.parse_args()
    if not min(options.n, options.box, options.steps, options.every) > 0:
        parser.error("-n, --box, --steps and --every must be positive")
    return options


def begin(noise: jax.Array, universe: simulation.Universe) -> dict[str, jax.Array]:
    """The initial particles, and an empty light cone."""
    particles = simulation.displaced(simulation.coloured(noise, universe), universe)
    return dict(zip(PARTS, (*particles, jnp.zeros_like(noise))))


def distance(universe: simulation.Universe, a: float) -> jax.Array:
    """The comoving distance that light has travelled since the scale factor was `a`, in Mpc/h."""
    later = a + (1 - a) * (jnp.arange(64) + 0.5) / 64
    return HUBBLE_DISTANCE * (1 - a) * jnp.mean(1 / (later**2 * simulation.expansion_rate(universe, later)))


def advance(
    state: dict[str, jax.Array], universe: simulation.Universe, a0: float, a1: float
) -> dict[str, jax.Array]:
    """One step. The light cone keeps each cell as it was when its light left for an observer at the corner."""
    particles = simulation.step(simulation.Particles(state["position"], state["momentum"]), universe, a0, a1)
    n = len(particles.position)
    radius = universe.box / n * jnp.sqrt(sum(each**2 for each in jnp.indices((n, n, n), float, sparse=True)))
    is_inside = radius < distance(universe, a0)  # nearer cells are overwritten by later steps
    return dict(
        zip(PARTS, (*particles, jnp.where(is_inside, simulation.paint(particles.position), state["light_cone"])))
    )


def snapshot(folder: Path, step: int) -> dict[str, Path]:
    """The file for each part of the state after this step."""
    return {part: folder / f"{part}-{step:05}.npy" for part in PARTS}


def initial_noise(options: argparse.Namespace, mesh: jax.sharding.Mesh) -> np.ndarray:
    """Maps the file of white noise into memory, after writing one if none was given."""
    path = options.initial or options.folder / "noise.npy"
    if not options.initial and not path.exists():
        draw = autopm.parallelize(lambda key: jax.random.normal(key, (options.n,) * 3), mesh)
        autopm.store(draw(jax.random.key(0)), path)
    try:
        noise = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise SystemExit(f"Cannot read {path} as a .npy file: {error}") from None
    if noise.ndim != 3 or len(set(noise.shape)) > 1 or noise.dtype.kind != "f":
        raise SystemExit(f"{path} must hold a cube of floats, not {noise.dtype}{list(noise.shape)}.")
    return noise


def main(options: argparse.Namespace) -> None:
    mesh, folder = autopm.cluster_mesh(options.mesh), options.folder
    first, universe = jax.process_index() == 0, simulation.Universe(box=options.box)
    times = np.linspace(simulation.START, 1.0, options.steps + 1).tolist()
    parameters = {
        "initial": str(options.initial and options.initial.resolve()),
        "n": options.n,
        "box": options.box,
        "steps": options.steps,
    }
    folder.mkdir(parents=True, exist_ok=True)
    done = max(
        (i for i in range(options.steps + 1) if all(map(Path.exists, snapshot(folder, i).values()))), default=0
    )
    if any(folder.glob("*.npy")) and (folder / "run.json").exists():
        if (saved := json.loads((folder / "run.json").read_text())) != parameters:
            raise SystemExit(f"{folder} holds a run with {saved}, not {parameters}. Choose another folder.")
    elif first:
        (folder / "run.json").write_text(json.dumps(parameters))

    if done:
        state = {part: np.load(path, mmap_mode="r") for part, path in snapshot(folder, done).items()}
        if first:
            print(f"Resuming after step {done} of {options.steps}.")
    else:
        state = autopm.parallelize(begin, mesh)(initial_noise(options, mesh), universe)

    # Donating the old state lets the new one reuse its memory.
    step = autopm.parallelize(advance, mesh, donate_argnums=0)
    for i in track(range(done, options.steps), "Stepping", disable=not first):
        # Without waiting, the bar would count steps that are only queued.
        state = jax.block_until_ready(step(state, universe, times[i], times[i + 1]))
        if (i + 1) % options.every == 0 or i + 1 == options.steps:
            autopm.store(state, snapshot(folder, i + 1))


if __name__ == "__main__":
    main(parse())
