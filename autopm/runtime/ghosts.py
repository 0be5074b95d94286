"""Keeps ghosts of other devices' pages behind a device's own.

`planner.comm.pages` explains pages, ghosts and directories. A set of pages is a flag for each page of the array.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import on_bits, position
from autopm.runtime.combine import gather, identity, scatter
from autopm.runtime.routing import all_to_all, rounds_for, shifted_devices, to_partners
from planner.comm.pages import Paging
from planner.sharding.layout import NOWHERE

# The direction of a message: to the device that owns its pages, or back from there.
OUT, BACK = 1, -1


class Cache(NamedTuple):
    """One device's own pages of an array, and its ghosts.

    Attributes:
        buffer: The pages, one in each row.
        directory: For each page of the whole array, its row of the buffer, which is called its slot, or -1.
        ghosts: How many ghosts there are.
    """

    buffer: Array
    directory: Array
    ghosts: Array


def empty_cache(paging: Paging, block: Array, memory: Array) -> Cache:
    """A cache without ghosts. `memory` has the buffer's shape, and contents that do not matter."""
    own = jnp.pad(block.ravel(), (0, paging.own_pages * paging.page_size - block.size))
    buffer = lax.dynamic_update_slice_in_dim(memory, own.reshape(paging.own_pages, -1), 0, 0)
    slots = lax.iota(np.int32, paging.pages) - position(paging.mesh, paging.axes) * np.int32(paging.own_pages)
    directory = jnp.where((slots >= 0) & (slots < paging.own_pages), slots, NOWHERE)
    return Cache(buffer, directory, jnp.zeros((), np.int32))


def ghost_pages(paging: Paging, cache: Cache) -> Array:
    return cache.directory >= paging.own_pages


def evicted(paging: Paging, cache: Cache, is_due: Array) -> Cache:
    """The cache without its ghosts, if that `is_due`."""
    directory = jnp.where(is_due & ghost_pages(paging, cache), NOWHERE, cache.directory)
    return Cache(cache.buffer, directory, jnp.where(is_due, 0, cache.ghosts))


def counts_by_owner(paging: Paging, pages: Array) -> Array:
    return pages.reshape(paging.devices, -1).sum(1, dtype=np.int32)


def messages_for(paging: Paging, counts: Array) -> Array:
    """How many messages these counts take: for each neighbour, and then for all other devices together."""
    neighbours = _neighbours(paging)
    messages = rounds_for(gather(counts, neighbours), paging.message)
    if paging.has_far_devices:
        most = counts.at[neighbours].set(0).max(keepdims=True)
        messages = jnp.concatenate([messages, rounds_for(most, paging.message // paging.devices)])
    return messages


def with_following(paging: Paging, cache: Cache, pages: Array, room: int) -> Array:
    """Adds up to `room` missing pages that follow these. A row that steps through a range needs them next."""
    numbers = lax.iota(np.int32, paging.pages)
    latest = lax.cummax(jnp.where(pages, numbers, NOWHERE))
    reach = room // jnp.maximum(pages.sum(dtype=np.int32), 1)
    return (latest >= 0) & (numbers - latest <= reach) & (cache.directory < 0)


class _Listed(NamedTuple):
    """A set of pages as a list.

    Attributes:
        ranks: For each page of the array, how many pages of the set come before it.
        pages: The numbers of the set's pages, in order.
    """

    ranks: Array
    pages: Array


def _listed(paging: Paging, pages: Array, counts: Array) -> _Listed:
    nothing = _Listed(jnp.zeros(paging.pages, np.int32), jnp.zeros(paging.capacity, np.int32))

    def listed() -> _Listed:
        ranks = jnp.cumsum(pages, dtype=np.int32) - 1
        numbers = lax.iota(np.int32, paging.pages)
        return _Listed(ranks, scatter(nothing.pages, jnp.where(pages, ranks, NOWHERE), numbers, "set"))

    return lax.cond(counts.any(), listed, lambda: nothing)


def admit(paging: Paging, cache: Cache, pages: Array, counts: Array, messages: Array, how: str) -> Cache:
    """Gives room to a set of missing pages, which must fit.

    A table's pages are fetched. Those of a grid start as the identity of its reduction, which is `how`. `counts`
    are the set's counts by owner, and `messages` the most that any device needs for its own set.
    """
    listed, count = _listed(paging, pages, counts), counts.sum(dtype=np.int32)
    first = cache.ghosts + paging.own_pages

    def fetch(buffer: Array, ranks: Array, _: Array, asked: Array, send: Callable[[int, Array], Array]) -> Array:
        slots = jnp.where(ranks == NOWHERE, NOWHERE, first + ranks)
        return scatter(buffer, slots, send(BACK, _take_pages(buffer, asked)), "set")

    def clear(batch: Array, buffer: Array) -> Array:
        ranks = batch * paging.message + lax.iota(np.int32, paging.message)
        blank = jnp.full((paging.message, paging.page_size), identity(how, buffer.dtype))
        return scatter(buffer, jnp.where(ranks < count, first + ranks, NOWHERE), blank, "set")

    if how:
        buffer = lax.fori_loop(np.int32(0), rounds_for(count, paging.message), clear, cache.buffer)
    else:
        buffer = _exchange(paging, listed, counts, messages, fetch, cache.buffer)
    return Cache(buffer, jnp.where(pages, first + listed.ranks, cache.directory), cache.ghosts + count)


def flush(paging: Paging, cache: Cache, pages: Array, counts: Array, messages: Array, how: str) -> Cache:
    """Combines a set of a grid's ghosts into their owners' pages. They must then be evicted."""

    def deliver(
        buffer: Array, ranks: Array, own: Array, asked: Array, send: Callable[[int, Array], Array]
    ) -> Array:
        slots = jnp.where(ranks == NOWHERE, NOWHERE, gather(cache.directory, own))
        return scatter(buffer, asked, send(OUT, _take_pages(buffer, slots)), how)

    listed = _listed(paging, pages, counts)
    return cache._replace(buffer=_exchange(paging, listed, counts, messages, deliver, cache.buffer))


def _take_pages(buffer: Array, slots: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(buffer, slots[:, None], numbers, (1, buffer.shape[1]), mode="clip")


def _exchange(
    paging: Paging, listed: _Listed, counts: Array, messages: Array, body: Callable[..., Array], buffer: Array
) -> Array:
    """Calls `body` for each message, equally often on all devices.

    It gets the buffer; the rank and the number of each page of this device's message; the slot of each page that
    another device's message names; and a function that sends pages either way. Unused places have `NOWHERE`.
    """
    neighbours, starts, ends = _neighbours(paging), jnp.cumsum(counts) - counts, jnp.cumsum(messages)
    places, share = lax.iota(np.int32, paging.message), max(paging.message // paging.devices, 1)
    for_far_devices = counts.at[neighbours].set(0)

    def one_message(number: Array, buffer: Array) -> Array:
        kind = (ends <= number).sum(dtype=np.int32)
        ordinal, is_far = number - gather(ends - messages, kind), kind == len(paging.shifts)
        owners = jnp.where(is_far, places // share, gather(neighbours, kind))
        within = jnp.where(is_far, ordinal * share + places % share, ordinal * paging.message + places)
        is_used = within < gather(jnp.where(is_far, for_far_devices, counts), owners)
        ranks = jnp.where(is_used, gather(starts, owners) + within, NOWHERE)
        pages, send = gather(listed.pages, ranks), functools.partial(_send, paging, kind)
        asked = send(OUT, jnp.where(is_used, pages - owners * paging.own_pages, NOWHERE))
        return body(buffer, ranks, pages, asked, send)

    return lax.fori_loop(np.int32(0), ends[-1], one_message, buffer)


def _partners(paging: Paging, direction: int) -> np.ndarray:
    """For each shift, the device to which each device sends in that direction."""
    shape = [paging.mesh.shape[axis] for axis in paging.axes]
    return np.stack([shifted_devices(shape, shift, direction) for shift in paging.shifts])


def _neighbours(paging: Paging) -> Array:
    return lax.dynamic_index_in_dim(_partners(paging, OUT), position(paging.mesh, paging.axes), 1, keepdims=False)


def _send(paging: Paging, kind: Array, direction: int, message: Array) -> Array:
    """Sends a message to neighbour number `kind` or, if there is none, in parts to all devices."""
    mesh, axes = paging.mesh, paging.axes
    branches = [
        functools.partial(to_partners, mesh=mesh, axes=axes, partners=x) for x in _partners(paging, direction)
    ]
    if paging.has_far_devices:
        branches.append(functools.partial(all_to_all, mesh=mesh, axes=axes))
    return on_bits(functools.partial(lax.switch, kind, branches), [message])
