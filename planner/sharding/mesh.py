"""The shape of a mesh of devices, without the devices themselves."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from planner.sharding.hardware import Hardware, checked_hardware

MAX_DEVICES = 2**20
MAX_AXES = 6
DEFAULT_NAMES = ("x", "y", "z", "u", "v", "w")

Axes = tuple[int, ...]


@dataclass(frozen=True, init=False)
class ProcessMesh:
    """A mesh that can be planned for. `ProcessMesh((32, 32), ("x", "y"))` has 1,024 devices, in row-major order.

    Attributes:
        shape: The number of devices along each axis.
        axis_names: The name of each axis.
        link_costs: The cost of sending a byte along each axis, relative to the other axes.
        hardware: The kind of device, given as a preset such as "h100" or as a dict of rates. With it, plans
            estimate their time, and the default `link_costs` follow from which axes cross between hosts. Each host
            is assumed to hold consecutive devices.
    """

    shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    link_costs: tuple[float, ...] = field(repr=False)
    hardware: Hardware | None = field(default=None, repr=False, compare=False)

    def __init__(
        self,
        shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
        link_costs: Sequence[float] | None = None,
        *,
        hardware: Any = None,
    ) -> None:
        sizes = _checked_sizes(shape)
        names = DEFAULT_NAMES[: len(sizes)] if axis_names is None else axis_names
        names = (names,) if isinstance(names, str) else tuple(names)
        if len(names) != len(sizes) or len(set(names)) != len(names):
            raise ValueError(f"A mesh of shape {sizes} needs {len(sizes)} different axis names, not {names}.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "hardware", None if hardware is None else checked_hardware(hardware))
        if self.hardware and link_costs is None:
            link_costs = [self.hardware.link_bandwidth / self.bandwidth([axis]) for axis in range(len(sizes))]
        costs = (1.0,) * len(sizes) if link_costs is None else tuple(map(float, link_costs))
        if len(costs) != len(sizes) or not all(0 < cost < math.inf for cost in costs):
            raise ValueError(f"link_costs needs one positive number for each mesh axis, not {link_costs}.")
        object.__setattr__(self, "axis_names", names)
        object.__setattr__(self, "link_costs", costs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def live_axes(self) -> Axes:
        """The axes with more than one device. Only these can split an array."""
        return tuple(axis for axis, size in enumerate(self.shape) if size > 1)

    def parts(self, axes: Iterable[int]) -> int:
        """The number of blocks that splitting over these axes makes."""
        return math.prod(self.shape[axis] for axis in axes)

    def names(self, axes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.axis_names[axis] for axis in axes)

    def link_cost(self, axes: Iterable[int]) -> float:
        """The cost of a byte on the most expensive of these axes."""
        return max((self.link_costs[axis] for axis in axes), default=1.0)

    def leaves_host(self, axis: int) -> bool:
        """Whether some devices along this axis are in different hosts."""
        per_host = self.hardware.devices_per_host if self.hardware else self.size
        return self.shape[axis] > 1 and self.size > per_host and bool(per_host % math.prod(self.shape[axis:]))

    def bandwidth(self, axes: Iterable[int]) -> float:
        """The bytes per second of the slowest link along these axes. The mesh must have `hardware`."""
        assert self.hardware
        return (
            self.hardware.network_bandwidth if any(map(self.leaves_host, axes)) else self.hardware.link_bandwidth
        )

    def position(self, device: int, axes: Iterable[int]) -> int:
        """A device's index along `axes`, counted with the first of them as the most significant."""
        if not 0 <= device < self.size:
            raise IndexError(f"The mesh {self} has devices 0 to {self.size - 1}, not {device}.")
        index = 0
        for axis in axes:
            index = index * self.shape[axis] + device // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
        return index

    def __str__(self) -> str:
        return "(" + ", ".join(f"{name}={size}" for name, size in zip(self.axis_names, self.shape)) + ")"


def _checked_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"A mesh shape is a sequence of integers such as (8, 8), not {shape!r}.") from None
    if not 1 <= len(sizes) <= MAX_AXES or min(sizes) < 1:
        raise ValueError(f"A mesh has 1 to {MAX_AXES} axes of at least one device each, not {sizes}.")
    if math.prod(sizes) > MAX_DEVICES:
        raise ValueError(f"A mesh of shape {sizes} is past the limit of {MAX_DEVICES:,} devices.")
    return sizes
