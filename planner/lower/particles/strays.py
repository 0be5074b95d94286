"""The ops that follow a region whose rows can stray: their route, and the exchange along it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from planner.comm.parcels import Rounds
from planner.ir import ops
from planner.ir.graph import Op
from planner.lower.particles.region import TILE_ROW_BYTES, Region, halo_of
from planner.lower.particles.scattered import Stage
from planner.lower.particles.travel import Trip

# How many arrays a route is.
ROUTE = 4


@dataclass(frozen=True, eq=False, repr=False)
class StrayRoute(Op):
    """`destinations -> order, starts, arrivals, most`: which rows go to whom, and in what order.

    `order` has the strays' numbers by destination, each from its entry in `starts` on, and `arrivals` says how
    many come from each device. `most` has the counts that set the number of rounds, on which all devices agree.
    """

    rounds: Rounds
    is_native: bool
    kind = "stray_route"
    is_auxiliary = is_collective = True

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, eq=False, repr=False)
class StrayExchange(Op):
    """`*route, *results, *operands -> *results`: does the `region` again for its strays, if there are any.

    Rows make the `trip`, if they can, and scattered ones go through the `stages`. Kernels know the
    results and operands by their `names`.
    """

    region: Region
    rounds: Rounds
    trip: Trip | None
    stages: tuple[Stage, ...]
    names: tuple[Hashable, ...]
    kind = "stray_exchange"
    is_auxiliary = is_collective = works_in_place = True

    @property
    def stray_bytes(self) -> int:
        """What one stray sends and receives."""
        if self.trip:
            return self.trip.row_bytes
        deliveries = (each for stage in self.stages for each in stage.deliveries)
        sent = sum(each.messages * (4 + len(each.grids) * each.grids[0].dtype.itemsize) for each in deliveries)
        return sent // self.region.batch

    @property
    def expected_share(self) -> float | None:
        shares = (halo_of(op).strays for op in self.region.bodies[0].ops if isinstance(op, ops.Indexing))
        return max((share for share in shares if share is not None), default=None)

    @property
    def expected_bytes(self) -> int:
        return int((self.expected_share or 0) * self.region.rows * self.stray_bytes)

    @property
    def reason(self) -> str:
        expected = "" if self.expected_share is None else f"; {self.expected_share:.1%} are expected to"
        how = f"as rows, {self.rounds.slots:,} a round" if self.trip else "index by index"
        return f"particles that pass the halo travel {how}{expected}"

    def scratch_bytes(self) -> int:
        parcels = 3 * self.rounds.slots * self.trip.row_bytes if self.trip else 0
        return max(parcels, self.region.batch * TILE_ROW_BYTES * bool(self.stages))

    def __str__(self) -> str:
        return f"{self.kind}[{self.stray_bytes} bytes a stray]"
