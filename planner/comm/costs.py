"""The cost model. The solver minimises this cost, a plan states it, and `rank_meshes` sorts by it.

Its unit is one byte sent over the fastest link:

    cost = trip count × ((bytes sent + latency × collectives) × link cost + WORK × (written + READ × read))

In addition, a large tensor pays `WASTE` for each byte that a device holds beyond its even share.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.comm.halo import Halo
from planner.comm.reshard import steps_between
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale

# The cost of writing one byte to memory.
WORK = 0.25
# An operand costs this share of a result. It is not zero, since a free tensor is charged to its readers alone.
READ = 0.25
# The cost of each byte of a large tensor that a device holds beyond its even share.
WASTE = 1.0
# The further cost of each byte of each extra copy of a large tensor. It makes replication a last resort.
REPLICATION = 1000.0
# Routing first sorts the elements by their owners, and so costs this many times as much as just sending them.
ROUTING = 12.0
# An all-to-all sends a message to each partner. With more partners than this, its run time and its compile time
# grow with their number.
PARTNERS = 64


class Work(NamedTuple):
    """What one device does to run an op once. The solver prices this count, and the time estimate times it.

    Attributes:
        read: The bytes of the operands, and of any intermediate results that the op reads back.
        written: The bytes of the results, and of those intermediate results.
        flops: The arithmetic operations.
        scattered: The bytes that it accesses at computed indices. An update counts as a read and a write.
        untouched: The part of `read` and `written` that is only held, such as the rest of a buffer that is updated
            in place. It takes no time, but the solver still charges for it, since it takes room.
    """

    read: float
    written: float
    flops: float = 0
    scattered: float = 0
    untouched: float = 0


@dataclass(frozen=True)
class Costs:
    """The prices of work, memory and traffic for one program on one mesh.

    Attributes:
        mesh: The devices, and the relative cost of their links.
        scale: Which tensors count as large, and the latency of a collective.
        waste: The price of a byte beyond a device's even share. A tight memory limit raises it.
    """

    mesh: ProcessMesh
    scale: Scale
    waste: float = WASTE
    _prices: dict[tuple[Layout, Layout, int], float] = field(default_factory=dict, compare=False, repr=False)

    def sending(self, traffic: Iterable[Traffic]) -> float:
        """Return the cost of these collectives."""
        latency = self.scale.latency / self.mesh.size
        return sum((size + latency * count) * self.mesh.link_cost(axes) for size, count, axes in traffic)

    def working(self, work: Work) -> float:
        """Return the cost of an op's memory traffic. Arithmetic is left out: these codes are bound by memory."""
        return WORK * (work.written + READ * work.read)

    def wasting(self, layout: Layout, itemsize: int) -> float:
        """Return the penalty for a large tensor of which a device holds more than its even share."""
        size = math.prod(layout.shape)
        if not self.scale.is_large(size):
            return 0.0
        share = size / self.mesh.size
        return (self.waste * (layout.local_size - share) + REPLICATION * share * (layout.replicas - 1)) * itemsize

    def holding(self, layout: Layout, itemsize: int) -> float:
        """Return the cost of writing a tensor in this layout and of keeping it."""
        return WORK * layout.local_size * itemsize + self.wasting(layout, itemsize)

    def halo(self, halo: Halo, strays: float, itemsize: int) -> float:
        """Return the cost of exchanging and holding a halo, checking for strays, and routing `strays` indices."""
        exchange = self.sending([Traffic(halo.size * itemsize, halo.estimated_collectives, halo.axes)])
        routing = ROUTING * strays * (itemsize + 4) + self.scale.latency / self.mesh.size
        return exchange + 4 * self.waste * halo.size * itemsize + routing

    def resharding(self, source: Layout, target: Layout, itemsize: int) -> float:
        """Return the cost of bringing a tensor from one layout into another, and of any memory that this adds."""
        if (price := self._prices.get(key := (source, target, itemsize))) is None:
            price = self._prices[key] = 0.0 if source == target else self._resharding(*key)
        return price

    def _resharding(self, source: Layout, target: Layout, itemsize: int) -> float:
        cost = 0.0
        for step in steps_between(source, target):
            sent = self.sending(step.traffic(itemsize))
            if step.kind == "all_to_all":
                # One part stays on the device. It is still copied, so it counts half.
                parts = self.mesh.parts(step.axes)
                sent *= (1 - 0.5 / parts) * max(1, parts / PARTNERS)
            cost += sent * (ROUTING if step.kind == "route" else 1)
        return cost + max(0.0, self.holding(target, itemsize) - self.holding(source, itemsize))
