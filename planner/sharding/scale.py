"""Small and large, relative to a program's largest tensor: a 16³ test plans as a 4096³ run does."""

import math
from dataclasses import dataclass

# Components and stencil corners: dimensions this short are split only if nothing is much longer.
SHORT = 9
# A particle region unrolls the inner dimensions of a row, so their product is bounded: a vector at 6³ corners.
MAX_CORNERS = 216
MAX_WIDTH = MAX_CORNERS * 3


@dataclass(frozen=True)
class Scale:
    """With n³ the `largest` size, lines (n) are small, grids are large, and planes (n²) are neither.

    `bulk` is the largest size without components, corners and other short dimensions, which on a tiny
    grid would make the grid itself look less than large. `population` is the number of particles or cells in the
    largest array that the program takes, gives or transforms. Its pairs may be far more.
    """

    largest: int
    bulk: float = math.inf
    population: float = math.inf

    def is_small(self, size: int) -> bool:
        """Small tensors are replicated without a thought."""
        return size * size <= max(self.largest, 1)

    def is_large(self, size: int) -> bool:
        """Large tensors are split if they can be at all, and reported if they are not."""
        return not self.is_small(size) and (size**3 > self.largest**2 or 2 * size > self.bulk)

    def is_reported(self, size: int) -> bool:
        """Whether copies on several devices are reported: it is large, or as large as the particles or grid."""
        return self.is_large(size) or 2 * size > self.population or size**3 > 4**3 * self.population**2

    @property
    def latency(self) -> float:
        """What starting a collective costs, in bytes: a fraction of a plane."""
        return self.largest ** (2 / 3) / 8
