"""`validate`, which lists all of a program's errors and warnings at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autopm import meshes
from autopm.api.parallel import on_mesh
from planner.ir.findings import Finding


def validate(fn: Callable[..., Any], mesh: meshes.AnyMesh | None, /, *args: Any, **kwargs: Any) -> list[Finding]:
    """Returns the findings about running `fn(*args, **kwargs)` on `mesh`: errors first, then in source order.

    Nothing runs, and no finding raises an error or issues a warning. The mesh needs no devices, and the arguments
    may be `ShapeDtypeStruct`s. A parallel function keeps its options, and also its own mesh if `mesh` is `None`.
    """
    findings = on_mesh(fn, mesh)._prepare(args, kwargs).program.findings
    return sorted(findings, key=lambda finding: (finding.severity != "error", finding.source))
