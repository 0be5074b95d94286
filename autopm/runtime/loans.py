"""Spreads the work of a crowded block, as in a zoom, by lending it to the devices that have strays for it.

A device is a *lender* if it would serve far more than its share of the rows. Each other device borrows the block
and halo of the lender for which it has most strays, its *host*, and serves those strays itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import position
from autopm.runtime.combine import BINARY, all_reduce, from_device
from autopm.runtime.metering import count_sent
from planner.comm.rounds import StrayRounds
from planner.sharding.mesh import Axes
from planner.sharding.reductions import identity

State = TypeVar("State")
# A device lends its block if it would otherwise serve more than this many times its share of the rows.
OVERLOAD = 1.25
# Serving a stray takes about as long as sending this many cells of a block.
CELLS_PER_STRAY = 16


def loans_for(counts: Array, rows: int, cells: int, rounds: StrayRounds) -> Array:
    """Decides who lends to whom, given this device's number of strays for each device, and the size of a block.

    The result has a flag for each device that lends, and then this device's host. That is the device itself if it
    borrows nothing.
    """
    mesh, me = rounds.mesh, position(rounds.mesh, rounds.axes).astype(counts.dtype)
    is_me = lax.iota(counts.dtype, rounds.devices) == me
    # Rows are counted in small batches, so that the total of all devices cannot overflow.
    batch = -(-rows * mesh.size // 2**30)
    served = jnp.where(is_me, rows - counts.sum(dtype=counts.dtype), counts) // batch
    # The mean over the other mesh axes makes all devices agree on the lenders, around which they run collectives.
    loads = lax.psum(served, mesh.names(mesh.live_axes)) // (mesh.size // rounds.devices)
    lends = loads > min(int(OVERLOAD * rows / batch), 2**31 - 1)
    # The blocks are sent one after another. That must take less time than the busiest device would need.
    lends &= lends.sum(dtype=np.float32) * (cells / CELLS_PER_STRAY / batch) <= loads.max().astype(np.float32)
    wanted = jnp.where(lends, counts, 0)
    host = jnp.where((wanted.max() > 0) & ~(lends & is_me).any(), lax.argmax(wanted, 0, counts.dtype), me)
    return jnp.append(lends.astype(counts.dtype), host)


def any_loans(loans: Array) -> Array:
    """Whether any block is lent. It is the same on all devices."""
    return loans[:-1].max() > 0


def host_position(loans: Array, rounds: StrayRounds, axes: Axes) -> Array:
    """The host's position along some mesh axes."""
    mesh, found = rounds.mesh, jnp.zeros((), np.int32)
    for axis in axes:
        digit = position(mesh, (axis,))
        if axis in rounds.axes:
            digit = loans[-1] // mesh.parts(rounds.axes[rounds.axes.index(axis) + 1 :]) % mesh.shape[axis]
        found = found * mesh.shape[axis] + digit.astype(np.int32)
    return found


def borrowed(grid: Array, loans: Array, rounds: StrayRounds) -> Array:
    """The host's block of the grid, in place of this device's own. A lender never borrows, so it keeps its own."""

    def lend(lender: Array, grid: Array) -> Array:
        _count_all_reduce(grid, rounds)
        return jnp.where(loans[-1] == lender, from_device(grid, lender, rounds.mesh, rounds.axes), grid)

    return _for_each_lender(loans, lend, grid)


def returned(grid: Array, painted: Array, how: str, loans: Array, rounds: StrayRounds) -> Array:
    """This device's block of the grid, combined with what the devices that borrowed it have `painted`."""
    me = position(rounds.mesh, rounds.axes)

    def collect(lender: Array, grid: Array) -> Array:
        _count_all_reduce(grid, rounds)
        own = jnp.where(loans[-1] == lender, painted, identity(how, grid.dtype))
        return jnp.where(me == lender, BINARY[how](grid, all_reduce(own, how, rounds.mesh, rounds.axes)), grid)

    return _for_each_lender(loans, collect, grid)


def _count_all_reduce(grid: Array, rounds: StrayRounds) -> None:
    """Around a ring, each device sends all but its own share of the block twice."""
    count_sent(2 * (grid.nbytes - grid.nbytes // rounds.devices))


def _for_each_lender(loans: Array, body: Callable[[Array, State], State], state: State) -> State:
    def next_lender(loop: tuple[Array, State]) -> tuple[Array, State]:
        lender = lax.argmax(loop[0], 0, np.int32)
        return jnp.where(lax.iota(np.int32, len(loop[0])) == lender, 0, loop[0]), body(lender, loop[1])

    return lax.while_loop(lambda loop: loop[0].max() > 0, next_lender, (loans[:-1], state))[1]
