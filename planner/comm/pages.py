"""How a split table or grid is cut into pages, and how many pages of other devices a device can hold.

An *entry* is what one index selects, such as the three components of a position. A *page* is a run of entries in
one device's block. A *ghost* is a copy of another device's page. A device keeps its ghosts in a buffer behind its
own pages, and finds them through a *directory* that has a number for each page of the whole array.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from planner.comm.rounds import all_to_all_axes
from planner.comm.traffic import Traffic
from planner.sharding.layout import Factor, Layout, ceil_div
from planner.sharding.mesh import Axes, ProcessMesh

# What a device needs for each page of the whole array: the directory, the requests, and their ranks.
DIRECTORY_BYTES = 16
# One message carries this share of a device's own pages.
MESSAGE_SHARE = 1 / 8
# The ghosts that a device is expected to need, as a share of its block, if its rows lie where the block does.
SURFACE = 0.5
# The expected number of rounds in which ghosts are sent.
EXPECTED_ROUNDS = 2
# With at most this many devices, each counts as a neighbour of all the others.
FEW_DEVICES = 9


@dataclass(frozen=True)
class Paging:
    """The pages of one array. They are numbered device by device.

    Attributes:
        layout: How the array is split.
        itemsize: The bytes of an element.
        width: The elements of an entry.
        entries: The entries of a page, which is a power of two.
        capacity: The most ghosts that a device holds at once.
        few_devices: The most devices among which all count as neighbours.
    """

    layout: Layout
    itemsize: int
    width: int
    entries: int
    capacity: int = 0
    few_devices: int = FEW_DEVICES

    @classmethod
    def of(cls, layout: Layout, itemsize: int, width: int) -> Paging:
        """The smallest pages with which the directory takes no more memory than the device's block."""
        entries = ceil_div(DIRECTORY_BYTES * layout.mesh.parts(layout.axes), width * itemsize)
        return cls(layout, itemsize, width, 2 ** (min(entries, layout.local_size // width) - 1).bit_length())

    @property
    def mesh(self) -> ProcessMesh:
        return self.layout.mesh

    @property
    def axes(self) -> Axes:
        return self.layout.axes

    @property
    def devices(self) -> int:
        return self.mesh.parts(self.axes)

    @property
    def page_size(self) -> int:
        """The elements of a page."""
        return self.entries * self.width

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.itemsize

    @property
    def own_pages(self) -> int:
        return ceil_div(self.layout.local_size, self.page_size)

    @property
    def pages(self) -> int:
        """The pages of all devices together."""
        return self.devices * self.own_pages

    @property
    def remote_pages(self) -> int:
        return self.pages - self.own_pages

    @property
    def can_overflow(self) -> bool:
        return self.capacity < self.remote_pages

    @property
    def slots(self) -> int:
        """The pages in a device's buffer: its own, and then its ghosts."""
        return self.own_pages + self.capacity

    @cached_property
    def shifts(self) -> tuple[tuple[int, ...], ...]:
        """The periodic shift along the mesh axes to each neighbour. A neighbour gets messages of its own.

        All other devices share all-to-alls, which waste most of their room if only a few devices are asked.
        """
        shape = [self.mesh.shape[axis] for axis in self.axes]
        if self.devices <= self.few_devices:
            return tuple(itertools.product(*map(range, shape)))[1:]
        shifts = itertools.product(*(dict.fromkeys((0, 1, size - 1)) for size in shape))
        return tuple(shift for shift in shifts if sum(map(bool, shift)) in (1, 2))

    @property
    def has_far_devices(self) -> bool:
        return len(self.shifts) + 1 < self.devices

    @property
    def message(self) -> int:
        """The pages in one message. An all-to-all divides them evenly between the devices."""
        pages = math.ceil(MESSAGE_SHARE * self.own_pages)
        return ceil_div(pages, self.devices) * self.devices if self.has_far_devices else pages

    @property
    def message_bytes(self) -> int:
        """The bytes of a message's pages and of their numbers."""
        return self.message * (self.page_bytes + 4)

    @property
    def held_bytes(self) -> int:
        """The memory for the buffer, the directory, and a message as it is packed, sent and received."""
        return self.slots * self.page_bytes + DIRECTORY_BYTES * self.pages + 3 * self.message_bytes

    def traffic(self, is_aligned: bool) -> Traffic:
        """What is expected to be sent. The array `is_aligned` if it is split as the rows that use it are."""
        blocks = min(SURFACE + (not is_aligned), self.devices - 1)
        messages = max(math.ceil(blocks * self.own_pages / self.message), 1) + EXPECTED_ROUNDS
        hops = len(all_to_all_axes(self.mesh, self.axes)) if self.has_far_devices else 1
        return Traffic(messages * self.message_bytes, 2 * messages * hops, self.axes)


def flat_factors(layout: Layout) -> list[Factor]:
    """The digits of an element's row-major offset, with the most significant first. The last is never split.

    Neighbouring digits are merged if both are whole, or if both only say which device has the element.
    """
    digits = [factor for factors in layout.factors for factor in factors if factor.size > 1 or factor.axes]
    merged: list[Factor] = []
    stride = math.prod(layout.shape)
    for _, size, axes, block in (*digits, Factor(1, 1, (), 1)):
        stride //= size
        last = merged[-1] if merged else None
        parts = layout.mesh.parts
        if last and (not (last.axes or axes) or (last.size == parts(last.axes) and size == parts(axes) > 1)):
            merged[-1] = Factor(stride, last.size * size, last.axes + axes, last.block * block)
        else:
            merged.append(Factor(stride, size, axes, block))
    return merged


def are_aligned(rows: Layout, table: Layout) -> bool:
    """Whether a device has the same share of the table as of the rows, such as the third eighth of both."""

    def shares(layout: Layout) -> list[tuple[Axes, int]]:
        size = math.prod(layout.shape)
        return [(each.axes, size // (each.stride * each.size)) for each in flat_factors(layout) if each.axes]

    return shares(rows) == shares(table)
