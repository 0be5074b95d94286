"""Joins the job that Slurm, `mpirun` or the command line describes, and arranges its devices."""

from __future__ import annotations

import contextlib
import math
import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

CPU_DEVICES = 4
# JAX's name for each launcher, and a variable that only its tasks have, with the one that counts them.
# `mpirun` comes first, since it may run inside a Slurm allocation.
LAUNCHERS = {
    "ompi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "slurm": ("SLURM_STEP_NODELIST", "SLURM_NTASKS"),
}


def launcher() -> str | None:
    """The launcher that started this process among others, if any."""
    for name, (mark, count) in LAUNCHERS.items():
        if mark in os.environ:
            return name if os.environ.get(count, "1") != "1" else None
    return None


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """JAX is told which launcher to read, since left to guess it also asks the metadata servers of clouds."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    method = None if all(given) else launcher()
    if any(given) and not all(given) and not method:
        raise ValueError("Outside Slurm and mpirun, give all of --coordinator, --processes and --process-id.")
    if processes is not None and process_id is not None and not 0 <= process_id < processes:
        raise ValueError(f"--process-id is from 0 to {processes - 1}, not {process_id}.")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(
            f"--coordinator is process 0's host and a free port, as in node1:7000, not {coordinator!r}."
        )
    several = bool(method) or any(given)
    if jax.config.jax_num_cpu_devices < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # a caller that has used JAX already keeps its devices
            jax.config.update("jax_num_cpu_devices", 1 if several else CPU_DEVICES)
    if several:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method=method or "deactivate",
            coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1", "[::1]") else None,
        )


def pencils() -> NamedSharding:
    """All devices, as near a square as they come. Those of one process lie along the last axis."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    columns = max(size for size in range(1, math.isqrt(len(devices)) + 1) if len(devices) % size == 0)
    return NamedSharding(Mesh(np.array(devices).reshape(-1, columns), ("x", "y")), PartitionSpec("x", "y"))
