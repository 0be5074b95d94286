"""A parallel function inside someone else's `jit`, such as a sampler's, where XLA lays out all around it."""

from __future__ import annotations

import warnings
from dataclasses import replace

from autopm.driver.program import Program
from autopm.driver.review import PlanWarning
from planner.ir.tensor import Source, Tensor
from planner.words import in_bytes


def inside_a_jit(program: Program, root: Program) -> Program:
    """Samplers flatten the argument of a density. XLA gathers pencils for that, so a density takes slabs."""
    settings, mesh, scale = program.settings, program.settings.mesh, root.imported.scale
    is_density = not any(scale.is_large(result.size) for result in root.imported.graph.outputs)
    if is_density and settings.target.real_space is None and not all(map(_flattens, _fields(program))):
        slabs = replace(settings.target, real_space=(mesh.live_axes,))
        program.in_slabs = program.in_slabs or program.with_settings(replace(settings, target=slabs))
        program = program.in_slabs
    for constant in program.graph.inputs[len(program.in_types) :]:
        if mesh.size > 1 and program.scale.is_large(constant.size):
            source = next((op.source for op, _ in program.graph.walk() if constant in op.inputs), Source())
            message = (
                f"{source}: {program.name} closes over {constant}, and inside an outer jit or scan each device "
                f"may hold all {in_bytes(constant.nbytes)} of it. Pass it as an argument, to the outer one too."
            )
            warnings.warn_explicit(message, PlanWarning, *source)
    return program


def _fields(program: Program) -> list[Tensor]:
    return [
        tensor for tensor in program.graph.inputs[: len(program.in_types)] if program.scale.is_large(tensor.size)
    ]


def _flattens(tensor: Tensor) -> bool:
    """Whether each device's block is one run of the flattened array."""
    return all(split.dim == 0 for split in tensor.layout.splits)
