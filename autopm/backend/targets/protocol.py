"""What the back end asks of a kernel target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from jax import Array

from planner.kernel.program import KernelProgram
from planner.kernel.support import KernelSupport


class KernelTarget(Protocol):
    """Runs kernel programs inside a traced function."""

    def run(self, program: KernelProgram, arrays: Sequence[Array]) -> list[Array]:
        """Takes the program's operands and then the grids that it paints in place. Returns its results."""


class GeneratingTarget(KernelTarget, Protocol):
    """A target that generates machine code, and so may be unavailable or lack some types and functions."""

    def support(self) -> KernelSupport:
        """What its kernels can compute."""

    def obstacle(self, device: Any) -> str:
        """Why its kernels cannot run, or an empty string. `device` is `None` if it only compiles for devices."""
