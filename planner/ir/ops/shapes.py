"""Ops that compute nothing. They only rearrange elements, or pass them on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from planner.comm.movement import Schedule, Segment, Strips, moved_values
from planner.ir.dims import Einsum, pointwise
from planner.ir.graph import Op
from planner.ir.rows import Row, RowOp, RowValues
from planner.ir.tensor import Tensor
from planner.sharding.layout import Layout, Shape


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(RowOp):
    """Gives the same elements the result's shape. No data moves, as long as the split digits stay intact."""

    kind = "reshape"
    can_split = works_by_rows = True
    is_resizable = is_fusible = is_relabelling = True

    def batched(self) -> Op:
        return self

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        return inputs[0].reshape(row.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Broadcast(RowOp):
    """Repeats its input along new dimensions: `Broadcast((1,))` turns f32[8] into f32[4,8].

    Attributes:
        axes: For each dimension of the input, the dimension of the result that it becomes, in increasing order.
    """

    axes: tuple[int, ...]
    kind = "broadcast"
    is_resizable = is_fusible = is_relabelling = True

    def dims(self) -> Einsum:
        shape = self.output.shape
        labels = tuple(dim if size == shape[dim] else None for dim, size in zip(self.axes, self.inputs[0].shape))
        return Einsum((labels,), (tuple(range(len(shape))),))

    def batched(self) -> Op:
        return self.but(axes=(0, *(axis + 1 for axis in self.axes)))

    def spread(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Apply the op to a NumPy array."""
        sizes = dict(zip(self.axes, values.shape))
        return np.broadcast_to(values.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        return self.spread(inputs[0], row.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(RowOp):
    """Permutes the dimensions: `Transpose((1, 0))` turns f32[4,8] into f32[8,4]."""

    permutation: tuple[int, ...]
    kind = "transpose"
    is_resizable = is_fusible = True

    def dims(self) -> Einsum:
        return Einsum((tuple(range(len(self.permutation))),), (self.permutation,))

    def batched(self) -> Op:
        return self.but(permutation=(0, *(dim + 1 for dim in self.permutation)))

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        return inputs[0].transpose(self.permutation)


@dataclass(frozen=True, eq=False, repr=False)
class Move(RowOp):
    """Slices, pads, concatenates or reverses along one dimension: `Move(0, (Segment(0, 2, 0, 3),))` is `x[2:5]`.

    The inputs are the source arrays. If the segments leave gaps in the result, a last, scalar input fills them. A
    move that sends strips between devices is a collective.

    Attributes:
        axis: The dimension.
        segments: Which elements go where.
    """

    axis: int
    segments: tuple[Segment, ...]
    kind = "move"
    is_resizable = is_fusible = True

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor.ndim]

    @property
    def fill(self) -> Tensor | None:
        """The scalar that fills the gaps, if there are any."""
        return None if self.inputs[-1].ndim else self.inputs[-1]

    @property
    def pieces(self) -> list[Tensor] | None:
        """The tensors that it concatenates, or `None` if it is not a plain concatenation."""
        pieces = [self.inputs[segment.source] for segment in self.segments]
        entire = all(
            (segment.start, segment.length, segment.step, segment.to_step) == (0, piece.shape[self.axis], 1, 1)
            for segment, piece in zip(self.segments, pieces)
        )
        return pieces if entire and not self.fill else None

    @property
    def is_collective(self) -> bool:
        return bool(self.traffic)

    @property
    def strips(self) -> Strips:
        return Strips(self.axis, self.segments)

    def dims(self) -> Einsum:
        labels = tuple(range(self.output.ndim))
        return Einsum(tuple(labels[: t.ndim] for t in self.inputs), (labels,), "", (self.axis,), self.strips)

    @property
    def schedule(self) -> Schedule:
        """The rounds that carry it out. Its tensors must have layouts."""
        return self.strips.schedule([source.layout for source in self.sources], self.output.layout)

    def scratch_bytes(self) -> int:
        if not self.traffic:
            return 0
        return self.schedule.in_transit * self.output.local_bytes // self.schedule.length

    def batched(self) -> Op:
        return self.but(axis=self.axis + 1)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        return moved_values(inputs, self.axis, row.shape, self.segments)

    def __str__(self) -> str:
        def shown(segment: Segment) -> str:
            source, start, to, length, step, to_step = segment
            by, to_by = (f" by {each}" * (each != 1) for each in (step, to_step))
            return f"{length} of {source} from {start}{by} to {to}{to_by}"

        return f"move[axis={self.axis}: {'; '.join(map(shown, self.segments))}]"


@dataclass(frozen=True, eq=False, repr=False)
class Copy(RowOp):
    """Returns its input unchanged."""

    kind = "copy"
    is_fusible = is_relabelling = True

    def dims(self) -> Einsum:
        return pointwise([self.output.shape], self.output.shape)

    def on_row(self, row: Row, *inputs: RowValues) -> RowValues:
        return inputs[0]


@dataclass(frozen=True, eq=False, repr=False)
class Offload(Op):
    """Copies its input between the device's memory and the host's.

    Attributes:
        to_host: True for the way to the host, and false for the way back.
    """

    to_host: bool
    kind = "offload"
    is_passive = True

    def dims(self) -> Einsum:
        return pointwise([self.output.shape], self.output.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Annotation(Op):
    """Returns its input in a layout that the user has asked for.

    Attributes:
        layout: That layout.
        open_dims: The dimensions that the user left to the solver, which may split them.
        names_mesh: Whether the user's annotation named the mesh as well.
    """

    layout: Layout
    open_dims: tuple[int, ...] = ()
    names_mesh: bool = False
    kind = "copy"
    can_split = True
    is_passive = is_fusible = is_relabelling = True

    def __str__(self) -> str:
        return f"annotate[{self.layout}]"


@dataclass(frozen=True, eq=False, repr=False)
class Barrier(Op):
    """Returns its inputs. XLA cannot merge work on them with earlier work, so recomputation stays in place."""

    kind = "barrier"
    can_split = True
    is_passive, works_in_place, is_shareable = True, True, False

    def batched(self) -> Op:
        return self
