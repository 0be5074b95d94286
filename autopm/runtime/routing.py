"""Reads and writes of single elements on other devices, in rounds of fixed capacity.

Each message is ranked among those for its owner, and each round an `all_to_all` carries as many for
each owner as fit. Memory stays that of the messages however they are spread: a crowded owner costs
more rounds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.combine import everywhere_max, gather, scatter
from planner.sharding.mesh import Axes, ProcessMesh

NOWHERE = -1
# Capacity beyond an even share, so that evenly spread messages need one round.
SLACK = 1.125
# A function like `ranks_by_sorting`.
Ranker = Callable[[Array, int], Sequence[Array]]


def rounds_for(count: Array, capacity: int, mesh: ProcessMesh) -> Array:
    return lax.div(everywhere_max(count, mesh) + (capacity - 1), count.dtype.type(capacity))


# These are jitted so that regions of one size trace and lower them once.


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def fetch(
    mesh: ProcessMesh, axes: Axes, rank: Ranker, owners: Array, offsets: Array, blocks: list[Array]
) -> Array:
    return Router(mesh, axes, owners.ravel(), offsets.ravel(), rank).fetch([block.ravel() for block in blocks])


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def deliver(
    mesh: ProcessMesh,
    axes: Axes,
    rank: Ranker,
    how: str,
    owners: Array,
    offsets: Array,
    block: Array,
    values: Array,
) -> Array:
    return Router(mesh, axes, owners.ravel(), offsets.ravel(), rank).deliver(block.ravel(), values.ravel(), how)


class Router:
    """Message i is for element `offsets[i]` of device `owners[i]` along `axes`; past the last device, for none."""

    def __init__(self, mesh: ProcessMesh, axes: Axes, owners: Array, offsets: Array, rank: Ranker) -> None:
        self._mesh, self._axes, self._offsets = mesh, axes, offsets
        self._parts, count = mesh.parts(axes), len(owners)
        self._capacity = min(count, int(SLACK * count / self._parts) + 8)
        self._owners = owners
        self._ranks, crowd = rank(self._owners, self._parts)
        self._rounds = rounds_for(crowd, self._capacity, mesh)

    def _swap(self, parcels: Array) -> Array:
        """The first dimension runs over owners, then slots. One axis at a time, a device has few partners."""
        shape = parcels.shape
        parcels = parcels.reshape(*(self._mesh.shape[axis] for axis in self._axes), -1)
        for dim, name in enumerate(self._mesh.names(self._axes)):
            parcels = lax.all_to_all(parcels, name, dim, dim, tiled=True)
        return parcels.reshape(shape)

    def _send(self, values: Array, slots: Array, fill: Any) -> Array:
        return self._swap(
            scatter(jnp.full(self._parts * self._capacity, fill, values.dtype), slots, values, "set")
        )

    def _each_round(self, step: Callable[[Any, Array, Array], Any], state: Any) -> Any:
        def body(index: Array, state: Any) -> Any:
            place = self._ranks - index * np.int32(self._capacity)
            due = (place >= 0) & (place < self._capacity) & (self._owners < self._parts)
            slots = lax.select(due, self._owners * np.int32(self._capacity) + place, lax.full_like(place, NOWHERE))
            return step(state, slots, self._send(self._offsets, slots, NOWHERE))

        return lax.fori_loop(np.int32(0), self._rounds, body, state)

    def fetch(self, blocks: Sequence[Array]) -> Array:
        """What these flat blocks of one type hold at the messages' places: a column for each."""

        def step(found: Array, slots: Array, asked: Array) -> Array:
            answers = self._swap(jnp.stack([gather(block, asked) for block in blocks], -1))
            numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
            mine = lax.gather(answers, slots[:, None], numbers, (1, len(blocks)), mode="promise_in_bounds")
            return jnp.where((slots != NOWHERE)[:, None], mine, found)

        return self._each_round(step, jnp.zeros((len(self._offsets), len(blocks)), blocks[0].dtype))

    def deliver(self, block: Array, values: Array, how: str) -> Array:
        def step(block: Array, slots: Array, asked: Array) -> Array:
            return scatter(block, asked, self._send(values, slots, 0), how)

        return self._each_round(step, block)


def ranks_by_sorting(owners: Array, parts: int) -> tuple[Array, Array]:
    """How many earlier messages share each one's owner, and the most that an owner below `parts` has."""
    serial = lax.iota(np.int32, len(owners))
    ordered, order = lax.sort((owners, serial), num_keys=1)
    starts = jnp.searchsorted(ordered, lax.iota(np.int32, parts + 1), method="scan_unrolled").astype(np.int32)
    return scatter(jnp.zeros_like(serial), order, serial - gather(starts, ordered), "set"), jnp.diff(starts).max()
