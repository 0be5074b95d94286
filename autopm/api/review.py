"""What a program's findings lead to: an error, a warning, or nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from autopm.frontend.specs import caller
from autopm.settings import Settings
from planner.analysis.annotation_costs import forced_reshards, padding
from planner.analysis.replication import REPLICATED_OP, replication
from planner.analysis.wrapping import wrapping
from planner.ir.findings import Finding
from planner.ir.graph import Graph
from planner.sharding.scale import Scale


class PlanWarning(UserWarning):
    """The program runs, but wastes memory or traffic, or may outgrow its integers."""


class ReplicationWarning(PlanWarning):
    """An op runs whole on every device, on gathered operands."""


class _Refusal(ValueError):
    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(findings)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


class AnnotationError(_Refusal):
    """Annotations do not fit their tensors or the mesh. `findings` has every error."""


class ReplicationError(_Refusal):
    """Under `strict=True`, an op would run on gathered operands. `findings` has every such op."""


def review(
    traced: Graph, planned: Graph, scale: Scale, settings: Settings, replan: Callable[[Graph], Graph]
) -> list[Finding]:
    found = [
        *wrapping(traced),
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
    errors = [finding for finding in findings if finding.severity == "error"]
    if faulty := [error for error in errors if error.code != REPLICATED_OP]:
        raise AnnotationError(faulty)
    if errors:
        raise ReplicationError(errors)
    for finding in findings:
        category = ReplicationWarning if finding.code == REPLICATED_OP else PlanWarning
        warnings.warn_explicit(str(finding), category, *finding.source)
