"""The kernels for strays whose cells are on several devices: each index is sent to the device that owns it.

These strays stay where they are, and are served in batches. A remote read cuts the row's program in two: one
*phase* works out which cells to ask for, and a later one continues with the answers. So `grid[grid[i]]` takes
three phases. The last phase writes the rows' results, and addresses the values that they paint remotely.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from planner.comm.halo import Halo
from planner.ir.tensor import Tensor
from planner.kernel import counting
from planner.kernel.builder import Kernel, written
from planner.kernel.program import Buffer, KernelProgram, Paint, Store, Value, flat, operands_of
from planner.lower.particles.evaluator import GridAccess
from planner.lower.particles.region import Region
from planner.lower.particles.stray_rows import StrayRows


class Messages(NamedTuple):
    """A set of remote reads or remote paints, which are sent together after a phase's kernel has run.

    The kernel stores their addresses as `(name, "owners")` and `(name, "offsets")`. An owner past the last device
    along the halo's axes means that there is no message. `(name, "values")` holds the values to paint, or, after
    the exchange, the values that were read.

    Attributes:
        name: The first part of the names of those three arrays.
        halo: Says how the grids are sharded.
        grids: The grids that are all read at these addresses, or the one grid that is painted.
        size: The number of messages, for all slots together.
        how: How a paint combines its values, such as "sum". Empty for reads.
        counting_sort: The generated code that ranks the messages by owner, or `None` if XLA's sort does.
    """

    name: Hashable
    halo: Halo
    grids: tuple[Tensor, ...]
    size: int
    how: str
    counting_sort: KernelProgram | None


class Phase(NamedTuple):
    """A kernel and the communication that follows it.

    Attributes:
        kernel: Runs first, on a batch of strays.
        messages: Are sent afterwards.
    """

    kernel: Kernel
    messages: tuple[Messages, ...]


def phases_of(region: Region, sorts_by_counting: bool = False) -> list[Phase]:
    """The phases that serve one batch of strays, in order. They change the region's results in place."""
    return _BatchedRows(region, sorts_by_counting).phases()


class _Address(NamedTuple):
    """Where a cell is stored.

    Attributes:
        halo: Says how the grid is sharded.
        owner: The device whose block has the cell.
        offset: The cell's flat position in that block with its halo.
    """

    halo: Halo
    owner: Value
    offset: Value


class _PhaseOutputs(NamedTuple):
    """What a phase must produce, gathered before its kernel is built.

    Attributes:
        stores: The arrays that the kernel stores.
        paints: The local arrays that the kernel paints.
        messages: What is sent afterwards.
    """

    stores: dict[Hashable, Store]
    paints: dict[Hashable, Paint]
    messages: list[Messages]


class _BatchedRows(StrayRows):
    """Evaluates the whole of a stray's row in one builder, from which the phases' kernels are then cut.

    Attributes:
        sorts_by_counting: Whether messages are ranked by generated code.
        answers: For each address that is read remotely, the value that stands for each grid's answer.
    """

    def __init__(self, region: Region, sorts_by_counting: bool) -> None:
        super().__init__(region, 1, region.batch)
        self.sorts_by_counting = sorts_by_counting
        self.answers: dict[_Address, dict[Tensor, Value]] = {}

    def read(self, access: GridAccess) -> Value:
        """A remote read gives a placeholder, which `phases` replaces by a column of the array of answers."""
        grid = access.op.inputs[0]
        if not access.halo.leaky_dims:
            return self.builder.load(grid, flat(grid), self.offset(access))
        address = self._address(access)
        answer = self.builder.column((address, grid), Buffer(grid.dtype, (1, self.slots, 1)))
        self.answers.setdefault(address, {})[grid] = answer
        return answer

    def _address(self, access: GridAccess) -> _Address:
        builder, halo, mesh = self.builder, access.halo, access.halo.layout.mesh
        local, blocks = list(access.cell), []
        for dim in halo.routed_dims:
            size = halo.layout.local_shape[dim]
            blocks.append(builder.by("div", local[dim], size))
            local[dim] = builder.by("add", builder.by("rem", local[dim], size), halo.widths[dim])
        owner = builder.offset(blocks, tuple(mesh.parts(halo.layout.axes_of(dim)) for dim in halo.routed_dims))
        owner = self.only_if([self.is_filled, access.mask], owner, mesh.parts(halo.axes))
        return _Address(halo, owner, builder.offset(local, halo.local_shape))

    def _columns(self, values: Sequence[Value]) -> Store:
        """A store that has the first value of all slots, then the second, and so on."""
        return Store(Buffer(self.builder.dtype(values[0]), (len(values), self.slots, 1)), tuple(values))

    def _address_stores(self, name: Hashable, addresses: Sequence[_Address]) -> dict[Hashable, Store]:
        _, owners, offsets = zip(*addresses)
        return {(name, "owners"): self._columns(owners), (name, "offsets"): self._columns(offsets)}

    def _messages(
        self, name: Hashable, halo: Halo, grids: tuple[Tensor, ...], per_row: int, how: str = ""
    ) -> Messages:
        size, devices = per_row * self.slots, self.region.mesh.parts(halo.axes)
        counting_sort = counting.rank_by_owner(size, devices) if self.sorts_by_counting else None
        return Messages(name, halo, grids, size, how, counting_sort)

    def _last_phase(self) -> _PhaseOutputs:
        last = _PhaseOutputs({}, self.corrected_results(), [])
        for grid, puts in self.region.painted_grids.items():
            accesses, values = zip(*(writes := self.writes(puts)))
            if (halo := accesses[0].halo).leaky_dims:
                last.stores.update(self._address_stores(grid, list(map(self._address, accesses))))
                last.stores[grid, "values"] = self._columns(values)
                last.messages.append(self._messages(grid, halo, (grid,), len(accesses), puts[0].how))
            else:
                last.paints[grid] = self.local_paint(grid, writes)
        return last

    def _depths(self) -> list[int]:
        """For each value, the length of the longest chain of remote reads that it depends on."""
        asked = {answer: address for address, answers in self.answers.items() for answer in answers.values()}
        depths: list[int] = []
        for value, step in enumerate(self.builder.steps):
            sources = (asked[value].owner, asked[value].offset) if value in asked else operands_of(step)
            depths.append(max((depths[each] for each in sources), default=0) + (value in asked))
        return depths

    def phases(self) -> list[Phase]:
        last = self._last_phase()
        depths = self._depths()
        outputs = [*(_PhaseOutputs({}, {}, []) for _ in range(max(depths))), last]
        given = self._add_reads(outputs, depths)
        kept = self._add_intermediates(outputs, depths, set(given))
        handed_over = {*given, *(value for columns in kept for value in columns)}
        results = written(last.stores.values(), last.paints.values())
        # A region that overwrites an input only reads grids, so its first phase is never its last.
        saved, restored = self.handover_of_old_values(results, handed_over)
        outputs[0].stores.update(saved)
        phases = []
        for each, columns in zip(outputs, kept):
            kernel = self.builder.kernel(self.slots, each.stores, each.paints, given)
            phases.append(Phase(kernel, tuple(each.messages)))
            given |= columns | restored
        return phases

    def _add_reads(self, outputs: Sequence[_PhaseOutputs], depths: Sequence[int]) -> dict[Value, Value]:
        """Makes each phase ask for the cells whose addresses it can compute. Returns the column of each answer.

        Reads of the same depth from the same grids go together, and so do grids of one type that are read at one
        address.
        """
        groups: dict[tuple[int, Halo, tuple[Tensor, ...]], list[_Address]] = {}
        for address, answers in self.answers.items():
            for dtype in dict.fromkeys(grid.dtype for grid in answers):
                grids = tuple(grid for grid in answers if grid.dtype == dtype)
                groups.setdefault((depths[answers[grids[0]]], address.halo, grids), []).append(address)
        columns = {}
        for name, ((depth, halo, grids), addresses) in enumerate(groups.items()):
            outputs[depth - 1].stores.update(self._address_stores(name, addresses))
            outputs[depth - 1].messages.append(self._messages(name, halo, grids, len(addresses)))
            buffer = Buffer(grids[0].dtype, (len(addresses), self.slots, len(grids)))
            for i, j in np.ndindex(buffer.shape[::2]):
                columns[self.answers[addresses[i]][grids[j]]] = self.builder.column((name, "values"), buffer, i, j)
        return columns

    def _add_intermediates(
        self, outputs: Sequence[_PhaseOutputs], depths: Sequence[int], answers: set[Value]
    ) -> list[dict[Value, Value]]:
        """Makes each phase store what it computes from answers and a later phase needs.

        Otherwise each phase would repeat all the phases before it. Returns, for each phase, the column in which
        later ones find each such value.
        """
        first_phase: dict[Value, int] = {}
        kept: list[dict[Value, None]] = [{} for _ in outputs]
        for i, each in enumerate(outputs):
            for value in self.builder.needed(written(each.stores.values(), each.paints.values()), first_phase):
                if value in first_phase:
                    kept[first_phase[value]][value] = None
                elif depths[value] and value not in answers:
                    first_phase[value] = i
        columns: list[dict[Value, Value]] = [{} for _ in outputs]
        for i, values in enumerate(kept):
            for dtype in dict.fromkeys(map(self.builder.dtype, values)):
                name, own = ("kept", i, dtype), [value for value in values if self.builder.dtype(value) == dtype]
                store = outputs[i].stores[name] = self._columns(own)
                columns[i] |= {value: self.builder.column(name, store.buffer, at) for at, value in enumerate(own)}
        return columns
