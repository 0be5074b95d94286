"""The measurements. `python -m bench` gives each a process of its own, with the devices that it needs."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding
import numpy as np

import autopm
from bench import h100, hlo, native, traffic
from bench.contenders import HALO, PLAIN, Contender, contender, mesh_of, program, shapes_only
from bench.corpus import _pm

Figures = dict[str, Any]
# A contender is not timed again once its runs have taken this many seconds.
PATIENCE = 5.0
# The codes of the findings which say that every device holds a large array.
REPLICATION = ("replicated-op", "replicated-tensor", "indivisible-boundary")


@contextlib.contextmanager
def _timed(figures: Figures, name: str, clock: Callable[[], float] = time.perf_counter) -> Iterator[None]:
    """Times its block, and stores the result in `figures[name]` unless a better time is there already."""
    start = clock()
    yield
    figures[name] = min(figures.get(name, math.inf), clock() - start)


def _planned(run: Any, args: tuple[Any, ...], figures: Figures) -> Any:
    run._prepare(args, {})  # tracing is JAX's time, not the planner's
    with _timed(figures, "planning"):
        return run.plan(*args)


def _replicated(plan: autopm.Plan) -> int:
    return sum(finding.code in REPLICATION for finding in plan.findings)


def _compiled(entry: Contender, particles: int) -> tuple[Any, Figures]:
    """Compiles a contender, and returns the executable with its compile time, memory and traffic."""
    figures: Figures = {}
    with _timed(figures, "compiling"):
        if hasattr(entry.run, "plan"):
            plan = _planned(entry.run, entry.args, figures)
            figures |= {"planned_peak": plan.peak_bytes, "replicated": _replicated(plan)}
        compiled = entry.run.lower(*entry.args).compile()
    peak = hlo.peak_bytes(compiled)
    return compiled, figures | {
        "peak": peak,
        "bytes": peak * entry.devices / particles,
        "moved": hlo.moved_bytes(compiled),
    }


def _error(got: Any, want: Any) -> float:
    """The largest relative rms difference of any result."""
    pairs = [map(np.float64, pair) for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)]
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


def race(mesh: list[int], entries: list[list[Any]], rounds: int) -> list[Figures]:
    """Times several programs side by side, and checks their answers.

    An entry is `[program, size, way]`, optionally followed by a mesh of its own. Each runs once to find its error.
    Then all take turns for `rounds` rounds, so that a drift in the machine's speed affects them alike, and each
    keeps its best time. Slow ones drop out early. The C programs are left out where they cannot be built.
    """
    built, runners, rows = functools.cache(program), [], []
    for name, n, way, *own_mesh in entries:
        shape = own_mesh[0] if own_mesh else mesh
        if way != "C":
            run, figures = _runner(contender(way, name, n, mesh_of(shape), built(name, n)), name, n, way)
        elif native.is_available():
            run, figures = native.runner(name, n, np.asarray(built(name, n)[1][0])), {}
        else:
            continue
        runners.append(run)
        rows.append({"program": name, "n": n, "mesh": shape, "way": way, **figures})

    @functools.lru_cache(1)
    def expected(name: str, n: int) -> tuple[str, Any]:
        """The reference and its answer. C stands in for jit, which takes many minutes over multigrid."""
        ways = {row["way"]: run for row, run in zip(rows, runners) if (row["program"], row["n"]) == (name, n)}
        fn, args = built(name, n)
        way = "C" if "C" in ways and "one device" not in ways else "one device"
        return way, jax.device_get(ways[way]() if way in ways else jax.jit(fn)(*args))

    for row, run in zip(rows, runners):
        reference, want = expected(row["program"], row["n"])
        row["error"] = 0.0 if row["way"] == reference else _error(jax.device_get(run()), want)
    return _timed_in_turn(rows, runners, rounds)


def _timed_in_turn(rows: list[Figures], runners: list[Callable[[], Any]], rounds: int) -> list[Figures]:
    for done in range(rounds):
        for row, run in zip(rows, runners):
            if done * row.get("seconds", 0) < PATIENCE:
                with _timed(row, "seconds"), _timed(row, "cpu", time.process_time):
                    jax.block_until_ready(run())
    return rows


def _runner(entry: Contender, name: str, n: int, way: str = PLAIN) -> tuple[Callable[[], Any], Figures]:
    """Compiles a contender. Returns a function that runs it, and the figures that compiling gave."""
    compiled, figures = _compiled(entry, int(n**3 * {"catalogue": 0.5, "plasma": 4}.get(name, 1)))
    args = entry.args
    # The arguments are sharded beforehand, so that moving them is not timed.
    if way == PLAIN:
        return functools.partial(entry.run, *jax.device_put(args, entry.run.plan(*args).in_shardings)), figures
    if hasattr(entry.run, "plan"):
        leaves, tree = jax.tree.flatten(args)
        args = tree.unflatten(map(_placed, leaves, jax.tree.leaves(compiled.input_shardings)))
    return functools.partial(compiled, *args), figures


def _placed(value: Any, sharding: Any) -> Any:
    return jax.device_put(value, sharding) if np.ndim(value) and sharding else value


def sort(n: int, meshes: list[list[int]], rounds: int) -> list[Figures]:
    """Times the argsort of n³ random keys on each mesh, and NumPy's stable one."""
    keys = np.random.default_rng(0).integers(0, n**3, n**3, np.int32)
    by_numpy = functools.partial(np.argsort, keys, kind="stable")
    want, rows, runners = by_numpy(), [], []
    for mesh in meshes:
        run, figures = _runner(contender(PLAIN, "argsort", n, mesh_of(mesh), (jnp.argsort, (keys,))), "argsort", n)
        runners.append(run)
        rows.append({"mesh": mesh, "way": PLAIN, "error": float(np.mean(np.asarray(run()) != want)), **figures})
    rows.append({"mesh": [1, 1], "way": "NumPy", "error": 0.0})
    return [{"program": "argsort", "n": n, **row} for row in _timed_in_turn(rows, [*runners, by_numpy], rounds)]


def plasma(n: int, mesh: list[int], rounds: int) -> list[Figures]:
    """Times a plasma that streams in random order on a mesh, and one that rests in order on one device.

    The error is that of the heat, relative to autopm on one device: single particles' rounding errors grow.
    """
    fn, (pos, vel) = program("plasma", n)
    resting = jnp.repeat(_pm.lattice((n, n, n)).reshape(-1, 3) + 0.5, 4, axis=0), 0 * vel
    alone = contender(PLAIN, "plasma", n, mesh_of([1, 1]), (fn, resting))
    spread = contender(PLAIN, "plasma", n, mesh_of(mesh), (fn, (pos, vel)))
    (streams, ours), (rests, theirs) = (_runner(entry, "plasma", n) for entry in (spread, alone))
    error = _error(streams()[1], alone.run(pos, vel)[1])
    rows = [
        {"program": "plasma", "n": n, "mesh": mesh, "way": PLAIN, "error": error, **ours},
        {"program": "plasma", "n": n, "mesh": [1, 1], "way": f"{PLAIN}; particles at rest, in order", **theirs},
    ]
    return _timed_in_turn(rows, [streams, rests], rounds)


def sent(names: list[str], n: int) -> list[Figures]:
    """Counts the bytes that real processes send each other in one call of each program."""
    found = traffic.bytes_per_particle(names, n)
    return [{"program": name, "n": n, "mesh": traffic.MESH, "sent": found[name]} for name in names]


def plan_only(entries: list[tuple[str, int, list[int]]]) -> list[Figures]:
    """Plans each `(program, size, mesh)`, and gives the plan's own count of its memory and traffic."""
    rows = []
    for name, n, mesh in entries:
        keys = jax.ShapeDtypeStruct((n**3,), np.int32)
        fn, args = (jnp.argsort, (keys,)) if name == "argsort" else shapes_only(name, n)
        figures: Figures = {"program": name, "n": n, "mesh": mesh}
        plan = _planned(autopm.parallelize(fn, autopm.ProcessMesh(mesh)), args, figures)
        figures |= {"peak": plan.peak_bytes, "moved": plan.moved_bytes, "replicated": _replicated(plan)}
        rows.append(figures | {"bytes": plan.peak_bytes * math.prod(mesh) / n**3})
    return rows


def compile_only(entries: list[tuple[str, int, str, list[int]]]) -> list[Figures]:
    """Compiles each `(program, size, way, mesh)` without making its arguments or running it."""
    rows = []
    for name, n, way, mesh in entries:
        _, figures = _compiled(contender(way, name, n, mesh_of(mesh), shapes_only(name, n)), n**3)
        rows.append({"program": name, "n": n, "mesh": mesh, "way": way, **figures})
    return rows


def cuda(n: int, mesh: list[int]) -> list[Figures]:
    """Times the lowering of one N-body step for a mesh of GPUs that are not present."""
    fn, args = shapes_only("step", n)
    figures: Figures = {"program": "step", "n": n, "mesh": mesh}
    with _timed(figures, "seconds"):
        autopm.parallelize(fn, autopm.ProcessMesh(mesh), halo=HALO).lower(*args).as_text()
    return [figures]


def for_h100(n: int, mesh: list[int]) -> list[Figures]:
    """Compiles one force evaluation for H100s, and counts its loops and memory."""
    fn, args = shapes_only("force", n)
    run = autopm.parallelize(fn, h100.mesh_of(mesh), halo=HALO)
    compiled, figures = _compiled(Contender(run, args, math.prod(mesh)), n**3)
    return [{"program": "force", "n": n, "mesh": mesh, "loops": h100.loops(compiled), **figures}]


def unrolled(n: int, mesh: list[int], lengths: list[int]) -> list[Figures]:
    """Times the compilation of a Python loop with three reads in each step. The first length is a warm-up."""

    def advect(fields: list[jax.Array], displacement: jax.Array, steps: int) -> jax.Array:
        pos = _pm.lattice((n, n, n)) + displacement
        for _ in range(steps):
            pos = pos + jnp.stack([_pm.read(field, pos) for field in fields], axis=-1)
        return pos

    args, rows = ([np.ones((n, n, n), np.float32)] * 3, np.ones((n, n, n, 3), np.float32)), []
    for steps in lengths:
        rows.append({"program": "advect", "n": n, "mesh": mesh, "steps": steps})
        with _timed(rows[-1], "compiling"):
            autopm.parallelize(functools.partial(advect, steps=steps), mesh_of(mesh)).lower(*args).compile()
    return rows[1:]


def default_halo(n: int, mesh: list[int]) -> list[Figures]:
    """Counts the strays at the default halo, and the collectives that handle a whole grid."""
    fn, args = program("force", n)
    run = autopm.parallelize(fn, mesh_of(mesh))
    found = hlo.collectives(run.lower(*args).compile().as_text())
    whole = [
        each
        for each in found
        if each.kind == "all-gather" or (each.kind == "all-reduce" and each.result_bytes >= n**3)
    ]
    return [
        {"program": "force", "n": n, "mesh": mesh, "strays": int(run.profile(*args).strays), "whole": len(whole)}
    ]


def first_call(n: int, mesh: list[int], way: str) -> list[Figures]:
    """Times the first call of a JaxPM simulation, which includes tracing, planning and compiling."""
    name = "peers.jaxpm_scan_rel"
    entry = contender(way, name, n, mesh_of(mesh), program(name, n))
    figures: Figures = {"program": name, "n": n, "mesh": mesh, "way": way}
    with _timed(figures, "seconds"):
        jax.block_until_ready(entry.run(*entry.args))
    return [figures]


def planning(n: int, mesh: list[int], lengths: list[int]) -> list[Figures]:
    """Times the planner. Each program is planned only once, as a second run would find the caches warm."""
    grid = jax.ShapeDtypeStruct((256, 256, 256), np.float32)
    programs = [
        ("nbody", n, *shapes_only("nbody", n)),
        *(("chain", 256, _chain(size), (grid,)) for size in lengths),
    ]
    rows = []
    for name, size, fn, args in programs:
        figures: Figures = {"program": name, "n": size, "mesh": mesh}
        _planned(autopm.parallelize(fn, autopm.ProcessMesh(mesh)), args, figures)
        rows.append(figures | {"equations": len(jax.make_jaxpr(fn)(*args).eqns)})
    return rows


def _chain(equations: int) -> Callable[..., Any]:
    """A program of at least this many equations. It repeats 24: two FFTs, a shift, a mean and arithmetic."""

    def chain(x: jax.Array) -> jax.Array:
        for i in range(-(-equations // 24)):
            smooth = jnp.fft.irfftn(jnp.fft.rfftn(x) * 0.5, x.shape)
            x = jnp.tanh(smooth + jnp.roll(x, 1, i % 3)) - x.sum() * 1e-9
            for _ in range(3):
                x = jnp.sin(x) * x + 1.0
            x = x * x
        return x

    return chain


def _machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = jax.devices()[0]
    processor = f"{platform.machine()} CPU cores ({llvmlite.binding.get_host_cpu_name()})"
    hardware = f"{cores} {processor}" if device.platform == "cpu" else device.device_kind
    return f"{hardware}, jax {jax.__version__}"


if __name__ == "__main__":
    function, options, output = sys.argv[1:]
    found = globals()[function](**json.loads(options))
    Path(output).write_text(json.dumps([row | {"machine": _machine()} for row in found]))
