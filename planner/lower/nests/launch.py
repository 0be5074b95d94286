"""The op that runs a loop nest on each device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planner.ir.tensor import Tensor
from planner.kernel.launch import Launch
from planner.kernel.offsets import walk
from planner.kernel.program import While
from planner.lower.particles.region import TILE_ROW_BYTES
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class NestLaunch(Launch):
    """Runs a `LoopNest` on a device's own rows. It has the nest's inputs and outputs, and no body.

    Attributes:
        grids: How many of the last inputs and outputs are grids.
        steps_per_row: An estimate of the instructions that a row runs.
        xla_tile: The number of rows that XLA runs at a time, or `None` if the nest runs as generated code.
    """

    grids: int
    steps_per_row: int
    xla_tile: int | None
    kind = "loop_nest"

    @property
    def in_place_results(self) -> Sequence[Tensor]:
        return self.outputs[len(self.outputs) - self.grids :]

    @property
    def has_while_loops(self) -> bool:
        assert self.kernel
        return any(isinstance(each, While) for each in walk(self.kernel.program.statements))

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        return inputs[0].local_shape[0] * self.steps_per_row

    def scratch_bytes(self) -> int:
        assert self.kernel
        own = sum(buffer.size * buffer.dtype.itemsize for buffer in self.kernel.program.scratch)
        return own if self.xla_tile is None else self.xla_tile * (TILE_ROW_BYTES + own)

    def __str__(self) -> str:
        return f"loop_nest[{self.implementation}]"
