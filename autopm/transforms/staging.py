"""Adapts a parallel function to an outer `jit`, such as a sampler's, in which XLA shards the surrounding code."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace

from autopm import compat
from autopm.driver import review
from autopm.driver.program import Program
from autopm.driver.review import PlanWarning
from autopm.settings import Settings
from autopm.transforms.flattening import Flattening, flattenings
from planner.ir.findings import Finding
from planner.ir.tensor import Source, Tensor
from planner.words import in_bytes

FLATTENED_OUTSIDE = "flattened-outside"
# The findings that have been issued for each outer program, which may call a function and its derivative often.
_issued: weakref.WeakKeyDictionary[compat.Jaxpr, set[Finding]] = weakref.WeakKeyDictionary()


def outer_flattenings(root: Program) -> list[Flattening]:
    """Returns where the `jit` that is being lowered flattens large arguments of the user's function `root`.

    It warns of each for which XLA will gather the whole argument.
    """
    outer, imported = compat.program_being_lowered(), root.imported
    if outer is None or root.settings.mesh.size == 1:
        return []
    found = flattenings(outer, [x for x in imported.graph.inputs if imported.scale.is_large(x.size)])
    findings = [_gathered(root, each) for each in found if each.length or not _can_take_slabs(root, each.argument)]
    issued = _issued.setdefault(compat.opened(outer)[0], set())
    review.enforce([each for each in findings if each not in issued], root.settings)
    issued.update(findings)
    return found


def _can_take_slabs(root: Program, argument: Tensor) -> bool:
    real_space = root.settings.target.real_space
    is_allowed = real_space is None or not any(real_space[1:])
    return is_allowed and argument.shape[0] % root.settings.mesh.size == 0


def _gathered(root: Program, found: Flattening) -> Finding:
    argument = found.argument
    vector = f"one vector of {found.length:,} numbers, together with other values" if found.length else "a vector"
    message = (
        f"The jit around {root.name} flattens its argument {argument} into {vector}, as samplers do. Each time "
        f"it does so, XLA gathers all {in_bytes(argument.nbytes)} on every device."
    )
    remedy = (
        f'Parallelize the whole step that calls {root.name}, as in autopm.parallelize(step, mesh, uneven="pad"), '
        "and call that outside any jit, with the state, the mass matrix and the data as its arguments."
    )
    return Finding("warning", FLATTENED_OUTSIDE, found.source, message, remedy)


def in_slabs(program: Program) -> Program:
    """Returns a program that takes its large arguments in slabs, which XLA can flatten without communication.

    If the first plan takes pencils, the same trace goes through all the stages again with slabs dictated.
    """
    arguments = _large(program, program.graph.inputs[: len(program.traced.in_types)])
    if program.settings.target.real_space is not None or all(map(_is_in_slabs, arguments)):
        return program
    return Program(program.traced, _with_slabs(program.settings))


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
