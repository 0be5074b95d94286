"""The traffic of cumulative sums, sorts, top-k, host calls and jaxDecomp's FFTs. Each class is an `Exchange`."""

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.movement import slab_size
from planner.comm.traffic import Traffic
from planner.sharding.layout import Layout, ceil_div


def shear_phases(parts: int) -> int:
    """Return the phases that a shearsort over `parts` devices needs. Each one halves the unsorted blocks."""
    return (parts - 1).bit_length()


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


def has_long_positions(layout: Layout, dim: int) -> bool:
    """Return whether a sort needs two 32-bit keys, the device and the local index, for an element's position."""
    return layout.mesh.parts(layout.axes_of(dim)) * layout.local_shape[dim] >= 2**31


@dataclass(frozen=True)
class Shear:
    """The `Exchange` of a shearsort, in each phase of which all operands and extra keys are sent there and back.

    Attributes:
        dim: The dimension that is sorted.
        itemsizes: The bytes of one element of each operand.
    """

    dim: int
    itemsizes: tuple[int, ...]

    def sent_itemsizes(self, layout: Layout) -> tuple[int, ...]:
        """Return those of the operands, of their original positions, and of a flag for padding if there is any."""
        positions = (4, 4) if has_long_positions(layout, self.dim) else (4,)
        return (*self.itemsizes, *positions, *(1,) * layout.is_padded(self.dim))

    def traffic(self, inputs: Sequence[Layout], outputs: Sequence[Layout], itemsize: int) -> list[Traffic]:
        layout, axes = inputs[0], inputs[0].axes_of(self.dim)
        if not axes:
            return []
        phases, arrays = shear_phases(layout.mesh.parts(axes)), self.sent_itemsizes(layout)
        phase = column_traffic(layout.local_size, sum(arrays), layout, self.dim)
        return [Traffic(phases * phase.size, phases * phase.collectives * len(arrays), axes)]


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
