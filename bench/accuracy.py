"""Compares what plans predict with the compiled programs. Nothing is run.

python -m bench.accuracy [-n 128] [--mesh 4x2] [--h100] [corpus.force peers.jaxpm_lpt ...]
"""

from __future__ import annotations

import argparse
import functools
import importlib
import math
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

import autopm
from autopm.backend.strays import SCOPE
from autopm.cli import values
from bench import h100
from bench.contenders import shapes_only
from bench.hlo import peak_bytes
from planner.analysis.memory import peak_of
from planner.ir.ops import WHILE_TRIPS
from planner.words import in_bytes

MOVED_TOLERANCE, PEAK_TOLERANCE = 0.05, 0.25
COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-done)?\("
)


class Accuracy(NamedTuple):
    """What a plan predicts for one device, beside what the compiled program has. All are in bytes.

    Attributes:
        planned_moved: The traffic that the plan states.
        compiled_moved: The traffic of the compiled collectives.
        planned_peak: The memory that the plan states.
        compiled_peak: The memory that XLA needs.
    """

    planned_moved: int
    compiled_moved: int
    planned_peak: int
    compiled_peak: int

    @property
    def moved_ratio(self) -> float:
        return max(self.planned_moved, 1) / max(self.compiled_moved, 1)

    @property
    def peak_ratio(self) -> float:
        return self.planned_peak / self.compiled_peak

    @property
    def holds(self) -> bool:
        return abs(self.moved_ratio - 1) <= MOVED_TOLERANCE and abs(self.peak_ratio - 1) <= PEAK_TOLERANCE


def collective_bytes(hlo: str) -> int:
    """The sizes of the results of a compiled program's collectives, times their trip counts, without strays.

    As in a plan, a branch that calls the host is assumed to raise an error, as diffrax's do, and is not counted.
    """
    bodies: dict[str, list[str]] = defaultdict(list)
    name = entry = ""
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.-]+) \(.*\{$", line):
            name = header[2]
            entry = name if header[1] else entry
        else:
            bodies[name].append(line)

    @functools.cache
    def calls_host(computation: str) -> bool:
        text = "\n".join(bodies[computation])
        inner = (each for each in re.findall(r"%([\w.-]+)", text) if each in bodies and each != computation)
        return "python_cpu_callback" in text or any(map(calls_host, inner))

    @functools.cache
    def total(computation: str) -> int:
        count = 0
        for line in bodies[computation]:
            called = re.findall(r"\b(?:body|condition|calls|to_apply)=%([\w.-]+)", line)
            if found := COLLECTIVE.search(line):
                arrays = re.findall(r"\b(?:[a-z]+(\d+)|pred)\[([\d,]*)\]", found[1])
                count += sum(
                    int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays
                )
            elif " while(" in line:
                known = re.search(r"known_trip_count\W+n\W+(\d+)", line)
                trips = int(known[1]) if known else 0 if f"/{SCOPE}/while" in line else WHILE_TRIPS
                count += trips * sum(map(total, called))
            elif " conditional(" in line:
                branches = " ".join(re.findall(r"computations?=(\{.*?\}|%[\w.-]+)", line))
                names = re.findall(r"%([\w.-]+)", branches)
                count += max((total(each) for each in names if not calls_host(each)), default=0)
            else:
                count += sum(map(total, called))
        return count

    return total(entry)


def accuracy(run: Any, *args: Any) -> Accuracy:
    plan, compiled = run.plan(*args), run.lower(*args).compile()
    peak = peak_bytes(compiled)
    planned = plan.peak_bytes
    if (program := run._prepare(args, {}).program).settings.has_cufft:  # XLA does not count cuFFT's workspace
        planned = peak_of(program.graph, program.traced.donated).bytes
    return Accuracy(plan.moved_bytes, collective_bytes(compiled.as_text()), planned, peak)


def programs() -> list[str]:
    """All programs but those of jax-md, jax-sph and jraph, which the `peers` extra does not install."""
    return [
        f"{folder}.{module.name}"
        for folder in ("corpus", "peers")
        for module in pkgutil.iter_modules([str(Path(__file__).parent / folder)])
        if not module.name.startswith(("_", "jaxmd", "jaxsph", "jraph"))
    ]


def built(name: str, n: int) -> tuple[Any, Any]:
    return importlib.import_module(f"bench.{name}").build(n)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=programs())
    parser.add_argument("-n", type=int, default=128)
    parser.add_argument("--mesh", type=values.mesh, default="4x2")
    parser.add_argument("--h100", action="store_true", help="compile for H100s; it needs that extra")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", options.mesh.size)
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(options.mesh.shape), options.mesh.axis_names)
    mesh = h100.mesh_of(options.mesh.shape) if options.h100 else mesh
    print(f"{'program':26}{'moved':>10}{'/compiled':>11}{'peak':>11}{'/compiled':>11}")
    failures = 0
    for name in options.names:
        fn, args = shapes_only(name, options.n)
        found = accuracy(autopm.parallelize(fn, mesh), *args)
        failures += not found.holds
        verdict = "" if found.holds else "  out of bounds"
        print(
            f"{name:26}{in_bytes(found.planned_moved):>10}{found.moved_ratio:11.3f}"
            f"{in_bytes(found.planned_peak):>11}{found.peak_ratio:11.2f}{verdict}",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
