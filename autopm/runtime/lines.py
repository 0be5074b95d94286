"""Cumulative sums along a dimension that is split into contiguous blocks. Nothing is gathered."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from autopm.runtime.blocks import masked, on_bits, position
from autopm.runtime.combine import BINARY
from planner.sharding.layout import Layout
from planner.sharding.mesh import Axes, ProcessMesh
from planner.sharding.reductions import identity


def on_columns(
    fn: Callable[[list[Array]], Sequence[Array]], blocks: Sequence[Array], mesh: ProcessMesh, axes: Axes
) -> list[Array]:
    """Apply `fn` to columns, where a column consists of the elements at the same place in all the devices' blocks.

    An all-to-all gives each device a share of the columns, with the devices along the first dimension. A second
    one returns the results.
    """
    parts, names = mesh.parts(axes), mesh.names(axes)
    shape, size = blocks[0].shape, blocks[0].size

    def transposed(rows: Array) -> Array:
        return on_bits(lambda data: lax.all_to_all(data, names, 0, 0, tiled=True), [rows])

    if size == 1:  # Every device may as well do the only column. JAX 0.10 also fails on such an all-to-all.
        columns = fn([lax.all_gather(block.ravel(), names) for block in blocks])
        return [column[position(mesh, axes)].reshape(shape) for column in columns]
    columns = [transposed(jnp.pad(block.ravel(), (0, -size % parts)).reshape(parts, -1)) for block in blocks]
    return [transposed(column).ravel()[:size].reshape(shape) for column in fn(columns)]


def scan_block(block: Array, layout: Layout, dim: int, how: str, reverse: bool) -> Array:
    """Return the running totals within this device's block. `how` is a reduction or "logsumexp"."""
    return getattr(lax, f"cum{how}")(_ready_to_scan(block, layout, dim, how, reverse), dim, reverse)


def exclusive_scan(totals: Array, layout: Layout, dim: int, how: str, reverse: bool) -> Array:
    """Return the total of all earlier blocks, given the result of `scan_block`. The first block gets garbage."""

    def of_earlier_blocks(columns: list[Array]) -> list[Array]:
        return [jnp.roll(getattr(lax, f"cum{how}")(columns[0], 0, reverse), -1 if reverse else 1, 0)]

    last = lax.index_in_dim(_ready_to_scan(totals, layout, dim, how, reverse), 0 if reverse else -1, dim)
    return on_columns(of_earlier_blocks, [last], layout.mesh, layout.axes_of(dim))[0]


def with_prefix(totals: Array, prefix: Array, layout: Layout, dim: int, how: str, reverse: bool) -> Array:
    """Return the global running totals, given the results of `scan_block` and `exclusive_scan`."""
    mesh, axes = layout.mesh, layout.axes_of(dim)
    merge = jnp.logaddexp if how == "logsumexp" else BINARY[how]
    is_first = position(mesh, axes) == (mesh.parts(axes) - 1 if reverse else 0)
    return jnp.where(is_first, totals, merge(jnp.broadcast_to(prefix, totals.shape), totals))


def _ready_to_scan(block: Array, layout: Layout, dim: int, how: str, reverse: bool) -> Array:
    """Mask the padding for a reverse scan. In a forward scan the padding comes last, so it affects no element."""
    if not reverse:
        return block
    return masked(block, layout, [dim], identity("max" if how == "logsumexp" else how, block.dtype))
