"""Fills and folds halos, for paints and reads, sliding windows and users' operators alike."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.runtime import movement
from autopm.runtime.blocks import along, on_bits, position
from autopm.runtime.combine import identity
from planner.comm.halo import HaloSchedule


def fill(block: Array, exchange: HaloSchedule, how: str) -> Array:
    """Return the block with its halo. Places that stand for no cell hold the identity of the reduction `how`."""
    layout = exchange.layout

    def widen(data: Array, outside: Array | None = None) -> Array:
        outside = jnp.zeros((), data.dtype) if outside is None else outside
        for dim, schedule in exchange.schedules:
            data = movement.move([data], outside, dim, schedule, layout.mesh, layout.axes_of(dim))
        return data

    # Zeros are made inside `widen`, so that random keys, which have no identity, can have a halo too.
    return on_bits(widen, [block] if how == "sum" else [block, jnp.asarray(identity(how, block.dtype))])


def fold(wide: Array, exchange: HaloSchedule, how: str) -> Array:
    """Return the block, with each cell of the halo combined into the cell that it stands for."""
    layout = exchange.layout
    for dim, schedule in reversed(exchange.schedules):
        wide = movement.fold(wide, how, dim, schedule, layout.mesh, layout.axes_of(dim))
    return wide


def holds_a_cell(exchange: HaloSchedule) -> Array:
    """Return a mask that is true where `fill` puts a cell. It broadcasts against the wide block."""
    layout, masks = exchange.layout, []
    for dim, schedule in exchange.schedules:
        dtype = np.dtype(np.int32 if schedule.parts * schedule.pitch + schedule.length < 2**31 else np.int64)
        with compat.keeping([dtype]):
            device = position(layout.mesh, layout.axes_of(dim)).astype(dtype)
            places = device * schedule.pitch + lax.iota(dtype, schedule.length)
            covered = [
                (places >= to) & (places < to + length * step) & ((places - to) % step == 0)
                for _, _, to, length, _, step in schedule.segments
            ]
        masks.append(along(functools.reduce(jnp.logical_or, covered), dim, len(layout.shape)))
    return functools.reduce(jnp.logical_and, masks, jnp.asarray(True))
