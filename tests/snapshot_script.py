"""What each task of a job that goes from a snapshot to a catalogue runs: `python -m tests.snapshot_script`.

It reads `ic.*.h5` and writes to `first/out`. With the arguments `PROCESS SHARE` it then writes to `second/out`,
and that process kills itself when it has done that share of its operations on files.
"""

import contextlib
import itertools
import json
import math
import os
import signal
import sys
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp

import autopm
from autopm.driver import placement
from autopm.io import writing

FILES, CELLS, STEPS = 16, 16, 3


def evolve(files):
    state = jax.tree.map(lambda *parts: jnp.concatenate(parts), *files)

    def step(state, i):
        cells = tuple(jnp.floor(state["pos"]).astype(int).T)
        density = jnp.zeros((CELLS,) * 3).at[cells].add(1.0)
        force = jnp.stack([(jnp.roll(density, -1, a) - jnp.roll(density, 1, a))[cells] for a in range(3)], -1)
        velocity = state["vel"] + 0.01 * force
        state = {"pos": (state["pos"] + velocity) % CELLS, "vel": velocity, "id": state["id"]}
        parts = [f"out/snap-{{step:03d}}.{part}.h5" for part in range(3)]
        targets = [parts, "out/grid-{step}.zarr"]
        autopm.store([{"PartType1": state, "step": i}, {"density": density}], targets, fields={"step": i})
        return state, density[cells]

    state, densities = jax.lax.scan(step, state, jnp.arange(STEPS))
    is_dense = densities[-1] > 2
    order = jnp.argsort(~is_dense, stable=True)
    return {"pos": state["pos"][order], "id": state["id"][order]}, is_dense.sum()


def snapshot():
    return [dict(h5py.File(f"ic.{i}.h5")) for i in range(FILES)]


def write_all(run, files):
    catalogue, count = run(files)
    autopm.store(catalogue, "out/catalogue.h5", rows=count)
    return catalogue


class Counting:
    read = 0

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def __getitem__(self, index):
        Counting.read += (block := self.data[index]).size
        return block


def errors_if_one_process_fails(mesh, ids):
    """Only the second process fails, first outside a traced function and then inside."""

    @contextlib.contextmanager
    def dataset():
        if jax.process_index():
            raise OSError("The second disk is full.")
        with h5py.File("ids.h5", "a") as file:
            yield file.require_dataset("id", ids.shape, ids.dtype)

    def store(ids):
        autopm.store([ids, ids], ["out/catalogue.h5", dataset])

    for call in (store, autopm.parallelize(store, mesh)):
        try:
            call(ids)
        except (OSError, jax.errors.JaxRuntimeError) as error:
            yield str(error)


def main(victim=None, share=None):
    mesh, operations, written, fatal = autopm.cluster_mesh(), itertools.count(), [], None
    run, files = autopm.parallelize(evolve, mesh, uneven="pad"), jax.tree.map(Counting, snapshot())

    def on_event(event, args):
        is_operation = event.startswith(("open", "os.")) and args and f"{os.sep}out{os.sep}" in str(args[0])
        if is_operation and next(operations) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def pieces(shares, block, original=writing._pieces):
        written.append(math.prod(block.shape))
        return original(shares, block)

    sys.addaudithook(on_event)
    placement.SMALL_FILE = 0  # Files as short as these are also read whole, for the processes to compare them.
    writing._pieces = pieces
    with contextlib.chdir("first"):
        catalogue, count = write_all(run, files), next(operations)
        seen = {"read": Counting.read, "largest_block": max(written)}
        seen["held"] = sum(len(shard.data) for shard in catalogue["pos"].addressable_shards)
        seen["errors"] = list(errors_if_one_process_fails(mesh, catalogue["id"]))
    Path(f"seen-{jax.process_index()}.json").write_text(json.dumps(seen))
    if victim is not None:
        operations, fatal = (
            itertools.count(),
            round(share * (count - 1)) if jax.process_index() == victim else None,
        )
        with contextlib.chdir("second"):
            write_all(run, files)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
