"""Reads and writes single elements on other devices, in rounds of fixed capacity.

Each message gets a rank among the messages for the same owner. In each round, one `all_to_all` carries the next
ranks for every owner. The memory is thus proportional to the number of messages however they are spread: an owner
that gets many of them only costs more rounds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.compat import INLINED
from autopm.runtime.blocks import on_bits
from autopm.runtime.combine import gather, max_over_devices, scatter
from autopm.runtime.metering import count_sent
from planner.comm.rounds import all_to_all_axes, capacity_for, send_sizes
from planner.sharding.layout import NOWHERE
from planner.sharding.mesh import Axes, ProcessMesh

# A function that computes what `ranks_by_sorting` does.
Ranker = Callable[[Array, int], Sequence[Array]]
# A function that sends each device its slots of an array, and returns what came from them.
Sender = Callable[[Array], Array]


def rounds_for(count: Array, capacity: Any) -> Array:
    """`ceil(count / capacity)` without overflow, or 0 if the count is not positive."""
    return jnp.where(count > 0, lax.div(count - 1, np.asarray(capacity, count.dtype)) + 1, 0)


def all_to_all(buffer: Array, mesh: ProcessMesh, axes: Axes) -> Array:
    """Sends `buffer[d]` to device `d` along `axes`. Entry `d` of the result is what came from that device."""
    shape, hops = buffer.shape, all_to_all_axes(mesh, axes)
    buffer = buffer.reshape(*map(mesh.parts, hops), -1)
    for dim, own in enumerate(hops):
        count_sent(buffer.nbytes - buffer.nbytes // mesh.parts(own))
        buffer = lax.all_to_all(buffer, mesh.names(own), dim, dim, tiled=True)
    return buffer.reshape(shape)


def to_partners(buffer: Array, mesh: ProcessMesh, axes: Axes, partners: np.ndarray) -> Array:
    """Sends device `d`'s buffer to device `partners[d]`. Devices are numbered along `axes`, in that order."""
    # A ppermute numbers them with the axes in the mesh's order.
    ordered = sorted(axes)
    numbers = np.arange(len(partners)).reshape([mesh.shape[axis] for axis in ordered])
    numbers = numbers.transpose([ordered.index(axis) for axis in axes]).ravel()
    count_sent(buffer.nbytes)
    return lax.ppermute(buffer, mesh.names(ordered), list(zip(numbers.tolist(), numbers[partners].tolist())))


def shifted_devices(shape: Sequence[int], shift: Sequence[int], direction: int) -> np.ndarray:
    """For each device of a periodic mesh of this shape, the one that is `direction * shift` further on."""
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return np.roll(numbers, [-direction * each for each in shift], range(len(shape))).ravel()


def senders_by_size(mesh: ProcessMesh, axes: Axes, capacity: int) -> list[Sender]:
    """A sender for each of the `send_sizes`. It sends only that many of the `capacity` slots for each device."""
    devices = mesh.parts(axes)

    def send(size: int, buffer: Array) -> Array:
        by_device = buffer.reshape(devices, capacity, -1)
        received = all_to_all(lax.slice_in_dim(by_device, 0, size, axis=1), mesh, axes)
        whole = received if size == capacity else lax.dynamic_update_slice_in_dim(by_device, received, 0, 1)
        return whole.reshape(buffer.shape)

    return [functools.partial(send, size) for size in send_sizes(capacity, devices)]


def smallest_size(filled: Array, capacity: int, devices: int) -> Array:
    """The number of the smallest of the `send_sizes` that carries this many slots for each device."""
    return (filled <= np.array(send_sizes(capacity, devices)[1:], filled.dtype)).sum(dtype=np.int32)


def ranks_by_sorting(owners: Array, devices: int) -> tuple[Array, Array]:
    """For each message, the number of earlier ones with the same owner. Also the most that one device is sent."""
    numbers = lax.iota(np.int32, len(owners))
    ordered, order = lax.sort((owners, numbers), num_keys=1)
    starts = jnp.searchsorted(ordered, lax.iota(np.int32, devices + 1), method="scan_unrolled").astype(np.int32)
    ranks = scatter(jnp.zeros_like(numbers), order, numbers - gather(starts, ordered), "set")
    return ranks, jnp.diff(starts).max()


class Router:
    """Sends a list of messages. Message `i` is for element `offsets[i]` of device `owners[i]` along `axes`.

    An owner past the last device means that the message is not sent.
    """

    def __init__(self, mesh: ProcessMesh, axes: Axes, owners: Array, offsets: Array, rank: Ranker) -> None:
        self._owners, self._offsets, self._devices = owners, offsets, mesh.parts(axes)
        self._capacity = capacity_for(len(owners), self._devices)
        self._senders = senders_by_size(mesh, axes, self._capacity)
        self._ranks, most = rank(self._owners, self._devices)
        # All devices must run the same number of rounds.
        self._most_for_one_owner = max_over_devices(most, mesh)

    def fetch(self, blocks: Sequence[Array]) -> Array:
        """Reads flat blocks of one type. The result has a row for each message and a column for each block."""

        def body(found: Array, slots: Array, offsets: Array, send: Sender) -> Array:
            answers = send(jnp.stack([gather(block, offsets) for block in blocks], -1))
            numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
            mine = lax.gather(answers, slots[:, None], numbers, (1, len(blocks)), mode="promise_in_bounds")
            return jnp.where((slots != NOWHERE)[:, None], mine, found)

        return self._for_each_round(body, jnp.zeros((len(self._offsets), len(blocks)), blocks[0].dtype))

    def deliver(self, block: Array, values: Array, how: str) -> Array:
        """Combines each message's value into its owner's flat block, and returns this device's block."""

        def body(block: Array, slots: Array, offsets: Array, send: Sender) -> Array:
            return scatter(block, offsets, send(self._packed(values, slots, 0)), how)

        return self._for_each_round(body, block)

    def _packed(self, values: Array, slots: Array, fill: Any) -> Array:
        return scatter(jnp.full(self._devices * self._capacity, fill, values.dtype), slots, values, "set")

    def _for_each_round(self, body: Callable[[Any, Array, Array, Sender], Any], state: Any) -> Any:
        """`body` gets each message's slot in this round, or `NOWHERE`, and the offsets that have arrived."""

        def one_round(number: Array, state: Any) -> Any:
            sent = number * np.int32(self._capacity)
            rank = self._ranks - sent
            is_due = (rank >= 0) & (rank < self._capacity) & (self._owners < self._devices)
            slots = lax.select(
                is_due, self._owners * np.int32(self._capacity) + rank, lax.full_like(rank, NOWHERE)
            )
            branch = smallest_size(self._most_for_one_owner - sent, self._capacity, self._devices)

            def send(buffer: Array) -> Array:
                return on_bits(functools.partial(lax.switch, branch, self._senders), [buffer])

            return body(state, slots, send(self._packed(self._offsets, slots, NOWHERE)), send)

        return lax.fori_loop(np.int32(0), rounds_for(self._most_for_one_owner, self._capacity), one_round, state)


# These two are jitted so that regions of the same size trace and lower them only once.


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=INLINED)
def fetch(
    mesh: ProcessMesh, axes: Axes, rank: Ranker, owners: Array, offsets: Array, blocks: list[Array]
) -> Array:
    """`Router.fetch`, for arrays of any shape."""
    return Router(mesh, axes, owners.ravel(), offsets.ravel(), rank).fetch([block.ravel() for block in blocks])


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=INLINED)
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
    """`Router.deliver`, for arrays of any shape."""
    return Router(mesh, axes, owners.ravel(), offsets.ravel(), rank).deliver(block.ravel(), values.ravel(), how)
