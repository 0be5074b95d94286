"""Static data movement along one dimension: which strips of elements go from which block to which.

Slices, pads, concatenations, reversals and halos are all described by lists of `Segment`s. A `Schedule` cuts the
segments at the edges of blocks into `Transfer`s, and groups those into `Round`s, each of which is one `ppermute`.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, Shape, ceil_div

# A strip in a relay is no longer than the result's block divided by this.
RELAY_SHARE = 8


class Segment(NamedTuple):
    """Copies `result[to + i * to_step] = sources[source][start + i * step]` for each i in `range(length)`.

    For example, `jnp.roll(x, 2)` of 8 elements is `Segment(0, 6, 0, 2)` and `Segment(0, 0, 2, 6)`.

    Attributes:
        source: The position of the source array among the op's inputs.
        start: The index of the first element that is read.
        to: The index in the result that this element goes to.
        length: The number of elements.
        step: The stride in the source. It is negative for a reversal.
        to_step: The stride in the result. It is greater than 1 for interior padding.
    """

    source: int
    start: int
    to: int
    length: int
    step: int = 1
    to_step: int = 1

    def part(self, first: int, stop: int) -> Segment:
        """Return the part of the segment with i in `range(first, stop)`."""
        start, to = self.start + first * self.step, self.to + first * self.to_step
        return self._replace(start=start, to=to, length=max(0, stop - first))

    def landing_in(self, low: int, high: int) -> Segment:
        """Return the part that writes to the result's indices in `range(low, high)`."""
        first = max(0, ceil_div(low - self.to, self.to_step))
        return self.part(first, min(self.length, ceil_div(high - self.to, self.to_step)))

    def reading_in(self, low: int, high: int) -> Segment:
        """Return the part that reads the source's indices in `range(low, high)`."""
        near, far = (low, high) if self.step > 0 else (high - 1, low - 1)
        first = max(0, ceil_div(near - self.start, self.step))
        return self.part(first, min(self.length, ceil_div(far - self.start, self.step)))

    @property
    def last(self) -> int:
        """The index of the last element that is read."""
        return self.start + (self.length - 1) * self.step


def canonical_segments(segments: Sequence[Segment]) -> tuple[Segment, ...]:
    """Return the segments sorted, without empty ones, and joined where one continues another."""
    joined: list[Segment] = []
    for segment in sorted((s for s in segments if s.length > 0), key=lambda s: s.to):
        if segment.length == 1:
            segment = segment._replace(step=1, to_step=1)
        if joined and joined[-1].part(joined[-1].length, joined[-1].length + segment.length) == segment:
            joined[-1] = joined[-1]._replace(length=joined[-1].length + segment.length)
        else:
            joined.append(segment)
    return tuple(joined)


def compose(outer: Segment, inner: Sequence[Segment]) -> Iterator[Segment]:
    """Yield segments that do what `outer` does, but read directly from the sources of `inner`.

    `inner` describes the source of `outer`. Its segments must have a `to_step` of 1.
    """
    for piece in inner:
        part = outer.reading_in(piece.to, piece.to + piece.length)
        start = piece.start + (part.start - piece.to) * piece.step
        yield part._replace(source=piece.source, start=start, step=part.step * piece.step)


def moved_values(values: Sequence[np.ndarray], dim: int, shape: Shape, segments: Sequence[Segment]) -> np.ndarray:
    """Apply the segments to NumPy arrays. If the last value is a scalar, it fills what no segment covers."""
    result = np.full(shape, 0 if values[-1].ndim else values[-1], values[0].dtype)
    for source, start, to, length, step, to_step in segments:
        strip = values[source].take(start + step * np.arange(length), dim)
        result[(slice(None),) * dim + (to + to_step * np.arange(length),)] = strip
    return result


class Transfer(NamedTuple):
    """The part of a segment that goes from one block to another.

    Attributes:
        sender: The number of the source's block.
        receiver: The number of the result's block.
        segment: The elements, with indices that are local to those two blocks.
    """

    sender: int
    receiver: int
    segment: Segment


@dataclass(frozen=True)
class Round:
    """Transfers that can be one `ppermute`, because no device sends twice or receives twice.

    Attributes:
        transfers: They all have the same strides and, except in a `Relay`, the same source.
        is_uniform: Whether every device sends the same strip, so that static slices can cut and place it.
    """

    transfers: tuple[Transfer, ...]
    is_uniform: bool

    @property
    def length(self) -> int:
        """The length of the strip that is sent. Shorter transfers are padded to it."""
        return max(transfer.segment.length for transfer in self.transfers)

    @property
    def is_local(self) -> bool:
        return all(transfer.sender == transfer.receiver for transfer in self.transfers)

    def reversed(self) -> Round:
        """Return the round that sends the same strips back. The segments must have strides of 1."""
        back = (Transfer(r, s, seg._replace(start=seg.to, to=seg.start)) for s, r, seg in self.transfers)
        return Round(tuple(back), self.is_uniform)


@dataclass(frozen=True)
class Relay:
    """Rounds that run one after another in a loop, so that they can share one small buffer."""

    rounds: tuple[Round, ...]

    @cached_property
    def length(self) -> int:
        return max(each.length for each in self.rounds)

    @cached_property
    def pairings(self) -> list[tuple[tuple[int, int], ...]]:
        """For each round, its pairs of sender and receiver."""
        return [tuple(sorted(transfer[:2] for transfer in each.transfers)) for each in self.rounds]


@dataclass(frozen=True)
class Schedule:
    """The rounds of communication that carry out some segments.

    Device i ends up with the `length` elements of the result that start at index `i * pitch`. For a halo these
    ranges overlap. All the `rounds` may be in flight at the same time.

    Attributes:
        segments: The movement, in global indices.
        source_blocks: The length of one block of each source.
        parts: The number of blocks along the dimension.
        pitch: The distance between the first elements of two neighbouring blocks of the result.
        length: The length of one block of the result.
        may_relay: Whether rounds that are not uniform may become `relays`. They do if together they would hold
            more than a block, as when many files are concatenated.
    """

    segments: tuple[Segment, ...]
    source_blocks: tuple[int, ...]
    parts: int
    pitch: int
    length: int
    may_relay: bool = False

    @property
    def rounds(self) -> tuple[Round, ...]:
        return _scheduled(self)[0]

    @property
    def relays(self) -> tuple[Relay, ...]:
        return _scheduled(self)[1]

    def traffic(self, layout: Layout, dim: int, slab_bytes: int) -> list[Traffic]:
        """Return what is sent along `dim`. `slab_bytes` is the size of a strip that is one element thick."""
        remote = [each.length for each in self.rounds if not each.is_local]
        length = sum(remote) + sum(relay.length * len(relay.rounds) for relay in self.relays)
        count = len(remote) + sum(len(set(relay.pairings)) for relay in self.relays)
        return [Traffic(length * slab_bytes, count, layout.axes_of(dim))] if count else []

    @property
    def in_transit(self) -> int:
        """The total length of the strips that a device holds at once, besides its sources and its result."""
        remote = sum(each.length for each in self.rounds if not each.is_local)
        return remote + 3 * max((relay.length for relay in self.relays), default=0)


def _transfers(schedule: Schedule) -> Iterator[Transfer]:
    """Cut the segments at the edges of the senders' and the receivers' blocks."""
    for receiver in range(schedule.parts):
        low = receiver * schedule.pitch
        for whole in schedule.segments:
            wanted, block = whole.landing_in(low, low + schedule.length), schedule.source_blocks[whole.source]
            if not wanted.length:
                continue
            first, last = sorted((wanted.start // block, wanted.last // block))
            for sender in range(first, last + 1):
                if (part := wanted.reading_in(sender * block, (sender + 1) * block)).length:
                    local = part._replace(start=part.start - sender * block, to=part.to - low)
                    yield Transfer(sender, receiver, local)


@lru_cache(maxsize=1024)
def _scheduled(schedule: Schedule) -> tuple[tuple[Round, ...], tuple[Relay, ...]]:
    """Group the transfers into rounds and relays."""
    alike: dict[tuple[int, Segment], list[Transfer]] = {}
    for transfer in _transfers(schedule):
        shift = (transfer.receiver - transfer.sender) % schedule.parts
        alike.setdefault((shift, transfer.segment), []).append(transfer)
    uniform = [Round(tuple(group), True) for group in alike.values() if len(group) == schedule.parts]
    rest = [transfer for group in alike.values() if len(group) < schedule.parts for transfer in group]

    irregular = _coloured(
        rest, lambda each: (each.sender == each.receiver, each.segment.source, *each.segment[4:])
    )
    remote = [each.length for own in irregular for each in own if not each.is_local]
    if not schedule.may_relay or len(remote) < 3 or sum(remote) <= schedule.length:
        return (*uniform, *(each for own in irregular for each in own)), ()
    # Every strip of a relay has the same length. Make that near a typical transfer's, so that little is padding.
    lengths = sorted(transfer.segment.length for transfer in rest)
    typical = lengths[bisect.bisect(list(itertools.accumulate(lengths)), sum(lengths) // 20)]
    most = min(ceil_div(schedule.length, RELAY_SHARE), lengths[-1] if lengths[-1] <= 2 * typical else 2 * typical)
    pieces = [
        transfer._replace(segment=transfer.segment.part(first, min(first + most, transfer.segment.length)))
        for transfer in rest
        for first in range(0, transfer.segment.length, most)
    ]
    return tuple(uniform), tuple(Relay(tuple(own)) for own in _coloured(pieces, lambda each: each.segment[4:]))


def _coloured(transfers: Sequence[Transfer], kind: Callable[[Transfer], Hashable]) -> list[list[Round]]:
    """Return the rounds for each kind of transfer, found by greedy edge colouring.

    The longest transfers are placed first, so that strips of similar length share a round.
    """
    colours: dict[Hashable, list[list[Transfer]]] = {}
    # For each sender and each receiver, a bit mask of the rounds in which it is busy.
    taken: dict[Hashable, int] = defaultdict(int)
    for transfer in sorted(transfers, key=lambda transfer: -transfer.segment.length):
        own = colours.setdefault(kind(transfer), [])
        ends = (kind(transfer), "sends", transfer.sender), (kind(transfer), "receives", transfer.receiver)
        busy = taken[ends[0]] | taken[ends[1]]
        first_free = (~busy & (busy + 1)).bit_length() - 1
        if first_free == len(own):
            own.append([])
        own[first_free].append(transfer)
        for end in ends:
            taken[end] |= 1 << first_free
    return [[Round(tuple(colour), False) for colour in own] for own in colours.values()]


def halo_schedule(size: int, parts: int, low: int, high: int, periodic: bool = True) -> Schedule:
    """Return the schedule that gives each of `parts` blocks the `low` elements before it and the `high` after it.

    If it is `periodic`, the halo wraps around the dimension's `size`, several times if it is that wide.
    """
    block = ceil_div(size, parts)
    periods = range(-ceil_div(low, size), ceil_div(block * parts + high, size)) if periodic else range(1)
    segments = tuple(Segment(0, 0, low + period * size, size) for period in periods)
    return Schedule(segments, (block,), parts, block, low + block + high)


def slab_size(shape: Sequence[int], dim: int) -> int:
    """Return the number of elements in a slice of thickness 1 along `dim`."""
    return math.prod(size for other, size in enumerate(shape) if other != dim)


@dataclass(frozen=True)
class Strips:
    """The `Exchange` of a `Move`.

    Attributes:
        dim: The dimension along which the op rearranges its inputs.
        segments: How it rearranges them.
    """

    dim: int
    segments: tuple[Segment, ...]

    def schedule(self, sources: Sequence[Layout], result: Layout) -> Schedule:
        block, parts = result.local_shape[self.dim], result.mesh.parts(result.axes_of(self.dim))
        blocks = tuple(source.local_shape[self.dim] for source in sources if source.shape)
        return Schedule(self.segments, blocks, parts, block, block, may_relay=True)

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        (result,) = outputs
        if not result.splits_of(self.dim):
            return []
        slab = slab_size(result.local_shape, self.dim) * itemsize
        return self.schedule(inputs, result).traffic(result, self.dim, slab)
