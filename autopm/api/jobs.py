"""Joins the job that Slurm, `mpirun` or the command line describes, and arranges its devices."""

from __future__ import annotations

import contextlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from autopm import compat
from planner.sharding.mesh import ProcessMesh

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
        _initialize(coordinator, processes, process_id, method)


def _initialize(
    coordinator: str | None, processes: int | None, process_id: int | None, method: str | None
) -> None:
    is_local = (coordinator or "").rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        _own_gpus(method),
        cluster_detection_method=method or "deactivate",
        coordinator_bind_address=coordinator if is_local else None,
    )


def _own_gpus(method: str | None) -> list[int] | None:
    """JAX gives a process one GPU, though it may be alone on its host. No numbers at all mean every one."""
    env = os.environ
    if method is None or env.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if method == "ompi":
        sharers, place = env.get("OMPI_COMM_WORLD_LOCAL_SIZE"), env.get("OMPI_COMM_WORLD_LOCAL_RANK")
    else:
        hosts = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_JOB_NUM_NODES") or 1)
        sharers, place = str(math.ceil(int(env["SLURM_NTASKS"]) / hosts)), env.get("SLURM_LOCALID")
    visible = len(list(filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    if sharers == "1" or visible == 1:
        return []
    each = visible // int(sharers) if sharers and place else 0
    return list(range(each * int(place or 0), each * (int(place or 0) + 1))) if each else None


def cluster_mesh(shape: Sequence[int] | None = None, *, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh ("x", "y") of all the job's devices, in which "y" stays inside a host.

    Under Slurm or `mpirun` it joins the job, unless the process has already: call it before anything else in JAX.
    `shape` sets the two lengths, and `devices` takes the place of `jax.devices()`.
    """
    if devices is None and launcher() and not jax.distributed.is_initialized():
        if compat.has_started():
            raise RuntimeError(
                "cluster_mesh() cannot join the other processes, since this one has used JAX already. "
                "Call it before any array is made."
            )
        _initialize(None, None, None, launcher())
    devices = list(jax.devices() if devices is None else devices)
    # JAX gives each host of GPUs a slice. Where it tells of one only, a process with several devices is a host.
    hosts = Counter(getattr(each, "slice_index", 0) for each in devices)
    processes = Counter(each.process_index for each in devices)
    by_process = len(hosts) == 1 and len(processes) < len(devices) and devices[0].platform != "tpu"
    hosts = processes if by_process else hosts
    if len(set(hosts.values())) > 1:
        raise ValueError(
            f"The hosts have unlike numbers of devices, {sorted(hosts.values())}. Ask for the same on each."
        )
    count, each = len(hosts), len(devices) // len(hosts)
    inside, between = (
        (_squarest(each), (1, 1)) if count == 1 else ((1, each), (count, 1) if each > 1 else _squarest(count))
    )
    grid = (
        mesh_utils.create_device_mesh(inside, devices, allow_split_physical_axes=True)
        if count == 1
        else mesh_utils.create_hybrid_device_mesh(inside, between, devices, process_is_granule=by_process)
    )
    if shape is not None and (len(ProcessMesh(shape).shape), math.prod(shape)) != (2, len(devices)):
        raise ValueError(
            f"The job has {len(devices)} devices, so shape is two lengths of that product, not {shape}."
        )
    return Mesh(grid.reshape(grid.shape if shape is None else tuple(shape)), ("x", "y"))


def _squarest(count: int) -> tuple[int, int]:
    columns = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
    return count // columns, columns
