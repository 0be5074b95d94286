"""A long simulation that survives a fault: run it again, on any mesh, and it goes on from its last checkpoint.

    python examples/long_run.py checkpoints --mesh 2 2
    srun python examples/long_run.py checkpoints --mesh 8 4 -n 1024 --launcher slurm

It needs Orbax: pip install "autopm[checkpoint]".
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from rich.progress import track

import autopm
from autopm.demo import simulation


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoints; all processes must see it")
    parser.add_argument("--mesh", type=int, nargs=2, help="devices along x and y (all along x)")
    parser.add_argument("-n", type=int, default=64, help="cells and particles a side")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--launcher", choices=("slurm", "ompi"), help="what started the processes, if several")
    parser.add_argument("--heartbeat", type=int, default=100, help="seconds until a silent process counts as dead")
    options = parser.parse_args()
    if min(options.n, options.steps, options.every, options.heartbeat) < 1:
        parser.error("-n, --steps, --every and --heartbeat must be positive")
    return options


def main(options: argparse.Namespace) -> None:
    if options.launcher:
        jax.distributed.initialize(
            cluster_detection_method=options.launcher,
            heartbeat_timeout_seconds=options.heartbeat,
            shutdown_timeout_seconds=options.heartbeat,
        )
    mesh = jax.make_mesh(tuple(options.mesh or (jax.device_count(), 1)), ("x", "y"))
    key, universe, first = jax.random.key(0), simulation.Universe(), jax.process_index() == 0
    times = np.linspace(simulation.START, 1.0, options.steps + 1).tolist()

    def initial(key: jax.Array) -> simulation.Particles:
        return simulation.initial_conditions(key, universe, options.n)

    # The new particles take the memory of the old.
    step = autopm.parallelize(simulation.step, mesh, donate_argnums=0)

    about = {"n": options.n, "steps": options.steps}
    keep = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(options.folder.resolve(), options=keep, metadata=about) as checkpoints:
        if (done := checkpoints.latest_step() or 0) == 0:
            particles = autopm.parallelize(initial, mesh)(key)
        elif (saved := checkpoints.metadata().custom_metadata) != about:
            raise SystemExit(f"{options.folder} holds a run with {saved}, not {about}. Choose another folder.")
        else:
            # Each process reads only the blocks that this mesh's plan gives it.
            shapes = jax.eval_shape(initial, key)
            shardings = step.plan(shapes, universe, times[0], times[1]).in_shardings[0]
            wanted = jax.tree.map(
                lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
            )
            particles = checkpoints.restore(done, args=ocp.args.StandardRestore(wanted))
            if first:
                print(f"Resuming after step {done} of {options.steps}.")

        for i in track(range(done, options.steps), "Stepping", disable=not first):
            # Without waiting, the bar would count the steps that are queued.
            particles = jax.block_until_ready(step(particles, universe, times[i], times[i + 1]))
            if (i + 1) % options.every == 0 or i + 1 == options.steps:
                checkpoints.save(i + 1, args=ocp.args.StandardSave(particles))


if __name__ == "__main__":
    main(parse())
