"""Lists a device's strays by destination, and sends them there in rounds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import on_bits, position
from autopm.runtime.combine import gather
from autopm.runtime.routing import rounds_for, smallest_swap, swapped, swaps
from planner.comm.parcels import Rounds

State = TypeVar("State")
# A function like `listed_by_sorting`.
Lister = Callable[[Array, int, np.dtype], Sequence[Array]]


class Route(NamedTuple):
    """As `StrayRoute` gives it. `most` is for each neighbour, for any other device, and of scattered rows."""

    order: Array
    starts: Array
    arrivals: Array
    most: Array


class Round(NamedTuple):
    """For each group of slots: where its rows start in the order, how many leave, and how many arrive."""

    begins: Array
    counts: Array
    arrived: Array
    send: Callable[[Array], Array]
    send_back: Callable[[Array], Array]


def listed_by_sorting(destinations: Array, kinds: int, index: np.dtype) -> tuple[Array, Array]:
    """The rows with destination 1, then 2, up to `kinds`; and where each kind starts and the last one ends."""

    def sort() -> tuple[Array, Array]:
        # Destination 0 wraps around to the end.
        keys, order = lax.sort((destinations - 1, lax.iota(index, len(destinations))), num_keys=1)
        starts = jnp.searchsorted(keys, lax.iota(keys.dtype, kinds + 1), method="scan_unrolled")
        return order, starts.astype(index)

    def nothing() -> tuple[Array, Array]:
        return lax.empty(destinations.shape, index), jnp.zeros(kinds + 1, index)

    return lax.cond(destinations.any(), sort, nothing)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def route(destinations: Array, rounds: Rounds, index: np.dtype, lister: Lister) -> Route:
    """One collective tells each device what it will get, and the most that any sends."""
    mesh, (order, starts) = rounds.mesh, lister(destinations, rounds.parts + 1, index)
    counts = jnp.diff(starts)
    arrivals, most = jnp.zeros(1, index), jnp.stack([counts[-1]] * 2)
    if rounds.rings:
        far, near = counts[:-1], _neighbours(rounds, 1)
        most = jnp.concatenate([gather(far, near), far.at[near].set(0).max(keepdims=True), counts[-1:]])
        table = swapped(jnp.concatenate([far[:, None], lax.broadcast(most, far.shape)], 1), mesh, rounds.axes)
        arrivals, most = table[:, 0], table[:, 1:].max(0)
    if others := [axis for axis in mesh.live_axes if axis not in rounds.axes]:
        most = lax.pmax(most, mesh.names(others))
    return Route(order, starts, arrivals, most)


def _beyond(rounds: Rounds, step: Sequence[int], sign: int) -> np.ndarray:
    """For each device, the one that lies a step from it."""
    devices = np.arange(rounds.parts, dtype=np.int32).reshape(rounds.sides)
    return np.roll(devices, [-sign * each for each in step], range(devices.ndim)).ravel()


def _neighbours(rounds: Rounds, sign: int) -> Array:
    """The devices that this one sends to in a near round or, with `sign` -1, gets from."""
    steps = np.array(list(rounds.neighbours), np.int32).reshape(-1, len(rounds.rings))
    devices = jnp.zeros(len(steps), np.int32)
    for ring, side, step in zip(rounds.rings, rounds.sides, steps.T):
        devices = devices * side + lax.rem(position(rounds.mesh, ring) + sign * step % side, np.int32(side))
    return devices


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sent(rounds: Rounds, sign: int, way: Array, parcels: Array) -> Array:
    """`way` numbers the sizes of a far round; one more is a near round."""
    mesh = rounds.mesh
    # A ppermute numbers the devices by the mesh's order of axes.
    axes = sorted(rounds.axes)
    numbers = np.arange(rounds.parts).reshape([mesh.shape[axis] for axis in axes])
    numbers = numbers.transpose([axes.index(axis) for axis in rounds.axes]).ravel()

    def to_neighbours(parcels: Array) -> Array:
        *pieces, rest = jnp.split(parcels, np.cumsum(list(rounds.neighbours.values())) * rounds.group, 1)
        pairs = (
            zip(numbers.tolist(), numbers[_beyond(rounds, step, sign)].tolist()) for step in rounds.neighbours
        )
        come = [lax.ppermute(piece, mesh.names(axes), list(each)) for piece, each in zip(pieces, pairs)]
        return jnp.concatenate([*come, rest], 1)

    ways = [*swaps(mesh, rounds.axes, rounds.capacity), *[to_neighbours] * bool(rounds.neighbours)]
    return on_bits(functools.partial(lax.switch, way, ways), [parcels])


def _groups(rounds: Rounds, turn: Array, near_rounds: Array, sign: int) -> tuple[Array, Array]:
    """For each group of slots: the device at its other end, and how many rows went between the two before."""
    index, shares = turn.dtype, np.array(list(rounds.neighbours.values()), turn.dtype)
    devices, ordinals = np.divmod(np.arange(rounds.groups, dtype=index), rounds.groups // rounds.parts)
    gone = (turn - near_rounds) * rounds.capacity + ordinals * rounds.group
    if not rounds.neighbours:
        return jnp.asarray(devices), gone
    near = _neighbours(rounds, sign)
    gone += jnp.zeros(rounds.parts, index).at[near].set(near_rounds * shares * rounds.group)[devices]
    # Groups that are left over go to the device itself, to which no row strays.
    spare = rounds.groups - shares.sum()
    ends = jnp.concatenate(
        [near[np.repeat(np.arange(len(shares)), shares)], jnp.full(spare, position(rounds.mesh, rounds.axes))]
    )
    ordinals = np.concatenate([*(np.arange(share, dtype=index) for share in shares), np.zeros(spare, index)])
    nearby = (turn * np.pad(np.repeat(shares, shares), (0, spare)) + ordinals) * rounds.group
    return jnp.where(turn < near_rounds, ends, devices), jnp.where(turn < near_rounds, nearby, gone)


def in_rounds(route: Route, rounds: Rounds, step: Callable[[Round, State], State], state: State) -> State:
    """Calls `step` for each round, equally often on all devices: near rounds first, while they save far ones."""
    near_rounds, left = jnp.zeros_like(route.most[0]), route.most[-2]
    if rounds.neighbours:
        capacities = np.array(list(rounds.neighbours.values()), left.dtype) * rounds.group
        near_rounds = rounds_for(route.most[:-2] - jnp.maximum(left, rounds.capacity), capacities).max()
        left = jnp.maximum(left, (route.most[:-2] - near_rounds * capacities).max())

    def one(turn: Array, state: State) -> State:
        (receivers, sent), (senders, come) = (_groups(rounds, turn, near_rounds, sign) for sign in (1, -1))
        begins = gather(route.starts, receivers) + sent
        way = smallest_swap(left - (turn - near_rounds) * rounds.capacity, rounds.capacity, rounds.parts)
        way = jnp.where(turn < near_rounds, np.int32(len(swaps(rounds.mesh, rounds.axes, rounds.capacity))), way)
        send, send_back = (functools.partial(_sent, rounds, sign, way) for sign in (1, -1))
        counts, arrived = gather(route.starts, receivers + 1) - begins, gather(route.arrivals, senders) - come
        return step(Round(begins, counts, arrived, send, send_back), state)

    return lax.fori_loop(left.dtype.type(0), near_rounds + rounds_for(left, rounds.capacity), one, state)


def in_batches(route: Route, batch: int, step: Callable[[Array, Array, State], State], state: State) -> State:
    """Calls `step` with the start and the count of each batch of scattered rows, equally often on all devices."""

    def one(turn: Array, state: State) -> State:
        begin = route.starts[-2:-1] + turn * batch
        return step(begin, route.starts[-1:] - begin, state)

    return lax.fori_loop(route.most.dtype.type(0), rounds_for(route.most[-1], batch), one, state)
