"""What a device needs of an operand to slide windows over it: its share of the positions, plus a halo."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.comm.movement import Schedule, Segment, slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout


class Slide(NamedTuple):
    """Along `dim` the operand is spread `spacing` apart from index `low` on. Position i reads `span` of that
    from `i * stride` on. The positions run along dimension `along` of the op's tensor number `owner`.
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
    """The exchange of an op whose input number `operand` is read in windows; it does this `times` over."""

    slides: tuple[Slide, ...]
    operand: int = 0
    times: int = 1

    def schedules(self, layouts: Sequence[Layout]) -> Iterator[tuple[Slide, Schedule]]:
        """One for each split dimension, given the layouts of the inputs and then the outputs."""
        operand = layouts[self.operand]
        for slide in self.slides:
            if axes := operand.axes_of(slide.dim):
                positions = layouts[slide.owner].local_shape[slide.along]
                segment = Segment(0, 0, slide.low, operand.shape[slide.dim], 1, slide.spacing)
                pitch, length = positions * slide.stride, (positions - 1) * slide.stride + slide.span
                block = operand.local_shape[slide.dim]
                yield slide, Schedule((segment,), (block,), operand.mesh.parts(axes), pitch, length)

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        operand = inputs[self.operand]
        shape, traffic = list(operand.local_shape), []
        for slide, schedule in self.schedules([*inputs, *outputs]):
            traffic += schedule.traffic(operand, slide.dim, slab_size(shape, slide.dim) * itemsize)
            shape[slide.dim] = schedule.length
        return traffic * self.times


def span(size: int, spacing: int) -> int:
    """How far so many elements reach when they are `spacing` apart."""
    return (size - 1) * int(spacing) + 1
