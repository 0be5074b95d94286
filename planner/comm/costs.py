"""The one cost function: the solver minimises it, a plan states it, and meshes are ranked by it.

Its unit is one byte sent over the fastest link.

    cost = trips × (bytes sent × link cost + latency × collectives + WORK × bytes written)

and a large tensor pays `WASTE` for each byte that a device holds beyond its even share.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from planner.comm.halo import Halo
from planner.comm.reshard import steps_between
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout
from planner.sharding.mesh import ProcessMesh
from planner.sharding.scale import Scale

WORK = 0.25
WASTE = 1.0
REPLICATION = 1000.0
# Routing sorts every element by its owner, which is far dearer than sending it.
ROUTING = 12.0
# An all-to-all has a message for each partner. Past this many their number sets its time, and XLA's to compile it.
PARTNERS = 64


@dataclass(frozen=True)
class Costs:
    mesh: ProcessMesh
    scale: Scale
    waste: float = WASTE
    _prices: dict[tuple[Layout, Layout, int], float] = field(default_factory=dict, compare=False, repr=False)

    def sending(self, traffic: Iterable[Traffic]) -> float:
        latency = self.scale.latency / self.mesh.size
        return sum((size + latency * count) * self.mesh.link_cost(axes) for size, count, axes in traffic)

    def holding(self, layout: Layout, itemsize: int) -> float:
        size = math.prod(layout.shape)
        cost = WORK * layout.local_size
        if self.scale.is_large(size):
            cost += self.waste * (layout.local_size - size / self.mesh.size)
            cost += REPLICATION * size / self.mesh.size * (layout.replicas - 1)
        return cost * itemsize

    def halo(self, halo: Halo, strays: float, itemsize: int) -> float:
        """Exchanging and holding a grid's halo, looking for strays, and routing so many indices."""
        exchange = self.sending([Traffic(halo.size * itemsize, halo.estimated_collectives, halo.axes)])
        routing = ROUTING * strays * (itemsize + 4) + self.scale.latency / self.mesh.size
        return exchange + 4 * self.waste * halo.size * itemsize + routing

    def resharding(self, source: Layout, target: Layout, itemsize: int) -> float:
        if (price := self._prices.get(key := (source, target, itemsize))) is None:
            price = self._prices[key] = 0.0 if source == target else self._resharding(*key)
        return price

    def _resharding(self, source: Layout, target: Layout, itemsize: int) -> float:
        cost = 0.0
        for step in steps_between(source, target):
            sent = self.sending(step.traffic(itemsize))
            if step.kind == "all_to_all":
                parts = self.mesh.parts(step.axes)
                sent *= (1 - 0.5 / parts) * max(1, parts / PARTNERS)  # a share stays, but is still copied
            cost += sent * (ROUTING if step.kind == "route" else 1)
        return cost + max(0.0, self.holding(target, itemsize) - self.holding(source, itemsize))
