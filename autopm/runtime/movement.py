"""Runs a movement schedule along one dimension: strips of blocks are sent by `ppermute`, and put in place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import along, position
from autopm.runtime.combine import BINARY
from planner.comm.movement import Relay, Round, Schedule, Segment
from planner.sharding.mesh import Axes, ProcessMesh
from planner.sharding.reductions import identity


def move(
    sources: Sequence[Array], fill: Array, dim: int, schedule: Schedule, mesh: ProcessMesh, axes: Axes
) -> Array:
    """Returns this device's block of the schedule's result.

    Args:
        sources: This device's blocks of the arrays that the schedule reads.
        fill: A scalar, for the places that no segment writes.
        dim: The dimension along which elements move.
        schedule: Which strips go where.
        mesh: The process mesh.
        axes: The mesh axes over which that dimension is sharded.
    """
    exchanger = Exchanger(mesh, axes, dim)
    strips = [
        (each, exchanger.exchange(sources[each.transfers[0].segment.source], each)) for each in schedule.rounds
    ]
    uniform = [(each.transfers[0].segment, strip) for each, strip in strips if each.is_uniform]
    shape = [schedule.length if other == dim else size for other, size in enumerate(sources[0].shape)]
    result = _assemble(uniform, fill, dim, shape)
    for each, strip in strips:
        if not each.is_uniform:
            result = exchanger.receive(result, strip, each, lambda _, new: new)
    for relay in schedule.relays:
        result = exchanger.run_relay(sources, result, relay)
    return result


def fold(wide: Array, how: str, dim: int, schedule: Schedule, mesh: ProcessMesh, axes: Axes) -> Array:
    """The transpose of a halo's `move`: combines each element, by the reduction `how`, into its original."""
    exchanger, start = Exchanger(mesh, axes, dim), identity(how, wide.dtype)
    shape = [schedule.source_blocks[0] if other == dim else size for other, size in enumerate(wide.shape)]
    result = None
    for each in sorted((each.reversed() for each in schedule.rounds), key=lambda each: not each.is_uniform):
        strip = exchanger.exchange(wide, each)
        if each.is_uniform:
            placed = _assemble([(each.transfers[0].segment, strip)], start, dim, shape)
            result = placed if result is None else BINARY[how](result, placed)
        else:
            result = exchanger.receive(
                jnp.full(shape, start) if result is None else result, strip, each, BINARY[how]
            )
    return jnp.full(shape, start) if result is None else result


def _assemble(
    strips: Sequence[tuple[Segment, Array]], fill: Array | np.ndarray, dim: int, shape: list[int]
) -> Array:
    """Joins strips whose places are the same on all devices. If one has interior padding, it is the only one."""
    pieces, end = [], 0
    strips = sorted(strips, key=lambda pair: pair[0].to)
    for i, (segment, strip) in enumerate(strips):
        stop = segment.to + (segment.length - 1) * segment.to_step + 1
        after = shape[dim] - stop if i == len(strips) - 1 else 0
        if (gaps := (segment.to - end, after, segment.to_step - 1)) != (0, 0, 0):
            strip = lax.pad(strip, fill, [gaps if other == dim else (0, 0, 0) for other in range(len(shape))])
        pieces.append(strip)
        end = stop
    return lax.concatenate(pieces, dim) if pieces else jnp.full(shape, fill)


class Exchanger:
    """Sends strips along one dimension, between the devices that shard it."""

    def __init__(self, mesh: ProcessMesh, axes: Axes, dim: int) -> None:
        self._mesh, self._axes, self._dim = mesh, axes, dim

    def _own_entry(self, values: dict[int, int]) -> Array:
        """Looks up this device's position in a table, in which missing entries are 0."""
        table = np.zeros(self._mesh.parts(self._axes), np.int32)
        table[list(values)] = list(values.values())
        return lax.dynamic_index_in_dim(table, position(self._mesh, self._axes), keepdims=False)

    def _take(self, block: Array, indices: Array) -> Array:
        return jnp.take(block, indices, self._dim, mode="clip")

    def exchange(self, block: Array, each: Round) -> Array:
        """Cuts this device's strip for a round out of its block, sends it, and returns the strip received."""
        first = each.transfers[0].segment
        if each.is_uniform:
            low, high = sorted((first.start, first.last))
            strip = lax.slice_in_dim(block, low, high + 1, abs(first.step), self._dim)
            strip = lax.rev(strip, [self._dim]) if first.step < 0 else strip
        else:
            start = self._own_entry({t.sender: t.segment.start for t in each.transfers})
            strip = self._take(block, start + first.step * lax.iota(np.int32, each.length))
        return strip if each.is_local else self._send([transfer[:2] for transfer in each.transfers], strip)

    def _send(self, pairs: Sequence[tuple[int, int]], strip: Array) -> Array:
        # `ppermute` numbers devices in the mesh's order of axes, whatever order they are named in.
        ordered = sorted(self._axes)
        devices = np.arange(self._mesh.parts(ordered)).reshape([self._mesh.shape[axis] for axis in ordered])
        number = devices.transpose([ordered.index(axis) for axis in self._axes]).ravel().tolist()
        return lax.ppermute(strip, self._mesh.names(ordered), [(number[a], number[b]) for a, b in pairs])

    def run_relay(self, sources: Sequence[Array], result: Array, relay: Relay) -> Array:
        """Runs the relay's rounds in a loop. Each one overwrites only a window of the result, in place."""
        dim, first = self._dim, relay.rounds[0].transfers[0].segment
        # For each device and round: the pairing, the source and start to send, and the place and length to fill.
        table = np.zeros((self._mesh.parts(self._axes), len(relay.rounds), 5), np.int32)
        pairings = {pairs: number for number, pairs in enumerate(dict.fromkeys(relay.pairings))}
        for i, each in enumerate(relay.rounds):
            table[:, i, 0] = pairings[relay.pairings[i]]
            for sender, receiver, segment in each.transfers:
                table[sender, i, 1:3] = segment.source, segment.start
                table[receiver, i, 3:] = segment.to, segment.length
        span = min((relay.length - 1) * first.to_step + 1, result.shape[dim])

        def cut(source: Array, start: Array) -> Array:
            return self._take(source, start + first.step * lax.iota(np.int32, relay.length))

        def run_round(result: Array, entry: Array) -> tuple[Array, None]:
            pairing, source, start, to, length = entry
            strip = lax.switch(source, [functools.partial(cut, each) for each in sources], start)
            strip = lax.switch(pairing, [functools.partial(self._send, pairs) for pairs in pairings], strip)
            at = jnp.minimum(to, result.shape[dim] - span)
            window = lax.dynamic_slice_in_dim(result, at, span, dim, allow_negative_indices=False)
            window = self._merge_at(window, strip, to - at, length, first.to_step, lambda _, new: new)
            return lax.dynamic_update_slice_in_dim(result, window, at, dim, allow_negative_indices=False), None

        return lax.scan(
            run_round, result, lax.dynamic_index_in_dim(table, position(self._mesh, self._axes), keepdims=False)
        )[0]

    def receive(self, block: Array, strip: Array, each: Round, merge: Callable[[Array, Array], Array]) -> Array:
        """Merges a strip into the block at a place that differs between devices."""
        to = self._own_entry({t.receiver: t.segment.to for t in each.transfers})
        length = self._own_entry({t.receiver: t.segment.length for t in each.transfers})
        return self._merge_at(block, strip, to, length, each.transfers[0].segment.to_step, merge)

    def _merge_at(
        self,
        block: Array,
        strip: Array,
        to: Array,
        length: Array,
        step: int,
        merge: Callable[[Array, Array], Array],
    ) -> Array:
        """Merges the first `length` elements of the strip into the block at `to`, `to + step`, and so on."""
        distance = lax.iota(np.int32, block.shape[self._dim]) - to
        covered = (distance >= 0) & (distance < length * step) & (distance % step == 0)
        merged = merge(block, self._take(strip, distance // step))
        return jnp.where(along(covered, self._dim, block.ndim), merged, block)
