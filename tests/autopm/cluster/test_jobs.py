"""The mesh of a job, and the GPUs of each of its processes."""

import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import pytest

import autopm
from autopm.cluster import jobs, launchers


@dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "H100"


def test_one_host_is_nearly_square():
    devices = jax.devices("cpu")
    assert dict(autopm.cluster_mesh(devices=devices).shape) == {"x": 4, "y": 2}
    assert autopm.cluster_mesh((1, 8), devices=devices).devices.tolist() == [devices]
    with pytest.raises(ValueError, match="has 8 devices"):
        autopm.cluster_mesh((3, 2), devices=devices)


def test_hosts_with_a_process_for_each_gpu_are_rows():
    mesh = autopm.cluster_mesh(devices=[Gpu(i, i % 3, i) for i in range(12)])
    assert [[device.slice_index for device in row] for row in mesh.devices] == [[0] * 4, [1] * 4, [2] * 4]


def test_unlike_hosts_are_refused():
    with pytest.raises(ValueError, match=r"unlike numbers of devices, \[1, 2\]"):
        autopm.cluster_mesh(devices=[Gpu(i, i // 2, i) for i in range(3)])


def slurm(tasks, place=1, **more):
    """A task of a step on two hosts."""
    step = {"STEP_NODELIST": "a,b", "STEP_NUM_NODES": 2, "NTASKS": 64, "STEP_NUM_TASKS": tasks, "STEP_ID": 0}
    own = {"PROCID": place, "LOCALID": place, "NODEID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (step | own | more).items()}


@pytest.mark.parametrize(
    ("task", "visible", "own"),
    [
        (slurm(2, 0), "0,1,2,3", []),
        (slurm(8), "0,1,2,3", [1]),
        (slurm(4), "4,5,6,7", [2, 3]),
        (slurm(8), "3", []),
        (slurm(4, GPUS_PER_TASK=2), "2,3", []),
        (slurm(8, 3, GPUS_PER_TASK="h100:2"), "6,7", []),
        (slurm(4, TRES_PER_TASK="cpu=8,gres/gpu=2"), "0,1", []),
        (slurm(4, GPUS_ON_NODE=4), "2,3", []),
        (slurm(4, GPUS_PER_TASK=2, GPUS_ON_NODE=4), "0,1,2,3", [2, 3]),  # --gpu-bind=none
        (slurm(6, STEP_TASKS_PER_NODE="4,2", NODEID=1), "0,1,2,3", [2, 3]),
        ({"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, "0,1,2,3", [2, 3]),
    ],
)
def test_a_task_gets_its_share_of_the_gpus(task, visible, own, monkeypatch):
    """No numbers mean all that it sees."""
    monkeypatch.setattr(os, "environ", task | {"CUDA_VISIBLE_DEVICES": visible})
    assert launchers.own_gpus(launchers.current_task()) == own


def test_more_tasks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", slurm(8, 3) | {"CUDA_VISIBLE_DEVICES": "0,1"})
    with pytest.raises(RuntimeError, match="4 processes on this host, which has 2 GPUs"):
        launchers.own_gpus(launchers.current_task())


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        (slurm(1, 0), None),  # the shell of salloc, or srun -n 1 inside it
        ({"SLURM_STEP_NODELIST": "a", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "4294967290"}, None),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # a batch script
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, None),
        (slurm(4) | {"PMI_RANK": "1", "PMI_SIZE": "4"}, ("Slurm", 1, 4)),
        (slurm(2) | {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1"}, ("MPICH or Intel MPI", 5, 8)),
    ],
)
def test_who_started_this_process(variables, found, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    task = launchers.current_task()
    assert (task and task[:3]) == found


MPI_RANKS = {
    "MPICH": {"PMI_RANK": "1", "PMI_SIZE": "4"},
    "Cray PALS": {"PALS_RANKID": "1"},
    "Open MPI": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"},
}


@pytest.mark.parametrize("launcher", MPI_RANKS)
@pytest.mark.parametrize("mpi4py", ["missing", "of another MPI"])
def test_a_rank_that_cannot_join_does_not_run_alone(launcher, mpi4py, monkeypatch):
    alone = SimpleNamespace(
        MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1))
    )
    monkeypatch.setitem(sys.modules, "mpi4py", None if mpi4py == "missing" else alone)
    monkeypatch.setattr(os, "environ", MPI_RANKS[launcher])
    monkeypatch.setattr(jobs.compat, "has_started", lambda: False)
    with pytest.raises(RuntimeError, match=rf"test_jobs.py:\d+: {launcher}.* started this process .*mpi4py"):
        autopm.cluster_mesh()


def test_it_is_too_late_to_join_once_jax_has_started(monkeypatch):
    jax.devices()
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"})
    with pytest.raises(RuntimeError, match="before any array is made"):
        autopm.cluster_mesh()
