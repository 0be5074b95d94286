"""The project's targets, and whether the measured figures meet them. Subsets without figures are left out."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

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


def _native(rows: list[Row]) -> Iterator[Target]:
    for name, bounds in (("force", (1, 0.9)), ("multigrid", (0.8, 0.8))):
        *runs, c = having(rows, program=name)
        for ours, bound in zip(runs, bounds, strict=True):
            yield Target(label(ours), "speed over C", "≥", bound, speedup(ours, c))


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


def _force(rows: list[Row]) -> Iterator[Target]:
    largest = max(row["n"] for row in rows)
    for ours in having(rows, program="force", way="autopm"):
        beside, work = having(rows, n=ours["n"], mesh=ours["mesh"]), label(ours)
        for way, words in (("by hand", "`by_hand.py`"), ("one device", "one-device jit")):
            (theirs,) = having(beside, way=way)
            yield Target(work, f"speed over {words}", "≥", 1.3, speedup(ours, theirs))
        for row in having(beside, program="runaway"):
            yield Target(label(row), "time over `force`", "≤", 2, row["seconds"] / ours["seconds"])
        if ours["n"] == largest:
            (jaxpm,), (row,) = having(beside, way="JaxPM"), having(beside, program="pm_forces", way="autopm")
            yield Target(work, "speed over distributed JaxPM", "≥", 1.8, speedup(ours, jaxpm))
            yield Target(label(row), "speed over distributed JaxPM", "≥", 2, speedup(row, jaxpm))
            yield Target(label(row), "memory over distributed JaxPM", "≤", 0.25, row["bytes"] / jaxpm["bytes"])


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


def _fft(rows: list[Row]) -> Iterator[Target]:
    for native, other in zip(rows[::2], rows[1::2]):
        yield Target(
            label(native),
            "speed of the default FFT over jaxDecomp's",
            "≥",
            1,
            other["seconds"] / native["seconds"],
        )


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


def _memory(rows: list[Row]) -> Iterator[Target]:
    huge, vast = having(rows, program="force", way="autopm")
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
    "native": _native,
    "force": _force,
    "late": _late,
    "programs": _programs,
    "fluid": _fluid,
    "catalogue": _catalogue,
    "fft": _fft,
    "halo": _halo,
    "first-call": _first_call,
    "unrolled": _unrolled,
    "planning": _planning,
    "memory": _memory,
    "step": _step,
    "cuda": _cuda,
    "h100": _h100,
    "gpu": _gpu,
}
