"""graph ─solve→ layouts ─rewrite→ ─regions→ ─validate→ the graph that is printed and emitted."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.candidates import Candidates
from planner.costs import Costs
from planner.graph import Graph
from planner.indexing import Halo
from planner.layout import Layout
from planner.mesh import Axes, ProcessMesh
from planner.regions import form_regions
from planner.rewrite import rewrite
from planner.scale import Scale
from planner.solver import solve
from planner.validate import validate


@dataclass(frozen=True)
class Target:
    """Where a program is to run. `real_space` has the mesh axes of each dimension of a grid, if dictated."""

    mesh: ProcessMesh
    halo: Halo = "auto"
    real_space: tuple[Axes, ...] | None = None


def partition(
    graph: Graph,
    scale: Scale,
    target: Target,
    arguments: Sequence[Layout | None],
    results: Sequence[Layout | None],
) -> Graph:
    """`arguments` and `results` dictate boundary layouts where they are not `None`."""
    candidates = Candidates(graph, target.mesh, scale, target.real_space)
    solution = solve(graph, candidates, Costs(target.mesh, scale), target.halo, arguments, results)
    placed = form_regions(rewrite(graph, solution, candidates), scale)
    validate(placed)
    return placed
