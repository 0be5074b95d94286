"""The two collective ops that follow a region whose rows can stray: the route, and the exchange along it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from planner.comm.rounds import StrayRounds
from planner.ir import ops
from planner.ir.graph import Op
from planner.ir.tensor import Tensor
from planner.kernel.builder import Kernel
from planner.kernel.program import KernelProgram
from planner.lower.particles.by_index import Phase
from planner.lower.particles.by_row import RoundKernels
from planner.lower.particles.region import TILE_ROW_BYTES, Region, halo_of

# The number of arrays that make up a route without loans.
ROUTE_ARRAYS = 4


@dataclass(frozen=True, eq=False, repr=False)
class StrayRoute(Op):
    """`destinations -> order, starts, arrivals, maxima`: works out which rows go to which device.

    `order` lists the strays' row numbers, sorted by destination, and `starts` says where each destination's run
    begins. `arrivals` counts the rows that will come from each device. `maxima` holds the largest counts on any
    device, from which all devices work out the same number of rounds.

    Attributes:
        rounds: The size of a round, and the devices that take part in it.
        counting_sort: The generated code that lists the strays, or `None` if XLA's sort does.
        lent_cells: The size of a block and its halo, if a crowded block may be lent to the devices that have
            strays for it, and otherwise zero. A fifth output then says who borrows from whom.
    """

    rounds: StrayRounds
    counting_sort: KernelProgram | None
    lent_cells: int = 0
    kind = "stray_route"
    is_auxiliary = is_collective = True

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class StrayExchange(Op):
    """`*route, *results, *operands -> *results`: runs a region again for its strays, and corrects its results.

    Attributes:
        region: The region whose strays it serves.
        rounds: The size of a round, and the devices that take part in it.
        by_row: The kernels for strays that go to one device as a whole row, or `None` if no stray can.
        by_index: The phases for strays whose indices go to different devices. Empty if no stray's can.
        names: The name by which the kernels know each input after the route.
    """

    region: Region
    rounds: StrayRounds
    by_row: RoundKernels | None
    by_index: tuple[Phase, ...]
    names: tuple[Hashable, ...]
    kind = "stray_exchange"
    is_auxiliary = is_collective = works_in_place = True

    @property
    def kernels(self) -> list[Kernel]:
        return [*(self.by_row.kernels if self.by_row else ()), *(phase.kernel for phase in self.by_index)]

    @property
    def route_arrays(self) -> int:
        """How many of the inputs make up the route."""
        return len(self.inputs) - len(self.names)

    @property
    def has_loans(self) -> bool:
        """Whether devices may borrow crowded blocks. The route's last array then says which."""
        return self.route_arrays > ROUTE_ARRAYS

    @property
    def borrowed(self) -> list[Tensor]:
        """The grids that are read on the device that serves a stray."""
        operands = self.by_row.serve.operands if self.by_row else ()
        tensors = (name for name in dict.fromkeys(operands) if isinstance(name, Tensor))
        return [tensor for tensor in tensors if not set(tensor.layout.axes).isdisjoint(self.rounds.axes)]

    @property
    def in_place_results(self) -> list[Tensor]:
        """Those that the region has written in place. The exchange only corrects the region's results."""
        region = self.region
        return [own for own, before in zip(self.outputs, region.outputs) if before in region.in_place_results]

    @property
    def xla_tile(self) -> int | None:
        """The most rows in a tile if XLA runs the kernels, or `None` if they run as generated code."""
        return None if self.region.is_native else self.region.batch

    @property
    def stray_bytes(self) -> int:
        """The bytes that are sent for one stray, there and back."""
        if self.by_row:
            return self.by_row.row_bytes
        sent = sum(
            each.size * (4 + len(each.grids) * each.grids[0].dtype.itemsize)
            for phase in self.by_index
            for each in phase.messages
        )
        return sent // self.region.batch

    @property
    def expected_share(self) -> float | None:
        """The share of the rows that is expected to stray, if the planner can tell."""
        shares = (halo_of(op).strays for op in self.region.bodies[0].ops if isinstance(op, ops.Indexing))
        return max((share for share in shares if share is not None), default=None)

    @property
    def expected_bytes(self) -> int:
        return int((self.expected_share or 0) * self.region.rows * self.stray_bytes)

    @property
    def reason(self) -> str:
        """What the plan says about this op."""
        expected = "" if self.expected_share is None else f"; {self.expected_share:.1%} are expected to"
        how = f"as rows, {self.rounds.slots:,} a round" if self.by_row else "index by index"
        return f"particles that pass the halo travel {how}{expected}"

    def scratch_bytes(self) -> int:
        buffers = self.rounds.slots * (3 * self.by_row.row_bytes + self.by_row.saved_bytes) if self.by_row else 0
        return max(buffers, self.region.batch * TILE_ROW_BYTES * bool(self.by_index))

    def __str__(self) -> str:
        return f"{self.kind}[{self.stray_bytes} bytes a stray]"
