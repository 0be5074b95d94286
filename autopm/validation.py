"""All that is wrong with a program, at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autopm import meshes
from autopm.parallel import Parallel, parallelize
from planner.findings import Finding

__all__ = ["Finding", "validate"]


def validate(fn: Callable[..., Any], mesh: meshes.AnyMesh | None, /, *args: Any, **kwargs: Any) -> list[Finding]:
    """The errors, then the warnings, of running `fn(*args, **kwargs)` on `mesh`, each by source line.

    Nothing runs, and no finding raises or warns. The mesh needs no devices, and the arguments may be
    `ShapeDtypeStruct`s. A parallel function keeps its options, and its own mesh if `mesh` is `None`.
    """
    run = _on(fn, mesh) if isinstance(fn, Parallel) else parallelize(fn, mesh)
    findings = run._prepare(args, kwargs).program.findings
    return sorted(findings, key=lambda finding: (finding.severity != "error", finding.source))


def _on(run: Parallel, mesh: meshes.AnyMesh | None) -> Parallel:
    if mesh is None:
        return run
    settings = run._settings(mesh) if callable(run._settings) else run._settings
    target, devices = meshes.resolve(mesh, settings.target.halo)
    return Parallel(run._fn, replace(settings, target=target, devices=devices), run._static, run._donated)
