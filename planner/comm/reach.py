"""Predicts how far particles end up from their device's block, given their reach, and the other way around.

In this model the particles start spread evenly over a block of `block` cells, in a periodic box of `size` cells.
Each then moves along the axis by a Gaussian displacement whose rms is the `reach`.
"""

from __future__ import annotations

import math

import numpy as np
from scipy import optimize, special

# The number of points in the numerical integral over distances.
SAMPLES = 257


def share_past(width: float | np.ndarray, reach: float, block: int, size: int) -> np.ndarray:
    """The share of the particles that end more than `width` cells from their block."""
    # The gap is the part of the box that the block and this margin do not cover.
    gap = np.maximum(size - block - 2 * np.asarray(width, float), 0)
    if not 0 < reach < size:
        return gap / size * (reach > 0)
    # Integrate the Gaussian over where a particle starts, and over the gap and its nearest periodic images.
    images = size * np.arange(-4, 4).reshape(-1, *(1,) * gap.ndim) + width
    ends = ((images, 1), (images + block, -1), (images + gap, -1), (images + gap + block, 1))
    return np.clip(sum(sign * _excess(at / reach).sum(0) for at, sign in ends) * reach / block, 0, 1)


def _excess(t: np.ndarray) -> np.ndarray:
    """The mean of max(x - t, 0) for a standard normal x."""
    return np.exp(-(t**2) / 2) / math.sqrt(2 * math.pi) - t * special.ndtr(-t)


def mean_distance(reach: float, block: int, size: int) -> float:
    """The particles' mean distance from their block in whole cells, going the shorter way around the box."""
    furthest = min((size - block) / 2, 8 * reach)
    widths = np.linspace(0, furthest, SAMPLES)
    return float(
        np.trapezoid(share_past(widths, reach, block, size), widths) + share_past(0, reach, block, size) / 2
    )


def reach_of(distance: float, block: int, size: int) -> float:
    """The reach that gives this mean distance. For particles in random order it is half the box."""

    def excess(reach: float) -> float:
        return mean_distance(reach, block, size) - distance

    return size / 2 if excess(size / 2) <= 0 else float(optimize.brentq(excess, 0, size / 2, xtol=0.01))
