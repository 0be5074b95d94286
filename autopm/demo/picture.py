"""Draws the cosmic web with each device's pencil outlined on it, beside its power spectrum."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jax.sharding import Sharding
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

MAX_LABELS = 64


def save(path: Path, results: Mapping[str, np.ndarray], sharding: Sharding, box: float) -> None:
    """Writes the picture of the results of `simulation.simulate`. `sharding` is that of the density."""
    figure = Figure(figsize=(11.5, 6), layout="constrained")
    web, spectrum = figure.subplots(1, 2, width_ratios=(3, 2))
    n = len(results["slice"])
    image = web.imshow(
        np.maximum(results["slice"].T, 1e-3),
        origin="lower",
        extent=(0, box, 0, box),
        cmap="magma",
        norm=LogNorm(0.15, 20),
        interpolation="bicubic",
    )
    figure.colorbar(image, label="density / mean", shrink=0.8, pad=0.02)
    web.set(title=f"A slice of {n}³ particles, and each device's pencil", xlabel="x (Mpc/h)", ylabel="y (Mpc/h)")
    _outline(web, sharding, n, box / n)
    spectrum.loglog(results["k"], results["power"], "o-", color="#b5367a", label="simulated")
    spectrum.loglog(results["k"], results["linear_power"], "--", color="0.3", label="linear theory, same modes")
    spectrum.set(title="Power spectrum today", xlabel="k (h/Mpc)", ylabel="P (Mpc/h)³")
    spectrum.tick_params(which="minor", labelbottom=False)
    spectrum.legend(frameon=False)
    figure.savefig(path, dpi=110)


def _outline(axes: Axes, sharding: Sharding, n: int, cell: float) -> None:
    """Draws a rectangle around the part of the slice that each device holds."""
    blocks = sharding.devices_indices_map((n, n, n)).values()
    owners = dict.fromkeys((range(n)[index[0]], range(n)[index[1]]) for index in blocks)
    for number, (x, y) in enumerate(owners):
        corner = (x.start * cell, y.start * cell)
        axes.add_patch(Rectangle(corner, len(x) * cell, len(y) * cell, fill=False, edgecolor="white", lw=1))
        if len(owners) <= MAX_LABELS:
            axes.annotate(f"device {number}", corner, (5, 5), textcoords="offset points", color="white", size=9)
