"""Reads the environment variables in which Slurm and MPI launchers describe a job to each of its processes."""

from __future__ import annotations

import glob
import math
import os
import re
from typing import NamedTuple

SLURM, CRAY = "Slurm", "Cray PALS"
# For each MPI launcher, the variables that hold the rank, the number of ranks, and the same two within this host.
MPI_LAUNCHERS = {
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    CRAY: ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "MVAPICH": tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MPICH or Intel MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "PMIx": ("PMIX_RANK", "PMIX_SIZE", "PMIX_LOCAL_RANK", "PMIX_LOCAL_SIZE"),
}
# Step ids from this one up are reserved by Slurm, for the batch script and the shell of `salloc`.
SPECIAL_STEPS = 0xFFFFFFF0


class Task(NamedTuple):
    """This process's place in the job. Anything that the launcher does not say is `None`.

    Attributes:
        launcher: The name of the launcher that started it.
        rank: Its number in the job.
        size: The number of processes in the job.
        local_rank: Its number on this host.
        local_size: The number of processes on this host.
    """

    launcher: str
    rank: int | None
    size: int | None
    local_rank: int | None
    local_size: int | None


def _number(*names: str) -> int | None:
    """Returns the value of the first of these environment variables that holds a number."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)


def current_task() -> Task | None:
    """Returns this process's task, or `None` unless a launcher has started it as one of several."""
    tasks = (Task(name, *map(_number, variables)) for name, variables in MPI_LAUNCHERS.items())
    # PMI_SIZE alone does not identify Cray's launcher, because other launchers set it too.
    marked = (x for x in tasks if x.rank is not None or x.local_size or (x.size and x.launcher != CRAY))
    mpi, slurm = next(marked, None), _slurm_task()
    # Both may be present: `srun` sets some of MPI's variables, and `mpirun` may use `srun` to start a daemon on
    # each host.
    is_alike = mpi and slurm and mpi.rank == slurm.rank and mpi.size in (None, slurm.size)
    task = slurm if not mpi or (is_alike and (mpi.local_rank is None or mpi.launcher == CRAY)) else mpi
    return task if task and task.size != 1 else None


def _slurm_task() -> Task | None:
    """Returns the task that `srun` started, if any.

    An interactive shell or a batch script sees the counts of its whole allocation, although it is a single task.
    """
    if "SLURM_STEP_NODELIST" not in os.environ or (_number("SLURM_STEP_ID", "SLURM_STEPID") or 0) >= SPECIAL_STEPS:
        return None
    count = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    # "2(x3),1" is two tasks on each of three hosts, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_host, host = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))], _number("SLURM_NODEID")
    if host is not None and host < len(by_host):
        local_count = by_host[host]
    else:
        local_count = math.ceil(count / (_number("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES") or 1))
    return Task(SLURM, _number("SLURM_PROCID"), count, _number("SLURM_LOCALID"), local_count)


def own_gpus(task: Task) -> list[int] | None:
    """Returns this task's equal share of the visible GPUs.

    An empty list means all of them, and `None` lets JAX choose.
    """
    visible = _visible_gpus()
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if task.local_size == 1 or visible == 1 or (visible and _is_bound(task, visible)):
        return []
    if not visible or task.local_rank is None or task.local_size is None:
        return None if task.local_rank is None else [task.local_rank]
    if visible < task.local_size:
        raise RuntimeError(
            f"{task.launcher} started {task.local_size} processes on this host, which has {visible} GPUs for "
            "them. Start one process for each GPU or one for each host, or set JAX_PLATFORMS=cpu."
        )
    share = visible // task.local_size
    return list(range(share * task.local_rank, share * (task.local_rank + 1)))


def _visible_gpus() -> int:
    if (platforms := os.environ.get("JAX_PLATFORMS")) and set(platforms.split(",")) <= {"cpu", "tpu"}:
        return 0
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len(list(filter(None, os.environ[name].split(","))))
    return len(glob.glob("/dev/nvidia[0-9]*"))


def _is_bound(task: Task, visible: int) -> bool:
    """Returns whether Slurm shows each task only its own GPUs.

    `--gpus-per-task` does that, unless `--gpu-bind=none` is given.
    """
    requests = f"gpu:{os.environ.get('SLURM_GPUS_PER_TASK', '')},{os.environ.get('SLURM_TRES_PER_TASK', '')}"
    per_task = re.search(r"gpu(?::[^:=,]+)?[:=](\d+)(?:,|$)", requests)
    if task.launcher == SLURM and per_task:
        return visible <= int(per_task[1])
    return visible < (_number("SLURM_GPUS_ON_NODE") or 0) >= visible * (task.local_size or 1)
