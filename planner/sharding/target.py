"""Where a program is to run."""

from dataclasses import dataclass

from planner.sharding.mesh import Axes, ProcessMesh

HaloWidths = str | int | tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """A mesh and a halo. `real_space` has the mesh axes of each dimension of a grid, if the user dictated them.

    `reach` is the rms displacement along an axis that they expect, in cells.
    """

    mesh: ProcessMesh
    halo: HaloWidths = "auto"
    real_space: tuple[Axes, ...] | None = None
    reach: float | None = None
