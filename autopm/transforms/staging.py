"""Adapts a parallel function to an outer `jit`, such as a sampler's, in which XLA shards the surrounding code."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from autopm.driver.program import Program
from autopm.driver.review import PlanWarning
from autopm.settings import Settings
from planner.ir.tensor import Source, Tensor
from planner.words import in_bytes


def for_outer_jit(program: Program, root: Program) -> Program:
    """Returns the program to inline into an outer `jit`: either `program`, or a second one that takes slabs.

    Samplers flatten the argument of a log density, and XLA all-gathers an array that is sharded in pencils in
    order to flatten it. Slabs need no communication. So if `root`, the user's function, has only small results
    and the first plan takes pencils, the same trace goes through all the stages again with slabs dictated.
    """
    is_density = not any(root.imported.scale.is_large(result.size) for result in root.imported.graph.outputs)
    if is_density and program.settings.target.real_space is None:
        arguments = program.graph.inputs[: len(program.traced.in_types)]
        if not all(map(_is_in_slabs, _large(program, arguments))):
            return Program(program.traced, _with_slabs(program.settings))
    return program


def warn_of_large_constants(program: Program) -> None:
    """Warns of each large closed-over array, since an outer `jit` may embed all of it on every device."""
    if program.settings.mesh.size == 1:
        return
    for constant in _large(program, program.graph.inputs[len(program.traced.in_types) :]):
        source = next((op.source for op, _ in program.graph.walk() if constant in op.inputs), Source())
        message = (
            f"{source}: {program.name} closes over {constant}, and inside an outer jit or scan each device "
            f"may hold all {in_bytes(constant.nbytes)} of it. Pass it as an argument, to the outer one too."
        )
        warnings.warn_explicit(message, PlanWarning, *source)


def _with_slabs(settings: Settings) -> Settings:
    return replace(settings, target=replace(settings.target, real_space=(settings.mesh.live_axes,)))


def _large(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if program.optimised.context.scale.is_large(tensor.size)]


def _is_in_slabs(tensor: Tensor) -> bool:
    """Returns whether each device's block is contiguous in the flattened array."""
    return all(split.dim == 0 for split in tensor.layout.splits)
