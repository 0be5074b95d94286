"""Where and how a function is to run."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from autopm import compat
from planner.sharding.mesh import ProcessMesh
from planner.sharding.target import Target


@dataclass(frozen=True)
class Settings:
    """`devices` has only Auto axes, and is abstract when there are none to run on.

    With `poison`, which tests switch on through AUTOPM_POISON, every op's padding is overwritten by NaN.
    The passes that AUTOPM_SKIP_PASSES names are `skipped`. A `memory_limit` that cannot be met is an error if it
    `insists`, and else a warning.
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
    skipped: tuple[str, ...] = field(
        default_factory=lambda: tuple(re.findall(r"[^,\s]+", os.environ.get("AUTOPM_SKIP_PASSES", "")))
    )

    @property
    def mesh(self) -> ProcessMesh:
        return self.target.mesh

    @property
    def platform(self) -> str:
        """As `lax.platform_dependent` names it: cpu, cuda, rocm or tpu. A mesh without devices is CUDA's."""
        return compat.platform_of(self.devices.devices.flat[0]) if isinstance(self.devices, Mesh) else "cuda"

    @property
    def has_cufft(self) -> bool:
        """A mesh that has neither devices nor hardware plans as the CPU devices that it is tried on."""
        return self.platform == "cuda" and (isinstance(self.devices, Mesh) or self.mesh.hardware is not None)

    @property
    def abstract_mesh(self) -> AbstractMesh:
        return self.devices.abstract_mesh if isinstance(self.devices, Mesh) else self.devices
