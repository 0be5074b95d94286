"""The traffic of cumulative sums, top-k, host calls and jaxDecomp's FFTs. Each class is an `Exchange`."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.movement import slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, ceil_div


def column_traffic(size: int, itemsize: int, layout: Layout, dim: int) -> Traffic:
    """Return the traffic of working on *columns*: the elements at one place of all the blocks along `dim`.

    One all-to-all deals the `size` columns to the devices, and another brings the results back. A single column
    is gathered instead.
    """
    axes = layout.axes_of(dim)
    parts = layout.mesh.parts(axes)
    if size == 1:
        return Traffic(parts * itemsize, 1, axes)
    return Traffic(2 * ceil_div(size, parts) * parts * itemsize, 2, axes)


@dataclass(frozen=True)
class Totals:
    """The `Exchange` of a cumulative sum along `dim`: each block's total is sent, and a prefix comes back."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        (layout,) = inputs
        size = slab_size(layout.local_shape, self.dim)
        return [column_traffic(size, itemsize, layout, self.dim)] if layout.splits_of(self.dim) else []


@dataclass(frozen=True)
class Finalists:
    """The `Exchange` of a top-k along `dim`: each block's k largest values and their indices are all-gathered."""

    dim: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        axes = inputs[0].axes_of(self.dim)
        return [Traffic(inputs[0].mesh.parts(axes) * outputs[0].local_size * (itemsize + 4), 2, axes)] * bool(axes)


@dataclass(frozen=True)
class Streamed:
    """The `Exchange` of a host call: whole arrays pass through every device, one block at a time.

    Attributes:
        size: The bytes of all the arrays together.
        arrays: How many arrays there are.
    """

    size: int
    arrays: int

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        mesh = outputs[0].mesh
        return [Traffic(self.size, self.arrays * mesh.size, mesh.live_axes)] if self.size and mesh.size > 1 else []


@dataclass(frozen=True)
class PencilTransposes:
    """The `Exchange` of jaxDecomp's FFT: one all-to-all along each mesh axis."""

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        return [Traffic(inputs[0].local_size * itemsize, 1, (axis,)) for axis in inputs[0].mesh.live_axes]
