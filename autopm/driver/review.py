"""Collects the findings about a plan, and turns them into errors and warnings."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from autopm import compat
from autopm.driver.initial_values import initial_values
from autopm.frontend.specs import caller
from autopm.runtime import host
from autopm.settings import Settings
from planner.analysis.annotation_costs import forced_reshards, padding
from planner.analysis.checkpoints import library_checkpoints
from planner.analysis.replication import REPLICATED_OP, replication
from planner.budget import Attempt
from planner.ir import ops
from planner.ir.findings import Finding
from planner.ir.graph import Graph
from planner.passes.indexing.overflow import INTEGER_OVERFLOW
from planner.sharding.mesh import MAX_DEVICES, ProcessMesh
from planner.sharding.scale import Scale
from planner.words import in_bytes

MEMORY_LIMIT = "memory-limit"
# How many source lines a memory-limit error names.
LINES_NAMED = 4


class PlanWarning(UserWarning):
    """The program runs, but wastes memory or traffic."""


class ReplicationWarning(PlanWarning):
    """An op runs unsharded on every device, on gathered operands."""


class _FindingsError(ValueError):
    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class AnnotationError(_FindingsError):
    """The program or its annotations contain a mistake. `findings` lists every error."""


class IntegerOverflowError(AnnotationError, OverflowError):
    """A 32-bit index or count overflows. `findings` lists the source lines."""


class ReplicationError(_FindingsError):
    """Under `strict=True`, an op would run on gathered operands. `findings` lists every such op."""


class MemoryLimitError(_FindingsError):
    """No plan fits in the `memory_limit`. Its single finding says what would fit."""


def check_memory_limit(limit: float | None, devices: Mesh | AbstractMesh) -> None:
    """Raises if the limit is more than JAX has reserved on each device. CPUs report no such figure."""
    if limit is None or not isinstance(devices, Mesh):
        return
    stats = (device.memory_stats() or {} for device in devices.devices.flat if compat.is_local(device))
    taken = min((each["bytes_limit"] for each in stats if each.get("bytes_limit")), default=limit)
    if limit > taken:
        message = f"memory_limit is {in_bytes(limit)}, but JAX has taken only {in_bytes(taken)} of each device."
        remedy = (
            "It takes 75% by default. Lower the limit, or set the environment variable "
            "XLA_PYTHON_CLIENT_MEM_FRACTION, to 0.95 for example, before JAX starts."
        )
        raise MemoryLimitError([Finding("error", MEMORY_LIMIT, caller(), message, remedy)])


def over_memory_limit(chosen: Attempt, settings: Settings, peak_on: Callable[[ProcessMesh], int]) -> list[Finding]:
    """Returns a finding if the plan's peak exceeds the memory limit.

    `peak_on` plans for another mesh, to advise on one.
    """
    limit, mesh, peak = settings.memory_limit, settings.mesh, chosen.peak
    if limit is None or peak.bytes <= limit:
        return []
    message = (
        f"On the mesh {mesh} the least that a device needs is {in_bytes(peak.bytes)}, past the limit of "
        f"{in_bytes(limit)}: {', '.join(map(str, peak.alive[:LINES_NAMED]))}."
    )
    source = next((each.source for each in peak.alive if each.source.file), None) or caller()
    severity = "error" if settings.insists else "warning"
    kept = library_checkpoints(chosen.partition.graph, chosen.optimised.context.scale)
    fitting = kept.count - math.ceil((peak.bytes - limit) / kept.bytes * kept.count) if kept else 0
    if kept and (fitting > 0 or 2 * kept.bytes > peak.bytes):
        message += (
            f" Of that, {in_bytes(kept.bytes)} are {kept.count} checkpoints of the state that the loop of "
            f"{kept.library} keeps itself, in {max(kept.buffers, key=lambda buffer: buffer.nbytes)}."
        )
        room = f"{fitting} would fit" if fitting > 0 else f"The rest takes {in_bytes(peak.bytes - kept.bytes)}"
        return [Finding(severity, MEMORY_LIMIT, kept.source, message, f"Keep fewer. {room}. {kept.option}")]
    larger = _mesh_that_fits(mesh, peak.bytes, limit, peak_on)
    remedy = (
        f"The smallest mesh that would do, by doubling, is {larger}." if larger else "More devices would not do."
    )
    return [Finding(severity, MEMORY_LIMIT, source, message, f"{remedy} Or raise the limit, or donate arguments.")]


def _mesh_that_fits(
    mesh: ProcessMesh, peak: float, limit: float, peak_on: Callable[[ProcessMesh], int]
) -> ProcessMesh | None:
    """Doubles the mesh's shortest axis until the plan fits, or returns `None` once doubling saves almost nothing.

    Twice the devices need at least half the memory each, so meshes that cannot fit by that bound are not planned.
    """
    before = peak
    while 2 * mesh.size <= MAX_DEVICES:
        shortest = mesh.shape.index(min(mesh.shape))
        shape = [size * (1 + (axis == shortest)) for axis, size in enumerate(mesh.shape)]
        mesh, peak = ProcessMesh(shape, mesh.axis_names, hardware=mesh.hardware), peak / 2
        if peak <= limit:
            if (peak := peak_on(mesh)) <= limit:
                return mesh
            if peak > 0.9 * before:
                break
            before = peak
    return None


def checks(graph: Graph) -> list[ops.Check]:
    """Returns the ops that check a condition while the program runs."""
    return [op for op, _ in graph.walk() if isinstance(op, ops.Check)]


def enforce_checks(status: Array, graph: Graph, settings: Settings) -> None:
    """Waits for the status of a run, and raises the error of the check or the call to the host that failed."""
    if text := host.text_of(np.asarray(status)):
        enforce([each.finding for each in checks(graph) if str(each.finding).startswith(text)][:1], settings)
        raise jax.errors.JaxRuntimeError(text)


def review(
    traced: Graph, planned: Graph, scale: Scale, settings: Settings, replan: Callable[[Graph], Graph]
) -> list[Finding]:
    """Returns the findings about a graph before (`traced`) and after (`planned`) its layouts were chosen.

    `replan` plans a changed graph, to find out what an annotation costs.
    """
    found = [
        *(check.finding for check in checks(traced) if check.is_certain),
        *initial_values(traced),
        *replication(planned, scale, settings.mesh),
        *padding(traced),
        *forced_reshards(traced, planned, scale, replan),
    ]
    return [
        replace(
            finding,
            severity="error" if settings.strict and finding.code == REPLICATED_OP else finding.severity,
            source=finding.source if finding.source.file else caller(),
        )
        for finding in found
    ]


def enforce(findings: Sequence[Finding], settings: Settings) -> None:
    """Raises the most serious kind of error among the findings. If there is none, issues the warnings."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if mistakes := [error for error in errors if error.code not in (REPLICATED_OP, MEMORY_LIMIT)]:
        raise (IntegerOverflowError if mistakes[0].code == INTEGER_OVERFLOW else AnnotationError)(mistakes)
    if gathers := [error for error in errors if error.code == REPLICATED_OP]:
        raise ReplicationError(gathers)
    if errors:
        raise MemoryLimitError(errors)
    for finding in findings:
        category = ReplicationWarning if finding.code == REPLICATED_OP else PlanWarning
        warnings.warn_explicit(str(finding), category, *finding.source)
