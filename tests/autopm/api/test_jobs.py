"""The mesh of a job, and the GPUs of each of its processes."""

import os
from dataclasses import dataclass

import jax
import pytest

import autopm
from autopm.api import jobs


@dataclass(frozen=True)
class Gpu:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "H100"


@pytest.mark.core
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


@pytest.mark.parametrize(
    ("tasks", "visible", "own"),
    [(2, "0,1,2,3", []), (2, "", []), (8, "0,1,2,3", [1]), (4, "4,5,6,7", [2, 3]), (8, "3", []), (8, "", None)],
)
def test_a_slurm_task_gets_its_share_of_the_gpus(tasks, visible, own, monkeypatch):
    task = {"SLURM_NTASKS": str(tasks), "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": str(int(tasks > 2))}
    monkeypatch.setattr(os, "environ", task | {"CUDA_VISIBLE_DEVICES": visible})
    assert jobs._own_gpus("slurm") == own


def test_it_is_too_late_to_join_once_jax_has_started(monkeypatch):
    jax.devices()
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"})
    with pytest.raises(RuntimeError, match="before any array is made"):
        autopm.cluster_mesh()
