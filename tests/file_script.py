"""What each task of a job with files runs, in a folder that has the catalogues: `python -m tests.file_script`."""

import contextlib
import json
import time
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import zarr

import autopm
from autopm.cluster import agreement

SHAPE = (64, 64, 64)


class Counting:
    def __init__(self, data):
        self.data, self.shape, self.dtype, self.read = data, data.shape, data.dtype, 0

    def __getitem__(self, index):
        self.read += (block := self.data[index]).size
        return block


def paint(pos):
    return jnp.zeros(SHAPE).at[tuple(pos.astype(jnp.int32).T)].add(pos[:, 0])


@contextlib.contextmanager
def dataset():
    with h5py.File("grid.h5", "a") as file:
        yield file.require_dataset("grid", SHAPE, float, chunks=(24, 24, 24), compression="gzip")


def refusal(*args):
    try:
        autopm.store(*args)
    except (OSError, ValueError, RuntimeError) as error:
        return str(error)
    return None


if __name__ == "__main__":
    mesh = autopm.cluster_mesh()
    me, run, seen = jax.process_index(), autopm.parallelize(paint, mesh), {"shares": []}
    sources = (
        np.load("points.npy", mmap_mode="r"),
        h5py.File("points.h5")["points"],
        zarr.open_array("points.zarr"),
    )
    for source, target in zip(map(Counting, sources), ("grid.npy", dataset, zarr.open_array("grid.zarr"))):
        autopm.store(grid := run(source), target)
        seen["shares"].append(source.read / np.prod(source.shape))
    seen["rows"] = [[device.process_index for device in row] for row in mesh.devices]
    with h5py.File(f"open-{me}.h5", "w") as file:
        seen["open"] = refusal(grid, file.create_dataset("grid", SHAPE, float))
    misshapen = zarr.create_array(f"own-{me}.zarr", shape=SHAPE[me:], dtype=float)
    seen["shape"] = refusal([grid * 0, grid], ["grid.npy", misshapen])
    seen["map"] = refusal(grid, np.memmap(f"own-{me}", float, "w+", shape=SHAPE))
    with jax.enable_x64(False):
        try:
            autopm.parallelize(jnp.max, mesh)(np.load("ids.npy", mmap_mode="r"))
        except (OSError, ValueError) as error:
            seen["ids"] = str(error)
    agreement.DEFAULT_WAIT = 1
    time.sleep(3 * (me == 0))
    seen["late"] = refusal(grid, "late.npy")
    Path(f"seen-{me}.json").write_text(json.dumps(seen))
