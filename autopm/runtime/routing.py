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

from autopm.runtime.blocks import on_bits
from autopm.runtime.combine import everywhere_max, gather, scatter
from planner.comm.parcels import even_share, hops, rungs
from planner.sharding.mesh import Axes, ProcessMesh

NOWHERE = -1
# A function like `ranks_by_sorting`.
Ranker = Callable[[Array, int], Sequence[Array]]


def rounds_for(count: Array, capacity: Any) -> Array:
    return jnp.where(count > 0, lax.div(count - 1, np.asarray(capacity, count.dtype)) + 1, 0)


def swapped(parcels: Array, mesh: ProcessMesh, axes: Axes) -> Array:
    """The first dimension runs over the devices along `axes`: each gets its parcel from all."""
    shape, steps = parcels.shape, hops(mesh, axes)
    parcels = parcels.reshape(*map(mesh.parts, steps), -1)
    for dim, own in enumerate(steps):
        parcels = lax.all_to_all(parcels, mesh.names(own), dim, dim, tiled=True)
    return parcels.reshape(shape)


def swaps(mesh: ProcessMesh, axes: Axes, capacity: int) -> list[Callable[[Array], Array]]:
    """Ways to send parcels of `capacity` slots, each for emptier ones than the last."""
    parts = mesh.parts(axes)

    def swap(size: int, parcels: Array) -> Array:
        apart = parcels.reshape(parts, capacity, -1)
        come = swapped(lax.slice_in_dim(apart, 0, size, axis=1), mesh, axes)
        whole = come if size == capacity else lax.dynamic_update_slice_in_dim(apart, come, 0, 1)
        return whole.reshape(parcels.shape)

    return [functools.partial(swap, size) for size in rungs(capacity, parts)]


def smallest_swap(filled: Array, capacity: int, parts: int) -> Array:
    """The number of the last of the `swaps` that carries so many slots."""
    return (filled <= np.array(rungs(capacity, parts)[1:], filled.dtype)).sum(dtype=np.int32)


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
        self._owners, self._offsets, self._parts = owners, offsets, mesh.parts(axes)
        self._capacity = even_share(len(owners), self._parts)
        self._swaps = swaps(mesh, axes, self._capacity)
        self._ranks, crowd = rank(self._owners, self._parts)
        self._crowd = everywhere_max(crowd, mesh)

    def _packed(self, values: Array, slots: Array, fill: Any) -> Array:
        return scatter(jnp.full(self._parts * self._capacity, fill, values.dtype), slots, values, "set")

    def _each_round(self, step: Callable[[Any, Array, Array, Callable[[Array], Array]], Any], state: Any) -> Any:
        def body(index: Array, state: Any) -> Any:
            place = self._ranks - (sent := index * np.int32(self._capacity))
            due = (place >= 0) & (place < self._capacity) & (self._owners < self._parts)
            slots = lax.select(due, self._owners * np.int32(self._capacity) + place, lax.full_like(place, NOWHERE))
            way = smallest_swap(self._crowd - sent, self._capacity, self._parts)

            def swap(parcels: Array) -> Array:
                return on_bits(functools.partial(lax.switch, way, self._swaps), [parcels])

            return step(state, slots, swap(self._packed(self._offsets, slots, NOWHERE)), swap)

        return lax.fori_loop(np.int32(0), rounds_for(self._crowd, self._capacity), body, state)

    def fetch(self, blocks: Sequence[Array]) -> Array:
        """What these flat blocks of one type hold at the messages' places: a column for each."""

        def step(found: Array, slots: Array, asked: Array, swap: Callable[[Array], Array]) -> Array:
            answers = swap(jnp.stack([gather(block, asked) for block in blocks], -1))
            numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
            mine = lax.gather(answers, slots[:, None], numbers, (1, len(blocks)), mode="promise_in_bounds")
            return jnp.where((slots != NOWHERE)[:, None], mine, found)

        return self._each_round(step, jnp.zeros((len(self._offsets), len(blocks)), blocks[0].dtype))

    def deliver(self, block: Array, values: Array, how: str) -> Array:
        def step(block: Array, slots: Array, asked: Array, swap: Callable[[Array], Array]) -> Array:
            return scatter(block, asked, swap(self._packed(values, slots, 0)), how)

        return self._each_round(step, block)


def ranks_by_sorting(owners: Array, parts: int) -> tuple[Array, Array]:
    """How many earlier messages share each one's owner, and the most that an owner below `parts` has."""
    serial = lax.iota(np.int32, len(owners))
    ordered, order = lax.sort((owners, serial), num_keys=1)
    starts = jnp.searchsorted(ordered, lax.iota(np.int32, parts + 1), method="scan_unrolled").astype(np.int32)
    return scatter(jnp.zeros_like(serial), order, serial - gather(starts, ordered), "set"), jnp.diff(starts).max()
