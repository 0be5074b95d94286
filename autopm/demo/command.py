"""The command `autopm demo`: runs the simulation on all devices, compares it with one device, and draws it."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from autopm.api.parallel import parallelize
from autopm.cluster import jobs
from autopm.demo import simulation
from autopm.driver.executable import held_bytes

# Above this grid size the run on one device is skipped, since it would take too long or not fit in memory.
LARGEST_COMPARED = 256
FORMATS = (".png", ".jpg", ".pdf", ".svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=_between(8, 2**15), default=128, help="cells and particles per side (128)")
    parser.add_argument("--steps", type=_between(1, 10**5), default=10, help="N-body steps (10)")
    parser.add_argument("--seed", type=_between(0, 2**31 - 1), default=0, help="the random seed (0)")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("cosmic-web.png"), help="the picture (cosmic-web.png)"
    )
    several = parser.add_argument_group("several processes", "Under Slurm and mpirun these are not needed.")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's host, and a free port")
    several.add_argument("--processes", type=_between(1, 2**20), help="how many there are")
    several.add_argument("--process-id", type=_between(0, 2**20), help="which one this is, from 0")


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return int(text)

    return integer


def run(options: argparse.Namespace) -> int:
    try:
        _check_output(options.output)
        jobs.join(options.coordinator, options.processes, options.process_id)
    except ValueError as error:
        print(f"autopm demo: {error}", file=sys.stderr)
        return 2
    _demonstrate(options.n, options.steps, options.seed, options.output)
    return 0


def _check_output(path: Path) -> None:
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise ValueError(f"--output names a file that ends in one of {', '.join(FORMATS)}, not {str(path)!r}.")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"Cannot write {str(path)!r}. Give --output a place in a folder that you can write to.")


def _demonstrate(n: int, steps: int, seed: int, output: Path) -> None:
    is_first_process, devices, universe = jax.process_index() == 0, jax.device_count(), simulation.Universe()
    console = Console(quiet=not is_first_process, markup=False, highlight=False, emoji=False, soft_wrap=True)
    progress = Progress(
        "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=console
    )
    args = jax.random.key(seed), universe

    def report(done: Any) -> None:
        progress.update(progress.task_ids[-1], completed=int(done))

    def simulate(key: jax.Array, universe: simulation.Universe) -> dict[str, jax.Array]:
        return simulation.simulate(key, universe, n, steps, report)

    def measured(label: str, function: Any) -> tuple[dict[str, jax.Array], str]:
        task = progress.add_task(f"{label}: compiling", total=steps)
        compiled = function.lower(*args).compile()
        progress.update(task, description=label)
        start = time.perf_counter()
        results = jax.block_until_ready(compiled(*args))
        seconds = time.perf_counter() - start
        jax.effects_barrier()
        progress.update(task, completed=steps)
        return results, f"{seconds:.1f} s, {held_bytes(compiled) / 2**20:,.1f} MiB"

    label = f"{devices} {jax.default_backend().upper()} device{'s' * (devices > 1)}"
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    console.print(f"{n}³ particles in a box of {universe.box:g} Mpc/h, {steps} steps, on {label}{hosts}.\n")
    parallel = parallelize(simulate, jax.NamedSharding(jobs.cluster_mesh(), jax.P("x", "y")))
    if is_first_process:
        console.print(f"{parallel.plan(*args)}\n")
    with progress:
        results, cost = measured(label, parallel)
        summary = {label: f"{cost} on each"}
        wanted = {name: array for name, array in results.items() if name != "density" or n <= LARGEST_COMPARED}
        whole = multihost_utils.process_allgather(wanted, tiled=True)
        if is_first_process and n <= LARGEST_COMPARED:
            single, summary["One device, plain jit"] = measured("one device", jax.jit(simulate))
            expected = np.asarray(single["density"])
            difference = np.linalg.norm(whole["density"] - expected) / np.linalg.norm(expected)
            summary["Difference from one device"] = f"{difference:.1e} of the density, rms"
    if is_first_process:
        from autopm.demo import picture

        picture.save(output, whole, picture.painted_layout(parallel.plan(*args)), universe.box)
        summary["Mass"] = f"{whole['mean']:.6f} of what it was"
        summary["Largest scales"] = f"{whole['power'][0] / whole['linear_power'][0]:.3f} of linear theory's power"
        summary["Picture"] = str(output)
        summary["The simulation's source"] = simulation.__file__
        console.print("".join(f"\n{name:<28}{value}" for name, value in summary.items()))
    # The others wait for the first process to draw, since JAX aborts a process that ends long after the rest.
    multihost_utils.sync_global_devices("autopm demo")
