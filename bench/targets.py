"""The project's targets, held against the figures. Those of subsets that have not been run are left out."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

Row = dict[str, Any]
Results = dict[str, list[Row]]
RELATIONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}


class Target(NamedTuple):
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
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def targets(results: Results) -> list[Target]:
    return [target for subset, judge in JUDGES.items() if subset in results for target in judge(results[subset])]


def _force(rows: list[Row]) -> Iterator[Target]:
    largest = max(row["n"] for row in rows)
    for ours in having(rows, program="force", way="autopm"):
        beside, work = having(rows, n=ours["n"], mesh=ours["mesh"]), label(ours)
        for way, words in (("by hand", "`by_hand.py`"), ("one device", "one-device jit")):
            (theirs,) = having(beside, way=way)
            yield Target(work, f"speed over {words}", "≥", 1.3, theirs["seconds"] / ours["seconds"])
        for row in having(beside, program="runaway"):
            yield Target(label(row), "time over `force`", "≤", 2, row["seconds"] / ours["seconds"])
        if ours["n"] == largest:
            (jaxpm,), (row,) = having(beside, way="JaxPM"), having(beside, program="pm_forces", way="autopm")
            yield Target(work, "speed over distributed JaxPM", "≥", 1.8, jaxpm["seconds"] / ours["seconds"])
            yield Target(label(row), "speed over distributed JaxPM", "≥", 2, jaxpm["seconds"] / row["seconds"])
            yield Target(label(row), "memory over distributed JaxPM", "≤", 0.25, row["bytes"] / jaxpm["bytes"])


def _late(rows: list[Row]) -> Iterator[Target]:
    early, evolved, shuffled, ours, single = rows
    for row, bound in ((evolved, 2), (shuffled, 4)):
        yield Target(label(row), "CPU time over `force`", "≤", bound, row["cpu"] / early["cpu"])
    yield Target(label(ours), "speed over one-device jit", "≥", 2.5, single["seconds"] / ours["seconds"])


def _kernels(rows: list[Row]) -> Iterator[Target]:
    for ours, plain in zip(having(rows, way="autopm"), having(rows, way="plain kernels")):
        yield Target(label(ours), "speed over `plain_kernels.py`", "≥", 1, plain["seconds"] / ours["seconds"])


def _gpu(rows: list[Row]) -> Iterator[Target]:
    ours, *_, single = rows
    yield Target(f"{label(ours)}, GPU", "speed over one-device jit", "≥", 3, single["seconds"] / ours["seconds"])


def _h100(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(f"{label(row)}, compiled for an H100", "`while` loops", "≤", 0, row["loops"])
    yield Target(f"{label(row)}, compiled for an H100", "bytes a particle", "≤", 44, row["bytes"])


def _unrolled(rows: list[Row]) -> Iterator[Target]:
    few, many = rows
    figure = f"time to compile {many['steps']} unrolled steps over {few['steps']}"
    yield Target(label(many), figure, "≤", 5, many["compiling"] / few["compiling"])


def _programs(rows: list[Row]) -> Iterator[Target]:
    for ours, single in zip(having(rows, way="autopm"), having(rows, way="one device")):
        yield Target(label(ours), "speed over one-device jit", "≥", 3, single["seconds"] / ours["seconds"])
        yield Target(label(ours), "memory of all devices over one's", "≤", 0.5, ours["bytes"] / single["bytes"])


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
    figure = f"planning time an equation, {long['equations']:,} over {short['equations']:,} (linear is 1)"
    yield Target(label(long), figure, "≤", 1.5, growth)


def _memory(rows: list[Row]) -> Iterator[Target]:
    huge, vast = having(rows, program="force", way="autopm")
    yield Target(f"{label(huge)}, compiled", "bytes a particle", "≤", 50, huge["bytes"])
    yield Target(f"{label(huge)}, compiled", "MiB moved a device", "≤", 530, huge["moved"] / 2**20)
    change = 100 * abs(vast["bytes"] / huge["bytes"] - 1)
    yield Target(f"{label(vast)}, compiled", f"% change in bytes a particle from {huge['n']}³", "≤", 10, change)


def _scaling(rows: list[Row]) -> Iterator[Target]:
    fewest, *_, most = having(rows, way="autopm")
    figure = f"lines of StableHLO over those on {'×'.join(map(str, fewest['mesh']))}"
    yield Target(f"{label(most)}, compiled", figure, "≤", 1.1, most["lines"] / fewest["lines"])


def _step(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(f"{label(row)}, compiled", "seconds to trace, plan and compile", "<", 60, row["compiling"])
    yield Target(f"{label(row)}, compiled", "GiB a device", "<", 8, row["peak"] / 2**30)


def _cuda(rows: list[Row]) -> Iterator[Target]:
    (row,) = rows
    yield Target(label(row), "seconds to lower for CUDA", "<", 60, row["seconds"])


JUDGES = {
    "force": _force,
    "late": _late,
    "kernels": _kernels,
    "programs": _programs,
    "catalogue": _catalogue,
    "fft": _fft,
    "halo": _halo,
    "first-call": _first_call,
    "unrolled": _unrolled,
    "planning": _planning,
    "memory": _memory,
    "scaling": _scaling,
    "step": _step,
    "cuda": _cuda,
    "h100": _h100,
    "gpu": _gpu,
}
