"""Fetches the cells that a stencil kernel needs from other devices, without copying the device's own block."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from planner.comm.halo import HaloSchedule
from planner.comm.movement import Schedule, Segment
from planner.ir.graph import Op
from planner.ir.inserted import halo_fill
from planner.ir.tensor import Tensor
from planner.lower.stencils.nest import Input, Nest


class Box(NamedTuple):
    """A tensor that holds part of an input.

    `starts` says, for each split dimension, where the part starts, counted from the first cell of the device's
    share.
    """

    tensor: Tensor
    starts: dict[int, int]


class _Window(NamedTuple):
    """Device p gets `length` cells along `dim`, from number `p * pitch + start` on, around the periodic box."""

    dim: int
    pitch: int
    start: int
    length: int


class HaloFetcher:
    """Collects the exchanges of one graph's kernels in `ops`. Kernels that need the same cells share them."""

    def __init__(self) -> None:
        self.ops: dict[Hashable, Op] = {}

    def boxes(self, nest: Nest, source: Input, cause: Op) -> list[Box]:
        """The block and the strips around it. Together they hold each cell of the input that the nest needs."""
        extent, tensor = nest.extents[source], source.tensor
        shifted, aligned = list[_Window](), list[_Window]()
        for axis, dim in source.dims:
            if tensor.layout.splits_of(dim):
                pitch, low = extent.ratio[axis] * nest.units[axis], extent.low[axis]
                # Where padding takes the place of periodic copies, or blocks differ in size, the block is of no
                # use.
                is_hidden = tensor.layout.is_padded(dim) and axis in extent.periodic
                is_aligned = pitch == tensor.layout.local_shape[dim] and not is_hidden
                (aligned if is_aligned else shifted).append(_Window(dim, pitch, low, pitch + extent.margins(axis)))
        starts = {window.dim: window.start for window in shifted} | {window.dim: 0 for window in aligned}
        boxes = [Box(block := self._fetch(tensor, shifted, cause), starts)]
        done: list[_Window] = []
        for window in aligned:
            high = window.start + window.length - window.pitch
            for start, length in ((window.start, -window.start), (window.pitch, high)):
                if length > 0:
                    # A strip gets the halos of earlier dimensions, which are the corners.
                    windows = [window._replace(start=start, length=length), *done]
                    own = starts | {each.dim: each.start for each in windows}
                    boxes.append(Box(self._fetch(block, windows, cause), own))
            if (window.start, high) != (0, 0):
                done.append(window)
        return boxes

    def _fetch(self, tensor: Tensor, windows: list[_Window], cause: Op) -> Tensor:
        if not windows:
            return tensor
        exchange = HaloSchedule(tensor.layout, tuple((each.dim, _schedule(tensor, each)) for each in windows))
        if (tensor, exchange) not in self.ops:
            self.ops[tensor, exchange] = halo_fill(tensor, exchange, "sum", cause)
        return self.ops[tensor, exchange].output


def _schedule(tensor: Tensor, window: _Window) -> Schedule:
    (dim, pitch, start, length), layout = window, tensor.layout
    size, parts = tensor.shape[dim], layout.mesh.parts(layout.axes_of(dim))
    laps = range(start // size, (start + (parts - 1) * pitch + length - 1) // size + 1)
    segments = tuple(Segment(0, 0, lap * size - start, size) for lap in laps)
    return Schedule(segments, (layout.local_shape[dim],), parts, pitch, length)
