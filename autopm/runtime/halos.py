"""Fills and folds halos, for paints and reads, sliding windows and users' operators alike."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm import compat
from autopm.runtime import movement
from autopm.runtime.blocks import along, on_bits, position
from planner.comm.halo import HaloSchedule
from planner.sharding.reductions import identity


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


def margins(exchange: HaloSchedule) -> tuple[tuple[int, int], ...]:
    """The cells before and after the block along each dimension, if `fill_in_place` can fill them, or else `()`.

    It can if all devices send the same plain strips, and those cover the whole halo.
    """
    shape = exchange.layout.local_shape
    found = [(0, 0)] * len(shape)
    for dim, schedule in exchange.schedules:
        segments = [each.transfers[0].segment for each in schedule.rounds if each.is_uniform]
        is_plain = len(segments) == len(schedule.rounds) and all(x.step == x.to_step == 1 for x in segments)
        own = [x for each, x in zip(schedule.rounds, segments) if each.is_local and x.length == shape[dim]]
        if not own or not is_plain or schedule.relays or sum(x.length for x in segments) != schedule.length:
            return ()
        found[dim] = own[0].to, schedule.length - shape[dim] - own[0].to
    return tuple(found)


def fill_in_place(wide: Array, exchange: HaloSchedule) -> Array:
    """The same as `fill`, for a block that already lies between its `margins`."""
    layout, starts = exchange.layout, [before for before, _ in margins(exchange)]
    stops = np.add(starts, layout.local_shape).tolist()
    for dim, schedule in exchange.schedules:
        exchanger, block = (
            movement.Exchanger(layout.mesh, layout.axes_of(dim), dim),
            lax.slice(wide, starts, stops),
        )
        rounds = [each for each in schedule.rounds if each.transfers[0].segment.to != starts[dim]]
        # All strips are cut before any is written, or XLA would copy the block to keep the old one.
        strips = lax.optimization_barrier([exchanger.exchange(block, each) for each in rounds])
        for each, strip in zip(rounds, strips):
            starts[dim] = each.transfers[0].segment.to
            wide = lax.dynamic_update_slice(wide, strip, starts)
        starts[dim], stops[dim] = 0, schedule.length
    # XLA would fuse the last update with a reshape that follows, and then copy the block.
    return lax.optimization_barrier(wide)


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
