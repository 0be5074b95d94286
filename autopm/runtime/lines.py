"""Scans and sorts along a dimension that is cut into contiguous blocks. No device holds more than a block."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import along, global_index, is_real, on_bits, position
from planner.comm.exchanges import shear_phases
from planner.sharding.layout import Layout
from planner.sharding.mesh import Axes, ProcessMesh


def across_devices(
    fn: Callable[[list[Array]], Sequence[Array]], blocks: Sequence[Array], mesh: ProcessMesh, axes: Axes
) -> list[Array]:
    """Applies `fn` to columns: a column has the element at one place of every device's block, in order."""
    parts, names = mesh.parts(axes), mesh.names(axes)
    shape, size = blocks[0].shape, blocks[0].size

    def transposed(rows: Array) -> Array:
        return on_bits(lambda data: lax.all_to_all(data, names, 0, 0, tiled=True), [rows])

    if size == 1:  # all devices may as well do the one column, and JAX 0.10 fails on its all-to-all
        columns = fn([lax.all_gather(block.ravel(), names) for block in blocks])
        return [column[position(mesh, axes)].reshape(shape) for column in columns]
    columns = [transposed(jnp.pad(block.ravel(), (0, -size % parts)).reshape(parts, -1)) for block in blocks]
    return [transposed(column).ravel()[:size].reshape(shape) for column in fn(columns)]


def scanned(
    block: Array,
    layout: Layout,
    dim: int,
    reverse: bool,
    scan: Callable[[Array, int, bool], Array],
    merge: Callable[[Array, Array], Array],
) -> Array:
    """Each block is scanned by itself, then merged with the total of the blocks before it."""
    mesh, axes, local = layout.mesh, layout.axes_of(dim), scan(block, dim, reverse)
    if not axes:
        return local

    def before(totals: list[Array]) -> list[Array]:
        return [jnp.roll(scan(totals[0], 0, reverse), -1 if reverse else 1, 0)]

    (earlier,) = across_devices(before, [lax.index_in_dim(local, 0 if reverse else -1, dim)], mesh, axes)
    is_first = position(mesh, axes) == (mesh.parts(axes) - 1 if reverse else 0)
    return jnp.where(is_first, local, merge(jnp.broadcast_to(earlier, local.shape), local))


def stably_sorted(blocks: Sequence[Array], layout: Layout, dim: int, keys: int) -> list[Array]:
    """Shearsort with a block for each row: sort the rows in alternating directions, then the columns; repeat.

    Elements carry their first place as the last key, and padding carries a first key that sends it to the end.
    """
    mesh, axes, shape = layout.mesh, layout.axes_of(dim), blocks[0].shape
    device = position(mesh, axes)
    first = [~is_real(layout, dim)] if layout.is_padded(dim) else []
    last = [global_index(layout, dim)]
    if mesh.parts(axes) * shape[dim] >= 2**31:
        last = [jnp.full(shape[dim], device), lax.iota(np.uint32, shape[dim])]
    first, last = ([jnp.broadcast_to(along(k, dim, len(shape)), shape) for k in side] for side in (first, last))
    count = len(first) + keys + len(last)

    def ordered(arrays: Sequence[Array], dim: int) -> Sequence[Array]:
        return lax.sort(tuple(arrays), dim, is_stable=False, num_keys=count)

    def phase(_: Array, rows: list[Array]) -> list[Array]:
        snake = [jnp.where(device % 2 == 1, lax.rev(row, [dim]), row) for row in ordered(rows, dim)]
        return across_devices(lambda columns: ordered(columns, 0), snake, mesh, axes)

    rows = [*first, *blocks[:keys], *last, *blocks[keys:]]
    rows = list(ordered(lax.fori_loop(0, shear_phases(mesh.parts(axes)), phase, rows), dim))
    return [*rows[len(first) : len(first) + keys], *rows[count:]]
