"""The kernels that do a batch of scattered rows again, with each index sent to the device that owns it.

A read from another device cuts the row's program in two: one *stage* works out where to ask, and a
later one goes on with the answers. The last stage writes the rows' results and addresses their paints.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from planner.comm.halo import Halo
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel, written
from planner.kernel.program import Buffer, Paint, Store, Value, operands_of
from planner.lower.particles.listed import ListedRows
from planner.lower.particles.region import Region
from planner.lower.particles.rows import Visit, flat


class Delivery(NamedTuple):
    """Messages that a stage has stored as `(name, "owners")` and `(name, "offsets")`.

    They ask for cells of the `grids`, whose answers are `(name, "values")`; or, given a way `how`, they
    carry those values into one grid. An owner past the last device along the halo's axes is nobody.
    """

    name: Hashable
    halo: Halo
    grids: tuple[Tensor, ...]
    messages: int
    how: str = ""


class Stage(NamedTuple):
    kernel: Kernel
    deliveries: tuple[Delivery, ...]


class _Message(NamedTuple):
    halo: Halo
    owner: Value
    offset: Value


class _Outline(NamedTuple):
    """What a stage is to give."""

    stores: dict[Hashable, Store]
    paints: dict[Hashable, Paint]
    deliveries: list[Delivery]


def scattered_stages(region: Region) -> list[Stage]:
    """They run in order, each kernel before its deliveries, and change the region's outputs in place."""
    return _ScatteredRows(region).stages()


class _ScatteredRows(ListedRows):
    def __init__(self, region: Region) -> None:
        super().__init__(region, 1, region.batch)
        self.answers: dict[_Message, dict[Tensor, Value]] = {}

    def read(self, visit: Visit) -> Value:
        """An answer is a stand-in until the stages are cut, which gives it a column."""
        grid = visit.op.inputs[0]
        if not visit.halo.leaky_dims:
            return self.builder.load(grid, flat(grid), self.offset(visit))
        message = self._message(visit)
        answer = self.builder.column((message, grid), Buffer(grid.dtype, (1, self.slots, 1)))
        self.answers.setdefault(message, {})[grid] = answer
        return answer

    def _message(self, visit: Visit) -> _Message:
        builder, halo, local, homes = self.builder, visit.halo, list(visit.cell), []
        parts = tuple(halo.layout.mesh.parts(halo.layout.axes_of(dim)) for dim in halo.routed_dims)
        for dim in halo.routed_dims:
            block = halo.layout.local_shape[dim]
            homes.append(builder.by("div", local[dim], block))
            local[dim] = builder.by("add", builder.by("rem", local[dim], block), halo.widths[dim])
        owner = self.only_if(
            [self.active, visit.mask], builder.offset(homes, parts), halo.layout.mesh.parts(halo.axes)
        )
        return _Message(halo, owner, builder.offset(local, halo.local_shape))

    def _addressed(self, name: Hashable, messages: Sequence[_Message]) -> dict[Hashable, Store]:
        _, owners, offsets = zip(*messages)
        return {(name, "owners"): self.columns(owners), (name, "offsets"): self.columns(offsets)}

    def _last_stage(self) -> _Outline:
        last = _Outline({}, self.results_in_place(), [])
        for grid, puts in self.region.chains.items():
            visits, values = zip(*(writes := self.writes(puts)))
            if visits[0].halo.leaky_dims:
                last.stores.update(self._addressed(grid, list(map(self._message, visits))))
                last.stores[grid, "values"] = self.columns(values)
                last.deliveries.append(
                    Delivery(grid, visits[0].halo, (grid,), len(visits) * self.slots, puts[0].how)
                )
            else:
                last.paints[grid] = self.paint_at_home(grid, writes)
        return last

    def _depths(self) -> list[int]:
        """For each value, how many answers it has to wait for one after another."""
        asked = {answer: message for message, answers in self.answers.items() for answer in answers.values()}
        depths: list[int] = []
        for value, step in enumerate(self.builder.steps):
            sources = asked[value][1:] if value in asked else operands_of(step)
            depths.append(max((depths[each] for each in sources), default=0) + (value in asked))
        return depths

    def stages(self) -> list[Stage]:
        last, given = self._last_stage(), dict[Value, Value]()
        depths, groups = self._depths(), dict[tuple[int, Halo, tuple[Tensor, ...]], list[_Message]]()
        for message, answers in self.answers.items():
            for dtype in dict.fromkeys(grid.dtype for grid in answers):
                grids = tuple(grid for grid in answers if grid.dtype == dtype)
                groups.setdefault((depths[answers[grids[0]]], message.halo, grids), []).append(message)
        outlines = [*(_Outline({}, {}, []) for _ in range(max(depths))), last]
        for name, ((depth, halo, grids), messages) in enumerate(groups.items()):
            outlines[depth - 1].stores.update(self._addressed(name, messages))
            outlines[depth - 1].deliveries.append(Delivery(name, halo, grids, len(messages) * self.slots))
            buffer = Buffer(grids[0].dtype, (len(messages), self.slots, len(grids)))
            for i, j in np.ndindex(buffer.shape[::2]):
                given[self.answers[messages[i]][grids[j]]] = self.builder.column((name, "values"), buffer, i, j)
        stages = []
        for outline, kept in zip(outlines, self._keep(outlines, depths, set(given))):
            stages.append(
                Stage(
                    self.builder.kernel(self.slots, outline.stores, outline.paints, given),
                    tuple(outline.deliveries),
                )
            )
            given |= kept
        return stages

    def _keep(
        self, outlines: Sequence[_Outline], depths: Sequence[int], answers: set[Value]
    ) -> list[dict[Value, Value]]:
        """Has each stage store what it made from answers and a later one needs. Gives the columns that hold it."""
        producer: dict[Value, int] = {}
        kept: list[dict[Value, None]] = [{} for _ in outlines]
        for i, outline in enumerate(outlines):
            for value in self.builder.needed(written(outline.stores.values(), outline.paints.values()), producer):
                if value in producer:
                    kept[producer[value]][value] = None
                elif depths[value] and value not in answers:
                    producer[value] = i
        columns: list[dict[Value, Value]] = [{} for _ in outlines]
        for i, values in enumerate(kept):
            for dtype in dict.fromkeys(map(self.builder.dtype, values)):
                name = ("kept", i, dtype)
                store = outlines[i].stores[name] = self.columns(
                    [v for v in values if self.builder.dtype(v) == dtype]
                )
                columns[i] |= {
                    value: self.builder.column(name, store.buffer, at) for at, value in enumerate(store.values)
                }
        return columns
