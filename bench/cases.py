"""Says what is measured and at which sizes. The cases form subsets, each of which can be run alone."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

# The ways to run a program are defined in contenders.py.
ALL_WAYS = ("autopm", "by hand", "one device", "sharded jit")


class Sizes(NamedTuple):
    """The sizes of the benchmark. A grid of size n has n³ cells and as many particles.

    Attributes:
        small: A grid on which compile time outweighs run time.
        medium: The grid on which most programs run.
        large: The largest grid that runs.
        huge: A grid that is only compiled.
        vast: The largest grid that is compiled.
        wide: The mesh for the huge grid.
        widest: The mesh for the vast grid.
        sides: The sides of the square meshes in the scaling study.
        equations: The lengths of the short and the long program whose planning is timed.
        rounds: How often the slowest cases are timed. Others are timed more often.
    """

    small: int = 32
    medium: int = 128
    large: int = 256
    huge: int = 1024
    vast: int = 4096
    wide: tuple[int, int] = (8, 8)
    widest: tuple[int, int] = (32, 32)
    sides: tuple[int, ...] = (2, 4, 8, 16, 32)
    equations: tuple[int, int] = (1000, 10000)
    rounds: int = 1


FULL = Sizes()
QUICK = Sizes(8, 16, 32, 32, 64, (2, 2), (4, 4), (2, 4), (24, 240), 1)


class Case(NamedTuple):
    """One measurement, which gets a process of its own.

    Attributes:
        function: The name of a function in measure.py.
        devices: The number of devices that it needs.
        options: The function's keyword arguments.
        runs: Whether it runs its programs. If it only compiles them, it gets CPU devices, which come in any
            number.
    """

    function: str
    devices: int
    options: dict[str, Any]
    runs: bool = True


def subsets(sizes: Sizes) -> dict[str, list[Case]]:
    """The cases of each subset. An entry is `(program, grid size, way to run it)`, and may add its own mesh."""
    small, medium, large, huge, vast, wide, widest, sides, equations, rounds = sizes
    slab, pencil, many = (2, 1), (2, 2), 2 * rounds + 1

    def race(mesh: tuple[int, int], rounds: int, *entries: tuple[Any, ...]) -> Case:
        return Case("race", math.prod(mesh), {"mesh": mesh, "entries": entries, "rounds": rounds})

    def compiled(*entries: tuple[str, int, str, tuple[int, int]]) -> Case:
        return Case("compile_only", max(math.prod(entry[-1]) for entry in entries), {"entries": entries}, False)

    def forces(n: int) -> list[tuple[str, int, str]]:
        return [*(("force", n, way) for way in ALL_WAYS), ("pm_forces", n, "autopm"), ("pm_forces", n, "JaxPM")]

    rivals = [("force", "autopm"), ("force", "sharded jit"), ("pm_forces", "JaxPM")]
    default = "autopm, default halo"
    on_a_gpu = ("autopm", "plain kernels", "one device")
    back_ends = ("autopm", "autopm, jaxDecomp's FFT")
    return {
        "native": [
            race(slab, many + 1, (name, large, default, (1, 1)), (name, large, default), (name, large, "C"))
            for name in ("force", "multigrid")
        ],
        "force": [
            race(slab, many, *forces(medium), ("runaway", medium, "autopm")),
            race(pencil, many, *forces(medium)),
            race(slab, rounds, ("force", large, "C"), *forces(large)),
        ],
        "late": [
            race((4, 2), many + 2, *((name, medium, default) for name in ("force", "evolved", "shuffled"))),
            race(slab, rounds, *(("present", medium, way) for way in (default, "one device"))),
        ],
        "kernels": [
            race(mesh, many, *(("force", large, way) for way in ("autopm", "autopm, no kernels", "plain kernels")))
            for mesh in ((1, 1), slab)
        ],
        "programs": [
            race(slab, many + 1, (name, medium, default), (name, medium, "one device"))
            for name in ("nbody", "inference")
        ],
        "fluid": [race(slab, many + 1, ("fluid", medium, default), ("fluid", medium, "one device"))],
        "catalogue": [race(slab, rounds, ("catalogue", medium // 2, "autopm"), ("catalogue", medium, "autopm"))],
        "fft": [
            race(pencil, many, *((name, medium, way) for name in ("force", "pm_forces") for way in back_ends))
        ],
        "halo": [Case("default_halo", 4, {"n": medium, "mesh": pencil})],
        "first-call": [
            Case("first_call", 4, {"n": n, "mesh": pencil, "way": way})
            for n in (small, medium)
            for way in ("autopm", "one device")
        ],
        "unrolled": [Case("unrolled", 4, {"n": small, "mesh": pencil, "lengths": (1, 2, 10)})],
        "planning": [Case("planning", 1, {"n": vast // 2, "mesh": widest, "lengths": equations}, False)],
        "memory": [
            compiled(*((*entry, wide) for entry in forces(huge)), ("force", vast, "autopm", widest)),
        ],
        "scaling": [compiled(*((name, huge, way, (side, side)) for name, way in rivals for side in sides))],
        "step": [compiled(("step", vast, "autopm", widest))],
        "cuda": [Case("cuda", 1, {"n": vast, "mesh": widest}, False)],
        "h100": [Case("for_h100", 1, {"n": 2 * large, "mesh": (1, 1)}, False)],
        "gpu": [race((1, 1), many, *(("force", 2 * large, way) for way in on_a_gpu))],
    }
