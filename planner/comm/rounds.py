"""The sizes of the rounds in which strays are sent.

XLA needs static shapes, but the number of strays is known only at run time. So they are sent in as many *rounds*
of a fixed capacity as it takes. A clump of strays then costs more rounds, and no more memory.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

from planner.comm.costs import PARTNERS
from planner.sharding.layout import ceil_div
from planner.sharding.mesh import Axes, ProcessMesh

# An all-to-all is compiled for several sizes, each this many times the next.
SIZE_RATIO = 8
# The smallest of them has at least this many slots. Below that, latency costs more than the bytes.
FEWEST_SLOTS = 2**12
# A neighbour across a face of the block gets this many times the slots of one across an edge.
FACE_WEIGHT = 3
# Near rounds pay only if a device and its neighbours are at most this share of all devices.
NEAR_SHARE = 0.6
# The capacity for each device, over an even share, so that evenly spread messages need only one round.
SLACK = 1.125
# A group of slots is a whole number of vectors of this length, which a kernel skips if they are empty.
VECTOR_SLOTS = 8


def send_sizes(capacity: int, devices: int) -> list[int]:
    """The slots for each device with which a round can be sent, from the most to the fewest.

    A round takes the smallest size that holds its strays. `send_sizes(2**15, 8)` is `[32768, 4096, 512]`.
    """
    sizes = [capacity]
    while sizes[-1] >= SIZE_RATIO and sizes[-1] // SIZE_RATIO * devices >= FEWEST_SLOTS:
        sizes.append(sizes[-1] // SIZE_RATIO)
    return sizes


def all_to_all_axes(mesh: ProcessMesh, axes: Axes) -> list[Axes]:
    """The mesh axes of each all-to-all in an exchange over `axes`.

    Among many devices it goes along one axis at a time, so that each device has few partners.
    """
    return [axes] if mesh.parts(axes) <= PARTNERS else [(axis,) for axis in axes]


def capacity_for(messages: int, devices: int) -> int:
    """The slots for each device in a round, if a device has this many messages to send."""
    return min(messages, int(SLACK * messages / devices) + 8)


@dataclass(frozen=True)
class StrayRounds:
    """How the slots of a round are shared among the devices to which strays can be sent by row.

    The slots are in equal groups. A *far* round is an all-to-all, with the same number of groups for each device.
    But most strays go next door, so a *near* round gives all its groups to the neighbours.

    Attributes:
        mesh: The mesh of devices.
        axes_by_dim: The mesh axes of each grid dimension along which rows can stray. Empty if none go by row.
        min_slots: How many rows a round must be able to carry from each device.
    """

    mesh: ProcessMesh
    axes_by_dim: tuple[Axes, ...]
    min_slots: int

    @property
    def axes(self) -> Axes:
        return tuple(axis for axes in self.axes_by_dim for axis in axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of devices along each of those grid dimensions."""
        return tuple(map(self.mesh.parts, self.axes_by_dim))

    @property
    def devices(self) -> int:
        """The number of devices to which a row can be sent, counting its own."""
        return self.mesh.parts(self.axes) if self.axes_by_dim else 0

    @cached_property
    def _weights(self) -> dict[tuple[int, ...], int]:
        """The weight of each neighbour across a face or an edge. Empty if far rounds would do nearly as well."""
        shifts = itertools.product(*(dict.fromkeys((0, 1, size - 1)) for size in self.shape))
        moved_dims = {shift: sum(map(bool, shift)) for shift in shifts}
        weights = {
            shift: FACE_WEIGHT if count == 1 else 1 for shift, count in moved_dims.items() if count in (1, 2)
        }
        return weights if len(weights) + 1 <= NEAR_SHARE * self.devices else {}

    @property
    def groups(self) -> int:
        return self.devices * max(ceil_div(sum(self._weights.values()), self.devices), 1)

    @property
    def group_size(self) -> int:
        return VECTOR_SLOTS * ceil_div(self.min_slots, VECTOR_SLOTS * self.groups)

    @property
    def slots(self) -> int:
        return self.groups * self.group_size

    @property
    def capacity(self) -> int:
        """The slots for each device in a far round."""
        return self.slots // self.devices

    @cached_property
    def neighbours(self) -> dict[tuple[int, ...], int]:
        """The number of groups for each neighbour in a near round, by its periodic shift from this device."""
        total = sum(self._weights.values())
        return {shift: weight * self.groups // total for shift, weight in self._weights.items()}

    @property
    def collectives(self) -> int:
        """The collectives in the code that sends one array. A round runs only one branch of that code."""
        sizes = send_sizes(self.capacity, self.devices)
        return len(self.neighbours) + len(sizes) * len(all_to_all_axes(self.mesh, self.axes))
