"""Chooses the target that generates kernels for a mesh's devices, and finds out whether it can be used."""

from __future__ import annotations

import warnings
from typing import Any

from jax.sharding import Mesh

from autopm import compat
from autopm.backend.targets.cpu import CpuTarget, when_compiled  # noqa: F401
from autopm.backend.targets.cuda import CudaTarget
from autopm.backend.targets.protocol import GeneratingTarget
from autopm.settings import Settings
from planner.kernel.support import KernelSupport


def target_for(settings: Settings) -> GeneratingTarget | None:
    """The target that generates code for these devices, if there is one."""
    if settings.platform == "cpu":
        return CpuTarget(len(settings.devices.local_devices) if isinstance(settings.devices, Mesh) else 1)
    return CudaTarget() if settings.platform == "cuda" else None


def kernel_support(settings: Settings) -> KernelSupport | None:
    """What generated kernels can compute on these devices, or `None` if XLA is to run everything."""
    target = target_for(settings)
    if settings.kernels == "xla" or (target is None and settings.kernels == "auto"):
        return None
    obstacle = (
        target.obstacle(_local_device(settings)) if target else "they are generated only for CPUs and NVIDIA GPUs"
    )
    if target and not obstacle:
        return target.support()
    message = f"autopm's native kernels cannot run on this {settings.platform} device: {obstacle}."
    if settings.kernels == "native":
        raise RuntimeError(f'{message} Pass kernels="auto" or kernels="xla".')
    warnings.warn(
        f'{message} Paints and reads use XLA\'s slower path; kernels="xla" chooses that quietly.',
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _local_device(settings: Settings) -> Any:
    """One of this process's devices in the mesh, or `None` if the mesh only describes devices to compile for."""
    if not isinstance(settings.devices, Mesh):
        return None
    return next((device for device in settings.devices.devices.flat if compat.is_local(device)), None)
