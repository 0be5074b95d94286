"""All that is wrong with a program, at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopm import meshes
from autopm.api.parallel import on_mesh
from planner.ir.findings import Finding


def validate(fn: Callable[..., Any], mesh: meshes.AnyMesh | None, /, *args: Any, **kwargs: Any) -> list[Finding]:
    """The errors, then the warnings, of running `fn(*args, **kwargs)` on `mesh`, each by source line.

    Nothing runs, and no finding raises or warns. The mesh needs no devices, and the arguments may be
    `ShapeDtypeStruct`s. A parallel function keeps its options, and its own mesh if `mesh` is `None`.
    """
    findings = on_mesh(fn, mesh)._prepare(args, kwargs).program.findings
    return sorted(findings, key=lambda finding: (finding.severity != "error", finding.source))
