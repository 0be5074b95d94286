"""What the back end asks of a kernel target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from jax import Array, ShapeDtypeStruct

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


def result_types(program: KernelProgram, arrays: Sequence[Array]) -> list[ShapeDtypeStruct]:
    """The result types of a custom call that runs the program.

    XLA copies an aliased operand that comes from a reshape, so such an operand and its result keep their shape.
    """
    shapes = {result: arrays[operand].shape for operand, result in program.in_place.items()}
    return [ShapeDtypeStruct(shapes.get(i, each.shape), each.dtype) for i, each in enumerate(program.results)]
