"""The kernels for a stray that is sent once, as a whole row, to the device that holds all its cells.

The row's program is cut in two places, where the fewest bytes cross. For a CIC read of a force:

    pack    on the stray's own device   loads the position, which is sent out
    serve   on the remote device        reads the force there, which is sent back
    finish  on the stray's own device   does the rest, and writes the row's results

For a paint, `serve` paints and nothing is sent back.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from planner.comm.rounds import StrayRounds
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel, Position, Table, written
from planner.kernel.program import Buffer, Load, Paint, Value, flat, operands_of
from planner.lower.particles.evaluator import GridAccess
from planner.lower.particles.min_cut import narrowest_cut
from planner.lower.particles.region import Region
from planner.lower.particles.stray_rows import StrayRows

# The name of the operand that says, for each group of slots, how many rows have arrived in it.
ARRIVED = "arrived"


class RoundKernels(NamedTuple):
    """The three kernels of a round.

    Attributes:
        pack: Fills the send buffers from the strays' rows.
        serve: Paints and reads for the rows that have arrived. All that it stores is sent back.
        finish: Computes the strays' results from the answers.
        sent: The names of the stores of `pack` that are sent out. Its others stay on the device, for `finish`.
    """

    pack: Kernel
    serve: Kernel
    finish: Kernel
    sent: tuple[Hashable, ...]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self.pack, self.serve, self.finish

    @property
    def send_buffers(self) -> list[Buffer]:
        """The arrays that are sent in a round, out and back."""
        out = [store for name, store in zip(self.pack.stores, self.pack.program.stores) if name in self.sent]
        return [store.buffer for store in (*out, *self.serve.program.stores)]

    @property
    def row_bytes(self) -> int:
        """The bytes that are sent for one row, out and back."""
        return _bytes_per_slot(self.send_buffers)

    @property
    def saved_bytes(self) -> int:
        """The bytes that `pack` keeps on the device for one row."""
        stores = zip(self.pack.stores, self.pack.program.stores)
        return _bytes_per_slot(store.buffer for name, store in stores if name not in self.sent)


def _bytes_per_slot(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.shape[2] * buffer.dtype.itemsize for buffer in buffers)


def round_kernels(region: Region, rounds: StrayRounds) -> RoundKernels:
    return _SentRows(region, rounds).kernels()


class _SentRows(StrayRows):
    """Evaluates the whole of a stray's row in one builder, from which the three kernels are then cut.

    Attributes:
        remote_reads: The values that the row reads on the remote device, in order.
        local_paints: What `finish` writes.
        remote_paints: What `serve` paints.
        local_only: The values that only the stray's own device can load.
        remote_only: The values that depend on the remote device.
    """

    def __init__(self, region: Region, rounds: StrayRounds) -> None:
        super().__init__(region, rounds.groups, rounds.group_size)
        self.axes = set(rounds.axes)
        self.remote_device = functools.partial(self.builder.position, is_abroad=True)
        self.has_arrived = self.is_slot_below(ARRIVED)
        self.remote_reads: dict[Value, None] = {}
        self.local_paints = self.corrected_results()
        self.remote_paints: dict[Hashable, Paint] = {}
        for grid, puts in region.painted_grids.items():
            accesses, values = zip(*(writes := self.writes(puts)))
            if accesses[0].halo.leaky_dims:
                offsets = tuple(
                    self.only_if([self.has_arrived, each.mask], self.offset(each, self.remote_device))
                    for each in accesses
                )
                self.remote_paints[grid] = Paint(flat(grid), puts[0].how, offsets, values)
            else:
                self.local_paints[grid] = self.local_paint(grid, writes)
        self.local_only, self.remote_only = self._tied_values()

    def read(self, access: GridAccess) -> Value:
        grid, is_remote = access.op.inputs[0], bool(access.halo.leaky_dims)
        value = self.builder.load(grid, flat(grid), self.offset(access, self.remote_device if is_remote else None))
        if is_remote:
            self.remote_reads[value] = None
        return value

    def _tied_values(self) -> tuple[set[Value], set[Value]]:
        """Finds `local_only` and `remote_only`. Constants and replicated inputs can be loaded on either device."""
        names, local, remote = self.builder.operand_names, set(self.old_values), set[Value]()
        for value, step in enumerate(self.builder.steps):
            name = names[step.operand] if isinstance(step, Load) else None
            is_remote_load = (
                name == ARRIVED or (isinstance(name, Position) and name.is_abroad) or value in self.remote_reads
            )
            if is_remote_load or not remote.isdisjoint(operands_of(step)):
                remote.add(value)
            is_replicated = isinstance(name, Table) or (
                isinstance(name, Tensor) and self.axes.isdisjoint(name.layout.axes)
            )
            if isinstance(step, Load) and not is_remote_load and not is_replicated:
                local.add(value)
        return local, remote

    def _sent_for(self, wanted: Iterable[Value]) -> list[Value]:
        """The fewest bytes of local values from which the remote device can compute the wanted ones."""
        return narrowest_cut(
            self.builder, self.local_only, list(wanted), lambda each: each not in self.remote_only
        )

    def _computable_remotely(self, sent: Collection[Value]) -> set[Value]:
        """The values that the remote device can compute if it is sent these."""
        known = set(sent)
        for value, step in enumerate(self.builder.steps):
            if value not in self.local_only and known.issuperset(operands_of(step)):
                known.add(value)
        return known

    def _cuts(self, served: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The values that go out and those that come back, if no more goes out than the `served` values need."""
        possible = self._computable_remotely(self._sent_for(served))
        results = written((), self.local_paints.values())
        back = narrowest_cut(self.builder, self.remote_reads, results, possible.__contains__)
        return self._sent_for([*written((), self.remote_paints.values()), *back]), back

    def kernels(self) -> RoundKernels:
        """Tries two splits, and takes the one that sends less.

        In one, the remote device is sent only what its paints and reads need. In the other it is sent enough to do
        all the arithmetic that follows the reads too, which may shrink the answer.
        """
        builder, results = self.builder, written((), self.local_paints.values())
        least = [*written((), self.remote_paints.values()), *self.remote_reads]
        further = [value for value in builder.needed(results) if value in self.remote_only]
        out, back = min(
            map(self._cuts, (least, [*least, *further]) if self.remote_reads else (least,)),
            key=lambda cuts: sum(builder.dtype(value).itemsize for cut in cuts for value in cut),
        )
        sent, received = self.handover("out", out)
        answers, returned = self.handover("back", back)
        saved, restored = self.handover_of_old_values(results, returned)
        return RoundKernels(
            pack=builder.kernel(self.slots, sent | saved, {}, guard=self.is_filled),
            serve=builder.kernel(self.slots, answers, self.remote_paints, received, self.has_arrived),
            finish=builder.kernel(self.slots, {}, self.local_paints, returned | restored, self.is_filled),
            sent=tuple(sent),
        )
