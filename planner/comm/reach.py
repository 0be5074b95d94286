"""What follows from a reach: particles start evenly over a block, and move by a Gaussian along each axis."""

from __future__ import annotations

import math

import numpy as np
from scipy import optimize, special

# The distances from a block at which the distribution is worked out.
SAMPLES = 257


def share_past(width: float | np.ndarray, reach: float, block: int, size: int) -> np.ndarray:
    """Of the particles that end more than `width` cells from their block, in a periodic box of `size`."""
    gap = np.maximum(size - block - 2 * np.asarray(width, float), 0)
    if not 0 < reach < size:
        return gap / size * (reach > 0)
    images = size * np.arange(-4, 4).reshape(-1, *(1,) * gap.ndim) + width
    ends = ((images, 1), (images + block, -1), (images + gap, -1), (images + gap + block, 1))
    return np.clip(sum(sign * _excess(at / reach).sum(0) for at, sign in ends) * reach / block, 0, 1)


def _excess(t: np.ndarray) -> np.ndarray:
    """The mean of max(x - t, 0) for a standard normal x."""
    return np.exp(-(t**2) / 2) / math.sqrt(2 * math.pi) - t * special.ndtr(-t)


def mean_distance(reach: float, block: int, size: int) -> float:
    """From the block, the shorter way around, in whole cells."""
    furthest = min((size - block) / 2, 8 * reach)
    widths = np.linspace(0, furthest, SAMPLES)
    return float(
        np.trapezoid(share_past(widths, reach, block, size), widths) + share_past(0, reach, block, size) / 2
    )


def reach_of(distance: float, block: int, size: int) -> float:
    """The reach that gives this mean distance. For particles in no order it is half the box."""

    def excess(reach: float) -> float:
        return mean_distance(reach, block, size) - distance

    return size / 2 if excess(size / 2) <= 0 else float(optimize.brentq(excess, 0, size / 2, xtol=0.01))
