"""`store`, which writes sharded arrays to files one block at a time."""

from __future__ import annotations

from typing import Any

import jax

from autopm import compat
from autopm.frontend.specs import caller
from autopm.io import eager, requests, traced


def store(arrays: Any, targets: Any, *, regions: Any = None, rows: Any = None, fields: Any = None) -> None:
    """Writes sharded arrays to files, as in `store({"position": x, "velocity": v}, "snap.h5")`.

    Each block is written once, by a process that holds it, and every process that holds blocks must make the call.
    A path gets its new contents only when all the arrays are completely written. An error in one process is raised
    in all of them.

    It also works inside a traced function and its loops, where it writes each time that the program reaches it:
    `store(x, "snap-{step:03d}.h5", fields={"step": i})`. The numbers in the last three arguments may be traced.

    Args:
        arrays: An array, or a pytree of arrays.
        targets: One target for all of `arrays`, or a pytree with a target for each array or subtree. A path that
            ends in `.h5`, `.hdf5` or `.zarr` takes a pytree, as groups and datasets, and one that ends in `.npy`
            takes one array. A dataset or memory map is written in place. So is one that a function opens, by
            returning a context manager. With a list of targets in place of one, the rows are dealt to them.
        regions: The part of an existing target to write, as a tuple of integers and slices. So
            `store(x, target, regions=(i,))` means `target[i] = x`. It may be a pytree with one for each array.
        rows: The number of valid rows at the start of a padded catalogue. Only those are written. It may be a
            pytree with one for each array or subtree.
        fields: Values for the braces in the paths, as for `str.format`.
    """
    request, values, numbers = requests.parse(arrays, targets, regions, rows, fields, caller())
    if not request.entries:
        return
    if compat.is_tracing() or any(isinstance(each, jax.core.Tracer) for each in (*values, *numbers)):
        traced.store(request, values, numbers)
    else:
        eager.store(request, values, numbers)
