"""Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from planner.comm.costs import WORK, Costs
from planner.comm.exchanges import PencilTransposes
from planner.ir.dims import Pinned
from planner.ir.graph import Op
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Fft(Op):
    """`Fft("rfft", (0, 1, 2))` is `rfftn`. `transform` is fft, ifft, rfft or irfft; real ones halve the last axis.

    The solver cuts it into passes, each an `Fft` over dimensions that are whole.
    """

    transform: str
    axes: tuple[int, ...]
    kind = "fft"
    can_split = True

    def batched(self) -> Op:
        return self.but(axes=tuple(axis + 1 for axis in self.axes))

    def cost(self, costs: Costs, inputs: Sequence[Layout | None], outputs: Sequence[Layout]) -> float:
        """By the dimension, with only a little for each pass: a transform of several is hardly cheaper."""
        (layout,), itemsize = outputs, max(tensor.dtype.itemsize for tensor in (*self.inputs, *self.outputs))
        size = layout.local_size * (0.5 if self.transform == "irfft" else 1)
        return costs.holding(layout, self.output.dtype.itemsize) + WORK * size * itemsize * (len(self.axes) - 0.95)

    def scratch_bytes(self) -> int:
        trailing = self.axes == tuple(range(self.output.ndim - len(self.axes), self.output.ndim))
        return 0 if trailing else self.inputs[0].local_bytes

    def __str__(self) -> str:
        return f"{self.transform}{list(self.axes)}"


@dataclass(frozen=True, eq=False, repr=False)
class DelegatedFft(Op):
    """jaxDecomp's complex transform, unscaled, between pencils and a spectrum in the order (1, 2, 0)."""

    inverse: bool
    backend: str
    layouts: tuple[Layout, Layout]
    kind = "global"
    is_global = True

    def dims(self) -> Pinned:
        return Pinned(self.layouts[:1], self.layouts[1:], PencilTransposes())

    def __str__(self) -> str:
        return "pifft3d" if self.inverse else "pfft3d"
