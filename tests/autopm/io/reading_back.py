"""Reads what `store` has written with each format's own library."""

from pathlib import Path

import h5py
import numpy as np
import zarr


def load(path):
    """A nested dict of NumPy arrays, or one array."""

    def contents(node):
        return node[...] if hasattr(node, "shape") else {name: contents(node[name]) for name in node}

    if Path(path).suffix == ".npy":
        return np.load(path)
    if Path(path).suffix == ".zarr":
        return contents(zarr.open(Path(path), mode="r"))
    with h5py.File(path) as file:
        return contents(file)


def load_one(path):
    """The array of a file in which it was stored without a name."""
    found = load(path)
    return found["data"] if Path(path).suffix == ".h5" else found
