"""Where and how a function is to run."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from jax.sharding import AbstractMesh, Mesh

from planner.mesh import ProcessMesh
from planner.pipeline import Target


@dataclass(frozen=True)
class Settings:
    """`devices` has only Auto axes, and is abstract when there are none to run on.

    With `poison`, which tests switch on through AUTOPM_POISON, every op's padding is overwritten by NaN.
    """

    target: Target
    devices: Mesh | AbstractMesh
    strict: bool = False
    fft: str = "native"
    poison: bool = field(default_factory=lambda: os.environ.get("AUTOPM_POISON") == "1")

    @property
    def mesh(self) -> ProcessMesh:
        return self.target.mesh

    @property
    def platform(self) -> str:
        """A mesh without devices is taken for one of GPUs."""
        return self.devices.devices.flat[0].platform if isinstance(self.devices, Mesh) else "gpu"

    @property
    def abstract_mesh(self) -> AbstractMesh:
        return self.devices.abstract_mesh if isinstance(self.devices, Mesh) else self.devices
