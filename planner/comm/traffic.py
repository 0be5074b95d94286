"""What an op sends, as the cost function and the plan count it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from planner.sharding.layout import Layout
from planner.sharding.mesh import Axes


class Traffic(NamedTuple):
    """Collectives over `axes` whose results add up to `size` bytes on each device."""

    size: int
    collectives: int
    axes: Axes


class Exchange(Protocol):
    """How an op talks to other devices when a dimension that it works along is split."""

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]: ...
