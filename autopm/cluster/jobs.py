"""Joins the job that Slurm, `mpirun` or the command line describes, and arranges its devices in a mesh."""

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
from autopm.cluster.launchers import SLURM, Task, current_task, own_gpus
from autopm.frontend.specs import caller
from planner.sharding.mesh import ProcessMesh

CPU_DEVICES = 4


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the job that the command-line options describe.

    Options that are `None` are taken from the launcher.
    """
    given = [value is not None for value in (coordinator, processes, process_id)]
    task = None if all(given) else current_task()
    if any(given) and not all(given) and not task:
        raise ValueError("Outside Slurm and mpirun, give all of --coordinator, --processes and --process-id.")
    if processes is not None and process_id is not None and not 0 <= process_id < processes:
        raise ValueError(f"--process-id is from 0 to {processes - 1}, not {process_id}.")
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(
            f"--coordinator is process 0's host and a free port, as in node1:7000, not {coordinator!r}."
        )
    several = bool(task) or any(given)
    if jax.config.jax_num_cpu_devices < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # If JAX has started already, its devices stay.
            jax.config.update("jax_num_cpu_devices", 1 if several else CPU_DEVICES)
    if several:
        _initialize(coordinator, processes, process_id, task)


def _initialize(coordinator: str | None, processes: int | None, process_id: int | None, task: Task | None) -> None:
    """Calls `jax.distributed.initialize` with an explicit detection method.

    Left to detect the cluster by itself, JAX would also query the metadata servers of cloud providers.
    """
    method, coordinator = "deactivate", coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if task:
        if task.launcher == SLURM:
            method = "slurm"
        elif "OMPI_MCA_orte_hnp_uri" in os.environ:  # Open MPI 4 and earlier
            method = "ompi"
        elif not coordinator or (processes or task.size) is None or task.rank is None:
            method, task = "mpi4py", _task_from_mpi4py(task)
        processes, process_id = processes or task.size, task.rank if process_id is None else process_id
    is_local = (coordinator or "").rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        own_gpus(task) if task else None,
        cluster_detection_method=method,
        coordinator_bind_address=coordinator if is_local else None,
    )


def _task_from_mpi4py(task: Task) -> Task:
    """Asks MPI itself for this process's rank, for launchers that do not say where rank 0 runs."""
    problem = f"{caller()}: {task.launcher} started this process as one of {task.size or 'several'}"
    otherwise = "or set JAX_COORDINATOR_ADDRESS to rank 0's host and a free port, as in node1:7000"
    if task.size is None or task.rank is None:
        otherwise = "or call jax.distributed.initialize with all its arguments first"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"{problem}, and it needs mpi4py to find the others: {error}. Run `pip install mpi4py`, {otherwise}."
        ) from None
    rank, count = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
    if task.rank not in (None, rank) or task.size not in (None, count) or count < (task.local_size or 1):
        raise RuntimeError(
            f"{problem}, but to mpi4py it is rank {rank} of {count}, so mpi4py uses another MPI library. "
            f"Install it with the launcher's own, {otherwise}."
        )
    host = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    return Task(task.launcher, rank, count, host.Get_rank(), host.Get_size())


def cluster_mesh(shape: Sequence[int] | None = None, *, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh ("x", "y") of all the job's devices, in which the axis "y" stays inside a host.

    Under Slurm or an MPI launcher it first joins the job, unless the process has joined already. So call it before
    anything else uses JAX.

    Args:
        shape: The lengths of the two axes.
        devices: The devices to use instead of `jax.devices()`.
    """
    if devices is None and (task := current_task()) and not jax.distributed.is_initialized():
        if compat.has_started():
            raise RuntimeError(
                "cluster_mesh() cannot join the other processes, since this one has used JAX already. "
                "Call it before any array is made."
            )
        _initialize(None, None, None, task)
    devices = list(jax.devices() if devices is None else devices)
    # JAX gives each GPU host its own `slice_index`. If there is only one slice, each process that has several
    # devices is treated as a host.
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
