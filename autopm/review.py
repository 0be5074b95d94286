"""What a program's findings lead to: an error, a warning, or nothing."""

from collections.abc import Sequence

from autopm.settings import Settings
from planner.findings import Finding
from planner.graph import Graph
from planner.scale import Scale


class ReplicationWarning(UserWarning):
    """A large array is held whole by more than one device."""


def review(traced: Graph, planned: Graph, scale: Scale, settings: Settings) -> list[Finding]:
    return []


def enforce(findings: Sequence[Finding], settings: Settings) -> None:
    pass
