"""Draws the cosmic web with the part that each device paints outlined on it, beside its power spectrum."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from autopm.api.plans import Plan
from planner.sharding.layout import Layout

MAX_LABELS = 64


def save(path: Path, results: Mapping[str, np.ndarray], layout: Layout, box: float) -> None:
    """Writes the picture of the results of `simulation.simulate`. `layout` is that of the painted grid."""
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
    web.set(
        title=f"A slice of {n}³ particles, and what each device paints", xlabel="x (Mpc/h)", ylabel="y (Mpc/h)"
    )
    _outline(web, layout, box / n)
    spectrum.loglog(results["k"], results["power"], "o-", color="#b5367a", label="simulated")
    spectrum.loglog(results["k"], results["linear_power"], "--", color="0.3", label="linear theory, same modes")
    spectrum.set(title="Power spectrum today", xlabel="k (h/Mpc)", ylabel="P (Mpc/h)³")
    spectrum.tick_params(which="minor", labelbottom=False)
    spectrum.legend(frameon=False)
    figure.savefig(path, dpi=110)


def painted_layout(plan: Plan) -> Layout:
    """The layout of the grid in the last paint, without its halo. The result may be sharded in another way."""
    paints = [op for op in plan.ops if op.kind in ("put", "halo_fold") and len(op.outputs[0].shape) == 3]
    return paints[-1].outputs[0].layout


def _outline(axes: Axes, layout: Layout, cell: float) -> None:
    """Draws a rectangle around each device's block, if the slice cuts through it."""
    blocks = ([layout.ranges(device, dim) for dim in range(3)] for device in range(layout.mesh.size))
    owners = {
        (range(x.start, x.stop), range(y.start, y.stop)): device
        for device, (xs, ys, zs) in reversed(list(enumerate(blocks)))
        if zs and zs[0].start == 0
        for x, y in itertools.product(xs, ys)
    }
    for (x, y), number in owners.items():
        corner = (x.start * cell, y.start * cell)
        axes.add_patch(Rectangle(corner, len(x) * cell, len(y) * cell, fill=False, edgecolor="white", lw=1))
        if len(owners) <= MAX_LABELS:
            axes.annotate(f"device {number}", corner, (5, 5), textcoords="offset points", color="white", size=9)
