"""Moves the rows of arrays to other places, on any device. Every device keeps its number of rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.compat import INLINED
from autopm.runtime import strays
from autopm.runtime.blocks import is_key, position, real_elements
from autopm.runtime.combine import gather, scatter
from autopm.runtime.lines import on_columns
from autopm.runtime.routing import Ranker
from autopm.runtime.runs import as_bits, from_bits, rows_at, with_rows
from planner.comm.rounds import StrayRounds
from planner.sharding.layout import NOWHERE, Layout, index_type
from planner.sharding.mesh import Axes

State = TypeVar("State")
# Converting these to bits would only cost a copy.
_MOVED_AS_THEY_ARE = (np.float32, np.float64, np.int32, np.int64)


class Places(NamedTuple):
    """Where each of a device's rows goes. Both arrays have the local shape of the rows' layout.

    Attributes:
        devices: The number of the device, among those between which the rows are split.
        offsets: The position along the last dimension of that device's block.
    """

    devices: Array
    offsets: Array


def places_of_numbers(numbers: Array, layout: Layout, axes: Axes) -> Places:
    """The places of the rows that have these global indices along the last dimension."""
    mesh, factors = layout.mesh, layout.factors[-1]
    devices = offsets = jnp.zeros_like(numbers)
    for factor in factors:
        digit = lax.rem(lax.div(numbers, _like(factor.stride, numbers)), _like(factor.size, numbers))
        block = lax.div(digit, _like(factor.block, numbers))
        offsets = offsets * factor.block + digit - block * factor.block
        for axis in reversed(factor.axes):
            size = _like(mesh.shape[axis], numbers)
            devices += lax.rem(block, size) * mesh.parts(axes[axes.index(axis) + 1 :])
            block = lax.div(block, size)
    return Places(devices, offsets)


def places_by_key(keys: Array, count: int, layout: Layout, axes: Axes, rank: Ranker) -> Places:
    """The places that put the rows in the order of their keys, which are below `count`, device after device.

    A row's rank is the number of rows with a smaller key, or with the same key and an earlier place.
    """
    mesh, index = layout.mesh, index_type(layout.shape[-1])
    members = math.prod(layout.local_shape[:-1])
    keys = keys.reshape(members, -1) + count * lax.iota(np.int32, members)[:, None]
    if (is_real := real_elements(layout)) is not None:
        keys = jnp.where(is_real, keys.reshape(layout.local_shape), members * count)
    keys = keys.ravel()
    earlier_here, _ = rank(keys, members * count)
    totals = scatter(jnp.zeros(members * count, index), keys, jnp.ones(len(keys), index), "sum")
    earlier = jnp.zeros_like(totals)
    if axes:
        (earlier,) = on_columns(lambda columns: [_before(columns[0], 0)], [totals], mesh, axes)
        totals = lax.psum(totals, mesh.names(axes))
    starts = _before(totals.reshape(members, count), 1).ravel() + earlier
    ranks = gather(starts, jnp.minimum(keys, len(starts) - 1)) + earlier_here
    return _places_of_ranks(ranks.reshape(layout.local_shape), layout, axes)


def _before(counts: Array, dim: int) -> Array:
    return lax.cumsum(counts, dim) - counts


def _like(value: int, array: Array) -> np.ndarray:
    return np.asarray(value, array.dtype)


def _places_of_ranks(ranks: Array, layout: Layout, axes: Axes) -> Places:
    """The first ranks fill the first device, and so on. Padding is skipped."""
    mesh, factors = layout.mesh, layout.factors[-1]
    if not layout.is_padded(len(layout.shape) - 1):
        rows = _like(layout.local_shape[-1], ranks)
        return Places(lax.div(ranks, rows), lax.rem(ranks, rows))
    coordinates = dict(zip(axes, np.indices([mesh.shape[axis] for axis in axes]).reshape(len(axes), -1)))
    # For each digit and each device, how many of the digit's values there are not padding.
    sizes = np.zeros((len(factors), mesh.parts(axes)), ranks.dtype)
    for own, factor in zip(sizes, factors):
        block = np.zeros_like(own)
        for axis in factor.axes:
            block = block * mesh.shape[axis] + coordinates[axis]
        own[:] = np.clip(factor.size - block * factor.block, 0, factor.block)
    starts = (np.cumsum(sizes.prod(0)) - sizes.prod(0)).astype(ranks.dtype)
    devices = jnp.searchsorted(starts[1:], ranks, side="right", method="scan_unrolled").astype(ranks.dtype)
    left, offsets, stride = ranks - jnp.asarray(starts)[devices], jnp.zeros_like(ranks), 1
    for own, factor in zip(np.maximum(sizes, 1)[::-1], factors[::-1]):
        size = jnp.asarray(own)[devices]
        left, offsets, stride = lax.div(left, size), offsets + lax.rem(left, size) * stride, stride * factor.block
    return Places(devices, offsets)


def changed_if(is_needed: Array, change: Callable[[State], State], state: State) -> State:
    """Like `lax.cond`, but in place: it is a loop of one iteration or none. A `cond` would copy the state."""

    def once(loop: tuple[Array, State]) -> tuple[Array, State]:
        return jnp.zeros((), bool), change(loop[1])

    return lax.while_loop(lambda loop: loop[0], once, (is_needed, state))[1]


class Moves(NamedTuple):
    """Says where each row of a device's block goes.

    Attributes:
        sources: For each place, the row that goes there from this same device, if there is one.
        offsets: For each row, its place on the device that it goes to.
        route: Which rows go to which other device. `None` if the rows are not split.
    """

    sources: Array
    offsets: Array | None
    route: strays.Route | None


def moves_to(places: Places, layout: Layout, rounds: StrayRounds, lister: strays.Lister, dtype: np.dtype) -> Moves:
    """Works out the moves. `dtype` is that of the destinations, which the `lister` takes."""
    rows, index = layout.local_size, index_type(layout.local_size)
    first_of_member = layout.local_shape[-1] * lax.iota(index, rows // layout.local_shape[-1])
    offsets = places.offsets.astype(index) + first_of_member.reshape(*layout.local_shape[:-1], 1)
    leaves = places.devices != position(layout.mesh, rounds.axes)
    if (is_real := real_elements(layout)) is not None:
        offsets, leaves = jnp.where(is_real, offsets, NOWHERE), leaves & is_real
    staying = jnp.where(leaves, NOWHERE, offsets).ravel()
    sources = with_rows(jnp.zeros(rows, index), staying, lax.iota(index, rows))
    if not rounds.axes:
        return Moves(sources, None, None)
    destinations = jnp.where(leaves, places.devices + 1, 0).astype(dtype).ravel()
    return Moves(sources, offsets.ravel(), strays.route(destinations, rounds, index, lister))


@functools.partial(jax.jit, static_argnums=2, inline=INLINED)
def moved(arrays: list[Array], moves: Moves, rounds: StrayRounds) -> list[Array]:
    """Moves the rows of arrays whose first dimensions number the rows."""
    sources, offsets, route = moves
    tables = [_as_table(array, len(sources)) for array in arrays]

    def one_round(this_round: strays.Round, results: list[Array]) -> list[Array]:
        assert route and offsets is not None
        slots = lax.iota(offsets.dtype, rounds.group_size)
        leaving = rows_at(route.order, (this_round.begins[:, None] + slots).ravel())
        places, *arrived = _sent([rows_at(table, leaving) for table in (offsets[:, None], *tables)], this_round)
        places = jnp.where((slots < this_round.arrived[:, None]).ravel(), places[:, 0], NOWHERE)
        return [with_rows(table, places, rows) for table, rows in zip(results, arrived)]

    results = [rows_at(table, sources) for table in tables]
    if route:
        results = strays.for_each_round(route, rounds, one_round, results)
    return list(map(_from_table, results, arrays))


def _sent(tables: Sequence[Array], this_round: strays.Round) -> list[Array]:
    """Sends tables with a row for each slot. Those whose elements have the same size go in one message."""
    arrived = list(tables)
    for dtype in dict.fromkeys(map(_carrier, tables)):
        own = [i for i, table in enumerate(tables) if _carrier(table) == dtype]
        message = jnp.concatenate([_viewed(tables[i], dtype) for i in own], 1)
        parts = jnp.split(this_round.send(message[None])[0], np.cumsum([tables[i].shape[1] for i in own])[:-1], 1)
        for i, part in zip(own, parts):
            arrived[i] = _viewed(part, tables[i].dtype)
    return arrived


def _viewed(table: Array, dtype: np.dtype) -> Array:
    return table if table.dtype == dtype else lax.bitcast_convert_type(table, dtype)


def _carrier(table: Array) -> np.dtype:
    return np.dtype(np.uint32) if table.dtype.itemsize == 4 else table.dtype


def _as_table(array: Array, rows: int) -> Array:
    """The array with one row for each particle, in a type of which XLA moves every bit, and moves it quickly."""
    if is_key(array.dtype):
        return jax.random.key_data(array).reshape(rows, -1)
    return (array if array.dtype in _MOVED_AS_THEY_ARE else as_bits(array)).reshape(rows, -1)


def _from_table(table: Array, like: Array) -> Array:
    if is_key(like.dtype):
        return jax.random.wrap_key_data(table.reshape(*like.shape, -1), impl=jax.random.key_impl(like))
    parts = [2] * jnp.issubdtype(like.dtype, jnp.complexfloating)
    return from_bits(table.reshape(*like.shape, *parts), like.dtype)
