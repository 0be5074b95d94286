"""The kernels that do a batch of flagged rows again, with their indices routed to the devices that own them.

A read from another device cuts the row's program in two: one *stage* works out where to ask, and a
later one goes on with the answers. The last stage writes the rows' results and addresses their paints.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from planner.comm.halo import Halo
from planner.ir.tensor import Tensor
from planner.kernel.draft import Kernel, written
from planner.kernel.program import Buffer, Paint, Store, Value, index_type, operands_of
from planner.kernel.region import Region
from planner.kernel.rows import NOWHERE, Rows, Visit, flat

# The operand with the numbers of the rows in a batch. A negative one fills it up, and does nothing.
NUMBERS = "numbers"


class Route(NamedTuple):
    """Messages that a stage has stored as `(name, "owners")` and `(name, "offsets")`.

    They ask for cells of the `grids`, whose answers are `(name, "values")`; or, given a way `how`, they
    carry those values into one grid. An owner past the last device along the halo's axes is nobody.
    """

    name: Hashable
    halo: Halo
    grids: tuple[Tensor, ...]
    how: str = ""


class Stage(NamedTuple):
    kernel: Kernel
    routes: tuple[Route, ...]


class _Message(NamedTuple):
    halo: Halo
    owner: Value
    offset: Value


class _Outline(NamedTuple):
    """What a stage is to give."""

    stores: dict[Hashable, Store]
    paints: dict[Hashable, Paint]
    routes: list[Route]


def stray_stages(region: Region) -> list[Stage]:
    """They run in order, each kernel before its routes, and change the region's outputs in place."""
    return _StrayRows(region).stages()


class _StrayRows(Rows):
    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.batch = region.batch
        number = self.draft.column(NUMBERS, Buffer(index_type(region.rows), (1, self.batch, 1)))
        self.active, self.number = self.draft.by("ge", number, 0), self.draft.by("max", number, 0)
        self.answers: dict[_Message, dict[Tensor, Value]] = {}

    def coordinate(self, stride: int, size: int) -> Value:
        return self.draft.digit(self.number, stride, size, self.region.rows)

    def _place(self, buffer: Buffer, before: int, after: int) -> Value:
        first, last = (self.draft.literal(index, np.int32) for index in (before, after))
        return self.draft.offset([first, self.number, last], buffer.shape)

    def own(self, tensor: Tensor, buffer: Buffer, before: int, after: int) -> Value:
        return self.draft.load(tensor, flat(tensor), self._place(buffer, before, after))

    def read(self, visit: Visit) -> Value:
        """An answer is a stand-in until the stages are cut, which gives it a column."""
        grid = visit.op.inputs[0]
        if not visit.halo.routed_dims:
            return self.draft.load(grid, flat(grid), self.draft.offset(visit.cell, visit.halo.local_shape))
        message = self._message(visit)
        answer = self.draft.column((message, grid), Buffer(grid.dtype, (1, self.batch, 1)))
        self.answers.setdefault(message, {})[grid] = answer
        return answer

    def _message(self, visit: Visit) -> _Message:
        draft, halo, local, homes = self.draft, visit.halo, list(visit.cell), []
        parts = tuple(halo.layout.mesh.parts(halo.layout.axes_of(dim)) for dim in halo.routed_dims)
        for dim in halo.routed_dims:
            block = halo.layout.local_shape[dim]
            homes.append(draft.by("div", local[dim], block))
            local[dim] = draft.by("add", draft.by("rem", local[dim], block), halo.widths[dim])
        owner = self._unless_masked(visit.mask, draft.offset(homes, parts), halo.layout.mesh.parts(halo.axes))
        return _Message(halo, owner, draft.offset(local, halo.local_shape))

    def _unless_masked(self, mask: Value, value: Value, otherwise: int = NOWHERE) -> Value:
        return self.draft.where(self.draft.all_of([self.active, mask]), value, self.draft.like(otherwise, value))

    def _columns(self, values: Sequence[Value]) -> Store:
        return Store(Buffer(self.draft.dtype(values[0]), (len(values), self.batch, 1)), tuple(values))

    def _addressed(self, name: Hashable, messages: Sequence[_Message]) -> dict[Hashable, Store]:
        _, owners, offsets = zip(*messages)
        return {(name, "owners"): self._columns(owners), (name, "offsets"): self._columns(offsets)}

    def _last_stage(self) -> _Outline:
        last = _Outline({}, {}, [])
        for sink in self.region.sinks:
            buffer, values = self.store(sink)
            offsets = (
                self._unless_masked(self.active, self._place(buffer, *at)) for at in np.ndindex(buffer.shape[::2])
            )
            last.paints[sink.output] = Paint(flat(sink.output), "set", tuple(offsets), values)
        for grid, puts in self.region.chains.items():
            visits, values = zip(*self.writes(puts))
            halo, how = visits[0].halo, puts[0].how
            if halo.routed_dims:
                last.stores.update(self._addressed(grid, list(map(self._message, visits))))
                last.stores[grid, "values"] = self._columns(values)
                last.routes.append(Route(grid, halo, (grid,), how))
            else:
                offsets = (
                    self._unless_masked(v.mask, self.draft.offset(v.cell, halo.local_shape)) for v in visits
                )
                last.paints[grid] = Paint(flat(grid), how, tuple(offsets), values)
        return last

    def _depths(self) -> list[int]:
        """For each value, how many answers it has to wait for one after another."""
        asked = {answer: message for message, answers in self.answers.items() for answer in answers.values()}
        depths: list[int] = []
        for value, step in enumerate(self.draft.steps):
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
            outlines[depth - 1].routes.append(Route(name, halo, grids))
            buffer = Buffer(grids[0].dtype, (len(messages), self.batch, len(grids)))
            for i, j in np.ndindex(buffer.shape[::2]):
                given[self.answers[messages[i]][grids[j]]] = self.draft.column((name, "values"), buffer, i, j)
        stages = []
        for outline, kept in zip(outlines, self._keep(outlines, depths, set(given))):
            stages.append(
                Stage(self.draft.kernel(self.batch, outline.stores, outline.paints, given), tuple(outline.routes))
            )
            given |= kept
        return stages

    def _keep(
        self, outlines: Sequence[_Outline], depths: Sequence[int], answers: set[Value]
    ) -> list[dict[Value, Value]]:
        """Has each stage store what it made from answers and a later one needs. Gives the columns that hold it."""
        maker: dict[Value, int] = {}
        kept: list[dict[Value, None]] = [{} for _ in outlines]
        for i, outline in enumerate(outlines):
            for value in self.draft.needed(written(outline.stores.values(), outline.paints.values()), maker):
                if value in maker:
                    kept[maker[value]][value] = None
                elif depths[value] and value not in answers:
                    maker[value] = i
        columns: list[dict[Value, Value]] = [{} for _ in outlines]
        for i, values in enumerate(kept):
            for dtype in dict.fromkeys(map(self.draft.dtype, values)):
                name = ("kept", i, dtype)
                store = outlines[i].stores[name] = self._columns(
                    [v for v in values if self.draft.dtype(v) == dtype]
                )
                columns[i] |= {
                    value: self.draft.column(name, store.buffer, at) for at, value in enumerate(store.values)
                }
        return columns
