"""Gathers and scatters on one device's blocks, without routing. `passed` is as in `ops.Indexing`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import along, digits, position
from autopm.runtime.combine import by_parts
from planner.sharding.layout import Layout, Shape
from planner.sharding.reductions import identity

Passed = Sequence[int | None]
SCATTERS = {"sum": lax.scatter_add, "prod": lax.scatter_mul, "max": lax.scatter_max, "min": lax.scatter_min}


def local_indices(indices: Sequence[Array], grid: Layout, passed: Passed) -> tuple[list[Array], Array | None]:
    """Return the indices relative to this device's block, and a mask of those inside it, or `None` if all are."""
    local, inside = [], []
    for dim, index in zip((dim for dim, row_dim in enumerate(passed) if row_dim is None), indices):
        if grid.splits_of(dim):
            offset = jnp.zeros_like(index)
            for factor, values in digits(grid, dim):
                digit = (index // factor.stride if factor.stride > 1 else index) % factor.size - values.ravel()[0]
                inside.append((digit >= 0) & (digit < factor.block))
                offset = offset * factor.block + digit
            index = offset
        local.append(index)
    return local, functools.reduce(jnp.logical_and, inside) if inside else None


def _windows(
    indices: Sequence[Array], passed: Passed, rows: Shape
) -> tuple[Array, list[int], list[int], list[int]]:
    """Return what `lax.gather` and `lax.scatter` need to know about an access.

    That is the index vectors, the dimensions of the grid that they address, the rows' window dimensions, and the
    rows' other dimensions. A passed dimension along which no index varies is a window, which XLA copies in one
    piece.
    """
    varying = {dim for index in indices for dim, size in enumerate(index.shape) if size != 1}
    windows = [row_dim for row_dim in passed if row_dim is not None and row_dim not in varying]
    points = [dim for dim in range(len(rows)) if dim not in windows]
    given, addressed, vectors = iter(indices), [], []
    for dim, row_dim in enumerate(passed):
        if row_dim not in windows:
            addressed.append(dim)
            vectors.append(
                next(given) if row_dim is None else along(lax.iota(np.int32, rows[row_dim]), row_dim, len(rows))
            )
    shape = [1 if dim in windows else size for dim, size in enumerate(rows)]
    stacked = jnp.stack([jnp.broadcast_to(vector, shape) for vector in vectors], -1)
    return stacked.reshape(*(rows[dim] for dim in points), len(vectors)), addressed, windows, points


def take(grid: Array, indices: Sequence[Array], passed: Passed, rows: Shape) -> Array:
    """Return the rows, in the local shape `rows`, that the grid has at these local indices."""
    vectors, addressed, windows, points = _windows(indices, passed, rows)
    numbers = lax.GatherDimensionNumbers(tuple(range(len(points), len(rows))), tuple(addressed), tuple(addressed))
    sizes = [1 if dim in addressed else size for dim, size in enumerate(grid.shape)]
    found = lax.gather(grid, vectors, numbers, sizes, mode="promise_in_bounds")
    return found.transpose(np.argsort([*points, *windows]))


def put(grid: Array, indices: Sequence[Array], valid: Array, values: Array, passed: Passed, how: str) -> Array:
    """Return the grid with the values that are `valid` combined into it at these local indices."""
    if grid.dtype == np.complex128 and how == "sum":
        return by_parts(lambda part, new: put(part, indices, valid, new, passed, how), grid, values)
    first = passed.index(None)
    indices = [jnp.where(valid, indices[0], grid.shape[first]), *indices[1:]]
    vectors, addressed, windows, points = _windows(indices, passed, values.shape)
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(len(points), values.ndim)), tuple(addressed), tuple(addressed)
    )
    return SCATTERS.get(how, lax.scatter)(
        grid, vectors, values.transpose([*points, *windows]), numbers, mode="drop"
    )


def counted_once(grid: Array, result: Layout) -> Array:
    """Return the grid that a put starts from.

    If the results will be all-reduced, only the first device starts from the real grid, and the others from the
    identity. Otherwise the grid would be counted once for each device.
    """
    if not result.partial:
        return grid
    return jnp.where(position(result.mesh, result.partial) == 0, grid, identity(result.reduction, grid.dtype))
