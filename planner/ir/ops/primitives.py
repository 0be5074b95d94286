"""Ops that bind a JAX primitive again on each device's blocks: top-k, linear algebra, windows, and any other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from planner.comm.exchanges import Finalists
from planner.comm.halo import HaloSchedule
from planner.comm.windows import Windows
from planner.ir.dims import Einsum
from planner.ir.graph import Op
from planner.ir.primitive import Primitive
from planner.sharding.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Bind(Op):
    """Applies a JAX primitive with the parameters that it was traced with.

    Attributes:
        primitive: The primitive and its parameters.
        labels: The dimensions along which it treats each index independently, and so can be split. With `None` it
            runs on whole operands.
    """

    primitive: Primitive
    labels: Einsum | None = None
    kind = "bind"
    is_resizable = True

    def dims(self) -> Einsum | None:
        return self.labels

    def __str__(self) -> str:
        return self.primitive.name


@dataclass(frozen=True, eq=False, repr=False)
class CustomReduce(Bind):
    """`lax.reduce` with the user's own function and initial value. The reduced dimensions must be whole."""


@dataclass(frozen=True, eq=False, repr=False)
class Linalg(Bind):
    """Works on each matrix of a batch. Matrices that are only padding are set to zero first."""

    kind = "linalg"
    is_resizable = False


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Op):
    """`x -> values, indices`, as in `lax.top_k`. Along a split dimension it becomes a `BlockTopK` and a
    `MergeTopK`.

    Attributes:
        k: How many of the largest elements it returns.
        axis: The dimension along which it looks for them.
    """

    k: int
    axis: int
    kind = "top_k"

    def dims(self) -> Einsum:
        labels = tuple(range(self.inputs[0].ndim))
        kept = tuple(None if dim == self.axis else dim for dim in labels)
        return Einsum((labels,), (kept, kept), "select", (self.axis,), Finalists(self.axis))


@dataclass(frozen=True, eq=False, repr=False)
class BlockTopK(TopK):
    """The `k` largest elements of each block along a split `axis`, with their global indices."""

    def dims(self) -> Einsum:
        labels = tuple(range(self.inputs[0].ndim))
        return Einsum((labels,), (labels, labels), "", (self.axis,))


@dataclass(frozen=True, eq=False, repr=False)
class Sliding(Bind):
    """Slides windows over an operand. Along a split dimension the operand needs a halo.

    Attributes:
        filled: The halo that the windowed inputs have already been given. `expose_collectives` sets it.
    """

    filled: HaloSchedule | None = field(default=None, kw_only=True)
    is_resizable = False
    # The result has the operand's halo too, which has to be folded.
    folds_result: ClassVar[bool] = False

    @property
    def windows(self) -> Windows:
        assert self.labels and isinstance(self.labels.exchange, Windows)
        return self.labels.exchange

    @property
    def windowed_inputs(self) -> dict[int, str]:
        """The positions of the inputs that need a halo, each with the reduction whose identity pads it."""
        return {0: "sum"}


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Sliding):
    """`x, kernel -> y`, as in `lax.conv_general_dilated`."""

    kind = "convolution"

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        filters = inputs[1].local_shape[self.primitive.params["dimension_numbers"][1][0]]
        return 2 * outputs[0].local_size * inputs[1].local_size / max(filters, 1)


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Sliding):
    """The sum, maximum or minimum of each window."""

    kind = "pool"

    def flops(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> float:
        return outputs[0].local_size * math.prod(self.primitive.params["window_dimensions"])

    @property
    def windowed_inputs(self) -> dict[int, str]:
        return {0: self.primitive.name.removeprefix("reduce_window_")}


@dataclass(frozen=True, eq=False, repr=False)
class ReduceWindow(Sliding):
    """`*operands, *initial values -> *results`: `lax.reduce_window` with the user's own function."""

    kind = "reduce_window"

    @property
    def windowed_inputs(self) -> dict[int, str]:
        return dict.fromkeys(range(len(self.outputs)), "sum")


@dataclass(frozen=True, eq=False, repr=False)
class AtExtremes(Sliding):
    """`values, keys -> values`: the value at each window's largest or smallest key. A max-pool's JVP has one."""

    kind = "at_extremes"

    @property
    def windowed_inputs(self) -> dict[int, str]:
        return {0: "sum", 1: _selected_extreme(self.primitive)}


@dataclass(frozen=True, eq=False, repr=False)
class Unpool(Sliding):
    """`cotangents, keys -> values`: the transpose of `AtExtremes`, which the gradient of a max-pool has."""

    kind = "unpool"
    folds_result = True

    @property
    def windowed_inputs(self) -> dict[int, str]:
        return {1: _selected_extreme(self.primitive)}

    def scratch_bytes(self) -> int:
        """XLA pads the keys, and stores an index for each of their elements and dimensions."""
        operand, padding = self.inputs[1], self.primitive.params["padding"]
        padded = math.prod(size + sum(own) for size, own in zip(operand.layout.local_shape, padding))
        return padded * (operand.dtype.itemsize + 4 * operand.ndim)


def _selected_extreme(primitive: Primitive) -> str:
    return "max" if primitive.params["select_prim"].name == "ge" else "min"
