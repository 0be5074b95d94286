"""Lists a device's strays by destination, and sends them there in rounds.

`planner.comm.rounds` explains slots, groups, and near and far rounds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.compat import INLINED
from autopm.runtime.blocks import on_bits, position
from autopm.runtime.combine import gather
from autopm.runtime.loans import loans_for
from autopm.runtime.routing import (
    all_to_all,
    rounds_for,
    senders_by_size,
    shifted_devices,
    smallest_size,
    to_partners,
)
from planner.comm.rounds import StrayRounds, send_sizes

State = TypeVar("State")
# A function that computes what `listed_by_sorting` does.
Lister = Callable[[Array, int, np.dtype], Sequence[Array]]
# The direction in which a round is sent: to the devices that serve the strays, or back from them.
OUT, BACK = 1, -1


class Route(NamedTuple):
    """Which of a device's rows go where. These are the outputs of a `StrayRoute` op.

    Attributes:
        order: The strays' row numbers, sorted by destination. Those that go index by index come last.
        starts: Where each destination's rows begin in `order`, and then where the last one's end.
        arrivals: The number of rows that will come from each device.
        maxima: The most rows that any device has for each of its neighbours, then for any other device, and then
            to serve index by index. It is the same on all devices.
        loans: Who borrows whose block, as `loans_for` gives it. `None` if no device ever does. The strays for a
            device's host are in `order`, but count neither as arrivals nor towards the maxima.
    """

    order: Array
    starts: Array
    arrivals: Array
    maxima: Array
    loans: Array | None = None


class Round(NamedTuple):
    """One round, as one device sees it. A count may be negative or exceed the group's size.

    Attributes:
        begins: For each group of slots, where its rows begin in the route's `order`.
        counts: For each group, how many rows are left to send from there on.
        arrived: For each group, how many rows its sender had left.
        send: Sends an array with an entry for each slot to the devices that serve those rows.
        send_back: Returns such an array to the devices that the rows came from.
    """

    begins: Array
    counts: Array
    arrived: Array
    send: Callable[[Array], Array]
    send_back: Callable[[Array], Array]


def listed_by_sorting(destinations: Array, kinds: int, index: np.dtype) -> tuple[Array, Array]:
    """Lists the rows with destination 1, then those with 2, and so on up to `kinds`.

    Also returns where each destination's rows begin in the list, and where the last one's end.
    """

    def sort() -> tuple[Array, Array]:
        # The type is unsigned, so destination 0 wraps around and sorts last.
        keys, order = lax.sort((destinations - 1, lax.iota(index, len(destinations))), num_keys=1)
        starts = jnp.searchsorted(keys, lax.iota(keys.dtype, kinds + 1), method="scan_unrolled")
        return order, starts.astype(index)

    def no_strays() -> tuple[Array, Array]:
        return lax.empty(destinations.shape, index), jnp.zeros(kinds + 1, index)

    return lax.cond(destinations.any(), sort, no_strays)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=INLINED)
def route(destinations: Array, rounds: StrayRounds, index: np.dtype, lister: Lister, lent_cells: int = 0) -> Route:
    """Lists the strays. One all-to-all then tells each device both what it will get and the `maxima`.

    Unless `lent_cells` is zero, a crowded block may be lent, and has that many cells.
    """
    mesh, (order, starts) = rounds.mesh, lister(destinations, rounds.devices + 1, index)
    counts = jnp.diff(starts)
    arrivals, maxima, loans = jnp.zeros(1, index), jnp.stack([counts[-1]] * 2), None
    if rounds.axes:
        by_row, neighbours = counts[:-1], _neighbours(rounds, OUT)
        if lent_cells:
            loans = loans_for(by_row, len(destinations), lent_cells, rounds)
            by_row = jnp.where(lax.iota(index, rounds.devices) == loans[-1], 0, by_row)
        most_for_others = by_row.at[neighbours].set(0).max(keepdims=True)
        maxima = jnp.concatenate([gather(by_row, neighbours), most_for_others, counts[-1:]])
        table = jnp.concatenate([by_row[:, None], lax.broadcast(maxima, by_row.shape)], 1)
        table = all_to_all(table, mesh, rounds.axes)
        arrivals, maxima = table[:, 0], table[:, 1:].max(0)
    if others := [axis for axis in mesh.live_axes if axis not in rounds.axes]:
        maxima = lax.pmax(maxima, mesh.names(others))
    return Route(order, starts, arrivals, maxima, loans)


def for_each_round(
    route: Route, rounds: StrayRounds, body: Callable[[Round, State], State], state: State
) -> State:
    """Calls `body` for each round of the strays that go by row, equally often on all devices.

    Near rounds come first, for as long as each saves a far round.
    """
    for_neighbours, most_left = route.maxima[:-2], route.maxima[-2]
    near_rounds = jnp.zeros_like(most_left)
    if rounds.neighbours:
        capacities = np.array(list(rounds.neighbours.values()), most_left.dtype) * rounds.group_size
        near_rounds = rounds_for(for_neighbours - jnp.maximum(most_left, rounds.capacity), capacities).max()
        most_left = jnp.maximum(most_left, (for_neighbours - near_rounds * capacities).max())
    near_branch = np.int32(len(send_sizes(rounds.capacity, rounds.devices)))

    def one_round(number: Array, state: State) -> State:
        receivers, sent = _partners(rounds, number, near_rounds, OUT)
        senders, received = _partners(rounds, number, near_rounds, BACK)
        begins = gather(route.starts, receivers) + sent
        fullest = most_left - (number - near_rounds) * rounds.capacity
        branch = jnp.where(
            number < near_rounds, near_branch, smallest_size(fullest, rounds.capacity, rounds.devices)
        )
        counts = gather(route.starts, receivers + 1) - begins
        this_round = Round(
            begins,
            counts=counts if route.loans is None else jnp.where(receivers == route.loans[-1], 0, counts),
            arrived=gather(route.arrivals, senders) - received,
            send=functools.partial(_send, rounds, OUT, branch),
            send_back=functools.partial(_send, rounds, BACK, branch),
        )
        return body(this_round, state)

    count = near_rounds + rounds_for(most_left, rounds.capacity)
    return lax.fori_loop(most_left.dtype.type(0), count, one_round, state)


def for_each_round_at_home(
    route: Route, rounds: StrayRounds, body: Callable[[Round, State], State], state: State
) -> State:
    """Calls `body` for each round of the strays for this device's host. They are served here, so none is sent."""
    assert route.loans is not None
    begin, end = (lax.dynamic_index_in_dim(route.starts, route.loans[-1] + i, keepdims=False) for i in (0, 1))

    def one_round(number: Array, state: State) -> State:
        begins = begin + number * rounds.slots + rounds.group_size * lax.iota(begin.dtype, rounds.groups)
        return body(Round(begins, end - begins, end - begins, lambda x: x, lambda x: x), state)

    return lax.fori_loop(begin.dtype.type(0), rounds_for(end - begin, rounds.slots), one_round, state)


def for_each_batch(route: Route, size: int, body: Callable[[Array, Array, State], State], state: State) -> State:
    """Calls `body` for each batch of the strays that go index by index, equally often on all devices.

    `body` is told where the batch begins in the route's `order`, and how many rows are left from there on.
    """

    def one_batch(number: Array, state: State) -> State:
        begin = route.starts[-2:-1] + number * size
        return body(begin, route.starts[-1:] - begin, state)

    return lax.fori_loop(route.maxima.dtype.type(0), rounds_for(route.maxima[-1], size), one_batch, state)


def _neighbours(rounds: StrayRounds, direction: int) -> Array:
    """The numbers of the devices to which this one sends in a near round, in that direction."""
    shifts = np.array(list(rounds.neighbours), np.int32).reshape(-1, len(rounds.axes_by_dim))
    devices = jnp.zeros(len(shifts), np.int32)
    for axes, size, shift in zip(rounds.axes_by_dim, rounds.shape, shifts.T):
        devices = devices * size + lax.rem(position(rounds.mesh, axes) + direction * shift % size, np.int32(size))
    return devices


def _partners(rounds: StrayRounds, number: Array, near_rounds: Array, direction: int) -> tuple[Array, Array]:
    """For each group of slots in a round, the device at its other end, and the rows that went there before it."""
    index = number.dtype
    far_devices, ordinals = np.divmod(np.arange(rounds.groups, dtype=index), rounds.groups // rounds.devices)
    far_before = (number - near_rounds) * rounds.capacity + ordinals * rounds.group_size
    if not rounds.neighbours:
        return jnp.asarray(far_devices), far_before
    neighbours, shares = _neighbours(rounds, direction), np.array(list(rounds.neighbours.values()), index)
    in_near_rounds = jnp.zeros(rounds.devices, index).at[neighbours].set(near_rounds * shares * rounds.group_size)
    far_before += in_near_rounds[far_devices]
    # The groups that are left over in a near round go to the device itself, to which no row strays.
    spare = rounds.groups - shares.sum()
    near_devices = jnp.concatenate(
        [
            neighbours[np.repeat(np.arange(len(shares)), shares)],
            jnp.full(spare, position(rounds.mesh, rounds.axes)),
        ]
    )
    ordinals = np.concatenate([*(np.arange(share, dtype=index) for share in shares), np.zeros(spare, index)])
    near_before = (number * np.pad(np.repeat(shares, shares), (0, spare)) + ordinals) * rounds.group_size
    is_near = number < near_rounds
    return jnp.where(is_near, near_devices, far_devices), jnp.where(is_near, near_before, far_before)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=INLINED)
def _send(rounds: StrayRounds, direction: int, branch: Array, buffer: Array) -> Array:
    """Sends one array of a round. Each size of a far round has a `branch`, and a near round has the last."""
    mesh = rounds.mesh

    def shifted(piece: Array, shift: Sequence[int]) -> Array:
        return to_partners(piece, mesh, rounds.axes, shifted_devices(rounds.shape, shift, direction))

    def to_neighbours(buffer: Array) -> Array:
        *pieces, spare = jnp.split(buffer, np.cumsum(list(rounds.neighbours.values())) * rounds.group_size, 1)
        return jnp.concatenate([*map(shifted, pieces, rounds.neighbours), spare], 1)

    branches = [*senders_by_size(mesh, rounds.axes, rounds.capacity), *[to_neighbours] * bool(rounds.neighbours)]
    return on_bits(functools.partial(lax.switch, branch, branches), [buffer])
