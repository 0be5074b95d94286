"""Ops that the rewriter adds: reshards, and the halos of paints and reads."""

from __future__ import annotations

from dataclasses import dataclass

from planner.comm.halo import Halo
from planner.comm.reshard import ReshardStep
from planner.ir.dims import Einsum, pointwise
from planner.ir.graph import Op


@dataclass(frozen=True, eq=False, repr=False)
class Reshard(Op):
    """One `step` from a layout to another. A sum that `keeps_negative_zero` also sends a flag for each element."""

    step: ReshardStep
    keeps_negative_zero: bool = False
    kind = "reshard"
    is_auxiliary = True

    def __str__(self) -> str:
        return self.step.kind


@dataclass(frozen=True, eq=False, repr=False)
class HaloExchange(Op):
    """Strips travel between neighbours, along one dimension after another."""

    halo: Halo
    is_auxiliary = True

    def scratch_bytes(self) -> int:
        stops = len(self.traffic) > 1  # between one dimension and the next
        return (self.inputs[0].local_bytes + self.output.local_bytes) // 2 if stops else super().scratch_bytes()

    def __str__(self) -> str:
        return f"{self.kind}{list(self.halo.widths)}"


@dataclass(frozen=True, eq=False, repr=False)
class HaloFill(HaloExchange):
    """Takes a block to the block with its halo."""

    kind = "halo_fill"
    absorbs_operands = True


@dataclass(frozen=True, eq=False, repr=False)
class HaloFold(HaloExchange):
    """Takes a block with its halo to the block: each cell of the halo is combined into the one it stands for."""

    how: str
    kind = "halo_fold"


@dataclass(frozen=True, eq=False, repr=False)
class Identity(Op):
    """A grid of the value that changes nothing when combined in this way."""

    how: str
    kind = "identity"
    is_auxiliary = is_fusible = True


@dataclass(frozen=True, eq=False, repr=False)
class Combine(Op):
    """`grid, total -> grid`, where the total was accumulated apart, starting from an `Identity`."""

    how: str
    kind = "combine"
    is_auxiliary = is_fusible = True

    def dims(self) -> Einsum:
        return pointwise([self.output.shape] * 2, self.output.shape)
