"""The op that runs a loop nest whose large tables and grids stay split, and the sizes of its buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from planner.comm.pages import Paging, are_aligned, flat_factors
from planner.comm.traffic import Traffic
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel
from planner.kernel.nest import LoopNest
from planner.kernel.offsets import Offsets
from planner.lower.nests.launch import NestLaunch
from planner.sharding.layout import ceil_div
from planner.sharding.scale import MAX_WIDTH
from planner.words import in_bytes

# Rows step in at least this many batches, so that their saved variables take little memory.
MIN_BATCHES = 8


@dataclass(frozen=True, eq=False, repr=False)
class GhostNest(NestLaunch):
    """Attempts a device's rows and fetches the pages that they miss, until all rows are complete.

    It has the nest's inputs and outputs. In a loop, it also has a *schedule* as its last input and output, which
    lists the pages to fetch before the first attempt. Its `traffic` is only what is expected.

    Attributes:
        pagings: The pages of each split table or grid, by its position among the inputs.
        stepping: The kernel for rows that need more ghosts than the buffers hold, or `None` if no row can.
        pages_per_step: For each of those arrays, the most pages that one step of that kernel needs.
        samples_rows: Whether rows need so many pages that a sample of the rows finds nearly all of them.
        has_schedule: Whether it has a schedule.
    """

    pagings: Mapping[int, Paging]
    stepping: Kernel | None
    pages_per_step: Mapping[int, int]
    samples_rows: bool
    has_schedule: bool = False
    kind = "ghost_nest"
    is_collective = True

    @property
    def in_place_results(self) -> Sequence[Tensor]:
        """A split grid is painted in its buffer, and so is copied."""
        outputs = self.outputs[: len(self.outputs) - self.has_schedule]
        return [grid for grid in outputs[len(outputs) - self.grids :] if not grid.layout.splits]

    @property
    def reason(self) -> str:
        """What the plan says about this op."""
        rooms = (
            f"{in_bytes(each.capacity * each.page_bytes)} of {self.inputs[i]} in pages of {each.entries:,} entries"
            for i, each in self.pagings.items()
        )
        return f"rows use ghosts of other devices' entries, with room for {' and '.join(rooms)}"

    def scratch_bytes(self) -> int:
        saved = (
            self.stepping.program.outputs[len(self.kernel.program.outputs) :]
            if self.stepping and self.kernel
            else ()
        )
        buffers = sum(each.held_bytes for each in self.pagings.values())
        return super().scratch_bytes() + buffers + sum(each.size * each.dtype.itemsize for each in saved)

    def __str__(self) -> str:
        return f"ghost_nest[{', '.join(map(str, self.pagings))}]"


def split_arrays(nest: LoopNest) -> list[int]:
    """The positions of the tables and grids that are split."""
    return [i for i, tensor in enumerate(nest.inputs) if i >= nest.row_inputs and tensor.layout.splits]


def pagings_of(nest: LoopNest, source: Kernel, are_tiny: bool) -> dict[int, Paging]:
    """The pages of each split array, as yet without a capacity. `source` names its grids as inputs."""
    offsets, pagings = Offsets(source.program), {}
    for position in split_arrays(nest):
        tensor, used = nest.inputs[position], []
        used += [x for i, name in enumerate(source.operands) if name == position for x in offsets.loaded(i)]
        used += offsets.painted(source.paints.index(position)) if position in source.paints else []
        width = offsets.entry_width(used, flat_factors(tensor.layout)[-1].size, MAX_WIDTH)
        paging = Paging.of(tensor.layout, tensor.dtype.itemsize, width)
        pagings[position] = replace(paging, entries=min(paging.entries, 2), few_devices=4) if are_tiny else paging
    return pagings


def with_capacities(
    nest: LoopNest, pagings: Mapping[int, Paging], pages_per_step: Mapping[int, int], are_tiny: bool
) -> dict[int, Paging]:
    """Gives each array room for the same number of blocks, but at least for two steps of one row.

    A smaller array may always take as much as the largest block, so that it does not limit the rows of a round.
    """
    blocks = 0.5 if are_tiny else nest.ghost_blocks([nest.inputs[i] for i in pagings])
    least = 0 if are_tiny else max(nest.inputs[i].local_bytes for i in pagings)

    def capacity(position: int, paging: Paging) -> int:
        wanted = math.ceil(blocks * paging.own_pages), least // paging.page_bytes, 2 * pages_per_step[position]
        return min(max(wanted), paging.remote_pages)

    return {i: replace(each, capacity=capacity(i, each)) for i, each in pagings.items()}


def stepping_batch(rows: int, pagings: Mapping[int, Paging], pages_per_step: Mapping[int, int]) -> int:
    """How many rows step together. One step of each fits in half of an empty buffer, so some always advance."""
    tight = [i for i, each in pagings.items() if each.can_overflow and pages_per_step[i]]
    return min([ceil_div(rows, MIN_BATCHES), *(pagings[i].capacity // (2 * pages_per_step[i]) for i in tight)])


def expected_traffic(nest: LoopNest, pagings: Mapping[int, Paging]) -> tuple[Traffic, ...]:
    rows = nest.inputs[0].layout
    return tuple(each.traffic(are_aligned(rows, each.layout)) for each in pagings.values())
