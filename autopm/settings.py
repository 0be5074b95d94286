"""The mesh and options that a function is planned for."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from autopm import compat
from planner.sharding.mesh import ProcessMesh
from planner.sharding.target import Target

# With a `reach` of more cells than this, a lattice is expected to leave the default halo.
FAR_REACH = 10


@dataclass(frozen=True)
class Settings:
    """Everything apart from the traced function that a plan and its executable depend on.

    Attributes:
        target: What the planner needs to know: the mesh's shape, the halo, the reach and the layout of grids.
        devices: The same mesh for JAX, with Auto axes only. It is abstract if there are no devices to run on.
        strict: Whether an op that runs on gathered operands is an error.
        fft: The FFT back end, as in `parallelize`.
        kernels: What runs the kernels, as in `parallelize`.
        compiler_options: XLA's flags, as sorted pairs.
        memory_limit: The most bytes that one device may use.
        insists: Whether a memory limit that cannot be met is an error. If not, it is a warning.
        poison: Whether to overwrite the padding with NaN after every op. Tests set it through AUTOPM_POISON.
        tiny_buffers: Whether to shrink the buffers for data from other devices, so that small inputs overflow
            them. Tests set it through AUTOPM_TINY_BUFFERS.
        forces_reordering: Whether loops sort their particles whatever the cost. Tests set AUTOPM_FORCE_REORDER.
        skipped: The names of the passes that AUTOPM_SKIP_PASSES switches off.
    """

    target: Target
    devices: Mesh | AbstractMesh
    strict: bool = False
    fft: str = "native"
    kernels: str = "auto"
    compiler_options: tuple[tuple[str, Any], ...] = ()
    memory_limit: float | None = None
    insists: bool = True
    poison: bool = field(default_factory=lambda: os.environ.get("AUTOPM_POISON") == "1")
    tiny_buffers: bool = field(default_factory=lambda: os.environ.get("AUTOPM_TINY_BUFFERS") == "1")
    forces_reordering: bool = field(default_factory=lambda: os.environ.get("AUTOPM_FORCE_REORDER") == "1")
    skipped: tuple[str, ...] = field(
        default_factory=lambda: tuple(re.findall(r"[^,\s]+", os.environ.get("AUTOPM_SKIP_PASSES", "")))
    )

    @property
    def mesh(self) -> ProcessMesh:
        return self.target.mesh

    @property
    def reordering(self) -> str:
        """Which loops may sort their particles. A lattice may if its `reach` is beyond the usual halo."""
        if self.forces_reordering or self.tiny_buffers:
            return "forced"
        return "any" if (self.target.reach or 0) > FAR_REACH else "unless a lattice"

    @property
    def platform(self) -> str:
        """The platform as `lax.platform_dependent` names it: cpu, cuda, rocm or tpu.

        It is cuda if there are no devices.
        """
        return compat.platform_of(self.devices.devices.flat[0]) if isinstance(self.devices, Mesh) else "cuda"

    @property
    def has_cufft(self) -> bool:
        """Whether the memory estimate includes cuFFT's work space.

        It does not on a mesh with neither devices nor `hardware`, so that its plan equals the one on CPU devices.
        """
        return self.platform == "cuda" and (isinstance(self.devices, Mesh) or self.mesh.hardware is not None)

    @property
    def abstract_mesh(self) -> AbstractMesh:
        return self.devices.abstract_mesh if isinstance(self.devices, Mesh) else self.devices
