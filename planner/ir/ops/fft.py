"""Fast Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.costs import WORK, Costs, Work
from planner.comm.exchanges import PencilTransposes
from planner.ir.dims import Pinned
from planner.ir.graph import Op
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Fft(Op):
    """An FFT over one or more dimensions. For example, `Fft("rfft", (0, 1, 2))` is `rfftn`.

    The solver splits it into passes. Each pass is an `Fft` over dimensions that are not sharded.

    Attributes:
        transform: One of "fft", "ifft", "rfft" and "irfft".
        axes: The dimensions to transform. A real FFT stores half of the modes along the last of them.
    """

    transform: str
    axes: tuple[int, ...]
    kind = "fft"
    can_split = True

    def batched(self) -> Op:
        return self.but(axes=tuple(axis + 1 for axis in self.axes))

    @property
    def grid_dims(self) -> tuple[int, ...]:
        return self.axes

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        points = math.prod(max(inputs[0].shape[axis], outputs[0].shape[axis]) for axis in self.axes)
        size = max(inputs[0].local_size, outputs[0].local_size)
        return (2.5 if "r" in self.transform else 5) * size * math.log2(max(points, 1))

    def work(self, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> Work:
        """Between one dimension and the next, the spectrum is written and read again."""
        work, between = super().work(inputs, outputs), (len(self.axes) - 1) * self._spectrum_bytes(outputs[0])
        return work._replace(read=work.read + between, written=work.written + between)

    def cost(self, costs: Costs, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> float:
        """A pass over several dimensions is hardly cheaper than a pass for each, so it only wins a tie."""
        overhead = 0.05 * self._spectrum_bytes(outputs[0])
        written = self.work(inputs, outputs).written + overhead
        return WORK * written + costs.wasting(outputs[0], self.output.dtype.itemsize)

    def _spectrum_bytes(self, result: Layout) -> float:
        itemsize = max(tensor.dtype.itemsize for tensor in (*self.inputs, *self.outputs))
        return result.local_size * (0.5 if self.transform == "irfft" else 1) * itemsize

    def scratch_bytes(self) -> int:
        """XLA transforms only trailing dimensions, so any others need a transposed copy."""
        trailing = self.axes == tuple(range(self.output.ndim - len(self.axes), self.output.ndim))
        return 0 if trailing else self.inputs[0].local_bytes

    def __str__(self) -> str:
        return f"{self.transform}{list(self.axes)}"


@dataclass(frozen=True, eq=False, repr=False)
class DelegatedFft(Op):
    """jaxDecomp's unnormalised complex FFT, between pencils and a spectrum with dimensions in the order (1, 2, 0).

    Attributes:
        inverse: Whether it goes from the spectrum to the grid.
        backend: The name of jaxDecomp's back end.
        layouts: The layouts of the input and of the output.
    """

    inverse: bool
    backend: str
    layouts: tuple[Layout, Layout]
    kind = "global"
    is_global = True

    def dims(self) -> Pinned:
        return Pinned(self.layouts[:1], self.layouts[1:], PencilTransposes())

    def __str__(self) -> str:
        return "pifft3d" if self.inverse else "pfft3d"
