"""Compares `plan.seconds` with runs on this machine, and with published times on GPUs.

python -m bench.timing
"""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import autopm
from bench.contenders import mesh_of, program, shapes_only

# Published timings: the code, our equivalent program, grid size, mesh, hardware, number of steps, seconds.
PUBLISHED = [
    ("pmwd", "step", 512, (1, 1), "h100", 1, 0.095),
    ("JaxPM", "step", 2048, (32, 8), "h100", 50, 7.7),
]
DEVICES = 2


def best(run: Callable[..., Any], *args: Any) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(run(*args)), number=1, repeat=4))


def this_machine() -> dict[str, float]:
    """Measures one device's share of the speed of a large matrix product and of a large sum.

    Between CPU devices, sending is a copy in memory.
    """
    matrix, vector = jnp.ones((2048, 2048)), jnp.ones(2**25)
    # The sums are done in place, since the first write to a new array takes longer than the sum itself.
    sums = jax.jit(lambda x, y: jax.lax.fori_loop(0, 20, lambda _, x: x + y, x))
    bandwidth = 20 * 3 * vector.nbytes / best(sums, vector, vector + 1) / DEVICES
    return {
        "flops": 2 * len(matrix) ** 3 / best(jax.jit(jnp.matmul), matrix, matrix) / DEVICES,
        "memory_bandwidth": bandwidth,
        "link_bandwidth": bandwidth / 2,
        "network_bandwidth": bandwidth / 2,
        "devices_per_host": DEVICES,
    }


def estimate(name: str, n: int, mesh: tuple[int, int], hardware: Any) -> float:
    fn, args = shapes_only(name, n)
    return float(autopm.parallelize(fn, autopm.ProcessMesh(mesh, hardware=hardware)).plan(*args).seconds)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    rows, hardware = [], this_machine()
    for name in ("force", "nbody", "fluid"):
        fn, args = program(name, 128)
        seconds = best(autopm.parallelize(fn, mesh_of([DEVICES, 1])), *args)
        rows.append(
            (f"`{name}`, 128³ on 2 CPU devices", "measured", seconds, estimate(name, 128, (2, 1), hardware))
        )
    for code, name, n, mesh, gpu, steps, seconds in PUBLISHED:
        work = f"{steps} × `{name}`, {n}³ on {mesh[0] * mesh[1]} × {gpu.upper()}"
        rows.append((work, f"published for {code}", seconds, steps * estimate(name, n, mesh, gpu)))
    print("| Work | Time | Seconds | Estimate | Estimate / time |\n|---|---|---|---|---|")
    for work, origin, seconds, expected in rows:
        print(f"| {work} | {origin} | {seconds:.2g} | {expected:.2g} | {expected / seconds:.2f} |")


if __name__ == "__main__":
    main()
