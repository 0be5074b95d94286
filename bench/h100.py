"""Compiles for H100s on a machine that has none. It needs JAX's CUDA plugin and `ptxas`: the `h100` extra.

Set JAX_PLATFORMS=cpu, or the plugin looks for a GPU's libraries and gives up.
"""

from __future__ import annotations

import importlib.metadata
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from autopm.compat import cuda_root

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def is_installed() -> bool:
    return any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))


def mesh_of(shape: Sequence[int]) -> Mesh:
    """A mesh of H100s that can be compiled for, but not run on. Its last axis is inside one host."""
    topology = f"{math.prod(shape[:-1])}x1x{shape[-1]}"
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=topology).devices
    return Mesh(np.array(devices).reshape(shape), ("x", "y")[: len(shape)])


def kernels(lowered: Any) -> set[str]:
    """The PTX of each kernel in a lowered program, where it is a string inside another string."""

    def unescaped(text: str) -> str:
        return re.sub(r"\\(\\|[0-9A-F]{2})", lambda m: "\\" if m[1] == "\\" else chr(int(m[1], 16)), text)

    configs = re.findall(r'backend_config = "([^"]*kernel_data[^"]*)"', lowered.as_text())
    return {unescaped(re.findall(r'kernel_data = "([^"]*)"', unescaped(config))[0]) for config in configs}


def assemble(ptx: str) -> None:
    """Runs `ptxas`. XLA passes a custom call's PTX on without reading it, so only this shows that it is valid."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [Path(cuda_root() or "", "bin", "ptxas"), "-arch=sm_90", source, "-o", source.with_suffix(".o")]
        subprocess.run(command, check=True)


def loops(compiled: Any) -> int:
    return compiled.as_text().count(" while(")
