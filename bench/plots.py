"""Draws the pictures of docs/performance.md."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.figure import Figure

from bench.targets import Row, having

COLOURS = {
    "autopm": "#b5367a",
    "C": "#009e73",
    "by hand": "#e69f00",
    "one device": "#999999",
    "sharded jit": "#56b4e9",
    "JaxPM": "#3b0f70",
}
NAMES = {
    ("force", "autopm"): "autopm",
    ("force", "C"): "C with FFTW",
    ("force", "by hand"): "JAX, sharded by hand",
    ("force", "one device"): "jit, one device",
    ("force", "sharded jit"): "jit, sharded",
    ("pm_forces", "autopm"): "JaxPM through autopm",
    ("pm_forces", "JaxPM"): "JaxPM, own sharding",
}


def speed(rows: list[Row], path: Path) -> None:
    """Bars for the time and memory of each contender on the mesh of several devices."""
    rows = [
        row | {"way": row["way"].removesuffix(", default halo")} for row in having(rows, mesh=rows[-1]["mesh"])
    ]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    names, colours = [NAMES[row["program"], row["way"]] for row in rows], [COLOURS[row["way"]] for row in rows]
    panels = [("seconds", "seconds", "%.2f"), ("bytes", "bytes per particle, over all devices", "%.0f")]
    for axes, (key, title, form) in zip(figure.subplots(1, 2, sharey=True), panels):
        bars = axes.barh(names, [row.get(key, 0) for row in rows], color=colours)
        axes.bar_label(bars, [form % row[key] if key in row else "not measured" for row in rows], padding=3)
        axes.set(xlabel=title, ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    n, mesh, machine = (rows[0][key] for key in ("n", "mesh", "machine"))
    figure.suptitle(f"One force evaluation, {n}³ on {mesh[0]}×{mesh[1]} ({machine})")
    figure.savefig(path, dpi=110)


def scaling(rows: list[Row], path: Path) -> None:
    """Lines for the memory and traffic of one device, as the number of devices grows."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2), [("peak", "GiB held"), ("moved", "GiB moved")]):
        for (name, way), words in NAMES.items():
            if len(own := having(rows, program=name, way=way, n=rows[0]["n"])) > 1:
                devices = [math.prod(row["mesh"]) for row in own]
                axes.loglog(devices, [row[key] / 2**30 for row in own], "o-", color=COLOURS[way], label=words)
        axes.set_xticks(devices, [f"{count:,}" for count in devices])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="devices", ylabel=f"{title} per device")
        axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.suptitle(f"One force evaluation at {rows[0]['n']}³: compiled, not run")
    figure.savefig(path, dpi=110)
