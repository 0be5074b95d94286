"""The halo that a convolution or sliding window needs: all the cells that a device's own windows cover."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.comm.halo import HaloSchedule
from planner.comm.movement import Schedule, Segment
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout


class Slide(NamedTuple):
    """How a window slides along one dimension of an operand.

    The operand is first dilated and padded, so that its element j is at `low + j * spacing`. Window i then covers
    `span` places, starting at `i * stride`.

    Attributes:
        dim: The dimension of the operand.
        low: The padding before the operand's first element.
        spacing: The operand's dilation.
        stride: The distance from one window to the next.
        span: The extent of one window, with its own dilation.
        owner: Which of the op's tensors has an element for each window, counting inputs and then outputs.
        along: The dimension of that tensor that counts the windows.
    """

    dim: int
    low: int
    spacing: int
    stride: int
    span: int
    owner: int
    along: int


@dataclass(frozen=True)
class Windows:
    """The `Exchange` of an op that reads an input in sliding windows.

    Attributes:
        slides: One for each dimension along which the window does anything.
        operand: The position of that input.
        times: How many halos of this shape the op fills or folds.
    """

    slides: tuple[Slide, ...]
    operand: int = 0
    times: int = 1

    def exchange(self, layouts: Sequence[Layout]) -> HaloSchedule:
        """Return the operand's halo, given the layouts of the op's inputs and then its outputs.

        Only split dimensions are widened. Along those the fill also does the padding and the dilation.
        """
        operand, schedules = layouts[self.operand], []
        for slide in self.slides:
            if axes := operand.axes_of(slide.dim):
                windows = layouts[slide.owner].local_shape[slide.along]
                segment = Segment(0, 0, slide.low, operand.shape[slide.dim], 1, slide.spacing)
                pitch, length = windows * slide.stride, (windows - 1) * slide.stride + slide.span
                block, parts = operand.local_shape[slide.dim], operand.mesh.parts(axes)
                schedules.append((slide.dim, Schedule((segment,), (block,), parts, pitch, length)))
        return HaloSchedule(operand, tuple(schedules))

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        return list(self.exchange([*inputs, *outputs]).traffic(itemsize)) * self.times


def span(size: int, spacing: int) -> int:
    """Return the extent of `size` elements that are `spacing` apart: `span(3, 2)` is 5."""
    return (size - 1) * int(spacing) + 1
