"""How strays travel: in rounds of fixed capacity, so that a clump costs rounds and no memory."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

from planner.comm.costs import PARTNERS
from planner.sharding.layout import ceil_div
from planner.sharding.mesh import Axes, ProcessMesh

# Each size of an all-to-all is so many times the next, down to where its latency outweighs its bytes.
RUNG, FEWEST_SLOTS = 8, 2**12
# A neighbour across a face gets so many times the room of one across an edge.
FACE = 3
# Near rounds pay if a device and its neighbours are at most this share of all.
NEAR_SHARE = 0.6
# Capacity beyond an even share, so that evenly spread messages need one round.
SLACK = 1.125


def rungs(capacity: int, parts: int) -> list[int]:
    """The sizes at which parcels are sent, the largest first: `rungs(2**15, 8)` is `[32768, 4096, 512]`."""
    sizes = [capacity]
    while sizes[-1] >= RUNG and sizes[-1] // RUNG * parts >= FEWEST_SLOTS:
        sizes.append(sizes[-1] // RUNG)
    return sizes


def hops(mesh: ProcessMesh, axes: Axes) -> list[Axes]:
    """The axes of each all-to-all. Among many devices it goes one axis at a time, so each has few partners."""
    return [axes] if mesh.parts(axes) <= PARTNERS else [(axis,) for axis in axes]


def even_share(messages: int, parts: int) -> int:
    return min(messages, int(SLACK * messages / parts) + 8)


@dataclass(frozen=True)
class Rounds:
    """A round carries about `wanted` rows from each device, along the mesh axes of some grid dimensions: `rings`.

    Its slots lie in equal groups. A *far* round is an all-to-all, with as many groups for each device. Flows
    send most strays next door, so a *near* round gives all its groups to the neighbours.
    """

    mesh: ProcessMesh
    rings: tuple[Axes, ...]
    wanted: int

    @property
    def axes(self) -> Axes:
        return tuple(axis for ring in self.rings for axis in ring)

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(map(self.mesh.parts, self.rings))

    @property
    def parts(self) -> int:
        """How many devices a row can go to."""
        return self.mesh.parts(self.axes) if self.rings else 0

    @cached_property
    def _weights(self) -> dict[tuple[int, ...], int]:
        """Of the steps to the neighbours. There are none if an all-to-all would do nearly as well."""
        steps = itertools.product(*(dict.fromkeys((0, 1, side - 1)) for side in self.sides))
        moves = {step: sum(map(bool, step)) for step in steps}
        weights = {step: FACE if count == 1 else 1 for step, count in moves.items() if count in (1, 2)}
        return weights if len(weights) + 1 <= NEAR_SHARE * self.parts else {}

    @property
    def groups(self) -> int:
        return self.parts * max(ceil_div(sum(self._weights.values()), self.parts), 1)

    @property
    def group(self) -> int:
        """Whole vectors, which a kernel skips if they are empty."""
        return 8 * ceil_div(self.wanted, 8 * self.groups)

    @property
    def slots(self) -> int:
        return self.groups * self.group

    @property
    def capacity(self) -> int:
        """For each device, in a far round."""
        return self.slots // self.parts

    @cached_property
    def neighbours(self) -> dict[tuple[int, ...], int]:
        """For the step to each, its groups in a near round."""
        total = sum(self._weights.values())
        return {step: weight * self.groups // total for step, weight in self._weights.items()}

    @property
    def collectives(self) -> int:
        """In the code that sends one array, of which a round runs one branch."""
        return len(self.neighbours) + len(rungs(self.capacity, self.parts)) * len(hops(self.mesh, self.axes))
