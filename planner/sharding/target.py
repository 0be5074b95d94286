"""The mesh that a program is planned for, and the user's choices about how to use it."""

from dataclasses import dataclass

from planner.sharding.mesh import Axes, ProcessMesh

HaloWidths = str | int | tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """What the planner needs to know besides the program.

    Attributes:
        mesh: The mesh of devices.
        halo: The halo's width in cells: "auto", one number, or one for each dimension.
        real_space: The mesh axes that split each dimension of a grid, if the user chose them.
        reach: The rms displacement of particles along an axis that the user expects, in cells.
        pads_arguments: Whether a large argument that the mesh does not divide enters in padded blocks. Without
            this, only a catalogue does.
        pads_results: Whether such a result leaves in padded blocks, instead of being replicated.
    """

    mesh: ProcessMesh
    halo: HaloWidths = "auto"
    real_space: tuple[Axes, ...] | None = None
    reach: float | None = None
    pads_arguments: bool = False
    pads_results: bool = False
