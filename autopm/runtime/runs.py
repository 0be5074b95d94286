"""Sends each device its *run*: the consecutive elements, of a list sorted by destination, that are meant for it.

A round is an all-to-all with the same number of slots for each device, so sending directly takes as many rounds as
the longest run needs. That wastes most slots if a few runs are long, as when nearly sorted data moves next door.
Then the runs are *relayed*: each is cut into a piece for every device, which passes it on. Both hops fill their
slots evenly. So the traffic follows the most elements that any device sends or receives, whatever their pattern.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from autopm.runtime.blocks import position
from autopm.runtime.combine import max_over_devices
from autopm.runtime.routing import all_to_all, rounds_for
from planner.comm.costs import PARTNERS
from planner.comm.runs import RunRounds
from planner.sharding.layout import NOWHERE, index_type


def rows_at(array: Array, positions: Array) -> Array:
    """`array[positions]`. A position that is out of range reads some other row."""
    return array.at[positions].get(mode="promise_in_bounds", wrap_negative_indices=False)


def with_rows(array: Array, positions: Array, rows: Array) -> Array:
    """`array.at[positions].set(rows)`, except at positions that are `NOWHERE` or past the end."""
    return array.at[positions].set(rows, mode="drop", wrap_negative_indices=False)


def as_bits(array: Array) -> Array:
    """The array in a form that XLA moves quickly and unchanged. A complex number's parts get a last dimension."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return as_bits(jnp.stack([array.real, array.imag], -1))
    if not _has_whole_bytes(array.dtype):
        return array
    return lax.bitcast_convert_type(array, np.dtype(f"uint{8 * array.dtype.itemsize}"))


def from_bits(bits: Array, dtype: Any) -> Array:
    """The inverse of `as_bits`."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(*jnp.unstack(from_bits(bits, jnp.finfo(dtype).dtype), axis=-1))
    return lax.bitcast_convert_type(bits, dtype) if _has_whole_bytes(dtype) else bits


def _has_whole_bytes(dtype: Any) -> bool:
    return dtype != np.bool_ and (jnp.finfo if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo)(dtype).bits >= 8


def bisect(low: Array, high: Array, longest: int, is_before: Callable[[Array], Array]) -> Array:
    """The first position from `low` on that is not `is_before`, or `high`. No range is longer than `longest`."""

    def advance(level: Array, found: Array) -> Array:
        step = lax.shift_right_logical(np.asarray(1 << levels >> 1, low.dtype), level.astype(low.dtype))
        return jnp.where((step <= high - found) & is_before(found + (step - 1)), found + step, found)

    levels = longest.bit_length()
    return lax.fori_loop(np.int32(0), np.int32(levels), advance, low)


def cuts_of(destinations: Array, devices: int) -> Array:
    """Where each device's run starts in a sorted list of destinations, and where the last one ends."""
    zeros, numbers = (
        jnp.zeros(devices + 1, index_type(len(destinations))),
        lax.iota(destinations.dtype, devices + 1),
    )
    return bisect(
        zeros, zeros + len(destinations), len(destinations), lambda at: rows_at(destinations, at) < numbers
    )


def exchanged_counts(counts: Array, rounds: RunRounds) -> Array:
    """An all-to-all of a few numbers for each device.

    Among few devices it is an all-gather, since a CPU compiles a piece of code for each partner of an all-to-all.
    """
    mesh, axes = rounds.mesh, rounds.axes
    if rounds.devices > PARTNERS:
        return all_to_all(counts, mesh, axes)
    return lax.dynamic_index_in_dim(lax.all_gather(counts, mesh.names(axes)), position(mesh, axes), 1, False)


def _starts(counts: Array) -> Array:
    return jnp.cumsum(counts, dtype=counts.dtype) - counts


class Runs:
    """This device's runs. That for device `d` has the elements `order[cuts[d] : cuts[d + 1]]`.

    A device's own run is never sent.

    Attributes:
        arrivals: The length of the run that each device has for this one.
    """

    def __init__(self, rounds: RunRounds, order: Array, cuts: Array) -> None:
        self._rounds, self._order, self._index = rounds, order, index_type(rounds.outbox + rounds.elements)
        self._devices = lax.iota(self._index, rounds.devices)
        self._is_other = self._devices != position(rounds.mesh, rounds.axes)
        self._begins, counts = cuts[:-1].astype(self._index), jnp.diff(cuts).astype(self._index)
        self._leaving = jnp.where(self._is_other, counts, 0)
        self.arrivals = exchanged_counts(counts, rounds)

    def ask(self, questions: Array, answer: Callable[[Array], Array], answers: Array) -> Array:
        """Sends each question, and replaces its entry in `answers` by what `answer` makes of it over there."""

        def one_round(number: Array, answers: Array) -> Array:
            slots = self._slots(number)
            rows = rows_at(self._order, self._begins[:, None] + slots)
            (found,) = self._send([answer(self._send([rows_at(questions, rows)])[0])])
            return with_rows(answers, jnp.where(slots < self._leaving[:, None], rows, NOWHERE), found)

        return self._repeat(self._agreed_rounds(self._leaving.max()), one_round, answers)

    def outboxes(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays in the order of the runs, with room to spare for relaying."""
        order = jnp.pad(self._order, (0, self._rounds.outbox - len(self._order)))
        return [rows_at(array, order) for array in arrays]

    def deliver(
        self, arrays: Sequence[Array], outboxes: list[Array], receive: Callable[[Any, Array, list[Array]], Any],
        state: Any,
    ) -> Any:  # fmt: skip
        """Sends the runs of the arrays, and returns the `state` after it has received those of the other devices.

        Each round calls `receive(state, places, rows)`. A row's place is its position among all the runs for this
        device, its own included, in the order of their senders. An empty slot's place is `NOWHERE`.
        """
        devices, arriving = self._rounds.devices, jnp.where(self._is_other, self.arrivals, 0)
        pieces_out, pieces_in = rounds_for(self._leaving, devices), rounds_for(arriving, devices)
        totals = (each.sum(dtype=self._index) for each in (pieces_out, pieces_in))
        longest = max_over_devices(jnp.stack([self._leaving.max(), *totals]), self._rounds.mesh)
        rounds, first_hop, second_hop = rounds_for(longest, self._rounds.capacity)
        begins, is_relayed = self._begins, jnp.asarray(False)
        if self._rounds.can_relay:
            is_relayed = (longest[2] <= self._rounds.relay_capacity) & (first_hop + second_hop < rounds)
            outboxes = self._relay(arrays, outboxes, pieces_out, pieces_in, jnp.where(is_relayed, first_hop, 0))
            begins = jnp.where(is_relayed, self._devices * self._rounds.relay_capacity, begins)
            rounds = jnp.where(is_relayed, second_hop, rounds)
        first_places = _starts(self.arrivals)

        def one_round(number: Array, state: Any) -> Any:
            slots = self._slots(number)
            rows = self._send([rows_at(outbox, begins[:, None] + slots) for outbox in outboxes])
            senders, within = self._devices[:, None], slots
            if self._rounds.can_relay:
                origins, in_run = self._in_pieces(pieces_in, slots)
                senders, within = jnp.where(is_relayed, origins, senders), jnp.where(is_relayed, in_run, within)
            is_filled = (senders < devices) & (within < rows_at(arriving, senders))
            return receive(state, jnp.where(is_filled, rows_at(first_places, senders) + within, NOWHERE), rows)

        return self._repeat(rounds, one_round, state)

    def _relay(
        self, arrays: Sequence[Array], outboxes: list[Array], pieces_out: Array, pieces_in: Array, rounds: Array
    ) -> list[Array]:
        """The first hop. Afterwards an outbox has a section for each destination, with a piece from each sender.

        `pieces_out` has the length of the pieces of each of this device's runs, and `pieces_in` that of the pieces
        of each run for this device.
        """
        sections = self._devices * self._rounds.relay_capacity
        shifts = sections + exchanged_counts(_starts(pieces_in), self._rounds) - _starts(pieces_out)

        def one_round(number: Array, outboxes: list[Array]) -> list[Array]:
            slots = self._slots(number)
            runs, within = self._in_pieces(pieces_out, slots)
            rows = rows_at(self._order, rows_at(self._begins, runs) + within)
            places = jnp.where(runs < self._rounds.devices, rows_at(shifts, runs) + slots, NOWHERE)
            places, *sent = self._send(
                [as_bits(jnp.broadcast_to(places, rows.shape)), *(rows_at(array, rows) for array in arrays)]
            )
            return [with_rows(box, from_bits(places, self._index), own) for box, own in zip(outboxes, sent)]

        return self._repeat(rounds, one_round, outboxes)

    def _in_pieces(self, lengths: Array, slots: Array) -> tuple[Array, Array]:
        """For slots in which one piece of each run follows another: each slot's run, and its position in the run.

        The position has a row for each relaying device. The last pieces of a run may reach past its end.
        """
        starts = _starts(lengths)
        runs = (slots >= (starts + lengths)[:, None]).sum(0, self._index)
        return runs, self._devices[:, None] * rows_at(lengths, runs) + slots - rows_at(starts, runs)

    def _slots(self, number: Array) -> Array:
        return number * self._rounds.capacity + lax.iota(self._index, self._rounds.capacity)

    def _agreed_rounds(self, slots: Array) -> Array:
        return rounds_for(max_over_devices(slots, self._rounds.mesh), self._rounds.capacity)

    def _repeat(self, rounds: Array, one_round: Callable[[Array, Any], Any], state: Any) -> Any:
        return lax.fori_loop(np.zeros((), self._index), rounds.astype(self._index), one_round, state)

    def _send(self, buffers: Sequence[Array]) -> list[Array]:
        """Sends entry `d` of each buffer to device `d`. The buffers of one type share an all-to-all."""
        received = dict(enumerate(buffers))
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
            own = {i: each.reshape(len(each), -1) for i, each in enumerate(buffers) if each.dtype == dtype}
            joined = all_to_all(jnp.concatenate(list(own.values()), 1), self._rounds.mesh, self._rounds.axes)
            parts = lax.split(joined, [each.shape[1] for each in own.values()], 1)
            received |= {i: part.reshape(buffers[i].shape) for i, part in zip(own, parts)}
        return list(received.values())
