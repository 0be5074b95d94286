"""How communication is counted, both by the solver and in a plan."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from planner.sharding.layout import Layout
from planner.sharding.mesh import Axes


class Traffic(NamedTuple):
    """Some collectives over the same mesh axes.

    Attributes:
        size: The bytes that they deliver to each device, in total.
        collectives: How many they are.
        axes: The mesh axes along which they communicate.
    """

    size: int
    collectives: int
    axes: Axes


class Exchange(Protocol):
    """Describes what an op sends when a dimension that it works along is split between devices."""

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        """Return the traffic in these layouts, for elements of `itemsize` bytes."""
