"""Says what is measured and at which sizes. The cases form subsets, each of which can be run alone."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

# The ways to run a program are defined in contenders.py.
DEFAULT, PLAIN = "autopm, default halo", "autopm, no options"
RIVALS = ("by hand", "one device", "sharded jit")
WITH_NEIGHBOURS = ("pairs", "ranges", "verlet", "haloes")
# A name for several subsets at once.
GROUPS = {"particles": ("pairs", "published", "sort", "plasma", "traffic", "neighbours-at-scale", "planned")}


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
    """The cases of each subset. An entry is `(program, grid size, way to run it)`, and may add its own mesh.

    No entry is in two subsets, so that each figure has one value.
    """
    small, medium, large, huge, vast, wide, widest, sides, equations, rounds = sizes
    single, slab, pencil, eight, many = (1, 1), (2, 1), (2, 2), (4, 2), 2 * rounds + 1
    jaxdecomp, on_a_gpu = "autopm, jaxDecomp's FFT", ("autopm", "plain kernels", "one device")

    def race(mesh: tuple[int, int], rounds: int, *entries: tuple[Any, ...]) -> Case:
        return Case("race", math.prod(mesh), {"mesh": mesh, "entries": entries, "rounds": rounds})

    def compiled(*entries: tuple[str, int, str, tuple[int, int]]) -> Case:
        return Case("compile_only", max(math.prod(entry[-1]) for entry in entries), {"entries": entries}, False)

    def forces(n: int, ours: str = "autopm") -> list[tuple[str, int, str]]:
        ways = (ours, *RIVALS)
        return [*(("force", n, way) for way in ways), ("pm_forces", n, "autopm"), ("pm_forces", n, "JaxPM")]

    def published(name: str, n: int, *meshes: tuple[int, int]) -> Case:
        ours = ((f"peers.{name}", n, PLAIN, mesh) for mesh in meshes)
        return race(meshes[-1], many, *ours, (f"peers.{name}", n, "one device", single))

    def neighbours(name: str) -> Case:
        in_c = [(name, medium // 2, "C", single)] if name in ("pairs", "ranges") else []
        return race(eight, many, *((name, medium // 2, PLAIN, mesh) for mesh in (single, eight)), *in_c)

    scaling = [("force", "autopm"), ("force", "sharded jit"), ("pm_forces", "JaxPM")]
    # jax-md and jax-sph use a cell list only in a box of more than three cutoffs.
    atoms, fluid, nodes = max(small, 10), max(3 * small // 4, 10), 3 * small // 8
    return {
        "force": [
            race(
                slab,
                many + 1,
                *(("force", large, way, single) for way in (DEFAULT, "autopm, no kernels", "plain kernels")),
                ("force", large, "C"),
                *forces(large, DEFAULT),
            )
        ],
        "small-force": [
            race(slab, many, *forces(medium), ("runaway", medium, "autopm")),
            race(pencil, many, *forces(medium), *((name, medium, jaxdecomp) for name in ("force", "pm_forces"))),
        ],
        "multigrid": [
            race(
                slab,
                many + 1,
                ("multigrid", large, DEFAULT, single),
                *(("multigrid", large, way) for way in (DEFAULT, "C")),
            )
        ],
        "late": [
            race(eight, many + 2, *((name, medium, DEFAULT) for name in ("force", "evolved", "shuffled"))),
            race(slab, rounds, *(("present", medium, way) for way in (DEFAULT, "one device"))),
        ],
        "programs": [
            race(slab, many + 1, (name, medium, DEFAULT), (name, medium, "one device"))
            for name in ("nbody", "inference")
        ],
        "fluid": [race(slab, many + 1, ("fluid", medium, DEFAULT), ("fluid", medium, "one device"))],
        "catalogue": [race(slab, rounds, ("catalogue", medium // 2, "autopm"), ("catalogue", medium, "autopm"))],
        "pairs": [neighbours(name) for name in WITH_NEIGHBOURS],
        "published": [
            published("jaxmd_dense", atoms, single, slab),
            published("jaxmd_sparse", atoms, single),
            published("jaxmd_ordered", atoms, single),
            published("jaxsph_vortex", fluid, single, slab),
            published("jraph_gradient", nodes, single),
        ],
        "sort": [Case("sort", 8, {"n": large, "meshes": (single, eight), "rounds": many})],
        "plasma": [Case("plasma", 8, {"n": 3 * medium // 4, "mesh": eight, "rounds": rounds + 1})],
        "traffic": [Case("sent", 1, {"names": ("plasma", *WITH_NEIGHBOURS[:3]), "n": medium // 2}, False)],
        "neighbours-at-scale": [compiled(*((name, huge // 2, PLAIN, wide) for name in WITH_NEIGHBOURS))],
        "planned": [
            Case("plan_only", 1, {"entries": (("argsort", huge, wide), ("peers.jaxmd_dense", large, wide))}, False)
        ],
        "halo": [Case("default_halo", 4, {"n": medium, "mesh": pencil})],
        "first-call": [
            Case("first_call", 4, {"n": n, "mesh": pencil, "way": way})
            for n in (small, medium)
            for way in ("autopm", "one device")
        ],
        "unrolled": [Case("unrolled", 4, {"n": small, "mesh": pencil, "lengths": (1, 2, 10)})],
        "planning": [Case("planning", 1, {"n": vast // 2, "mesh": widest, "lengths": equations}, False)],
        "scaling": [
            compiled(
                *((name, huge, way, (side, side)) for name, way in scaling for side in sides),
                *(("force", huge, way, wide) for way in ("by hand", "one device")),
                ("pm_forces", huge, "autopm", wide),
                ("force", vast, "autopm", widest),
            )
        ],
        "step": [compiled(("step", vast, "autopm", widest))],
        "cuda": [Case("cuda", 1, {"n": vast, "mesh": widest}, False)],
        "h100": [Case("for_h100", 1, {"n": 2 * large, "mesh": (1, 1)}, False)],
        "gpu": [race(single, many, *(("force", 2 * large, way) for way in on_a_gpu))],
    }
