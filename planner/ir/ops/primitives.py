"""Ops that bind a JAX primitive again, on local blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from planner.comm.exchanges import Finalists, Shear
from planner.comm.windows import Windows
from planner.ir.dims import Einsum
from planner.ir.graph import Op
from planner.ir.primitive import Primitive


@dataclass(frozen=True, eq=False, repr=False)
class Bind(Op):
    """`labels` says which dimensions it works on each index of by itself. Without them it runs whole."""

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
    """Reduces whole dimensions by a computation of the user's own, from the user's initial value."""


@dataclass(frozen=True, eq=False, repr=False)
class Linalg(Bind):
    """Works on each of a batch of matrices, of which those in the padding are zeroed first."""

    kind = "linalg"
    is_resizable = False


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Op):
    """Sorts all its operands along `axis` by the first `keys` of them."""

    axis: int
    keys: int
    is_stable: bool
    kind = "sort"
    is_resizable = True

    def dims(self) -> Einsum:
        labels = (tuple(range(self.inputs[0].ndim)),) * len(self.inputs)
        return Einsum(labels, labels, "", (self.axis,), Shear(self.axis))

    def scratch_bytes(self) -> int:
        """Two copies of the operands and their first places, whatever the number of phases."""
        return (
            2 * sum(x.local_bytes for x in self.inputs) + 8 * self.outputs[0].layout.local_size
            if self.traffic
            else 0
        )

    def batched(self) -> Op:
        return self.but(axis=self.axis + 1)


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Op):
    """The `k` largest along `axis`, and their indices: the best of each block's best."""

    k: int
    axis: int
    kind = "top_k"

    def dims(self) -> Einsum:
        labels = tuple(range(self.inputs[0].ndim))
        kept = tuple(None if dim == self.axis else dim for dim in labels)
        return Einsum((labels,), (kept, kept), "select", (self.axis,), Finalists(self.axis))


@dataclass(frozen=True, eq=False, repr=False)
class Sliding(Bind):
    """Slides windows over an operand, whose halo it fetches first."""

    is_resizable = False

    @property
    def windows(self) -> Windows:
        assert self.labels and isinstance(self.labels.exchange, Windows)
        return self.labels.exchange

    def scratch_bytes(self) -> int:
        """The operand with its halo, and a stop between one dimension and the next."""
        return min(len(self.traffic), 2) * self.inputs[self.windows.operand].local_bytes + super().scratch_bytes()


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Sliding):
    """`lax.conv_general_dilated`."""

    kind = "convolution"


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Sliding):
    """The sum, maximum or minimum of each window."""

    kind = "pool"


@dataclass(frozen=True, eq=False, repr=False)
class ReduceWindow(Sliding):
    """Reduces each window by a computation of the user's own."""

    kind = "reduce_window"


@dataclass(frozen=True, eq=False, repr=False)
class AtExtremes(Sliding):
    """`values, keys -> values`: those where each window has its extreme key."""

    kind = "at_extremes"


@dataclass(frozen=True, eq=False, repr=False)
class Unpool(Sliding):
    """The transpose of `AtExtremes`."""

    kind = "unpool"

    def scratch_bytes(self) -> int:
        """XLA pads the operand, and gives each element of it an index for each dimension."""
        operand, padding = self.inputs[1], self.primitive.params["padding"]
        padded = math.prod(size + sum(own) for size, own in zip(operand.layout.local_shape, padding))
        return padded * (operand.dtype.itemsize + 4 * operand.ndim) + super().scratch_bytes()
