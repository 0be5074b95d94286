"""Ops whose job is to communicate. The planner adds them on behalf of the user's ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from planner.comm.costs import Work
from planner.comm.halo import Halo, HaloSchedule
from planner.comm.reshard import ReshardStep
from planner.ir.graph import Op
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Reshard(Op):
    """One `step` on the way from one layout to another, such as an all-to-all or an all-reduce."""

    step: ReshardStep
    kind = "reshard"
    is_auxiliary = True

    @property
    def is_collective(self) -> bool:
        return self.step.kind != "slice"

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        """XLA copies the data once to pack it, and once more to unpack it."""
        work = super().work(inputs, outputs)
        return Work(2 * work.read, 2 * work.written)

    @property
    def remote_share(self) -> float:
        """In an all-to-all or an all-gather, a device receives one part from itself."""
        step = self.step
        return 1 - 1 / step.source.mesh.parts(step.axes) if step.kind in ("all_to_all", "all_gather") else 1

    def scratch_bytes(self) -> int:
        """Whole blocks of the first dimension are gathered straight into the result."""
        source = self.step.source
        splits_rows = self.step.kind == "all_gather" and all(split.dim == 0 for split in source.splits)
        return 0 if splits_rows and source.is_blocked(0) and not source.is_padded(0) else super().scratch_bytes()

    def __str__(self) -> str:
        return self.step.kind


@dataclass(frozen=True, eq=False, repr=False)
class HaloExchange(Op):
    """Sends strips between neighbouring blocks, along one dimension after another.

    Attributes:
        exchange: The strips.
        how: The reduction that a fold combines cells with. A fill puts its identity where there is no cell.
        halo: The description of the halo, if it serves paints or reads. Plans show it.
    """

    exchange: HaloSchedule
    how: str = "sum"
    halo: Halo | None = field(default=None, kw_only=True)
    is_auxiliary = is_collective = True

    def scratch_bytes(self) -> int:
        """With several dimensions, a partly widened block is stored between one and the next."""
        if len(self.traffic) > 1:
            return (self.inputs[0].local_bytes + self.output.local_bytes) // 2
        return super().scratch_bytes()

    def __str__(self) -> str:
        if self.halo:
            return f"{self.kind}{list(self.halo.widths)}"
        return f"{self.kind}[dims={[dim for dim, _ in self.exchange.schedules]}]"


@dataclass(frozen=True, eq=False, repr=False)
class HaloFill(HaloExchange):
    """`block -> block with its halo`."""

    kind = "halo_fill"
    absorbs_operands = True


@dataclass(frozen=True, eq=False, repr=False)
class HaloFold(HaloExchange):
    """`block with its halo -> block`. Each cell of the halo is combined into the cell that it stands for."""

    kind = "halo_fold"


@dataclass(frozen=True, eq=False, repr=False)
class ExclusiveScan(Op):
    """`running totals -> prefix`: gives each device the total of all the blocks before its own, like MPI's Exscan.

    The input holds running totals within each block, so a block's total is its last element along `axis`. The
    result has one element for each block there. That of the first block is undefined.

    Attributes:
        how: The reduction, as in `Cumulative`.
        axis: The split dimension.
        reverse: Whether the scan starts from the end, which exchanges "first" and "last" above.
    """

    how: str
    axis: int
    reverse: bool
    kind = "exclusive_scan"
    is_auxiliary = is_collective = True
