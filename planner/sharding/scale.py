"""Classifies tensors as small or large, relative to the program's largest.

No absolute size enters, so a 16³ test is planned in the same way as a 4096³ run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Dimensions up to this size, such as components and corners, are split only if no other is much longer.
SHORT = 9
# A particle region unrolls the inner dimensions of a row, so their product is limited, to a vector of three
# components at each of 6³ corners.
MAX_CORNERS = 216
MAX_WIDTH = MAX_CORNERS * 3


def long_dims(shape: Sequence[int]) -> range:
    """The dimensions that a shape suggests as its rows. Short dimensions at either end are components."""
    long = [dim for dim, size in enumerate(shape) if size > SHORT or 2 * size > max(shape)]
    return range(long[0], long[-1] + 1) if long else range(0)


@dataclass(frozen=True)
class Scale:
    """The sizes, in elements, against which a program's tensors are judged.

    If the largest size is n³, then lines (n) are small, grids are large, and planes (n²) are neither.

    Attributes:
        largest: The size of the largest tensor.
        bulk: The largest size without components, corners and other short dimensions. On a tiny grid, those would
            keep the grid itself from counting as large.
        population: The number of particles or cells in the largest argument, result or FFT. A tensor of pairs of
            them may be far larger.
    """

    largest: int
    bulk: float = math.inf
    population: float = math.inf

    def is_small(self, size: int) -> bool:
        """Whether a tensor is so small that it is always replicated."""
        return size * size <= max(self.largest, 1)

    def is_large(self, size: int) -> bool:
        """Whether a tensor is so large that it is split if at all possible, and reported otherwise."""
        return not self.is_small(size) and (size**3 > self.largest**2 or 2 * size > self.bulk)

    def is_reported(self, size: int) -> bool:
        """Whether replicating a tensor is reported: it is large, or comparable to the particles or the grid."""
        return self.is_large(size) or 2 * size > self.population or size**3 > 4**3 * self.population**2

    @property
    def latency(self) -> float:
        """The cost of starting a collective, expressed in bytes sent. It is a fraction of a plane."""
        return self.largest ** (2 / 3) / 8
