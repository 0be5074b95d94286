"""The traffic of scans, sorts, host calls and jaxDecomp's transforms."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.movement import slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout


def shear_phases(parts: int) -> int:
    """Each phase halves the number of blocks that are out of order."""
    return (parts - 1).bit_length()


@dataclass(frozen=True)
class Totals:
    """The blocks' totals along `dim` go out, and those of the earlier blocks come back."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        (layout,), axes = inputs, inputs[0].axes_of(self.dim)
        size = max(slab_size(layout.local_shape, self.dim), layout.mesh.parts(axes))
        return [Traffic(2 * size * itemsize, 2, axes)] if axes else []


@dataclass(frozen=True)
class Shear:
    """Every phase sends all operands and their first places there and back."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        layout, axes = inputs[0], inputs[0].axes_of(self.dim)
        trips = 2 * shear_phases(layout.mesh.parts(axes))
        size = trips * layout.local_size * (len(inputs) * itemsize + 4)
        return [Traffic(size, trips * (len(inputs) + 1), axes)] if axes else []


@dataclass(frozen=True)
class Finalists:
    """Each block's best values and their indices go to all."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        axes = inputs[0].axes_of(self.dim)
        return [Traffic(inputs[0].mesh.parts(axes) * outputs[0].local_size * (itemsize + 4), 2, axes)] * bool(axes)


@dataclass(frozen=True)
class Streamed:
    """So many bytes of so many arrays pass every device, a block at a time."""

    size: int
    arrays: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        mesh = outputs[0].mesh
        return [Traffic(self.size, self.arrays * mesh.size, mesh.live_axes)] if self.size and mesh.size > 1 else []


@dataclass(frozen=True)
class PencilTransposes:
    """One all-to-all along each mesh axis."""

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        return [Traffic(inputs[0].local_size * itemsize, 1, (axis,)) for axis in inputs[0].mesh.live_axes]
