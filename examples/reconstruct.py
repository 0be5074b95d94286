"""Finds the initial conditions behind a mock survey, by gradient descent through a simulation, and draws them.

    python examples/reconstruct.py
    srun python examples/reconstruct.py -n 1024 --steps 20 --memory-limit 56GiB

It needs Optax: pip install "autopm[examples]".
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from matplotlib.figure import Figure
from rich.progress import Progress

import autopm
from autopm.demo import simulation

# The rms error of the survey's density contrast in a cell, and a cell's size in Mpc/h.
NOISE, CELL = 0.3, 16.0


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-n", type=int, default=32, help="cells and particles per side")
    parser.add_argument("--steps", type=int, default=3, help="time steps of the simulation")
    parser.add_argument("--iterations", type=int, default=150, help="iterations of the optimiser")
    parser.add_argument("--memory-limit", help="the memory of one device, such as 56GiB")
    parser.add_argument("--output", type=Path, default=Path("reconstruction.png"))
    options = parser.parse_args()
    if min(options.n, options.steps, options.iterations) < 1:
        parser.error("-n, --steps and --iterations must be positive")
    return options


def main(options: argparse.Namespace) -> None:
    parallel = functools.partial(autopm.parallelize, mesh=autopm.cluster_mesh(), memory_limit=options.memory_limit)
    n, first = options.n, jax.process_index() == 0
    universe, times = simulation.Universe(box=CELL * n), jnp.linspace(simulation.START, 1.0, options.steps + 1)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.2, options.iterations))

    def evolved(white: jax.Array) -> jax.Array:
        """Today's density, from the white noise of the initial conditions."""

        def step(particles: simulation.Particles, span: tuple[jax.Array, jax.Array]) -> tuple:
            return simulation.step(particles, universe, *span), None

        particles = simulation.displaced(simulation.coloured(white, universe), universe)
        return simulation.paint(jax.lax.scan(step, particles, (times[:-1], times[1:]))[0].position)

    @parallel
    def mock(key: jax.Array) -> tuple:
        """The true initial conditions, a noisy survey of them, a first guess, and the optimiser's state."""
        truth, errors = (jax.random.normal(each, (n, n, n)) for each in jax.random.split(key))
        guess = jnp.zeros_like(truth)
        return truth, evolved(truth) + NOISE * errors, guess, optimiser.init(guess)

    def misfit(white: jax.Array, survey: jax.Array) -> jax.Array:
        """Twice the negative log posterior per cell."""
        return (((evolved(white) - survey) / NOISE) ** 2 + white**2).mean()

    # The optimiser is parallelized with the gradient, so its state is sharded as the field is.
    @parallel(donate_argnums=(0, 1))
    def improve(guess: jax.Array, state: optax.OptState, survey: jax.Array) -> tuple:
        value, gradient = jax.value_and_grad(misfit)(guess, survey)
        change, state = optimiser.update(gradient, state)
        return guess + change, state, value

    @parallel
    def compare(truth: jax.Array, guess: jax.Array, survey: jax.Array) -> tuple:
        true, found = (simulation.to_real(simulation.coloured(each, universe)) for each in (truth, guess))
        correlation = (true * found).mean() / true.std() / found.std()
        return [each[..., 0] for each in (survey - 1, true, found)], correlation

    truth, survey, guess, state = mock(jax.random.key(0))
    with Progress(disable=not first) as progress:
        task = progress.add_task("Fitting", total=options.iterations)
        for _ in range(options.iterations):
            guess, state, value = improve(guess, state, survey)
            progress.update(task, advance=1, description=f"Fitting: misfit {float(value):.2f} per cell")
    slices, correlation = compare(truth, guess, survey)
    slices = multihost_utils.process_allgather(slices, tiled=True)
    if first:
        draw(slices, options.output)
        print(f"The initial densities correlate by {float(correlation):.2f}. Wrote {options.output}.")


def draw(slices: list[np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    titles, limit = ("The survey today", "True initial conditions", "Reconstructed"), 3 * slices[1].std()
    for axes, title, values in zip(figure.subplots(1, 3), titles, slices):
        box = (0, CELL * len(values)) * 2
        image = axes.imshow(values.T, origin="lower", extent=box, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set(title=title, xlabel="Mpc/h")
    figure.colorbar(image, label="density contrast, scaled to today")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(parse())
