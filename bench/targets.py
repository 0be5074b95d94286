"""The project's targets, and whether the measured figures meet them. Subsets without figures are left out."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from bench.cases import DEFAULT

Row = dict[str, Any]
Results = dict[str, list[Row]]
RELATIONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}
# The largest relative rms error at which a float32 answer counts as right.
MOST_ERROR = 1e-3


class Target(NamedTuple):
    """A bound on a figure, with the value that was measured.

    Attributes:
        work: The program, its size and its mesh.
        figure: What is bounded, in words.
        relation: How the measured value must compare with the bound: a key of `RELATIONS`.
        bound: The bound.
        measured: The measured value.
    """

    work: str
    figure: str
    relation: str
    bound: float
    measured: float

    @property
    def holds(self) -> bool:
        return bool(RELATIONS[self.relation](self.measured, self.bound))


def label(row: Row) -> str:
    return f"`{row['program']}`, {row['n']}³ on {'×'.join(map(str, row['mesh']))}"


def having(rows: list[Row], **wanted: Any) -> list[Row]:
    """The rows that have all of the given values."""
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def targets(results: Results) -> list[Target]:
    return [target for subset, judge in JUDGES.items() if subset in results for target in judge(results[subset])]


def speedup(ours: Row, rival: Row) -> float:
    """How many times faster than its rival a run is, or 0 if its answer is wrong."""
    return rival["seconds"] / ours["seconds"] if ours["error"] <= MOST_ERROR else 0.0


def slowdown(ours: Row, rival: Row) -> float:
    """How many times its rival's CPU time a run takes, or infinity if its answer is wrong."""
    return ours["cpu"] / rival["cpu"] if ours["error"] <= MOST_ERROR else math.inf


def _multigrid(rows: list[Row]) -> Iterator[Target]:
    *runs, c = rows
    for ours in runs:
        yield Target(label(ours), "speed over C", "≥", 0.8, speedup(ours, c))


def _programs(rows: list[Row]) -> Iterator[Target]:
    for name, bound in (("nbody", 4), ("inference", 3)):
        ours, single = having(rows, program=name)
        yield Target(label(ours), "speed over one-device jit", "≥", bound, speedup(ours, single))
        yield Target(label(ours), "memory of all devices over one's", "≤", 0.5, ours["bytes"] / single["bytes"])


def _fluid(rows: list[Row]) -> Iterator[Target]:
    ours, single = rows
    yield Target(label(ours), "speed over one-device jit", "≥", 2, speedup(ours, single))
    difference = 100 * abs(ours["planned_peak"] / ours["peak"] - 1)
    yield Target(label(ours), "% by which `peak_bytes` differs from the compiled memory", "≤", 25, difference)


def _over_jax(ours: Row, beside: list[Row]) -> Iterator[Target]:
    for way, words in (("by hand", "`by_hand.py`"), ("one device", "one-device jit")):
        (theirs,) = having(beside, way=way)
        yield Target(label(ours), f"speed over {words}", "≥", 1.3, speedup(ours, theirs))


def _force(rows: list[Row]) -> Iterator[Target]:
    alone, ours = having(rows, program="force", way=DEFAULT)
    for c in having(rows, way="C"):  # there is none on a machine without gcc
        for row, bound in ((alone, 1), (ours, 0.9)):
            yield Target(label(row), "speed over C", "≥", bound, speedup(row, c))
    yield from _over_jax(ours, rows)
    row, jaxpm = having(rows, program="pm_forces")
    yield Target(label(ours), "speed over distributed JaxPM", "≥", 1.8, speedup(ours, jaxpm))
    yield Target(label(row), "speed over distributed JaxPM", "≥", 2, speedup(row, jaxpm))
    yield Target(label(row), "memory over distributed JaxPM", "≤", 0.25, row["bytes"] / jaxpm["bytes"])


def _small_force(rows: list[Row]) -> Iterator[Target]:
    for ours in having(rows, program="force", way="autopm"):
        beside = having(rows, mesh=ours["mesh"])
        yield from _over_jax(ours, beside)
        for row in having(beside, program="runaway"):
            yield Target(label(row), "time over `force`", "≤", 2, row["seconds"] / ours["seconds"])
    for other in having(rows, way="autopm, jaxDecomp's FFT"):
        (ours,) = having(rows, program=other["program"], mesh=other["mesh"], way="autopm")
        yield Target(label(ours), "speed of the default FFT over jaxDecomp's", "≥", 1, speedup(ours, other))


def _pairs(rows: list[Row]) -> Iterator[Target]:
    for name, most_bytes in (("pairs", 150), ("ranges", None), ("verlet", 600), ("haloes", 600)):
        alone, spread, *in_c = having(rows, program=name)
        for c in in_c:
            yield Target(label(alone), "speed over C", "≥", 0.5, speedup(alone, c))
        if most_bytes:
            yield Target(label(alone), "bytes per particle", "≤", most_bytes, alone["bytes"])
        yield Target(label(spread), "CPU time over one device", "≤", 2, slowdown(spread, alone))


def _published(rows: list[Row]) -> Iterator[Target]:
    # The least speed over jit on one device, and on 2×1.
    bounds = {"jaxmd_dense": (5, 5), "jaxmd_sparse": (2,), "jaxmd_ordered": (2,), "jaxsph_vortex": (2, 1)}
    for name, own in (bounds | {"jraph_gradient": (1,)}).items():
        *runs, single = having(rows, program=f"peers.{name}")
        for ours, bound in zip(runs, own, strict=True):
            yield Target(label(ours), "speed over one-device jit", "≥", bound, speedup(ours, single))
            if name == "jaxmd_dense":
                yield Target(label(ours), "memory over one-device jit", "≤", 0.25, ours["bytes"] / single["bytes"])


def _sort(rows: list[Row]) -> Iterator[Target]:
    *runs, numpy = rows
    for ours, bound in zip(runs, (2, 1), strict=True):
        yield Target(
            label(ours), "speed over NumPy's stable sort, in CPU time", "≥", bound, 1 / slowdown(ours, numpy)
        )


def _plasma(rows: list[Row]) -> Iterator[Target]:
    ours, ordered = rows
    yield Target(label(ours), "CPU time over ordered particles on one device", "≤", 1.6, slowdown(ours, ordered))


def _traffic(rows: list[Row]) -> Iterator[Target]:
    bounds = {"plasma": 400, "pairs": 100, "ranges": 150, "verlet": 400}
    for row in rows:
        yield Target(label(row), "bytes sent per particle", "≤", bounds[row["program"]], row["sent"])


def _neighbours_at_scale(rows: list[Row]) -> Iterator[Target]:
    for row, bound in zip(rows, (200, 200, 700, 700), strict=True):
        yield Target(f"{label(row)}, compiled", "bytes per particle", "≤", bound, row["bytes"])
        yield Target(f"{label(row)}, compiled", "replicated arrays", "≤", 0, row["replicated"])


def _planned(rows: list[Row]) -> Iterator[Target]:
    sort, liquid = rows
    keys = 4 * sort["n"] ** 3 / math.prod(sort["mesh"])
    yield Target(f"{label(sort)}, planned", "bytes moved over the size of the keys", "≤", 6, sort["moved"] / keys)
    yield Target(f"{label(sort)}, planned", "bytes held over the size of the keys", "≤", 12, sort["peak"] / keys)
    yield Target(f"{label(liquid)}, planned", "replicated arrays", "≤", 0, liquid["replicated"])


def _late(rows: list[Row]) -> Iterator[Target]:
    early, evolved, shuffled, ours, single = rows
    for row, bound in ((evolved, 2), (shuffled, 4)):
        yield Target(label(row), "CPU time over `force`", "≤", bound, row["cpu"] / early["cpu"])
    yield Target(label(ours), "speed over one-device jit", "≥", 2.5, speedup(ours, single))


def _gpu(rows: list[Row]) -> Iterator[Target]:
    ours, *_, single = rows
    yield Target(f"{label(ours)}, GPU", "speed over one-device jit", "≥", 3, speedup(ours, single))


def _h100(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(f"{label(row)}, compiled for an H100", "`while` loops", "≤", 0, row["loops"])
    yield Target(f"{label(row)}, compiled for an H100", "bytes per particle", "≤", 44, row["bytes"])


def _unrolled(rows: list[Row]) -> Iterator[Target]:
    few, many = rows
    figure = f"time to compile {many['steps']} unrolled steps over {few['steps']}"
    yield Target(label(many), figure, "≤", 5, many["compiling"] / few["compiling"])


def _catalogue(rows: list[Row]) -> Iterator[Target]:
    small, large = rows
    yield Target(label(large), f"time over {small['n']}³", "≤", 12, large["seconds"] / small["seconds"])


def _halo(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(label(row), "strays at the default halo", "≤", 0, row["strays"])
    yield Target(label(row), "all-gathers and whole-grid all-reduces", "≤", 0, row["whole"])


def _first_call(rows: list[Row]) -> Iterator[Target]:
    for ours, single in zip(having(rows, way="autopm"), having(rows, way="one device")):
        yield Target(
            label(ours), "first call's time over plain jit's", "≤", 2, ours["seconds"] / single["seconds"]
        )


def _planning(rows: list[Row]) -> Iterator[Target]:
    nbody, short, long = rows
    yield Target(label(nbody), "seconds of planning", "<", 2, nbody["planning"])
    growth = long["planning"] / long["equations"] / (short["planning"] / short["equations"])
    figure = f"planning time per equation, {long['equations']:,} over {short['equations']:,} (linear is 1)"
    yield Target(label(long), figure, "≤", 1.5, growth)


def _scaling(rows: list[Row]) -> Iterator[Target]:
    vast, wide = rows[-1], having(rows, way="by hand")[0]["mesh"]
    huge = having(rows, program="force", way="autopm", mesh=wide)[0]
    yield Target(f"{label(huge)}, compiled", "bytes per particle", "≤", 50, huge["bytes"])
    yield Target(f"{label(huge)}, compiled", "MiB moved per device", "≤", 530, huge["moved"] / 2**20)
    change = 100 * abs(vast["bytes"] / huge["bytes"] - 1)
    yield Target(f"{label(vast)}, compiled", f"% change in bytes per particle from {huge['n']}³", "≤", 10, change)


def _step(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(f"{label(row)}, compiled", "seconds to trace, plan and compile", "<", 60, row["compiling"])
    yield Target(f"{label(row)}, compiled", "GiB per device", "<", 8, row["peak"] / 2**30)


def _cuda(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(label(row), "seconds to lower for CUDA", "<", 60, row["seconds"])


# For each subset that has targets, the function that derives them from its rows.
JUDGES = {
    "force": _force,
    "small-force": _small_force,
    "multigrid": _multigrid,
    "late": _late,
    "programs": _programs,
    "fluid": _fluid,
    "catalogue": _catalogue,
    "pairs": _pairs,
    "published": _published,
    "sort": _sort,
    "plasma": _plasma,
    "traffic": _traffic,
    "neighbours-at-scale": _neighbours_at_scale,
    "planned": _planned,
    "halo": _halo,
    "first-call": _first_call,
    "unrolled": _unrolled,
    "planning": _planning,
    "scaling": _scaling,
    "step": _step,
    "cuda": _cuda,
    "h100": _h100,
    "gpu": _gpu,
}
