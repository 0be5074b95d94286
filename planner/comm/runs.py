"""The sizes and the traffic of exchanges in which each device sends a *run* of its elements to each other device.

Sorts, searches in a split table and scatters that set all work in this way. The lengths of the runs are known only
at run time, so they are sent in as many rounds of a fixed capacity as it takes. A plan states the traffic of
shuffled data, in which every element changes device. Data that is nearly in place takes fewer rounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.rounds import FEWEST_SLOTS, all_to_all_axes, capacity_for
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, ceil_div
from planner.sharding.mesh import Axes, ProcessMesh

# Shuffled data takes this many rounds. More would follow the number of moved elements more closely, but each has a
# latency.
ROUNDS = 32
# Among fewer devices, sending runs directly never costs more than relaying them.
FEWEST_TO_RELAY = 4
# Each step of the search for a sort's splitters settles this many bits of the keys.
SPLITTER_BITS = 4


@dataclass(frozen=True)
class RunRounds:
    """The rounds in which runs are sent.

    Attributes:
        mesh: The mesh of devices.
        axes: The mesh axes along which runs are sent.
        elements: How many elements each device has.
        rounds: How many rounds they take if they are shuffled.
    """

    mesh: ProcessMesh
    axes: Axes
    elements: int
    rounds: int = ROUNDS

    @property
    def devices(self) -> int:
        return self.mesh.parts(self.axes)

    @property
    def capacity(self) -> int:
        """The slots for each device in one round."""
        fewest = min(ceil_div(FEWEST_SLOTS, self.devices), capacity_for(self.elements, self.devices))
        return max(ceil_div(self.elements, self.rounds * self.devices), fewest, 1)

    @property
    def can_relay(self) -> bool:
        return self.devices >= FEWEST_TO_RELAY

    @property
    def relay_capacity(self) -> int:
        """How many elements a device can hold for each other device, while it relays them."""
        return capacity_for(self.elements, self.devices)

    @property
    def outbox(self) -> int:
        """The length of the buffer from which a device sends its own runs, or those that it relays."""
        return max(self.elements, self.devices * self.relay_capacity * self.can_relay)

    def traffic(self, itemsize: int, arrays: int = 1) -> Traffic:
        """The traffic of sending all the elements, if they are spread evenly, in this many arrays."""
        hops = len(all_to_all_axes(self.mesh, self.axes))
        # Before the rounds, the devices tell each other the runs' lengths, and agree on the number of rounds.
        return Traffic(hops * self.elements * itemsize, hops * (self.rounds * arrays + 1) + 1, self.axes)


@dataclass(frozen=True)
class SortedRuns:
    """The `Exchange` of a sort along a split dimension: counts to find the splitters, and then the elements.

    Attributes:
        dim: The dimension that is sorted.
        itemsizes: The bytes of one element of each operand.
        keys: How many of the first operands are the keys.
    """

    dim: int
    itemsizes: tuple[int, ...]
    keys: int

    def rounds(self, layout: Layout) -> RunRounds:
        return RunRounds(layout.mesh, layout.axes_of(self.dim), layout.local_shape[self.dim])

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        rounds = self.rounds(inputs[0])
        if not rounds.axes:
            return []
        lines = inputs[0].local_size // max(rounds.elements, 1)
        steps = sum(8 * max(size, 4) for size in self.itemsizes[: self.keys]) // SPLITTER_BITS
        counts = 4 * rounds.devices * steps * 2**SPLITTER_BITS
        elements = rounds.traffic(sum(self.itemsizes), len(set(self.itemsizes)))
        return [Traffic(lines * (counts + elements.size), lines * (steps + 2 + elements.collectives), rounds.axes)]
