"""How XLA should use a CPU's cores."""

from __future__ import annotations

from typing import Any

from jax.sharding import Mesh

from autopm.backend.targets.llvm import host
from autopm.settings import Settings


def has_no_spare_cores(settings: Settings) -> bool:
    """Whether this process has a CPU device for each of its cores, or more."""
    devices = settings.devices
    return settings.platform == "cpu" and isinstance(devices, Mesh) and len(devices.local_devices) >= host.cores()


def compiler_options(settings: Settings) -> dict[str, Any]:
    """The user's options for XLA, on top of autopm's defaults for CPUs."""
    defaults: dict[str, Any] = {}
    if settings.platform == "cpu":
        # XLA would start all independent operations together. Each of them uses every core anyway, so that only
        # keeps more arrays alive, and each fresh page of them costs a page fault.
        defaults["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if has_no_spare_cores(settings):
        # XLA shares every FFT and matrix product between all cores. If the other cores are busy with their own
        # devices, that only adds waiting, and moves data from one core's cache to another's.
        defaults["xla_cpu_multi_thread_eigen"] = False
    return defaults | dict(settings.compiler_options)
